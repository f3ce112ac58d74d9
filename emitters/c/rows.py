"""For several loops over one row: costly values to keep, and loads to begin for the next row."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from refcomp.schedule.estimates import FUNCTION_COST, operation_cost
from refcomp.schedule.loops import (
    Apply,
    Expr,
    Fold,
    Kernel,
    Load,
    Loop,
    Statement,
    Store,
    statements,
    walk,
)

STACK_BYTES = 64 * 1024  # for all the rows of a kernel: a thread's stack can be as small as 128 KB
_WORTH_KEEPING = 8  # in additions: more than a store and a load in cache
_MOST_LANES = 64


@dataclass(frozen=True)
class Row:
    """An array with a value for each turn of a loop, or only for those before `limit`."""

    name: str
    limit: int | None = None


def symbolic_length(body: Sequence[Statement]) -> int:
    """How much of each row to keep where its length is not known: all get the same share."""
    bodies = [body, *(item.body for item in statements(body) if isinstance(item, Loop))]
    width = sum(
        expr.dtype.itemsize
        for items in bodies
        for position, loop in enumerate(items)
        if isinstance(loop, Loop)
        for expr in worth_keeping(loop, items[position + 1 :], ())
    )
    return max(STACK_BYTES // max(width, 1) // _MOST_LANES, 1) * _MOST_LANES


def results(loop: Loop) -> list[Expr]:
    """What the loop is run for."""
    stored = [x for item in statements(loop.body) if isinstance(item, Store) for x in item.inputs]
    return [*stored, *(fold.operand for fold in loop.folds)]


def computed_in(loop: Loop) -> list[Expr]:
    inner = (item.folds if isinstance(item, Loop) else [item] for item in loop.body)
    return [expr for group in inner for expr in group if isinstance(expr, Expr)]


def worth_keeping(loop: Loop, later: Sequence[Statement], known: Collection[Expr]) -> list[Expr]:
    """The last values that `loop` has in common with later loops, where those are costly."""
    own = set(computed_in(loop)).intersection(walk(results(loop), known))
    wanted: dict[Expr, None] = {}
    for other in later:
        if isinstance(other, Loop) and other.axis == loop.axis:
            roots = results(other)
            inputs = (x for expr in walk(roots, {*own, *known}) for x in expr.inputs)
            wanted.update(dict.fromkeys(x for x in [*roots, *inputs] if x in own))
    return [
        expr for expr in wanted if sum(map(_cost, own.intersection(walk([expr])))) >= _WORTH_KEEPING
    ]


def worth_prefetching(kernel: Kernel, loop: Loop) -> list[Load]:
    """What an earlier loop has read, if this one is busy with functions while memory idles.

    Fetching the next row then takes a sixth off a softmax. In a cheap loop it only adds time.
    """
    is_busy = any(isinstance(x, Apply) and _cost(x) == FUNCTION_COST for x in loop.body)
    first = next((item for item in kernel.body if isinstance(item, Loop)), loop)
    if not (is_busy and loop.folds and kernel.grid) or first is loop:
        return []
    loads = (x for x in loop.body if isinstance(x, Load) and not x.inputs)
    return [x for x in loads if x in first.body and kernel.grid[-1] in x.free]


def _cost(expr: Expr) -> int:
    if isinstance(expr, Fold):
        return _WORTH_KEEPING
    return operation_cost(expr.op) if isinstance(expr, Apply) else 0
