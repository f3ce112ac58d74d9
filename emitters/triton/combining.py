"""Reductions and scans: what each writes before its loop, in every turn, and afterwards.

A reduction keeps a partial result in each lane, and combines the lanes once, at the end.
"""

from __future__ import annotations

from collections.abc import Set
from typing import Any

import numpy as np

from emitters.triton import scalars
from emitters.triton.indexing import Indexing
from emitters.triton.text import Text
from emitters.triton.tiling import Tiling
from refcomp.ir.ops.reductions import identity
from refcomp.ir.types import DType
from refcomp.schedule.loops import ArgFold, Combining, Fold, Running
from refcomp.shapes.affine import Symbol

# NumPy's pairwise sum adds this many numbers in a row. A lane that adds more keeps its error.
_PLAIN_ADDITIONS = 16


def neutral(combine: np.ufunc, dtype: DType) -> Any:
    """The element that changes nothing, not even the sign of a zero."""
    return dtype.type(-0.0) if combine is np.add else identity(combine, dtype)


def across_lanes(
    tiling: Tiling, axis: Symbol, axes: Set[Symbol], function: str, *values: str
) -> str:
    """Values that depend on `axes`, reduced along one: to scalars, if no dimension is left."""
    dimension, options = tiling.dimensions[axis], ", keep_dims=True"
    if not tiling.shape(axes - {axis}):
        dimension, options = 0, ""
        if tiling.rank > 1:
            values = tuple(f"tl.reshape({value}, [{tiling.blocks[axis]}])" for value in values)
    joined = values[0] if len(values) == 1 else f"({', '.join(values)})"
    return f"tl.reduce({joined}, {dimension}, {function}{options})"


class _Combiner:
    def __init__(
        self, expr: Combining, axis: Symbol, tiling: Tiling, indexing: Indexing, text: Text
    ) -> None:
        self._expr, self._axis = expr, axis
        self._tiling, self._indexing, self._text = tiling, indexing, text
        self._combine, self._dtype = expr.combine, expr.operand.dtype
        self._axes = expr.free | {axis}
        self._has_turns, self._has_lanes = tiling.has_several(axis), axis in tiling.dimensions

    def start(self) -> None:
        """Set up what is carried from turn to turn."""
        raise NotImplementedError

    def _name(self, part: str = "") -> str:
        name = self._text.name(self._expr, self._expr.name)
        return self._text.name((self._expr, part), f"{name}_{part}") if part else name

    def _operand(self) -> str:
        operand = self._expr.operand
        return self._indexing.spread(
            self._text.name(operand, operand.name), operand.free, self._axes
        )

    def _combined(self, a: str, b: str) -> str:
        return scalars.ufunc_of(self._combine, self._dtype, a, b)

    def _across_lanes(self, function: str, *values: str) -> str:
        return across_lanes(self._tiling, self._axis, self._axes, function, *values)


class Reduction(_Combiner):
    def start(self) -> None:
        if self._has_turns:
            self._start("lanes", identity(self._combine, self._dtype))
        if self._keeps_error:
            self._start("error", self._dtype.type(0))

    def turn(self) -> None:
        if self._keeps_error:
            both = f"{self._name('lanes')}, {self._name('error')}"
            self._text.add(f"{both} = add_keeping_error({both}, {self._padded_operand()})")
        elif self._has_turns:
            lanes = self._name("lanes")
            self._text.add(f"{lanes} = {self._combined(lanes, self._padded_operand())}")

    def finish(self) -> None:
        result = self._name("lanes") if self._has_turns else self._padded_operand()
        if self._keeps_error:
            result = f"corrected({result}, {self._name('error')})"
        if self._has_lanes:
            result = self._across_lanes(self._combine.__name__, result)
        if self._is_float_sum and not self._has_turns:
            result += " + 0.0"  # NumPy's starts from 0.0, so it never gives -0.0
        self._text.add(f"{self._name()} = {result}")

    @property
    def _is_float_sum(self) -> bool:
        return self._combine is np.add and self._dtype.kind == "f"

    @property
    def _keeps_error(self) -> bool:
        return self._is_float_sum and self._tiling.count(self._axis) > _PLAIN_ADDITIONS

    def _start(self, part: str, value: Any) -> None:
        filled = scalars.constant(value, self._tiling.shape(self._axes))
        self._text.add(f"{self._name(part)} = {filled}")

    def _padded_operand(self) -> str:
        for mask in self._indexing.masks([self._axis]):
            padding = scalars.constant(identity(self._combine, self._dtype))
            return f"tl.where({mask}, {self._operand()}, {padding})"
        return self._operand()


class ArgReduction(Reduction):
    """Padding never wins, since a tie goes to the earlier position."""

    def start(self) -> None:
        super().start()
        if self._has_turns:
            self._start("positions", np.int64(0) if self._indexing.is_wide else np.int32(0))

    def turn(self) -> None:
        if self._has_turns:
            best = f"{self._name('lanes')}, {self._name('positions')}"
            candidate = f"{self._padded_operand()}, {self._indexing.name(self._axis)}"
            self._text.add(f"{best} = first_{self._combine.__name__}({best}, {candidate})")

    def finish(self) -> None:
        if self._has_turns:
            values, positions = self._name("lanes"), self._name("positions")
        else:
            values, index = self._padded_operand(), self._indexing.name(self._axis)
            positions = self._indexing.spread(index, [self._axis], self._axes)
        if self._has_lanes:
            function = f"first_{self._combine.__name__}"
            positions = f"{self._across_lanes(function, values, positions)}[1]"
        self._text.add(f"{self._name()} = {positions}.to(tl.int64)")


class Scan(_Combiner):
    """Padding needs no mask, since it comes after every real element."""

    def start(self) -> None:
        if self._has_turns:
            shape = self._tiling.shape(self._axes - {self._axis})
            nothing = scalars.constant(neutral(self._combine, self._dtype), shape)
            self._text.add(f"{self._name('carry')} = {nothing}")

    def turn(self) -> None:
        name, function, result = self._name(), self._combine.__name__, self._operand()
        if self._has_lanes:
            dimension = self._tiling.dimensions[self._axis]
            result = f"tl.associative_scan({result}, {dimension}, {function})"
        if not self._has_turns:
            self._text.add(f"{name} = {result}")
            return
        self._text.add(f"{name} = {self._combined(self._name('carry'), result)}")
        last = name
        if self._has_lanes:
            is_last = f"{self._indexing.lanes(self._axis)} == {self._tiling.blocks[self._axis] - 1}"
            nothing = scalars.constant(neutral(self._combine, self._dtype))
            last = self._across_lanes(function, f"tl.where({is_last}, {name}, {nothing})")
        self._text.add(f"{self._name('carry')} = {last}")


def reduction_of(fold: Fold, tiling: Tiling, indexing: Indexing, text: Text) -> Reduction:
    kind = ArgReduction if isinstance(fold, ArgFold) else Reduction
    return kind(fold, fold.axes[0], tiling, indexing, text)


def scan_of(running: Running, tiling: Tiling, indexing: Indexing, text: Text) -> Scan:
    return Scan(running, running.axis, tiling, indexing, text)
