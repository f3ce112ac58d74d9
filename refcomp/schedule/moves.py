"""Carries out the moves that end a block, without copying where it can.

Best is for the block to have stored into the target in the first place. Next best is a swap.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from refcomp.ir.layout import Layout
from refcomp.schedule.dependence import clashes
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.lowering import Shared, temporary
from refcomp.schedule.merging import Group, Move, Work, reads_of, writes_of
from refcomp.schedule.program import Allocate, Assign, Place, Product, Stop, Swap, all_steps


class Mover:
    def __init__(self, shared: Shared) -> None:
        self.away: list[Buffer] = []  # the inputs and outputs that are swapped
        self._shared = shared
        self._groups: dict[Buffer, frozenset[Buffer]] = {}  # those that may exchange memory

    def resolved(self, block: Sequence[Work]) -> list[Work]:
        moves = [item for item in block if isinstance(item, Move)]
        work = [item for item in block if not isinstance(item, Move)]
        for move in list(moves):
            if (direct := self._stored_directly(move, work, moves)) is not None:
                work = direct
                moves.remove(move)
        targets = {move.target.buffer for move in moves}
        swaps, copies, scalars = [], [], []
        for move in moves:
            if not move.target.layout.shape:
                scalars += self._copy(move)
            elif self._joins_for_swapping(move, targets):
                swaps.append(move)
            elif move.source.buffer in targets:  # about to be overwritten
                layout = Layout.dense(move.source.layout.shape, move.source.layout.order)
                saved = temporary(move.source.buffer, layout, "two arrays change places")
                work += self._copy(replace(move, target=saved))
                copies += self._copy(replace(move, source=saved))
            else:
                copies += self._copy(move)
        # Scalars go last: the sizes of the others are in terms of their old values.
        return [*work, *_exchanges(swaps), *copies, *scalars]

    def _copy(self, move: Move) -> list[Work]:
        target, source, location = move.target, move.source, move.location
        if target.buffer.role is Role.SCALAR:
            return [Assign(target.buffer, self._shared.load(source), location)]
        room = [Allocate(target.buffer, target.layout.size, location)] * target.buffer.grows
        return [*room, *(Group([store]) for store in self._shared.copy(target, source, location))]

    def _stored_directly(
        self, move: Move, work: list[Work], moves: list[Move]
    ) -> list[Work] | None:
        """The work with the target in place of the source, if the target is no longer read."""
        old, new = move.source.buffer, move.target.buffer
        if not move.is_local or Role.SCALAR in (old.role, new.role) or not _are_alike(move):
            return None
        if any(other.source.buffer is new for other in moves):
            return None
        uses = [k for k, item in enumerate(work) if old in reads_of(item) | writes_of(item)]
        if not all(isinstance(work[k], Group | Product | Allocate) for k in uses):
            return None
        later = work[uses[0] :] if uses else []
        for k, item in enumerate(later):
            if new in reads_of(item) | writes_of(item) and (k or not isinstance(item, Group)):
                return None
        if later and isinstance(later[0], Group) and new in writes_of(later[0]):
            return None
        # An error raised in between must find the caller's array as it was.
        if new.role is Role.INPUT and any(isinstance(step, Stop) for step in all_steps(later)):
            return None
        renamed = [self._renamed(x, old, new) if k in uses else x for k, x in enumerate(work)]
        first = renamed[uses[0]] if uses else None
        if isinstance(first, Group) and any(clashes(store, first.loads) for store in first.stores):
            return None
        return renamed

    def _renamed(self, item: Work, old: Buffer, new: Buffer) -> Work:
        def swapped(buffer: Buffer) -> Buffer:
            return new if buffer is old else buffer

        if isinstance(item, Group):
            return Group(
                self._shared.exprs.rebuild(item.stores, relocate=lambda b, i: (swapped(b), i))
            )
        if isinstance(item, Allocate):
            return replace(item, buffer=new)
        a, b, c = (Place(swapped(place.buffer), place.layout) for place in (item.a, item.b, item.c))
        return Product(a, b, c, item.location)

    def _joins_for_swapping(self, move: Move, targets: set[Buffer]) -> bool:
        """Whether the two may be swapped, which is then taken to happen.

        An input or an output must get back to its own memory, so no second one may be using that.
        """
        a, b = move.target.buffer, move.source.buffer
        if not _are_alike(move) or not move.target.layout.is_dense(move.target.layout.order):
            return False
        if not a.size or (b.role is not Role.TEMPORARY and b not in targets):
            return False
        group = frozenset().union(*(self._groups.get(each, [each]) for each in (a, b)))
        given = [each for each in group if each.role is not Role.TEMPORARY]
        if len(given) > 1:
            return False
        self._groups.update(dict.fromkeys(group, group))
        self.away += [each for each in given if each not in self.away]
        return True


def _are_alike(move: Move) -> bool:
    target, source = move.target, move.source
    moving = zip(target.layout.shape, target.layout.strides, source.layout.strides)
    return target.buffer.grows == source.buffer.grows and all(
        n == 1 or a == b for n, a, b in moving
    )


def _exchanges(moves: list[Move]) -> list[Swap]:
    """Swaps after which each target has what its source had before any of them."""
    holder = {move.source.buffer: move.source.buffer for move in moves}
    swaps = []
    for move in moves:
        target, source = move.target.buffer, holder[move.source.buffer]
        if target is not source:
            swaps.append(Swap(target, source, move.location))
            holder = {k: source if now is target else now for k, now in holder.items()}
    return swaps
