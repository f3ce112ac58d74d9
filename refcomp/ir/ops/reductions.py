"""Primitives that combine elements along axes. All but a float product may be regrouped."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.ir.graph import Op
from refcomp.ir.types import INT64, DType, Type, is_complex, is_float, is_inexact

# What a reduction, a scan or a scatter may combine with: associative and commutative.
COMBINERS = frozenset(
    [np.add, np.multiply, np.maximum, np.minimum, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
)


def identity(combine: np.ufunc, dtype: DType) -> Any:
    """The element that changes nothing, as a NumPy scalar."""
    if combine not in (np.maximum, np.minimum):
        return np.array(combine.identity).astype(dtype)[()]
    if is_inexact(dtype):
        worst = -np.inf if combine is np.maximum else np.inf
        return dtype.type(complex(worst, worst) if is_complex(dtype) else worst)
    if dtype.kind == "b":
        return np.bool_(combine is np.minimum)
    limits = np.iinfo(dtype)
    return dtype.type(limits.min if combine is np.maximum else limits.max)


def must_keep_order(combine: np.ufunc, dtype: DType) -> bool:
    """Regrouped, one part of a float product can overflow while another is 0, and give NaN."""
    return combine is np.multiply and is_float(dtype)


def _without(operand: Type, axes: tuple[int, ...], dtype: DType) -> Type:
    assert list(axes) == sorted(set(axes)) and all(0 <= a < len(operand.shape) for a in axes)
    return Type(dtype, tuple(n for axis, n in enumerate(operand.shape) if axis not in axes))


def _accurately(x: Any) -> Any:
    """NumPy sums a strided axis one element at a time, which an oracle cannot afford."""
    return x.astype(complex if is_complex(x.dtype) else float) if is_inexact(x.dtype) else x


@dataclass(frozen=True)
class Reduce(Op):
    combine: np.ufunc
    axes: tuple[int, ...]

    def infer(self, *operands: Type) -> Type:
        assert self.combine in COMBINERS
        return _without(operands[0], self.axes, operands[0].dtype)

    def evaluate(self, *operands: Any) -> Any:
        (x,) = operands
        wide = _accurately(x) if self.combine is np.add else x
        # NumPy's extrema have no identity, but an axis may prove empty only at run time.
        start: Any = {} if x.size else {"initial": identity(self.combine, wide.dtype)}
        return self.combine.reduce(wide, self.axes, wide.dtype, **start).astype(x.dtype)

    def spell(self, *operands: str) -> str:
        return f"{self.combine.__name__}.reduce({operands[0]}, axes={self.axes})"


@dataclass(frozen=True)
class SquaredDeviations(Op):
    """`sum((x - mean(x)) ** 2)`, kept whole so that a long one can read `x` only once."""

    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return "squared_deviations"

    def infer(self, *operands: Type) -> Type:
        assert is_float(operands[0].dtype)
        return _without(operands[0], self.axes, operands[0].dtype)

    def evaluate(self, *operands: Any) -> Any:
        (x,) = operands
        count = np.prod([x.shape[axis] for axis in self.axes], dtype=np.float64)
        total = Reduce(np.add, self.axes).evaluate(x)
        deviations = x - np.expand_dims((total / count).astype(x.dtype), self.axes)
        return Reduce(np.add, self.axes).evaluate(deviations * deviations)


@dataclass(frozen=True)
class ArgReduce(Op):
    """The position of the first NaN, or else of the first greatest or least element."""

    combine: np.ufunc
    axis: int

    @property
    def name(self) -> str:
        return "argmax" if self.combine is np.maximum else "argmin"

    def infer(self, *operands: Type) -> Type:
        assert self.combine in (np.maximum, np.minimum)
        return _without(operands[0], (self.axis,), INT64)

    def evaluate(self, *operands: Any) -> Any:
        return getattr(np, self.name)(operands[0], self.axis).astype(INT64)

    def spell(self, *operands: str) -> str:
        return f"{self.name}({operands[0]}, axis={self.axis})"


@dataclass(frozen=True)
class Accumulate(Op):
    """`np.cumsum` and its kin."""

    combine: np.ufunc
    axis: int

    def infer(self, *operands: Type) -> Type:
        assert self.combine in COMBINERS and 0 <= self.axis < len(operands[0].shape)
        return Type(operands[0].dtype, operands[0].shape)

    def evaluate(self, *operands: Any) -> Any:
        return self.combine.accumulate(operands[0], self.axis, operands[0].dtype)

    def spell(self, *operands: str) -> str:
        return f"{self.combine.__name__}.accumulate({operands[0]}, axis={self.axis})"
