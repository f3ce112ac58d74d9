"""Sums, extrema, moments, arg-reductions and cumulative functions."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.ops.reductions import identity
from refcomp.ir.terms import Term
from refcomp.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    is_complex,
    is_float,
    is_half,
    is_inexact,
    widened,
)
from refcomp.numpy_api.broadcasting import assignable
from refcomp.numpy_api.complex_parts import parts
from refcomp.numpy_api.dispatch import call
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    Traced,
    as_array,
    concrete,
    deliver,
    lowerings,
    lowers,
    new,
    operand,
    probe,
    require_supported,
)
from refcomp.shapes.affine import Affine, Size, maximum, product
from refcomp.shapes.environment import Relation

_ABSENT: Any = object()
_ON_BOOLEANS: dict[np.ufunc, np.ufunc] = {
    np.logical_and: np.bitwise_and,
    np.logical_or: np.bitwise_or,
    np.logical_xor: np.bitwise_xor,
    np.add: np.bitwise_or,
    np.multiply: np.bitwise_and,
    np.maximum: np.bitwise_or,
    np.minimum: np.bitwise_and,
}


def _axes(x: Traced, axis: Any) -> tuple[int, ...]:
    if axis is None or not x.sizes:
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _combiner(ufunc: np.ufunc, dtype: DType) -> np.ufunc:
    return _ON_BOOLEANS.get(ufunc, ufunc) if dtype == BOOL else ufunc


def _loop_dtype(ufunc: np.ufunc, x: Traced, dtype: Any, out: Traced | None) -> DType:
    options: Any = {} if dtype is None else {"signature": (dtype, None, None)}
    dtypes = (None if out is None else out.dtype, x.dtype, None)
    loop = ufunc.resolve_dtypes(dtypes, reduction=True, casting="unsafe", **options)
    return require_supported(loop[0])


def _total(x: Term, combine: np.ufunc, axes: tuple[int, ...]) -> Term:
    """Halves are combined in float32 and rounded once."""
    return x.astype(widened(x.dtype)).reduce(combine, axes)


def _require_elements(x: Traced, axes: tuple[int, ...], message: str) -> None:
    x.recorder.require([Relation(x.sizes[axis], ">", 0) for axis in axes], ValueError, message)


def _flags(x: Traced, where: Any) -> Any:
    return where if where is True else operand(x.recorder, where)


def _mask(x: Traced, where: Any) -> Term | None:
    if where is True:
        return None
    return assignable(_flags(x, where).converted(BOOL), x.sizes).broadcast_to(x.sizes)


def reduce(
    recorder: Recorder,
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _ABSENT,
    where: Any = True,
) -> Traced:
    x, axis, keepdims = as_array(recorder, array), concrete(axis), concrete(keepdims)
    (out,) = out if isinstance(out, tuple) else (out,)
    start = {} if initial is _ABSENT else {"initial": initial}
    like = probe(ufunc.reduce, x, axis, dtype, out, keepdims, where=_flags(x, where), **start)
    loop, axes = _loop_dtype(ufunc, x, dtype, out), _axes(x, axis)
    if ufunc.identity is None and (not start or initial is None):
        what = f"zero-size array to reduction operation {ufunc.__name__} which has no identity"
        _require_elements(x, axes, what)
    combine, term = _combiner(ufunc, loop), x.converted(loop)
    if mask := _mask(x, where):
        term = mask.select(term, identity(combine, loop))
    result = _total(term, combine, axes)
    if start and initial is not None:
        first = operand(recorder, initial).converted(loop).astype(result.dtype)
        result = result.call(combine, first.reshape(()), result)
    return deliver((result.unsqueeze(axes) if keepdims else result).astype(loop), like, out)


def _sum_like(
    ufunc: np.ufunc, recorder: Recorder, a: Any, axis: Any = None, *args: Any, **kwargs: Any
) -> Any:
    return reduce(recorder, ufunc, a, axis, *args, **kwargs)


def _max_like(
    ufunc: np.ufunc, recorder: Recorder, a: Any, axis: Any = None, *args: Any, **kwargs: Any
) -> Any:
    dtype = BOOL if ufunc in (np.logical_and, np.logical_or) else None
    return reduce(recorder, ufunc, a, axis, dtype, *args, **kwargs)


for _lowering, _ufunc, _names in (
    (_sum_like, np.add, ["sum"]),
    (_sum_like, np.multiply, ["prod"]),
    (_max_like, np.maximum, ["max", "amax"]),
    (_max_like, np.minimum, ["min", "amin"]),
    (_max_like, np.logical_or, ["any"]),
    (_max_like, np.logical_and, ["all"]),
):
    _functions = [getattr(np.ndarray, _names[0]), *(getattr(np, name) for name in _names)]
    lowers(*_functions)(functools.partial(_lowering, _ufunc))


@lowers(np.ptp)
def ptp(
    recorder: Recorder, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False
) -> Any:
    ends = [reduce(recorder, u, a, axis, keepdims=keepdims) for u in (np.maximum, np.minimum)]
    return call(recorder, np.subtract, tuple(ends), {"out": out})


@lowers(np.count_nonzero)
def count_nonzero(recorder: Recorder, a: Any, axis: Any = None, *, keepdims: Any = False) -> Traced:
    x, axis, keepdims = as_array(recorder, a), concrete(axis), concrete(keepdims)
    like = probe(np.count_nonzero, x, axis, keepdims=keepdims)
    count = x.converted(BOOL).astype(INT64).reduce(np.add, _axes(x, axis))
    return new(count.unsqueeze(_axes(x, axis)) if keepdims else count, like)


def _count(x: Traced, axes: tuple[int, ...], mask: Term | None) -> Term | Size:
    if mask is None:
        return product(x.sizes[axis] for axis in axes)
    return mask.astype(FLOAT64).reduce(np.add, axes)


def _divided(total: Term, count: Term | Affine | float) -> Term:
    """NumPy divides in float64 and rounds. With an exact count, the narrow division is the same.

    A symbolic count is exact up to 2**24, and beyond that its rounding costs less than the sum's.
    """
    if is_complex(total.dtype):
        wide = total.astype(np.dtype(complex))
        return (wide / wide.constant(count).astype(wide.dtype)).astype(total.dtype)
    if isinstance(count, Affine):
        if total.dtype == FLOAT32:
            return total / count
    elif is_float(total.dtype) and not isinstance(count, Term):
        if float(total.dtype.type(count)) == count:
            return total / count
    return (total.astype(FLOAT64) / count).astype(total.dtype)


def _masked_sum(x: Term, axes: tuple[int, ...], mask: Term | None) -> Term:
    chosen = x if mask is None else mask.select(x, 0)
    return _total(chosen, _combiner(np.add, x.dtype), axes).astype(x.dtype)


@lowers(np.mean, np.ndarray.mean)
def mean(
    recorder: Recorder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Traced:
    x, axis, keepdims = as_array(recorder, a), concrete(axis), concrete(keepdims)
    like = probe(np.mean, x, axis, dtype, out, keepdims, where=_flags(x, where))
    if dtype is None:
        dtype = FLOAT64 if x.dtype.kind in "biu" else FLOAT32 if is_half(x.dtype) else None
    axes, mask = _axes(x, axis), _mask(x, where)
    total = _masked_sum(x.converted(_loop_dtype(np.add, x, dtype, out)), axes, mask)
    result = _divided(total, _count(x, axes, mask))
    return deliver(result.unsqueeze(axes) if keepdims else result, like, out)


def _spread(
    function: Any,
    recorder: Recorder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Traced:
    """np.var and np.std."""
    x, axis, keepdims = as_array(recorder, a), concrete(axis), concrete(keepdims)
    if correction is not None and concrete(ddof) != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    ddof = concrete(ddof if correction is None else correction)
    like = probe(function, x, axis, dtype, out, 0, keepdims, where=_flags(x, where))
    loop = np.dtype(dtype) if dtype is not None else FLOAT64 if x.dtype.kind in "biu" else x.dtype
    if not is_inexact(loop) or (dtype is not None and "c" in (loop.kind, x.dtype.kind)):
        raise RefcompError(f"A variance in {loop} is not supported.", "Leave out dtype=.")
    if is_complex(loop):
        options = {"axis": axis, "ddof": ddof, "keepdims": keepdims, "where": where}
        re, im = (_spread(np.var, recorder, part, **options) for part in parts(x))
        both = re.term + im.term
        return deliver(both.call(np.sqrt) if function is np.std else both, like, out)
    axes, mask, term = _axes(x, axis), _mask(x, where), x.converted(loop)
    count = _count(x, axes, mask)
    if mask is None and not is_half(loop) and np.can_cast(x.dtype, loop):
        squares = term.emit(ops.SquaredDeviations(axes), term)
    else:  # step by step, to round and to overflow where NumPy does
        centre = _divided(_masked_sum(term, axes, mask), count).unsqueeze(axes)
        common = np.result_type(x.dtype, loop)
        deviations = x.converted(common) - centre.astype(common)
        squares = _masked_sum((deviations * deviations).astype(loop), axes, mask)
    if isinstance(count, Affine) and not isinstance(ddof, int):
        count = term.constant(count, FLOAT64)
    freedom = count - ddof
    if isinstance(freedom, Term):
        freedom = freedom.call(np.maximum, freedom, 0)
    else:
        freedom = maximum(freedom, 0) if isinstance(freedom, Affine) else max(freedom, 0)
    result = _divided(squares, freedom)
    result = result.call(np.sqrt) if function is np.std else result
    return deliver(result.unsqueeze(axes) if keepdims else result, like, out)


def _position(
    function: Any,
    recorder: Recorder,
    a: Any,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: Any = False,
) -> Traced:
    """np.argmax and np.argmin."""
    x, axis, keepdims = as_array(recorder, a), concrete(axis), concrete(keepdims)
    like, axes = probe(function, x, axis, out, keepdims=keepdims), _axes(x, axis)
    _require_elements(x, axes, f"attempt to get {function.__name__} of an empty sequence")
    term = x.converted(widened(x.dtype))
    if is_complex(x.dtype):  # the first that is the extreme one, or has a NaN
        best = term.reduce(np.maximum if function is np.argmax else np.minimum, axes)
        term, function = term.equals(best.unsqueeze(axes)) | term.call(np.isnan), np.argmax
    term, along = (term, axes[0]) if len(axes) == 1 else (term.reshape((x.count,)), 0)
    combine = np.maximum if function is np.argmax else np.minimum
    result = term.emit(ops.ArgReduce(combine, along), term)
    return deliver(result.unsqueeze(axes) if keepdims else result, like, out)


def accumulate(
    recorder: Recorder,
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
) -> Traced:
    x, axis = as_array(recorder, array), concrete(axis)
    (out,) = out if isinstance(out, tuple) else (out,)
    like, loop = probe(ufunc.accumulate, x, axis, dtype, out), _loop_dtype(ufunc, x, dtype, out)
    term = x.converted(loop).astype(widened(loop))
    result = term.emit(ops.Accumulate(_combiner(ufunc, loop), *_axes(x, axis)), term)
    return deliver(result.astype(loop), like, out)


def _cumulative(
    ufunc: np.ufunc,
    recorder: Recorder,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    x = as_array(recorder, a)
    if axis is None or not x.sizes:
        x, axis = new(x.term.reshape((x.count,))), 0 if axis is None else axis
    return accumulate(recorder, ufunc, x, axis, dtype, out)


_parameter: Any
for _family, _parameter, _name in (
    (_spread, np.var, "var"),
    (_spread, np.std, "std"),
    (_position, np.argmax, "argmax"),
    (_position, np.argmin, "argmin"),
    (_cumulative, np.add, "cumsum"),
    (_cumulative, np.multiply, "cumprod"),
):
    lowerings[getattr(np, _name)] = functools.partial(_family, _parameter)
    lowerings[getattr(np.ndarray, _name)] = lowerings[getattr(np, _name)]
