"""A matrix product as its kernel sees it, and the choice of tiles and of a way to load them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refcomp.ir.types import INT8
from refcomp.shapes.affine import Shape, Size, static
from refcomp.shapes.guesses import typical_count

# An H100's. On another GPU the kernels are as right, and less evenly spread.
MULTIPROCESSORS = 132
# The least size that tl.dot takes along any axis.
_SMALLEST_TILE = 16


@dataclass(frozen=True)
class Tiles:
    m: int
    n: int
    k: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Style:
    """What autotuning may choose."""

    tiles: Tiles
    has_descriptors: bool


@dataclass(frozen=True)
class Hardware:
    """What a product needs to know about a GPU that is not NVIDIA's."""

    cores: int
    tiles: tuple[Tiles, ...]  # largest first
    has_descriptors: bool


# Largest first. The first that gives most multiprocessors a tile is taken. Each leading entry
# was the fastest of four to seven tried on an H200, at 8192³ in bfloat16 and 4096³ otherwise.
_HALF_TILES = (
    Tiles(128, 256, 64, 8, 4),
    Tiles(128, 128, 64, 8, 4),
    Tiles(64, 128, 64, 4, 4),
    Tiles(64, 64, 64, 4, 4),
)
_TF32_TILES = (Tiles(256, 128, 32, 8, 3), Tiles(128, 128, 32, 8, 3), Tiles(64, 64, 32, 4, 3))
_SINGLE_TILES = (Tiles(128, 64, 32, 4, 3), Tiles(64, 64, 32, 4, 3), Tiles(32, 32, 32, 4, 3))
_DOUBLE_TILES = (Tiles(128, 64, 16, 4, 3), Tiles(64, 64, 16, 4, 3), Tiles(32, 32, 32, 4, 3))
_BUSY_SHARE = 0.75

# A long sum is taken in stretches of at least this length, as BLAS does. In one chain, the error
# of 65,536 float32 terms is 30 times as large as NumPy's.
_STRETCH = 512

# The interpreter's time goes by the number of operations, hardly by their size.
_INTERPRETED_TILES = Tiles(128, 128, 128, 4, 1)

# Descriptors take a few microseconds to make. On an H200 they lose 11% at m n k = 2**33, and win
# 6% at 8192 x 3072 x 768.
_DESCRIPTOR_LEAST_WORK = 2**34


@dataclass(frozen=True)
class Problem:
    """`c[m, n] = a[m, k] @ b[k, n]`. Strides count elements."""

    m: Size
    n: Size
    k: Size
    batch: tuple[Shape, ...]  # for each axis its extent, then its strides in a, b and c
    strides: tuple[Shape, ...]  # of a, b and c
    dtype: np.dtype[Any]
    result_dtype: np.dtype[Any]
    allow_tf32: bool
    hardware: Hardware | None = None
    has_bytes: bool = False  # b is int8, and each tile of it is widened once it is loaded

    @property
    def uses_tf32(self) -> bool:
        return self.allow_tf32 and self.dtype == np.float32

    @property
    def multiplications(self) -> int:
        return typical_count([self.m, self.n, self.k, *(axis[0] for axis in self.batch)])

    def labelled_sizes(self) -> Iterator[tuple[str, Size]]:
        """The extents, and then the strides, with names that a kernel can use."""
        yield from zip("mnk", (self.m, self.n, self.k))
        yield from ((f"matrices{number}", axis[0]) for number, axis in enumerate(self.batch))
        for position, name in enumerate("abc", 1):
            strides = [*(axis[position] for axis in self.batch), *self.strides[position - 1]]
            yield from ((f"{name}_stride{number}", each) for number, each in enumerate(strides))

    def map_sizes(self, function: Callable[[Size], Size]) -> Problem:
        m, n, k = map(function, (self.m, self.n, self.k))
        batch, strides = (
            tuple(tuple(map(function, x)) for x in y) for y in (self.batch, self.strides)
        )
        return replace(self, m=m, n=n, k=k, batch=batch, strides=strides)


@dataclass(frozen=True)
class Method:
    """All that the text takes from the values of the sizes."""

    tiles: Tiles
    is_aligned: bool  # all three pointers are divisible by 16
    has_descriptors: bool
    is_wide: bool
    is_batch_wide: bool
    stretch: int | None


@dataclass(frozen=True)
class Axis:
    """One of m, n and k. In the text, the variable `index` holds a tile's indices along it."""

    index: str
    size: Size
    tile: int

    @property
    def tiles(self) -> Size:
        return (self.size + self.tile - 1) // self.tile

    @property
    def is_ragged(self) -> bool:
        return self.size % self.tile != 0


@dataclass(frozen=True)
class Matrix:
    name: str
    dtype: np.dtype[Any]
    axes: tuple[Axis, Axis]
    strides: Shape

    @property
    def reach(self) -> int:
        """A bound on any index or offset that the kernel computes, masked lanes included."""
        lengths = static(axis.tiles * axis.tile for axis in self.axes)
        return sum(n * max(abs(stride), 1) for n, stride in zip(lengths, static(self.strides)))

    @property
    def has_descriptor(self) -> bool:
        """Whether the copy engine takes it: lines of whole 16-byte words, one after another."""
        inner = 1 if self.strides[1] == 1 else 0
        length, pitch = static([self.axes[inner].size, self.strides[1 - inner]])
        in_words = all(size * self.dtype.itemsize % 16 == 0 for size in (length, pitch))
        return self.strides[inner] == 1 and pitch >= length and in_words


