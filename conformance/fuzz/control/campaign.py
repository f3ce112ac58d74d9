"""Runs many programs of the chosen families, and reduces those that fail."""

from collections.abc import Callable, Iterator, Sequence
from random import Random

from conformance.fuzz.control.programs import FAMILIES, draw
from conformance.fuzz.control.reduction import reduce
from conformance.fuzz.program import Finding, Program

DEFAULT_MAX_LINES = 600


def fuzz(
    check: Callable[[Program], Finding],
    count: int,
    seed: int = 0,
    max_elements: int = 300_000,
    max_lines: int = DEFAULT_MAX_LINES,
    families: Sequence[str] = tuple(FAMILIES),
    shrink: bool = True,
) -> Iterator[tuple[Program, Finding]]:
    """Judge `count` programs, from each family in turn."""
    for number in range(count):
        family = families[number % len(families)]
        program = draw(Random(f"{seed}:{number}"), family, max_elements, max_lines)
        finding = check(program)
        if shrink and not finding.verdict.is_allowed:
            program, finding = reduce(check, program, finding, max_lines)
        yield program, finding
