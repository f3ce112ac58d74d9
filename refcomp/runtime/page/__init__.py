"""An explanation as one page of HTML. All that comes from the user goes through `escape`."""

from __future__ import annotations

from html import escape
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

from refcomp.runtime.page.listings import Linker
from refcomp.runtime.page.pictures import fused_graph, memory_over_time
from refcomp.schedule.printer import print_program

if TYPE_CHECKING:
    from refcomp.runtime.explain import Explanation


def page_for(explained: Explanation) -> str:
    linker, program, texts = Linker(explained.lines), explained.program, dict(explained.graphs)
    findings = {
        "Notes": "\n".join(explained.notes),
        "Accidental float64": "\n".join(explained.accidental_float64),
        "Library calls": "\n".join(explained.library_calls),
    }
    parts = {name: linker.annotated(text) for name, text in findings.items() if text}
    if program:
        parts["Memory over time"] = memory_over_time(program, linker)
        parts["The fused graph"] = fused_graph(program, linker)
        texts["scheduled"] = print_program(program, cites=True)
    kernels = {x.name: linker.generated(x.source) for x in explained.kernels}
    tabs = {"overview": _sections(parts), "guards": linker.annotated("\n".join(explained.guards))}
    reasons = {"not fused": "\n".join(explained.unfused)}
    reasons["saved or recomputed"] = texts.pop("partition", "")
    tabs |= {name: linker.annotated(text) for name, text in (reasons | texts).items() if text}
    tabs |= {"kernels": _sections(kernels), "module": linker.generated(explained.source)}
    tabs = {escape(name): body for name, body in tabs.items() if body}
    return Template(Path(__file__).with_name("page.html").read_text("utf-8")).substitute(
        title=escape(explained.title),
        source=_sections(linker.sources()),
        buttons="".join(f"<button>{name}</button>" for name in tabs),
        tabs="\n".join(f"<section>{body}</section>" for body in tabs.values()),
    )


def _sections(parts: dict[str, str]) -> str:
    return "\n".join(f"<h2>{escape(name)}</h2>\n{body}" for name, body in parts.items())
