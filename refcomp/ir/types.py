"""The type of a value: dtype, shape, what it is to Python, and where it lives."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from refcomp.shapes.affine import Shape

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
INT8: DType = np.dtype(np.int8)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Kind(enum.Enum):
    """What the user's program sees. It decides promotion, and whether a write is possible."""

    PYTHON = "Python scalar"
    SCALAR = "NumPy scalar"
    ARRAY = "array"


@dataclass(frozen=True, slots=True)
class Type:
    dtype: DType
    shape: Shape
    kind: Kind = Kind.ARRAY
    device: str = "cpu"

    def __str__(self) -> str:
        if self.kind is Kind.PYTHON:
            return type(self.dtype.type(0).item()).__name__
        sizes = f"[{', '.join(map(str, self.shape))}]" if self.kind is Kind.ARRAY else ""
        device = "" if self.device == "cpu" else f" on {self.device}"
        return short_name(self.dtype) + sizes + device


def is_bfloat16(dtype: DType) -> bool:
    # By name, so that ml_dtypes is needed only by those who already hold such an array.
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether it has derivatives."""
    return dtype.kind in "fc" or is_bfloat16(dtype)


def part_of(dtype: DType) -> DType:
    """That of a complex number's parts. Any other dtype stays."""
    return np.dtype(dtype.char.lower()) if is_complex(dtype) else dtype


def complex_of(dtype: DType) -> DType:
    return np.dtype(dtype.char.upper())


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def is_supported(dtype: DType) -> bool:
    known = dtype.char in "?bhilqBHILQefdFD" and dtype.isbuiltin != 2
    return (known or is_bfloat16(dtype)) and dtype.isnative


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done: float32 for the 16-bit floats."""
    return FLOAT32 if is_half(dtype) else dtype


def integer_like(dtype: DType, signed: bool) -> DType:
    """The integer dtype of the same width."""
    return np.dtype(f"{'i' if signed else 'u'}{dtype.itemsize}")


@functools.cache
def short_name(dtype: DType) -> str:
    if dtype.kind == "b":
        return "bool"
    return "bf16" if is_bfloat16(dtype) else f"{dtype.kind}{8 * dtype.itemsize}"
