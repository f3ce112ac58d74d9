"""What the compiler made of one call."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from refcomp.capture.capture import Capture
from refcomp.emitter import KernelText
from refcomp.errors import Location
from refcomp.ir.graph import Graph, all_nodes
from refcomp.runtime.pipeline import Lowered
from refcomp.schedule.program import Program


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    graphs: dict[str, str]  # stage name to text, in order
    guards: list[str]
    kernels: Sequence[KernelText]  # each distinct one
    source: str
    peak_bytes: int  # the most temporary memory in use at once
    notes: Sequence[str] = ()  # why sizes were specialised or loops unrolled, if they had to be
    accidental_float64: Sequence[str] = ()
    unfused: Sequence[str] = ()  # why each temporary is stored
    library_calls: Sequence[str] = ()
    lines: Sequence[Location] = ()  # the user's, that have a part in it
    program: Program | None = None  # if the back end uses the schedule

    @staticmethod
    def of(captured: Capture, lowered: Lowered) -> Explanation:
        from refcomp.runtime import findings

        module, found = lowered.module, lowered.stages.get("scheduled")
        program = found if isinstance(found, Program) else None
        graphs = [x for x in lowered.stages.values() if isinstance(x, Graph)]
        places = [captured.graph.location, *(guard.location for guard in captured.guards)]
        places += [node.location for graph in graphs for node in all_nodes(graph.nodes)]
        return Explanation(
            captured.graph.name,
            {name: str(x) for name, x in lowered.stages.items()},
            [str(guard) for guard in captured.guards],
            module.kernels,
            module.source,
            module.peak_bytes,
            captured.notes,
            findings.accidental_float64(captured),
            findings.unfused(program) if program else (),
            findings.library_calls(program) if program else (),
            list(dict.fromkeys(places)),
            program,
        )

    @property
    def title(self) -> str:
        kernels = f"{len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"
        return f"{self.name}: {kernels}, {self.peak_bytes:,} bytes of temporary memory"

    def __repr__(self) -> str:
        remarks = {"notes": self.notes, "accidental float64": self.accidental_float64}
        sections = {name: "\n".join(lines) for name, lines in remarks.items() if lines}
        sections |= {"guards": "\n".join(self.guards), **self.graphs, "source": self.source}
        return "\n\n".join([self.title, *(f"== {k} ==\n{text}" for k, text in sections.items())])

    def _page(self) -> str:
        from refcomp.runtime.page import page_for

        return page_for(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """One page, which needs nothing from outside."""
        Path(path).write_text(self._page(), encoding="utf-8", errors="replace")

    def _repr_html_(self) -> str:
        """For notebooks. In a frame, its styles and its script keep to themselves."""
        frame = '<iframe sandbox="allow-scripts" style="width: 100%; height: 640px; border: 0"'
        return f'{frame} srcdoc="{html.escape(self._page())}"></iframe>'
