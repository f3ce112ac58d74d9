"""Places temporaries in one block of scratch. Two that are never alive together share memory."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Callout, Repeat, Step, Stop, Swap, all_steps, buffers_of
from refcomp.shapes.affine import Size, maximum
from refcomp.shapes.guesses import typical

ALIGNMENT = 64  # a cache line, so that two threads never write to the same one through two buffers

# In steps. On an H100, 12 saves 2% of a training step's time.
_RESTS, _MOST_FOR_RESTS = (12, 4), 1.15

Span = tuple[int, int]


def plan_memory(steps: Sequence[Step], overlaps: bool = False) -> tuple[dict[Buffer, Size], Size]:
    """The offset of each temporary, and the size of the block. Those of symbolic size come last.

    With `overlaps`, memory is left unused for a few steps if that costs little. A step that took
    it over at once could not run beside the one before.
    """
    spans = lifetimes(steps)
    offsets, total = _placed(spans)
    for rest in _RESTS if overlaps and isinstance(total, int) else ():
        roomy, larger = _placed({x: (first, last + rest) for x, (first, last) in spans.items()})
        if typical(larger) <= _MOST_FOR_RESTS * typical(total):
            return roomy, larger
    return offsets, total


def _placed(spans: dict[Buffer, Span]) -> tuple[dict[Buffer, Size], Size]:
    sizes = {buffer: size for buffer in spans if isinstance(size := room_for(buffer), int)}
    fixed = _largest_first(sizes, spans)
    total = max((fixed[buffer] + size for buffer, size in sizes.items()), default=0)
    symbolic, further = _like_for_like({b: span for b, span in spans.items() if b not in sizes})
    offsets: dict[Buffer, Size] = {buffer: fixed[buffer] for buffer in sizes}
    return offsets | {b: total + at for b, at in symbolic.items()}, total + further


def _largest_first(sizes: dict[Buffer, int], spans: dict[Buffer, Span]) -> dict[Buffer, int]:
    """First fit. In order of first use, small ones would split the gaps that large ones leave.

    Two lifetimes overlap if one starts within the other. Each node of a binary tree over the steps
    has the memory of those that are alive throughout its steps, and of those born during them.
    """
    offsets: dict[Buffer, int] = {}
    leaves = 1 + max((last for _, last in spans.values()), default=0)
    alive: dict[int, list[int]] = defaultdict(list)
    born: dict[int, list[int]] = defaultdict(list)
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        first, last = (leaves + step for step in spans[buffer])
        above, within = [first >> k for k in range(first.bit_length())], [*_cover(first, last + 1)]
        others = [*(alive[node] for node in above), *(born[node] for node in within)]
        taken = sorted(pair for edges in others for pair in zip(edges[::2], edges[1::2]))
        start = offsets[buffer] = _first_gap(taken, sizes[buffer])
        for edges in (*(born[node] for node in above), *(alive[node] for node in within)):
            _occupy(edges, start, start + sizes[buffer])
    return offsets


def _cover(low: int, high: int) -> Iterator[int]:
    """The fewest nodes with the leaves in range(low, high). Node n has children 2n and 2n + 1."""
    while low < high:
        yield from [low] * (low % 2) + [high - 1] * (high % 2)
        low, high = (low + 1) // 2, high // 2


def _occupy(edges: list[int], low: int, high: int) -> None:
    """`edges` are the starts and ends of ranges, in order. Those that meet become one."""
    left, right = bisect.bisect_left(edges, low), bisect.bisect_right(edges, high)
    edges[left:right] = [low] * (left % 2 == 0) + [high] * (right % 2 == 0)


def _like_for_like(spans: dict[Buffer, Span]) -> tuple[dict[Buffer, Size], Size]:
    """Each can take the place of one of its own size, since sizes that differ have no order."""
    offsets: dict[Buffer, Size] = {}
    tenants: list[tuple[int, int, Buffer]] = []  # a heap, by their last step
    vacant: dict[Size, list[Size]] = defaultdict(list)  # by size, the latest last
    total: Size = 0
    for buffer, (first, last) in sorted(spans.items(), key=lambda pair: pair[1][0]):
        while tenants and tenants[0][0] < first:
            *_, gone = heapq.heappop(tenants)
            vacant[room_for(gone)].append(offsets[gone])
        if places := vacant[size := room_for(buffer)]:
            offsets[buffer] = places.pop()
        else:
            offsets[buffer], total = total, total + size
        heapq.heappush(tenants, (last, -len(offsets), buffer))
    return offsets, total


def room_for(buffer: Buffer) -> Size:
    # In a block that does not run, a size can be negative.
    size = maximum(buffer.size, 0) * buffer.dtype.itemsize
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """For each temporary in the block, the first and the last step at which it needs its memory."""
    flat = list(all_steps(steps))
    spans: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(flat):
        for buffer in buffers_of(step):
            last = position if buffer.role is Role.TEMPORARY else len(flat)
            spans[buffer] = (spans.get(buffer, (position,))[0], last)
    for start, step in enumerate(flat):
        # An exception may hold the arguments, until it is raised.
        if type(step) is Callout and (not step.op or step.op.callee.is_checked):
            end = next(k for k in range(start, len(flat)) if isinstance(flat[k], Stop))
            for buffer in (place.buffer for place in step.arguments):
                spans[buffer] = (spans[buffer][0], max(spans[buffer][1], end))
    for start, step in enumerate(flat):
        if isinstance(step, Repeat):  # the next turn needs again what came from outside
            end = start + sum(1 for _ in all_steps(step.body))
            for buffer, (first, last) in spans.items():
                if first <= start <= last:
                    spans[buffer] = (first, max(last, end))
    for group in swap_groups(flat):  # any of them may come to hold the memory of any other
        both = min(spans[b][0] for b in group), max(spans[b][1] for b in group)
        spans.update(dict.fromkeys(group, both))
    return {b: span for b, span in spans.items() if b.role is Role.TEMPORARY and not b.grows}


def swap_groups(steps: Sequence[Step]) -> set[frozenset[Buffer]]:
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
