"""A fuzzed program: its source, how to judge it stage by stage, and a script that repeats it."""

import functools
import inspect
from dataclasses import dataclass

from conformance.fuzz.sample import sample
from conformance.judge import PASSED, Call, Engine, Verdict, emitter_engine, judge
from conformance.source import IMPORTS, load
from conformance.tolerance import Tolerance

CALLS = (1, 2)
ORACLE = "numpy"
PRELUDE = f"{IMPORTS}from typing import Any\n\n\n{inspect.getsource(sample)}"

_DRIVER = """
import refcomp as rc

compiled = rc.compile(program, backend={backend!r})
for call in {calls}:
    for function in program, compiled:
        inputs = arguments(call)
        try:
            result = function(*inputs)
        except IndexError as error:
            result = error
        print("compiled" if function is compiled else "NumPy", call, repr(result), inputs)
"""


@dataclass(frozen=True)
class Finding:
    """A verdict, and the backend that earned it."""

    backend: str
    verdict: Verdict

    def __str__(self) -> str:
        stage = (
            "capture, the passes or the oracle"
            if self.backend == ORACLE
            else f"the schedule or the {self.backend} emitter"
        )
        return f"In {stage}, {self.verdict}"


@dataclass(frozen=True, repr=False)
class Program:
    """`source` defines `program`, and `arguments(call)`, which gives new data for each call."""

    source: str
    tolerances: tuple[Tolerance, ...]
    buffer_tolerance: Tolerance

    def __repr__(self) -> str:
        return f"\n{self.source}"

    def judge(self, engine: Engine) -> Verdict:
        namespace = load(f"{PRELUDE}\n\n{self.source}")
        makers = [functools.partial(namespace["arguments"], call) for call in CALLS]
        calls = [Call(make, self.tolerances, self.buffer_tolerance) for make in makers]
        return judge(namespace["program"], calls, engine)

    def check(self, emitter: str) -> Finding:
        """Judge the oracle first: what it gets wrong is not the emitter's fault."""
        for backend in dict.fromkeys([ORACLE, emitter]):
            verdict = self.judge(emitter_engine(backend))
            if not verdict.passed:
                return Finding(backend, verdict)
        return Finding(emitter, PASSED)

    def script(self, backend: str) -> str:
        """A script that needs only refcomp, and prints NumPy's results beside the compiled ones."""
        return f"{PRELUDE}\n\n{self.source}\n{_DRIVER.format(backend=backend, calls=CALLS)}"
