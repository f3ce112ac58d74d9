"""The indices, masks and addresses of one kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from emitters.triton.text import Text
from emitters.triton.tiling import Tiling
from refcomp.schedule.loops import Buffer, Indexed, Indirect, Kernel, Store, statements
from refcomp.shapes.affine import (
    Atom,
    Quotient,
    Remainder,
    Size,
    Symbol,
    constant_part,
    spell,
    terms,
)


class Indexing:
    def __init__(self, kernel: Kernel, tiling: Tiling, text: Text) -> None:
        self._tiling, self._text = tiling, text
        self.masked = {axis for axis in tiling.blocks if tiling.is_ragged(axis)}
        accesses = (item for item in statements(kernel.body) if isinstance(item, Indexed | Store))
        reaches = [_reach(access.index) for access in accesses]
        reaches += [tiling.count(axis) * block for axis, block in tiling.blocks.items()]
        self.is_wide = max(reaches, default=0) >= 2**31

    def name(self, axis: Symbol) -> str:
        return self._text.name(axis, axis.name)

    def block_name(self, axis: Symbol) -> str:
        """The variable that counts the axis's blocks."""
        is_the_index = self._tiling.blocks[axis] == 1 and not self.is_wide
        return self.name(axis) if is_the_index else self._part_name(axis, "block")

    def enter_grid(self, grid: Iterable[Symbol]) -> None:
        """Find this program's block along each axis that has several."""
        counted = [axis for axis in grid if self._tiling.count(axis) > 1]
        period = 1
        for axis in reversed(counted):
            count = self._tiling.count(axis)
            block = "tl.program_id(0)" + f" // {period}" * (period > 1)
            self._text.add(
                f"{self.block_name(axis)} = {block}" + f" % {count}" * (axis != counted[0])
            )
            period *= count

    def define(self, axis: Symbol) -> None:
        """Set the axis's indices and their mask, once the variable of `block_name` is set."""
        name, block = self.name(axis), self._tiling.blocks[axis]
        widen = ".to(tl.int64)" * self.is_wide
        parts = []
        if self._tiling.count(axis) > 1:
            parts.append(self.block_name(axis) + widen + f" * {block}" * (block > 1))
        if block > 1:
            parts.append(self.lanes(axis) + widen)
        index, mask = " + ".join(parts), f"{name} < {axis.extent}"
        if lead := self._tiling.leads.get(axis):
            index, mask = f"{index} - {lead}", f"({name} >= 0) & ({mask})"
        if index != name:
            self._text.add(f"{name} = {index}")
        if axis in self.masked:
            self._text.add(f"{self._part_name(axis, 'mask')} = {mask}")

    def lanes(self, axis: Symbol) -> str:
        """The positions within a block, along the axis's dimension."""
        shape = self._tiling.shape([axis])
        spread = ", ".join(":" if size > 1 else "None" for size in shape)
        return f"tl.arange(0, {self._tiling.blocks[axis]})" + f"[{spread}]" * (len(shape) > 1)

    def masks(self, axes: Collection[Symbol]) -> list[str]:
        """The conditions for a lane to be within all of the axes."""
        return sorted(self._part_name(axis, "mask") for axis in axes if axis in self.masked)

    def index(self, index: Size) -> str:
        return spell(index, self._atom)

    def address(self, buffer: Buffer, index: Size) -> str:
        pointer, offset = self._text.name(buffer, buffer.name), self.index(index)
        if index == 0:
            return pointer
        return f"{pointer} + {offset}" if offset.isalnum() else f"{pointer} + ({offset})"

    def spread(self, value: str, axes: Collection[Symbol], over: Collection[Symbol]) -> str:
        """A value that depends on `axes`, with a lane for each point of `over`."""
        shape = self._tiling.shape(over)
        return value if self._tiling.shape(axes) == shape else f"tl.broadcast_to({value}, {shape})"

    def _atom(self, atom: Atom) -> str:
        match atom:
            case Quotient(dividend, divisor):
                return f"(({self.index(dividend)}) // {divisor})"
            case Remainder(dividend, divisor):
                return f"(({self.index(dividend)}) % {divisor})"
            case Indirect(expr):
                return self._text.name(expr, expr.name)
        assert isinstance(atom, Symbol)
        return self.name(atom)

    def _part_name(self, axis: Symbol, part: str) -> str:
        return self._text.name((axis, part), f"{self.name(axis)}_{part}")


def _reach(index: Size) -> int:
    """A bound on the index, and on all that is computed on the way to it."""
    total, inner = abs(constant_part(index)), 0
    for atom, coefficient in terms(index):
        total += abs(coefficient) * max(1, *map(abs, atom.bounds))
        if isinstance(atom, Quotient | Remainder):
            inner = max(inner, _reach(atom.dividend), atom.divisor)
    return max(total, inner)
