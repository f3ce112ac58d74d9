"""How to get an outside value again on a later call: as an expression on the arguments."""

from __future__ import annotations

import enum
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from refcomp.errors import Location


@dataclass(eq=False, slots=True)
class Source:
    """`code` is Python with a `{}` for each part. A part is another source, or any object.

    Objects are passed to the generated code by reference, so no user's text ever becomes code.
    """

    code: str
    parts: tuple[Any, ...] = ()
    name: str = ""  # what the user calls it, where that is not the code itself

    def __str__(self) -> str:
        self.name = self.name or self.code.format(*map(_show, self.parts))  # most are never shown
        return self.name

    @property
    def path(self) -> list[Source]:
        """Itself, what it is read from, and so on."""
        found = [self]
        while holder := next((x for x in found[-1].parts if isinstance(x, Source)), None):
            found.append(holder)
        return found

    @property
    def is_fixed(self) -> bool:
        """Not where a key on the way to it is itself read on each call."""
        return all(sum(isinstance(x, Source) for x in each.parts) < 2 for each in self.path)


class Stage(enum.IntEnum):
    """The order of the guards on the arguments. Those that tracing meets later come after."""

    TYPE = enum.auto()  # and any other guard that is not on a size
    SHAPE = enum.auto()
    EQUALITY = enum.auto()
    RANGE = enum.auto()
    STRIDE = enum.auto()
    CONDITION = enum.auto()


@dataclass(frozen=True)
class Guard:
    condition: Source
    location: Location
    stage: Stage = Stage.TYPE

    def __str__(self) -> str:
        is_inferred = self.stage in (Stage.EQUALITY, Stage.RANGE, Stage.CONDITION)
        return f"{self.condition}  # {self.location}" if is_inferred else str(self.condition)


def _show(part: Any) -> str:
    if isinstance(part, Source):
        text = str(part)
        return text if len(text) <= 120 else text[:60] + " ... " + text[-55:]
    if isinstance(part, type | ModuleType) or (callable(part) and hasattr(part, "__name__")):
        return str(part.__name__)
    return str(part) if hasattr(part, "itemsize") else reprlib.repr(part)


ARGS, KWARGS = Source("args"), Source("kwargs")


class Script:
    """Straight-line Python that evaluates each source once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._names: dict[int, str] = {id(ARGS): "args", id(KWARGS): "kwargs"}
        self._alive: list[Any] = []

    def name(self, part: Any) -> str:
        """A variable that holds `part`, or its value if it is a source."""
        pending = [part]
        while pending:  # not recursive: `t += dt` in a long loop makes a long chain
            top = pending[-1]
            needs = top.parts if isinstance(top, Source) and id(top) not in self._names else ()
            if missing := [p for p in needs if id(p) not in self._names]:
                pending.extend(reversed(missing))
            elif id(pending.pop()) not in self._names:
                self.bind(top)
        return self._names[id(part)]

    def run(self, statements: Sequence[Source]) -> None:
        """All their parts come first, since a statement may change what a part reads."""
        self.lines += list(map(self.expression, statements))

    def sequel(self) -> Script:
        """One that starts with this one's variables."""
        other = Script()
        other.namespace, other._names = dict(self.namespace), dict(self._names)
        return other

    def expression(self, source: Source) -> str:
        return source.code.format(*map(self.name, source.parts))

    def bind(self, part: Any, code: str | None = None) -> None:
        """Give `part` a variable. A source is computed by `code`, which defaults to its own."""
        name = f"v{len(self._names)}"
        if isinstance(part, Source):
            self.lines.append(f"{name} = {code or self.expression(part)}")
        else:
            self.namespace[name] = part
        self._names[id(part)] = name
        self._alive.append(part)


def listed(code: str, parts: Sequence[Any], name: str = "") -> Source:
    """A source whose `code` has `*` in place of a comma-separated list of all remaining parts."""
    count = len(parts) - code.count("{}")
    return Source(code.replace("*", "{}, " * count), tuple(parts), name)
