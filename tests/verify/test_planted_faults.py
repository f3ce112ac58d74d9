"""A fault planted in the compiler is caught, put on the right line, and reduced to a script."""

import dataclasses
import errno
import functools
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import refcomp as rc
from emitters import numpy as oracle
from refcomp.capture.outside import Outside
from refcomp.emitter import find_emitter
from refcomp.ir import ops
from refcomp.ir.graph import map_subgraphs, rewrite
from refcomp.numpy_api.traced import lowerings
from refcomp.passes import functionalize, simplify
from refcomp.verify import reduction
from refcomp.verify.function import Verified


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def replacing(ufunc, other):
    """A faulty pass, in which one ufunc becomes another."""

    def faulty(graph):
        def rule(builder, node):
            if node.op == ops.Ufunc(ufunc):
                return builder.add(ops.Ufunc(other), *node.operands)

        return rewrite(map_subgraphs(graph, faulty), rule)

    return faulty


@pytest.fixture
def plant(monkeypatch):
    """Has a back end change each graph before it generates code."""

    def plant(change, backend="numpy"):
        emitter = find_emitter(backend)
        emit = emitter.emit
        monkeypatch.setattr(emitter, "emit", lambda graph, options: emit(change(graph), options))

    return plant


@pytest.fixture
def corrupt(monkeypatch):
    """Has the numpy back end pass the results of one op through a function."""

    def corrupt(name, change):
        evaluate = oracle._evaluate

        def faulty(node, *rest):
            results = evaluate(node, *rest)
            return [change(np.array(results[0]))] if node.op.name == name else results

        monkeypatch.setattr(oracle, "_evaluate", faulty)

    return corrupt


@pytest.fixture
def caught(tmp_path):
    def caught(function, *args, backend="numpy", **kwargs):
        if not isinstance(function, Verified):
            function = rc.compile(function, backend=backend, verify=tmp_path)
        with pytest.raises(rc.VerificationError) as raised:
            function(*args, **kwargs)
        return raised.value

    return caught


def fails_until_fixed(error, monkeypatch):
    """The text of the script."""
    assert str(error.script) in str(error)
    with pytest.raises(rc.VerificationError):
        runpy.run_path(str(error.script))
    monkeypatch.undo()
    runpy.run_path(str(error.script))
    return error.script.read_text()


def wrap(k, size):
    shifted = k - 5
    return shifted % size


def lookup(table, k):
    scale = np.tanh(table).sum()
    places = wrap(k, 7)
    table *= 2
    return places * scale, table.max()


def test_cs_remainder_in_a_helper(plant, caught, monkeypatch):
    plant(replacing(np.remainder, np.fmod))
    table = normal(7)
    error = caught(lookup, table, np.arange(1000))
    assert (error.location.function, error.location.text) == ("wrap", "return shifted % size")
    assert f"{__file__}:{wrap.__code__.co_firstlineno + 2}" in str(error)
    assert "at [0] (5 of 1000 elements differ): -5, but 2 in the oracle" in str(error)
    assert "numpy back end" in error.stage and "left as NumPy leaves them" in str(error)
    np.testing.assert_array_equal(table, 2 * normal(7))
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    text = fails_until_fixed(error, monkeypatch)
    assert "np.array([0], np.int64)" in text and "lookup" not in text


def test_statements_that_the_fault_does_not_need_are_cut(plant, caught, monkeypatch):
    def busy(x, k):
        scale = np.tanh(x).sum()
        for _ in range(3):
            x *= 2
        places = (k * 2 - 9) % 7
        return {"places": places * scale, "peak": x.max()}

    plant(replacing(np.remainder, np.fmod))
    text = fails_until_fixed(caught(busy, normal(99), np.arange(99)), monkeypatch)
    assert "% 7" in text and not any(word in text for word in ("tanh", "range", "peak", "data"))


def test_a_fault_in_the_c_back_end_inside_a_loop(plant, caught, monkeypatch):
    def countdown(k):
        total = k * 0
        while k.max() > 0:
            k = k - 1
            total += k % 3
        return total

    plant(replacing(np.remainder, np.fmod), "c")
    monkeypatch.setattr(reduction, "REDUCTION_SECONDS", 0)
    error = caught(countdown, np.array([2, 9]), backend="c")
    assert error.location.text == "total += k % 3" and "in turn 3" in str(error)
    assert "c back end" in error.stage and "as far as 0 seconds allowed" in str(error)
    fails_until_fixed(error, monkeypatch)


