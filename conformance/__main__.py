"""The command line: run the table and the fuzzer against one emitter."""

import argparse
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from conformance.judge import Outcome, emitter_engine
from conformance.ops import check
from conformance.table import TABLE


def main(command_line: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(command_line)
    if options.fuzz < 0 or options.max_elements < 1:
        parser.error("--fuzz cannot be negative, and --max-elements must be positive")
    counts = {"ops": Counter(_run_table(options))}
    if options.fuzz:
        counts["programs"] = Counter(_run_fuzzer(options))
    outcomes = sum(counts.values(), Counter[Outcome]())
    if not outcomes:
        parser.error(f"no op contains {options.k!r}")
    for subject, count in counts.items():
        tally = ", ".join(f"{count[outcome]} {outcome.value}" for outcome in Outcome)
        print(f"{options.emitter}: {count.total()} {subject}: {tally}")
    return 0 if set(outcomes) == {Outcome.PASSED} else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m conformance", description="Judge an emitter against plain NumPy."
    )
    add = parser.add_argument
    add("--emitter", required=True, metavar="NAME", help="numpy, c, triton or an installed emitter")
    add("-k", default="", metavar="TEXT", help="run only the ops whose code contains this")
    add("--fuzz", type=int, default=0, metavar="N", help="also run this many fuzzed programs")
    add("--seed", type=int, default=0, metavar="S", help="which programs are drawn")
    add("--max-elements", type=int, default=300_000, metavar="M", help="the largest fuzzed array")
    add("--no-shrink", action="store_true", help="print failing programs as they were drawn")
    return parser


def _run_table(options: argparse.Namespace) -> Iterator[Outcome]:
    for op in TABLE:
        if options.k in op.code:
            verdict = check(op, emitter_engine(options.emitter))
            if not verdict.passed:
                print(f"FAILED {op.code}\n{textwrap.indent(str(verdict), '    ')}\n", flush=True)
            yield verdict.outcome


def _run_fuzzer(options: argparse.Namespace) -> Iterator[Outcome]:
    # The table runs without hypothesis.
    from conformance.fuzz.campaign import fuzz

    findings = fuzz(
        lambda program: program.check(options.emitter),
        options.fuzz,
        options.seed,
        options.max_elements,
        shrink=not options.no_shrink,
    )
    for number, (program, finding) in enumerate(findings, start=1):
        if not finding.verdict.passed:
            report = textwrap.indent(str(finding), "# ")
            print(
                f"FAILED program {number}\n{report}\n{program.script(finding.backend)}", flush=True
            )
        yield finding.verdict.outcome


if __name__ == "__main__":
    sys.exit(main())
