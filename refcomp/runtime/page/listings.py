"""Text whose lines say which of the user's lines each comes from."""

from __future__ import annotations

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape

from refcomp.errors import Location
from refcomp.names import comment

_LONGEST_GAP, _FURTHEST_HEADING = 6, 60  # in lines of the user's that are shown though unused
_CITATION = re.compile(r"\s*(?://|#) (.+?:\d+)[ :]")


class Linker:
    """Gives each of the user's lines a number. The page's script ties together equal numbers."""

    def __init__(self, lines: Sequence[Location]) -> None:
        self._lines, self._numbers = lines, dict[str, int]()
        for line in lines:  # listings name a line by its text, and code by a safe form of that
            number = self._numbers.setdefault(str(line), len(self._numbers))
            self._numbers.setdefault(comment(str(line)), number)

    def attribute(self, lines: Iterable[Location]) -> str:
        numbers = (self._numbers.get(str(line)) for line in lines)
        return f'data-line="{" ".join(str(k) for k in numbers if k is not None)}"'

    def annotated(self, text: str) -> str:
        """Where each line ends in its place."""
        places = (line.rpartition("  # ")[2] for line in text.split("\n"))
        return _listing(text, map(self._numbers.get, places))

    def generated(self, text: str) -> str:
        """Where a comment gives the place of what follows, up to the end of its block."""
        numbers, open_blocks = [], list[tuple[int, int]]()
        for line in text.split("\n"):
            depth, cited = len(line) - len(line.lstrip()), _CITATION.match(line)
            open_blocks = [each for each in open_blocks if each[0] <= depth]
            if cited and cited[1] in self._numbers:
                open_blocks = [each for each in open_blocks if each[0] < depth]
                open_blocks.append((depth, self._numbers[cited[1]]))
            numbers.append(open_blocks[-1][1] if open_blocks and line.strip() else None)
        return _listing(text, numbers)

    def sources(self) -> dict[str, str]:
        """For each file, the parts that were traced."""
        used: dict[str, dict[int, int]] = defaultdict(dict)
        for place in self._lines:
            used[place.file][place.line] = self._numbers[str(place)]
        found: dict[str, str] = {}
        for file, numbers in used.items():
            lines = linecache.getlines(file)
            rows: list[tuple[str, int | None]] = []
            for k in (shown := _with_context(lines, numbers)):
                rows += [("", None)] * (bool(rows) and k - 1 not in shown)
                text = lines[k - 1].rstrip() if 0 < k <= len(lines) else "(no source)"
                rows.append((f"{k:4}  {text}", numbers.get(k)))
            name = os.path.basename(file)
            listing = _listing("\n".join(text for text, _ in rows), (k for _, k in rows))
            found[file if name in found else name] = listing
        return found


def _with_context(lines: Sequence[str], used: Iterable[int]) -> dict[int, None]:
    """In order, each from the heading of its function, and without short gaps."""
    shown: dict[int, None] = {}
    for k in sorted(used):
        last = next(reversed(shown), -_FURTHEST_HEADING)
        above = range(min(k, len(lines)), max(k - _FURTHEST_HEADING, last, 0), -1)
        heading = next((n for n in above if lines[n - 1].lstrip().startswith("def ")), k)
        first = last + 1 if heading - last <= _LONGEST_GAP and lines else heading
        shown |= dict.fromkeys(range(first, k + 1))
    return shown


def _listing(text: str, numbers: Iterable[int | None]) -> str:
    listed = ",".join("" if k is None else str(k) for k in numbers)
    return f'<div data-lines="{listed}"><pre>{escape(text)}</pre></div>'
