"""Carries out a `Start` or a `Wait`: on the program's own memory, or on copies in the host's."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refcomp.ir.graph import map_sizes
from refcomp.ir.types import Array
from refcomp.runtime.callouts import FIRST_ADDRESS, AddressSpace, Copy, Serve
from refcomp.schedule.program import Start, Transfer
from refcomp.shapes.affine import evaluate
from refcomp.world import Finish, world
from refcomp.world.exchange import Exchange

# A device's own engine. Given the addresses of the sources and the targets, it starts or declines.
Engine = Callable[[Exchange, Sequence[int], Sequence[int]], Finish | None]

_EVERYWHERE = AddressSpace.from_address(FIRST_ADDRESS)
_KEPT_PLANS = 8  # of one step. Most calls find their memory where the last one had it.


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
    sources: list[Array]  # on a device, only their addresses and sizes mean anything
    targets: list[Array]
    addresses: tuple[tuple[int, ...], ...]  # of each of the two


class _Starter:
    def __init__(self, step: Start, copy_out: Copy, copy_in: Copy, engine: Engine | None) -> None:
        self._step, self._copy_out, self._copy_in, self._engine = step, copy_out, copy_in, engine
        self._count = len(step.places) + len(step.variables)
        self._may_be_freed = any(place.buffer.grows for place in step.places)
        self._plan = functools.lru_cache(_KEPT_PLANS)(self._plan_for)

    def _plan_for(self, *numbers: int) -> _Plan:
        step, half = self._step, len(self._step.arguments)
        sizes = dict(zip(step.variables, numbers[len(step.places) :]))
        number, arrays = functools.partial(evaluate, values=sizes), list[Array]()
        for place, address in zip(step.places, numbers):
            dtype, count = place.buffer.dtype, math.prod(map(number, place.layout.shape))
            first = address + number(place.layout.offset) * dtype.itemsize - FIRST_ADDRESS
            arrays.append(np.ndarray(count, dtype, _EVERYWHERE, first if count else 0))
        exchange = map_sizes(step.op, number).exchange([x.dtype for x in arrays], step.location)
        addresses = tuple(map(_address, arrays))
        return _Plan(exchange, arrays[:half], arrays[half:], (addresses[:half], addresses[half:]))

    def __call__(
        self, numbers: Sequence[int], pending: list[Any], space: AddressSpace | None = None
    ) -> None:
        exchange, sources, targets, addresses = self._plan(*numbers[: self._count])
        finish = None
        if self._engine:
            finish = self._engine(exchange, *addresses)
        elif space is not None and not self._may_be_freed:
            finish = world().start(exchange, sources, targets, keeper=space)
        pending.append((exchange.pattern, finish or self._on_copies(exchange, sources, targets)))

    def _on_copies(self, exchange: Exchange, *sides: list[Array]) -> Finish:
        sources, targets = ([np.empty(x.size, x.dtype) for x in side] for side in sides)
        for copy, source in zip(sources, sides[0]):
            self._copy_out(_address(copy), _address(source), copy.nbytes)
        wait = world().start(exchange, sources, targets)

        def finish() -> None:
            wait()
            for copy, target in zip(targets, sides[1]):
                self._copy_in(_address(target), _address(copy), copy.nbytes)

        return finish


def _address(x: Array) -> int:
    return x.ctypes.data
