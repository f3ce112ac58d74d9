"""Runs many fuzzed programs, and shrinks those that fail without stopping at them."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator

import hypothesis

from conformance.fuzz.program import Finding, Program
from conformance.fuzz.strategies import DEFAULT_MAX_ELEMENTS, programs

# Every candidate is a compilation, so an unbounded search could take an hour.
SHRINK_SECONDS = 30
# hypothesis varies earlier examples more the longer it runs, so short runs are more diverse.
BATCH = 25


class _Failed(Exception):
    """Tells hypothesis to shrink the program in hand."""


def fuzz(
    check: Callable[[Program], Finding],
    count: int,
    seed: int = 0,
    max_elements: int = DEFAULT_MAX_ELEMENTS,
    shrink: bool = True,
) -> Iterator[tuple[Program, Finding]]:
    """Judge `count` distinct programs. One that fails is given in the smallest form found."""
    seen: set[Program] = set()
    for batch in itertools.count():
        batch_seed = f"{seed}:{batch}"
        drawn: list[Program] = []
        _explore(drawn.append, batch_seed, max_elements)
        for program in drawn:
            if len(seen) == count:
                return
            if program in seen:
                continue
            seen.add(program)
            finding = check(program)
            if shrink and not finding.verdict.passed:
                yield _shrink(check, program, finding, batch_seed, max_elements)
            else:
                yield program, finding


def _explore(test: Callable[[Program], None], seed: str, max_elements: int) -> None:
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=BATCH,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs(max_elements))
    def run(program: Program) -> None:
        test(program)

    run()


class _OutOfTime(BaseException):
    """Ends the shrinking. hypothesis would take an Exception for one more failure."""


def _shrink(
    check: Callable[[Program], Finding],
    original: Program,
    finding: Finding,
    seed: str,
    max_elements: int,
) -> tuple[Program, Finding]:
    """Draw the batch again up to `original`, and look for smaller programs that fail alike."""
    failures = {original: finding}
    cleared: set[Program] = set()
    deadline: float | None = None

    def test(program: Program) -> None:
        nonlocal deadline
        if deadline is None:
            if program != original:
                return
            deadline = time.monotonic() + SHRINK_SECONDS
        if time.monotonic() > deadline:
            raise _OutOfTime
        if program not in failures and program not in cleared:
            found = check(program)
            if (found.backend, found.verdict.outcome) == (finding.backend, finding.verdict.outcome):
                failures[program] = found
            else:
                cleared.add(program)
        if program in failures:
            raise _Failed

    with contextlib.suppress(_Failed, _OutOfTime):
        _explore(test, seed, max_elements)
    return min(failures.items(), key=lambda failure: len(failure[0].source))
