"""Runs calls in other processes, so that an emitter that kills its own fails only that call."""

import multiprocessing
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool as Crash
from typing import Any, Self, TypeVar

__all__ = ["Crash", "Workers"]

T = TypeVar("T")
R = TypeVar("R")


class Workers:
    """With a count of 0, everything runs in this process."""

    def __init__(self, count: int = 0) -> None:
        self._count = count
        # A pool for each process, since a death breaks every call in its pool.
        self._idle: queue.SimpleQueue[ProcessPoolExecutor | None] = queue.SimpleQueue()
        for _ in range(count):
            self._idle.put(None)
        self._threads = ThreadPoolExecutor(count or 1)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """As many at once as there are processes. `function` runs here, and may use `call`."""
        return self._threads.map(function, items) if self._count else map(function, items)

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        if not self._count:
            return function(*arguments)
        # Spawned, since a GPU's driver does not survive a fork.
        pool = self._idle.get() or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        is_alive = True
        try:
            return pool.submit(function, *arguments).result()
        except (Crash, SystemExit) as error:
            is_alive = False
            pool.shutdown()
            raise Crash from error
        finally:
            self._idle.put(pool if is_alive else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        for _slot in range(self._count):
            if pool := self._idle.get():
                pool.shutdown()
