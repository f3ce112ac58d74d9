"""The indices, masks and addresses of one kernel."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from emitters.triton.sizes import extent_of, indexed, strides
from emitters.triton.text import Text
from emitters.triton.tiling import Tiling
from refcomp.schedule.loops import Buffer, Indirect, Kernel
from refcomp.shapes.affine import (
    Affine,
    Atom,
    Division,
    Extremum,
    Quotient,
    Size,
    Symbol,
    bounds,
    constant_part,
    is_static,
    maximum,
    product,
    spell,
    terms,
)


class Indexing:
    def __init__(self, tiling: Tiling, text: Text, is_wide: bool) -> None:
        self._tiling, self._text, self.is_wide = tiling, text, is_wide
        self.masked = {axis for axis in tiling.blocks if tiling.is_ragged(axis)}
        self.sizes: dict[Size, str] = {}  # the symbolic ones so far, each with its parameter

    def count(self, axis: Symbol) -> str:
        """How many blocks cover the axis."""
        if is_static(axis.extent):
            return str(self._tiling.count(axis))
        extent, block = self._extent(axis), self._tiling.blocks[axis]
        return extent if block == 1 else f"(({extent} + {block - 1}) // {block})"

    def name(self, axis: Symbol) -> str:
        return self._text.name(axis, axis.name)

    def block_name(self, axis: Symbol) -> str:
        """The variable that counts the axis's blocks."""
        is_the_index = self._tiling.blocks[axis] == 1 and not self.is_wide
        return self.name(axis) if is_the_index else self._part_name(axis, "block")

    def enter_grid(self, grid: Iterable[Symbol]) -> None:
        """Find this program's block along each axis that has several."""
        counted = [axis for axis in grid if self._tiling.has_several(axis)]
        for position, axis in reversed(list(enumerate(counted))):
            faster = counted[position + 1 :]
            period = math.prod(self._tiling.count(a) for a in faster if is_static(a.extent))
            divisors = [str(period)] * (period > 1)
            divisors += [self.count(a) for a in faster if not is_static(a.extent)]
            block = " // ".join(["tl.program_id(0)", *divisors])
            self._text.add(
                f"{self.block_name(axis)} = {block}" + f" % {self.count(axis)}" * (position > 0)
            )

    def define(self, axis: Symbol) -> None:
        """Set the axis's indices and their mask, once the variable of `block_name` is set."""
        name, block = self.name(axis), self._tiling.blocks[axis]
        widen = ".to(tl.int64)" * self.is_wide
        parts = []
        if self._tiling.has_several(axis):
            parts.append(self.block_name(axis) + widen + f" * {block}" * (block > 1))
        if block > 1:
            parts.append(self.lanes(axis) + widen)
        index, mask = " + ".join(parts), f"{name} < {self._extent(axis)}"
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
        return sorted({self._part_name(axis, "mask") for axis in axes if axis in self.masked})

    def share_mask(self, axes: Iterable[Symbol], mask: str) -> None:
        """The variable `mask` says which lanes are within these axes."""
        for axis in axes:
            self.masked.add(axis)
            self._text.alias((axis, "mask"), mask)

    def index(self, index: Size) -> str:
        parts = []
        for moving, stride in strides(index).items():
            if not is_static(stride):
                names = [self._atom(atom) for atom in moving]
                parts.append(
                    " * ".join([*names, self._size(stride, "stride" if names else "size")])
                )
                index -= product(map(Affine.of, moving)) * stride
        return " + ".join([*parts, *[spell(index, self._atom)] * bool(index or not parts)])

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
            case Division(dividend, divisor):
                a, b = self.index(dividend), self.index(maximum(divisor, 1))
                if bounds(dividend)[0] < 0:
                    return f"floor_{type(atom).__name__.lower()}({a}, {b})"
                b = f"({b})" if " " in b else b
                return f"(({a}) {'//' if isinstance(atom, Quotient) else '%'} {b})"
            case Extremum(function):
                return f"tl.{function.__name__}imum({self.index(atom.a)}, {self.index(atom.b)})"
            case Indirect(expr):
                return self._text.name(expr, expr.name)
        assert isinstance(atom, Symbol)
        return self.name(atom)

    def _extent(self, axis: Symbol) -> str:
        return self._size(extent_of(axis), f"{self.name(axis)}_extent")

    def _size(self, size: Size, hint: str) -> str:
        if is_static(size):
            return str(size)
        return self.sizes.setdefault(size, self._text.name(size, hint))

    def _part_name(self, axis: Symbol, part: str) -> str:
        return self._text.name((axis, part), f"{self.name(axis)}_{part}")


def needs_wide_indices(kernel: Kernel, tiling: Tiling) -> bool:
    """For a kernel without symbolic sizes."""
    reaches = [_reach(access.index) for access in indexed(kernel)]
    reaches += [tiling.count(axis) * block for axis, block in tiling.blocks.items()]
    return max(reaches, default=0) >= 2**31


def _reach(index: Size) -> int:
    """A bound on the index, and on all that is computed on the way to it."""
    total, inner = abs(constant_part(index)), 0
    for atom, coefficient in terms(index):
        total += abs(coefficient) * max(1, *map(abs, atom.bounds))
        if isinstance(atom, Division):
            inner = max(inner, *map(_reach, atom.parts))
    return max(total, inner)
