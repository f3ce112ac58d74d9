"""Assignments to outside state take effect as in Python.

Each program is a function that gives the function to compile, and the state that it changes.
"""

import collections
import functools
import threading
import types
from dataclasses import dataclass

import numpy as np
import pytest

import refcomp as rc

STEPS = 6
PROGRAMS, SETTLING = [], []


def program(settles=True):
    """One that `settles` must stop compiling after its third call."""

    def register(make):
        PROGRAMS.append(make)
        SETTLING.extend([make] * settles)
        return make

    return register


def described(x):
    if isinstance(x, np.ndarray):
        return "array", x.dtype, x.tolist()
    if isinstance(x, dict):
        return type(x).__name__, [(k, described(v)) for k, v in x.items()]
    if isinstance(x, list | tuple | collections.deque):
        return type(x).__name__, [described(item) for item in x]
    names = getattr(x, "__slots__", None) or getattr(x, "__dict__", None)
    if names is None:
        return type(x).__name__, x
    return type(x).__name__, {n: described(getattr(x, n, "unset")) for n in names}


def argument(step):
    return np.roll([1.0, -2.0, 4.0, 0.5], step) * (-1) ** (step // 2) * (step + 1)


def history(make, wrap, steps=STEPS):
    function, state = make()
    function, seen = wrap(function), []
    for step in range(steps):
        try:
            outcome = described(function(argument(step)))
        except (IndexError, ValueError, KeyError, AttributeError, NameError) as error:
            outcome = type(error)
        seen.append((outcome, described(state() if callable(state) else state)))
    return seen, function


def space(**fields):
    return types.SimpleNamespace(**fields)


@program()
def running_mean():
    class Norm:
        def __init__(self):
            self.mean, self.steps, self.rate = np.zeros(4), 0, 0.5

        def __call__(self, x):
            self.steps += 1
            self.mean = (1 - self.rate) * self.mean + self.rate * x
            self.rate *= 0.5
            self.last = x[1:], {"sum": x.sum(), "first": float(x[0])}
            return (x - self.mean) * self.steps

    norm = Norm()
    return norm, lambda: norm


calls = 0


def count():
    global calls
    calls += 1


@program()
def a_global():
    global calls
    calls = 0

    def f(x):
        count()
        count()
        return x * calls

    return f, lambda: calls


@program()
def a_nonlocal():
    total = np.zeros(4)

    def read():
        return total

    def f(x):
        nonlocal total
        total = total + x
        return read() * 2

    return f, read


@program()
def a_cache_by_step():
    cache, s = {}, space(step=0)

    def f(x):
        cache[s.step] = x * 2
        cache["latest"] = cache[s.step] + cache.get(s.step - 1, x)
        cache.pop(s.step - 2, None)
        s.step += 1
        return len(cache)

    return f, cache


@program()
def a_cache_that_fills_once():
    cache = {}

    def f(x):
        if x.shape not in cache:
            cache[x.shape] = np.arange(len(x)) + x
        return x * cache[x.shape] + cache.setdefault("b", x + 1)

    return f, cache


@program()
def a_log():
    log = [0.0]

    def f(x):
        log.append(float(x.sum()))
        log.extend([log[-1] + log[-2]])
        return x * len(log) if log else x

    return f, log


@program()
def a_ring():
    ring, s = [np.zeros(4) for _ in range(50)], space(at=0)

    def f(x):
        ring[s.at] = ring[s.at - 1] + x
        s.at += 1
        return ring[s.at - 1] * 2

    return f, ring


@program()
def a_window():
    window = collections.deque(maxlen=2)
    return (lambda x: window.append(x.max())), window


@program()
def an_optimiser():
    @dataclass
    class Layer:
        w: np.ndarray

    layers, moments = [Layer(np.ones(4)), Layer(np.full(4, 2.0))], {"m": [np.zeros(4)] * 2}

    def f(x):
        grads = rc.grad(lambda layers: (layers[0].w * layers[1].w * x).sum())(layers)
        for k, (layer, g) in enumerate(zip(layers, grads)):
            moments["m"][k] = moments["m"][k] / 2 + g.w
            layer.w = layer.w - moments["m"][k] / 4

    return f, (layers, moments)


@program()
def items_change_under_a_loop():
    weights = {"a": np.ones(4), "b": np.ones(4)}

    def f(x):
        weights["a"] = x + 1
        for name, w in weights.items():
            weights["b"] = weights["b"] + 1
            weights[name] = w + x

    return f, weights


@program()
def slots_properties_and_deletion():
    class Slotted:
        __slots__ = ("a", "b")

        @property
        def double(self):
            return self.a * 2

        @double.setter
        def double(self, value):
            self.a = value / 2

    s = Slotted()
    s.a = np.ones(4)

    def f(x):
        s.double += x
        s.b = 1
        del s.b
        return hasattr(s, "b")

    return f, s


@program()
def classes_modules_and_functions():
    class Base:
        made = 0

    class Child(Base):
        pass

    module, child = types.ModuleType("settings"), Child()
    module.scale = 1.0

    def f(x):
        Base.made += 1
        module.scale *= 2
        f.calls += 1
        return x * child.made * Child.made * module.scale + f.calls

    f.calls = 0
    return f, lambda: (Base.made, module.scale, f.calls)


@program()
def a_cached_property_and_vars():
    class Table:
        @functools.cached_property
        def rows(self):
            return np.arange(4.0) * self.scale

    table = Table()

    def f(x):
        vars(table)["scale"] = x[0]
        return table.rows + table.rows

    return f, table


@program()
def counters():
    tally, groups = collections.Counter(), collections.defaultdict(float)

    def f(x):
        tally["calls"] += 1
        groups["sum"] += x.sum()

    return f, (tally, groups)


@program(settles=False)
def any_method():
    stack, names, recent = [1, 2], set(), collections.OrderedDict(a=1, b=2, c=3)

    def f(x):
        stack.insert(0, stack.pop() + 1)
        stack.reverse()
        names.add(len(names))
        recent.move_to_end(next(iter(recent)))
        recent["b"] = recent.pop("b") + 1
        return x * sum(stack) + np.array(stack).max()

    return f, (stack, names, recent)


@program()
def in_branches():
    s, log, pair = space(best=np.float64(0), wins=0), [], [np.zeros(4), np.zeros(4)]

    def f(x):
        if x.sum() > s.best:
            s.best, s.where = x.sum(), x.copy()
            s.wins += 1
            log.append(x[0])
        else:
            pair[0], pair[1] = [p + x for p in pair[::-1]]
        return s.best

    return f, (s, log, pair)


@program()
def in_loops():
    s, table = space(turns=0, sum=np.zeros(4)), {"total": np.float64(0)}

    def f(x):
        while np.abs(x).max() > 3:
            x = x / 2
            s.turns += 1
            s.last = x + 1
        for i in range(100):
            s.sum = s.sum + x
            table["total"] += x[i % 4]
        return s.turns

    return f, (s, table)


@program()
def read_after_a_write_that_may_not_happen():
    s = space(value=np.zeros(4))

    def f(x):
        rc.cond(x[0] > 0, lambda: setattr(s, "value", x * 2), lambda: None)
        return s.value + 1

    return f, s


@program()
def set_up_in_the_first_turn():
    s = space(h=None)

    def f(x):
        s.h = None
        for i in range(40):
            s.h = x * i if s.h is None else s.h + x

    return f, s


@program()
def errors_keep_earlier_changes():
    s, log, table = space(before=0, after=0, x=np.zeros(4), turns=0), [], np.arange(6.0)

    def f(x):
        s.before += 1
        s.x = (s.x + x)[::-1]
        log.append(x[0])
        for i in range(40):
            s.turns += 1
            s.found = table[int(x[i % 4])]
        s.after += 1
        if x[1] > 0:
            raise ValueError("positive")
        s.after += 10

    return f, (s, log)


@program()
def a_last_check_that_repeats_the_one_before():
    s = space(calls=0, table=np.zeros((2, 6)), at=np.array([1, 2]))

    def f(x):
        s.calls += 1
        s.table[:, s.at] += x[0]

    return f, s


@program()
def an_error_that_tracing_meets():
    s = space(x=np.zeros(4))

    def f(x):
        s.x = s.x + x
        return {}["missing"]

    return f, s


@program()
def inside_a_gradient():
    s, table = space(mean=np.zeros(4), calls=0, steps=0), np.arange(12.0)

    def layer(x):
        s.mean = s.mean / 2 + x
        s.calls += 1
        return x * x

    def f(x):
        s.steps += 1
        rows = np.abs(x).astype(int)
        g = rc.grad(lambda y: (table[rows] * rc.checkpoint(layer)(y) + layer(y)).sum())(x)
        return g + s.mean

    return f, s


def eager(function):
    """Plain Python, in which only the transforms compile."""
    return function


@program()
def a_loop_that_may_not_run():
    class Shared:
        turns = 0

    own = space(last=1)

    def f(x):
        for _ in range(int(x[0])):
            own.last = 7
            Shared.turns += 1

    return f, lambda: (own, Shared.turns)


@program()
def a_log_that_is_read_back():
    losses, window = [1.0, 2.0], collections.deque(maxlen=100)

    def f(x):
        losses.append(x.sum())
        losses[-1] += 1
        window.append(x.max())
        return sum(losses[-2:]) / len(window)

    return f, (losses, window)


@program(settles=False)
def the_end_of_short_containers():
    losses, window = [], collections.deque(maxlen=2)

    def f(x):
        losses.append(x.sum())
        window.append(x.max())
        return losses[-3:], len(window)

    return f, (losses, window)


@program()
def a_subclass_that_calls_its_base():
    class Doubling(dict):
        def __getitem__(self, key):
            return dict.__getitem__(self, key) * 2

    table = Doubling(a=np.ones(4))

    def f(x):
        table["a"] = table["a"] + x

    return f, table


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("make", PROGRAMS)
def test_state_is_as_python_leaves_it(make, backend, dynamic):
    compiler = functools.partial(rc.compile, backend=backend, dynamic=dynamic)
    assert history(make, compiler)[0] == history(make, eager)[0]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("make", SETTLING)
def test_steps_do_not_recompile(make, freeze):
    _, compiled = history(make, functools.partial(rc.compile, backend="numpy", freeze=freeze), 14)
    assert compiled.stats.compiles <= 4, compiled.stats.recompile_reasons


def test_a_gradient_changes_state_once():
    s = space(mean=np.zeros(2), calls=0)

    def loss(x):
        s.mean, s.calls = s.mean + x, s.calls + 1
        return (x * x).sum()

    for _ in range(3):
        assert rc.grad(rc.checkpoint(loss))(np.array([1.0, 2.0])).tolist() == [2, 4]
    assert (s.mean.tolist(), s.calls) == ([3, 6], 3)


def test_stored_arrays_share_memory_as_in_numpy(backend):
    s = space()

    @rc.compile(backend=backend)
    def f(x):
        s.given, s.new = x, x + 1
        s.part = s.new[1:]
        s.new *= 2
        return s.new

    result = f(x := np.ones(3))
    assert s.given is x and s.new is result and s.part.base is result
    assert s.part.tolist() == [4, 4]


@pytest.mark.parametrize("kind", [space, dict, list])
def test_objects_that_become_one_are_noticed(kind):
    def f(a, b):
        if isinstance(a, types.SimpleNamespace):
            a.x = 5.0
            return b.x
        a[0] = 5.0
        return b[0]

    def new():
        return {space: space(x=1.0), dict: {0: 1.0}, list: [1.0]}[kind]

    compiled, shared = rc.compile(f, backend="numpy"), new()
    assert [compiled(new(), new()), compiled(shared, shared), compiled(new(), new())] == [1, 5, 1]


def test_keys_that_become_equal_are_noticed():
    @rc.compile(backend="numpy", dynamic=True)
    def f(table, i, j):
        table[i] = 1.0
        return table[j]

    assert [f({2: 0.0, 3: 0.0}, *keys) for keys in [(2, 3), (3, 3), (3, 2)]] == [0, 1, 0]


def test_explain_changes_nothing():
    s = space(n=0)
    rc.compile(lambda: setattr(s, "n", 1), backend="numpy").explain()
    assert s.n == 0


local, log, box = threading.local(), [], space(n=0, a=space(v=1.0), b=space(v=2.0))


def stores_a_function(x):
    box.f = lambda: x


def stores_in_a_thread_local(x):
    local.x = x


def grows_in_a_loop(x):
    while x.sum() < 10:
        x = x * 2
        log.append(x)


def changes_under_vmap(x):
    return rc.vmap(lambda y: setattr(box, "n", y) or y)(x)


def changes_in_a_hook(x):
    return rc.grad(lambda y: rc.on_grad(y, lambda g: setattr(box, "n", g)).sum())(x)


def chooses_an_object(x):
    box.chosen = box.a if x[0] > 0 else box.b


def changes_its_type_in_a_branch(x):
    if x[0] > box.n:
        box.n = x


def replaces_a_method(x):
    Exception.note = x


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (stores_a_function, "box.f"),
        (stores_in_a_thread_local, "local.x"),
        (grows_in_a_loop, "list"),
        (changes_under_vmap, "box.n"),
        (changes_in_a_hook, "box.n"),
        (chooses_an_object, "box.chosen"),
        (changes_its_type_in_a_branch, "box.n"),
        (replaces_a_method, "Exception.note"),
    ],
)
def test_what_cannot_be_replayed_is_refused_by_name(function, name):
    before = described((log, box))
    with pytest.raises(rc.RefcompError, match=name) as caught:
        rc.compile(function, backend="numpy")(np.ones(2))
    assert caught.value.location.file == __file__
    assert described((log, box)) == before


