"""Primitives without operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.ir.graph import Op
from refcomp.ir.types import INT64, Array, DType, Type
from refcomp.shapes.affine import Shape, Size, static


@dataclass(frozen=True)
class Constant(Op):
    """Held as bytes, so that 0.0 and -0.0 differ and a NaN equals itself."""

    dtype: DType
    shape: tuple[int, ...]
    data: bytes

    may_hold_sizes = False

    @staticmethod
    def of(value: Any, dtype: DType | None = None) -> Constant:
        array = np.asarray(value, dtype)
        return Constant(array.dtype, array.shape, array.tobytes())

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def infer(self, *operands: Type) -> Type:
        return Type(self.dtype, self.shape)

    def evaluate(self, *operands: Any) -> Array:
        return self.array.copy()

    def spell(self, *operands: str) -> str:
        text = np.array2string(self.array, threshold=6, edgeitems=2, separator=", ")
        return " ".join(text.split()) if self.shape else str(self.array[()])


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., length - 1."""

    length: Size

    def infer(self, *operands: Type) -> Type:
        return Type(INT64, (self.length,))

    def evaluate(self, *operands: Any) -> Array:
        return np.arange(*static((self.length,)), dtype=INT64)


@dataclass(frozen=True)
class SizeOf(Op):
    """A symbolic size as a value."""

    size: Size

    def infer(self, *operands: Type) -> Type:
        return Type(INT64, ())

    def evaluate(self, *operands: Any) -> Array:
        return np.array(self.size, INT64)

    def spell(self, *operands: str) -> str:
        return str(self.size)


@dataclass(frozen=True, eq=False)
class Empty(Op):
    """Memory with no contents yet. No two are equal, so two are never merged into one."""

    dtype: DType
    shape: Shape

    def infer(self, *operands: Type) -> Type:
        return Type(self.dtype, self.shape)

    def evaluate(self, *operands: Any) -> Array:
        return np.zeros(static(self.shape), self.dtype)

    def spell(self, *operands: str) -> str:
        return "empty()"
