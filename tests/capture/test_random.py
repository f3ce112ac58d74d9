"""Random numbers are NumPy's own, in NumPy's order."""

import numpy as np
import pytest

import refcomp as rc
from refcomp.capture.distributions import NAMES

X = np.array([1.0, 2.0, 3.0])
PARAMETERS = {
    "beta": (2.0, 3.0), "binomial": (9, 0.3), "chisquare": (2.0,), "choice": (7,),
    "dirichlet": (X,), "f": (2.0, 3.0), "gamma": (2.0,), "geometric": (0.3,),
    "hypergeometric": (9, 8, 5), "integers": (2, 90), "logseries": (0.5,),
    "multinomial": (9, X / 6), "multivariate_hypergeometric": (np.array([4, 5]), 3),
    "multivariate_normal": (X, np.eye(3)), "negative_binomial": (4, 0.5),
    "noncentral_chisquare": (2.0, 1.0), "noncentral_f": (2.0, 3.0, 1.0), "normal": (1.0, 2.0),
    "pareto": (2.0,), "poisson": (3.0,), "power": (2.0,), "randint": (2, 90),
    "standard_gamma": (2.0,), "standard_t": (3.0,), "triangular": (0.0, 1.0, 3.0),
    "uniform": (1.0, 2.0), "vonmises": (0.0, 1.0), "wald": (1.0, 2.0), "weibull": (2.0,),
    "zipf": (2.0,),
}  # fmt: skip
WITH_A_SIZE = sorted(NAMES - {"rand", "randn", "seed", "shuffle", "permutation", "permuted"})
MAKERS = [np.random.default_rng, np.random.RandomState]


def described(x):
    if isinstance(x, tuple | list):
        return list(map(described, x))
    return type(x), getattr(x, "dtype", None), np.shape(x), np.asarray(x).tolist()


def assert_same_stream(function, *args, make=np.random.default_rng, **options):
    compiled = rc.compile(function, **{"backend": "numpy", **options})
    for seed in (1, 2):
        ours, theirs = make(seed), make(seed)
        for _ in range(2):
            given = [np.copy(x) if isinstance(x, np.ndarray) else x for x in args]
            assert described(compiled(ours, *given)) == described(function(theirs, *args))
            assert described(given) == described(args)
        assert ours.random() == theirs.random()
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize(
    ("make", "name"), [(m, name) for m in MAKERS for name in WITH_A_SIZE if hasattr(m(0), name)]
)
def test_each_method(make, name):
    def draw(rng, first, *others):
        method, given = getattr(rng, name), others if first is None else (first, *others)
        drawn = [method(*given, size=size) for size in (None, 4, (2, 3), (), (0,))]
        if np.isscalar(first) and name not in ("choice", "multinomial"):
            drawn.append(method(np.full((2, 1), first), *others))
        return drawn

    first, *others = PARAMETERS.get(name, (None,))
    assert_same_stream(draw, first, *others, make=make)


def new_forms(rng, x):
    rng.shuffle(x[::-1])
    table, out = np.outer(x, x), np.empty(4, np.float32)
    assert rng.random(dtype=np.float32, out=out) is out
    return [
        rng.choice(x), rng.choice(table, 2, axis=1), rng.choice([4, 5, 6], 2, False, x / 6),
        rng.permutation(4), rng.permutation(table, axis=1), rng.permuted(table), out,
        rng.integers(5, dtype=np.uint8), rng.integers(2**64, size=2, dtype=np.uint64),
        rng.integers(5, dtype=int), rng.random(dtype=np.float32), rng.normal(x, table),
        rng.standard_normal(x.shape, np.float32), x[rng.integers(len(x))],
    ]  # fmt: skip


def old_forms(rng, x):
    rng.shuffle(x)
    return [
        rng.rand(), rng.rand(2, len(x)), rng.randn(3), rng.choice(x), rng.permutation(np.int8(4)),
        rng.randint(5, dtype=np.int16), rng.permutation(x), rng.randn() * x.astype(np.float32),
    ]  # fmt: skip


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(("make", "function"), list(zip(MAKERS, (new_forms, old_forms))))
def test_other_forms(make, function, backend, dynamic):
    assert_same_stream(function, X.copy(), make=make, backend=backend, dynamic=dynamic)


