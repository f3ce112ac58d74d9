"""Associative scans with a combining function of the user's."""

from __future__ import annotations

from collections.abc import Sequence

from emitters.triton import scalars
from emitters.triton.combining import across_lanes
from emitters.triton.indexing import Indexing
from emitters.triton.text import Text
from emitters.triton.tiling import Tiling
from refcomp.ir.types import BOOL, INT32, DType, integer_like
from refcomp.schedule.loops import Apply, Const, Expr, Leaf, Recurrence, walk


class RecurrenceScan:
    """Scans each block, and puts the last element of the block before in front of it.

    It serves every output of the recurrence. Padding needs no mask, since it comes last.
    """

    def __init__(
        self, expr: Recurrence, function: str, tiling: Tiling, indexing: Indexing, text: Text
    ) -> None:
        self._expr, self._axis, self._function = expr, expr.axis, function
        self._tiling, self._indexing, self._text = tiling, indexing, text
        self._dtypes = [_state_dtype(operand.dtype) for operand in expr.operands]
        self._states, self._carries, self._joined = (
            [text.name((self, part, k), f"{part}{k}") for k in range(len(expr.operands))]
            for part in ("state", "carry", "joined")
        )

    def definition(self) -> list[str]:
        """The combining function."""
        text, count = Text(), len(self._expr.operands)
        sides = ("earlier", "later")
        parameters = [text.name((side, k), f"{side}{k}") for side in sides for k in range(count)]
        for expr in walk(self._expr.steps):
            if isinstance(expr, Leaf):
                given = parameters[expr.position + count * expr.is_later]
                value = scalars.from_memory(given, expr.dtype)
            elif isinstance(expr, Const):
                value = scalars.constant(expr.value)
            else:
                assert isinstance(expr, Apply)
                names = [text.name(operand, "") for operand in expr.operands]
                value = scalars.operation(expr.op, expr.operands[0].dtype, names)
            if value in parameters:
                text.alias(expr, value)
            else:
                text.add(f"{text.name(expr, '')} = {value}")
        text.add(f"return {', '.join(_as_state(step, text) for step in self._expr.steps)}")
        return ["@triton.jit", f"def {self._function}({', '.join(parameters)}):", *text.lines]

    def start(self) -> None:
        if self._tiling.has_several(self._axis):
            shape = self._tiling.shape(self._expr.free - {self._axis})
            for carry, dtype in zip(self._carries, self._dtypes):
                self._text.add(f"{carry} = {scalars.constant(dtype.type(0), shape)}")

    def turn(self) -> None:
        expr, axis, add = self._expr, self._axis, self._text.add
        states = ", ".join(self._states)
        given = [
            self._indexing.spread(_as_state(x, self._text), x.free, expr.free)
            for x in expr.operands
        ]
        if axis in self._tiling.dimensions:
            dimension = self._tiling.dimensions[axis]
            add(
                f"{states} = tl.associative_scan({_together(given)}, {dimension}, {self._function})"
            )
        else:
            add(f"{states} = {_together(given)}")
        if not self._tiling.has_several(axis):
            return
        add(f"{', '.join(self._joined)} = {self._function}({', '.join(self._carries)}, {states})")
        for state, joined in zip(self._states, self._joined):
            add(f"{state} = tl.where({self._indexing.block_name(axis)} == 0, {state}, {joined})")
        for carry, state, dtype in zip(self._carries, self._states, self._dtypes):
            add(f"{carry} = {self._last(state, dtype)}")

    def output(self, expr: Recurrence) -> str:
        return scalars.from_memory(self._states[expr.output], expr.dtype)

    def _last(self, state: str, dtype: DType) -> str:
        """The state in the last lane. It is picked by its bits, since nothing else is neutral."""
        if self._axis not in self._tiling.dimensions:
            return state
        word = integer_like(dtype, signed=False)
        bits = f"{state}.to({scalars.type_name(word)}, bitcast=True)"
        is_last = f"{self._indexing.lanes(self._axis)} == {self._tiling.blocks[self._axis] - 1}"
        alone = f"tl.where({is_last}, {bits}, {scalars.constant(word.type(0))})"
        last = across_lanes(self._tiling, self._axis, self._expr.free, "bitwise_or", alone)
        return f"{last}.to({scalars.type_name(dtype)}, bitcast=True)"


def _state_dtype(dtype: DType) -> DType:
    """Threads exchange words, and a bool has no bits to pick."""
    return INT32 if dtype == BOOL else dtype


def _as_state(expr: Expr, text: Text) -> str:
    return text.name(expr, expr.name) + ".to(tl.int32)" * (expr.dtype == BOOL)


def _together(values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else f"({', '.join(values)})"
