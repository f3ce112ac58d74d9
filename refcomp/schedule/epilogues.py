"""Hands a matrix product the elementwise work that follows it, to be done tile by tile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from refcomp.ir.layout import Layout
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.loops import Buffer, Combining, Load, Recurrence, Role, Store
from refcomp.schedule.merging import Group, Work, conflict, reads_of, writes_of
from refcomp.schedule.program import Place, Product
from refcomp.shapes.affine import Affine, Size, dot

_LOOK_BACK = 4  # steps, such as those that prepare a bias


def with_epilogues(block: Sequence[Work], exprs: Expressions) -> list[Work]:
    """Each product takes a group after it as its `epilogue`, if that fits."""
    readers = Counter(buffer for item in block for buffer in reads_of(item))
    done: list[Any] = []
    for item in block:
        position = _latest_product(done)
        if position is not None and _follows(item, product := done[position]):
            is_only_reader = product.c.buffer.is_local and readers[product.c.buffer] == 1
            del done[position]
            done.append(_joined(product, item, is_only_reader, exprs))
        else:
            done.append(item)
    return done


def _latest_product(done: Sequence[Work]) -> int | None:
    """Its position, if it has no epilogue and could as well come after all that follows it."""
    for position in reversed(range(max(len(done) - _LOOK_BACK, 0), len(done))):
        if isinstance(found := done[position], Product) and not found.epilogue:
            return None if any(conflict(found, x) for x in done[position + 1 :]) else position
        if not isinstance(found, Group):
            break
    return None


def _own_index(group: Group) -> Size:
    layout = Layout.dense(tuple(axis.extent for axis in group.axes))
    return dot(map(Affine.of, group.axes), layout.strides)


def _follows(group: Work, product: Product) -> bool:
    """Whether the group visits the result in order, and needs only the element that it is at."""
    if not isinstance(group, Group) or len(group.axes) < 2:
        return False
    c, axes = product.c, group.axes
    if axes[-1].extent != c.layout.shape[-1] or c.layout.offset != 0:
        return False
    if Layout.dense(tuple(axis.extent for axis in axes)).size != c.layout.size:
        return False
    if any(isinstance(expr, Combining | Recurrence) for expr in group.exprs):
        return False
    if any(store.is_scatter or store.axes != axes for store in group.stores):
        return False
    accesses: list[Load | Store] = [*group.loads, *group.stores]
    is_aligned = {x.index for x in accesses if x.buffer is c.buffer} == {_own_index(group)}
    return is_aligned and writes_of(group).isdisjoint(reads_of(product))


def _joined(product: Product, group: Group, is_only_reader: bool, exprs: Expressions) -> Product:
    """If it can, the product writes where the group is to store, and needs no memory of its own."""
    c, read, index = product.c.buffer, reads_of(group), _own_index(group)

    def can_stand_in(store: Store) -> bool:
        buffer = store.buffer
        is_free = buffer not in read and buffer.role is not Role.INPUT and not buffer.grows
        return is_free and store.index == index and buffer.dtype == c.dtype

    if is_only_reader and c not in writes_of(group) and not c.grows:
        if store := next(filter(can_stand_in, group.stores), None):

            def relocate(buffer: Buffer, at: Size) -> tuple[Buffer, Size]:
                return store.buffer if buffer is c else buffer, at

            group = Group(exprs.rebuild(group.stores, relocate=relocate))
            product = replace(product, c=Place(store.buffer, product.c.layout))
    return replace(product, epilogue=group, is_read_later=not is_only_reader)
