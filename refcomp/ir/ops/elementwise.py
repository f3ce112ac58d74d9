"""Primitives that compute each element from the matching elements of their operands.

Operands broadcast, but are never converted: every change of dtype is a `Cast`.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.ir.graph import Op
from refcomp.ir.types import BOOL, FLOAT32, FLOAT64, DType, Type, complex_of, is_complex, part_of
from refcomp.shapes.affine import Shape, Size

COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def broadcast(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            assert size == 1 or result[axis] in (1, size)
            result[axis] = result[axis] if size == 1 else size
    return tuple(result)


class Pointwise(Op):
    may_hold_sizes = False

    def result_dtype(self, *dtypes: DType) -> DType:
        raise NotImplementedError

    def infer(self, *operands: Type) -> Type:
        dtype = self.result_dtype(*(operand.dtype for operand in operands))
        return Type(dtype, broadcast(*(operand.shape for operand in operands)))


@dataclass(frozen=True)
class Ufunc(Pointwise):
    """One inner loop of a NumPy ufunc. NumPy gives both the type rule and the oracle."""

    ufunc: np.ufunc
    output: int = 0  # which result, for divmod, modf and frexp

    @property
    def name(self) -> str:
        return self.ufunc.__name__

    def result_dtype(self, *dtypes: DType) -> DType:
        loop = _loop(self.ufunc, dtypes)
        assert loop[: len(dtypes)] == dtypes
        return loop[len(dtypes) + self.output]

    def evaluate(self, *operands: Any) -> Any:
        if self.ufunc is np.power and operands[1].dtype.kind == "i":
            # A negative exponent has a check of its own, unless a mask or a branch hides it.
            return np.power(operands[0], np.maximum(operands[1], 0))
        result = self.ufunc(*operands)
        return result[self.output] if self.ufunc.nout > 1 else result

    def spell(self, *operands: str) -> str:
        return f"{self.name}({', '.join(operands)})" + f"[{self.output}]" * (self.ufunc.nout > 1)


@functools.cache
def _loop(ufunc: np.ufunc, dtypes: tuple[DType, ...]) -> tuple[DType, ...]:
    return ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))


@dataclass(frozen=True)
class Erf(Pointwise):
    """The error function, for which NumPy has no ufunc."""

    def result_dtype(self, *dtypes: DType) -> DType:
        assert dtypes[0] in (FLOAT32, FLOAT64)
        return dtypes[0]

    def evaluate(self, *operands: Any) -> Any:
        return np.vectorize(math.erf, [operands[0].dtype])(operands[0])


@dataclass(frozen=True)
class Select(Pointwise):
    """`np.where(condition, a, b)`."""

    def result_dtype(self, *dtypes: DType) -> DType:
        condition, a, b = dtypes
        assert condition == BOOL and a == b
        return a

    def evaluate(self, *operands: Any) -> Any:
        return np.where(*operands)


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: DType

    def result_dtype(self, *dtypes: DType) -> DType:
        return self.dtype

    def evaluate(self, *operands: Any) -> Any:
        is_cut = is_complex(operands[0].dtype) and self.dtype.kind not in "bc"
        return (operands[0].real if is_cut else operands[0]).astype(self.dtype)


@dataclass(frozen=True)
class Imaginary(Pointwise):
    """That part of a complex number. A cast gives the other."""

    def result_dtype(self, *dtypes: DType) -> DType:
        assert is_complex(dtypes[0])
        return part_of(dtypes[0])

    def evaluate(self, *operands: Any) -> Any:
        return operands[0].imag.copy()


@dataclass(frozen=True)
class Complex(Pointwise):
    """From its two parts."""

    def result_dtype(self, *dtypes: DType) -> DType:
        assert dtypes[0] == dtypes[1] and dtypes[0] in (FLOAT32, FLOAT64)
        return complex_of(dtypes[0])

    def evaluate(self, *operands: Any) -> Any:
        parts = np.stack(np.broadcast_arrays(*operands), -1)
        return np.ascontiguousarray(parts).view(complex_of(parts.dtype))[..., 0]


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """The same bits as another dtype of the same width."""

    dtype: DType

    def result_dtype(self, *dtypes: DType) -> DType:
        assert dtypes[0].itemsize == self.dtype.itemsize
        return self.dtype

    def evaluate(self, *operands: Any) -> Any:
        return operands[0].view(self.dtype).copy()


@dataclass(frozen=True)
class Copy(Pointwise):
    """The operand as it is now. Where its memory is written later, this is what gets stored."""

    def result_dtype(self, *dtypes: DType) -> DType:
        return dtypes[0]

    def evaluate(self, *operands: Any) -> Any:
        return operands[0].copy()


@dataclass(frozen=True)
class Hold(Copy):
    """A copy that the schedule always stores: it ends a kernel."""
