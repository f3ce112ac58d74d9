"""Reshapes a kernel's loops so that addresses are affine and the loops are as long as can be."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from refcomp.schedule.expressions import Expressions
from refcomp.schedule.loops import ArgFold, Fold, Indexed, Recurrence, Running, Store, needed_by
from refcomp.shapes.affine import (
    Affine,
    Division,
    Size,
    Symbol,
    atoms,
    coefficient_of,
    exact_quotient,
)

Axes = tuple[Symbol, ...]


def simplify_axes(stores: list[Store], exprs: Expressions) -> list[Store]:
    fresh = (f"a{n}" for n in itertools.count())
    while found := _divided_axis(stores):
        axis, divisor = found
        parts = Symbol(next(fresh), axis.extent // divisor), Symbol(next(fresh), divisor)
        index = Affine.of(parts[0]) * divisor + Affine.of(parts[1])
        stores = _replace(stores, exprs, {axis: (index, parts)})
    while pair := _neighbours(stores):
        joined = Symbol(next(fresh), pair[0].extent * pair[1].extent)
        stores = _replace(
            stores, exprs, {pair[0]: (0, ()), pair[1]: (Affine.of(joined), (joined,))}
        )
    return stores


def _replace(
    stores: list[Store], exprs: Expressions, new: dict[Symbol, tuple[Size, Axes]]
) -> list[Store]:
    def axes(old: Axes) -> Axes:
        return tuple(part for axis in old for part in (new[axis][1] if axis in new else [axis]))

    return exprs.rebuild(
        stores, indices={axis: index for axis, (index, _) in new.items()}, axes=axes
    )


def _indices(stores: Sequence[Store]) -> Iterator[Size]:
    """Every address and position, and every dividend inside one."""
    indexed = [expr.index for expr in needed_by(stores) if isinstance(expr, Indexed)]
    for index in [*(store.index for store in stores), *indexed]:
        yield index
        yield from (a.dividend for a in atoms(index) if isinstance(a, Division))


def loop_lists(stores: Sequence[Store]) -> list[Axes]:
    lists = [axes for store in stores for axes in (store.axes, store.ordered)]
    for expr in needed_by(stores):
        if isinstance(expr, Fold | Running | Recurrence):
            lists.append(expr.axes if isinstance(expr, Fold) else (expr.axis,))
    return lists


def _divided_axis(stores: Sequence[Store]) -> tuple[Symbol, Size] | None:
    """An axis that a reshape divides evenly. Two loops would need no division."""
    exprs = needed_by(stores)
    counted = {e.axes[0] for e in exprs if isinstance(e, ArgFold)} | {
        e.axis for e in exprs if isinstance(e, Running | Recurrence)
    }
    for index in _indices(stores):
        for atom in (atom for atom in atoms(index) if isinstance(atom, Division)):
            for axis in (a for a in atoms(atom.dividend) if isinstance(a, Symbol)):
                step = coefficient_of(atom.dividend, axis)
                divisor = exact_quotient(atom.divisor, abs(step) if isinstance(step, int) else step)
                if axis not in counted and divisor not in (None, 1, axis.extent):
                    if divisor and exact_quotient(axis.extent, divisor) is not None:
                        return axis, divisor
    return None


def _neighbours(stores: Sequence[Store]) -> tuple[Symbol, Symbol] | None:
    """Two axes that always come together, and that every address walks as one."""
    lists = loop_lists(stores)
    indices = list(_indices(stores))
    for outer, inner in dict.fromkeys(pair for axes in lists for pair in itertools.pairwise(axes)):
        relevant = (axes for axes in lists if outer in axes or inner in axes)
        if all((outer, inner) in itertools.pairwise(axes) for axes in relevant):
            steps = ((coefficient_of(i, outer), coefficient_of(i, inner)) for i in indices)
            if all(long == short * inner.extent for long, short in steps):
                return outer, inner
    return None
