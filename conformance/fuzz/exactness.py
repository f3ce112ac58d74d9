"""What a correct compiler may change about a value, worked out from the data at hand.

A value is exact if every permitted order of evaluation gives the same number. An inexact one has a
bound on its relative error, and may only enter ops that keep such a bound.
"""

from dataclasses import dataclass

import numpy as np

from conformance.dtypes import Array, DType, float_info, is_float
from conformance.tolerance import Tolerance

# Beyond this a comparison says little, and errors no longer simply add.
LARGEST_ERROR = 0.07


@dataclass
class Accuracy:
    """Shared by all the views of one buffer, since a write through one reaches them all."""

    error: float = 0
    signed_zeros: bool = True

    def tolerance(self, dtype: DType) -> Tolerance:
        # An ulp is at least half of epsilon, relative to the value.
        ulps = 2 * self.error / epsilon(dtype) if self.error else 0
        return Tolerance(ulps, self.signed_zeros)


def epsilon(dtype: DType) -> float:
    return float(float_info(dtype).eps)


def keeps_relative_error(values: Array) -> bool:
    """Whether the values are clear of overflow and underflow, where relative bounds fail."""
    info, sizes = float_info(values.dtype), abs(values.astype(np.float64))
    normal = (sizes >= 4 * float(info.tiny)) & (sizes <= float(info.max) / 4)
    return bool(np.all(normal | (sizes == 0)))


def sums_exactly(terms: Array, axis: int | tuple[int, ...] | None, dtype: DType) -> bool:
    """Whether every partial sum fits `dtype`. NaN and infinities win in any order."""
    sizes = abs(terms.astype(np.float64))
    sizes = np.where(np.isfinite(sizes), sizes, 0)
    return _fits(np.max(sizes.sum(axis), initial=0), _quantum(sizes), dtype)


def multiplies_exactly(left: Array, right: Array, dtype: DType) -> bool:
    """Whether every partial sum of `left @ right` fits the narrowest float involved."""
    floats = [kind for kind in (left.dtype, right.dtype, dtype) if is_float(kind)]
    left, right = abs(left.astype(np.float64)), abs(right.astype(np.float64))
    if not (np.isfinite(left).all() and np.isfinite(right).all()):
        return False
    total, quantum = np.max(left @ right, initial=0), _quantum(left) * _quantum(right)
    return all(_fits(total, quantum, kind) for kind in floats)


def _fits(total: float, quantum: float, dtype: DType) -> bool:
    info = float_info(dtype)
    # The margin above the subnormals lets a mean divide the sum by a power of two.
    smallest = float(info.tiny) * (2**20 if dtype.itemsize > 2 else 1)
    return bool(quantum >= smallest and total <= min(quantum * 2**info.nmant, float(info.max)))


def _quantum(sizes: Array) -> float:
    """The largest power of two, up to one, that divides all of these finite magnitudes."""
    fractions, exponents = np.frexp(sizes[sizes != 0])
    bits = np.ldexp(fractions, 53).astype(np.int64)
    return float(np.ldexp((bits & -bits).astype(np.float64), exponents - 53).min(initial=1))
