"""A program with the transform that it is judged under, and a script that repeats it."""

import inspect
from dataclasses import dataclass
from typing import Any

from conformance.fuzz.program import ALIASING, DOCUMENTED_REFUSALS, PRELUDE, Program
from conformance.fuzz.stages import ORACLE, Stage
from conformance.fuzz.transforms import claims
from conformance.judge import PASSED, Outcome, Verdict, emitter_engine, observe, quiet, unexpected
from conformance.source import load

# The script has the text of `claims` in place of this.
HEADER = "from conformance.fuzz.transforms.claims import arguments, mapped, rc\n"
_DRIVER = """
trial = Trial(program, {case}, functools.partial(rc.compile, backend={backend!r}))
for calls in trial.runs({calls}):
    try:
        for claim in trial.claims(calls):
            print("right" if claim.holds() else "WRONG", claim)
    except Rough:
        print("not smooth at", calls)
"""


@dataclass(frozen=True, repr=False, kw_only=True)
class TransformedProgram(Program):
    case: claims.Case

    def verdict_at(self, stage: Stage) -> Verdict:
        with quiet():
            return self._verdict(claims.Trial(self._function(), self.case, stage.compile))

    def script(self, backend: str) -> str:
        calls = tuple(map(tuple, self.calls))
        driver = _DRIVER.format(case=self.case, backend=backend, calls=calls)
        return f"{inspect.getsource(claims)}\n{self.source.removeprefix(HEADER)}\n{driver}"

    def _verdict(self, trial: claims.Trial) -> Verdict:
        verdict = Verdict(Outcome.SKIPPED)
        for number, calls in enumerate(trial.runs(self.calls), start=1):
            where = f"{self.case.transform}, call {number}"
            try:
                wrong = next((claim for claim in trial.claims(calls) if not claim.holds()), None)
            except claims.Rough:
                continue
            except Exception as error:
                found = unexpected(error)
                outcome = Outcome.EXCUSED if self._excuses(found, calls[0]) else found.outcome
                return Verdict(outcome, f"{where}: {found.detail}")
            if wrong:
                detail = f"{where}: {wrong.subject} is {wrong.actual}, not {wrong.expected}"
                return Verdict(Outcome.WRONG, detail)
            verdict = PASSED
        return verdict

    def _function(self) -> Any:
        return load(f"{PRELUDE}\n\n{self.source}")["program"]

    def _excuses(self, verdict: Verdict, call: Any) -> bool:
        """A refusal over aliases is documented only if it is not the transform that causes it."""
        if verdict.outcome is not Outcome.REFUSED:
            return False
        if ALIASING in verdict.detail:
            compiled = emitter_engine(ORACLE, dynamic=True)(self._function())
            return ALIASING in str(observe(compiled, claims.arguments(call)).error)
        return any(words in verdict.detail for words in DOCUMENTED_REFUSALS)
