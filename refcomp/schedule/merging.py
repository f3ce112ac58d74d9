"""Groups stores into kernels: those that share loops and memory run together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from refcomp.schedule.dependence import are_disjoint, clashes
from refcomp.schedule.estimates import MAX_OPERATIONS
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.fusion import trips
from refcomp.schedule.loops import Buffer, Expr, Fold, Load, Role, Running, Store, needed_by
from refcomp.schedule.nests import parallel_axes
from refcomp.schedule.program import Product, Stop
from refcomp.schedule.target import Target
from refcomp.shapes.affine import Symbol

_LOOK_BACK = 8  # steps; further back, merging lengthens lifetimes more than it saves
_MAX_STORES = 16  # more streams than this defeat the CPU's prefetcher
_LAUNCH_BOUND = 1024  # with fewer elements, a launch costs more than the work


@dataclass
class Group:
    """Stores that make one kernel. The axes of each are a prefix of the longest."""

    stores: list[Store]
    exprs: list[Expr] = field(init=False)
    loads: list[Load] = field(init=False)

    def __post_init__(self) -> None:
        self.exprs = needed_by(self.stores)
        self.loads = [expr for expr in self.exprs if isinstance(expr, Load)]

    @property
    def axes(self) -> tuple[Symbol, ...]:
        return max((store.axes for store in self.stores), key=len)

    @property
    def is_solitary(self) -> bool:
        return self.stores[0].is_scatter or any(isinstance(expr, Running) for expr in self.exprs)

    @property
    def elements(self) -> int:
        return max([trips(self.axes), *(trips(list(expr.free)) for expr in self.exprs)])


Work = Group | Product | Stop


def _reads(work: Work) -> set[Buffer]:
    match work:
        case Group():
            combined = (store.buffer for store in work.stores if store.combine)
            return {*(load.buffer for load in work.loads), *combined}
        case Product():
            return {work.a.buffer, work.b.buffer}
    return {buffer for buffer in (work.holds, work.detail) if buffer}


def _writes(work: Work) -> set[Buffer]:
    if isinstance(work, Group):
        return {store.buffer for store in work.stores}
    return {work.c.buffer} if isinstance(work, Product) else set()


def merge_stores(
    items: Sequence[Store | Product | Stop], target: Target, exprs: Expressions
) -> list[Work]:
    done: list[Work] = []
    for item in items:
        done.append(Group([item]) if isinstance(item, Store) else item)
        position: int | None = len(done) - 1
        while position:  # a merged group may in turn have something in common with an earlier one
            position = _join_earlier(done, position, target, exprs)
    return _without_dead_stores(done)


def _join_earlier(
    done: list[Work], position: int, target: Target, exprs: Expressions
) -> int | None:
    """Move the group at `position` into an earlier one if it can go there, and say which."""
    if not isinstance(group := done[position], Group):
        return None
    reads, writes = _reads(group), _writes(group)
    for candidate in reversed(range(max(position - _LOOK_BACK, 0), position)):
        earlier = done[candidate]
        if isinstance(earlier, Group) and (merged := _merged(earlier, group, target, exprs)):
            done[candidate] = merged
            del done[position]
            return candidate
        if (
            isinstance(earlier, Stop)
            or _writes(earlier) & (reads | writes)
            or _reads(earlier) & writes
        ):
            break
    return None


def _merged(first: Group, second: Group, target: Target, exprs: Expressions) -> Group | None:
    if first.is_solitary or second.is_solitary or len(first.stores + second.stores) > _MAX_STORES:
        return None
    if any(a != b for a, b in zip(first.axes, second.axes)):
        return None
    shares = (_reads(first) | _writes(first)) & (_reads(second) | _writes(second))
    if not shares and max(first.elements, second.elements) > _LAUNCH_BOUND:
        return None

    # What the second group loads from the first, it takes from it directly.
    stored = {(store.buffer, store.index): store for store in first.stores}
    forwarded: dict[Expr, Expr] = {}
    repeated = _repeated_loads(second)
    for load in second.loads:
        if (source := stored.get((load.buffer, load.index))) and load not in repeated:
            forwarded[load] = source.value
        elif _touches(load, first.stores):
            return None
    later = exprs.rebuild(second.stores, replaced=forwarded) if forwarded else second.stores
    overwritten = {(store.buffer, store.index) for store in later}
    kept = [store for place, store in stored.items() if place not in overwritten]
    if any(_touches(store, kept) for store in later):
        return None

    merged = Group([*kept, *later])
    if len(merged.exprs) > 2 * MAX_OPERATIONS or any(
        clashes(each, merged.loads) for each in merged.stores
    ):
        return None
    pieces = trips(parallel_axes(merged.stores))
    for part in (first, second):
        if pieces < trips(parallel_axes(part.stores)) and not target.is_parallel_enough(
            pieces, part.elements
        ):
            return None
    return merged


def _touches(access: Load | Store, stores: list[Store]) -> bool:
    return any(
        s.buffer is access.buffer and not are_disjoint(s.index, access.index) for s in stores
    )


def _repeated_loads(group: Group) -> set[Expr]:
    """The loads inside a reduction over an axis that they do not depend on."""
    around: dict[Expr, frozenset[Symbol]] = dict.fromkeys(group.exprs, frozenset())
    for expr in reversed(group.exprs):
        inside = around[expr].union(expr.axes) if isinstance(expr, Fold) else around[expr]
        for operand in expr.inputs:
            # One that depends on none of the reductions' axes is hoisted out of them all.
            around[operand] |= inside if operand.free & inside else frozenset()
    return {load for load in group.loads if not around[load] <= load.free}


def _without_dead_stores(done: list[Work]) -> list[Work]:
    """Drop stores to temporaries that only their own kernel needed."""
    read_later: set[Buffer] = set()
    kept: list[Work] = []
    for work in reversed(done):
        if isinstance(work, Group):
            live = [
                s
                for s in work.stores
                if s.buffer.role is not Role.TEMPORARY or s.buffer in read_later
            ]
            if not live:
                continue
            work = Group(live)
        read_later |= _reads(work)
        kept.append(work)
    return kept[::-1]
