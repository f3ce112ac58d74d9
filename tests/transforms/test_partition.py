"""What is saved for the backward pass, and what is computed again."""

import itertools

import numpy as np
import pytest
from differences import assert_close, check_derivatives, smooth
from differentiable import PROGRAMS
from hypothesis import given, settings
from hypothesis import strategies as st

import refcomp as rc
from refcomp.transforms.maxflow import Network
from refcomp.transforms.solvers import SOLVERS, Candidate

SEEDED = settings(max_examples=100, derandomize=True, deadline=None)
X, WEIGHTS = smooth(256, 16), [smooth(16, 16, seed=k) / 2 for k in range(12)]


def network(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return (x * x).sum()


def saved_bytes(function, *primals, **options):
    return rc.vjp(rc.compile(function, backend="numpy", **options), *primals)[1].saved_bytes


def test_what_fuses_is_computed_again():
    assert saved_bytes(lambda x: np.cos(np.cos(x + 1)).sum(), X) == 0
    assert saved_bytes(lambda w: np.cos(np.cos(X @ w + 1)).sum(), WEIGHTS[0]) == X.nbytes


def test_a_base_is_saved_and_not_its_views():
    def function(w):
        y = X @ w
        return (y[:, 1:] @ y.T[:-1]).sum() + (y[::-1] @ y.T).sum()

    assert saved_bytes(function, WEIGHTS[0]) == X.nbytes


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("budget", [0, 0.3, 0.5, 0.9])
def test_the_budget_holds(budget, solver):
    options = {"activation_memory_budget": budget, "activation_memory_budget_solver": solver}
    most = saved_bytes(network, WEIGHTS, X)
    assert budget * most - X.nbytes < saved_bytes(network, WEIGHTS, X, **options) <= budget * most


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__name__)
def test_any_budget_gives_the_same_gradient(function):
    primals = smooth(4, 3), smooth(3)
    check_derivatives(function, *primals, activation_memory_budget=0.5)
    compiled = check_derivatives(function, *primals, activation_memory_budget=0, backend="c")
    assert rc.vjp(compiled, *primals)[1].saved_bytes == 0


def test_a_smaller_budget_lowers_the_peak():
    compiled = [rc.compile(rc.grad(network), activation_memory_budget=b) for b in (1, 0.5, 0)]
    peaks = [each.explain(WEIGHTS, X).peak_bytes for each in compiled]
    assert peaks[0] > peaks[1] > peaks[2] and peaks[2] < 0.6 * peaks[0]
    assert_close(compiled[2](WEIGHTS, X), compiled[0](WEIGHTS, X), 1e-10)


def test_a_solver_of_the_users():
    def last_two(candidates, budget_bytes):
        assert budget_bytes == 6 * X.nbytes
        assert all(
            c.nbytes == X.nbytes and c.recompute_cost > 0 and c.name and c.op for c in candidates
        )
        return candidates[-2:]

    options = {"activation_memory_budget": 0.5, "activation_memory_budget_solver": last_two}
    assert saved_bytes(network, WEIGHTS, X, **options) == 2 * X.nbytes


@pytest.mark.parametrize(
    ("solver", "words"),
    [
        (lambda c, _: c, "over the budget"),
        (lambda c, _: [0], "not a candidate"),
        (lambda c, _: None, "None"),
    ],
)
def test_an_invalid_answer_is_refused(solver, words):
    with pytest.raises(rc.RefcompError, match=words):
        saved_bytes(
            network,
            WEIGHTS,
            X,
            activation_memory_budget=0.5,
            activation_memory_budget_solver=solver,
        )


@pytest.mark.parametrize("budget", [-0.1, 1.5, float("nan"), "half", None])
def test_an_invalid_budget_is_refused(budget):
    with pytest.raises(rc.RefcompError, match="from 0 to 1"):
        rc.compile(network, activation_memory_budget=budget)
    with pytest.raises(rc.RefcompError, match="solver"):
        rc.compile(network, activation_memory_budget_solver=budget)


