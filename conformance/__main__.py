"""The command line: run the table and the fuzzer against one emitter."""

import argparse
import functools
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conformance import command
from conformance.fuzz.control import campaign as control
from conformance.fuzz.control.programs import FAMILIES
from conformance.fuzz.program import Finding, Program
from conformance.fuzz.transforms import campaign as transforms
from conformance.fuzz.transforms.programs import TRANSFORMS
from conformance.judge import Outcome, Verdict, emitter_engine


def main(command_line: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(command_line)
    if min(options.fuzz, options.control, options.transforms) < 0 or options.max_elements < 1:
        parser.error("a count cannot be negative, and --max-elements must be positive")
    if options.control and (options.max_elements < 100 or options.max_lines < 50):
        parser.error("--control needs --max-elements of 100 or more, and --max-lines of 50")
    if options.transforms and options.max_lines < 50:
        parser.error("--transforms needs --max-lines of 50 or more")
    try:
        matrix = command.run_table(options, functools.partial(emitter_engine, options.emitter))
    except command.CannotRun as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    counts = matrix.tallies() if matrix else {}
    if options.fuzz:
        counts["programs"] = Counter(_run_fuzzer(options))
    if options.control:
        counts["control programs"] = Counter(_run_control_fuzzer(options))
    if options.transforms:
        counts["transformed programs"] = Counter(_run_transform_fuzzer(options))
    outcomes = sum(counts.values(), Counter[Outcome]())
    if not outcomes:
        parser.error("nothing to run")
    for subject, count in counts.items():
        tally = ", ".join(f"{count[outcome]} {outcome.value}" for outcome in Outcome)
        print(f"{options.emitter}: {count.total()} {subject}: {tally}")
    if matrix and not matrix.passed:
        return 1
    return 0 if all(Verdict(outcome).is_allowed for outcome in outcomes) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m conformance", description="Judge an emitter against plain NumPy."
    )
    add = parser.add_argument
    add("--emitter", required=True, metavar="NAME", help="numpy, c, triton or an installed emitter")
    add("-k", default="", metavar="TEXT", help="only the ops that contain this, or this section")
    command.add_flags(parser)
    add("--fuzz", type=int, default=0, metavar="N", help="also run this many fuzzed programs")
    add("--dynamic", action="store_true", help="use dynamic=True, and resize the ops")
    add("--no-table", action="store_true", help="run only fuzzed programs")
    add("--control", type=int, default=0, metavar="N", help="also fuzz sizes and control flow")
    add("--family", action="append", choices=FAMILIES, help="only such programs in --control")
    add("--transforms", type=int, default=0, metavar="N", help="also fuzz derivatives and vmap")
    add("--transform", action="append", choices=TRANSFORMS, help="only this in --transforms")
    add("--max-lines", type=int, default=control.DEFAULT_MAX_LINES, help="that one call executes")
    add("--seed", type=int, default=0, metavar="S", help="which programs are drawn")
    add("--max-elements", type=int, default=300_000, metavar="M", help="the largest fuzzed array")
    add("--no-shrink", action="store_true", help="print failing programs as they were drawn")
    return parser


def _run_fuzzer(options: argparse.Namespace) -> Iterator[Outcome]:
    # The table runs without hypothesis.
    from conformance.fuzz.campaign import fuzz

    dynamic = options.dynamic or None
    findings = fuzz(
        lambda program: replace(program, dynamic=dynamic).check(options.emitter),
        options.fuzz,
        options.seed,
        options.max_elements,
        shrink=not options.no_shrink,
    )
    return _reported((replace(program, dynamic=dynamic), found) for program, found in findings)


def _run_control_fuzzer(options: argparse.Namespace) -> Iterator[Outcome]:
    findings = control.fuzz(
        lambda program: program.check(options.emitter),
        options.control,
        options.seed,
        options.max_elements,
        options.max_lines,
        options.family or tuple(FAMILIES),
        shrink=not options.no_shrink,
    )
    return _reported(findings)


def _run_transform_fuzzer(options: argparse.Namespace) -> Iterator[Outcome]:
    findings = transforms.fuzz(
        options.emitter,
        options.transforms,
        options.seed,
        options.max_lines,
        options.transform or TRANSFORMS,
        shrink=not options.no_shrink,
    )
    return _reported(findings)


def _reported(findings: Iterator[tuple[Program, Finding]]) -> Iterator[Outcome]:
    for number, (program, finding) in enumerate(findings, start=1):
        if not finding.verdict.is_allowed:
            report = textwrap.indent(str(finding), "# ")
            print(
                f"FAILED program {number}\n{report}\n{program.script(finding.backend)}", flush=True
            )
        yield finding.verdict.outcome


if __name__ == "__main__":
    sys.exit(main())
