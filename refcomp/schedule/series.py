"""Gathers launches into series, each of which the host hands over at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from refcomp.schedule.program import (
    Assign,
    Invocation,
    Launch,
    Product,
    Program,
    Repeat,
    Series,
    Step,
    all_steps,
    map_blocks,
)
from refcomp.schedule.waiting import waits

# A long run is cut into series that grow by this factor. The device then starts early, and the host
# prepares each series while the one before it runs.
_FIRST_LENGTH, _GROWTH = 16, 3


def with_series(
    program: Program, can_join: Callable[[Launch | Product], bool], shortest: int
) -> Program:
    """Afterwards no `shortest` launches that can join a series stand in a row outside one."""

    def joins(step: Step) -> bool:
        if isinstance(step, Launch | Product):
            return can_join(step)
        return isinstance(step, Series | Invocation) or (
            isinstance(step, Assign) and not waits(step)
        )

    def gathered(block: Iterable[Step]) -> Iterator[Step]:
        for is_joining, run in itertools.groupby(block, joins):
            if not is_joining:
                yield from (map_blocks(step, gathered) for step in run)
                continue
            for piece in _pieces(list(run)):
                body = [
                    x for step in piece for x in (step.body if isinstance(step, Series) else [step])
                ]
                work = [step for step in piece if not isinstance(step, Assign)]
                if len(work) >= shortest or any(isinstance(step, Series) for step in work):
                    yield Series(tuple(body), work[0].location)
                else:
                    yield from piece

    return replace(program, steps=tuple(gathered(program.steps)))


def _pieces(run: list[Step]) -> Iterator[list[Step]]:
    """A loop ends its piece, so that nothing follows it if it is interrupted."""
    piece, most = list[Step](), _FIRST_LENGTH
    left = sum(not isinstance(step, Assign) for step in run)
    room = most
    for step in run:
        piece.append(step)
        if not isinstance(step, Assign):
            left, room = left - 1, room - 1
        is_full = room <= 0 and left >= _FIRST_LENGTH // 2
        if is_full or any(isinstance(inner, Repeat) for inner in all_steps([step])):
            yield piece
            piece, most = [], most * _GROWTH
            room = most
    yield piece
