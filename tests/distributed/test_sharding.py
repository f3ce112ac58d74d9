import copy
import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from ranks import RANK, SIZE, close, collectives, of_rank

import refcomp as rc
from refcomp import distributed as dist
from refcomp.trees import tree_leaves, tree_map

WIDTH = 7


@pytest.fixture(params=["plain", "numpy", "c"])
def way(request):
    return (lambda f: f) if request.param == "plain" else rc.compile(backend=request.param)


def new_model(width=WIDTH, depth=3):
    return [
        {"w": of_rank(k, (width, width)) / width**0.5, "b": of_rank(k, (width,))}
        for k in range(depth)
    ]


def rows_of(rank):
    """Unequal, so that the ranks' partitions may differ."""
    return of_rank(rank, (2 + 40 * rank, WIDTH))


def layer(p, x):
    return x + np.tanh(x @ p["w"] + p["b"])


def plain(model, x):
    for p in model:
        x = layer(p, x)
    return np.sum(x * x)


def each_checkpointed(model, x):
    for p in model:
        x = rc.checkpoint(layer)(p, x)
    return np.sum(x * x)


def two_checkpointed(model, x):
    return plain(model[2:], rc.checkpoint(lambda x: layer(model[1], layer(model[0], x)))(x))


def tied(model, x):
    kept = model[0]["w"].T
    return plain(model, x) + np.sum(np.sin(x @ kept))


def held_whole(model, x):
    kept = np.array(model[0]["w"]) * 2
    return np.sum(np.sin(layer(model[2], layer(model[1], x @ kept)) @ kept))


def hooked(model, x):
    for p in model:
        x = rc.on_grad(rc.checkpoint(layer)(p, x), lambda g, p=p: g * np.cos(p["b"]))
    return np.sum(x * x)


def in_a_counted_loop(model, x):
    (x,) = rc.fori_loop(0, 3, lambda _, x: (layer(model[1], layer(model[0], x)) / 2,), (x,))
    return plain(model[2:], x)


def for_as_long_as_the_data_says(model, x):
    while np.sum(x * x) > 5:
        x = layer(model[1], layer(model[0], x)) / 20
    return plain(model[2:], x) if x[0, 0] > 0 else np.sum(x)


def batched(model, x):
    return np.sum(rc.vmap(lambda row: plain(model, row) if row[0] > 0 else row[1])(x))


def with_local_numbers(model, x):
    scaled = [{name: w * x.mean() + 0.1 for name, w in p.items()} for p in model]
    return plain(scaled, x) + sum(np.sum(p["w"] ** 2) for p in model)


def of_no_use_on_one_rank(model, x):
    value = plain(model, x)
    return value if len(x) > 2 or SIZE == 1 else np.sum(x)


def with_a_frozen_layer(model, x):
    return plain([model[0], rc.stop_gradient(model[1]), model[2]], x)


def second_order(model, x):
    return np.sum(rc.grad(plain, argnums=1)(model, x) ** 2)


def with_a_tangent(model, x):
    return rc.jvp(lambda x: plain(model, x), (x,), (x,))[1]


def with_scratch_like_a_parameter(model, x):
    state, mask = np.zeros_like(model[0]["b"]), model[1]["w"].copy()
    state += np.tanh(x[0] @ model[0]["w"])
    mask *= x[1]
    return np.sum(state @ mask) + np.sum(x @ rc.stop_gradient(model[2]["w"] * x.mean()))


def with_a_branch_of_its_own(model, x):
    w = np.asarray(model[0]["w"])
    if len(x) + x[0, 0] * 0 > 2:
        w = w * 2 + rc.stop_gradient(model[1])["b"]
    return np.sum(np.sin(x @ rc.checkpoint(lambda w: w * x.mean())(w)))


def in_a_short_python_loop(model, x):
    for _ in range(x.shape[1] - 5):  # a number on one rank, and a symbol on the next
        x = layer(model[1], layer(model[0], x)) / 2
    return plain(model, x)


