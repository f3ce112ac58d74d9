"""What is a hit, what a hit skips, and that it runs as the miss did."""

import functools
import json
import logging

import numpy as np
import pytest
from cached import X, entries, is_hit, outcome, softmax, stages_in, start

import refcomp as rc
from emitters.c import toolchain
from refcomp.runtime.cache import programs, records
from refcomp.transforms.solvers import greedy

SLOW_STAGES = {"differentiate", "partition", "functionalize", "schedule", "emit", "build"}


def loss(w, x):
    return np.log(softmax(np.tanh(x @ w) @ w)[:, 0]).sum()


def defined(text, file="<program>"):
    exec(compile(text, file, "exec"), space := {"np": np})
    return space["f"]


@pytest.fixture(params=["c", "triton"])
def emitter(request):
    pytest.importorskip({"c": "cffi", "triton": "triton"}[request.param])
    return request.param


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hit_skips_all_but_tracing(emitter, dynamic, tmp_path, monkeypatch):
    def run(trace):
        monkeypatch.setenv("REFCOMP_TRACE", str(tmp_path / trace))
        compiled = rc.compile(loss, backend=emitter, dynamic=dynamic)
        value, pullback = rc.vjp(compiled, np.eye(4), X)
        tangent = rc.jvp(compiled, (np.eye(4), X), (np.eye(4), X))[1]
        return (value, *pullback(1.0), tangent), compiled.stats, set(stages_in(tmp_path / trace))

    (first, cold, did), (second, warm, does) = run("cold"), run("warm")
    assert did >= SLOW_STAGES - {"build"} and not does & SLOW_STAGES
    assert (cold.cache_misses, warm.cache_hits, warm.cache_misses) == (3, 3, 0)
    assert warm.seconds_saved > 0
    assert all(map(np.array_equal, first, second))


def test_a_new_process_hits_wherever_its_files_are(tmp_path):
    assert outcome(start(tmp_path / "here.py", PYTHONHASHSEED=1))[0] == 0
    assert outcome(start(tmp_path / "there.py", "\n\n", PYTHONHASHSEED=2)) == (1, 0, 0)


def test_an_edited_helper_is_a_miss():
    program = "def helper(x): return {}\ndef f(x): return helper(x) + 1"
    bodies = ["x * 2", "x * 3", "x + 2", "x * 0.0", "x * -0.0", "x * np.array([1, 2, 3, 4])"]
    bodies += ["x * np.array([1, 2, 3, 5])", "x[::-1]", "x[:, ::-1]", "x.sum(0)", "x.sum(1)"]
    for is_known in (False, True):
        assert {is_hit(defined(program.format(body))) for body in bodies} == {is_known}


def test_the_key_covers_arguments_and_options():
    calls = [functools.partial(is_hit, softmax, x) for x in (X, X.T, X[1:], X.astype("f"))]
    options = {"allow_tf32": True}, {"autotune": True}, {"dynamic": True}, {"cuda_graphs": False}
    calls += [functools.partial(is_hit, **each) for each in options]
    assert not any(call() for call in calls) and all(call() for call in calls)


def test_the_key_covers_frozen_arrays():
    weights = np.ones((4, 2))
    assert [is_hit(lambda x: x @ weights, freeze=True) for _ in range(2)] == [False, True]
    weights[3, 1] = 5
    assert not is_hit(lambda x: x @ weights, freeze=True)


def test_the_key_covers_refcomp_the_compiler_and_the_cpu(monkeypatch):
    described = toolchain._describe_cpu()
    changes = [
        lambda: monkeypatch.setattr(programs, "SOURCE", "edited"),
        lambda: monkeypatch.setenv("CC", "cc -DOTHER"),
        lambda: monkeypatch.setattr(toolchain, "_describe_cpu", lambda: described + "stepping"),
    ]
    assert not is_hit()
    try:
        for change in changes:
            change()
            toolchain._find_compiler.cache_clear()
            assert [is_hit(), is_hit()] == [False, True]
    finally:
        toolchain._find_compiler.cache_clear()


