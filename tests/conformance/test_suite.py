"""The suite's matrix, its reports, its errors, and its search for ops that have no entry."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import refcomp as rc
from conformance import __main__ as command
from conformance import coverage, plain
from conformance.dtypes import DTYPES
from conformance.judge import emitter_engine
from conformance.matrix import Matrix
from conformance.operands import arrays
from conformance.ops import DEGENERATE_LAYOUTS, LAYOUTS, Depth, Op, cases_of, check, check_cases
from conformance.suite import ENTRIES, SECTIONS
from refcomp.errors import UnsupportedError
from refcomp.ir import ops
from refcomp.numpy_api import by_example
from refcomp.numpy_api.traced import lowerings
from refcomp.transforms.derivatives import RULES


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs the command on plain NumPy, whose results `meddle(cases, results)` may change."""

    def run(meddle, *flags):
        def engine(function):
            return lambda cases: meddle(cases, function(cases))

        monkeypatch.setattr(command, "emitter_engine", lambda name, dynamic: engine)
        paths = [tmp_path / "matrix.json", tmp_path / "matrix.md"]
        reports = ["--json", str(paths[0]), "--markdown", str(paths[1])]
        status = command.main(["--emitter", "mine", *reports, *flags])
        texts = [path.read_text("utf-8") for path in paths]
        return status, capsys.readouterr().out, json.loads(texts[0]), texts[1]

    return run


def dtypes_in(cases):
    return {operands[0].dtype.name for operands in cases}


def marked(report, status):
    (entry,) = report["ops"]
    return {name for name, found in entry["dtypes"].items() if found == status}


def lacks_halves(cases, results):
    if dtypes_in(cases) & {"float16", "bfloat16"}:
        raise UnsupportedError("No halves.")
    return results


def test_each_dtype_gets_its_own_mark_in_each_report(run):
    def meddle(cases, results):
        if "uint8" in dtypes_in(cases):
            raise rc.RefcompError("Not today.")
        return [x + 1 if x.dtype == np.int16 else x for x in lacks_halves(cases, results)]

    status, text, report, markdown = run(meddle, "-k", "x * y + z")
    assert status == 1 and not report["passed"]
    assert marked(report, "failed") == {"int16", "uint8"}
    assert marked(report, "unsupported") == {"float16", "bfloat16"}
    assert report["sections"] == {"Operators": {"passed": 9, "failed": 2, "unsupported": 2}}
    assert "Not today." in report["ops"][0]["details"]["uint8"]
    marks = ". . u u . . F . . . . F .".split()
    assert [*marks, "0", *"x * y + z".split()] in map(str.split, text.splitlines())
    assert f"| `x * y + z` | 0 ulp | {' | '.join(marks)} |" in markdown


def test_what_is_declared_unsupported_does_not_fail_the_run(run):
    status, _, report, _ = run(lacks_halves, "-k", "x * y + z")
    assert status == 0 and report["totals"] == {"passed": 11, "failed": 0, "unsupported": 2}


def test_an_unsupported_case_does_not_hide_a_failure_in_its_dtype(run):
    def meddle(cases, results):
        if any(operands[0].size == 0 for operands in cases):
            raise UnsupportedError("No empty arrays.")
        return [None for _ in results]

    assert len(marked(run(meddle, "-k", "x * y + z")[2], "failed")) == len(DTYPES)


def test_a_batch_that_passes_is_one_call(run):
    calls = []
    run(lambda cases, results: calls.append(cases) or results, "-k", "x * y + z")
    assert sum(isinstance(cases, list) for cases in calls) == 1


def test_a_fault_that_needs_two_cases_in_one_program_fails(run):
    def meddle(cases, results):
        return results[::-1] if {"float64", "bool"} <= dtypes_in(cases) else results

    status, text, *_ = run(meddle, "-k", "x * y + z")
    assert status == 1 and "only in one program" in text


def test_every_dtype_for_which_numpy_raises_is_run():
    def engine(function):
        return lambda cases: None if dtypes_in(cases) == {"float16"} else function(cases)

    op = ENTRIES["x & y"]
    assert "no exception" in check_cases(op, cases_of(op, Depth.FULL), engine).detail


def test_the_reports_state_the_tolerance_and_keep_text_as_text(run):
    _, text, report, markdown = run(lambda _, results: results, "-k", "np.logaddexp2(x, y)")
    assert report["ops"][0]["tolerance"] == {"ulps": 4, "signed_zeros": True, "floor": 1}
    assert "4  np.logaddexp2(x, y)" in text and "| 4 ulp at 1 or more |" in markdown
    assert r"| `x \| y` |" in run(lambda _, results: results, "-k", "x | y")[3]
    assert "`` a`<b> c ``" in Matrix("a`<b>\nc", "full", False, [], []).as_markdown()


@pytest.mark.parametrize(
    "flags, mention",
    [
        ("--emitter nobody", "no back end called 'nobody'"),
        ("--emitter numpy --json {}/no/folder.json", "cannot write"),
        ("--emitter numpy --markdown {}", "cannot write"),
        ("--emitter numpy --json {}/kept --markdown {}/kept", "same file"),
        ("--emitter nobody --json {}/kept --markdown {}/new", "no back end"),
        ("--emitter numpy --no-table --fuzz 1 --json {}/kept", "are for the table"),
        ("--emitter numpy --jobs -1", "negative"),
        ("--emitter numpy --every 0", "positive"),
        ("--emitter numpy --device xpu", "is for --emitter triton"),
    ],
)
def test_a_run_that_cannot_be_made_says_so_at_once(flags, mention, tmp_path, capsys):
    (tmp_path / "kept").write_text("earlier")
    with pytest.raises(SystemExit, match="2"):
        command.main([flag.format(tmp_path) for flag in flags.split()])
    output, error = capsys.readouterr()
    assert not output and mention in error and error.count("\n") == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "earlier"}