def along_its_rows(model, x):
    _, ys = rc.scan(lambda carry, row: (carry + row, carry * x[0]), model[1]["b"], model[0]["w"])
    return np.sum(np.sin(ys + rc.vmap(lambda row, b: row * b, (0, None))(*model[2].values())))


@rc.custom_op
def scaled(x, w):
    return x * w


scaled.def_shape(lambda x, w: x)
scaled.def_vjp(lambda inputs, _, g: (g * inputs[1], np.sum(g * inputs[0], axis=0)))


def wherever_an_array_would_do(model, x):
    y = scaled(x.dot(model[0]["w"]), model[1]["b"])
    y[0] = model[0]["b"]
    return np.sum(np.sin(y[:2] * np.array([model[1]["b"], model[2]["b"]])))


LOSSES = [plain, each_checkpointed, two_checkpointed, tied, held_whole, hooked, in_a_counted_loop]
LOSSES += [for_as_long_as_the_data_says, batched, with_local_numbers, of_no_use_on_one_rank]
LOSSES += [with_a_frozen_layer, second_order, with_a_tangent, with_scratch_like_a_parameter]
LOSSES += [with_a_branch_of_its_own, in_a_short_python_loop, along_its_rows]
LOSSES += [wherever_an_array_would_do]


def summed_over_ranks(loss):
    gradient = rc.compile(rc.grad(loss), backend="numpy")
    each = [gradient(new_model(), rows_of(rank)) for rank in range(SIZE)]
    return tree_map(lambda *parts: sum(parts), *each)


@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_are_the_sum_over_the_ranks(loss):
    expected, orders = summed_over_ranks(loss), []
    # Each rank has a budget and sizes of its own, and still all make the same collectives.
    for turn in range(3):
        budget, backend = (0, 0.5, 1)[(RANK + turn) % 3], "numpy" if turn else "c"
        options = {"activation_memory_budget": budget, "dynamic": bool((RANK + turn) % 2)}
        f = rc.compile(rc.grad(loss), backend=backend, **options)
        found = f(model := dist.fully_shard(new_model()), rows_of(RANK))
        assert all(isinstance(g, dist.Sharded) for p in found for g in p.values())
        tree_map(close, dist.unshard(found), expected)
        lines = f.explain(model, rows_of(RANK)).graphs["simplified"].splitlines()
        orders.append(
            [
                x.split(" = ")[1].split("(")[0]
                for x in lines
                if "all_gather(" in x or "_scatter(" in x
            ]
        )
    assert orders[0] == orders[1] == orders[2]


@pytest.mark.parametrize("loss", [plain, each_checkpointed, hooked])
def test_a_layer_is_gathered_twice_and_scattered_once(loss):
    found = collectives(rc.trace(rc.grad(loss), dist.fully_shard(new_model()), rows_of(RANK)))
    order = " ".join(f"{name[0]}{names[0].split('[')[1][0]}" for name, _, names in found)
    assert order == "a0 a1 a2 a2 a1 r2 a0 r1 r0"
    assert all(len(names) == 2 for *_, names in found)


def test_a_pullback_holds_no_gathered_parameter_and_each_shard_once():
    def loss(model):
        x = np.ones((2, 50))
        for p, outer in zip(model, sharded):
            hook = lambda g, p=p, outer=outer: g * p["b"] + g * outer["b"]  # noqa: E731
            x = rc.on_grad(np.tanh(x @ p["w"].astype("f4") + p["b"]), hook)
        return x.sum()

    sharded = model = new_model(50)
    expected = rc.vjp(loss, model)[1](float(SIZE))[0]
    _, pullback = rc.vjp(loss, sharded := dist.fully_shard(model))
    assert pullback.saved_bytes < 50 * 50 * 4
    shards = [x for x in pullback.saved if any(x is y.shard for y in tree_leaves(sharded))]
    assert len(shards) == len({id(x) for x in shards}) == 6
    found = dist.unshard(pullback(1.0)[0])
    tree_map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6), found, expected)


def peak_bytes(loss, depth, rows, **options):
    model = dist.fully_shard(new_model(128, depth))
    return rc.compile(loss, **options).explain(model, np.ones((rows, 128))).peak_bytes


