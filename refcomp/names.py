"""Users' text, made safe for generated code."""

from __future__ import annotations

import re
from collections.abc import Iterable


class Namer:
    """Hands out distinct ASCII identifiers that stay close to the hints."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        name = stem = identifier(hint)
        while name in self._taken or name == "t":
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"t{count}" if stem == "t" else f"{stem}_{count}"
        self._taken.add(name)
        return name


def identifier(hint: str) -> str:
    """ASCII letters, digits and underscores that start with a letter."""
    return re.sub(r"[^A-Za-z0-9]+", "_", hint).lstrip("_0123456789").rstrip("_")[:40] or "t"


def comment(text: str) -> str:
    """`text` for a one-line comment: nothing in it can end or continue the line."""
    return re.sub(r"[^ -~]|\\", " ", text).replace("??", "? ?").rstrip()[:160]
