"""The level of whole programs: what is derived from a graph is kept under a hash of that graph.

A function is traced in every process. So its guards are always its own, and an edit to anything
that it calls or reads shows in the graph.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomp.events import log, stage
from refcomp.runtime import cache
from refcomp.runtime.cache.notices import warn_once
from refcomp.runtime.cache.records import Table, Unrecordable


def _own_source() -> str:
    parts: list[str | bytes] = [np.__version__, sys.version.split()[0]]
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    for root in (ours, os.path.join(os.path.dirname(ours), "emitters")):
        for folder, below, names in os.walk(root):
            below[:] = sorted(name for name in below if name != "__pycache__")
            for name in sorted(x for x in names if x.endswith((".py", ".c", ".h", ".ptx"))):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    parts += [f"{folder[len(root) :]}/{name}", file.readall()]
    return cache.key(*parts)


# Read now, since the files may be edited or upgraded while this process runs the old code.
SOURCE = _own_source()


class Slot:
    """The entry for what is derived from `given`. If that has no key, it is always empty."""

    def __init__(self, kind: str, name: str, given: Any, with_sizes: bool = False) -> None:
        self._kind, self._name, self._table = kind, name, None
        if cache.is_on("programs"):
            try:
                with stage("key", of=kind):
                    self._table = Table((SOURCE, given), with_sizes)
            except (Unrecordable, RecursionError) as error:
                self._cannot_hold(error)

    @property
    def is_used(self) -> bool:
        return self._table is not None

    def load(self) -> Any:
        """None for a miss."""
        if self._table and (entry := cache.find(f"{self._table.name}.{self._kind}")):
            try:
                with stage("read", of=self._kind):
                    return self._table.read(entry.content)
            except Exception as error:
                message = f"refcomp cannot read the entry {entry.name} of its cache: {error!r}."
                warn_once(Slot, message)
        return None

    def save(self, result: Any, seconds: float) -> None:
        if self._table:
            try:
                with stage("write", of=self._kind):
                    content = self._table.written(result)
            except (Unrecordable, RecursionError) as error:
                return self._cannot_hold(error)
            cache.keep(f"{self._table.name}.{self._kind}", content, seconds)

    def _cannot_hold(self, error: Exception) -> None:
        what = "too deep an expression" if isinstance(error, RecursionError) else error
        bypass(f"the {self._kind} of {self._name}", f"it holds {what}")


def bypass(what: str, why: str) -> None:
    with stage("cache", level="programs", outcome="bypass", reason=why):
        log("cache", "bypass: %s is not kept, because %s", what, why)


def remembered(
    name: str, given: Any, derive: Callable[[], tuple[Any, str | None]], with_sizes: bool
) -> Any:
    """For derivatives. `derive` gives its result, and the reason if that must not be kept."""
    if (found := (slot := Slot("gradient", name, given, with_sizes)).load()) is not None:
        return found
    start = time.perf_counter()
    found, obstacle = derive()
    if obstacle:
        bypass(f"the gradient of {name}", obstacle)
    else:
        slot.save(found, time.perf_counter() - start)
    return found