def test_verify_refuses_state():
    with pytest.raises(rc.RefcompError, match="repeat its changes"):
        rc.compile(lambda: setattr(box, "n", 1), verify=True)()


def with_op(body):
    op = rc.custom_op(effectful=True)(body)
    op.def_shape(lambda x: None)
    return op


def test_an_op_and_the_program_cannot_share_what_changes():
    state, lines, total = space(n=0, other=0), [], 0

    def bump(x):
        state.n += 10

    def add(x):
        nonlocal total
        total += 1

    reads, bumps = with_op(lambda x: print(state.n)), with_op(lambda x: bump(x))
    logs, adds = with_op(lambda x: lines.append("op")), with_op(add)
    for function, name in [
        (lambda x: (setattr(state, "n", 1), reads(x)), "state.n"),
        (lambda x: (bumps(x), state.n), "n of state"),
        (lambda x: (lines.append("before"), logs(x)), "lines"),
        (lambda x: (adds(x), total), "of .*"),
    ]:
        with pytest.raises(rc.RefcompError, match=f"both use .*{name}"):
            rc.compile(function, backend="numpy")(np.ones(2))
    rc.compile(lambda x: (bumps(x), setattr(state, "other", 1)), backend="numpy")(np.ones(2))
    assert (state, lines, total) == (space(n=10, other=1), [], 0)
