"""`verify=True` passes right programs, and leaves the caller what a plain call would."""

import collections
import dataclasses
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest

import refcomp as rc
from benchmarks.programs import transformer_block

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def verified(function, **options):
    return rc.compile(function, verify=True, **{"backend": "numpy", **options})


def newton(x):
    y, turns = x.copy(), 0
    while np.abs(np.exp(y) - x).max() > 1e-5:
        y, turns = y - 1 + x * np.exp(-y), turns + 1
    return y, turns


def partly_empty(x):
    floats, integers = np.empty_like(x), np.empty(x.shape, np.int32)
    floats[::2], integers[1:] = x[::2], 3
    return floats * 2, integers + 1


def scattered(x):
    total = np.zeros(3, x.dtype)
    np.add.at(total, np.arange(len(x)) % 3, x)
    return total


def never_looping(x):
    total = 0
    while total > x[0] ** 2:
        total += x[1]
    return total


LIBERTIES = {
    "cancelling sum": (lambda x: (x - x.mean()).sum(), normal(100_001) + 50),
    "long strided sum": (lambda x: x.sum(axis=0), np.full((200_000, 3), 0.1, np.float32)),
    "variance": (lambda x: (x.var(), x.std(axis=0)), normal(20_000, 3) + 1000),
    "product": (lambda x: (x @ x.T - x @ x.T[::-1][::-1], x.T.prod()), 1 + normal(20, 900) / 99),
    "identity": (lambda x: np.sin(x) ** 2 + np.cos(x) ** 2 - 1, normal(50_000)),
    "rounding after": (lambda x: (1e4 + np.exp(x)) - 1e4, normal(50_000)),
    "steps": (lambda x: (np.floor(np.exp(np.log(x))), np.exp(np.log(x)) < x), np.arange(1.0, 999)),
    "poles": (
        lambda x: (np.tanh(x) == 1, 1 / (1 - np.tanh(x)), np.log(1 - np.tanh(x))),
        normal(999) + 9,
    ),
    "mask": (lambda x: x[np.exp(np.log(x)) < x], np.arange(1, 999, dtype=np.float32)),
    "iteration": (newton, np.linspace(1, 3, 50, dtype=np.float32)),
    "empty": (partly_empty, normal(1001)),
    "float16": (
        lambda x: (x.sum(axis=0), x.cumsum(axis=0), scattered(x[:, 0])),
        np.ones((9000, 2), np.float16),
    ),
    "bfloat16": (lambda x: x.sum(), np.ones(1000, ml_dtypes.bfloat16)),
    "undefined cast": (lambda x: x.astype(np.uint8), np.array([1e30, -7, np.nan, 3] * 9)),
    "zeros": (lambda x: (np.maximum(x, -x), x.min()), np.array([0.0, -0.0] * 20)),
    "scan": (lambda x: rc.associative_scan(lambda a, b: a + b, x), normal(500)),
    "number that meets": (never_looping, normal(2)),
}


@pytest.mark.parametrize("name", LIBERTIES)
def test_a_documented_difference_passes(name):
    function, x = LIBERTIES[name]
    found = verified(function, backend="c")(x)
    if name != "empty":
        np.testing.assert_equal(found, rc.compile(function, backend="c")(x))


def test_a_transformer_block_passes():
    weights = (normal(*shape) / 8 for shape in [(64, 192), (64, 64), (64, 128), (128, 64)])
    inputs = np, normal(9, 64), *weights
    found = verified(transformer_block)(*inputs)
    np.testing.assert_allclose(found, transformer_block(*inputs), atol=1e-4)


COUNTS = np.zeros(3)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Model:
    weights: np.ndarray

    @rc.compile(verify=True, backend="numpy")
    def step(self, pair, *, rate=1.0):
        self.weights -= rate * np.exp(pair.first)
        pair.first[1:] += pair.second[:0:-1]
        COUNTS[1:] += 1
        return {"view": self.weights[::-2], "model": Model(pair.second * 2), "self": self}


def test_each_write_happens_once_and_aliases_are_kept():
    def play(step):
        memory, model = np.arange(12.0), Model(np.ones(5))
        COUNTS[:] = 0
        result = step(model, Pair(memory[:10:2], memory[2:7]), rate=0.5)
        assert result["self"] is model and np.shares_memory(result["view"], model.weights)
        return memory, model.weights, COUNTS.copy(), result["view"], result["model"].weights

    np.testing.assert_equal(play(Model.step), play(Model.step.__wrapped__))


def test_an_exception_is_numpys_with_the_writes_before_it():
    def fail(x, k):
        x += 1
        return x[k]

    x = np.zeros(3)
    with pytest.raises(IndexError):
        verified(fail)(x, np.array([7]))
    assert x.tolist() == [1, 1, 1]


def test_a_refusal_comes_before_the_plain_run():
    log, x = [], np.zeros(3)

    def logging(x):
        x += 1
        log.append(x)

    with pytest.raises(rc.RefcompError) as caught:
        verified(logging)(x)
    assert type(caught.value) is rc.RefcompError and not log and not x.any()


def test_the_reference_runs_a_nested_compiled_function_plain():
    inner, checked = rc.compile(lambda x: x + 1), verified(lambda x: x * 2)
    assert verified(lambda x: checked(inner(x)))(np.ones(2)).tolist() == [4, 4]
    assert inner.stats.compiles == checked.stats.compiles == 0


def test_gradients_batches_and_pullbacks_pass():
    def loss(w):
        return np.tanh(w).sum()

    x = normal(4, 3)
    expected = 1 - np.tanh(x) ** 2
    for found in (
        verified(lambda x: rc.vmap(rc.grad(loss))(x))(x),
        rc.grad(verified(loss))(x),
        rc.vjp(verified(loss), x)[1](np.float32(1))[0],
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_threads_that_share_an_array_lose_no_write():
    total = np.zeros(2000)

    @verified
    def add(x):
        total[:] += x

    threads = [threading.Thread(target=lambda: [add(1.0) for _ in range(10)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (total == 40).all()


def test_pickling_keeps_the_option():
    function = verified(partly_empty)
    assert type(pickle.loads(pickle.dumps(function))) is type(function)
    assert pickle.loads(pickle.dumps(Model.step)) is Model.step


@pytest.mark.parametrize("bad", [None, 1, ""])
def test_a_bad_option_is_refused(bad):
    with pytest.raises(TypeError, match="verify must be"):
        rc.compile(abs, verify=bad)


def test_nothing_is_imported_without_the_option(run_python):
    script = "import sys, refcomp as rc\nrc.compile(abs)\nprint('refcomp.verify' in sys.modules)"
    assert run_python(script) == "False\n"


@pytest.mark.gpu
def test_device_arrays_are_compared_on_the_host():
    def step(x, y):
        x += np.exp(y)
        return {"total": x.sum(), "rows": x[1:]}

    x, y = normal(64, 33), normal(33)
    on_device, outside = rc.to_device((x, y), "cuda")
    result = rc.compile(step, verify=True)(on_device, outside)
    rc.compile(lambda x: step(x, outside), verify=True)(on_device)
    assert isinstance(result["rows"], rc.DeviceArray)
    np.testing.assert_allclose(rc.to_numpy(on_device), x + 2 * np.exp(y), atol=1e-5)
