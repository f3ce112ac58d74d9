"""A program with the transform that it is judged under, and a script that repeats it."""

import inspect
from dataclasses import dataclass

from conformance.fuzz.program import DOCUMENTED_REFUSALS, ORACLE, PRELUDE, Finding, Program
from conformance.fuzz.transforms import claims
from conformance.judge import PASSED, Outcome, Verdict, quiet, unexpected
from conformance.source import load

# The script has the text of `claims` in place of this.
HEADER = "from conformance.fuzz.transforms.claims import arguments\nimport refcomp as rc\n"
_REFUSALS = (*DOCUMENTED_REFUSALS, "size depends on the data", "size depends on its data")
_DRIVER = """
trial = Trial(program, {case}, {backend!r})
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

    def check(self, emitter: str) -> Finding:
        for backend in dict.fromkeys([ORACLE, emitter]):
            with quiet():
                verdict = self._verdict(backend)
            if not verdict.passed:
                return Finding(backend, verdict)
        return Finding(emitter, PASSED)

    def script(self, backend: str) -> str:
        calls = tuple(map(tuple, self.calls))
        driver = _DRIVER.format(case=self.case, backend=backend, calls=calls)
        return f"{inspect.getsource(claims)}\n{self.source.removeprefix(HEADER)}\n{driver}"

    def _verdict(self, backend: str) -> Verdict:
        trial = claims.Trial(load(f"{PRELUDE}\n\n{self.source}")["program"], self.case, backend)
        verdict = Verdict(Outcome.SKIPPED)
        for number, calls in enumerate(trial.runs(self.calls), start=1):
            where = f"{self.case.transform}, call {number}"
            try:
                wrong = next((claim for claim in trial.claims(calls) if not claim.holds()), None)
            except claims.Rough:
                continue
            except Exception as error:
                found = unexpected(error)
                is_documented = any(words in found.detail for words in _REFUSALS)
                is_excused = found.outcome is Outcome.REFUSED and is_documented
                outcome = Outcome.EXCUSED if is_excused else found.outcome
                return Verdict(outcome, f"{where}: {found.detail}")
            if wrong:
                detail = f"{where}: {wrong.subject} is {wrong.actual}, not {wrong.expected}"
                return Verdict(Outcome.WRONG, detail)
            verdict = PASSED
        return verdict