@pytest.mark.parametrize("loss", [plain, rc.grad(plain), rc.grad(each_checkpointed)])
@pytest.mark.parametrize("budget", [0, 1])
def test_a_few_layers_are_whole_at_a_time(loss, budget):
    assert peak_bytes(loss, 12, 2, activation_memory_budget=budget) < 5 * 128 * 128 * 8


def decayed(model, x):
    return plain(model, x) + sum(np.sum(p["w"] ** 2) for p in model)


def normalised(model, x):
    for p in model:
        x = np.tanh(x @ np.tril(p["w"] / np.linalg.norm(p["w"], axis=0)))
    return np.sum(x)


@pytest.mark.parametrize("loss", [decayed, rc.grad(normalised)])
def test_what_is_computed_from_a_layer_does_not_hold_on_to_it(loss):
    assert peak_bytes(loss, 16, 2) < 7 * 128 * 128 * 8


def test_a_hook_on_a_parameter_is_given_the_whole_sum():
    def loss(model, x):
        return plain([rc.on_grad(model[0], lambda g: g.T - g.mean()), *model[1:]], x)

    found = rc.compile(rc.grad(loss), backend="numpy")(dist.fully_shard(new_model()), rows_of(RANK))
    tree_map(close, dist.unshard(found), summed_over_ranks(loss))


def test_the_budget_still_saves_activations():
    least, most = (peak_bytes(rc.grad(plain), 12, 4096, activation_memory_budget=x) for x in (0, 1))
    assert least < 0.7 * most


def test_products_read_what_was_gathered_and_write_what_is_scattered():
    def loss(weights, x):
        return np.sum(x @ weights[0] @ weights[1].T @ weights[2])

    model = dist.fully_shard([of_rank(k, (61, 61)) for k in range(3)])
    text = rc.compile(lambda *x: x[1] @ x[0][0] @ x[0][1].T).explain(model, np.ones((64, 61)))
    assert not text.kernels
    text = rc.compile(rc.grad(loss)).explain(model, np.ones((64, 61))).graphs["scheduled"]
    # Only the transposed gradient has to be turned.
    assert text.count("because it is sent") == 1


def adam(model, gradients, means, rate):
    for p, g, m in zip(model, gradients, means):
        for name in p:
            m[name] += 0.1 * (np.clip(g[name], -1, 1) ** 2 - m[name])
            p[name][:] -= rate * g[name].clip(-3, 3) / (np.sqrt(m[name]) + 1e-3)


def test_an_optimiser_sends_only_sums_of_its_numbers(way):
    whole = [new_model(), new_model()[::-1], tree_map(np.zeros_like, new_model())]
    sharded = dist.fully_shard(whole[:2])
    sharded.append([{name: np.zeros_like(w) for name, w in p.items()} for p in sharded[0]])
    assert [names for *_, names in collectives(rc.trace(adam, *sharded, 0.1))] == [("sums",)]
    adam(*whole, 0.1)
    way(adam)(*sharded, 0.1)
    tree_map(close, dist.unshard(sharded), whole)


def test_tree_map_sees_whole_arrays_and_a_gradient_can_be_clipped_in_a_branch(way):
    def f(w, x):
        g = rc.grad(lambda w: np.sum(np.sin(w)) / (SIZE if isinstance(w, dist.Sharded) else 1))(w)
        if x > 0:
            g = g / x
        return tree_map(lambda y: y / np.linalg.norm(y), [g + 1])

    whole, x = of_rank(0, (3, 3)), np.float64(2)
    close(dist.unshard(way(f)(dist.fully_shard(whole), x)), f(whole, x))


def test_a_scan_goes_along_the_whole_array_and_keeps_each_turns_value(way):
    def f(w, total):
        def turn(total, row):
            total += row
            return total, total

        return rc.scan(turn, total, w)[1], rc.associative_scan(np.add, w)

    whole = of_rank(0, (3, 5))
    found = way(f)(*dist.fully_shard([whole, np.zeros(5)]))
    tree_map(close, found, (whole.cumsum(0),) * 2)