def test_a_sample_takes_every_nth_entry(tmp_path):
    path = tmp_path / "matrix.json"
    assert command.main(f"--emitter numpy --depth quick --every 100 --json {path}".split()) == 0
    assert [op["op"] for op in json.loads(path.read_text())["ops"]] == list(ENTRIES)[::100]


def in_a_process(*flags, folder="", **variables):
    search = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), str(folder)]))
    environment = os.environ | {"PYTHONPATH": search} | variables
    line = [sys.executable, "-m", "conformance", *flags]
    return subprocess.run(line, env=environment, capture_output=True, text=True)


def test_triton_without_a_gpu_says_how_to_go_on():
    pytest.importorskip("triton")
    done = in_a_process("--emitter", "triton", TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "TRITON_INTERPRET=1" in done.stderr and done.stderr.count("\n") == 1


DYING_EMITTER = """
import os
from emitters import numpy as oracle

DEVICES = oracle.DEVICES

def emit(graph, options):
    if any(value.dtype == "int16" for value in graph.inputs):
        os._exit(3)
    return oracle.emit(graph, options)
"""


def test_the_death_of_an_emitters_process_fails_only_its_dtype(tmp_path):
    (tmp_path / "dying.py").write_text(DYING_EMITTER)
    (info := tmp_path / "dying-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: dying\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[refcomp.emitters]\ndying = dying\n")
    flags = "--emitter dying --jobs 2 --depth quick -k np.subtract.outer --json".split()
    done = in_a_process(*flags, tmp_path / "matrix.json", folder=tmp_path)
    assert done.returncode == 1 and "the process died" in done.stdout, done.stderr
    report = json.loads((tmp_path / "matrix.json").read_text())
    assert report["ops"][0]["dtypes"] == {"float32": "passed", "int16": "failed"}


def test_no_entry_is_lost_or_only_raises_by_mistake():
    assert len(ENTRIES) == sum(map(len, SECTIONS.values()))
    for op in ENTRIES.values():
        errors = (case.trial.error for case in cases_of(op, Depth.FULL) if case.values[0].size)
        meant = IndexError | OverflowError | ValueError | None
        assert any(isinstance(error, meant) for error in errors), op.label


def test_the_depths_reach_every_layout():
    op, layouts = ENTRIES["x.sum()"], {*LAYOUTS, *DEGENERATE_LAYOUTS}
    assert {case.layout for case in cases_of(op, Depth.FULL)} == layouts
    pairs = {(case.dtype, case.layout) for case in cases_of(op, Depth.EXHAUSTIVE)}
    assert len(pairs) == len(op.dtypes) * len(layouts)


def test_finite_differences_are_as_good_as_the_tolerance_needs():
    x = np.linspace(0.25, 0.8, 9)
    slope = plain.grad(lambda x: np.log(x).sum())(x)
    np.testing.assert_array_max_ulp(slope, 1 / x, 8)


def test_a_derivative_that_is_slightly_wrong_fails(monkeypatch):
    op = ENTRIES["vjp and jvp of np.sin(x) + np.cos(y) + np.tan(x * y)"]
    monkeypatch.setitem(RULES, np.sin, (lambda g, p: g * p(0).call(np.cos) * 1.0001,))
    assert not check(op, emitter_engine("numpy")).is_allowed


def test_an_op_with_no_entry_fails_the_suite(monkeypatch, run):
    """One test, since it has to trace the whole table."""
    assert coverage.missing(ENTRIES.values()) == []
    without = [op for op in ENTRIES.values() if "np.gcd" not in op.code]
    assert coverage.missing(without) == ["np.gcd"]

    @dataclass(frozen=True)
    class Novel(ops.Copy):
        pass

    monkeypatch.setattr(Novel, "__module__", "refcomp.ir.ops.novel")
    monkeypatch.setitem(lowerings, np.polyval, lambda recorder, a: a)
    monkeypatch.setattr(by_example, "COMBINERS", by_example.COMBINERS | {np.gcd})
    monkeypatch.setattr(ops.reductions, "COMBINERS", by_example.COMBINERS)
    monkeypatch.setattr(command.command, "SECTIONS", {"Operators": [ENTRIES["x + y"]]})
    status, text, report, markdown = run(lambda _, results: results)
    assert status == 1 and report["totals"]["failed"] == 0
    assert {"np.polyval", "np.gcd.reduce", "the primitive Novel"} <= set(report["missing"])
    assert "no entry for np.polyval" in text and "no entry for `np.polyval`" in markdown


def test_only_what_an_entry_itself_runs_is_covered():
    def used(code):
        return coverage.used_by(Op(code, arrays((3, 4))))

    assert {"np.ptp", "the primitive Reduce"} <= used("np.ptp(x)")
    assert "np.subtract" not in used("np.ptp(x)")
    assert "np.tanh" not in used("np.tanh(x) if x.ndim > 5 else x")
