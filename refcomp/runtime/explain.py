"""What the compiler made of one call."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from refcomp.emitter import KernelText

_SECTION = "<details open><summary>{}</summary><pre>{}</pre></details>"
_PAGE = """<!doctype html>
<meta charset="utf-8">
<title>{title}</title>
<style>
  body {{ font: 15px system-ui, sans-serif; margin: 2em; }}
  summary {{ cursor: pointer; font-weight: 600; margin-top: 1em; }}
  pre {{ background: #f6f8fa; overflow-x: auto; padding: 1em; }}
</style>
<h1>{title}</h1>
{sections}
"""


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    graphs: dict[str, str]  # stage name to text, in order
    guards: list[str]
    kernels: Sequence[KernelText]  # each distinct one
    source: str
    peak_bytes: int  # the most temporary memory in use at once
    notes: Sequence[str] = ()  # why sizes were specialised or loops unrolled, if they had to be

    def _title(self) -> str:
        kernels = f"{len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"
        return f"{self.name}: {kernels}, {self.peak_bytes:,} bytes of temporary memory"

    def _sections(self) -> dict[str, str]:
        notes = {"notes": "\n".join(self.notes)} if self.notes else {}
        return {**notes, "guards": "\n".join(self.guards), **self.graphs, "source": self.source}

    def __repr__(self) -> str:
        parts = [f"== {name} ==\n{text}" for name, text in self._sections().items()]
        return "\n\n".join([self._title(), *parts])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        sections = "\n".join(
            _SECTION.format(html.escape(name), html.escape(text))
            for name, text in self._sections().items()
        )
        page = _PAGE.format(title=html.escape(self._title()), sections=sections)
        Path(path).write_text(page, encoding="utf-8")
