"""Casts that hardware lacks, or that it does differently from NumPy, as several that it has."""

from __future__ import annotations

import numpy as np

from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, is_half


def convert(x: Term, dtype: DType) -> Term:
    if x.dtype == dtype:
        return x
    if is_half(x.dtype):
        return convert(x.astype(FLOAT32), dtype)
    if dtype == BOOL:
        return x.differs(0)
    if is_half(dtype):
        return _ready_to_round(x, dtype).astype(dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        # C leaves a float that does not fit undefined. By way of a wider signed integer, one
        # such as -1.0 wraps around as it does in NumPy.
        if dtype == np.uint64:
            return (x < 0).select(x.astype(INT64).astype(dtype), x.astype(dtype))
        return x.astype(INT32 if np.can_cast(dtype, INT32) else INT64).astype(dtype)
    return x.astype(dtype)


def _ready_to_round(x: Term, half: DType) -> Term:
    """A float32 that rounds to the half as `x` itself would. Rounding twice to nearest may not."""
    is_small_enough = x.dtype.itemsize < 4 or (x.dtype.kind in "iu" and half.kind == "f")
    if x.dtype == FLOAT32 or is_small_enough:
        return x.astype(FLOAT32)
    if _rounds_twice(half):  # the addition keeps Triton from making one cast of the two
        return x.astype(FLOAT32) + 0 if x.dtype.kind in "iu" else x.astype(FLOAT32)
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        spare = (1 << 11) - 1  # the bits that a float64 may lose
        sticky = (x | spare) - spare | ((x & spare) + spare & spare + 1)
        x = (abs(x.astype(FLOAT64)) < 2.0**53).select(x, sticky)
    exact = x.astype(FLOAT64)
    nearest = exact.astype(FLOAT32)
    error = abs(nearest.astype(FLOAT64)) - abs(exact)
    towards_zero = nearest.bitcast(INT32) - (error > 0).astype(INT32)
    return (towards_zero | (abs(error) > 0).astype(INT32)).bitcast(FLOAT32)


def _rounds_twice(half: DType) -> bool:
    """Whether the dtype's own cast goes through float32, as older releases of ml_dtypes do."""
    one = np.ones(1, half)
    gap = float((one.view(np.uint16) + 1).view(half)[0]) - 1
    return bool(np.array(1 + gap / 2 + 2.0**-40).astype(half) == one)
