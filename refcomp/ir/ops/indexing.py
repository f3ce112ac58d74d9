"""Primitives that read part of an array, or give it with a part replaced.

Index operands are int64 and in range: a `Check` comes first wherever that is not known.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.ir.graph import Op
from refcomp.ir.layout import Layout
from refcomp.ir.ops.elementwise import broadcast
from refcomp.ir.steps import Steps, apply_steps, view_layout
from refcomp.ir.types import BOOL, INT64, Array, Type
from refcomp.shapes.affine import Shape, Size


def _through(base: Type, steps: Steps) -> Type:
    return Type(base.dtype, steps[-1].shape if steps else base.shape)


def _spell(base: str, steps: Steps) -> str:
    return base + "".join(map(str, steps))


def indexed_shape(array: Type, indices: tuple[Type, ...]) -> Shape:
    assert indices and all(index.dtype == INT64 for index in indices)
    return broadcast(*(index.shape for index in indices)) + array.shape[len(indices) :]


def assert_assignable(value: Type, target: Type) -> None:
    assert value.dtype == target.dtype and broadcast(value.shape, target.shape) == target.shape


def write_at(
    target: Array, values: Any, indices: tuple[Any, ...], combine: np.ufunc | None
) -> None:
    values, *indices_now = (np.array(operand) for operand in (values, *indices))  # may overlap
    if combine is None:
        target[tuple(indices_now)] = values
    else:
        shape = np.broadcast_shapes(*map(np.shape, indices)) + target.shape[len(indices) :]
        combine.at(target, tuple(indices_now), np.broadcast_to(values, shape))


def _replaced(base: Array, steps: Steps, part: Any) -> Array:
    result = np.array(base, order="C")
    if view_layout(Layout.dense(base.shape), steps):
        apply_steps(result, steps)[...] = part
    else:
        places = apply_steps(np.arange(base.size).reshape(base.shape), steps)
        result.reshape(-1)[places] = part
    return result


@dataclass(frozen=True)
class View(Op):
    """The operand through a chain of steps. Before functionalization it shares its memory."""

    steps: Steps

    def infer(self, *operands: Type) -> Type:
        return _through(operands[0], self.steps)

    def evaluate(self, *operands: Any) -> Any:
        return apply_steps(operands[0], self.steps)

    def spell(self, *operands: str) -> str:
        return _spell(operands[0], self.steps)


@dataclass(frozen=True)
class Update(Op):
    """`update(base, value)`: the base as it is after `view(base)[...] = value`."""

    steps: Steps

    def infer(self, *operands: Type) -> Type:
        base, value = operands
        assert_assignable(value, _through(base, self.steps))
        return base

    def evaluate(self, *operands: Any) -> Any:
        return _replaced(operands[0], self.steps, operands[1])

    def spell(self, *operands: str) -> str:
        return f"update({_spell(operands[0], self.steps)} <- {operands[1]})"


@dataclass(frozen=True)
class Gather(Op):
    """`gather(array, *indices)`: `array[indices]`, an index for each of the leading axes."""

    def infer(self, *operands: Type) -> Type:
        return Type(operands[0].dtype, indexed_shape(operands[0], operands[1:]))

    def evaluate(self, *operands: Any) -> Any:
        return np.array(operands[0][operands[1:]])


@dataclass(frozen=True)
class Nonzero(Op):
    """The positions at which a 1-D mask is true. The graph has counted them already."""

    count: Size

    def infer(self, *operands: Type) -> Type:
        assert operands[0].dtype == BOOL and len(operands[0].shape) == 1
        return Type(INT64, (self.count,))

    def evaluate(self, *operands: Any) -> Any:
        return np.flatnonzero(operands[0]).astype(INT64)

    def spell(self, *operands: str) -> str:
        return f"nonzero({operands[0]})"


@dataclass(frozen=True)
class Scatter(Op):
    """`scatter(base, values, *indices)`: the base after `view(base)[indices] = values`.

    Where indices repeat, the last value stays, or `combine` takes in each of them.
    """

    steps: Steps
    combine: np.ufunc | None
    in_any_order: bool = False  # where indices repeat, any of the values will do

    def infer(self, *operands: Type) -> Type:
        base, values = operands[:2]
        shape = indexed_shape(_through(base, self.steps), operands[2:])
        assert_assignable(values, Type(base.dtype, shape))
        return base

    def evaluate(self, *operands: Any) -> Any:
        part = np.array(apply_steps(operands[0], self.steps))
        write_at(part, operands[1], operands[2:], self.combine)
        return _replaced(operands[0], self.steps, part)

    def spell(self, *operands: str) -> str:
        how = f", {self.combine.__name__}" if self.combine else ""
        place = f"{_spell(operands[0], self.steps)}[{', '.join(operands[2:])}]"
        return f"scatter({place} <- {operands[1]}{how})"