def block(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return x


def in_blocks(weights, x):
    for k in range(0, 12, 4):
        x = rc.checkpoint(block)(weights[k : k + 4], x)
    return (x * x).sum()


def test_a_checkpoint_saves_only_what_enters_it():
    assert saved_bytes(in_blocks, WEIGHTS, X) == 3 * X.nbytes
    assert_close(rc.grad(in_blocks)(WEIGHTS, X), rc.grad(network)(WEIGHTS, X), 1e-10)
    peaks = [rc.grad(each).explain(WEIGHTS, X).peak_bytes for each in (in_blocks, network)]
    assert peaks[0] < 0.7 * peaks[1]


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_regions_output_with_a_hook_is_saved(is_inside):
    def hooked(x):
        return rc.on_grad(x, lambda g: g * 2)

    def function(weights, x):
        region = rc.checkpoint(
            lambda x: hooked(block(weights, x)) if is_inside else block(weights, x)
        )
        y = region(x) if is_inside else hooked(region(x))
        return (y * y).sum()

    assert saved_bytes(function, WEIGHTS, X, activation_memory_budget=0) == X.nbytes


def test_explain_says_what_is_saved_and_why():
    def function(w):
        return np.sin(np.tanh(X @ w) @ w + 1).sum()

    text = (
        rc.compile(rc.grad(function), activation_memory_budget=0.5)
        .explain(WEIGHTS[0])
        .graphs["partition"]
    )
    for words in (
        "32,768 bytes are saved",
        "save ",
        "it is an input",
        "it fuses",
        "the budget has no room",
    ):
        assert words in text
    assert "test_partition.py:" in text


@SEEDED
@given(st.dictionaries(st.tuples(st.integers(0, 5), st.integers(0, 5)), st.integers(1, 9)))
def test_the_cut_is_minimal(edges):
    def across(side):
        return sum(capacity for (a, b), capacity in edges.items() if a not in side and b in side)

    network = Network()
    for (a, b), capacity in edges.items():
        network.connect(a, b, capacity)
    sides = ({5, *some} for n in range(5) for some in itertools.combinations(range(1, 5), n))
    found = network.sink_side(0, 5)
    assert 0 not in found and across(found) == min(map(across, sides))


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), max_size=7), st.integers(0, 30))
def test_the_exact_solvers_find_the_best(items, room):
    def worth(chosen):
        return sum(each.recompute_cost for each in chosen)

    candidates = [Candidate("", "", *item) for item in items]
    subsets = (some for n in range(8) for some in itertools.combinations(candidates, n))
    best = max(worth(some) for some in subsets if sum(each.nbytes for each in some) <= room)
    for name, solve in SOLVERS.items():
        assert sum(each.nbytes for each in solve(candidates, room)) <= room
        assert worth(solve(candidates, room)) == best or name == "greedy"


def test_a_sum_that_is_computed_again_still_equals_its_saved_maximum(backend):
    same = rc.custom_op(lambda x: x.copy())  # so that the loop is not run again
    same.def_shape(lambda x: x)
    same.def_vjp(lambda inputs, output, g: g)

    def loss(x):
        sums, z = x.T.sum(1), np.full(16, -np.inf)
        for _ in range(len(x)):
            np.maximum.at(z, same(np.arange(64) // 4), sums)
        return np.sin(z).sum()

    x = np.random.default_rng(0).normal(size=(40, 64))
    compiled = rc.compile(rc.grad(loss), backend=backend, activation_memory_budget=0)
    sums = x.sum(0).reshape(-1, 4)
    expected = np.where(sums == sums.max(1, keepdims=True), np.cos(sums), 0).ravel()
    np.testing.assert_allclose(compiled(x), np.broadcast_to(expected, x.shape), atol=1e-10)
