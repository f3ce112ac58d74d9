"""Reduces several rows in one loop, where one stream from memory would leave a core waiting."""

from __future__ import annotations

from refcomp.schedule.estimates import operation_cost
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.loops import Apply, Combining, Fold, Load, Recurrence, Store, needed_by
from refcomp.shapes.affine import Affine, Symbol, terms
from refcomp.shapes.guesses import typical

# Below these, there is too little to gain for the time that more code takes to compile.
_ELEMENTS, _ROW_LENGTH = 1 << 16, 256


def interleaved(stores: list[Store], exprs: Expressions, most_rows: int) -> list[Store]:
    """The same stores, from equal shares of the rows side by side."""
    if len(stores) != 1 or len(stores[0].axes) != 1 or stores[0].is_scatter:
        return stores
    (rows,) = stores[0].axes
    if not (isinstance(rows.extent, int) and _streams_one_array(stores, rows)):
        return stores
    count = next(n for n in range(most_rows, 0, -1) if rows.extent % n == 0)
    share = Symbol("share", rows.extent // count)  # by name, it could be taken for the fold's axis
    return [
        store
        for k in range(count)
        for store in exprs.rebuild(
            stores,
            indices={rows: Affine.of(share) + k * share.extent},
            axes=lambda axes: tuple(share if axis == rows else axis for axis in axes),
        )
    ]


def _streams_one_array(stores: list[Store], rows: Symbol) -> bool:
    needed = needed_by(stores)
    match [expr for expr in needed if isinstance(expr, Combining | Recurrence)]:
        # A reduction of the whole array can run over the very axis of the store.
        case [Fold(axes=(along,)) as fold] if rows in fold.free:
            inside = [expr for expr in needed if {rows, along} <= expr.free]
            steps = [dict(terms(x.index)).get(along) for x in inside if isinstance(x, Load)]
            cost = sum(operation_cost(x.op) for x in inside if isinstance(x, Apply))
            is_large = typical(rows.extent) * typical(along.extent) >= _ELEMENTS
            return is_large and typical(along.extent) >= _ROW_LENGTH and steps == [1] and cost <= 3
    return False
