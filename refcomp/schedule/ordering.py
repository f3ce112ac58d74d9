"""Which steps of a block must wait for which. The others may run side by side."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from refcomp.schedule.loops import Buffer, Load, Role, Store, statements
from refcomp.schedule.memory_plan import room_for, swap_groups
from refcomp.schedule.program import (
    Branch,
    Invocation,
    Launch,
    Product,
    Program,
    Repeat,
    Step,
    all_steps,
)
from refcomp.shapes.affine import is_static, static


class Ordering:
    """Divides memory into regions, such that two buffers share one if they can share a byte."""

    def __init__(self, program: Program) -> None:
        spans = {
            buffer: static([at, at + room_for(buffer)])
            for buffer, at in program.temporaries.items()
            if is_static(at, room_for(buffer))
        }
        edges = sorted({edge for span in spans.values() for edge in span})
        # Temporaries of symbolic size lie at the same offset, or apart.
        self._regions: dict[Buffer, Sequence[Hashable]] = {
            buffer: [("at", at)] for buffer, at in program.temporaries.items()
        }
        for buffer, span in spans.items():
            self._regions[buffer] = range(*(bisect.bisect_left(edges, edge) for edge in span))
        for group in swap_groups(list(all_steps(program.steps))):
            either = [region for buffer in group for region in self._regions.get(buffer, [buffer])]
            self._regions.update(dict.fromkeys(group, either))

    def prerequisites(self, steps: Sequence[Step]) -> list[tuple[int, ...]]:
        """For each step, the positions of those that it must follow, less any that are implied."""
        writer: dict[Hashable, int] = {}
        readers: dict[Hashable, list[int]] = defaultdict(list)
        ancestors: list[int] = []  # as sets of bits
        found = []
        for position, step in enumerate(steps):
            accesses = [
                (x, is_write)
                for buffer, is_write in _accesses(step)
                for x in self._regions.get(buffer, [buffer])
            ]
            earlier = {writer[region] for region, _ in accesses if region in writer}
            earlier.update(k for region, is_write in accesses if is_write for k in readers[region])
            direct, implied = [], 0
            for k in sorted(earlier, reverse=True):
                if not implied >> k & 1:
                    direct.append(k)
                    implied |= ancestors[k] | 1 << k
            ancestors.append(implied)
            found.append(tuple(direct[::-1]))
            for region, is_write in accesses:
                if is_write:
                    writer[region], readers[region] = position, []
                else:
                    readers[region].append(position)
        return found


def _accesses(whole: Step) -> Iterator[tuple[Buffer, bool]]:
    """The memory that the step or its blocks use, and whether they write it."""
    for step in all_steps([whole]):
        match step:
            case Launch(kernel, arguments):
                behind = {p: buffer for p, (buffer, _) in zip(kernel.parameters, arguments)}
                used = (x for x in statements(kernel.body) if isinstance(x, Load | Store))
                yield from {(behind[x.buffer], isinstance(x, Store)) for x in used}
            case Product(a, b, c):
                yield from [(a.buffer, False), (b.buffer, False), (c.buffer, True)]
                yield from _accesses(step.epilogue) if step.epilogue else ()
            case Invocation(arguments=given):
                yield from ((place.buffer, place in step.written) for place in given)
            case Branch(condition=flag) | Repeat(goes_on=flag) if (
                flag and flag.role is not Role.SCALAR
            ):
                yield flag, False
