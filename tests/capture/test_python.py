"""The Python that the tracer interprets gives what Python gives."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import random
import types

import numpy as np
import pytest
from comparing import numbers, refusal, same

import refcomp as rc

X = numbers(6)
Pair = collections.namedtuple("Pair", "left right")


class Mode(enum.Enum):
    UP = 1
    DOWN = -1


@dataclasses.dataclass(frozen=True)
class State:
    position: np.ndarray
    step: float = 0.5
    history: list = dataclasses.field(default_factory=list)

    def moved(self):
        return dataclasses.replace(self, position=self.position + self.step)


class Layer:
    bias = 1.0

    def __init__(self, scale):
        self.__scale = scale

    @property
    def scale(self):
        return self.__scale

    @staticmethod
    def twice(x):
        return x + x

    @classmethod
    def unit(cls):
        return cls(1.0)

    def __call__(self, x):
        return self.twice(x) * self.scale + self.bias


class Shifted(Layer):
    def __call__(self, x):
        return super().__call__(x) - 3


class Stack:
    def __init__(self, *layers):
        self.layers = layers

    def __len__(self):
        return len(self.layers)

    def __getitem__(self, position):
        return self.layers[position]


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
def shifted(x, *, by=1):
    return x + by


def halves(x):
    yield x[: len(x) // 2]
    yield x[len(x) // 2 :]


def loops_and_jumps(x):
    for i in range(10):
        if i % 2:
            continue
        if i > 6:
            break
        x = x + i
    else:
        x = x * 100
    count = 3
    while count:
        count -= 1
        x = x * 2
    return x


def unpacking(x):
    first, *middle, (a, b) = [x, x + 1, x + 2, (x[0], x[1])]
    options = {**{"by": 2}}
    return first, *middle, a * b, shifted(*[x], **options)


def closures(x):
    total = 0

    def add(y, weight=2):
        nonlocal total
        total = total + y * weight

    add(x)
    add(x, weight=-1)
    late = [lambda: i for i in range(3)]  # noqa: B023
    return total + sum(f() for f in late)


def comprehensions(x):
    rows = [x * i + j for i in range(3) if i != 1 for j in (0, 10)]
    named = {f"row{k:02}": row for k, row in enumerate(rows)}
    return named, (y := x + 1) * y, len({n % 2 for n in x.shape})


def builtins(x):
    parts = sorted([x[:3], x[:1], x[:2]], key=len)
    total = functools.reduce(operator.add, map(np.sum, parts))
    pairs = [a * b for a, b in itertools.product([x, -x], repeat=2)]
    return total, pairs, abs(x), divmod(x, 2), max(x.shape), list(map(np.zeros, [1, 2]))


def types_and_dtypes(x):
    facts = [type(x) is np.ndarray, isinstance(x[0], float), isinstance(x, list | tuple)]
    facts += [x.dtype == np.float64, x.dtype.type is np.float64, hasattr(x, "value")]
    return facts, x.dtype.type(2) * x, np.finfo(x.dtype).eps, np.issubdtype(x.dtype, np.floating)


def classes(x):
    stack = Stack(Layer.unit(), Shifted(0.5))
    for layer in stack:
        x = layer(x)
    return x * len(stack), Pair(x, Mode.DOWN.value)._replace(left=-x)


def matching(x):
    results = []
    for option in ("sum", None, (2, 3), 1.5):
        match option:
            case "sum" | "total":
                results.append(x.sum())
            case None:
                results.append(x)
            case (rows, columns) if rows < columns:
                results.append(x.reshape(rows, columns))
            case float():
                results.append(x * option)
    return results


def exceptions(x):
    try:
        x += 1
        y = x + np.ones(4)
    except ValueError:
        y = x * 2
    else:
        y = x * 3
    finally:
        x[0] = 9
    return y


def generators_and_imports(x):
    from numpy import concatenate

    return concatenate(list(halves(x))[::-1]), copy.copy(x), math.prod(x.shape)


class Halved:
    def __init__(self, data):
        self.data = data

    @property
    def whole(self):
        return self.data * 2

    @whole.setter
    def whole(self, value):
        self.data[...] = value / 2

    def __mul__(self, other):
        return NotImplemented

    def __rmul__(self, other):
        return self.data


class Other(Halved):
    pass


def setters_and_reflected_operators(x):
    held = Halved(x)
    held.whole += 1
    twin = copy.deepcopy({"a": held, "b": held})
    twin["a"].data += 1
    return held * Other(x + 1), twin["b"].data, [*reversed(Stack(x, 1))]


@np.errstate(divide="ignore")
def array_namespace(x):
    xp = x.__array_namespace__()
    total = xp.zeros(6)
    total += x[np.s_[::-1]] / 0
    return total, [x[i] * mode.value for i in np.ndindex(2) for mode in Mode]


def constants_as_sizes(x):
    cuts = np.cumsum(np.array([1, 2]))
    width = int(np.ceil(np.array(x.shape).prod() / 4))
    return np.split(x, cuts), x[:width], [x[i] for i in np.arange(2)], x[np.arange(6) % 2 == 0]


@pytest.mark.parametrize(
    "function",
    [
        loops_and_jumps,
        unpacking,
        closures,
        comprehensions,
        builtins,
        types_and_dtypes,
        classes,
        matching,
        exceptions,
        generators_and_imports,
        constants_as_sizes,
        setters_and_reflected_operators,
        array_namespace,
        shifted,
        Shifted(2.0),
        Shifted(2.0).__call__,
        functools.partial(shifted, by=3),
        np.negative,
        np.sum,
    ],
)
def test_gives_what_python_gives(function):
    same(function, (X,), (X + 1,))


def test_no_arguments_at_all(backend):
    same(lambda: np.arange(5) * 2, (), (), backend=backend)


def test_lambdas_that_share_a_line_are_told_apart():
    for function in (lambda x: x + 1, lambda x: x - 1, (lambda k: lambda x: x * k)(3)):
        same(function, (X,))


def test_dataclasses_go_in_and_come_out():
    result = rc.compile(lambda state: state.moved().moved(), backend="numpy")(State(X))
    assert type(result) is State and result.step == 0.5
    np.testing.assert_array_equal(result.position, X + 1)


def test_an_outside_object_is_returned_as_itself():
    config, items = types.SimpleNamespace(), [1.0]
    result = rc.compile(lambda: (config, items), backend="numpy")()
    assert result[0] is config and result[1] is items


def test_an_attribute_that_holds_an_array_is_updated_in_place():
    def step(body):
        body.position += 1

    body = types.SimpleNamespace(position=X.copy())
    rc.compile(step, backend="numpy")(body)
    np.testing.assert_array_equal(body.position, X + 1)


def test_a_users_exception_is_raised_after_the_writes_before_it(backend):
    def function(x):
        x += 1
        raise KeyError("shape", x.shape)

    same(function, (X,), (X,), backend=backend)
    with pytest.raises(KeyError) as caught:
        rc.compile(function, backend=backend)(X.copy())
    assert caught.value.args == ("shape", (6,))
    assert "raise KeyError" in caught.value.__notes__[0]


def test_python_floats_keep_pythons_errors(backend):
    same(lambda x, h: x / h + 1 / h, (X, 2.0), (X, 0.0), (X, 4.0), backend=backend)
    same(lambda x, h: x * math.sqrt(h), (X, 4.0), (X, -1.0), (X, 9.0), backend=backend)
    same(lambda x: 1 / float(x[0]), (X + 10,), (X * 0,), backend=backend)
    same(lambda x: math.sqrt(x[0]) * 2, (X * 0 + 4,), (X * 0 - 4,), backend=backend)


def index_a_list_by_a_value(x):
    x += 1
    return [1, 2][x.argmax()]  # here


def draw(x):
    x += 1
    x += random.random()  # here


def ask(x):
    x += 1
    input(x)  # here


def sort(x):
    x += 1
    return np.array_str(x)  # here


def unknown_argument(x):
    x += 1
    return np.interp(x, x, x, period=3)  # here


def go_wide(x):
    x += 1
    return x.astype(np.clongdouble)  # here


def hide_a_check(x):
    try:
        return x[x.astype(int)]  # here
    except IndexError:
        return x


def hide_a_refusal(x):
    try:
        return np.array_str(x)  # here
    except Exception:
        return x


def define_a_class(x):
    class Inner:  # here
        pass


def return_a_function(x):
    return lambda: x  # here


def recurse(x):
    return recurse(x)  # here


def spin(x):
    for _ in itertools.count():
        pass  # here


@pytest.mark.parametrize(
    "function",
    [
        index_a_list_by_a_value,
        draw,
        ask,
        sort,
        unknown_argument,
        go_wide,
        hide_a_check,
        hide_a_refusal,
        define_a_class,
        return_a_function,
        recurse,
        spin,
    ],
)
def test_a_refusal_names_the_line_and_changes_nothing(function):
    error = refusal(function, X.copy())
    assert error.location.file == __file__
    assert error.location.text.endswith("# here")


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        (X.astype("m8[s]"), "timedelta64"),
        (X.astype(">f8"), ">f8"),
        (X.astype(object), "object"),
        (np.ma.array(X), "MaskedArray"),
        (X.view(np.recarray), "recarray"),
        (np.zeros(49, np.uint8)[1:].view(np.float64), "aligned"),
        (types.SimpleNamespace(), "SimpleNamespace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_that_kernels_cannot_take_is_named(argument, cause):
    error = refusal(lambda data: np.exp(data), argument)
    assert cause in error.cause and "data" in error.cause


class Bound:
    def __init__(self, weight):
        self.weight, self.predict = weight, self.linear

    def linear(self, x):
        return x * self.weight


class Dotted(dict):
    __getattr__ = dict.get


def test_copies_of_outside_objects_behave_as_the_originals_class_does():
    def function(x):
        window, twin = history.copy(), copy.deepcopy(net)
        window.append(x)
        twin.weight += 1
        return sum(window), history == [1.0, 2.0], twin.predict(x), counts.copy()["new"], dotted.k

    history, net = collections.deque([1.0, 2.0], maxlen=2), Bound(1.0)
    counts, dotted = collections.defaultdict(int), Dotted(k=3)
    same(function, (X,))
    assert "deque" in refusal(lambda x: copy.deepcopy(collections.deque([x])), X).cause
