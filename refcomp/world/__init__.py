"""The processes of a job, and collectives among them on host memory. It knows no graphs."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refcomp.errors import RefcompError
from refcomp.world.exchange import Exchange
from refcomp.world.launcher import is_child_of_a_rank, launch

Arrays = Sequence[NDArray[Any]]
Finish = Callable[[], None]  # waits until the targets are complete, and the sources free


class World:
    """A world of one, which needs no MPI."""

    rank, size, local_rank = 0, 1, 0

    def start(
        self, exchange: Exchange, sources: Arrays, targets: Arrays, keeper: object = None
    ) -> Finish:
        """The arrays are flat and real. `keeper` owns their memory, if they do not."""
        for source, target in zip(sources, targets):
            target[...] = source
        return lambda: None

    def agree(self, exchange: Exchange) -> None:
        """Return once every rank has reached this collective, for another engine to carry out."""
        self.start(exchange, (), ())()

    def collect(self, thing: Any) -> list[Any]:
        """Each rank's. Only for setting up, right after `agree`."""
        return [thing]

    def run(self, exchange: Exchange, arrays: Arrays) -> list[NDArray[Any]]:
        shapes = exchange.shapes(self.rank, self.size)[1]
        results = [np.empty(shape, part.dtype) for shape, part in zip(shapes, exchange.parts)]
        sources = [np.require(x, requirements=["C", "A"]).reshape(-1) for x in arrays]
        self.start(exchange, sources, [x.reshape(-1) for x in results])()
        return results


class Bystander(World):
    """In a process that a rank has started, such as a loader of data."""

    def __init__(self) -> None:
        self.rank, self.size, self.local_rank, _ = launch()

    def start(
        self, exchange: Exchange, sources: Arrays, targets: Arrays, keeper: object = None
    ) -> Finish:
        raise no_rank(exchange)


def no_rank(exchange: Exchange) -> RefcompError:
    return RefcompError(
        "This process is no rank: it was forked or started by one, or MPI has been finalised.",
        "Make collectives, and use sharded arrays, in the process that mpiexec started.",
        exchange.location,
    )


_world: World | None = None
_joining = threading.Lock()


def world() -> World:
    """Under `mpiexec`, the first call waits for all the ranks."""
    global _world
    if _world is None:
        with _joining:
            _world = _world or _join()
    return _world


def joined() -> World | None:
    return _world


def _join() -> World:
    if launch().size == 1 and "mpi4py.MPI" not in sys.modules:
        return World()
    if is_child_of_a_rank():
        return Bystander()
    from refcomp.world.mpi import join

    return join()
