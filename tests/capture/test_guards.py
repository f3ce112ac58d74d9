"""Whatever a function reads from outside is an input or a guard: nothing goes stale."""

import collections
import contextlib
import enum
import gc
import sys
import types
import typing
import weakref

import numpy as np
import pytest
from comparing import numbers, refusal, same

import refcomp as rc

X = numbers(6)
GAIN = 2


def helper(x, by=1):
    return x + by


class Model:
    offset = 1

    def __init__(self):
        self.weights = [X.copy()]
        self.options = {"power": 1}

    def activate(self, x):
        return x * 2

    def __call__(self, x):
        x = self.activate(sum(w * x for w in self.weights)) ** self.options["power"]
        return helper(x) * GAIN + self.offset + getattr(self, "extra", 0) + len(x)


def changes(model, patch):
    here = sys.modules[__name__]
    yield lambda: patch.setattr(here, "GAIN", 3)
    yield lambda: patch.setattr(here, "GAIN", 0.5)
    yield lambda: patch.setattr(helper, "__defaults__", (5,))
    yield lambda: patch.setattr(helper, "__code__", (lambda x, by: x - by).__code__)
    yield lambda: patch.setattr(here, "helper", np.negative)
    yield lambda: patch.setattr(here, "len", lambda x: 100, raising=False)
    yield lambda: patch.setattr(Model, "offset", 7)
    yield lambda: patch.setattr(Model, "activate", lambda self, x: x * 4)
    yield lambda: setattr(model, "activate", lambda x: x * 8)
    yield lambda: setattr(model, "offset", 9)
    yield lambda: setattr(model, "extra", 2)
    yield lambda: model.options.update(power=2)
    yield lambda: model.weights.append(X + 1)
    yield lambda: model.weights[0].fill(3)
    yield lambda: model.weights.__setitem__(1, np.float32(4))


def test_every_change_to_outside_state_is_seen(monkeypatch):
    model = Model()
    compiled = rc.compile(model, backend="numpy")
    for change in changes(model, monkeypatch):
        before = compiled(X)
        change()
        assert not np.array_equal(before, model(X))
        np.testing.assert_array_equal(compiled(X), model(X))


def compiles(function, *calls):
    compiled = rc.compile(function, backend="numpy")
    for arguments in calls:
        np.testing.assert_array_equal(compiled(*arguments), function(*arguments), strict=True)
    return compiled.stats.compiles


def test_a_new_float_compiles_nothing():
    assert compiles(lambda x, rate: x * (1 - rate**2), *[(X, r / 8) for r in range(9)]) == 1


def test_a_branch_on_a_float_guards_the_condition_and_not_the_value():
    calls = [(X, rate) for rate in (0.5, 0.25, -1.0, 2.0, -3.0)]
    assert compiles(lambda x, rate: x * rate if rate > 0 else -x, *calls) == 2


def test_an_int_becomes_an_input_once_it_changes():
    assert compiles(lambda x, t: x / (1 - 0.5**t) + t, *[(X, t) for t in range(1, 20)]) == 2


def test_a_changing_int_can_still_be_an_axis_or_a_size():
    calls = [(X.reshape(2, 3), k) for k in (0, 1, -1, 0)]
    compiles(lambda x, k: x.sum(axis=k)[k:] * len([0] * (k + 2)), *calls)


def test_a_fresh_lambda_with_the_same_code_compiles_nothing():
    calls = [(X, lambda y, k=k / 2: y * k) for k in range(4)]
    assert compiles(lambda x, function: function(x), *calls) == 1


def test_identity_of_arguments_is_guarded():
    compiles(lambda a, b: a + 1 if a is b else a - 1, (X, X), (X, X + 0), (X, X))
    compiles(lambda a, b: a + 1 if a is b else a - 1, (X, X + 0), (X, X))


def test_other_containers_are_read_through_guards():
    queue = collections.deque([1.0, 2.0])
    compiled = rc.compile(lambda x: x * queue[-1] + sum(queue), backend="numpy")
    compiled(X)
    queue.append(4.0)
    np.testing.assert_array_equal(compiled(X), X * 4 + 7)


def test_an_unused_value_may_be_anything():
    config = {"scale": 2.0, "file": sys.stdout, "names": np.array(["a"]), "table": {object(): 1}}
    assert compiles(lambda x: x * config["scale"], (X,), (X,)) == 1


def test_recompile_reasons_use_the_names_of_the_arguments():
    compiled = rc.compile(lambda data, config: data * config.scale, backend="numpy")
    for data, scale in [(X, 1.0), (X[:3], 1.0), (X[:3].astype("f4"), 1.0), (X[:3].astype("f4"), 1)]:
        compiled(data, types.SimpleNamespace(scale=scale))
    assert compiled.stats.recompile_reasons == [
        "data.shape == (6,)",
        "data.dtype == float64",
        "type(config.scale) is float",
    ]


