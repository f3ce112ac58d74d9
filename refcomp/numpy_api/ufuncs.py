"""Elementwise ufuncs, with `out=`, `where=` and `dtype=`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.ops.elementwise import COMPARISONS
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, FLOAT64, DType, Kind, is_complex
from refcomp.numpy_api.broadcasting import are_equal, broadcast_shapes, fitted
from refcomp.numpy_api.complex_parts import joined, parts
from refcomp.numpy_api.composing import require_real
from refcomp.numpy_api.dispatch import call, is_erf, on_host
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    HostScalar,
    RunTimeInt,
    Traced,
    as_array,
    concrete,
    lowerings,
    lowers,
    new,
    operand,
    probe,
    require_supported,
)
from refcomp.shapes.affine import Shape

UFUNCS = frozenset(
    ufunc
    for ufunc in vars(np).values()
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None and ufunc is not np.isnat
)


def apply_ufunc(
    ufunc: np.ufunc,
    recorder: Recorder,
    *args: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: str = "K",
    subok: bool = True,
) -> Any:
    operands = [operand(recorder, x) for x in args[: ufunc.nin]]
    mask = None if where is True else as_array(recorder, where)
    if order in ("A", "a"):
        order = "F" if all(x.is_fortran() for x in operands) else "C"
    options: dict[str, Any] = {"dtype": dtype, "casting": casting, "order": order}
    if mask is not None or out is not None:
        options |= {"where": True if mask is None else operand(recorder, where), "out": out}
    out = None if out is ... else out  # asks only for an array in place of a scalar
    targets = [*args[ufunc.nin :], *(out if isinstance(out, tuple) else [out]), None][: ufunc.nout]
    arrays = [t for t in targets if isinstance(t, Traced) and t.kind is Kind.ARRAY]
    if not all(array.is_writeable() for array in arrays):  # NumPy asks this before it picks a loop
        raise ValueError("output array is read-only")
    likes = probe(ufunc, *operands, *args[ufunc.nin :], **options)

    shape = broadcast_shapes(
        recorder, *(x.sizes for x in [*operands, mask, *targets] if x is not None)
    )
    for target in (t for t in targets if t is not None):
        if not are_equal(recorder, target.sizes, shape, ValueError, "non-broadcastable output"):
            raise ValueError(
                f"non-broadcastable output operand with shape {target.sizes} doesn't match the "
                f"broadcast shape {shape}"
            )
    condition = None if mask is None else fitted(mask.converted(BOOL), shape)
    terms = _compute(ufunc, operands, dtype, condition, shape)

    results = []
    for term, like, target in zip(terms, likes if ufunc.nout > 1 else [likes], targets):
        if target is None:
            results.append(new(term.broadcast_to(shape), like))
            continue
        term = term.astype(target.dtype)
        if condition is not None:
            term = condition.select(term, fitted(target.term, shape))
        target.write(fitted(term, target.sizes))
        results.append(target)
    return tuple(results) if ufunc.nout > 1 else results[0]


def _compute(
    ufunc: np.ufunc, operands: list[Traced], dtype: Any, condition: Term | None, shape: Shape
) -> list[Term]:
    if ufunc in COMPARISONS and (answer := _compare_out_of_range(ufunc, *operands)):
        return [answer]
    if ufunc in COMPARISONS and all(x.dtype.kind in "iu" for x in operands):  # in range or not
        operands = [
            new(x.term, kind=Kind.SCALAR) if isinstance(x, RunTimeInt) else x for x in operands
        ]
    loop = loop_dtypes(ufunc, operands, dtype)
    terms = [fitted(x.converted(wanted), shape) for x, wanted in zip(operands, loop)]
    if (
        ufunc is np.power
        and loop[1].kind == "i"
        and operands[1].dtype.kind == "i"
        and 0 not in shape
    ):
        is_negative = terms[1] < 0 if condition is None else (terms[1] < 0) & condition
        message = "Integers to negative integer powers are not allowed."
        operands[0].recorder.check(~is_negative.reduce(np.bitwise_or), ValueError, message)
    if is_erf(ufunc):
        require_real("erf", loop[0])
        return [terms[0].emit(ops.Erf(), *terms)]
    return [terms[0].emit(ops.Ufunc(ufunc, k), *terms) for k in range(ufunc.nout)]


def loop_dtypes(ufunc: np.ufunc, operands: list[Traced], dtype: Any = None) -> tuple[DType, ...]:
    """The dtypes of the inner loop that NumPy picks. Python ints and floats are weak."""
    weak = [x.kind is Kind.PYTHON and x.dtype != BOOL for x in operands]
    given = [x.python_type if w and not all(weak) else x.dtype for x, w in zip(operands, weak)]
    outputs = [None if dtype is None else np.dtype(dtype)] * ufunc.nout
    options: Any = {} if dtype is None else {"signature": (*[None] * ufunc.nin, *outputs)}
    loop = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), casting="unsafe", **options)
    return tuple(map(require_supported, loop))


def _compare_out_of_range(ufunc: np.ufunc, a: Traced, b: Traced) -> Term | None:
    """`uint8_array < 300` is all true, where `uint8_array + 300` is an error."""
    for number, other in ((a, b), (b, a)):
        is_int = isinstance(number, HostScalar) and number.python_type is int
        if is_int and other.dtype.kind in "iu":
            limits = np.iinfo(other.dtype)
            if side := concrete(on_host(side_of_range, number, limits.min, limits.max)):
                answer = ufunc(side, 0) if number is a else ufunc(0, side)
                return other.recorder.emit(ops.Constant.of(answer))
    return None


def side_of_range(number: int, low: int, high: int) -> int:
    return (number > high) - (number < low)


lowerings.update({ufunc: functools.partial(apply_ufunc, ufunc) for ufunc in UFUNCS})


@lowers(np.ufunc.__call__)
def other_ufunc(recorder: Recorder, ufunc: np.ufunc, *args: Any, **options: Any) -> Any:
    """Also for one from outside NumPy that `_compute` knows."""
    if not is_erf(ufunc):
        return call(recorder, ufunc, args, options)
    return apply_ufunc(ufunc, recorder, *args, **options)


@lowers(np.ufunc.outer)
def outer(recorder: Recorder, ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_array(recorder, a), as_array(recorder, b)
    np.empty((0,) * (a.ndim + b.ndim))  # raises NumPy's error for too many axes
    return call(recorder, ufunc, (a[(..., *[None] * b.ndim)], b), options)


@lowers(np.round, np.around, np.ndarray.round)
def round_(recorder: Recorder, a: Any, decimals: int = 0, out: Any = None) -> Any:
    x, decimals = operand(recorder, a), concrete(decimals)
    like = probe(np.round, x, decimals, out)
    if x.dtype.kind in "iu" and decimals >= 0:
        result = x if probe(_rounds_to_itself, x) else new(x.term, like)
        return result if out is None else apply_ufunc(np.positive, recorder, x, out=out)
    if decimals == 0:
        return apply_ufunc(np.rint, recorder, x, out=out)
    if is_complex(x.dtype) and out is None:
        rounded = (round_(recorder, as_array(recorder, part), decimals) for part in parts(x))
        return new(joined(*rounded).term, like)
    if out is not None or abs(decimals) > 22:
        raise RefcompError(
            "np.round to decimal places is not supported with out=, or beyond 22 places.",
            "Scale, call np.rint and scale back.",
        )
    scale = x.term.constant(10.0 ** abs(decimals), x.dtype if x.dtype.kind not in "iu" else FLOAT64)
    wide = x.term.astype(scale.dtype)
    if decimals > 0:
        return new(((wide * scale).call(np.rint) / scale).astype(like.dtype), like)
    return new(((wide / scale).call(np.rint) * scale).astype(like.dtype), like)


def _rounds_to_itself(x: Any) -> bool:
    return np.round(x) is x


@lowers(np.ndarray.conj, np.ndarray.conjugate)
def conjugate(recorder: Recorder, a: Traced) -> Any:
    """NumPy's own real dtypes give the array itself, and bfloat16 a new one."""
    is_itself = (
        probe(lambda x: x.conj() is x, a) if a.kind is Kind.ARRAY else not is_complex(a.dtype)
    )
    return a if is_itself else apply_ufunc(np.conjugate, recorder, a)
