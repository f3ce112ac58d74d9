"""Runs many fuzzed programs, and shrinks those that fail without stopping at them."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

import hypothesis

from conformance.fuzz.program import Finding, Program
from conformance.fuzz.strategies import DEFAULT_MAX_ELEMENTS, programs

Strategy: TypeAlias = hypothesis.strategies.SearchStrategy[Program]

# Every candidate is a compilation, so an unbounded search could take an hour.
SHRINK_SECONDS = 30
# hypothesis varies earlier examples more the longer it runs, so short runs are more diverse.
BATCH = 25


class _Failed(Exception):
    """Tells hypothesis to shrink the program in hand."""


def fuzz(
    check: Callable[[Program], Finding],
    count: int,
    seed: int | str = 0,
    max_elements: int = DEFAULT_MAX_ELEMENTS,
    shrink: bool = True,
) -> Iterator[tuple[Program, Finding]]:
    """Judge `count` distinct programs. One that fails is given in the smallest form found."""
    strategy = programs(max_elements)
    for batch_seed, program in itertools.islice(distinct(strategy, seed), count):
        finding = check(program)
        if shrink and not finding.verdict.is_allowed:
            yield _shrink(check, program, finding, batch_seed, strategy)
        else:
            yield program, finding


def distinct(strategy: Strategy, seed: int | str) -> Iterator[tuple[str, Program]]:
    """Programs without end, each with the seed of its batch."""
    seen: set[Program] = set()
    for batch in itertools.count():
        batch_seed = f"{seed}:{batch}"
        drawn: list[Program] = []
        _explore(drawn.append, batch_seed, strategy)
        for program in drawn:
            if program not in seen:
                seen.add(program)
                yield batch_seed, program


def _explore(test: Callable[[Program], None], seed: str, strategy: Strategy) -> None:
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
    @hypothesis.given(strategy)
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
    strategy: Strategy,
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
            if (found.stage, found.verdict.outcome) == (finding.stage, finding.verdict.outcome):
                failures[program] = found
            else:
                cleared.add(program)
        if program in failures:
            raise _Failed

    with contextlib.suppress(_Failed, _OutOfTime):
        _explore(test, seed, strategy)
    return min(failures.items(), key=lambda failure: len(failure[0].source))
