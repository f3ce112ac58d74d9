"""Every backend against the table, and against a short seeded run of the fuzzer."""

import pytest

from conformance.fuzz.campaign import fuzz
from conformance.judge import emitter_engine
from conformance.ops import check
from conformance.table import TABLE

# Programs, and their largest array. Triton's interpreter runs one block at a time, in Python.
BUDGETS = {"numpy": (200, 300_000), "c": (80, 300_000), "triton": (50, 5_000)}


@pytest.mark.parametrize("op", TABLE, ids=lambda op: op.code)
def test_op_matches_numpy(op, backend):
    verdict = check(op, emitter_engine(backend))
    assert verdict.passed, str(verdict)


def test_fuzzed_programs_match_numpy(backend):
    count, max_elements = BUDGETS[backend]
    findings = fuzz(lambda program: program.check(backend), count, max_elements=max_elements)
    for program, finding in findings:
        assert finding.verdict.passed, f"{finding}\n{program.script(finding.backend)}"


def test_a_programs_script_stands_alone(run_python):
    *_, (program, _) = fuzz(lambda program: program.check("numpy"), 10, shrink=False)
    script = program.script("numpy")
    assert "conformance" not in script
    assert "compiled 2" in run_python(script)
