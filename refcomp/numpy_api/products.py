"""Matrix products: `matmul`, `dot` and those that come down to them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from refcomp.ir import ops
from refcomp.ir.terms import Term
from refcomp.ir.types import DType, is_half
from refcomp.numpy_api.dispatch import call
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    Traced,
    as_array,
    broadcast_shapes,
    concrete,
    deliver,
    lowers,
    new,
    probe,
)
from refcomp.numpy_api.views import reshaped


def _product(a: Term, b: Term, dtype: DType) -> Term:
    # Equal halves stay as they are, even for a float32 result: a GPU multiplies them directly.
    common = a.dtype if a.dtype == b.dtype and is_half(a.dtype) and dtype.itemsize <= 4 else dtype
    return a.emit(ops.Matmul(dtype), a.astype(common), b.astype(common))


@lowers(np.matmul)
def matmul(recorder: Recorder, x1: Any, x2: Any, out: Any = None) -> Traced:
    a, b = as_array(recorder, x1), as_array(recorder, x2)
    (out,) = out if isinstance(out, tuple) else (out,)
    if a.shape and b.shape and (inner := b.shape[max(b.ndim - 2, 0)]) != a.shape[-1]:
        raise ValueError(
            "matmul: Input operand 1 has a mismatch in its core dimension 0, with gufunc "
            f"signature (n?,k),(k,m?)->(n?,m?) (size {inner} is different from {a.shape[-1]})"
        )
    like, dtype = probe(np.matmul, a, b, out=out), probe(np.matmul, a, b).dtype
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left = a.term if a.ndim > 1 else a.term.reshape((1, a.size))
    right = b.term if b.ndim > 1 else b.term.reshape((b.size, 1))
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    product = _product(left, right, dtype).reshape(shape)
    if out is not None and broadcast_shapes(shape, out.shape) == out.shape:
        core = len(shape) - len(batch)
        product = product.broadcast_to(out.shape[: out.ndim - core] + shape[len(batch) :])
    return deliver(product, like, out)


def _contract(a: Traced, b: Traced, a_axes: Any, b_axes: Any, dtype: DType) -> Term:
    """Sum over pairs of axes, as one product of two matrices."""
    if [a.shape[axis] for axis in a_axes] != [b.shape[axis] for axis in b_axes]:
        raise ValueError(f"shapes {a.shape} and {b.shape} not aligned")
    a_rest = [axis for axis in range(a.ndim) if axis not in a_axes]
    b_rest = [axis for axis in range(b.ndim) if axis not in b_axes]
    rows, columns = [a.shape[axis] for axis in a_rest], [b.shape[axis] for axis in b_rest]
    inner = math.prod(a.shape[axis] for axis in a_axes)
    left = a.term.transpose([*a_rest, *a_axes]).reshape((math.prod(rows), inner))
    right = b.term.transpose([*b_axes, *b_rest]).reshape((inner, math.prod(columns)))
    return _product(left, right, dtype).reshape(rows + columns)


@lowers(np.dot, np.ndarray.dot)
def dot(recorder: Recorder, a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    like = probe(np.dot, a, b, out)
    if out is not None and not out.layout.is_dense():
        raise ValueError("output array is not acceptable (must be a C-Array)")
    if a.shape and b.shape:
        product = _contract(a, b, [a.ndim - 1], [max(b.ndim - 2, 0)], like.dtype)
    else:
        product = a.converted(like.dtype) * b.converted(like.dtype)
    result = deliver(product, like, out)
    return result if result.shape or out is None else result[()]


@lowers(np.inner)
def inner(recorder: Recorder, a: Any, b: Any) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    return dot(recorder, a, b.swapaxes(-1, -2) if a.shape and b.ndim > 1 else b)


@lowers(np.vdot)
def vdot(recorder: Recorder, a: Any, b: Any) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    return dot(recorder, reshaped(a, (a.size,)), reshaped(b, (b.size,)))


@lowers(np.outer)
def outer(recorder: Recorder, a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    return call(
        recorder, np.multiply, (reshaped(a, (a.size, 1)), reshaped(b, (1, b.size))), {"out": out}
    )


@lowers(np.tensordot)
def tensordot(recorder: Recorder, a: Any, b: Any, axes: Any = 2) -> Traced:
    a, b, axes = as_array(recorder, a), as_array(recorder, b), concrete(axes)
    like = probe(np.tensordot, a, b, axes)
    a_axes, b_axes = axes if np.iterable(axes) else (tuple(range(-axes, 0)), tuple(range(axes)))
    a_axes, b_axes = normalize_axis_tuple(a_axes, a.ndim), normalize_axis_tuple(b_axes, b.ndim)
    return new(_contract(a, b, a_axes, b_axes, like.dtype), like)
