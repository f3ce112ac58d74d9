"""Variables: those of the interpreted function, and those it reads from outside."""

from __future__ import annotations

import builtins
import contextlib
from dataclasses import dataclass, field
from typing import Any

from refcomp.capture.objects import ANYTHING, MISSING, Function, Perhaps, Refusal, writes_outside
from refcomp.shapes.environment import Relation


@dataclass(frozen=True)
class OuterScope:
    """The closure, the globals and the builtins of a function from outside."""

    function: Function

    def load(self, name: str) -> Any:
        real, outside = self.function._real, self.function._tracer.outside
        if name not in real.__code__.co_freevars:
            return self.load_global(name)
        assert real.__closure__
        position = real.__code__.co_freevars.index(name)
        cell = outside.source("{}.__closure__[{}]", self.function._source, position, name=name)
        if is_empty(real.__closure__[position]):
            outside.guard("{}({})", is_empty, cell)
            raise NameError(f"cannot access free variable {name!r}: it has no value yet")
        return outside.lift(
            real.__closure__[position].cell_contents, outside.attribute(cell, "cell_contents", name)
        )

    def load_global(self, name: str) -> Any:
        real, outside = self.function._real, self.function._tracer.outside
        names = outside.attribute(self.function._source, "__globals__", "globals()")
        if name in real.__globals__:
            return outside.lift(
                real.__globals__[name], outside.source("{}[{}]", names, name, name=name)
            )
        outside.guard("{} not in {}", name, names)
        if not hasattr(builtins, name):
            raise NameError(f"name {name!r} is not defined")
        return outside.lift(getattr(builtins, name), outside.attribute(builtins, name, name))


def is_empty(cell: Any) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return True
    return False


@dataclass(eq=False)
class Scope:
    """The variables of one call, or of one comprehension."""

    names: frozenset[str]
    global_names: frozenset[str]
    parent: Scope | None
    outer: OuterScope
    values: dict[str, Any] = field(default_factory=dict)

    def _owner(self, name: str) -> Scope | None:
        scope: Scope | None = self
        while scope and name not in scope.names and name not in scope.global_names:
            scope = scope.parent
        return scope

    def load(self, name: str) -> Any:
        if (owner := self._owner(name)) is None:
            return self.outer.load(name)
        if name in owner.global_names:
            return self.outer.load_global(name)
        value, unbound = (
            owner.values.get(name, MISSING),
            f"cannot access variable {name!r}: it has no value yet",
        )
        if value is MISSING:
            raise UnboundLocalError(unbound)
        if isinstance(value, Refusal):
            raise value.error
        if isinstance(value, Perhaps):
            recorder = self.outer.function._tracer.recorder
            recorder.require([Relation(value.flag, "!=", 0)], UnboundLocalError, unbound)
            return value.value
        assert value is not ANYTHING
        return value

    def store(self, name: str, value: Any) -> None:
        """Assign, or with MISSING delete."""
        if (owner := self._owner(name)) is None or name in owner.global_names:
            with contextlib.suppress(NameError):
                if self.load(name) is value:  # as after `array += 1`
                    return
            raise writes_outside(f"the variable {name}")
        if value is MISSING:
            self.load(name)
            del owner.values[name]
        else:
            owner.values[name] = value
