"""The text of a matrix product's kernel, for given sizes and strides."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from emitters.triton.epilogue import Epilogue, Tile, write_epilogue
from emitters.triton.matmul_plan import (
    MULTIPROCESSORS,
    Axis,
    Hardware,
    Matrix,
    Method,
    Problem,
    Product,
    Style,
    Tiles,
    choose_method,
    styles_for,
)
from emitters.triton.source import KernelSource, stating_multiple
from emitters.triton.variants import Grid
from refcomp.shapes import affine
from refcomp.shapes.affine import Size, Variable

__all__ = [
    "Axis",
    "Hardware",
    "Matrix",
    "Method",
    "Problem",
    "Product",
    "Style",
    "Tiles",
    "choose_method",
    "matmul_kernel",
    "styles_for",
    "write_matmul",
]

# A dtype's name in a signature. In the language it has NumPy's name.
_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "int8": "i8"}

# Programs go down this many rows of tiles before moving right, so that they share the L2 cache.
_GROUP_ROWS = 8


# The result's tile passes through shared memory too, in the room of a fourth stage.
_DESCRIPTOR_STAGES = 3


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
        programs = MULTIPROCESSORS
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
