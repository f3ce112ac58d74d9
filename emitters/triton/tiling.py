"""Chooses how much of each axis a program takes at once.

Every axis, of the grid or of a loop, has a block: a power of two. Where that exceeds 1, the axis
is a dimension of the kernel's tensors. A tile is the blocks of the axes around one statement.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from emitters.triton.sizes import strides
from refcomp.schedule.estimates import FUNCTION_COST, operation_cost
from refcomp.schedule.loops import (
    Apply,
    Buffer,
    Expr,
    Kernel,
    Load,
    Loop,
    Recurrence,
    Role,
    Statement,
    Store,
    statements,
    symbols,
    walk,
)
from refcomp.shapes.affine import Division, Size, Symbol, constant_part, is_static, terms
from refcomp.shapes.guesses import magnitude, typical, typical_count

Nest = tuple[Symbol, ...]

_WARP_SIZE, _VECTOR_BYTES, _LINE_BYTES = 32, 16, 128
# Elements in a tile: where the grid alone fills it, and where a loop takes several turns. On an
# H100, GELU is within 1% from 512 to 2048, and a cumulative sum within 2% at 2048 and 4096.
_GRID_TILE = 1024
_LOOP_TILE = 4096
# A loop is taken whole if its tile has at most this many elements, and this many bytes loaded.
_WHOLE_TILE, _WHOLE_TILE_BYTES = 16384, 128 * 1024
# A run of memory this long is read at full speed. 64 gains 3% in a transpose, and loses 2% in a
# variance of columns.
_COALESCED_RUN = 32
# Elements for each thread. Without loops, one vector is best, by 1% for float32 and 17% for bytes.
# Along rows, 8 to 32 are alike. Down columns, warps must exchange many results: a variance takes
# 101 µs at 64, and 157 at 16.
_GRID_LANES, _ROW_LANES, _COLUMN_LANES = 4, 16, 64
_FEW_THREADS, _MOST_WARPS = 64, 16
# For the interior of an array. A five-point stencil on 8192² takes 201 µs in plain tiles, 199 if
# they start at cache lines, and 185 if they also have four rows, which share their loads.
_INTERIOR_TILE, _INTERIOR_RUN, _INTERIOR_LANES = 2048, 512, 8
# Two programs for each of an H100's multiprocessors. Tiles shrink to get them, down to a point.
_ENOUGH_PROGRAMS, _SMALL_TILE = 264, 256
# An access that is reused more often than this comes from the cache, whatever its stride.
_CACHED_REUSE = 8
# A block stops growing where the lanes beyond the end of its axis would exceed this share.
_MOST_PADDING = 0.2


class Leaning(NamedTuple):
    """For autotuning: factors on the usual size of a tile, and on the elements for each thread."""

    tile: float = 1
    lanes: float = 1


USUAL = Leaning()


@dataclass(frozen=True)
class Tiling:
    grid: Nest
    extents: dict[Symbol, int]  # for a symbolic one, the number that stands in for it
    blocks: dict[Symbol, int]
    leads: dict[Symbol, int]  # padding before the start of an axis, so that blocks are aligned
    dimensions: dict[Symbol, int]  # of the axes with blocks above 1. Sibling loops may share one.
    streamed: Nest
    warps: int

    @property
    def rank(self) -> int:
        return max(self.dimensions.values(), default=-1) + 1

    def count(self, axis: Symbol) -> int:
        """How many blocks cover the axis, or the number that stands in for its extent."""
        return -(-(self.extents[axis] + self.leads.get(axis, 0)) // self.blocks[axis])

    def has_several(self, axis: Symbol) -> bool:
        """Whether the axis may take more than one block."""
        return self.count(axis) > 1 or (axis in self.grid and not is_static(axis.extent))

    def is_ragged(self, axis: Symbol) -> bool:
        if not is_static(axis.extent):
            return self.blocks[axis] > 1
        return axis in self.leads or axis.extent % self.blocks[axis] != 0

    def shape(self, axes: Collection[Symbol]) -> list[int]:
        """Of a value that depends on `axes`: a scalar if none has a dimension."""
        sizes = {self.dimensions[a]: self.blocks[a] for a in axes if a in self.dimensions}
        return [sizes.get(dimension, 1) for dimension in range(self.rank)] if sizes else []


def choose_tiling(
    kernel: Kernel,
    offsets: Mapping[Buffer, int],
    stand_ins: Mapping[Symbol, int],
    leaning: Leaning = USUAL,
) -> Tiling:
    """`offsets` has where each parameter is expected to point in its buffer, if that is known.

    `stand_ins` has a number for each symbolic extent. If one block covers that of a loop, it must
    cover the extent too.
    """
    everything, nests = list(statements(kernel.body)), nests_of(kernel)
    ordered = {item.axis for item in everything if isinstance(item, Loop) and item.ordered}
    streamed = streamed_axes(kernel)
    innermost_first = (axis for nest in nests for axis in reversed(nest))
    axes = list(dict.fromkeys([*streamed, *innermost_first]))
    free = [axis for axis in axes if axis not in ordered]
    has_loops = nests != [kernel.grid]
    extents = {axis: stand_ins.get(axis) or typical(axis.extent) for axis in axes}
    leads = {} if has_loops or not offsets else _leads(kernel, offsets)

    sizes = _Sizes(dict.fromkeys(axes, 1), extents, nests)
    # Columns of narrow elements are also taken a whole cache line at a time.
    accesses = (x for x in everything if isinstance(x, Load | Store))
    widths = [x.buffer.dtype.itemsize for x in accesses if len(symbols(x.index)) == len(axes)]
    shortest = max(_COALESCED_RUN, _LINE_BYTES // max(widths, default=4) * has_loops)
    for axis in free:
        if axis in streamed:
            sizes.grow(axis, _LOOP_TILE, shortest)
    for axis in free:
        most = _whole_tile(axis, everything)
        if axis not in kernel.grid and not sizes.take_whole(axis, most * leaning.tile):
            sizes.grow(axis, min(_LOOP_TILE * leaning.tile, most))
    for axis in free:
        if axis in kernel.grid:
            programs = math.prod(-(-extents[a] // sizes.blocks[a]) for a in kernel.grid)
            spread = max(_SMALL_TILE, sizes.tile(axis) * programs // _ENOUGH_PROGRAMS)
            run = _INTERIOR_RUN if axis in leads and len(axes) > 1 else math.inf
            sizes.grow(
                axis, leaning.tile * min(_INTERIOR_TILE if leads else _GRID_TILE, spread), run
            )

    if has_loops:
        # Each lane is a copy of the code, and 64 of a few libdevice functions take 16 s to build.
        steps = walk(step for x in everything if isinstance(x, Recurrence) for step in x.steps)
        applied = (x for x in (*everything, *steps) if isinstance(x, Apply))
        is_light = all(operation_cost(x.op) < FUNCTION_COST for x in applied)
        lanes = (
            _COLUMN_LANES if is_light and streamed and streamed[0] in kernel.grid else _ROW_LANES
        )
    else:
        lanes = _INTERIOR_LANES if leads else vector_lanes(kernel)
    tile = max(map(sizes.tile, axes), default=1)
    lanes = int(lanes * leaning.lanes)
    warps = max(tile // lanes, min(tile // _GRID_LANES, _FEW_THREADS), _WARP_SIZE) // _WARP_SIZE
    dimensions = _dimensions([axis for axis in axes if sizes.blocks[axis] > 1], nests)
    warps = min(warps, _MOST_WARPS)
    return Tiling(kernel.grid, extents, sizes.blocks, leads, dimensions, streamed, warps)


@dataclass
class _Sizes:
    blocks: dict[Symbol, int]
    extents: dict[Symbol, int]
    nests: list[Nest]

    def tile(self, axis: Symbol) -> int:
        """The largest that the axis is part of."""
        return max(math.prod(self.blocks[a] for a in nest) for nest in self.nests if axis in nest)

    def grow(self, axis: Symbol, most_tile: float, most_block: float = math.inf) -> None:
        extent = self.extents[axis]
        while self.blocks[axis] < min(extent, most_block) and 2 * self.tile(axis) <= most_tile:
            doubled = 2 * self.blocks[axis]
            is_wasteful = -extent % doubled > _MOST_PADDING * extent
            if is_wasteful and doubled > _COALESCED_RUN and self.tile(axis) >= _SMALL_TILE:
                return
            self.blocks[axis] = doubled

    def take_whole(self, axis: Symbol, most_tile: float) -> bool:
        whole = 1 << (self.extents[axis] - 1).bit_length()
        if fits := self.tile(axis) // self.blocks[axis] * whole <= most_tile:
            self.blocks[axis] = whole
        return fits


def nests_of(kernel: Kernel) -> list[Nest]:
    return list(_nests(kernel.grid, kernel.body))


def _nests(around: Nest, body: Iterable[Statement]) -> Iterator[Nest]:
    """The axes around each innermost body."""
    loops = [item for item in body if isinstance(item, Loop)]
    if not loops:
        yield around
    for loop in loops:
        yield from _nests((*around, loop.axis), loop.body)


def _trips(axes: Iterable[Symbol]) -> int:
    return typical_count(axis.extent for axis in axes)


def streamed_axes(kernel: Kernel) -> Nest:
    """The axes along which memory is read and written, the busiest first."""
    work = max(map(_trips, nests_of(kernel)))
    traffic: Counter[Symbol] = Counter()
    for access in statements(kernel.body):
        if isinstance(access, Load | Store) and (axis := _fastest_axis(access.index)):
            if (elements := _trips(symbols(access.index))) * _CACHED_REUSE >= work:
                traffic[axis] += elements * access.buffer.dtype.itemsize
    return tuple(axis for axis, _ in traffic.most_common())


def _fastest_axis(index: Size) -> Symbol | None:
    steps = {moving[0]: stride for moving, stride in strides(index).items() if len(moving) == 1}
    atom = min(steps, key=lambda atom: magnitude(steps[atom]), default=None)
    if isinstance(atom, Division):
        return _fastest_axis(atom.dividend)
    return atom if isinstance(atom, Symbol) else None


def _leads(kernel: Kernel, offsets: Mapping[Buffer, int]) -> dict[Symbol, int]:
    """For a store to the interior of an array: how far into a cache line each row starts."""
    store = kernel.body[-1]
    length = typical(kernel.grid[-1].extent) if kernel.grid else 0
    if not isinstance(store, Store) or length < _INTERIOR_RUN:
        return {}
    axis, size = kernel.grid[-1], store.buffer.dtype.itemsize
    steps = dict(terms(store.index))
    if steps.pop(axis, 0) != 1 or any(each * size % _LINE_BYTES for each in steps.values()):
        return {}
    start = (offsets[store.buffer] + constant_part(store.index)) * size % _LINE_BYTES
    return {axis: start // size} if start % _VECTOR_BYTES else {}


def vector_lanes(kernel: Kernel) -> int:
    widest = max(
        buffer.dtype.itemsize for buffer in kernel.parameters if buffer.role is not Role.SCALAR
    )
    return max(_GRID_LANES, _VECTOR_BYTES // widest)


def _whole_tile(axis: Symbol, everything: Iterable[Statement]) -> int:
    """The largest tile whose values along the axis fit in registers."""
    along = {item for item in everything if isinstance(item, Expr) and axis in item.free}
    widest = max((expr.dtype.itemsize for expr in along), default=1)
    loaded = sum(expr.dtype.itemsize for expr in along if isinstance(expr, Load))
    return min(_WHOLE_TILE, _WHOLE_TILE_BYTES // (widest + loaded))


def _dimensions(axes: Iterable[Symbol], nests: Collection[Nest]) -> dict[Symbol, int]:
    """Distinct within each nest. The first axis gets the last, which threads run along."""
    from_last: dict[Symbol, int] = {}
    for axis in axes:
        taken = {from_last.get(other) for nest in nests if axis in nest for other in nest}
        from_last[axis] = min(set(range(len(taken) + 1)) - taken)
    return {axis: max(from_last.values()) - place for axis, place in from_last.items()}
