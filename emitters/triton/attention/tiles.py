"""The tiles of attention's kernels, and what the schedule is told of them."""

from __future__ import annotations

from typing import NamedTuple

from emitters.triton.launches import Setting
from refcomp.ir import ops
from refcomp.ir.types import is_half
from refcomp.schedule.program import Attend
from refcomp.shapes.affine import bounds

_LEAST = 16  # that tl.dot takes along any axis


class Tiles(NamedTuple):
    rows: int  # that a program owns
    step: int  # of its loop along the other axis
    warps: int
    stages: int


# For 16-bit floats, by the widest head that each serves. They were timed on an H100.
FORWARD = {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 128, 8, 3), 256: Tiles(128, 64, 8, 2)}
GRADIENT = {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(64, 64, 8, 2)}
DECODING = {128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3)}
# Each operand of a float32 product is split in two, in registers.
IN_FLOAT32 = {64: Tiles(128, 32, 8, 2), 128: Tiles(32, 32, 4, 2), 256: Tiles(16, 16, 4, 1)}
FORWARD_IN_FLOAT32 = IN_FLOAT32 | {64: Tiles(128, 64, 8, 2)}
_INTERPRETED, _ELSEWHERE = Tiles(128, 64, 4, 1), Tiles(16, 16, 4, 1)


def padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _LEAST)


def choose_tiles(step: Attend, widest: int, setting: Setting) -> Tiles:
    q, is_gradient = step.parts.q, isinstance(step.op, ops.AttentionGradient)
    most_queries = bounds(q.layout.shape[2])[1]
    table = GRADIENT if is_gradient else DECODING if most_queries <= _LEAST else FORWARD
    if not (is_half(q.buffer.dtype) or table is DECODING):
        table = IN_FLOAT32 if is_gradient else FORWARD_IN_FLOAT32
    tiles = next(each for limit, each in table.items() if widest <= limit)
    tiles = _INTERPRETED if setting.interpreted else _ELSEWHERE if setting.hardware else tiles
    rows, along = tiles.rows if is_gradient else min(tiles.rows, padded(most_queries)), tiles.step
    if block := step.op.block:
        rows = min(rows, padded(block))
        along = along if step.op.is_paged else min(along, padded(block))
    return Tiles(rows, along, tiles.warps if rows == tiles.rows else 4, tiles.stages)
