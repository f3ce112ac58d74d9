"""The lines and the names of one kernel."""

from __future__ import annotations

import builtins
import contextlib
import keyword
import re
from collections.abc import Hashable, Iterator

from emitters.triton.source import prelude_text
from refcomp.errors import Location
from refcomp.names import Namer, comment


def new_namer() -> Namer:
    """One that avoids the names of Python, of Triton and of the prelude."""
    helpers = re.findall(r"^def (\w+)", prelude_text(), re.MULTILINE)
    return Namer([*keyword.kwlist, *dir(builtins), "tl", "triton", "libdevice", *helpers])


class Text:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._namer = new_namer()
        self._names: dict[Hashable, str] = {}
        self._location: Location | None = None

    def name(self, thing: Hashable, hint: str) -> str:
        """The same each time for the same thing."""
        if thing not in self._names:
            self._names[thing] = self._namer.fresh(hint)
        return self._names[thing]

    def alias(self, thing: Hashable, name: str) -> None:
        self._names[thing] = name

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def cite(self, location: Location | None) -> None:
        """Quote the user's line, unless it was the last one quoted."""
        if location and location != self._location:
            self._location = location
            self.add("# " + comment(f"{location}: {location.text}"))

    @contextlib.contextmanager
    def under(self, heading: str) -> Iterator[None]:
        self.add(heading)
        self._depth += 1
        yield
        self._depth -= 1