@dataclass(frozen=True)
class Product:
    a: Matrix
    b: Matrix
    c: Matrix
    batch: tuple[Shape, ...]
    allow_tf32: bool

    @staticmethod
    def of(problem: Problem, tiles: Tiles) -> Product:
        rows, columns = Axis("rows", problem.m, tiles.m), Axis("columns", problem.n, tiles.n)
        inner = Axis("inner", problem.k, tiles.k)
        return Product(
            Matrix("a", problem.dtype, (rows, inner), problem.strides[0]),
            Matrix(
                "b",
                INT8 if problem.has_bytes else problem.dtype,
                (inner, columns),
                problem.strides[1],
            ),
            Matrix("c", problem.result_dtype, (rows, columns), problem.strides[2]),
            tuple(axis for axis in problem.batch if axis[0] != 1),
            problem.uses_tf32,
        )

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return *self.c.axes, self.a.axes[1]

    @property
    def tiles_per_matrix(self) -> Size:
        return self.c.axes[0].tiles * self.c.axes[1].tiles

    @property
    def accumulator(self) -> str:
        return "float64" if self.a.dtype == np.float64 else "float32"


def choose_method(
    problem: Problem,
    is_aligned: bool,
    interpreted: bool,
    tiled_like: Problem,
    style: Style | None = None,
) -> Method:
    """Both problems have static sizes."""
    tiles = style.tiles if style else _choose_tiles(tiled_like, interpreted)
    product = Product.of(problem, tiles)
    batch, (k,) = [static(axis) for axis in product.batch], static([problem.k])
    is_exacting = problem.dtype.itemsize >= 4 and not problem.uses_tf32
    stretch = max(_STRETCH, 1 << (k.bit_length() // 2))
    may_describe = all(x is None or x.has_descriptors for x in (problem.hardware, style))
    return Method(
        tiles,
        is_aligned,
        has_descriptors=may_describe and is_aligned and _suits_descriptors(product),
        is_wide=max(product.a.reach, product.b.reach, product.c.reach) >= 2**31,
        is_batch_wide=max(sum(abs(axis[0] * axis[i]) for axis in batch) for i in (1, 2, 3))
        >= 2**31,
        stretch=stretch if is_exacting and k > 2 * _STRETCH else None,
    )


def styles_for(problem: Problem) -> list[Style]:
    """For static sizes."""
    m, n, k = static([problem.m, problem.n, problem.k])
    found = []
    for wanted in _tile_sizes(problem):
        tiles = _fitted(wanted, m, n, k)
        # Four warps would spill the results of a larger tile.
        choices = (4, 8) if tiles.m * tiles.n <= 128 * 128 else (8,)
        found += [Style(replace(tiles, warps=warps), False) for warps in choices]
        found += [Style(tiles, True)] * _suits_descriptors(Product.of(problem, tiles))
    return found


def _tile_sizes(problem: Problem) -> tuple[Tiles, ...]:
    single = _TF32_TILES if problem.uses_tf32 else _SINGLE_TILES
    return {2: _HALF_TILES, 4: single, 8: _DOUBLE_TILES}[problem.dtype.itemsize]


def _choose_tiles(problem: Problem, interpreted: bool) -> Tiles:
    m, n, k = static([problem.m, problem.n, problem.k])
    matrices = math.prod(static(axis[0] for axis in problem.batch))
    hardware = problem.hardware or Hardware(MULTIPROCESSORS, _tile_sizes(problem), True)
    for wanted in (_INTERPRETED_TILES,) if interpreted else hardware.tiles:
        tiles = _fitted(wanted, m, n, k)
        if matrices * -(-m // tiles.m) * -(-n // tiles.n) >= _BUSY_SHARE * hardware.cores:
            break
    return tiles


def _fitted(wanted: Tiles, m: int, n: int, k: int) -> Tiles:
    tiles = replace(wanted, m=_fit(wanted.m, m), n=_fit(wanted.n, n), k=_fit(wanted.k, k))
    return tiles if (tiles.m, tiles.n) == (wanted.m, wanted.n) else replace(tiles, warps=4)


def _fit(tile: int, size: int) -> int:
    return min(tile, max(_SMALLEST_TILE, 1 << (size - 1).bit_length()))


def _suits_descriptors(product: Product) -> bool:
    *sizes, tiles = static([*(axis.size for axis in product.axes), product.tiles_per_matrix])
    return (
        not product.batch
        and math.prod(sizes) >= _DESCRIPTOR_LEAST_WORK
        and tiles > MULTIPROCESSORS
        and max(sizes) < 2**30
        and product.c.strides[1] == 1
        and all(
            matrix.dtype.itemsize == 2 and matrix.has_descriptor
            for matrix in (product.a, product.b, product.c)
        )
    )
