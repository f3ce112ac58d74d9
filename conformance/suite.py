"""The whole table by section, and a run of it that gives a verdict for each op and dtype."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from conformance import (
    table,
    table_attention,
    table_control,
    table_everyday,
    table_ranks,
    table_sizes,
    table_transforms,
)
from conformance.dtypes import DType
from conformance.judge import Engine, Outcome, Verdict, observe
from conformance.ops import Depth, Op, cases_of, check_cases, functions
from conformance.workers import Crash, Workers
from refcomp.errors import RefcompError, UnsupportedError

SECTIONS = {
    **table.NUMPY_SECTIONS,
    "Rearranging": table_everyday.REARRANGING,
    "Sequences and sorting": table_everyday.SEQUENCES,
    "Statistics": table_everyday.STATISTICS,
    "Linear algebra and SciPy": table_everyday.ALGEBRA,
    "Picking, and NumPy's own Python": table_everyday.PICKING,
    "Library calls": table_everyday.LIBRARY,
    "Complex numbers": table_everyday.COMPLEX,
    "Python's control flow": table_control.PYTHON,
    "Higher-order ops": table_control.HIGHER_ORDER,
    "Symbolic sizes": table_sizes.SYMBOLIC,
    "Data-dependent sizes": table_sizes.DATA_DEPENDENT,
    "Gradients": table_transforms.GRADIENTS,
    "Batching": table_transforms.BATCHING,
    "Attention": table_attention.ATTENTION,
    "Collectives": table_ranks.COLLECTIVES,
}
ENTRIES = {op.label: op for section in SECTIONS.values() for op in section}

# Gives the engine for a value of `dynamic=`.
Engines: TypeAlias = Callable[[bool | None], Engine]


@dataclass(frozen=True)
class Row:
    section: str
    op: Op
    cells: dict[DType, Verdict]


@dataclass(frozen=True)
class Suite:
    """It is sent to worker processes, which find an op by its label."""

    engines: Engines
    depth: Depth = Depth.FULL
    dynamic: bool = False

    def obstacle(self, workers: Workers) -> str | None:
        """Why nothing can run, in one line. A wrong result or a crash is left to the table."""
        try:
            return workers.call(self._obstacle)
        except Crash:
            return None

    def _obstacle(self) -> str | None:
        compiling = observe(self.engines(None), [functions("x + x", 1)["op"]])
        error = compiling.error or observe(compiling.result, [np.ones(3, np.float32)]).error
        if isinstance(error, RefcompError) and not isinstance(error, UnsupportedError):
            return " ".join(f"{error.cause} {error.advice}".split())
        return f"The emitter cannot be loaded: {error!r}" if compiling.error else None

    def rows(self, chosen: Sequence[tuple[str, Op]], workers: Workers) -> Iterator[Row]:
        return workers.map(lambda entry: self._row(*entry, workers), chosen)

    def _row(self, section: str, op: Op, workers: Workers) -> Row:
        def run(part: slice) -> Verdict:
            try:
                return workers.call(self._check, op.label, part)
            except Crash:
                names = ", ".join(map(str, cases[part]))
                return Verdict(Outcome.CRASHED, f"the process died\n{names}")

        cases = cases_of(op, self.depth)
        by_dtype: dict[DType, list[Verdict]] = {}
        for case, verdict in zip(cases, _bisect(run, 0, len(cases))):
            by_dtype.setdefault(case.dtype, []).append(verdict)
        return Row(section, op, {dtype: worst(found) for dtype, found in by_dtype.items()})

    def _check(self, label: str, part: slice) -> Verdict:
        op = ENTRIES[label]
        engine = self.engines(self.dynamic or op.symbolic or None)
        return check_cases(op, cases_of(op, self.depth)[part], engine, self.dynamic)


def _bisect(run: Callable[[slice], Verdict], start: int, stop: int) -> list[Verdict]:
    """A verdict for each case. They run together, and are halved only if they do not pass."""
    verdict, count = run(slice(start, stop)), stop - start
    if verdict.passed or count == 1:
        return [verdict] * count
    middle = start + count // 2
    halves = _bisect(run, start, middle) + _bisect(run, middle, stop)
    if not verdict.is_allowed and worst(halves).is_allowed:
        return [Verdict(verdict.outcome, f"only in one program: {verdict.detail}")] * count
    return halves


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: (verdict.is_allowed, verdict.passed))