def test_training_in_a_compiled_loop_that_replaces_its_parameters():
    def train(model, x, steps, scale):
        for _ in range(steps):
            gradients = rc.grad(plain)(model, x)
            model = [{k: p[k] - scale * g[k] for k in p} for p, g in zip(model, gradients)]
        return model, plain(model, x)

    x, compiled = rows_of(0), rc.compile(train, dynamic=True, backend="numpy")
    expected = compiled(new_model(depth=2), x, 3, 1e-2)
    found = compiled(dist.fully_shard(new_model(depth=2)), x, 3, 1e-2 / SIZE)
    assert isinstance(found[0][0]["w"], dist.Sharded)
    tree_map(close, dist.unshard(found), expected)


def test_aliases_see_later_writes(way):
    def f(w, x):
        views = w, w.T, w[1:, ::2].T, w.reshape(-1)[3:], np.split(w, [2], axis=1)[1], w[...]
        copies = w.T.reshape(-1), w[0, 1], w[np.array([2, 0])], w.copy(), w * 2
        before = x @ views[1]
        w -= 1
        views[2][0] *= 3
        return before, [np.array(each) for each in (*views, *copies)], views[1]

    whole, x = of_rank(0, (3, 5)), np.ones(5)
    held = (w := dist.fully_shard(whole)).T
    found, expected = way(f)(w, x), f(whole, x)
    tree_map(close, dist.unshard(found), expected)
    close(np.asarray(held), whole.T)
    w += 1
    close(np.asarray(found[2]), whole.T + 1)


USES = [
    lambda w: (w.shape, w.ndim, w.size, len(w), np.shape(w), w.T.shape, w.dtype.itemsize),
    lambda w: (w.sum(), np.mean(w, axis=0), w.max(axis=1), np.linalg.norm(w), np.vdot(w, w)),
    lambda w: (w + np.arange(5), np.arange(3.0) @ w, w @ w.T, w[0] * w, w + [1, 2, 3, 4, 5]),
    lambda w: (np.concatenate([w, w]), np.einsum("ij->j", w), np.where(w > 0)[0], w[w > 0]),
    lambda w: (np.where(w > 0, w, 0), -abs(w), np.round(w, 1), np.full_like(w, 2), divmod(w, 2)),
    lambda w: (np.asarray(w) * RANK, np.sum(w * np.float64(3) + 1), [row * 2 for row in w]),
    lambda w: (w.astype("f4"), np.ones_like(w, dtype=int), np.add.reduce(w), w.clip(0, 1)),
]


@pytest.mark.parametrize("way", ["plain", "numpy"], indirect=True)
@pytest.mark.parametrize("use", USES)
def test_it_reads_as_the_whole_array(way, use):
    whole = of_rank(0, (3, 5))
    found = way(lambda w: dist.unshard(use(w)))(dist.fully_shard(whole))
    tree_map(close, found, use(whole))


def writes(w):
    w[...] = w * 2
    w[1] = 5
    w[:, 2] += np.arange(3)
    w += np.arange(5)
    w[w > 6] = -1
    np.multiply(w, 2, out=w, where=w < 0)
    np.add.at(w, ([0, 0], [1, 1]), 1)
    np.dot(np.eye(3) * 2, w.copy(), out=w)
    np.copyto(w.T[0], 9)


def test_it_is_written_as_the_whole_array(way):
    w = dist.fully_shard(whole := of_rank(0, (3, 5)))
    way(writes)(w)
    writes(whole)
    close(dist.unshard(w), whole)


def added_to_scratch(w, x):
    scratch = np.zeros_like(w)
    scratch += x
    return scratch


@pytest.mark.skipif(SIZE == 1, reason="needs another rank")
@pytest.mark.parametrize("f", [added_to_scratch, lambda w, x: w * x[0], lambda w, x: w + RANK])
def test_values_that_differ_between_the_ranks_are_refused(way, f):
    with pytest.raises(ValueError, match=r"Rank [1-9] computes or writes a sharded array"):
        way(f)(dist.fully_shard(np.ones(4)), of_rank(RANK, (4,)))


