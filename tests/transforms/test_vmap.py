"""vmap against a loop over the examples."""

import numpy as np
import pytest
from comparing import refusal
from differences import assert_close, check_derivatives, smooth
from differentiable import PROGRAMS, as_loss, writes_to_its_argument

import refcomp as rc
from refcomp.trees import tree_map

each_program = pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__name__)


def looped(function, in_axes, *args):
    length = next(x.shape[axis] for x, axis in zip(args, in_axes) if axis is not None)
    examples = (
        [x.copy() if axis is None else np.take(x, k, axis) for x, axis in zip(args, in_axes)]
        for k in range(length)
    )
    return tree_map(lambda *results: np.stack(results), *(function(*each) for each in examples))


@each_program
def test_agrees_with_a_loop(function, backend):
    cases = [((0, 0), smooth(5, 4, 3), smooth(5, 3))]
    if backend == "numpy" and function is not writes_to_its_argument:
        cases += [((1, None), smooth(4, 5, 3), smooth(3)), ((None, -1), smooth(4, 3), smooth(3, 5))]
    for in_axes, x, w in cases:
        wanted = looped(function, in_axes, x, w)
        assert_close(rc.compile(rc.vmap(function, in_axes), backend=backend)(x, w), wanted, 1e-11)


@each_program
def test_of_a_gradient_and_the_other_way_round(function):
    x, w = smooth(3, 4, 3), smooth(3)
    gradient = rc.compile(rc.grad(loss := as_loss(function), (0, 1)), backend="numpy")
    assert_close(rc.vmap(gradient, (0, None))(x, w), looped(gradient, (0, None), x, w), 1e-11)
    check_derivatives(rc.compile(rc.vmap(loss, (0, None)), backend="numpy"), x, w)


def is_batched(function, *args):
    """Whether it runs without a loop over the examples."""
    return f" to {len(args[0])} " not in str(rc.trace(function, *args))


def test_a_predicate_that_differs(backend):
    def function(x, table, i):
        if i < 0:
            raise ValueError(f"negative: {i}")
        if i >= len(table):
            return x * 0
        return np.sqrt(table[i] + x) if x[0] > 0 else x - 1

    batched = rc.compile(rc.vmap(function, (0, None, 0)), backend=backend)
    args = abs(smooth(7, 3)) * np.array([1, -1, 1, 1, -1, 1, 1])[:, None], np.ones((4, 3))
    at = np.array([0, 3, 9, 2, 4, 1, 70])
    assert_close(batched(*args, at), looped(function, (0, None, 0), *args, at), 1e-12)
    assert is_batched(batched, *args, at)
    with pytest.raises(ValueError, match="negative: -2"):
        batched(*args, np.array([0, 1, -2, 3, -5, 0, 0]))


def test_a_trip_count_that_differs(backend):
    def function(x, n):
        x = x * 1
        for i in range(n):
            x[i] = x[i - 1] * 2
        steps = 0
        while x.sum() < 9:
            x, steps = abs(x) * 2, steps + 1
        return x, steps

    args = smooth(7, 4), np.array([0, 4, 1, 3, 0, 2, 2])
    batched = rc.compile(rc.vmap(function), backend=backend)
    assert_close(batched(*args), looped(function, (0, 0), *args), 1e-12)
    assert is_batched(batched, *args)
    with pytest.raises(IndexError):
        batched(args[0], args[1] + 1)


def test_rows_and_windows_that_each_example_chooses(backend):
    def function(table, i):
        table = table * 1
        table[i] += table[i - 1, ::-1]
        return table[i, 1:], table

    args = smooth(7, 4, 3), np.array([0, 3, -1, 2, 1, -3, 2])
    assert_close(
        rc.compile(rc.vmap(function), backend=backend)(*args), looped(function, (0, 0), *args)
    )
    assert is_batched(rc.vmap(function), *args)


