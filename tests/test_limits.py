"""A program at a stated limit compiles to C and is right. One past it is refused at its line."""

import copy
import sys

import numpy as np
import pytest
from comparing import refusal
from long_programs import define

import refcomp as rc
from refcomp.capture import outside, tracer
from refcomp.numpy_api import recorder

X, ONCE = np.arange(5.0), np.array([1])


def calls(depth):
    """Each call takes many of Python's frames."""
    return [
        f"def f(x, once, n={depth - 1}):",
        "    for _ in range(1):",
        "        if n:",
        "            x = sum([np.abs(f(x + 1, once, n - 1)) * 0.5 for _ in (1,)])",
        "    return x",
    ]


def returns(depth):
    exits = [f"    if x[4] > {depth - k + 2}: return {k}.0" for k in range(depth)]
    return ["def f(x, once):", *exits, "    return -1.0"]


def loops(depth):
    headings = ["    " * (k + 1) + "for _ in range(once[0]):" for k in range(depth)]
    return ["def f(x, once):", *headings, "    " * (depth + 1) + "x = x * 2", "    return x"]


def breaks(turns):
    body = ["        total += step", "        if total > 100: break", "    return total"]
    return ["def f(x, once):", "    total = x[0]", f"    for step in [1.0] * {turns}:", *body]


def agrees(function, *args, **options):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    found, expected = rc.compile(function, backend="c", **options)(*ours), function(*theirs)
    np.testing.assert_equal((found, ours), (expected, theirs))


def is_refused(function, message, *args):
    error = refusal(function, *args, backend="c")
    assert message in error.cause
    assert error.location.file == function.__code__.co_filename and error.location.text


@pytest.mark.parametrize(
    ("program", "limit"), [(calls, 50), (returns, 128), (loops, 10), (breaks, 128)]
)
def test_a_limit_on_nesting(program, limit, tmp_path):
    agrees(define(tmp_path, program(limit)), X, ONCE)
    is_refused(define(tmp_path, program(limit + 1)), f" {limit} ", X, ONCE)


def test_a_limit_does_not_depend_on_the_depth_of_the_caller(tmp_path):
    def descend(levels):
        return descend(levels - 1) if levels else agrees(define(tmp_path, calls(50)), X, ONCE)

    descend((frames := sys.getrecursionlimit()) - 200)
    assert sys.getrecursionlimit() == frames


@pytest.mark.parametrize(
    ("module", "name", "stated", "body"),
    [
        (recorder, "MAX_NODES", 50_000, "for item in items: x = np.abs(x)"),
        (tracer, "MAX_STEPS", 500_000, "for item in items: pass"),
        (outside, "MAX_GUARDS", 30_000, "pass"),
    ],
)
def test_a_limit_on_length(module, name, stated, body, tmp_path, monkeypatch):
    """With a lower limit, for speed. benchmarks/test_compilation.py goes to the real ones."""
    assert getattr(module, name) == stated
    monkeypatch.setattr(module, name, 300)
    function = define(tmp_path, ["def f(x, items):", f"    {body}", "    return x + 1"])
    agrees(function, X, [None] * 280)
    is_refused(function, " 300 ", X, [None] * 301)


def test_what_a_transform_adds_counts_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_NODES", 300)
    function = define(tmp_path, ["def f(x): return np.tanh(x) * x", *["f = rc.grad(f)"] * 40])
    assert "300 operations" in refusal(function, X[1], backend="c").cause


def test_deep_nests_of_transforms(tmp_path):
    sine = ["def f(x): return np.sin(x)"]
    derivative = define(tmp_path, [*sine, *["f = rc.grad(f)"] * 12])
    np.testing.assert_array_max_ulp(rc.compile(derivative, backend="c")(X[1]), np.sin(X[1]), 4)
    batched = define(tmp_path, ["def f(x): return x * 2", *["f = rc.vmap(f)"] * 64])
    x = np.ones((1,) * 64)
    assert rc.compile(batched, backend="c")(x).tolist() == (x * 2).tolist()
    too_deep = define(tmp_path, [*sine, *["f = rc.grad(f)"] * 129])
    assert "128 deep" in refusal(too_deep, X[1], backend="c").cause