def layer(x, w):
    hidden = x @ w
    e = np.exp(hidden - hidden.max(axis=1, keepdims=True))
    total = e.sum(axis=1, keepdims=True)
    return e / total


def one_element(x):
    x.flat[x.size // 2] *= np.float32(1.0001)
    return x


def wrong_tail(x):
    x[..., x.shape[-1] // 8 * 8 :] *= 1 + (x.shape[-1] > 8)
    return x


@pytest.mark.parametrize(
    "name, change, line",
    [
        ("matmul", lambda x: x * np.float32(1.0001), "hidden = x @ w"),
        ("exp", one_element, "e = np.exp("),
        ("exp", wrong_tail, "e = np.exp("),
        ("reduce", lambda x: x * np.float32(1.0001), "e = np.exp("),
    ],
)
def test_a_small_fault_among_roundings(corrupt, caught, monkeypatch, name, change, line):
    corrupt(name, change)
    monkeypatch.setattr(reduction, "REDUCTION_SECONDS", 0)
    assert caught(layer, normal(40, 16), normal(16, 67) / 4).location.text.startswith(line)


def test_a_long_sum_is_held_to_more_than_numpys_own_accuracy(corrupt, caught, monkeypatch):
    corrupt("reduce", lambda x: x * np.float32(1.0001))
    monkeypatch.setattr(reduction, "REDUCTION_SECONDS", 0)
    assert "back end" in caught(lambda x: x.sum(0), np.full((29_999, 2), 0.1, np.float32)).stage


def test_arrays_shrink_only_as_far_as_the_fault_survives(corrupt, caught, monkeypatch):
    corrupt("exp", wrong_tail)
    error = caught(lambda x: np.exp(x) + 1, normal(30, 1003))
    fails_until_fixed(error, monkeypatch)
    arrays = [x for x in runpy.run_path(str(error.script)).values() if isinstance(x, np.ndarray)]
    assert [x.shape for x in arrays] == [(1, 9)]


class Counter:
    def __init__(self):
        self.memory = np.zeros(200)
        self.even, self.low = self.memory[::2], self.memory[:100]

    @property
    def step(self):
        return 2.0

    def __call__(self, x):
        y = x + self.low
        self.even[1:] += self.step
        return y


def without_effects(graph):
    return dataclasses.replace(graph, nodes=tuple(n for n in graph.nodes if not n.op.has_effect))


def test_a_lost_write_to_an_attribute(plant, caught, monkeypatch):
    plant(without_effects)
    error = caught(counter := Counter(), np.ones(100))
    assert error.location.text == "self.even[1:] += self.step"
    assert counter.memory.sum() == 2 * 99
    assert "self.low" not in fails_until_fixed(error, monkeypatch)


def test_a_dropped_guard(caught, monkeypatch, tmp_path):
    settings = {"mode": "double"}

    @rc.compile(backend="numpy", verify=tmp_path)
    def scale(x):
        y = x + 1
        z = y * (2 if settings["mode"] == "double" else 3)
        return z - 1

    monkeypatch.setattr(Outside, "guard_value", lambda *_: None)
    scale(np.ones(50))
    settings["mode"] = "triple"
    error = caught(scale, np.ones(50))
    assert "guard" in error.stage and error.location.text.startswith("z = y *")
    assert "4.0, but 6.0 in NumPy" in str(error)
    assert fails_until_fixed(error, monkeypatch).count("\ncompiled(") == 2


def test_a_fault_in_capture(caught, monkeypatch):
    monkeypatch.setitem(lowerings, np.remainder, lowerings[np.fmod])
    error = caught(lookup, normal(7), np.arange(20))
    assert (error.stage, error.location.text) == ("capture", "return shifted % size")
    assert "tanh" not in fails_until_fixed(error, monkeypatch)


def test_a_fault_in_functionalization(caught, monkeypatch):
    monkeypatch.setattr(functionalize._Memory, "commit", lambda self: None)
    error = caught(lookup, normal(7), np.arange(20))
    assert (error.stage, error.location.text) == ("functionalization", "table *= 2")


def test_a_fault_under_a_gradient(plant, caught, monkeypatch):
    def loss(w):
        wave = np.sin(w)
        return wave.sum()

    plant(replacing(np.cos, np.sin))
    error = caught(lambda w: w - rc.grad(loss)(w), normal(9))
    assert "back end" in error.stage and error.location.text == "wave = np.sin(w)"
    assert "rc.grad" in fails_until_fixed(error, monkeypatch)


def test_a_helper_under_a_gradient_is_reduced_alone(plant, caught, monkeypatch):
    def loss(w, k):
        return (w * wrap(k, 7)).sum()

    plant(replacing(np.remainder, np.fmod))
    error = caught(rc.grad(loss), normal(9), np.arange(9))
    assert "loss" not in fails_until_fixed(error, monkeypatch)


def test_a_fault_in_a_pass(caught, monkeypatch):
    monkeypatch.setattr(simplify, "merge_equal_nodes", replacing(np.remainder, np.fmod))
    error = caught(wrap, np.arange(9), 7)
    assert (error.stage, error.location.text) == ("simplification", "return shifted % size")


def test_a_fault_that_needs_fusion_names_no_line(plant, caught, monkeypatch):
    faulty = replacing(np.remainder, np.fmod)
    plant(lambda graph: faulty(graph) if len(graph.outputs) == 1 else graph)
    error = caught(wrap, np.arange(9), 7)
    assert error.location is None and "vanishes" in str(error)
    fails_until_fixed(error, monkeypatch)


def test_a_check_that_rounding_could_fail_excuses_no_result(corrupt, caught):
    def tight(x):
        rc.check(np.exp(x).max() <= 1)
        return x + 1

    corrupt("add", lambda x: x + 1)
    assert caught(tight, np.zeros(3)).location.text == "return x + 1"


def test_reduction_survives_an_edit_that_makes_a_loop_endless(plant, caught, monkeypatch):
    def descend(k):
        while k.min() > -2:
            k = k - 1
        return k % 3

    plant(replacing(np.remainder, np.fmod))
    monkeypatch.setattr(reduction, "PLAIN_SECONDS", 0.1)
    fails_until_fixed(caught(descend, np.array([1])), monkeypatch)


def test_a_missing_exception(plant, caught, monkeypatch):
    def checked(x):
        y = x + 1
        rc.check(y.min() > 5)
        return y

    plant(without_effects)
    error = caught(checked, np.ones(3))
    assert "returns, but raises AssertionError" in str(error)
    assert error.location.text.startswith("rc.check")
    fails_until_fixed(error, monkeypatch)


@pytest.mark.parametrize(
    "change, complaint",
    [
        (lambda x: x.astype(np.float64), "float64[3], but float32[3]"),
        (lambda x: x[:2], "float32[2], but float32[3]"),
        (lambda x: -x, "-0.0, but 0.0"),
        (lambda x: x.tolist(), "The type of result"),
    ],
)
def test_the_form_of_a_result_is_compared(caught, monkeypatch, change, complaint):
    run = oracle.run
    monkeypatch.setattr(oracle, "run", lambda *given: list(map(change, run(*given))))
    assert complaint in str(caught(lambda x: x * 2, np.zeros(3, np.float32)))


def test_a_function_without_source_gives_a_report(plant, caught):
    plant(replacing(np.remainder, np.fmod))
    error = caught(eval("lambda k: k % 3"), np.array([-1]))
    assert error.script is None and "no source" in str(error) and error.location.line == 1


def test_a_folder_that_takes_no_script_gives_a_report(plant, caught, monkeypatch, tmp_path):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    plant(replacing(np.remainder, np.fmod))
    (taken := tmp_path / "reduced.py").write_text("mine")
    compiled = functools.partial(rc.compile, wrap, backend="numpy")
    assert "could not be written" in str(caught(compiled(verify=taken), np.arange(3), 7))
    with monkeypatch.context() as disk:
        disk.setattr(Path, "write_text", full)
        assert "No space left" in str(caught(wrap, np.arange(3), 7))
    assert list(tmp_path.iterdir()) == [taken]
    scripts = {caught(wrap, np.arange(3), 7).script for _ in range(2)}
    assert len(scripts) == 2 and taken.read_text() == "mine"
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "cache"))
    assert tmp_path / "cache" in caught(compiled(verify=True), np.arange(3), 7).script.parents


@pytest.mark.gpu
def test_a_fault_on_the_gpu(plant, caught, monkeypatch):
    plant(replacing(np.remainder, np.fmod), "triton")
    monkeypatch.setattr(reduction, "REDUCTION_SECONDS", 5)
    table, k = rc.to_device((normal(7), np.arange(1000)), "cuda")
    error = caught(lookup, table, k, backend="auto")
    assert "triton back end" in error.stage and error.location.text == "return shifted % size"
    np.testing.assert_array_equal(rc.to_numpy(table), 2 * normal(7))
    fails_until_fixed(error, monkeypatch)