def test_a_step_can_be_skipped_by_all_the_ranks(way):
    def f(w, loss):
        if np.isfinite(dist.all_reduce(loss)):
            w = w - 1
        return w * np.nan_to_num(loss * 0) + w

    for loss, expected in ((1.0, 0), (np.nan if RANK == 0 else 1.0, 1)):
        close(dist.unshard(way(f)(dist.fully_shard(np.ones(4)), np.float64(loss))), [expected] * 4)


def test_a_write_that_would_be_lost_is_refused(way):
    def f(w):
        np.asarray(w)[0] = 1

    with pytest.raises(ValueError, match="read-only"):
        way(f)(dist.fully_shard(np.ones(4)))


@pytest.mark.parametrize("shape", [(), (1,), (2,), (0, 3), (5, 3), (2, 3, 2)])
def test_sizes_need_not_divide(shape):
    whole = np.asfortranarray(of_rank(0, shape)).reshape(shape)
    w = dist.fully_shard(whole)
    close(w.shard, np.array_split(whole.ravel(), SIZE)[RANK])
    assert w.shard.base is None
    close(dist.unshard(rc.grad(lambda w: np.sum(np.sin(w)))(w)), SIZE * np.cos(whole))


@dataclasses.dataclass
class Block:
    w: np.ndarray
    b: np.ndarray
    name: str = "block"


def test_what_a_layer_is():
    def gathers(tree, arrays):
        graph = rc.trace(lambda t: sum(np.sum(x) for x in arrays(t)), dist.fully_shard(tree))
        return [len(names) for *_, names in collectives(graph)]

    def ones():
        return np.ones(3)

    assert gathers([ones(), ones()], list) == [1, 1]
    assert gathers([(ones(), ones()), (ones(),)], lambda t: [*t[0], *t[1]]) == [2, 1]
    assert gathers(Block(ones(), ones()), lambda t: [t.w, t.b, t.w]) == [2]
    assert gathers({"a.w": ones(), "a.b": ones(), "b.w": ones()}, lambda t: t.values()) == [2, 1]


def test_tied_parameters_stay_one_and_views_of_them_are_refused():
    w = np.ones((4, 4))
    tree = dist.fully_shard({"in": w, "out": w, "rate": 0.5, "none": None})
    assert tree["in"] is tree["out"] and (tree["rate"], tree["none"]) == (0.5, None)
    assert dist.fully_shard(tree)["in"] is tree["in"]
    dist.fully_shard([w[:, 0], w[:, 1]])
    with pytest.raises(rc.RefcompError, match=r"(?s)test_sharding.py.*\['out'\].* share memory"):
        dist.fully_shard({"in": w, "out": w.T})


def test_a_scalar_that_is_in_the_tree_twice_is_two_parameters():
    tree = dist.fully_shard(dict.fromkeys("ab", np.float64(1)))
    tree["a"] -= 1
    assert dist.unshard(tree) == {"a": 0, "b": 1}


def test_it_is_copied_and_pickled_on_its_own_rank():
    w = dist.fully_shard(whole := of_rank(0, (6, 2)))
    for twin in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        close(dist.unshard(twin), whole)
    kind, (rank, *rest) = w.__reduce__()
    with pytest.raises(rc.RefcompError, match=f"of rank {RANK + 1} of {SIZE}"):
        kind(rank + 1, *rest)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda w: dist.all_reduce({"w": w}), "is given a sharded array"),
        (lambda w: dist.fully_shard([SimpleNamespace(w=[np.ones(3)])]), "is not a tree"),
        (lambda w: rc.compile(lambda: dist.fully_shard(np.ones(3)))(), "Call it beforehand"),
        (lambda w: dist.fully_shard(np.array(["a"])), "has dtype <U1"),
    ],
)
def test_what_would_take_the_shard_for_the_whole_is_refused(call, text):
    with pytest.raises(rc.RefcompError, match=text):
        call(dist.fully_shard(np.ones((12, 12))))