def test_nested_with_trees_and_out_axes():
    def function(pair, scale):
        return {"product": pair["a"] * pair["b"] * scale, "shared": scale * 2, "one": 1.0}

    inner = rc.vmap(function, ({"a": 0, "b": None}, None), {"product": 0, "shared": None, "one": 0})
    a, b = smooth(4, 2), smooth(5, 2)
    found = rc.vmap(inner, ({"a": None, "b": 0}, None), -1)({"a": a, "b": b}, np.array(3.0))
    assert_close(found["product"], a[:, :, None] * b.T * 3)
    assert found["shared"].tolist() == [6] * 5 and found["one"].shape == (4, 5)


def test_writes_reach_the_mapped_argument():
    x = smooth(5, 4, 3)
    wanted = x.copy()
    wanted[:, 0] *= 2
    rc.vmap(writes_to_its_argument, (0, None))(x, np.full(3, 2.0))
    assert_close(x, wanted)


def test_one_compilation_serves_all_batch_sizes():
    batched = rc.compile(rc.vmap(lambda x: x[x.argmax()] * x), dynamic=True)
    for n in (2, 5, 9):
        assert_close(batched(x := smooth(n, n + 1)), x * x.max(1, keepdims=True))
    assert batched.stats.compiles == 1
    assert batched(np.zeros((0, 3))).shape == (0, 3)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: rc.vmap(np.add)(x, x[1:]), ["batch sizes", "3, 2"]),
        (lambda x: rc.vmap(np.add, None)(x, x), ["no argument"]),
        (lambda x: rc.vmap(np.add, (0,))(x, x), ["in_axes", "structure"]),
        (lambda x: rc.vmap(np.sin, 2)(x), ["in_axes is 2"]),
        (lambda x: rc.vmap(np.sin, 0, 5)(x), ["out_axes is 5"]),
        (lambda x: rc.vmap(np.sin, 0, None)(x), ["out_axes is None"]),
        (lambda x: rc.vmap(lambda row: row[row > 0])(x), ["depends on the data"]),
        (lambda x: rc.vmap(writes_to_its_argument, (None, 0))(x, x), ["share"]),
    ],
)
def test_bad_input_gets_a_clear_error(function, words):
    error = refusal(function, smooth(3, 2))
    assert all(word in error.cause for word in words), error.cause


def some_elements(x):
    y = x.copy()
    for i in range(1, len(x)):
        if y[i] > 0.5:
            y[i] = np.sqrt(y[i] - 0.5) * y[i - 1]
        elif y[i] < 0.2:
            np.add.at(y, [i, i - 1, i], x[i] ** 2)
        while y[i] > 0.3:
            y[i] *= 0.5
    return y.sum()


@pytest.mark.parametrize("backend", ["numpy", "c"])
def test_masked_writes_cost_their_own_size(backend):
    def total(x):
        return rc.vmap(some_elements)(x).sum()

    x = np.random.default_rng(0).random((3, 200))
    wanted = np.stack([rc.grad(some_elements)(row) for row in x])
    result, pullback = rc.vjp(rc.compile(total, backend=backend), x)
    np.testing.assert_allclose(result, sum(map(some_elements, x)))
    np.testing.assert_allclose(pullback(1.0)[0], wanted)
    assert pullback.saved_bytes < 40 * x.nbytes


@pytest.mark.parametrize("combine", [None, np.add, np.maximum])
def test_an_array_that_a_branch_writes_and_reads_keeps_the_other_examples_gradients(combine):
    def one(x):
        v, total = x * 2, np.float64(0)
        if x[0] > 0:
            if combine is None:
                v[1] = x[2]
            else:
                combine.at(v, np.array([1]), x[2:3])
            total = np.sin(v).sum()
        return (v * v).sum() + total

    xs = np.array([[1.0, 0.2, 3.0, 0.5], [-1.0, 0.7, 2.0, 0.3]])
    expected = np.stack([rc.grad(one)(x) for x in xs])
    assert_close(expected[1], 8 * xs[1])
    assert_close(rc.grad(lambda xs: rc.vmap(one)(xs).sum())(xs), expected)
