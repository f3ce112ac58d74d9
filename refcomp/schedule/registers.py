"""Keeps in the host program's registers the scalars that need no kernel.

On the CPU that is every scalar without a reduction in it. On a GPU it is those computed from other
registers alone, such as a loop's counter: kernels get them by value, and nothing is copied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from refcomp.ir.layout import Layout
from refcomp.ir.types import is_half
from refcomp.schedule.loops import Buffer, Expr, Fold, Load, Role, Store, needed_by, walk
from refcomp.schedule.lowering import Shared
from refcomp.schedule.merging import Move
from refcomp.schedule.program import (
    Assign,
    Callout,
    Invocation,
    Place,
    Product,
    all_steps,
    buffers_of,
    map_blocks,
)


def with_registers(work: Sequence[Any], shared: Shared) -> list[Any]:
    """The work with `Assign` for each store to what is now a register."""
    for buffer in _promotable(list(all_steps(work)), shared.target.host_loads):
        buffer.role = Role.SCALAR

    def rebuilt(store: Store) -> Store:
        loads = (x for x in needed_by([store]) if isinstance(x, Load))
        replaced: dict[Expr, Expr] = {
            load: shared.load(Place(load.buffer, Layout((), ())))
            for load in loads
            if load.buffer.role is Role.SCALAR
        }
        return shared.exprs.rebuild([store], replaced)[0] if replaced else store

    def rewritten(block: Sequence[Any]) -> Iterator[Any]:
        for item in block:
            if isinstance(item, Assign):
                item = Store(item.register, 0, item.value, (), item.location)
            if isinstance(item, Store):
                item = rebuilt(item)
                if item.buffer.role is Role.SCALAR:
                    item = Assign(item.buffer, item.value, item.location)
            yield map_blocks(item, rewritten)

    return list(rewritten(work))


def _promotable(items: list[Any], host_loads: bool) -> set[Buffer]:
    reads: dict[Buffer, set[Buffer]] = defaultdict(set)  # what each is computed from
    in_memory: set[Buffer] = set()
    for item in items:
        exprs: list[Expr] = []
        match item:
            case Store(buffer):
                exprs = needed_by([item])
                reads[buffer].update(x.buffer for x in exprs if isinstance(x, Load))
                has_loops = item.axes or any(isinstance(x, Fold) for x in exprs)
                has_halves = not host_loads and any(is_half(x.dtype) for x in exprs)
                if has_loops or has_halves or item.is_scatter or item.index != 0:
                    in_memory.add(buffer)
            case Assign(_, value):
                exprs = walk([value])
            case Move(target, source):
                reads[target.buffer].add(source.buffer)
                if target.layout.shape:
                    in_memory.update([target.buffer, source.buffer])
            case Product() | Callout() | Invocation():
                in_memory.update(buffers_of(item))
        in_memory.update(x.buffer for x in exprs if isinstance(x, Load) and x.index != 0)
    found = {b for b in reads if b.role is Role.TEMPORARY and b.size == 1 and b not in in_memory}
    while not host_loads and (
        waiting := {b for b in found if any(x.role is not Role.SCALAR for x in reads[b] - found)}
    ):
        found -= waiting
    return found
