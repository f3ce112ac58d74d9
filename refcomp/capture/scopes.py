"""Variables: those of the interpreted function, and those it reads from outside."""

from __future__ import annotations

import builtins
from dataclasses import dataclass, field
from typing import Any

from refcomp.capture.objects import ANYTHING, MISSING, Function, Perhaps, Refusal
from refcomp.capture.targets import Holder
from refcomp.shapes.environment import Relation

_CONTENTS = "cell_contents"


@dataclass(frozen=True)
class OuterScope:
    """The closure, the globals and the builtins of a function from outside."""

    function: Function

    def _cell(self, name: str) -> Holder | None:
        real, outside = self.function._real, self.function._tracer.outside
        if name not in real.__code__.co_freevars:
            return None
        position = real.__code__.co_freevars.index(name)
        source = outside.source("{}.__closure__[{}]", self.function._source, position, name=name)
        return Holder(real.__closure__[position], source)

    def _globals(self) -> Holder:
        function, outside = self.function, self.function._tracer.outside
        source = outside.attribute(function._source, "__globals__", "globals()")
        return Holder(function._real.__globals__, source)

    def load(self, name: str) -> Any:
        if (cell := self._cell(name)) is None:
            return self.load_global(name)
        tracer = self.function._tracer

        def original() -> Any:
            if is_empty(cell.real):
                tracer.outside.guard("{}({})", is_empty, cell.source)
                return MISSING
            source = tracer.outside.attribute(cell.source, _CONTENTS, name)
            return tracer.outside.lift(cell.real.cell_contents, source)

        if (value := tracer.changes.read(cell, _CONTENTS, original)) is MISSING:
            raise NameError(f"cannot access free variable {name!r}: it has no value yet")
        return value

    def load_global(self, name: str) -> Any:
        tracer, names = self.function._tracer, self._globals()
        outside = tracer.outside

        def original() -> Any:
            if name not in names.real:
                outside.guard("{} not in {}", name, names.source)
                return MISSING
            source = outside.source("{}[{}]", names.source, name, name=name)
            return outside.lift(names.real[name], source)

        if (value := tracer.changes.read(names, name, original)) is not MISSING:
            return value
        if not hasattr(builtins, name):
            raise NameError(f"name {name!r} is not defined")
        return outside.lift(getattr(builtins, name), outside.attribute(builtins, name, name))

    def store(self, name: str, value: Any, is_global: bool) -> None:
        cell = None if is_global else self._cell(name)
        place = (cell, _CONTENTS) if cell else (self._globals(), name)
        self.function._tracer.changes.write(*place, value, name)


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
        if value is MISSING:
            self.load(name)
        if (owner := self._owner(name)) is None or name in owner.global_names:
            self.outer.store(name, value, is_global=owner is not None)
        elif value is MISSING:
            del owner.values[name]
        else:
            owner.values[name] = value
