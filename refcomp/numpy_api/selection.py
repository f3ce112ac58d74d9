"""Choosing element by element: `where`, `clip` and `nan_to_num`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, DType, is_complex
from refcomp.numpy_api.broadcasting import broadcast_shapes, fitted
from refcomp.numpy_api.complex_parts import joined, parts
from refcomp.numpy_api.dispatch import call, on_host
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    HostScalar,
    Traced,
    as_array,
    deliver,
    lowers,
    new,
    operand,
    probe,
)


@lowers(np.where)
def where(recorder: Recorder, condition: Any, *choices: Any) -> Any:
    if not choices:
        return call(recorder, np.nonzero, (condition,), {})
    operands = [operand(recorder, x) for x in (condition, *choices)]
    like = probe(np.where, *operands)
    shape = broadcast_shapes(recorder, *(x.sizes for x in operands))
    if_true, if_false = (fitted(_chosen(x, like.dtype), shape) for x in operands[1:])
    return new(fitted(operands[0].converted(BOOL), shape).select(if_true, if_false), like)


def _chosen(x: Traced, dtype: DType) -> Term:
    if isinstance(x, HostScalar) and x.python_type is int:
        return operand(x.recorder, on_host(as_where_converts, x, dtype)).term
    return x.converted(dtype)


def as_where_converts(number: int, dtype: DType) -> Any:
    """Whether an int that does not fit wraps or raises depends on NumPy's version."""
    return np.where(True, number, np.zeros((), dtype)).astype(dtype)[()]


@lowers(np.clip)
def clip_function(recorder: Recorder, a: Any, *args: Any, **kwargs: Any) -> Any:
    """Sorts out the two spellings of the bounds."""
    given = dict(zip(("a_min", "a_max", "out"), args)) | kwargs
    bounds: dict[str, Any] = {name: None for name in given if name.endswith(("min", "max"))}
    np.clip(0, **bounds)  # raises for a missing bound, or for both spellings
    renamed = {name.removeprefix("a_"): value for name, value in given.items()}
    return call(recorder, np.ndarray.clip, (a,), renamed)


@lowers(np.ndarray.clip)
def clip(recorder: Recorder, a: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
    x = as_array(recorder, a)
    low, high = _bound(x, min, operator.le, "min"), _bound(x, max, operator.ge, "max")
    if low is None and high is None:
        return call(recorder, np.positive, (x,), {"out": out})
    if low is None or high is None:
        ufunc, bound = (np.minimum, high) if low is None else (np.maximum, low)
        return call(recorder, ufunc, (x, bound), {"out": out})
    like = probe(np.clip, x, low, high, out)
    dtype = probe(np.clip, x, low, high).dtype
    shape = broadcast_shapes(recorder, *(y.sizes for y in (x, low, high, out) if y is not None))
    value, floor, ceiling = (fitted(y.converted(dtype), shape) for y in (x, low, high))
    clipped = value.call(np.minimum, value.call(np.maximum, value, floor), ceiling)
    return deliver(clipped.broadcast_to(shape), like, out)


def _bound(x: Traced, bound: Any, is_beyond: Any, limit: str) -> Traced | None:
    """A Python int beyond the dtype's range is no bound at all."""
    if bound is None:
        return None
    traced = operand(x.recorder, bound)
    if isinstance(traced, HostScalar) and traced.python_type is int and x.dtype.kind in "iu":
        if on_host(is_beyond, traced, getattr(np.iinfo(x.dtype), limit)):
            return None
    return traced


@lowers(np.nan_to_num)
def nan_to_num(
    recorder: Recorder, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Traced:
    array = as_array(recorder, x)
    like, term = probe(np.nan_to_num, array), array.term
    if is_complex(array.dtype):
        options = {"nan": nan, "posinf": posinf, "neginf": neginf}
        term = joined(*(nan_to_num(recorder, y, **options) for y in parts(array))).term
    if array.dtype.kind == "f":
        limits = np.finfo(array.dtype)
        for is_special, given, default in (
            (term.call(np.isnan), nan, 0.0),
            (term.equals(np.inf), posinf, limits.max),
            (term.equals(-np.inf), neginf, limits.min),
        ):
            stand_in = operand(recorder, default if given is None else given)
            term = is_special.select(stand_in.converted(array.dtype), term)
    return new(term, like)
