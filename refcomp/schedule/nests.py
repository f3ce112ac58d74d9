"""Turns a group of stores into nested loops. Each expression goes as far out as it can."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from refcomp.ir.ops.reductions import must_keep_order
from refcomp.schedule.loops import (
    Expr,
    Fold,
    Loop,
    Recurrence,
    Running,
    Statement,
    Store,
    needed_by,
    walk,
)
from refcomp.shapes.affine import Symbol

Axes = tuple[Symbol, ...]


def parallel_axes(stores: Sequence[Store]) -> Axes:
    """The leading axes that every store and every reduction lies inside."""
    axes = max((store.axes for store in stores), key=len)
    depth = min(0 if store.ordered else len(store.axes) for store in stores)
    folds = []
    for expr in needed_by(stores):
        if isinstance(expr, Running | Recurrence):
            depth = min(depth, axes.index(expr.axis))
        elif isinstance(expr, Fold):
            folds.append(expr)
    for fold in folds:
        if fold.free <= set(axes):  # or else it lies inside another reduction
            depth = min(depth, max((axes.index(axis) + 1 for axis in fold.free), default=0))
    return axes[:depth]


def build_nest(stores: Sequence[Store]) -> tuple[Axes, tuple[Statement, ...]]:
    """The grid, and the body for one of its points."""
    grid = parallel_axes(stores)
    return grid, _store_level(stores, grid, set())


def _store_level(stores: Sequence[Store], active: Axes, known: set[Expr]) -> tuple[Statement, ...]:
    known = set(known)
    body = _computations((expr for store in stores for expr in store.inputs), active, known)
    if deeper := [store for store in stores if len(store.axes) > len(active)]:
        axis = deeper[0].axes[len(active)]
        inner = _store_level(deeper, (*active, axis), known)
        ordered = any(axis in store.ordered for store in deeper) or _keeps_order(axis, inner)
        body.append(Loop(axis, inner, ordered=ordered))
    return (*body, *(store for store in stores if len(store.axes) == len(active)))


def _computations(wanted: Iterable[Expr], active: Axes, known: set[Expr]) -> list[Statement]:
    """All that can be computed inside the `active` loops and is not yet `known`, which grows.

    Reductions over one axis share a loop, unless one needs the other's result.
    """
    needed = walk(wanted, known)
    here = {expr for expr in needed if expr.free.issubset(active)}
    stages: dict[Expr, int] = {}  # how many loops must come first
    for expr in needed:
        stages[expr] = max(
            (stages[x] + (x in here and isinstance(x, Fold)) for x in expr.inputs if x in stages),
            default=0,
        )
    body: list[Statement] = []
    for stage in range(max(stages.values(), default=-1) + 1):
        ready = [expr for expr in needed if expr in here and stages[expr] == stage]
        folds = [expr for expr in ready if isinstance(expr, Fold)]
        body += [expr for expr in ready if not isinstance(expr, Fold)]
        known.update(expr for expr in ready if not isinstance(expr, Fold))
        for axis in dict.fromkeys(fold.axes[0] for fold in folds):
            assert axis not in active
            together = tuple(fold for fold in folds if fold.axes[0] == axis)
            inner = _computations((fold.operand for fold in together), (*active, axis), set(known))
            body.append(Loop(axis, tuple(inner), together, _keeps_order(axis, together)))
        known.update(folds)
    return body


def _keeps_order(axis: Symbol, body: Iterable[Statement]) -> bool:
    """Whether one of these combines along the axis in a way that cannot be regrouped."""
    along = (x for x in body if isinstance(x, Fold) or (isinstance(x, Running) and x.axis == axis))
    return any(must_keep_order(x.combine, x.dtype) for x in along)
