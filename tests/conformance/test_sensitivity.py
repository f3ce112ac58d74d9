"""The table and the fuzzer catch faulty engines, and pass one that only takes allowed liberties."""

import linecache
import re
import subprocess
import sys
import types

import numpy as np
import pytest

from conformance import __main__ as command
from conformance.dtypes import is_float, wider
from conformance.fuzz import stages
from conformance.fuzz.campaign import fuzz
from conformance.fuzz.control import campaign as control
from conformance.fuzz.program import Finding
from conformance.judge import Outcome, emitter_engine
from conformance.ops import check
from conformance.source import load
from conformance.table import TABLE
from refcomp.capture.symbols import Symbols

OUTSIDE = ("outside", "global_")  # the state that fuzzed programs read


def rewriting(*substitutions, **replacements):
    """An engine that edits the function's source, and replaces some of NumPy's functions."""

    def engine(function):
        source = "".join(linecache.getlines(function.__code__.co_filename))
        for pattern, replacement in substitutions:
            source = re.sub(pattern, replacement, source)
        namespace = load(source)
        namespace["np"] = types.SimpleNamespace(**vars(np) | replacements)

        def rewritten(*arguments):
            state = (name for name in function.__globals__ if name.startswith(OUTSIDE))
            namespace.update({name: function.__globals__[name] for name in state})
            return namespace[function.__name__](*arguments)

        return rewritten

    return engine


def in_higher_precision(function, drift=0):
    """Round once at the end, move `drift` ulp away, and give sums' zeros the other sign."""

    def replacement(*operands, **options):
        result = function(*operands, **options)
        if not is_float(result.dtype):
            return result
        widened = [
            operand.astype(result.dtype if drift else operand.dtype).astype(wider(result.dtype))
            if isinstance(operand, np.ndarray | np.generic)
            else operand
            for operand in operands
        ]
        values = np.asarray(function(*widened, **options)).astype(result.dtype)
        for _ in range(drift):
            moved = np.nextafter(values, np.zeros_like(values))
            values = np.where(np.isfinite(values), moved, values) if values.all() else values
        values = values if drift else np.where(values == 0, -values, values)
        if not isinstance(result, np.ndarray):
            return values[()]
        # In place, since the layout decides whether a later reshape is a view.
        result[...] = values
        return result

    return replacement


SUMS = ("sum", "mean", "var", "std", "cumsum", "max", "min", "matmul", "dot")
liberal = rewriting(
    (rf"\b(\w\d*)\.({'|'.join(SUMS)})\(", r"np.\2(\1, "),
    (r"(?<![.\w])(\w\d*) @ (\w\d*(\.T)?)(?=,|\n)", r"np.matmul(\1, \2)"),
    **{name: in_higher_precision(getattr(np, name)) for name in SUMS},
    **{name: in_higher_precision(getattr(np, name), 3) for name in ("exp", "tanh", "sin", "cos")},
)


def findings(engine, count, **options):
    return fuzz(lambda program: Finding("fake", program.judge(engine)), count, **options)


def test_the_table_allows_what_a_compiler_may_change():
    assert not {op.code: str(found) for op in TABLE if not (found := check(op, liberal)).passed}


def test_the_fuzzer_allows_what_a_compiler_may_change():
    for program, finding in findings(liberal, 250, shrink=False):
        assert finding.verdict.passed, f"{finding}{program}"


def running_sum(x):
    return np.cumsum(x)[-1] if x.size else x.sum()


