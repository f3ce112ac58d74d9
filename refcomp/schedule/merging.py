"""Groups stores into kernels: those that share loops and memory run together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from refcomp.errors import Location
from refcomp.schedule.dependence import are_disjoint, clashes
from refcomp.schedule.estimates import MAX_OPERATIONS
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.fusion import most_trips, trips
from refcomp.schedule.loops import (
    Argument,
    Buffer,
    Expr,
    Fold,
    Load,
    Recurrence,
    Role,
    Running,
    Store,
    needed_by,
)
from refcomp.schedule.nests import parallel_axes
from refcomp.schedule.program import (
    Allocate,
    Assign,
    Callout,
    Invocation,
    Place,
    Product,
    all_steps,
    buffers_of,
)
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
    def scanned(self) -> set[Any]:
        """What it scans: recurrences that differ only in their output count as one."""
        found = (expr for expr in self.exprs if isinstance(expr, Running | Recurrence))
        return {(x.operands, x.steps, x.axis) if isinstance(x, Recurrence) else x for x in found}

    @property
    def elements(self) -> int:
        return max([most_trips(self.axes), *(most_trips(list(expr.free)) for expr in self.exprs)])


@dataclass(frozen=True)
class Move:
    """At the end of a block: `target` is to hold what `source` does. All happen at once."""

    target: Place
    source: Place
    is_local: bool  # the source was made in this block
    location: Location


Work = Any  # a Group, a Move, or a step of the program other than a launch


def reads_of(work: Work) -> set[Buffer]:
    """Of a step with blocks, all that it names."""
    match work:
        case Group():
            combined = (store.buffer for store in work.stores if store.combine)
            return {*(x.buffer for x in work.exprs if isinstance(x, Load | Argument)), *combined}
        case Product():
            return {
                work.a.buffer,
                work.b.buffer,
                *(reads_of(work.epilogue) if work.epilogue else ()),
            }
        case Move():
            return {work.source.buffer}
        case Allocate():
            return set()
    inner = list(all_steps([work]))[1:]
    simple = (step for step in inner if isinstance(step, Group | Move))
    named = (buffers_of(step) for step in [work, *inner] if not isinstance(step, Group | Move))
    return set().union(*named, *(reads_of(step) | writes_of(step) for step in simple))


def writes_of(work: Work) -> set[Buffer]:
    match work:
        case Group():
            return {store.buffer for store in work.stores}
        case Product():
            return {work.c.buffer, *writes_of(work.epilogue)}
        case Callout() | Invocation():
            return {place.buffer for place in work.written}
        case Move(target=place):
            return {place.buffer}
        case Assign(buffer) | Allocate(buffer):
            return {buffer}
    return set()


def is_barrier(work: Work) -> bool:
    """Nothing moves across what can raise, has blocks, or defines a variable."""
    if isinstance(work, Assign):
        return work.register.variable is not None
    return not isinstance(work, Group | Product | Allocate)


def merge_stores(items: Sequence[Any], target: Target, exprs: Expressions) -> list[Work]:
    """The items of one block, with groups in place of stores."""
    done: list[Work] = []
    for item in items:
        done.append(Group([item]) if isinstance(item, Store) else item)
        position: int | None = len(done) - 1
        while position:  # a merged group may in turn have something in common with an earlier one
            position = _join_earlier(done, position, target, exprs)
    return _without_dead_stores(done)


def join_scalars(block: Sequence[Work], target: Target, exprs: Expressions) -> list[Work]:
    """A block that is merged already, with fewer groups that only compute scalars.

    Each is put off until something needs it, and then joins the latest group that can take it.
    """
    done: list[Work] = []
    waiting: list[Group] = []

    def place_waiting() -> None:
        for group in waiting:
            done.append(group)
            _join_earlier(done, len(done) - 1, target, exprs)
        waiting.clear()

    for item in block:
        if isinstance(item, Group) and not item.axes and all(x.index == 0 for x in item.loads):
            waiting.append(item)
            continue
        if is_barrier(item) or any(conflict(group, item) for group in waiting):
            place_waiting()
        done.append(item)
    place_waiting()
    return done


def conflict(first: Work, second: Work) -> bool:
    writes = writes_of(second)
    return bool(writes_of(first) & (reads_of(second) | writes) or reads_of(first) & writes)


def _join_earlier(
    done: list[Work], position: int, target: Target, exprs: Expressions
) -> int | None:
    """Move the group at `position` into an earlier one if it can go there, and say which."""
    if not isinstance(group := done[position], Group):
        return None
    for candidate in reversed(range(max(position - _LOOK_BACK, 0), position)):
        earlier = done[candidate]
        if isinstance(earlier, Group) and (merged := _merged(earlier, group, target, exprs)):
            done[candidate] = merged
            del done[position]
            return candidate
        if is_barrier(earlier) or conflict(earlier, group):
            break
    return None


def _merged(first: Group, second: Group, target: Target, exprs: Expressions) -> Group | None:
    if first.stores[0].is_scatter or second.stores[0].is_scatter or first.scanned != second.scanned:
        return None
    if len(first.stores + second.stores) > _MAX_STORES:
        return None
    if any(a != b for a, b in zip(first.axes, second.axes)):
        return None
    shares = (reads_of(first) | writes_of(first)) & (reads_of(second) | writes_of(second))
    shares = {buffer for buffer in shares if buffer.role is not Role.SCALAR}
    if not shares and max(first.elements, second.elements) > _LAUNCH_BOUND:
        return None

    # What the second group loads from the first, it takes from it directly.
    stored = {(store.buffer, store.index): store for store in first.stores}
    forwarded: dict[Expr, Expr] = {}
    repeated = _repeated_loads(second)
    if target.splits_long_rows and any(isinstance(expr, Fold) for expr in first.exprs):
        # Each reduction over the pieces of a row would compute them again.
        repeated.update(load for load in second.loads if not load.free <= set(second.axes))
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
    if len(merged.exprs) > 2 * MAX_OPERATIONS:
        return None
    if merged.axes and any(clashes(each, merged.loads) for each in merged.stores):
        return None
    pieces = trips(parallel_axes(merged.stores))
    for part in (first, second):
        is_long = target.splits_long_rows and part.elements > pieces * target.serial_elements
        is_starved = is_long or not target.is_parallel_enough(pieces, part.elements)
        if is_starved and pieces < trips(parallel_axes(part.stores)):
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
    """Drop stores to temporaries that only their own kernel needed, or that nothing reads."""
    read_later: set[Buffer] = set()
    kept: list[Work] = []
    for work in reversed(done):
        if isinstance(work, Group):
            live = [s for s in work.stores if not s.buffer.is_local or s.buffer in read_later]
            if not live:
                continue
            work = Group(live)
        elif (
            isinstance(work, Assign) and work.register.is_local and work.register not in read_later
        ):
            continue
        read_later |= reads_of(work)
        kept.append(work)
    return kept[::-1]
