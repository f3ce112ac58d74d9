"""A fuzzed program: its source, how to judge it stage by stage, and a script that repeats it."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

from conformance.fuzz import stages
from conformance.fuzz.sample import sample
from conformance.judge import Call, Engine, Outcome, Verdict, judge
from conformance.source import IMPORTS, load
from conformance.tolerance import Tolerance

# The second call has other data and outside state, and the third other sizes and strides too.
CALLS = (1, 2, 3)
_TYPES = "from types import SimpleNamespace\nfrom typing import Any\n"
PRELUDE = f"{IMPORTS}{_TYPES}\n\n{inspect.getsource(sample)}"
# From the messages of the refusals that the docs state for run-time aliases and sizes.
DOCUMENTED_REFUSALS = ("on some runs only", "chosen by a branch or handed on", "turned out to be 1")
ALIASING = "shares its memory with another one"

_DRIVER = """
import refcomp as rc

compiled = rc.compile(program, backend={backend!r}, dynamic={dynamic}, freeze={freeze})
for call in {calls}:
    for function in program, compiled:
        inputs = arguments(call)
        try:
            result = function(*inputs)
        except Exception as error:
            result = error
        print("compiled" if function is compiled else "NumPy", call, repr(result), inputs)
"""


@dataclass(frozen=True)
class Finding:
    """A verdict, the stage that earned it, and the backend that repeats it."""

    backend: str
    verdict: Verdict
    stage: str = ""

    def __str__(self) -> str:
        return f"In {self.stage or self.backend}, {self.verdict}"


@dataclass(frozen=True, repr=False)
class Program:
    """`source` defines `program`, and `arguments(call)`, which gives new data for each call."""

    source: str
    tolerances: Tolerance | tuple[Tolerance, ...]
    buffer_tolerance: Tolerance
    calls: tuple[Any, ...] = CALLS
    dynamic: bool | None = None  # as the option of `rc.compile`
    may_be_refused: bool = False  # for a documented reason
    has_aliased_arguments: bool = False  # which gives one more such reason
    freezes: bool = False

    def __repr__(self) -> str:
        return f"\n{self.source}"

    def judge(self, engine: Engine) -> Verdict:
        namespace = load(f"{PRELUDE}\n\n{self.source}")
        makers = [functools.partial(namespace["arguments"], call) for call in self.calls]
        calls = [Call(make, self.tolerances, self.buffer_tolerance) for make in makers]
        verdict = judge(namespace["program"], calls, engine)
        is_documented = any(words in verdict.detail for words in DOCUMENTED_REFUSALS)
        is_documented |= self.has_aliased_arguments and ALIASING in verdict.detail
        if verdict.outcome is Outcome.REFUSED and self.may_be_refused and is_documented:
            return Verdict(Outcome.EXCUSED, verdict.detail)
        return verdict

    def check(self, emitter: str, every_pass: bool = False) -> Finding:
        """Judge the emitter. If it fails, or with `every_pass`, the oracle after each pass too."""
        last = stages.emitted(emitter)
        verdict = self.verdict_at(last)
        if every_pass or not verdict.is_allowed:
            for stage in stages.passes_before(emitter):
                if not (earlier := self.verdict_at(stage)).is_allowed:
                    return Finding(stage.backend, earlier, stage.name)
        return Finding(emitter, verdict, last.name)

    def verdict_at(self, stage: stages.Stage) -> Verdict:
        return self.judge(
            functools.partial(stage.compile, dynamic=self.dynamic, freeze=self.freezes)
        )

    def script(self, backend: str) -> str:
        """A script that needs only refcomp, and prints NumPy's results beside the compiled ones."""
        driver = _DRIVER.format(
            backend=backend, dynamic=self.dynamic, calls=self.calls, freeze=self.freezes
        )
        return f"{PRELUDE}\n\n{self.source}\n{driver}"