TABLE_FAULTS = {
    "x % y": rewriting(("x % y", "np.fmod(x, y)")),
    "np.maximum(x, y)": rewriting(maximum=np.fmax),
    "np.rint(x)": rewriting(
        rint=lambda x: np.where(np.fabs(x) == 2.5, np.ceil(np.fabs(x)), np.rint(x))
    ),
    "-x": rewriting(("-x", "np.zeros_like(x) - x")),
    "np.expm1(x)": rewriting(expm1=lambda x: np.exp(x) - np.ones((), np.exp(x).dtype)),
    "np.exp(x)": rewriting(exp=in_higher_precision(np.exp, drift=6)),
    "x.sum()": rewriting((r"x\.sum\(\)", "np.sum(x)"), sum=running_sum),
    "x.var(1)": rewriting((r"x\.var\(1\)", "(x * x).mean(1) - x.mean(1) ** 2")),
    "x[z, 0]": rewriting((r"x\[z, 0\]", "x[z % 5, 0]")),
    "np.add.at(x, z, y); x": rewriting((r"np\.add\.at\(x, z, y\)", "x[z] += y")),
}


@pytest.mark.parametrize("code", TABLE_FAULTS)
def test_the_table_catches_a_fault(code):
    (op,) = (op for op in TABLE if op.code == code)
    assert check(op, TABLE_FAULTS[code]).outcome is Outcome.WRONG


def on_copies(function):
    return lambda *arguments: function(*(np.copy(a) if np.ndim(a) else a for a in arguments))


def truncating(function):
    """Loses the last element of long arguments, as a wrong split among threads would."""

    def compiled(*arguments):
        for argument in arguments:
            if np.size(argument) > 40_000 and argument.flags.writeable:
                argument.flat[-1] = 0
        return function(*arguments)

    return compiled


PROGRAM_FAULTS = {
    "lost write": on_copies,
    "long axis": truncating,
    "reshape copies": rewriting((r"(v\d+ = \w+\.reshape\(.*\))", r"\1.copy()")),
    "out ignored": rewriting((r", out=\w+", "")),
    "unchecked index": rewriting((r"unused = .*", "pass")),
    "duplicates lost": rewriting((r"np\.add\.at\((\w+), (.*), (\w+)\)", r"\1[\2] += \3")),
    "short loop": rewriting((r"range\(1, ", "range(2, ")),
}


@pytest.mark.parametrize("engine", PROGRAM_FAULTS.values(), ids=PROGRAM_FAULTS)
def test_the_fuzzer_catches_a_fault(engine):
    outcomes = (finding.verdict.outcome for _, finding in findings(engine, 500, shrink=False))
    assert Outcome.WRONG in outcomes


def test_a_failure_shrinks_to_a_few_lines():
    results = findings(PROGRAM_FAULTS["out ignored"], 200, max_elements=100)
    program = next(program for program, finding in results if not finding.verdict.passed)
    assert program.source.partition("def program")[2].count("\n") <= 5, program


def test_the_same_seed_draws_the_same_programs():
    def draw(seed):
        return [program for program, _ in findings(liberal, 30, seed=seed, max_elements=100)]

    assert draw(1) == draw(1) != draw(2)


def control_findings(engine, count, *families, **options):
    def check(program):
        return Finding("fake", program.judge(engine))

    return control.fuzz(check, count, max_elements=2_000, families=families, **options)


def test_the_control_fuzzer_allows_what_a_compiler_may_change():
    def backwards(x, axis=None, dtype=None):
        total = np.flip(x, axis).sum(axis, np.float64).astype(dtype)
        return np.where(total == 0, -total, total)[()]

    engine = rewriting((r"(?<![.\w])([rv]\d+|[xyzw])\.sum\(", r"np.sum(\1, "), sum=backwards)
    for program, finding in control_findings(engine, 30, "mixed", shrink=False):
        assert finding.verdict.passed, f"{finding}{program}"


def keeping_first(position):
    """Goes on with the first call's value of an argument, as a missing guard would."""

    def engine(function):
        first = {}

        def compiled(*arguments):
            arguments = list(arguments)
            arguments[position] = first.setdefault(position, arguments[position])
            return function(*arguments)

        return compiled

    return engine


