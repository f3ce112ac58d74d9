"""Choosing element by element: `where`, `clip` and `nan_to_num`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, DType
from refcomp.numpy_api.dispatch import call, evaluate_now, on_host
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    HostScalar,
    Traced,
    as_array,
    broadcast_shapes,
    deliver,
    lowers,
    new,
    operand,
    probe,
)


@lowers(np.where)
def where(recorder: Recorder, condition: Any, *choices: Any) -> Any:
    if not choices:
        return evaluate_now(recorder, np.where, condition)
    operands = [operand(recorder, x) for x in (condition, *choices)]
    like = probe(np.where, *operands)
    broadcast_shapes(*(x.shape for x in operands))
    if_true, if_false = (_chosen(x, like.dtype) for x in operands[1:])
    return new(operands[0].converted(BOOL).select(if_true, if_false), like)


def _chosen(x: Traced, dtype: DType) -> Term:
    if isinstance(x, HostScalar) and x.python_type is int:
        return operand(x.recorder, on_host(as_where_converts, x, dtype)).term
    return x.converted(dtype)


def as_where_converts(number: int, dtype: DType) -> Any:
    """Whether an int that does not fit wraps or raises depends on NumPy's version."""
    return np.where(True, number, np.zeros((), dtype)).astype(dtype)[()]


@lowers(np.clip, np.ndarray.clip)
def clip(
    recorder: Recorder,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    x = as_array(recorder, a)
    low = _bound(x, min if a_min is None else a_min, operator.le, "min")
    high = _bound(x, max if a_max is None else a_max, operator.ge, "max")
    if low is None and high is None:
        return call(recorder, np.positive, (x,), {"out": out})
    if low is None or high is None:
        ufunc, bound = (np.minimum, high) if low is None else (np.maximum, low)
        return call(recorder, ufunc, (x, bound), {"out": out})
    like = probe(np.clip, x, low, high, out)
    dtype = probe(np.clip, x, low, high).dtype
    shape = broadcast_shapes(*(y.shape for y in (x, low, high, out) if y is not None))
    value, floor, ceiling = (y.converted(dtype) for y in (x, low, high))
    clipped = value.call(np.minimum, value.call(np.maximum, value, floor), ceiling)
    return deliver(clipped.broadcast_to(shape), like, out)


def _bound(x: Traced, bound: Any, is_beyond: Any, limit: str) -> Traced | None:
    """A Python int beyond the dtype's range is no bound at all."""
    if bound is None:
        return None
    traced = operand(x.recorder, bound)
    if traced.python_type is int and x.dtype.kind in "iu":
        if on_host(is_beyond, traced, getattr(np.iinfo(x.dtype), limit)):
            return None
    return traced


@lowers(np.nan_to_num)
def nan_to_num(
    recorder: Recorder, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Traced:
    array = as_array(recorder, x)
    like, term = probe(np.nan_to_num, array), array.term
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
