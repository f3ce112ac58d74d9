"""Indented lines of C."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from refcomp.errors import Location
from refcomp.names import comment


class Code:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0
        self._location: Location | None = None

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, heading: str = "", closing: str = "}") -> Iterator[None]:
        self.line(f"{heading} {{".lstrip())
        self._depth, self._location = self._depth + 1, None
        yield
        self._depth -= 1
        self.line(closing)

    def mention(self, location: Location | None) -> None:
        """Show the user's line, if it is not the one shown last."""
        if location and location != self._location:
            self._location = location
            self.line("// " + comment(f"{location}  {location.text}"))

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"
