"""The command line of a long campaign: `python -m conformance.fuzz --minutes 60`."""

import argparse
import contextlib
import itertools
import math
import random
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import refcomp as rc
from conformance.fuzz.control.campaign import DEFAULT_MAX_LINES
from conformance.fuzz.strategies import DEFAULT_MAX_ELEMENTS
from conformance.fuzz.workers import KINDS, Result, Settings, results
from conformance.judge import Outcome

_REPORT_SECONDS = 60


@dataclass
class Tally:
    counts: Counter[tuple[str, Outcome]] = field(default_factory=Counter)
    failures: int = 0
    since_failure: int = 0

    def __str__(self) -> str:
        lines = [f"{self.counts.total()} programs, the last {self.since_failure} with no failure"]
        for kind in KINDS:
            if found := [f"{n} {o.value}" for o in Outcome if (n := self.counts[kind, o])]:
                lines.append(f"    {kind}: {', '.join(found)}")
        return "\n".join(lines)


def main(command_line: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(command_line)
    if options.minutes is None:
        options.minutes = 10 if options.programs == math.inf else math.inf
    if not all(x > 0 for x in (options.minutes, options.programs, options.jobs)):
        parser.error("--minutes, --programs and --jobs must be positive")
    if not (all(0 <= share < math.inf for share in options.mix) and any(options.mix)):
        parser.error("no share of --mix may be negative, and one must be positive")
    if options.max_elements < 100 or options.max_lines < 50:
        parser.error("--max-elements must be 100 or more, and --max-lines 50")
    try:
        rc.compile(lambda x: x + x, backend=options.emitter)(np.ones(2, np.float32))
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
    except (rc.RefcompError, OSError) as error:
        parser.error(getattr(error, "cause", f"{error}.") + " " + getattr(error, "advice", ""))
    print(f"Fuzzing {options.emitter} with --seed {options.seed}", flush=True)
    tally = Tally()
    with contextlib.suppress(KeyboardInterrupt):
        _run(options, tally)
    print(tally)
    return 1 if tally.failures else 0


def _run(options: argparse.Namespace, tally: Tally) -> None:
    settings = Settings(
        options.emitter,
        dict(zip(KINDS, options.mix)),
        options.max_elements,
        options.max_lines,
        options.every_pass,
        not options.no_shrink,
        options.extend,
    )
    start = reported = time.monotonic()
    seen: set[int] = set()  # each process draws the simplest programs
    with contextlib.closing(results(settings, options.seed, options.jobs)) as stream:
        for result in stream:
            if hash(result.program) not in seen:
                seen.add(hash(result.program))
                _record(result, tally, options)
            if (now := time.monotonic()) - start > 60 * options.minutes:
                return
            if tally.counts.total() >= options.programs:
                return
            if now - reported > _REPORT_SECONDS:
                reported = now
                print(tally, flush=True)


def _record(result: Result, tally: Tally, options: argparse.Namespace) -> None:
    kind, program, finding = result
    assert finding
    tally.counts[kind, finding.verdict.outcome] += 1
    tally.since_failure += 1
    if finding.verdict.is_allowed:
        return
    tally.failures, tally.since_failure = tally.failures + 1, 0
    script = f"{textwrap.indent(str(finding), '# ', lambda _: True)}\n"
    script += program.script(finding.backend)
    if options.save:
        names = (options.save / f"failure_{options.seed}_{n}.py" for n in itertools.count(1))
        path = next(name for name in names if not name.exists())
        path.write_text(script)
        script = f"{finding}\n{path}"
    print(f"FAILED program {tally.counts.total()}\n{script}", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m conformance.fuzz",
        description="Fuzz an emitter against plain NumPy, for as long as asked or until Ctrl-C.",
    )
    add = parser.add_argument
    add("--emitter", default="c", metavar="NAME", help="numpy, c, triton or an installed emitter")
    add("--minutes", type=float, metavar="M", help="stop after so long (10, without --programs)")
    add("--programs", type=int, default=math.inf, metavar="N", help="stop after so many")
    add("--jobs", type=int, default=1, metavar="J", help="how many processes judge programs")
    add("--seed", type=int, default=random.randrange(10**6), metavar="S", help="by default, any")
    mix = "how often each kind of program is drawn (16 3 1)"
    add("--mix", type=float, nargs=3, default=(16, 3, 1), metavar=KINDS, help=mix)
    add("--every-pass", action="store_true", help="judge each pass even if the emitter is right")
    add("--extend", action="store_true", help="add ops, wrappers, collectives, state and draws")
    add("--save", type=Path, metavar="FOLDER", help="write failing scripts here, not to the screen")
    add("--no-shrink", action="store_true", help="give failing programs as they were drawn")
    add("--max-elements", type=int, default=DEFAULT_MAX_ELEMENTS, metavar="E", help="in one array")
    add("--max-lines", type=int, default=DEFAULT_MAX_LINES, metavar="L", help="that one call runs")
    return parser


if __name__ == "__main__":
    sys.exit(main())
