"""Matrix products: `matmul`, `dot` and those that come down to them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from refcomp.ir import ops
from refcomp.ir.terms import Term
from refcomp.ir.types import DType, is_complex, is_half
from refcomp.numpy_api.broadcasting import are_equal, broadcast_shapes, fitted
from refcomp.numpy_api.dispatch import call
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import Traced, as_array, concrete, deliver, lowers, new, probe
from refcomp.numpy_api.views import reshaped, resized
from refcomp.shapes import affine


def _product(a: Term, b: Term, dtype: DType) -> Term:
    # Equal halves stay as they are, even for a float32 result: a GPU multiplies them directly.
    common = a.dtype if a.dtype == b.dtype and is_half(a.dtype) and dtype.itemsize <= 4 else dtype
    return a.emit(ops.Matmul(dtype), a.astype(common), b.astype(common))


@lowers(np.matmul)
def matmul(recorder: Recorder, x1: Any, x2: Any, out: Any = None) -> Traced:
    a, b = as_array(recorder, x1), as_array(recorder, x2)
    (out,) = out if isinstance(out, tuple) else (out,)
    if a.sizes and b.sizes:
        what, axis = (
            "matmul: Input operand 1 has a mismatch in its core dimension 0",
            max(b.ndim - 2, 0),
        )
        if not are_equal(recorder, a.sizes[-1:], (inner := b.sizes[axis],), ValueError, what):
            raise ValueError(
                f"{what}, with gufunc signature (n?,k),(k,m?)->(n?,m?) "
                f"(size {inner} is different from {a.sizes[-1]})"
            )
        a, b = _with_common_sizes(a, b, [a.ndim - 1], [axis])
    like, dtype = probe(np.matmul, a, b, out=out), probe(np.matmul, a, b).dtype
    batch = broadcast_shapes(recorder, a.sizes[:-2], b.sizes[:-2])
    left = a.term if a.ndim > 1 else a.term.reshape((1, a.count))
    right = b.term if b.ndim > 1 else b.term.reshape((b.count, 1))
    shape = batch + a.sizes[-2:-1] + (b.sizes[-1:] if b.ndim > 1 else ())
    left, right = (fitted(x, batch + x.shape[-2:]) for x in (left, right))
    product = _product(left, right, dtype).reshape(shape)
    if out is not None and broadcast_shapes(recorder, out.sizes, shape) == out.sizes:
        core = len(shape) - len(batch)
        wider = out.sizes[: out.ndim - core] + shape[len(batch) :]
        product = fitted(product, wider).broadcast_to(wider)
    return deliver(product, like, out)


def _with_common_sizes(a: Traced, b: Traced, a_axes: Any, b_axes: Any) -> tuple[Traced, Traced]:
    """Of each pair of equal sizes, both arrays get the one that is static, if one is."""
    a_sizes, b_sizes = list(a.sizes), list(b.sizes)
    for i, j in zip(a_axes, b_axes):
        a_sizes[i] = b_sizes[j] = b_sizes[j] if isinstance(b_sizes[j], int) else a_sizes[i]
    return resized(a, a_sizes), resized(b, b_sizes)


def _contract(a: Traced, b: Traced, a_axes: Any, b_axes: Any, dtype: DType) -> Term:
    """Sum over pairs of axes, as one product of two matrices."""
    paired = tuple(a.sizes[axis] for axis in a_axes), tuple(b.sizes[axis] for axis in b_axes)
    if not are_equal(a.recorder, *paired, ValueError, "shapes not aligned"):
        raise ValueError(f"shapes {a.sizes} and {b.sizes} not aligned")
    a, b = _with_common_sizes(a, b, a_axes, b_axes)
    a_rest = [axis for axis in range(a.ndim) if axis not in a_axes]
    b_rest = [axis for axis in range(b.ndim) if axis not in b_axes]
    rows, columns = [a.sizes[axis] for axis in a_rest], [b.sizes[axis] for axis in b_rest]
    inner = affine.product(a.sizes[axis] for axis in a_axes)
    left = a.term.transpose([*a_rest, *a_axes]).reshape((affine.product(rows), inner))
    right = b.term.transpose([*b_axes, *b_rest]).reshape((inner, affine.product(columns)))
    return _product(left, right, dtype).reshape(rows + columns)


@lowers(np.dot, np.ndarray.dot)
def dot(recorder: Recorder, a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    like = probe(np.dot, a, b, out)
    if out is not None and (not out.layout.is_dense() or out.storage.has_gaps and out.count != 1):
        raise ValueError("output array is not acceptable (must be a C-Array)")
    if a.sizes and b.sizes:
        product = _contract(a, b, [a.ndim - 1], [max(b.ndim - 2, 0)], like.dtype)
    else:
        product = a.converted(like.dtype) * b.converted(like.dtype)
    result = deliver(product, like, out)
    return result if result.sizes or out is None else result[()]


@lowers(np.inner)
def inner(recorder: Recorder, a: Any, b: Any) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    return dot(recorder, a, b.swapaxes(-1, -2) if a.sizes and b.ndim > 1 else b)


@lowers(np.vdot)
def vdot(recorder: Recorder, a: Any, b: Any) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    return dot(recorder, reshaped(_conjugated(a), (a.count,)), reshaped(b, (b.count,)))


def _conjugated(a: Any) -> Any:
    return a.conj() if is_complex(a.dtype) else a


@lowers(np.vecdot)
def vecdot(recorder: Recorder, x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    a, b, axis = as_array(recorder, x1), as_array(recorder, x2), concrete(axis)
    message = "vecdot: the operands have a mismatch in their core dimension"
    like = probe(np.vecdot, a, b, axis=axis)
    if not are_equal(recorder, (a.sizes[axis],), (b.sizes[axis],), ValueError, message):
        raise ValueError(message)
    both: list[Any] = [_conjugated(a), b]
    rows, columns = (np.moveaxis(x, axis, -1)[..., None, :] for x in both)
    return new((rows @ columns.mT)[..., 0, 0].term, like)


def _with_vector(function: Any, recorder: Recorder, x1: Any, x2: Any, /) -> Any:
    like = probe(function, a := as_array(recorder, x1), b := as_array(recorder, x2))
    if function.__name__ == "matvec":
        return new((a @ b[..., None])[..., 0].term, like)
    return new((_conjugated(a)[..., None, :] @ b)[..., 0, :].term, like)


for _function in (np.matvec, np.vecmat):
    lowers(_function)(functools.partial(_with_vector, _function))


@lowers(np.outer)
def outer(recorder: Recorder, a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    return call(
        recorder, np.multiply, (reshaped(a, (a.count, 1)), reshaped(b, (1, b.count))), {"out": out}
    )


@lowers(np.tensordot)
def tensordot(recorder: Recorder, a: Any, b: Any, axes: Any = 2) -> Traced:
    a, b, axes = as_array(recorder, a), as_array(recorder, b), concrete(axes)
    like = probe(np.tensordot, a, b, axes)
    a_axes, b_axes = axes if np.iterable(axes) else (tuple(range(-axes, 0)), tuple(range(axes)))
    a_axes, b_axes = normalize_axis_tuple(a_axes, a.ndim), normalize_axis_tuple(b_axes, b.ndim)
    return new(_contract(a, b, a_axes, b_axes, like.dtype), like)
