"""Places temporaries in one block of scratch. Two that are never alive together share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Repeat, Step, Swap, all_steps, buffers_of
from refcomp.shapes.affine import Size, maximum

ALIGNMENT = 64  # a cache line, so that two threads never write to the same one through two buffers


def plan_memory(steps: Sequence[Step]) -> tuple[dict[Buffer, Size], Size]:
    """The offset of each temporary, and the size of the block: first fit, in order of first use.

    Those of symbolic size come after the others. Each can take the place of one of its own size.
    """
    events: dict[int, tuple[list[Buffer], list[Buffer]]] = defaultdict(lambda: ([], []))
    for buffer, ends in _lifetimes(steps).items():
        for which, position in enumerate(ends):
            events[position][which].append(buffer)
    fixed: dict[Buffer, int] = {}
    symbolic: dict[Buffer, Size] = {}
    alive: dict[Buffer, tuple[int, int]] = {}
    vacant: dict[Size, list[Size]] = defaultdict(list)
    total = 0
    further: Size = 0
    for _, (born, dying) in sorted(events.items()):
        for buffer in born:
            if isinstance(size := _bytes(buffer), int):
                start = fixed[buffer] = _first_gap(sorted(alive.values()), size)
                alive[buffer] = (start, start + size)
                total = max(total, start + size)
            elif vacant[size]:
                symbolic[buffer] = vacant[size].pop()
            else:
                symbolic[buffer], further = further, further + size
        for buffer in dying:
            if alive.pop(buffer, None) is None:
                vacant[_bytes(buffer)].append(symbolic[buffer])
    return {**fixed, **{b: total + at for b, at in symbolic.items()}}, total + further


def _bytes(buffer: Buffer) -> Size:
    # In a block that does not run, a size can be negative.
    size = maximum(buffer.size, 0) * buffer.dtype.itemsize
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """For each temporary in the block, the first and the last step at which it needs its memory."""
    flat = list(all_steps(steps))
    spans: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(flat):
        for buffer in buffers_of(step):
            last = position if buffer.role is Role.TEMPORARY else len(flat)
            spans[buffer] = (spans.get(buffer, (position,))[0], last)
    for start, step in enumerate(flat):
        if isinstance(step, Repeat):  # the next turn needs again what came from outside
            end = start + sum(1 for _ in all_steps(step.body))
            for buffer, (first, last) in spans.items():
                if first <= start <= last:
                    spans[buffer] = (first, max(last, end))
    for group in _swap_groups(flat):  # any of them may come to hold the memory of any other
        both = min(spans[b][0] for b in group), max(spans[b][1] for b in group)
        spans.update(dict.fromkeys(group, both))
    return {b: span for b, span in spans.items() if b.role is Role.TEMPORARY and not b.grows}


def _swap_groups(steps: Sequence[Step]) -> set[frozenset[Buffer]]:
    groups: dict[Buffer, frozenset[Buffer]] = {}
    for swap in (step for step in steps if isinstance(step, Swap)):
        joined = frozenset().union(*(groups.get(buffer, [buffer]) for buffer in (swap.a, swap.b)))
        groups.update(dict.fromkeys(joined, joined))
    return set(groups.values())


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for low, high in taken:
        if low - start >= size:
            break
        start = max(start, high)
    return start
