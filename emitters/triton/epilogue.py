"""Writes the elementwise work that follows a product as the end of the product's own kernel."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emitters.triton.kernel import Promises, Writer, signature_of
from emitters.triton.tiling import Tiling
from refcomp.schedule.loops import Buffer, Expr, Kernel, Load, Store, statements
from refcomp.shapes.affine import static


@dataclass(frozen=True)
class Epilogue:
    kernel: Kernel
    product: Buffer  # the parameter that points to the product
    stores_product: bool  # whether something else needs that too
    overwrites: frozenset[Buffer]


class Tile(NamedTuple):
    """The code that the product's kernel has for its tile of results."""

    shape: tuple[int, int]
    rows: str  # counted through the whole batch
    columns: str
    row_mask: str  # or nothing
    column_mask: str
    result: str


class Written(NamedTuple):
    lines: list[str]
    parameters: list[str]
    signature: tuple[str, ...]


def write_epilogue(epilogue: Epilogue, tile: Tile, surrounding: Sequence[str]) -> Written:
    """It uses no name that occurs in the `surrounding` lines."""
    kernel = epilogue.kernel
    *outer, last = kernel.grid
    # All the outer axes are digits of the row's number, so they share the tile's first dimension.
    dimensions = {**dict.fromkeys(outer, 0), last: 1}
    extents = dict(zip(kernel.grid, static(axis.extent for axis in kernel.grid)))
    blocks = {axis: tile.shape[dimension] for axis, dimension in dimensions.items()}
    writer = _Writer(
        epilogue, tile.result, Tiling(kernel.grid, extents, blocks, {}, dimensions, (), 0)
    )
    text, indexing = writer.text, writer.indexing
    for word in dict.fromkeys(re.findall(r"[A-Za-z_]\w*", " ".join([*surrounding, *tile[1:]]))):
        text.name(word, word)
    parameters = [text.name(buffer, buffer.name) for buffer in kernel.parameters]

    row, widen = text.name("the row", "result_row"), ".to(tl.int64)" * writer.is_wide
    text.add(f"{row} = ({tile.rows})[:, None]")
    for position, axis in enumerate(outer):
        period = math.prod(extents[faster] for faster in outer[position + 1 :])
        digit = f"{row}{f' // {period}' * (period > 1)}{f' % {extents[axis]}' * (position > 0)}"
        text.add(f"{indexing.name(axis)} = {f'({digit}){widen}' if widen else digit}")
    text.add(f"{indexing.name(last)} = {tile.columns}[None, :]{widen}")
    indexing.masked.clear()
    for axes, mask, hint in (
        (outer, tile.row_mask, "row_mask"),
        ([last], tile.column_mask, "column_mask"),
    ):
        if mask:
            text.add(f"{text.name((hint,), hint)} = {mask}")
            indexing.share_mask(axes, text.name((hint,), hint))
    writer.write_body(kernel.body)
    return Written(
        [line.removeprefix("    ") for line in text.lines], parameters, signature_of(kernel)
    )


def is_idle(epilogue: Epilogue) -> bool:
    """Whether it only stores the product where that is already, as is left of a reshape."""
    accesses = (x for x in statements(epilogue.kernel.body))
    return all(isinstance(x, Load | Store) and x.buffer is epilogue.product for x in accesses)


class _Writer(Writer):
    def __init__(self, epilogue: Epilogue, result: str, tiling: Tiling) -> None:
        super().__init__(epilogue.kernel, tiling, Promises(frozenset()), epilogue.overwrites)
        self._product, self._result = epilogue.product, result

    def value(self, expr: Expr) -> str:
        is_product = isinstance(expr, Load) and expr.buffer is self._product
        return self._result if is_product else super().value(expr)
