"""The text of a matrix product's kernel, for given sizes and strides."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emitters.triton.epilogue import Epilogue, Tile, write_epilogue
from emitters.triton.source import KernelSource, stating_multiple
from emitters.triton.variants import Grid
from refcomp.ir.types import INT8
from refcomp.shapes import affine
from refcomp.shapes.affine import Shape, Size, Variable, static
from refcomp.shapes.guesses import typical_count

# A dtype's name in a signature. In the language it has NumPy's name.
_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "int8": "i8"}

# An H100's. On another GPU the kernels are as right, and less evenly spread.
_MULTIPROCESSORS = 132
# The least size that tl.dot takes along any axis.
_SMALLEST_TILE = 16
# Programs go down this many rows of tiles before moving right, so that they share the L2 cache.
_GROUP_ROWS = 8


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
# The result's tile passes through shared memory too, in the room of a fourth stage.
_DESCRIPTOR_STAGES = 3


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


def matmul_kernel(
    problem: Problem,
    name: str,
    is_aligned: bool,
    interpreted: bool,
    style: Style | None = None,
    epilogue: Epilogue | None = None,
    aligned_in_epilogue: Iterable[int] = (),
) -> Grid:
    """For static sizes."""
    method = choose_method(problem, is_aligned, interpreted, problem, style)
    grid = write_matmul(problem, name, method, (), {}, epilogue)
    aligned = grid.kernel.aligned | {3 + position for position in aligned_in_epilogue}
    return grid._replace(kernel=replace(grid.kernel, aligned=aligned))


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


def write_matmul(
    problem: Problem,
    name: str,
    method: Method,
    sizes: Sequence[Variable],
    multiples: Mapping[Variable, int],
    epilogue: Epilogue | None = None,
) -> Grid:
    """A kernel of three pointers, and `sizes` or the epilogue's parameters.

    Each symbolic size in the problem is one of `sizes`.
    """
    tiles, product = method.tiles, Product.of(problem, method.tiles)
    programs = affine.product(axis[0] for axis in product.batch) * product.tiles_per_matrix
    if method.has_descriptors:
        programs = _MULTIPROCESSORS
        lines, stages = _with_descriptors(product, programs), _DESCRIPTOR_STAGES
    else:
        lines, stages = _with_pointers(product, method), tiles.stages
    more, types = [size.name for size in sizes], ("i64" if method.is_wide else "i32",) * len(sizes)
    if epilogue:
        tile = _tile(product, method)
        ending, more, types = write_epilogue(epilogue, tile, [name, *lines])
        # The last line stores the product.
        ending = _indent(ending) if method.has_descriptors else ending
        lines = [*(lines if epilogue.stores_product else lines[:-1]), *ending]
    m, n, k = problem.m, problem.n, problem.k
    extents = "".join(f"{axis[0]}, " for axis in product.batch)
    lines[:0] = [
        f"# c[{extents}{m}, {n}] = a[{extents}{m}, {k}] @ b[{extents}{k}, {n}]",
        *(stating_multiple(size.name, multiple) for size, multiple in multiples.items()),
    ]
    parameters = ", ".join(["a", "b", "c", *more])
    text = "\n".join(["@triton.jit", f"def {name}({parameters}):", *_indent(lines), ""])
    signature = tuple(f"*{_TYPES[x.dtype.name]}" for x in (product.a, product.b, product.c))
    signature += types
    positions = frozenset(range(3) if method.is_aligned else ())
    return Grid(KernelSource(name, text, signature, positions, tiles.warps, stages), programs)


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
    hardware = problem.hardware or Hardware(_MULTIPROCESSORS, _tile_sizes(problem), True)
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
        and tiles > _MULTIPROCESSORS
        and max(sizes) < 2**30
        and product.c.strides[1] == 1
        and all(
            matrix.dtype.itemsize == 2 and matrix.has_descriptor
            for matrix in (product.a, product.b, product.c)
        )
    )


def _with_pointers(product: Product, method: Method) -> list[str]:
    """One program for each tile of c. This serves any strides."""
    a, b, c = product.a, product.b, product.c
    rows, columns, inner = product.axes
    wide = ".to(tl.int64)" * method.is_wide
    inner_mask = [f"inner{{}} < {inner.size} - start"] if inner.is_ragged else []
    row_mask = [f"rows[:, None] < {rows.size}"] if rows.is_ragged else []
    column_mask = [f"columns[None, :] < {columns.size}"] if columns.is_ragged else []
    a_mask = _mask(row_mask + [test.format("[None, :]") for test in inner_mask], ", other=0.0")
    b_mask = _mask([test.format("[:, None]") for test in inner_mask] + column_mask, ", other=0.0")
    # Triton's interpreter cannot convert an integer to bfloat16 in one step.
    widened = f".to(tl.float32).to(tl.{a.dtype.name})" * (b.dtype != a.dtype)
    step = [
        f"left = tl.load(a_tile{a_mask})",
        f"right = tl.load(b_tile{b_mask}){widened}",
        _accumulate(product),
        f"a_tile += {inner.tile * a.strides[1]}",
        f"b_tile += {inner.tile * b.strides[0]}",
    ]
    return [
        "tile = tl.program_id(0)",
        *_enter_batch(product, method.is_batch_wide),
        *_place_tile(product),
        f"rows = tile_row{wide} * {rows.tile} + tl.arange(0, {rows.tile})",
        f"columns = tile_column{wide} * {columns.tile} + tl.arange(0, {columns.tile})",
        f"inner = tl.arange(0, {inner.tile}){wide}",
        f"a_tile = {_addresses(a)}",
        f"b_tile = {_addresses(b)}",
        *_sum_over_inner(product, step, method.stretch),
        f"tl.store({_addresses(c)}, {_result(product)}{_mask(row_mask + column_mask)})",
    ]


def _tile(product: Product, method: Method) -> Tile:
    rows, columns = product.c.axes
    down, across = "rows", "columns"
    if method.has_descriptors:
        down, across = (f"({x.index[:-1]} + tl.arange(0, {x.tile}))" for x in (rows, columns))
    before = (
        f"tl.program_id(0){'.to(tl.int64)' * method.is_batch_wide} // {product.tiles_per_matrix}"
    )
    return Tile(
        (rows.tile, columns.tile),
        f"{before} * {rows.size} + {down}" if product.batch else down,
        across,
        f"{down}[:, None] < {rows.size}" * rows.is_ragged,
        f"{across}[None, :] < {columns.size}" * columns.is_ragged,
        _result(product),
    )


def _sum_over_inner(product: Product, step: list[str], stretch: int | None) -> list[str]:
    inner, start = product.axes[2], _start_total(product)
    if not stretch:
        return [start, f"for start in range(0, {inner.size}, {inner.tile}):", *_indent(step)]
    stop = f"tl.minimum(first + {stretch}, {inner.size})"
    one_stretch = [start, f"for start in range(first, {stop}, {inner.tile}):", *_indent(step)]
    return [
        start.replace("total", "earlier"),
        f"for first in range(0, {inner.size}, {stretch}):",
        *_indent([*one_stretch, "earlier += total"]),
        "total = earlier",
    ]


def _with_descriptors(product: Product, programs: int) -> list[str]:
    """Programs that each take many tiles, moved by Hopper's copy engine, which needs no masks."""
    rows, columns, inner = product.axes
    step = [
        f"left = {_descriptor_load(product.a, 'row', 'start')}",
        f"right = {_descriptor_load(product.b, 'start', 'column')}",
        _accumulate(product),
    ]
    one_tile = [
        *_place_tile(product),
        f"row = tile_row * {rows.tile}",
        f"column = tile_column * {columns.tile}",
        _start_total(product),
        f"for start in range(0, {inner.size}, {inner.tile}):",
        *_indent(step),
        f"c_tiles.store([row, column], {_result(product)})",
    ]
    bounds = f"tl.program_id(0), {product.tiles_per_matrix}, {programs}"
    return [
        *(_descriptor(matrix) for matrix in (product.a, product.b, product.c)),
        f"for tile in tl.range({bounds}, flatten=True):",
        *_indent(one_tile),
    ]


