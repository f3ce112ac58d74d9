import time
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from ranks import RANK, SIZE, close, collectives, of_all, of_rank

import refcomp as rc
from refcomp import distributed as dist
from refcomp.world import world
from refcomp.world.exchange import Exchange, Part, Pattern

WAYS = {
    "plain": lambda f: f,
    "numpy": rc.compile(backend="numpy"),
    "c": rc.compile(backend="c"),
    "dynamic": rc.compile(dynamic=True),
}
# The ranks need not agree on how they run a function.
WAYS["mixed"] = list(WAYS.values())[RANK % len(WAYS)]
LAST = SIZE - 1


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def everything(x):
    return [
        *(dist.all_reduce(x, op) for op in ("sum", "mean", "max", "min", "prod")),
        dist.all_gather(x),
        dist.all_gather(x.T[::-1], axis=-1),
        dist.reduce_scatter(x),
        dist.reduce_scatter(x, axis=1),
        dist.broadcast(x, root=LAST),
    ]


def expected_of(stack, rank=RANK):
    total = stack.sum(0)
    return [
        *(total, stack.mean(0), stack.max(0), stack.min(0), stack.prod(0)),
        np.concatenate(list(stack)),
        np.concatenate([x.T[::-1] for x in stack], -1),
        np.array_split(total, SIZE)[rank],
        np.array_split(total, SIZE, 1)[rank],
        stack[LAST],
    ]


def test_each_gives_numpys_result(way):
    for found, expected in zip(way(everything)(of_rank(RANK, (5, 2))), expected_of(of_all((5, 2)))):
        close(found, expected)


def test_in_tritons_interpreter():
    pytest.importorskip("triton")
    found = rc.compile(everything, backend="triton")(of_rank(RANK, (5, 2)))
    for x, expected in zip(found, expected_of(of_all((5, 2)))):
        close(x, expected)


DTYPES = [bool, "i1", "u1", "i2", "u2", "i4", "u8", "f2", ml_dtypes.bfloat16, "f4", "c8", "c16"]