def test_a_nest_of_short_loops(tmp_path):
    """Python allows twenty. Those that are unrolled do not count towards the ten."""
    lines = [line.replace("once[0]", "1") for line in loops(19)]
    agrees(define(tmp_path, [*lines[:-1], "    return x if once[0] else -x"]), X, ONCE)


def test_a_long_expression(tmp_path):
    agrees(define(tmp_path, ["def f(x): return x" + " + x" * 500]), X)


@pytest.mark.parametrize("step", ["(n * 3 + 1) // 2 % 1000", "abs(n - 7)"])
def test_a_long_chain_of_run_time_integers(step, tmp_path):
    lines = ["def f(x):", "    n = int(x[0]) % 1000", *[f"    n = {step}"] * 50, "    return n"]
    agrees(define(tmp_path, lines), np.array([931]))


def nested(depth, wrap):
    tree = X
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def rewrapped(tree):
    depth = 0
    while not isinstance(tree, np.ndarray):
        tree, depth = tree[0], depth + 1
    tree = tree + 1
    for _ in [None] * depth:
        tree = [tree]
    return tree


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}])
def test_deep_trees(wrap):
    tree = rc.compile(rewrapped, backend="c")(nested(200, wrap))
    for _ in range(200):
        (tree,) = tree
    assert np.array_equal(tree, X + 1)
    is_refused(rewrapped, "nested too deeply", nested(5_000, wrap))


def test_running_out_of_stack_after_tracing_is_a_refusal(monkeypatch):
    def endless(*args):
        return endless(*args)

    monkeypatch.setattr("emitters.c.schedule", endless)
    is_refused(rewrapped, "nested too deeply", X)


def on_many_axes(x, y):
    z = (x + y.T) * 2
    x[..., 0] += 1
    reduced = z.sum(axis=0), z.argmax(axis=-1), z.var(axis=(0, 1)), np.cumsum(z, axis=1), z.max()
    return reduced, z @ np.swapaxes(z, -1, -2), np.concatenate([z, z]), z[np.array([1, 1])]


def flat(tree):
    """NumPy's own testing functions stop at 32 axes."""
    if isinstance(tree, tuple):
        return [flat(part) for part in tree]
    return tree.shape, tree.dtype, tree.ravel().tolist()


@pytest.mark.parametrize("dynamic", [False, True])
def test_numpys_greatest_rank(dynamic):
    x = np.arange(64.0).reshape(2, 2, 2, *[1] * 58, 2, 2, 2)
    ours, theirs = x.copy(), x.copy()
    found = rc.compile(on_many_axes, backend="c", dynamic=dynamic)(ours, x)
    assert flat((found, ours)) == flat((on_many_axes(theirs, x), theirs))


def test_a_long_reduction_at_the_greatest_rank():
    """It is cut into pieces, along one more axis."""
    x = np.arange(2.0**18).reshape(*[1] * 63, -1)
    assert flat(rc.compile(lambda x: x.sum(axis=-1), backend="c")(x)) == flat(x.sum(axis=-1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[None] + 1,
        lambda x: np.stack([x, x]),
        lambda x: np.expand_dims(x, 0) + 1,
        lambda x: x.reshape((1,) * 65) + 1,
        lambda x: np.zeros((1,) * 65) + x,
        lambda x: np.broadcast_to(x, (1,) * 65) + 1,
        lambda x: np.multiply.outer(x, x),
        lambda x: x[np.zeros((1, 1), int)],
    ],
)
def test_past_the_greatest_rank_comes_numpys_error_or_a_refusal(function):
    x = np.ones((1,) * 64)
    with pytest.raises((ValueError, IndexError)) as plain:
        function(x)
    with pytest.raises((plain.type, rc.RefcompError)):
        rc.compile(function, backend="c")(x)
