"""Three reasons to run a kernel tile by tile: a transpose, a long chain, and wide rows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from emitters.c.rows import STACK_BYTES
from emitters.c.sizes import most_turns
from emitters.c.target import CPU
from emitters.c.vectorise import Lanes, stride
from refcomp.schedule.estimates import FUNCTION_COST, operation_cost
from refcomp.schedule.fusion import trips
from refcomp.schedule.loops import (
    Apply,
    ArgFold,
    Expr,
    Kernel,
    Load,
    Loop,
    Statement,
    Store,
    statements,
)
from refcomp.shapes.affine import Symbol
from refcomp.shapes.guesses import typical

# Of a transpose's tile, in elements. `x + y.T` of 2,048 by 2,048 takes 3.2 ms so, and 16 by rows.
HEIGHT, WIDTH = 64, 128
_LINE_BYTES = 64

# How many vectors each stage takes before the next: of a chain, and of rows that are streamed.
_CHAIN_TURNS, _STREAM_TURNS = 32, 256
_FEWEST_TILES = 8  # for the threads to share
STREAMS = 4  # rows at a time


def crossing_axis(kernel: Kernel, looped: Symbol) -> Symbol | None:
    """The axis along which an array is dense, if each step of `looped` is a new line of it."""
    if kernel.is_epilogue or any(isinstance(item, Loop) for item in kernel.body):
        return None
    for item in kernel.body:
        if isinstance(item, Load | Store) and _jumps(item, looped):
            for axis in kernel.grid:
                is_long = typical(axis.extent) * item.buffer.dtype.itemsize >= _LINE_BYTES
                if is_long and stride(item.index, axis) in (1, -1):
                    return axis
    return None


def _jumps(access: Load | Store, axis: Symbol) -> bool:
    step = stride(access.index, axis)
    return step is None or abs(step) * access.buffer.dtype.itemsize >= _LINE_BYTES


@dataclass(frozen=True)
class Stage:
    body: list[Statement]  # with no loop, or with nothing else
    takes: list[Expr]  # from earlier stages
    gives: list[Expr]  # to later ones


def stages(kernel: Kernel, lanes: Lanes, known: Collection[Expr]) -> tuple[list[Stage], int]:
    """The stages, if there is a gain in having any, and the length of their tile.

    A function such as `sin` ends a stage: the CPU overlaps the turns of a short loop, but cannot
    see from one turn of a long one into the next. A loop down wide rows is a stage, so that it
    can go along them instead. All stores are in the last, so that every load comes before them.
    """
    body = kernel.body
    loops = [item for item in body if isinstance(item, Loop)]
    if not all(_can_stream(loop, lanes.axis) for loop in loops):
        return [], 0
    runs: list[list[Statement]] = [[]]
    for item in (x for x in body if not isinstance(x, Store) and x not in known):
        if isinstance(item, Loop):
            runs += [[item], []]
        else:
            runs[-1].append(item)
            if not loops and isinstance(item, Apply) and operation_cost(item.op) == FUNCTION_COST:
                runs.append([])
    if not loops:
        runs[-2:] = [[item for run in runs[-2:] for item in run]]
    runs[-1] += [item for item in body if isinstance(item, Store)]
    runs = [run for run in runs if run]
    takes = [[x for x in _inputs(run) if x not in known] for run in runs]
    passed = {expr for each in takes for expr in each}
    room = STACK_BYTES // max(sum(lanes.count * _lane_bytes(x, lanes) for x in passed), 1)
    if len(runs) < 2 or room < _CHAIN_TURNS or any(lanes.axis not in x.free for x in passed):
        return [], 0
    found = [
        Stage(run, taken, [x for x in _results(run) if x in passed])
        for run, taken in zip(runs, takes)
    ]
    share = max(trips(kernel.grid) // lanes.count // _FEWEST_TILES, _CHAIN_TURNS)
    return found, lanes.count * (min(_STREAM_TURNS, room, share) if loops else _CHAIN_TURNS)


def _can_stream(loop: Loop, along: Symbol) -> bool:
    def is_wide(load: Load) -> bool:
        step, size = stride(load.index, loop.axis), load.dtype.itemsize
        return bool(step and CPU.is_wide(step * size)) and stride(load.index, along) == 1

    is_plain = bool(loop.folds) and not any(isinstance(x, ArgFold) for x in loop.folds)
    is_piece = 2 * STREAMS < most_turns(loop.axis) < 4 * CPU.wide_piece
    loads = (x for x in statements(loop.body) if isinstance(x, Load))
    return is_plain and is_piece and any(map(is_wide, loads))


def _results(body: Sequence[Statement]) -> list[Expr]:
    groups = (item.folds if isinstance(item, Loop) else [item] for item in body)
    return [x for group in groups for x in group if isinstance(x, Expr)]


def _inputs(run: Sequence[Statement]) -> list[Expr]:
    inside = list(statements(run))
    made = _results(inside)
    users: list[Expr | Store] = [*made, *(item for item in inside if isinstance(item, Store))]
    own = set(made)
    return [x for x in dict.fromkeys(x for user in users for x in user.inputs) if x not in own]


def _lane_bytes(expr: Expr, lanes: Lanes) -> int:
    return lanes.bits // 8 if expr.dtype == bool else expr.dtype.itemsize
