"""Two reasons to run a kernel without loops tile by tile: a transpose, and a long chain."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from emitters.c.rows import STACK_BYTES
from emitters.c.vectorise import stride
from refcomp.schedule.estimates import FUNCTION_COST, operation_cost
from refcomp.schedule.loops import Apply, Expr, Kernel, Load, Loop, Statement, Store
from refcomp.shapes.affine import Symbol
from refcomp.shapes.guesses import typical

# Of a transpose's tile, in elements. `x + y.T` of 2,048 by 2,048 takes 3.2 ms so, and 16 by rows.
HEIGHT, WIDTH = 64, 128
_LINE_BYTES = 64

TURNS = 32  # of each stage of a chain, before the next stage
_WIDEST_VECTOR_BYTES = 64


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
    body: list[Statement]
    takes: list[Expr]  # from earlier stages
    gives: list[Expr]  # to later ones


def stages(body: Sequence[Statement], known: Collection[Expr]) -> list[Stage]:
    """A stage for each function such as `sin`, or none if there is no gain.

    The CPU overlaps the turns of a short loop, but cannot see from one turn of a long one into the
    next. All stores are in the last stage, so that every load comes before them.
    """
    if any(isinstance(item, Loop) for item in body):
        return []
    runs: list[list[Statement]] = [[]]
    for expr in (item for item in body if isinstance(item, Expr) and item not in known):
        runs[-1].append(expr)
        if isinstance(expr, Apply) and operation_cost(expr.op) == FUNCTION_COST:
            runs.append([])
    runs[-2:] = [[item for run in runs[-2:] for item in run]]
    runs[-1] += [item for item in body if isinstance(item, Store)]
    takes = []
    for run in runs:
        inputs = dict.fromkeys(x for item in run if not isinstance(item, Loop) for x in item.inputs)
        takes.append([x for x in inputs if x not in known and x not in run])
    passed = {expr for each in takes for expr in each}
    if len(passed) * TURNS * _WIDEST_VECTOR_BYTES > STACK_BYTES:
        return []
    return [
        Stage(run, taken, [x for x in run if isinstance(x, Expr) and x in passed])
        for run, taken in zip(runs, takes)
    ]
