"""Carries out a `Start` or a `Wait`: on the program's own memory, or on copies in the host's."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refcomp.ir.graph import map_sizes
from refcomp.runtime.callouts import FIRST_ADDRESS, AddressSpace, Copy, Serve
from refcomp.schedule.program import Start, Transfer
from refcomp.shapes.affine import evaluate
from refcomp.world import Finish, world
from refcomp.world.exchange import Exchange

# A device's own engine. Given the addresses of the sources and the targets, it starts or declines.
Engine = Callable[[Exchange, Sequence[int], Sequence[int]], Finish | None]


def transfer_server(
    step: Transfer,
    engine: Engine | None = None,
    copy_out: Copy = ctypes.memmove,
    copy_in: Copy = ctypes.memmove,
) -> Serve:
    if isinstance(step, Start):
        return _Starter(step, copy_out, copy_in, engine)

    def wait(numbers: Sequence[int], pending: list[Any], space: Any = None) -> None:
        pending.pop([pattern for pattern, _ in pending].index(step.op.pattern))[1]()

    return wait


class _Plan(NamedTuple):
    exchange: Exchange
    offsets: list[int]  # of each place, in bytes
    counts: list[int]


class _Starter:
    def __init__(self, step: Start, copy_out: Copy, copy_in: Copy, engine: Engine | None) -> None:
        self._step, self._copy_out, self._copy_in, self._engine = step, copy_out, copy_in, engine
        self._dtypes = [place.buffer.dtype for place in step.places]
        self._sizes = slice(len(step.places), len(step.places) + len(step.variables))
        self._may_be_freed = any(place.buffer.grows for place in step.places)
        self._plan = functools.lru_cache(64)(self._plan_for)

    def _plan_for(self, *sizes: int) -> _Plan:
        step = self._step
        number = functools.partial(evaluate, values=dict(zip(step.variables, sizes)))
        return _Plan(
            map_sizes(step.op, number).exchange(self._dtypes, step.location),
            [number(x.layout.offset) * x.buffer.dtype.itemsize for x in step.places],
            [math.prod(map(number, x.layout.shape)) for x in step.places],
        )

    def __call__(
        self, numbers: Sequence[int], pending: list[Any], space: AddressSpace | None = None
    ) -> None:
        exchange, offsets, counts = self._plan(*numbers[self._sizes])
        addresses, half = [a + b for a, b in zip(numbers, offsets)], len(exchange.parts)
        finish = self._engine and self._engine(exchange, addresses[:half], addresses[half:])
        if not finish and space is not None and not self._may_be_freed:
            arrays = [
                np.ndarray(count, dtype, space, address - FIRST_ADDRESS if count else 0)
                for count, dtype, address in zip(counts, self._dtypes, addresses)
            ]
            finish = world().start(exchange, arrays[:half], arrays[half:], self._step.is_overlapped)
        pending.append((exchange.pattern, finish or self._on_copies(exchange, addresses, counts)))

    def _on_copies(self, exchange: Exchange, addresses: list[int], counts: list[int]) -> Finish:
        arrays, half = list(map(np.empty, counts, self._dtypes)), len(exchange.parts)
        for array, address in zip(arrays[:half], addresses):
            self._copy_out(array.ctypes.data, address, array.nbytes)
        wait = world().start(exchange, arrays[:half], arrays[half:], self._step.is_overlapped)

        def finish() -> None:
            wait()
            for array, address in zip(arrays[half:], addresses[half:]):
                self._copy_in(address, array.ctypes.data, array.nbytes)

        return finish
