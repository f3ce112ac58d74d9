"""Derivatives against finite differences and `rc.vmap` against a loop, and that faults show."""

from collections import Counter

import numpy as np
import pytest

from conformance import __main__ as command
from conformance.fuzz.control import reduction
from conformance.fuzz.transforms.campaign import fuzz
from conformance.fuzz.transforms.claims import Rough, along
from conformance.judge import Outcome
from refcomp.transforms import derivatives
from refcomp.transforms.vmap_rules import Batch

# Programs, and the lines that one call may execute.
BUDGETS = {"numpy": (15, 600), "c": (4, 60), "triton": (4, 60)}


def test_fuzzed_transforms_match_differences_and_loops(backend):
    count, max_lines = BUDGETS[backend]
    outcomes = Counter()
    for program, finding in fuzz(backend, count, max_lines=max_lines):
        assert finding.verdict.is_allowed, f"{finding}\n{program.script(finding.backend)}"
        outcomes[finding.verdict.outcome] += 1
    assert outcomes[Outcome.PASSED] >= count - 1 - count // 20


def first_wrong(transform, shrink=False):
    findings = fuzz("numpy", 40, transforms=[transform], shrink=shrink)
    return next(program for program, found in findings if found.verdict.outcome is Outcome.WRONG)


@pytest.fixture
def wrong_sine(monkeypatch, tmp_path):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(derivatives.RULES, np.sin, (lambda g, p: g * p(0).call(np.cos) * 1.001,))


@pytest.mark.parametrize("transform", ["grad", "vjp", "jvp", "jvp-grad", "vmap-grad", "grad-vmap"])
def test_a_derivative_that_is_wrong_by_a_thousandth_is_caught(wrong_sine, transform):
    assert first_wrong(transform)


def test_a_batching_rule_that_takes_the_first_examples_index_is_caught(monkeypatch, tmp_path):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    examples = Batch.examples
    monkeypatch.setattr(Batch, "examples", lambda self, rank: examples(self, rank) * 0)
    assert first_wrong("vmap")


def test_a_failure_is_reduced_to_a_script_that_stands_alone(wrong_sine, monkeypatch, run_python):
    monkeypatch.setattr(reduction, "SECONDS", 2)
    drawn, reduced = first_wrong("jvp"), first_wrong("jvp", shrink=True)
    assert len(reduced.calls) < len(drawn.calls) or len(reduced.source) < len(drawn.source)
    script = reduced.script("numpy")
    assert "conformance" not in script
    # The new process has the right derivative.
    output = run_python(script)
    assert "right Claim" in output and "WRONG" not in output


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("point", [0.0, 1e-6, -1e-5])
@pytest.mark.parametrize("function", [np.abs, np.sign])
def test_differences_are_not_believed_at_or_near_a_kink(function, point, order):
    with pytest.raises(Rough):
        along(lambda x: [function(x)], [point], [1.0], order)


def test_the_command_counts_transformed_programs(capsys):
    assert command.main("--emitter numpy --no-table --transforms 1 --transform jvp".split()) == 0
    assert "1 transformed programs: 1 passed" in capsys.readouterr().out