def test_endless_recompilation_warns_and_goes_on():
    compiled = rc.compile(lambda x: x + 1, backend="numpy", dynamic=False)
    with pytest.warns(UserWarning, match=r"`x\.shape` keeps changing"):
        assert [len(compiled(np.ones(n))) for n in range(70)] == list(range(70))
    assert compiled.stats.compiles == 70


def overlapping(split):
    return lambda: split(numbers(40))


def test_overlap_between_arguments_is_guarded(backend):
    def function(a, b):
        a += b[::-1]
        return a * b

    splits = [
        lambda x: (x[:10], x[10:20]),
        lambda x: (x[:10], x[5:15]),
        lambda x: (x[:10], x[6:16]),
        lambda x: (x[:20:2], x[1:20:2]),
        lambda x: (x[:20:2], x[2:22:2]),
        lambda x: (x[19:9:-1], x[12:22]),
        lambda x: (x[:10], x[10:20]),
    ]
    same(function, *map(overlapping, splits), backend=backend)


def test_writing_to_an_array_that_overlaps_itself_is_refused():
    windows = np.lib.stride_tricks.as_strided(X.copy(), (4, 3), (8, 8))
    assert "overlap" in refusal(lambda x: np.add(x, 1, out=x), windows).cause


def test_raising_on_floating_point_errors_is_refused_also_after_a_plain_call():
    compiled = rc.compile(lambda x: x / 0, backend="numpy")
    compiled(X)
    with np.errstate(divide="raise"), pytest.raises(rc.RefcompError, match="errstate"):
        compiled(X)


def test_identity_of_numbers_and_tuples_is_pythons():
    default = (1, 2)
    calls = [(X, p) for p in (np.inf, float("inf"), np.nan, default, tuple([1, 2]), None)]  # noqa: C409
    compiles(
        lambda x, p: x + (p is np.inf) + 2 * (p is default) + 4 * (p in (None, np.nan)), *calls
    )


def test_comparing_and_hashing_objects_is_guarded():
    def other(x):
        return x

    compiles(lambda x, f: x + (f == helper) + {helper: 2}.get(f, 0), (X, other), (X, helper))
    a, b = Model(), Model()
    compiles(lambda x, layers: x * len(set(layers)), (X, [a, b]), (X, [a, a]))


class Scaler(typing.NamedTuple):
    base: np.ndarray = X

    def __call__(self, x):
        return x * GAIN + self.base


class Sign(enum.Enum):
    PLUS = 1

    def __call__(self, x):
        return x * GAIN * self.value


def test_methods_of_namedtuples_and_enums_are_traced(monkeypatch):
    def function(x, scaler):
        return Sign.PLUS(scaler(x)) + Scaler()(x)

    compiled = rc.compile(function, backend="numpy")
    compiled(X, Scaler())
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 5)
    np.testing.assert_array_equal(compiled(X, Scaler()), function(X, Scaler()))


def test_entries_of_a_dict_that_are_not_read_are_not_guarded():
    calls = [(X, {"rate": 0.5, "history": [0.0] * n, f"key{n}": n}) for n in range(4)]
    assert compiles(lambda x, config: x * config["rate"] + config.get("shift", 1), *calls) == 1


def test_a_dict_used_whole_is_guarded_whole():
    def function(x, table):
        return x * sum({**table}.values()) + len(table) + (helper in table)

    tables = [{"a": 1}, {"a": 1, "b": 2}, {helper: 4}, collections.defaultdict(int, a=3)]
    compiles(function, *[(X, table) for table in tables])


def test_arrays_in_a_dict_are_updated_in_place_and_numbers_replaced():
    def update(weights):
        weights["w"] -= 1

    same(update, ({"w": X},))
    rc.compile(update, backend="numpy")(weights := {"w": 1.0})
    assert weights == {"w": 0.0}


@pytest.mark.parametrize("size", [6, 5])
def test_arguments_are_not_kept_alive(size):
    compiled, holder = rc.compile(lambda h: h.x + X, backend="numpy"), Model()
    holder.x = np.ones(size)
    alive = weakref.ref(holder.x)
    with contextlib.suppress(ValueError):
        compiled(holder)
    del holder
    if size != 6:
        gc.collect()  # any exception's frames are a cycle
    assert alive() is None


def test_a_changing_index_compiles_once_more(backend):
    def store(table, row, i):
        table[i] += row
        table[0, i] = table[i, -1]
        return table[i]

    positions = [0, 1, -1, 3, 4, np.int64(2), np.uint8(3), -5]
    same(store, *[(numbers(4, 6), X, i) for i in positions], backend=backend)
    assert compiles(lambda x, i: x[i] * np.arange(1.0, 7)[2], *[(X, i) for i in range(6)]) == 2


def test_numpy_functions_of_a_float_can_decide_a_loop():
    def advance(x, duration):
        for _ in range(int(np.round(np.clip(duration, 0, 2) / 0.5))):
            x = x + duration
        return x

    assert compiles(advance, (X, 1.0), (X, 1.125), (X, 9.0)) == 1