def _descriptor(matrix: Matrix) -> str:
    order = 1 if matrix.strides[1] == 1 else -1
    axes, strides = matrix.axes[::order], list(matrix.strides[::order])
    layout = f"{[axis.size for axis in axes]}, {strides}, {[axis.tile for axis in axes]}"
    return f"{matrix.name}_tiles = tl.make_tensor_descriptor({matrix.name}, {layout})"


def _descriptor_load(matrix: Matrix, row: str, column: str) -> str:
    if matrix.strides[1] == 1:
        return f"{matrix.name}_tiles.load([{row}, {column}])"
    return f"{matrix.name}_tiles.load([{column}, {row}]).T"


def _enter_batch(product: Product, is_wide: bool) -> list[str]:
    """Move a, b and c to this program's matrices, and leave `tile` counting within them."""
    if not product.batch:
        return []
    wide = ".to(tl.int64)" * is_wide
    lines, period = [], product.tiles_per_matrix
    for number, (extent, *strides) in reversed(list(enumerate(product.batch))):
        lines.append(f"batch{number} = (tile // {_factor(period)} % {extent or 1}){wide}")
        lines += [f"{name} += batch{number} * {s}" for name, s in zip("abc", strides) if s]
        period *= extent or 1
    return [*lines, f"tile = tile % {_factor(product.tiles_per_matrix)}"]


def _place_tile(product: Product) -> list[str]:
    """Set `tile_row` and `tile_column` from `tile`."""
    down, across = (axis.tiles for axis in product.c.axes)
    if (isinstance(down, int) and down <= _GROUP_ROWS) or across == 1:
        return [f"tile_row = tile % {down}", f"tile_column = tile // {down}"]
    group = _factor(_GROUP_ROWS * across)
    height = f"tl.minimum({down} - top, {_GROUP_ROWS})" if down % _GROUP_ROWS else _GROUP_ROWS
    return [
        f"top = tile // {group} * {_GROUP_ROWS}",
        f"height = {height}",
        f"tile_row = top + tile % {group} % height",
        f"tile_column = tile % {group} // height",
    ]


def _addresses(matrix: Matrix) -> str:
    terms = [
        f"{axis.index}{spread}" + ("" if stride == 1 else f" * {stride}")
        for axis, spread, stride in zip(matrix.axes, ("[:, None]", "[None, :]"), matrix.strides)
    ]
    return f"{matrix.name} + ({' + '.join(terms)})"


def _mask(tests: list[str], suffix: str = "") -> str:
    joined = tests[0] if len(tests) == 1 else " & ".join(f"({test})" for test in tests)
    return f", mask={joined}{suffix}" if tests else ""


def _start_total(product: Product) -> str:
    rows, columns = product.c.axes
    return f"total = tl.zeros(({rows.tile}, {columns.tile}), tl.{product.accumulator})"


def _accumulate(product: Product) -> str:
    precision = "tf32" if product.allow_tf32 else "ieee"
    options = {
        "float32": f', input_precision="{precision}"',
        "float64": ', input_precision="ieee", out_dtype=tl.float64',
    }
    return f"total = tl.dot(left, right, total{options.get(product.a.dtype.name, '')})"


def _result(product: Product) -> str:
    name = product.c.dtype.name
    return "total" if name == product.accumulator else f"total.to(tl.{name})"


def _factor(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"({size})"


def _indent(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]
