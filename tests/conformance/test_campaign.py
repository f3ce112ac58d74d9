"""The fuzzer names the stage at fault, and a campaign counts, saves and survives what it finds."""

import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from planted_faults import FAULTS, planted

from conformance.fuzz import __main__ as campaign
from conformance.fuzz import strategies
from conformance.fuzz.program import Program
from conformance.judge import Outcome
from conformance.source import load
from conformance.tolerance import EXACT
from emitters.c import spelling
from refcomp.ir import ops
from refcomp.ir.graph import rewrite
from refcomp.passes import simplify
from refcomp.schedule import schedule

SUM = Program(
    "def arguments(call):\n    return [np.arange(5.0) * call]\n\n\n"
    "def program(x):\n    return x + 2\n",
    EXACT,
    EXACT,
)


def subtracting(graph, *_):
    def rule(builder, node):
        is_sum = node.op == ops.Ufunc(np.add)
        return builder.add(ops.Ufunc(np.subtract), *node.operands) if is_sum else None

    return rewrite(graph, rule)


def named(name, function):
    return type(function)(function.__code__, function.__globals__, name)


@pytest.mark.parametrize(
    "module, name",
    [(simplify, "fold_constants"), (simplify, "join_views"), (schedule, "split_reductions")],
)
def test_a_failure_names_the_pass_at_fault(monkeypatch, module, name):
    monkeypatch.setattr(module, name, named(name, subtracting))
    finding = SUM.check("c")
    assert (finding.stage, finding.verdict.outcome) == (name, Outcome.WRONG)


def test_a_failure_that_no_pass_shares_is_the_emitters(monkeypatch):
    monkeypatch.setattr(spelling.Spelling, "apply", lambda self, op, dtypes, values: values[0])
    assert "the c emitter, wrong" in str(SUM.check("c"))


def test_every_pass_finds_a_fault_that_a_later_pass_hides(monkeypatch):
    seen = []
    monkeypatch.setattr(simplify, "fold_constants", lambda g: seen.append(g) or subtracting(g))
    monkeypatch.setattr(simplify, "join_views", lambda graph: seen[-1])
    assert SUM.check("numpy").verdict.passed
    assert SUM.check("numpy", every_pass=True).verdict.outcome is Outcome.WRONG


def drawn(strategy, count):
    found = []

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def draw(program):
        found.append(program)

    draw()
    return found


@pytest.mark.parametrize(
    "strategy, count",
    [
        (strategies.programs(1000), 12),
        (strategies.control_programs(1000, 100), 2),
        (strategies.transformed_programs(60, ["vjp"]), 1),
    ],
    ids=["straight", "control", "transformed"],
)
def test_the_graph_is_right_after_every_pass(strategy, count):
    for program in drawn(strategy, count):
        finding = program.check("c", every_pass=True)
        assert finding.verdict.is_allowed, f"{finding}{program}"


def test_sizes_strides_and_outside_state_change_between_calls():
    resized = restrided = outside = 0
    for program in drawn(strategies.programs(1000), 40):
        make = load(program.script("numpy").partition("import refcomp")[0])["arguments"]
        pairs = [(np.asarray(a), np.asarray(b)) for a, b in zip(make(1), make(3))]
        resized += any(a.shape != b.shape for a, b in pairs)
        restrided += any(a.flags.c_contiguous != b.flags.c_contiguous for a, b in pairs)
        outside += "outside." in program.source or "global_" in program.source
    assert min(resized, restrided, outside) >= 5


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_can_still_be_planted(name):
    assert FAULTS[name].wrong in planted(FAULTS[name])


def run_campaign(tmp_path, flags, start_up=""):
    """`start_up` runs first in every process."""
    (tmp_path / "sitecustomize.py").write_text(start_up)
    search = [str(tmp_path), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    return subprocess.run(
        [sys.executable, "-m", "conformance.fuzz", *f"--emitter numpy --seed 1 {flags}".split()],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )


def test_a_campaign_stops_after_its_count(tmp_path):
    done = run_campaign(tmp_path, "--programs 7 --jobs 2 --mix 1 0 0")
    assert done.returncode == 0, done.stderr
    assert "7 programs, the last 7 with no failure\n    straight: 7 passed" in done.stdout


def test_a_crash_is_a_finding_with_a_script_and_the_campaign_goes_on(tmp_path, run_python):
    crashing = "import os, conformance.fuzz.program as p\np.Program.check = lambda *_: os._exit(9)"
    done = run_campaign(tmp_path, "--programs 1 --mix 0 1 0 --save found", crashing)
    assert done.returncode == 1 and "control: 1 crashed" in done.stdout
    script = (tmp_path / "found" / "failure_1_1.py").read_text()
    assert "status 9" in script and "compiled (" in run_python(script)


@pytest.mark.parametrize("flags", ["--emitter none", "--minutes 0", "--mix 0 0 0", "--jobs -1"])
def test_bad_flags_get_a_clear_error(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        campaign.main(flags.split())
    assert "error: " in capsys.readouterr().err
