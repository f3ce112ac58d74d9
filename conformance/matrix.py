"""A run's result, op by dtype, as text for a terminal, as JSON and as Markdown."""

import dataclasses
import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from conformance.dtypes import DTYPES, DType
from conformance.judge import Outcome, Verdict
from conformance.suite import Row, worst
from conformance.table import NUMPY_SECTIONS

MARKS = {"passed": ".", "failed": "F", "unsupported": "u"}
LEGEND = ". passed   F failed   u declared unsupported   blank: not run"
_TOLERANCE = "Tolerances are in ulp of the result in a higher precision. 0 is NumPy's own value."


def status(verdict: Verdict) -> str:
    return "passed" if verdict.passed else "unsupported" if verdict.is_allowed else "failed"


def totals(rows: Iterable[Row]) -> dict[str, int]:
    count = Counter(status(verdict) for row in rows for verdict in row.cells.values())
    return {name: count[name] for name in MARKS}


def failures(row: Row) -> Iterator[tuple[str, str]]:
    """The dtypes that fail in each way, and that way."""
    dtypes: dict[Verdict, list[str]] = {}
    for dtype, verdict in row.cells.items():
        if not verdict.is_allowed:
            dtypes.setdefault(verdict, []).append(dtype.name)
    return ((", ".join(names), str(verdict)) for verdict, names in dtypes.items())


@dataclass(frozen=True)
class Matrix:
    emitter: str
    depth: str
    dynamic: bool
    rows: Sequence[Row]
    missing: Sequence[str] | None  # the ops that have no entry, if they were looked for

    @property
    def passed(self) -> bool:
        return not totals(self.rows)["failed"] and not self.missing

    @property
    def sections(self) -> dict[str, list[Row]]:
        names = dict.fromkeys(row.section for row in self.rows)
        return {name: [row for row in self.rows if row.section == name] for name in names}

    def tallies(self) -> dict[str, Counter[Outcome]]:
        """How many entries came to each outcome, at their worst."""
        counts: dict[str, Counter[Outcome]] = {}
        for row in self.rows:
            subject = "ops" if row.section in NUMPY_SECTIONS else "other entries"
            counts.setdefault(subject, Counter())[worst(list(row.cells.values())).outcome] += 1
        return counts

    def _totals(self) -> list[tuple[str, ...]]:
        groups = {**self.sections, "Total": self.rows}
        counts = [(name, *map(str, totals(rows).values())) for name, rows in groups.items()]
        return [("Section", *MARKS), *counts]

    def as_text(self) -> str:
        lines = []
        heading = " ".join(map(_short, DTYPES))
        for name, rows in self.sections.items():
            lines += ["", f"{heading}  ulp  {name}"]
            for row in rows:
                marks = " ".join(_mark(row, dtype).center(len(_short(dtype))) for dtype in DTYPES)
                lines.append(f"{marks} {row.op.tolerance.ulps:4g}  {row.op.label}")
        lines += ["", LEGEND, _TOLERANCE, ""]
        lines += ["{:24}{:>8}{:>8}{:>13}".format(*line) for line in self._totals()]
        lines += [f"FAILED: the table has no entry for {name}" for name in self.missing or ()]
        return "\n".join(lines) + "\n"

    def as_json(self) -> str:
        def entry(row: Row) -> dict[str, object]:
            cells = {dtype.name: verdict for dtype, verdict in row.cells.items()}
            return {
                "section": row.section,
                "op": row.op.label,
                "tolerance": dataclasses.asdict(row.op.tolerance),
                "dtypes": {name: status(verdict) for name, verdict in cells.items()},
                "details": {name: str(x) for name, x in cells.items() if not x.passed},
            }

        report = {
            "emitter": self.emitter,
            "depth": self.depth,
            "dynamic": self.dynamic,
            "passed": self.passed,
            "totals": totals(self.rows),
            "sections": {name: totals(rows) for name, rows in self.sections.items()},
            "missing": self.missing,
            "ops": [entry(row) for row in self.rows],
        }
        return json.dumps(report, indent=1) + "\n"

    def as_markdown(self) -> str:
        sizes = ", with symbolic sizes" if self.dynamic else ""
        blocks = [
            f"# Conformance of {_code(self.emitter)}",
            f"The {self.depth} run{sizes} {'passed' if self.passed else 'failed'}.",
            _table(self._totals()),
            *(f"The table has no entry for {_code(name)}." for name in self.missing or ()),
            f"{_code(LEGEND)}\n\n{_TOLERANCE}",
        ]
        for name, rows in self.sections.items():
            lines = [
                (_code(row.op.label), row.op.tolerance.describe(), *(_mark(row, d) for d in DTYPES))
                for row in rows
            ]
            blocks += [f"## {name}", _table([("Op", "Tolerance", *map(_short, DTYPES)), *lines])]
            for row in rows:
                for dtypes, detail in failures(row):
                    shown = textwrap.indent(detail, "    ")
                    blocks += [f"{_code(row.op.label)} failed for {dtypes}:", shown]
        return "\n\n".join(blocks) + "\n"


def _short(dtype: DType) -> str:
    return re.sub("(?<=u)int|(?<=i)nt|loat", "", dtype.name)


def _mark(row: Row, dtype: DType) -> str:
    return MARKS[status(row.cells[dtype])] if dtype in row.cells else " "


def _code(text: str) -> str:
    """A span that shows the text as it is, whatever is in it."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{' '.join(text.splitlines())}{space}{fence}"


def _table(lines: Sequence[Sequence[str]]) -> str:
    rows = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)