@pytest.mark.parametrize("way", ["plain", "c"], indirect=True)
def test_every_dtype_is_kept(way):
    def f(xs):
        return dist.all_reduce(xs), dist.all_gather(xs), dist.reduce_scatter(xs), dist.broadcast(xs)

    for dtype, *found in zip(DTYPES, *way(f)([of_rank(RANK, (3,), each) for each in DTYPES])):
        stack = of_all((3,), dtype)
        total = stack.sum(0, dtype=None if dtype is bool else dtype)
        expected = total, stack.ravel(), np.array_split(total, SIZE)[RANK], stack[0]
        for x, y in zip(found, expected):
            np.testing.assert_array_equal(x, y, strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_small_and_large_arrays_of_one_tree(dtype):
    shapes = (5, 2), (0,), (3001, 2), (1,), (7,)
    own, stacks = ([f(shape, dtype) for shape in shapes] for f in (partial(of_rank, RANK), of_all))
    found = dist.all_reduce(own), dist.all_gather(own), dist.reduce_scatter(own)
    for stack, total, whole, part, root in zip(stacks, *found, dist.broadcast(own, LAST)):
        close(total, stack.sum(0))
        close(whole, np.concatenate(list(stack)))
        close(part, np.array_split(stack.sum(0), SIZE)[RANK])
        close(root, stack[LAST])


def test_trees_numbers_and_empty_arrays(way):
    def f(x, number):
        tree = {"a": x.sum(), "b": (number, None, x[:0]), "rank": dist.rank()}
        tree = dict(reversed(tree.items())) if dist.rank() else tree
        return dist.all_reduce(tree), dist.all_gather(dist.rank()), dist.world_size()

    tree, ranks, size = way(f)(of_rank(RANK, (4,)), 0.5)
    close(tree["a"], of_all((4,)).sum())
    assert type(tree["a"]) is np.float64 and tree["rank"] == sum(range(SIZE))
    assert tree["b"][:2] == (SIZE / 2, None) and tree["b"][2].shape == (0,)
    assert (list(ranks), size) == (list(range(SIZE)), SIZE)


def test_nan_wins_a_maximum_and_a_mean_does_not_overflow():
    x = np.array([np.nan if RANK == LAST else 1.0, RANK])
    np.testing.assert_array_equal(dist.all_reduce(x, "max"), [np.nan, LAST])
    assert dist.all_reduce(np.int8(100), "mean") == 100
    assert dist.all_reduce(np.float16(60000), "mean") == 60000


def test_a_result_is_a_new_array_and_later_writes_are_not_sent(way):
    def f(x):
        total = dist.all_reduce(x)
        x[:] = 7
        again = dist.all_reduce(x)
        again += 1
        return total, again

    total, again = way(f)(x := of_rank(RANK, (2000,)))
    close(total, of_all((2000,)).sum(0))
    assert (x == 7).all() and (again == 7 * SIZE + 1).all()


def test_no_pass_drops_merges_or_folds_one():
    def f(x):
        first, second = dist.all_reduce(x), dist.all_reduce(x if dist.rank() else x + 1)
        ones = dist.all_reduce(x * 0 + 1 if dist.rank() else np.ones(3))
        return (first, second, ones) if dist.rank() == 0 else None

    found = rc.compile(f)(x := of_rank(RANK, (3,)))
    assert len(collectives(rc.trace(lambda x: [f(x), dist.all_reduce(x)][0], x))) == 4
    if RANK == 0:
        close(found, [total := of_all((3,)).sum(0), total + 1, [SIZE] * 3])


def test_one_rank_recompiles_and_another_hits_the_cache():
    def f(x):
        return dist.all_reduce(x.sum(0)) + dist.all_gather(x.max())[0]

    compiled = rc.compile(f)
    for turn in range(3):
        rows = [3 + turn * (rank == 0) for rank in range(SIZE)]
        compiled = rc.compile(f) if RANK == 1 else compiled
        data = [of_rank(rank, (n, 2)) for rank, n in enumerate(rows)]
        close(compiled(data[RANK]), np.concatenate(data).sum(0) + data[0].max())
    stats = compiled.stats
    assert stats.cache_hits == 1 if RANK == 1 else stats.compiles == 1 + (RANK == 0)


def test_in_loops_and_branches_and_of_a_size_from_the_data(way):
    def f(x):
        turns = 0
        while dist.all_reduce(np.sum(x * x)) > 1e-2:
            x = x / 2
            turns += 1
            if turns % 2:
                x = dist.all_reduce(x, "mean")
        mask = dist.broadcast(x) > 0
        return turns, dist.all_gather(x[mask])

    stack, turns = of_all((6,)), 0
    while np.sum(stack * stack) > 1e-2:
        turns += 1
        stack = np.broadcast_to(stack.mean(0), stack.shape) / 2 if turns % 2 else stack / 2
    found = way(f)(of_rank(RANK, (6,)))
    assert found[0] == turns
    close(found[1], stack[:, stack[0] > 0].ravel())


def weighed(results, rank):
    return sum(np.sum(np.sin(x * (k + rank + 1))) for k, x in enumerate(results))


def all_losses(stack):
    return sum(weighed(expected_of(stack, rank), rank) for rank in range(SIZE))


def own_loss(x):
    return weighed(everything(x), RANK)


def by_differences(f, stack):
    """The gradient of `f` by this rank's part of the stack."""
    found = np.zeros(stack.shape[1:])
    for index in np.ndindex(found.shape):
        step = np.zeros_like(stack)
        step[RANK][index] = 1e-6
        found[index] = (f(stack + step) - f(stack - step)) / 2e-6
    return found


def gradient_is(loss, total, shape=(3, 2), **options):
    found = rc.compile(rc.grad(loss), **options)(of_rank(RANK, shape))
    np.testing.assert_allclose(found, by_differences(total, of_all(shape)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("budget", [0, 1])
def test_the_gradient_is_that_of_all_the_losses(budget):
    gradient_is(own_loss, all_losses, activation_memory_budget=budget, backend="numpy")


def test_a_checkpoint_sends_again():
    gradient_is(rc.checkpoint(own_loss), all_losses, backend="numpy")


def in_a_branch(f):
    return lambda x: f(x) if np.sum(np.abs(x)) > 0 else x * 0


def in_a_loop(f):
    return lambda x: rc.fori_loop(0, 1 + int(np.sum(x) > 1e9), lambda _, y: (f(y),), (x,))[0]


@pytest.mark.parametrize("within", [lambda f: f, rc.checkpoint, in_a_branch, in_a_loop])
def test_a_rank_that_has_no_use_for_a_gradient_still_takes_part(within):
    def shared(x):
        return dist.broadcast(x * x if dist.rank() == 0 else np.zeros((3, 2)))

    def loss(x):
        y = within(shared)(x)
        return np.sum(np.sin(y)) if dist.rank() == LAST else np.float64(0)

    gradient_is(loss, lambda stack: np.sin(stack[0] ** 2).sum())


def test_the_gradient_of_a_loop_whose_length_depends_on_the_data():
    def loss(x):
        while dist.all_reduce(np.sum(x * x)) > 0.1:
            x = np.sin(dist.all_reduce(x, "mean") + x) / 3
        return np.sum(x)

    def total(stack):
        while np.sum(stack * stack) > 0.1:
            stack = np.sin(stack.mean(0) + stack) / 3
        return stack.sum()

    gradient_is(loss, total)


def test_a_hook_can_average_a_gradient():
    def loss(w, x):
        return np.sum(rc.on_grad(w, lambda g: dist.all_reduce(g, "mean")) * x)

    close(rc.grad(loss)(np.ones(3), of_rank(RANK, (3,))), of_all((3,)).mean(0))


def test_tangents_and_second_derivatives():
    def f(x):
        return np.sum(dist.all_gather(x) ** 3)

    x, t = of_rank(RANK, (3,)), of_rank(RANK, (3,), "f8")
    close(rc.jvp(f, (x,), (t,))[1], np.sum(3 * of_all((3,)) ** 2 * of_all((3,), "f8")))
    close(rc.jvp(rc.grad(f), (x,), (t,))[1], 6 * SIZE * x * t)
    close(rc.grad(lambda x: np.sum(rc.grad(f)(x) * t))(x), 6 * SIZE * x * t)


def test_a_batch_travels_as_one_array():
    def f(x, shared):
        return *everything(x), *dist.all_reduce((x.sum(), shared))

    batched = rc.compile(rc.vmap(f, in_axes=(1, None)), backend="numpy")
    *found, sums, shared = batched(x := of_rank(RANK, (5, 4, 2)), np.ones(2))
    stack = of_all((5, 4, 2))
    for k in range(4):
        for each, expected in zip(found, expected_of(stack[:, :, k]), strict=True):
            close(each[k], expected)
    close(sums, stack.sum((0, 1, 3)))
    close(shared, np.full((4, 2), SIZE))
    assert "loop" not in str(rc.trace(rc.vmap(f, in_axes=(1, None)), x, np.ones(2)))


def test_examples_that_go_different_ways_take_turns():
    def f(x, flag):
        return dist.all_reduce(x) if flag else x

    x, flags = of_rank(RANK, (3, 2)), np.array([True, False, True])
    close(rc.vmap(f)(x, flags), np.where(flags[:, None], of_all((3, 2)).sum(0), x))


def overlapped(x, a):
    total = dist.all_reduce(x)
    return np.tanh(a @ a) @ a, total + 1


def test_kernels_run_between_the_start_and_the_wait():
    explained = rc.compile(overlapped).explain(np.ones(9), np.ones((99, 99)))
    text = explained.graphs["scheduled"]
    assert text[text.index("start all_reduce") : text.index("wait for all_reduce")].count("@") == 2


@pytest.mark.skipif(SIZE == 1, reason="needs another rank")
def test_data_moves_while_a_rank_is_away_from_mpi():
    from refcomp.world import world
    from refcomp.world.exchange import Exchange, Part, Pattern

    world().move_data_meanwhile()
    source, target = np.ones(1 << 16), np.zeros(1 << 16)
    exchange = Exchange(Pattern.ALL_REDUCE, "a test", (Part("", source.dtype, source.shape),))
    wait, deadline = world().start(exchange, [source], [target]), time.time() + 60
    while not (target == SIZE).all() and time.time() < deadline:
        time.sleep(0.01)
    assert (target == SIZE).all()
    wait()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: dist.all_reduce(x, "avg"), ValueError, "not 'avg'"),
        (lambda x: dist.broadcast(x, SIZE), ValueError, f"root is {SIZE}"),
        (lambda x: dist.broadcast(x, 0.0), TypeError, "integer"),
        (lambda x: dist.all_gather(x, 1), np.exceptions.AxisError, "axis 1"),
        (lambda x: dist.reduce_scatter(x[0]), np.exceptions.AxisError, "axis 0"),
        (lambda x: dist.all_reduce([x, "text"]), rc.RefcompError, "test_collectives.py"),
    ],
)
@pytest.mark.parametrize("way", ["plain", "numpy"], indirect=True)
def test_bad_arguments(way, call, error, text):
    with pytest.raises(error, match=text):
        way(call)(np.ones(3))


def test_verify_refuses_and_profile_runs_once():
    with pytest.raises(rc.RefcompError, match="other ranks would not follow"):
        rc.compile(overlapped, verify=True)(np.ones(9), np.ones((99, 99)))
    compiled, arguments = rc.compile(overlapped), (np.ones(9), np.ones((99, 99)))
    assert compiled.profile(*arguments).kernels if RANK == 0 else compiled(*arguments)


@pytest.mark.parametrize("pattern", Pattern)
def test_ranks_agree_on_arrays_that_another_engine_sends(pattern):
    parts = tuple(Part("", np.dtype("f4"), (rows,)) for rows in (3, 5, 9000))
    world().agree(Exchange(pattern, "for a device", parts))
    assert dist.all_reduce(np.ones(2)).tolist() == [SIZE, SIZE]
