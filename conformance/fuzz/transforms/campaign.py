"""Runs many programs under the chosen transforms, and reduces those that fail."""

from collections.abc import Iterator, Sequence
from random import Random

from conformance.fuzz.control.campaign import DEFAULT_MAX_LINES
from conformance.fuzz.control.reduction import reduce
from conformance.fuzz.program import Finding, Program
from conformance.fuzz.transforms.programs import TRANSFORMS, draw


def fuzz(
    emitter: str,
    count: int,
    seed: int = 0,
    max_lines: int = DEFAULT_MAX_LINES,
    transforms: Sequence[str] = TRANSFORMS,
    shrink: bool = True,
) -> Iterator[tuple[Program, Finding]]:
    """Judge `count` programs, under each transform in turn."""
    for number in range(count):
        transform = transforms[number % len(transforms)]
        program: Program = draw(Random(f"{seed}:{number}"), transform, max_lines)
        finding = program.check(emitter)
        if shrink and not finding.verdict.is_allowed:
            program, finding = reduce(lambda each: each.check(emitter), program, finding, max_lines)
        yield program, finding
