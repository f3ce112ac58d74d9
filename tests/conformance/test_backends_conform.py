"""Every backend against the table, and against a short seeded run of the fuzzer."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from conformance.fuzz.campaign import fuzz
from conformance.fuzz.control import campaign as control
from conformance.judge import Call, Outcome, emitter_engine, judge
from conformance.ops import check
from conformance.suite import ENTRIES, SECTIONS
from conformance.table import TABLE

# Programs, and their largest array. Triton's interpreter runs one block at a time, in Python.
BUDGETS = {"numpy": (200, 300_000), "c": (80, 300_000), "triton": (50, 5_000)}
# With symbolic sizes: one op in so many, straight-line programs, and programs with control flow.
DYNAMIC_BUDGETS = {"numpy": (5, 40, 36), "c": (70, 8, 8), "triton": (100, 5, 6)}
# These are slow, and the emitters see only ops that other entries have, so they take turns.
GRADIENTS = SECTIONS["Gradients"]
TURNS = {"numpy": GRADIENTS, "c": GRADIENTS[::2], "triton": GRADIENTS[1::2]}


@pytest.mark.parametrize("label", [label for label, op in ENTRIES.items() if op not in GRADIENTS])
def test_op_matches_numpy(label, backend):
    verdict = check(op := ENTRIES[label], emitter_engine(backend, op.symbolic or None))
    assert verdict.passed, str(verdict)


def test_gradients_match_finite_differences_and_closed_forms(backend):
    verdicts = {op.label: check(op, emitter_engine(backend)) for op in TURNS[backend]}
    assert not {label: str(verdict) for label, verdict in verdicts.items() if not verdict.passed}


@pytest.mark.parametrize("offsets", [(8, 1, 0), (0, 1, 8)])
def test_arguments_may_overlap_in_some_calls_only(backend, offsets):
    def step(x, y):
        x += 1
        return x * y

    def arguments(offset):
        memory = np.arange(16.0)
        return memory[:8], memory[offset : offset + 8]

    calls = [Call(functools.partial(arguments, offset)) for offset in offsets]
    verdict = judge(step, calls, emitter_engine(backend))
    assert verdict.passed, str(verdict)


def test_fuzzed_programs_match_numpy(backend):
    count, max_elements = BUDGETS[backend]
    findings = fuzz(lambda program: program.check(backend), count, max_elements=max_elements)
    for program, finding in findings:
        assert finding.verdict.passed, f"{finding}\n{program.script(finding.backend)}"


def test_ops_match_numpy_as_their_sizes_change(backend):
    for op in TABLE[:: DYNAMIC_BUDGETS[backend][0]]:
        verdict = check(op, emitter_engine(backend, dynamic=True), resizes=True)
        assert verdict.passed, f"{op.code}: {verdict}"


def test_fuzzed_programs_match_numpy_with_symbolic_sizes(backend):
    def judged(program):
        return replace(program, dynamic=True).check(backend)

    count, max_elements = DYNAMIC_BUDGETS[backend][1], BUDGETS[backend][1]
    for program, finding in fuzz(judged, count, seed=1, max_elements=max_elements):
        assert finding.verdict.passed, f"{finding}{program}"


def test_fuzzed_control_flow_matches_numpy_and_is_seldom_refused(backend):
    count, max_elements = DYNAMIC_BUDGETS[backend][2], BUDGETS[backend][1]
    max_lines = 150 if backend == "triton" else control.DEFAULT_MAX_LINES
    outcomes = []
    for program, finding in control.fuzz(
        lambda program: program.check(backend), count, 0, max_elements, max_lines
    ):
        assert finding.verdict.is_allowed, f"{finding}\n{program.script(finding.backend)}"
        outcomes.append(finding.verdict.outcome)
    assert outcomes.count(Outcome.EXCUSED) <= 1 + count // 20


def test_a_control_programs_script_stands_alone(run_python):
    *_, (program, _) = control.fuzz(lambda program: program.check("numpy"), 3, shrink=False)
    script = program.script("numpy")
    assert "conformance" not in script
    assert run_python(script).count("compiled (") == len(program.calls)


def test_a_programs_script_stands_alone(run_python):
    *_, (program, _) = fuzz(lambda program: program.check("numpy"), 10, shrink=False)
    script = program.script("numpy")
    assert "conformance" not in script
    assert "compiled 2" in run_python(script)
