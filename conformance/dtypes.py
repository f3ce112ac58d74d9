"""The dtypes under test, and the values of each at which implementations tend to differ."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(bool)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INTEGERS: tuple[DType, ...] = tuple(
    np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (64, 32, 16, 8)
)
FULL_FLOATS: tuple[DType, ...] = (np.dtype("float64"), np.dtype("float32"))
FLOATS: tuple[DType, ...] = (*FULL_FLOATS, np.dtype("float16"), BFLOAT16)
DTYPES = (*FLOATS, *INTEGERS, BOOL)
NUMBERS = (*FLOATS, *INTEGERS)
# One dtype of each width, for ops that move elements without looking at them.
WIDTHS = tuple(np.dtype(name) for name in ("float32", "int64", "float16", "bool"))
# One float and one integer.
KINDS = tuple(np.dtype(name) for name in ("float32", "int16"))


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def float_info(dtype: DType) -> Any:
    """`np.finfo`, which does not know bfloat16 by itself."""
    finfo: Any = ml_dtypes.finfo
    return finfo(dtype)


def wider(dtype: DType) -> DType:
    """A float type precise enough to measure the rounding errors of `dtype`."""
    return np.dtype(np.longdouble if dtype == np.float64 else np.float64)


def spell(dtype: DType) -> str:
    """The dtype as source code."""
    return "ml_dtypes.bfloat16" if dtype == BFLOAT16 else f"np.{dtype.name}"


def edge_values(dtype: DType) -> Array:
    if dtype == BOOL:
        return np.array([False, True])
    if not is_float(dtype):
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        near_zero = [0, 1, 2, 3, 7, -1, -2, -7]
        near_limits = [low, low + 1, high // 2 + 1, high - 1, high]
        shift_counts = [bits - 1, bits, bits + 1]
        integers = {value for value in near_zero + near_limits + shift_counts if value >= low}
        return np.array(sorted(integers), dtype)
    info = float_info(dtype)
    limits = [info.smallest_subnormal, info.tiny, info.max, np.inf]
    near_one = [1 - float(info.epsneg), 1, 1 + float(info.eps)]
    ties = [0.5, 1.5, 2.5]
    # exp overflows just past the last of these.
    sizes = np.array([0, *limits, *near_one, *ties, 2, 3, np.log(float(info.max))], np.float64)
    return np.concatenate([[np.nan], sizes, -sizes]).astype(dtype)


def defined_casts(values: Array, target: DType) -> Array:
    """Which values have a defined cast to `target`: a float outside an integer's range has none."""
    if not is_float(values.dtype) or target not in INTEGERS:
        return np.ones(values.shape, bool)
    wide, limits = values.astype(np.float64), np.iinfo(target)
    return np.asarray((wide >= float(limits.min)) & (wide < float(limits.max + 1)))
