"""Places temporaries in one block of scratch. Two that are never alive together share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Step, buffers_of

ALIGNMENT = 64  # a cache line, so that two threads never write to the same one through two buffers


def plan_memory(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """The offset of each temporary, and the size of the block: first fit, in order of first use."""
    used = [[b for b in buffers_of(step) if b.role is Role.TEMPORARY] for step in steps]
    last_use = {buffer: position for position, buffers in enumerate(used) for buffer in buffers}
    dying = defaultdict(list)
    for buffer, position in last_use.items():
        dying[position].append(buffer)

    offsets: dict[Buffer, int] = {}
    alive: dict[Buffer, tuple[int, int]] = {}
    total = 0
    for position, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in offsets:
                size = -(-buffer.size * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
                start = offsets[buffer] = _first_gap(sorted(alive.values()), size)
                alive[buffer] = (start, start + size)
                total = max(total, start + size)
        for buffer in dying[position]:
            del alive[buffer]
    return offsets, total


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for low, high in taken:
        if low - start >= size:
            break
        start = max(start, high)
    return start