def undoing_writes_on_error(function):
    def compiled(*arguments):
        saved = [(a, a.copy()) for a in arguments if isinstance(a, np.ndarray)]
        try:
            return function(*arguments)
        except IndexError:
            for array, contents in saved:
                array[...] = contents
            raise

    return compiled


CONTROL_FAULTS = {
    "stale int": ("sizes", keeping_first(-1)),
    "stale size": ("sizes", rewriting((r"np\.arange\(n,", "np.arange(max(n, 2),"))),
    "write lost to an error": ("values", undoing_writes_on_error),
    "mask inverted": ("values", rewriting((r"(\[\w+) > 0\]", r"\1 <= 0]"))),
    "continue breaks": ("python", rewriting((r"\bcontinue\b", "break"))),
    "early return ignored": ("python", rewriting((r"( {8})return .*", r"\1pass"))),
    "long loop cut short": ("python", rewriting((r"range\(3[34]\)", "range(32)"))),
    "swap in sequence": ("carries", rewriting((r"(\w+), (\w+) = \2, \1\n", r"\1 = \2\n"))),
    "copy elided": ("carries", rewriting((r"(?m)(= v\d+)\.copy\(\)$", r"\1"))),
    "reverse ignored": ("higher-order", rewriting(("reverse=True", "reverse=False"))),
    "operands commuted": ("higher-order", rewriting(("lambda p, q", "lambda q, p"))),
    "first turn skipped": ("higher-order", rewriting((r"fori_loop\(0,", "fori_loop(1,"))),
}


@pytest.mark.parametrize("family, engine", CONTROL_FAULTS.values(), ids=CONTROL_FAULTS)
def test_the_control_fuzzer_catches_a_fault(family, engine):
    results = control_findings(engine, 300, family, shrink=False)
    assert any(not finding.verdict.is_allowed for _, finding in results)


def test_the_control_fuzzer_catches_a_guard_that_the_compiler_leaves_out(monkeypatch):
    monkeypatch.setattr(Symbols, "guard", lambda *arguments: None)
    results = control_findings(emitter_engine("numpy", True), 100, "sizes", shrink=False)
    assert Outcome.WRONG in (finding.verdict.outcome for _, finding in results)


def test_the_resized_table_catches_a_fault_at_one_size():
    (op,) = (op for op in TABLE if op.code == "np.mean(x)")
    faulty = rewriting(mean=lambda x: np.mean(x[..., :-1] if x.shape[-1:] == (4,) else x))
    assert check(op, faulty).passed
    assert check(op, faulty, resizes=True).outcome is Outcome.WRONG


def test_a_control_failure_is_reduced_to_one_call_and_half_its_text():
    family, engine = CONTROL_FAULTS["reverse ignored"]

    def first_failure(shrink):
        results = control_findings(engine, 100, family, shrink=shrink)
        program = next(program for program, finding in results if not finding.verdict.passed)
        return program.calls, program.source.partition("def program")[2]

    (_, drawn), (calls, reduced) = first_failure(shrink=False), first_failure(shrink=True)
    assert len(calls) == 1
    assert len(reduced) < len(drawn) / 2, reduced


def test_the_command_names_the_stage_and_goes_on(monkeypatch, capsys):
    def wrong(emitter):
        return stages.Stage("my stage", emitter, lambda function, **_: lambda *arguments: None)

    monkeypatch.setattr(stages, "emitted", wrong)
    assert command.main("--emitter numpy -k arctan --fuzz 3 --no-shrink".split()) == 1
    output = capsys.readouterr().out
    assert output.count("In my stage, wrong") == 3
    assert "3 ops: 3 passed" in output and "3 programs: 0 passed, 3 wrong" in output


def test_selecting_no_op_is_an_error():
    with pytest.raises(SystemExit, match="2"):
        command.main(["--emitter", "numpy", "-k", "no such op"])


def test_the_table_does_not_need_hypothesis():
    script = "import sys; sys.modules['hypothesis'] = None; import conformance.__main__"
    subprocess.run([sys.executable, "-c", script], check=True)
