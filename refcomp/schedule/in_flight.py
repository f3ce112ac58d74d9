"""Moves the start of each collective up and its wait down, so that kernels run in between.

Starts keep their order. One collective of each pattern is in flight at a time, which bounds the
memory: the next layer's parameters arrive, and the last one's gradients leave. None is in flight
across a step that can raise, call Python or branch.
"""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.schedule.merging import Work, conflict, is_barrier
from refcomp.schedule.program import Invocation, Start, Transfer, Wait, map_blocks


def with_waits(block: Sequence[Work]) -> list[Work]:
    done: list[Work] = []
    pending: list[Wait] = []
    for item in block:
        done += [wait for wait in pending if not _can_swap(wait, item)]
        pending = [wait for wait in pending if _can_swap(wait, item)]
        if not isinstance(item, Start):
            done.append(map_blocks(item, with_waits))
            continue
        position = len(done)
        while position and type(done[position - 1]) is not Start:
            if not _can_swap(item, done[position - 1]):
                break
            position -= 1
        done.insert(position, item)
        pending.append(Wait(item.op, item.arguments, item.results, item.location))
    return done + pending


def _can_swap(transfer: Transfer, other: Work) -> bool:
    if isinstance(other, Transfer):
        return other.op.pattern is not transfer.op.pattern and not conflict(transfer, other)
    return (isinstance(other, Invocation) or not is_barrier(other)) and not conflict(
        transfer, other
    )