def walk(rng, x):
    rng.random()
    for _ in range(50):
        if rng.random() < 0.5:
            x = x + rng.integers(-1, 2, len(x))
    while rng.random() < 0.8:
        x = x * 2
    return x, rng.random(rng.integers(1, 5)), rc.vmap(lambda y: y + rng.integers(9))(x)


def test_draws_in_loops_and_branches_and_of_a_drawn_size(backend):
    def plain_vmap(rng, x):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rc, "vmap", lambda f: lambda xs: np.array([f(y) for y in xs]))
            return walk(rng, x)

    found = rc.compile(walk, backend=backend)(np.random.default_rng(3), X)
    assert described(found) == described(plain_vmap(np.random.default_rng(3), X))


def test_the_global_stream_and_generators_made_inside(backend):
    def f(seed):
        early = np.random.rand(2)
        np.random.seed(seed)
        a, b = np.random.default_rng(seed), np.random.Generator(np.random.PCG64([seed, 1]))
        again = np.random.default_rng(seed=seed)
        return early, np.random.normal(), a.random(2), again.random(), b.random(), a.random()

    compiled, runs = rc.compile(f, backend=backend), []
    for function in (compiled, f):
        np.random.seed(0)
        runs.append([described(function(seed)) for seed in (5, 5, 6, 7, 8)])
    assert runs[0] == runs[1]
    assert compiled.stats.compiles == 2


def dropout(rng, x):
    return np.sin(x) * (rng.random(x.shape) < 0.5) * rng.normal()


def plainly(rng, x):
    return dropout(rng, dropout(rng, x)).sum()


def checkpointed(rng, x):
    inner = rc.checkpoint(lambda y: dropout(rng, y))
    return rc.checkpoint(lambda y: inner(dropout(rng, y)))(x).sum()


def in_a_loop_of_drawn_length(rng, x):
    x = x + rng.random()
    while rng.random() < 0.7:
        x = x + dropout(rng, x)
    return (x * rng.random()).sum()


def in_a_loop_in_a_checkpoint(rng, x):
    return rc.checkpoint(in_a_loop_of_drawn_length)(rng, x) * rng.random()


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("budget", [1.0, 0.0])
@pytest.mark.parametrize(
    "loss", [plainly, checkpointed, in_a_loop_of_drawn_length, in_a_loop_in_a_checkpoint]
)
def test_recomputation_sees_the_same_numbers(loss, budget, make, backend):
    x, ours, theirs = np.linspace(0.1, 2, 12), make(4), make(4)
    options = {"backend": backend, "activation_memory_budget": budget}
    value, gradient = rc.value_and_grad(rc.compile(loss, **options), 1)(ours, x)
    np.testing.assert_allclose(value, loss(theirs, x), rtol=1e-12)
    assert ours.random() == theirs.random()
    steps = 1e-6 * np.eye(len(x))
    expected = [(loss(make(4), x + h) - loss(make(4), x - h)) / 2e-6 for h in steps]
    assert np.any(expected)
    np.testing.assert_allclose(gradient, expected, atol=1e-7)


def test_a_checkpoint_saves_the_state_and_not_the_numbers():
    rng, x = np.random.default_rng(0), np.ones(10_000)
    _, pullback = rc.vjp(lambda x: checkpointed(rng, x), x)
    after = rng.bit_generator.state
    assert pullback.saved_bytes < 1000
    np.testing.assert_array_equal(pullback(1.0)[0], pullback(1.0)[0])
    assert rng.bit_generator.state == after


def test_numpys_own_errors_come_at_run_time(backend):
    compiled = rc.compile(lambda rng, scale: rng.normal(0, scale, 2), backend=backend)
    compiled(rng := np.random.default_rng(0), 1.0)
    with pytest.raises(ValueError, match="scale < 0"):
        compiled(rng, -1.0)


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: RNG.bit_generator.state, "bit_generator"),
        (lambda x: RNG.shuffle([1, 2]), "only write to an array"),
        (rc.vmap(lambda x: np.random.default_rng(0).random()), "cannot be made"),
        (rc.grad(lambda x: RNG.normal(x).sum()), "normal has no gradient"),
    ],
)
def test_refusals(function, cause):
    with pytest.raises(rc.RefcompError, match=cause):
        rc.compile(function, backend="numpy")(X)