def test_each_file_of_refcomp_is_in_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "__file__", str(tmp_path / "refcomp/runtime/cache/programs.py"))
    seen = {programs._own_source()}
    for name in ("refcomp/passes/a.py", "emitters/c/include/b.h", "emitters/c/native/c.c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        for text in ("1", "2"):
            (tmp_path / name).write_text(text)
            seen.add(programs._own_source())
    assert len(seen) == 7


def test_one_key_holds_an_entry_for_each_set_of_shape_guards(folder):
    """A budget is met for the sizes of the traced call."""

    def hits(rows, budget):
        compiled = rc.compile(rc.grad(loss), dynamic=True, activation_memory_budget=budget)
        w, x = np.eye(4), np.resize(X, (rows, 4))
        np.testing.assert_allclose(compiled(w, x), rc.compile(rc.grad(loss), backend="numpy")(w, x))
        return compiled.stats.cache_hits

    assert [hits(rows, 1) for rows in (5, 70)] == [0, 1]
    before = set(entries(folder, "*.gradient"))
    assert [hits(rows, 0.5) for rows in (5, 70, 5, 70)][2:] == [1, 1]
    names = [path.stem.split("-") for path in set(entries(folder, "*.gradient")) - before]
    assert len(names) == 2 and names[0][0] == names[1][0]


def test_guards_on_sizes_hold_after_a_hit():
    def f(x):
        return x[:5].sum() if len(x) > 5 else x.prod()

    for is_known in (False, True):
        compiled = rc.compile(f, dynamic=True)
        for n in (9, 3, 4, 20) if is_known else (2, 7):
            assert compiled(np.arange(1.0, n + 1)) == f(np.arange(1.0, n + 1))
        assert (compiled.stats.compiles, compiled.stats.cache_hits) == (2, 2 * is_known)


def test_a_hit_calls_this_process_s_own_code_and_names_its_lines(emitter, capsys):
    def made(word, factor):
        @rc.custom_op()
        def scaled(x):
            return x * factor

        scaled.def_shape(lambda x: x)

        def f(x):
            print(word, x[0, 0])
            if x.sum() < 0:
                raise KeyError(word)
            return scaled(x)

        return rc.compile(f, backend=emitter)

    for word, factor in (("one", 2), ("two", 3)):
        np.testing.assert_array_equal((compiled := made(word, factor))(X), X * factor)
        with pytest.raises(KeyError, match=word):
            compiled(-X)
        assert capsys.readouterr().out.split()[::2] == [word] * 2
        assert compiled.stats.cache_hits == (word == "two")
    for lines in (0, 7):
        compiled = rc.compile(defined("\n" * lines + "def f(x, i): return x[i]"), backend=emitter)
        with pytest.raises(IndexError) as caught:
            compiled(X, np.array([9]))
        assert f"<program>:{lines + 1} " in caught.value.__notes__[0]


def test_a_changed_gradient_rule_is_a_miss():
    for slope in (2, 5):
        op = rc.custom_op()(lambda x: x * 2)
        op.def_shape(lambda x: x)
        op.def_vjp(lambda inputs, output, g, slope=slope: (g * slope,))
        assert (rc.grad(lambda x, op=op: op(x).sum())(X) == slope).all()


@pytest.mark.parametrize("has_key", [False, True])
def test_a_solver_without_a_key_bypasses_it(has_key, caplog, folder):
    def solver(candidates, budget_bytes):
        calls.append(budget_bytes)
        return greedy(candidates, budget_bytes)

    calls, options = [], {"activation_memory_budget": 0.5}
    vars(solver).update({"cache_key": "mine, 1"} if has_key else {})
    caplog.set_level(logging.DEBUG, "refcomp.cache")
    for _ in range(2):
        compiled = rc.compile(rc.grad(loss), activation_memory_budget_solver=solver, **options)
        compiled(np.eye(4), X)
    assert (len(calls), compiled.stats.cache_hits) == ((1, 1) if has_key else (2, 0))
    assert ("solver has no `cache_key`" in caplog.text) != has_key
    assert bool(entries(folder, "*.program")) == has_key


def test_large_constants_bypass_it(caplog, monkeypatch, folder):
    monkeypatch.setattr(records, "MOST_BYTES", 2**20)
    caplog.set_level(logging.DEBUG, "refcomp.cache")
    weights = np.ones(2**18)
    assert [is_hit(lambda x: x * weights, X[0, 1], freeze=True) for _ in "12"] == [False, True]
    assert "more than 1 MB of constants" in caplog.text and not entries(folder, "*.program")


@pytest.mark.parametrize("tag", ["os:system", "subprocess:Popen", "refcomp.trees:register_pytree"])
def test_reading_an_entry_calls_nothing_but_constructors(tag):
    with pytest.raises(records.Unrecordable):
        records.Table(()).read(json.dumps([[[tag]], 0, [], []]).encode() + b"\n")


@pytest.mark.gpu
def test_on_a_gpu_a_hit_has_graphs_and_verdicts(tmp_path, folder):
    (script := tmp_path / "gpu.py").write_text(
        """
import sys
import ml_dtypes, numpy as np, refcomp as rc
from refcomp.runtime.cuda.driver import Gpu
launches, call = [], Gpu.call
Gpu.call = lambda self, name, *rest: (launches.append(name), call(self, name, *rest))[1]
def loss(w, x):
    return np.tanh(np.tanh(x @ w) @ w.T).astype(np.float32).var(axis=0).sum()
random = np.random.default_rng(0)
shapes = (1024, 1001), (2048, 1024)
given = [(random.normal(size=n) / 30).astype(ml_dtypes.bfloat16) for n in shapes]
f, given = rc.compile(loss, autotune=True), rc.to_device(given, "cuda")
for _ in range(4):
    before = len(launches)
    value, pullback = rc.vjp(f, *given)
    found = rc.to_numpy(pullback(1.0)[0]).astype(float)
    if _ == 1:
        graphs = sum(name.startswith("cuGraphInstantiate") for name in launches[before:])
print(f.stats.cache_hits, graphs, int("triton" in sys.modules), int(1e6 * abs(found).sum()))
"""
    )
    shared = (tmp_path / "shared").as_uri()
    cold = outcome(start(script, REFCOMP_REMOTE_CACHE=shared))
    assert cold[:3] == (0, 2, 1) and entries(folder, "*.times")
    others = {"REFCOMP_REMOTE_CACHE": shared, "REFCOMP_CACHE_DIR": tmp_path / "other"}
    assert outcome(start(script, **others)) == (2, 2, 0, *cold[3:])
    others |= {"REFCOMP_CACHE_OFF": "all", "REFCOMP_REMOTE_CACHE_OFF": "programs"}
    assert outcome(start(script, **others, REFCOMP_TRACE=tmp_path / "trace"))[1:] == (
        2,
        0,
        *cold[3:],
    )
    assert "time candidates" not in stages_in(tmp_path / "trace")


def test_a_solver_that_goes_by_names(tmp_path):
    def solver(candidates, budget_bytes):
        return [x for x in candidates if x.name == "kept"][:1]

    solver.cache_key, saved = "by name", []
    for name in ("kept", "other"):
        text = f"def f(x):\n {name} = x @ x\n return np.sin(np.sin({name}) @ x).sum()"
        (file := tmp_path / f"{name}.py").write_text(text)
        f = defined(text, str(file))
        compiled = rc.compile(
            f, activation_memory_budget=0.7, activation_memory_budget_solver=solver
        )
        saved.append(rc.vjp(compiled, np.eye(32))[1].saved_bytes)
    assert saved == [8 * 32 * 32, 0]
