"""The variants of a kernel with symbolic sizes.

Each symbolic extent is rounded to one of a few numbers, which the tiling takes in its place. For a
loop that number is an upper bound, so a row that fits in registers is read once.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from emitters.triton.kernel import Promises, is_flat, write_kernel
from emitters.triton.sizes import extent_of, indexed, reaches, strides
from emitters.triton.tiling import Tiling, choose_tiling, nests_of, streamed_axes, vector_lanes
from emitters.triton.variants import Grid, Numbers
from refcomp.schedule.loops import Buffer, Kernel, Load, Role, Store
from refcomp.shapes.affine import Size, Symbol, is_static, product

# With fewer elements the launch takes most of the time, and building more variants would not pay.
_SMALL_WORK = 2**17
# Stands for any extent beyond the limits below. No tile is that long.
_LONG = 2**24
# Leaves room for the lanes beyond the end of an axis.
_NARROW_REACH = 2**31 - 2**16


class _Buckets(NamedTuple):
    """An extent up to `limits[k]` is taken to be `extents[k]`, and a greater one the last."""

    limits: Numbers
    extents: Numbers


def _rounding_up(*limits: int) -> _Buckets:
    return _Buckets(limits, (*limits, _LONG))


_POWERS = (4, 8, 16, 32, 64, 128)
# Four to each doubling, so that most lanes are known to need no mask. On an H100, softmax over rows
# of 8401 takes 1.7 times as long as a static kernel with one, 1.5 with two, below 1.1 with four.
_LONG_ROWS = tuple(eighths << k for k in range(5, 14) for eighths in (5, 6, 7, 8))
_RANGES = {high: (low, high) for low, high in itertools.pairwise((_POWERS[-1], *_LONG_ROWS))}
# A loop of so few turns is given the most that it may take, so that it can be unrolled.
_FEW_TURNS = 16
# Without vectors each lane of a long row has its own mask and address, and a thread can take 188
# registers. With twice the threads and this limit, layer norm over rows of 22202 goes from 1.6
# times a static kernel's time to less than 1.15.
_SPREAD_WARPS, _SPREAD_REGISTERS = 16, 64

# Each pair is for small work, and for large. The blocks of a middling axis of the grid are kept
# short, so that little of the last one is padding.
_FOR_A_LOOP = _rounding_up(16, 256, 4096), _rounding_up(*_POWERS, *_LONG_ROWS)
_FOR_THE_GRID = (_Buckets((16,), (16, 256)), _Buckets((*_POWERS, 4096), (*_POWERS, 256, _LONG)))
_FOR_THE_OUTERMOST = _Buckets((), (_SMALL_WORK,)), _rounding_up()


class _Variant(NamedTuple):
    extents: Numbers
    is_large: bool
    has_vectors: bool
    is_wide: bool


class KernelFamily:
    def __init__(self, kernel: Kernel, name: str, overwrites: Collection[Buffer]) -> None:
        self._kernel, self._name, self._overwrites = kernel, name, overwrites
        self._lanes, self.passed = vector_lanes(kernel), len(kernel.parameters)
        self.variables = {p.variable: k for k, p in enumerate(kernel.parameters) if p.variable}
        nests, streamed = nests_of(kernel), streamed_axes(kernel)
        axes = dict.fromkeys(axis for nest in nests for axis in nest)
        self._buckets = {a: _buckets(a, kernel, streamed) for a in axes if not is_static(a.extent)}

        # A flat kernel masks its last block alone, so its length does not matter.
        multiples = [] if is_flat(kernel) else [extent_of(axis) for axis in streamed]
        pointers = set()
        for access in (x for x in indexed(kernel) if isinstance(x, Load | Store)):
            steps = strides(access.index)
            if any(steps.get((axis,)) == 1 for axis in streamed):
                pointers.add(kernel.parameters.index(access.buffer))
                multiples += steps.values()
        self.vector_pointers = frozenset(pointers)
        self._multiples = _distinct([size for size in multiples if not is_static(size)])

        work = sum(product(map(extent_of, nest)) for nest in nests)
        far = [reach for access in indexed(kernel) for reach in reaches(access.index)]
        self.measures: tuple[Size, ...] = (
            work,
            *map(extent_of, self._buckets),
            *self._multiples,
            *_distinct([*far, *map(extent_of, axes)]),
        )

    def choose(self, measures: Numbers, is_aligned: bool) -> _Variant:
        is_large, first = measures[0] > _SMALL_WORK, 1 + len(self._buckets)
        chosen = (pair[is_large] for pair in self._buckets.values())
        extents = [x.extents[bisect.bisect_left(x.limits, n)] for x, n in zip(chosen, measures[1:])]
        multiples = measures[first : first + len(self._multiples)]
        has_vectors = is_large and is_aligned and not any(n % self._lanes for n in multiples)
        return _Variant(
            tuple(extents), is_large, has_vectors, max(measures[1:], default=0) >= _NARROW_REACH
        )

    def write(self, variant: _Variant) -> Grid:
        tiling = choose_tiling(self._kernel, {}, dict(zip(self._buckets, variant.extents)))
        aligned = self.vector_pointers if variant.has_vectors else frozenset()
        multiples = dict.fromkeys(self._multiples if variant.has_vectors else (), self._lanes)
        ranges = {
            extent_of(axis): _RANGES[extent]
            for axis, extent in zip(self._buckets, variant.extents)
            if variant.is_large and extent in _RANGES and axis not in self._kernel.grid
            if tiling.count(axis) <= _FEW_TURNS
        }
        promises = Promises(aligned, variant.is_wide, multiples, ranges)
        grid = write_kernel(self._kernel, self._name, tiling, promises, self._overwrites)
        if variant.is_large and not variant.has_vectors and _loops_along_rows(tiling):
            pointers = (p for p in self._kernel.parameters if p.role is not Role.SCALAR)
            limit = _SPREAD_REGISTERS if all(p.dtype.itemsize <= 4 for p in pointers) else None
            warps = min(2 * tiling.warps, _SPREAD_WARPS)
            return grid._replace(kernel=replace(grid.kernel, num_warps=warps, most_registers=limit))
        return grid


def _loops_along_rows(tiling: Tiling) -> bool:
    return any(axis not in tiling.grid and tiling.has_several(axis) for axis in tiling.streamed[:1])


def _buckets(axis: Symbol, kernel: Kernel, streamed: Collection[Symbol]) -> tuple[_Buckets, ...]:
    if axis not in kernel.grid:
        return _FOR_A_LOOP
    # It only fills what the others leave of a tile, which wastes little however short it is.
    is_outermost = axis == kernel.grid[0] and (axis not in streamed or len(kernel.grid) == 1)
    return _FOR_THE_OUTERMOST if is_outermost else _FOR_THE_GRID


def _distinct(sizes: list[Size]) -> tuple[Size, ...]:
    return tuple(dict.fromkeys(sizes))
