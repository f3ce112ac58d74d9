"""The places outside a compiled function that it can change."""

from __future__ import annotations

import gc
import operator
import types
from dataclasses import dataclass, field
from typing import Any

from refcomp.errors import RefcompError

DELETED: Any = type("deletion", (), {})()


def contents_of(x: Any) -> list[Any]:
    """What to compare, by identity, to see whether a container has changed."""
    if isinstance(x, types.CellType):
        return gc.get_referents(x)
    if isinstance(x, set):
        return sorted(x, key=id)
    return [*x, *x.values()] if isinstance(x, dict) else list(x)


class Appended:
    """The key of one item that is added at the end."""


@dataclass(frozen=True)
class Holder:
    """A dict or a list. Or else a cell, a class or an object with slots, whose keys are names."""

    real: Any
    source: Any


@dataclass(frozen=True)
class Target:
    holder: int  # the id of the real one
    identity: Any  # the key, or its source if it differs from call to call
    key: Any = field(compare=False)
    name: str = field(compare=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Mirror:
    holder: Holder
    now: Any
    before: Any

    @property
    def has_changed(self) -> bool:
        now, before = contents_of(self.now), contents_of(self.before)
        return len(now) != len(before) or any(map(operator.is_not, now, before))


def cannot_replay(what: str, why: str) -> RefcompError:
    return RefcompError(
        f"This changes {what}, which lives outside the compiled function. That cannot be "
        f"replayed: {why}.",
        "Return the new value and store it in the caller, or write into an array with x[...] = y.",
    )
