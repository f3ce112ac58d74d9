"""Every kind of generated kernel: its results on each machine, its cubin, and its text."""

import copy
import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import refcomp as rc
from emitters.triton import compiler
from emitters.triton.launches import Setting, write_launches
from emitters.triton.target import TARGET
from refcomp.runtime.executor import routine_steps
from refcomp.schedule.schedule import prepare, schedule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def whole(*shape, dtype=np.float32, low=-4, high=5):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def with_nans(*shape):
    x = whole(*shape)
    x[1::3, shape[1] // 2 :: 7] = np.nan
    x[0] = -np.inf
    return x


def updated(update, *arguments):
    def function(x, *rest):
        update(x, *rest)
        return x

    return function, *arguments


def at(ufunc):
    return lambda *arguments: ufunc.at(*arguments)


def assign(x, places, values):
    x[places] = values


def centre_in_place(x):
    x -= x.max(1, keepdims=True)


def smooth(u):
    for _ in range(2):
        u[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def one_by_one(x, y):
    return -x, x / y, np.sqrt(x), np.maximum(x, y), np.fmod(x, y), np.ldexp(x, 3), x * 0.1, x < y


def integers(x, y):
    return x * y, x // y, x % y, x >> y, ~x, -x, np.gcd(x, y), x ** (y & 7), np.minimum(x, y)


EDGES = np.array([0.0, -0.0, 1, -3, 0.1, 1e-40, 3e38, np.inf, -np.inf, np.nan])
PLACES = whole(700, dtype=np.int64, low=-9, high=9)

KINDS = {
    "float32": (one_by_one, EDGES.astype("f")[:, None], EDGES.astype("f")),
    "float64": (one_by_one, EDGES[:, None], EDGES),
    "int8": (integers, *whole(2, 300, dtype=np.int8, low=-128, high=128)),
    "uint64": (integers, *whole(2, 300, dtype=np.uint64, low=-99, high=99)),
    "scalars": (integers, np.array(-12, np.int32), np.array(9, np.int32)),
    "halves": (
        lambda x, y: (x * x, np.where(x > 0, y, -0.0)),
        whole(70, dtype=ml_dtypes.bfloat16),
        whole(70, dtype=np.float16),
    ),
    "bytes as bools": (lambda x: (~x, x.sum()), np.arange(9, dtype=np.uint8).view(bool)),
    "transpose": (lambda x, y: x + y.T, whole(70, 130), whole(130, 70)),
    "division in an address": (lambda x, y: x.T.reshape(6, 35) + y, whole(10, 21), whole(6, 35)),
    "positions": (lambda x: x + np.arange(50) * 2**33, whole(50, dtype=np.int64)),
    "short rows": (lambda x: (x.max(1), x.argmax(1), x.argmin(1)), with_nans(9, 100)),
    "long rows": (
        lambda x, y: ((x * y).min(1), (x * y).argmax(1), (x * y).sum(1)),
        with_nans(4, 9001).astype(float),
        whole(9001, dtype=float, low=1),
    ),
    "columns": (lambda x: (x.sum(0), x.argmin(0), x.max(0)), with_nans(700, 40)),
    "everything": (lambda x: (x.sum(), x.argmax()), whole(50001)),
    "nested": (lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(1), whole(50, 20), whole(7, 20)),
    "broadcast sum": (lambda x: np.broadcast_to(x, (9, 50)).sum(1), whole(9, 1)),
    "sum of negative zeros": (lambda x: (x.sum(1), x.cumsum(1)), -np.zeros((2, 64))),
    "long scan": (lambda x: x.cumsum(1), whole(2, 20000)),
    "scan of columns": (lambda x: np.maximum.accumulate(x), with_nans(40, 700).T.copy()),
    "gather": (lambda x, i: x[i], whole(9, 33), PLACES),
    "last wins": updated(assign, whole(9, 5), PLACES, whole(700, 5)),
    "atomic sum": updated(at(np.add), whole(9), PLACES, whole(700)),
    "subnormal sum": updated(at(np.add), whole(9) * 1e-42, PLACES, whole(700) * 1e-42),
    "atomic float maximum": updated(at(np.maximum), whole(9), PLACES, with_nans(2, 700)[1]),
    "atomic product": updated(at(np.multiply), whole(9, dtype=int), PLACES, PLACES * 2 + 1),
    "ordered": updated(at(np.add), whole(9, 3, dtype="b"), PLACES[:50], whole(50, 3, dtype="b")),
    "stencil": updated(smooth, whole(9, 1024)),
    "interior": updated(assign, whole(1100), np.s_[3:1027], whole(1024)),
    "in place": updated(centre_in_place, whole(300, 12)),
    "product": (lambda a, b: a @ b.T + 1, whole(2, 40, 24), whole(33, 24)),
}


def fresh(arguments):
    return [copy.copy(x) for x in arguments]


def grids(function, *arguments):
    program = schedule(prepare(rc.trace(function, *arguments), TARGET), TARGET)
    return write_launches(routine_steps(program), Setting(program.name))


def source(function, *arguments):
    (kernel,) = rc.compile(function, backend="triton").explain(*arguments).kernels
    return "\n".join(line for line in kernel.source.splitlines() if "# " not in line)


def huge(*shape):
    """Its pages are never touched, so it takes no memory."""
    return np.empty(shape, np.int8)


@pytest.mark.parametrize("kind", KINDS)
def test_kernel_gives_numpys_bits(machine, kind):
    function, *arguments = KINDS[kind]
    expected = function(*fresh(arguments))
    actual = rc.compile(function, backend="triton")(*fresh(arguments))
    for found, wanted in zip(*(x if isinstance(x, tuple) else [x] for x in (actual, expected))):
        np.testing.assert_array_equal(found, wanted, strict=True)
        if kind == "sum of negative zeros":
            np.testing.assert_array_equal(np.signbit(found), np.signbit(wanted))


@pytest.mark.parametrize("kind", KINDS)
def test_kernel_builds_without_a_gpu(kind):
    pytest.importorskip("triton")
    kernels = [grid.kernel for grid in grids(*KINDS[kind])]
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in compiler.build_all(kernels, 90))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_lane_that_adds_many_numbers_keeps_its_error(machine, dtype, monkeypatch):
    # With one piece of work counted as enough, the sum is not split.
    monkeypatch.setattr("emitters.triton.TARGET", replace(TARGET, parallel_pieces=1))
    x = np.full(200 * 4096, 0.1, dtype)
    total = rc.compile(lambda x: x.sum(), backend="triton")
    assert "for " in total.explain(x).kernels[0].source
    np.testing.assert_array_max_ulp(total(x), dtype(math.fsum(x)), 1)
    x[5] = np.inf
    assert total(x) == np.inf


def test_the_last_block_of_a_long_odd_array_is_the_only_masked_one(machine):
    x = whole(2**20 + 1, dtype=np.int8)
    assert source(lambda x: x + 1, x).count("mask=") == 2
    np.testing.assert_array_equal(rc.compile(lambda x: x + 1, backend="triton")(x), x + 1)


def test_softmax_loads_each_row_once():
    def softmax(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    text = source(softmax, whole(300, 4096))
    assert text.count("tl.load") == text.count("libdevice.exp") == 1
    assert "weights = libdevice.exp" in text
    assert "# test_kernels.py:" in rc.compile(softmax, backend="triton").explain(whole(9, 9)).source
    assert "for " not in text and "mask" not in text and "int64" not in text


def test_offsets_are_wide_only_beyond_32_bits():
    pytest.importorskip("triton")
    assert "int64" not in source(lambda x: x + 1, huge(2**30))
    assert "int64" in source(lambda x: x + 1, huge(2**31 + 5))
    for program in ((lambda x: x + 1, huge(2**31 + 5)), (lambda x: x.argmax(1), huge(520, 2**22))):
        assert compiler.build_all([grid.kernel for grid in grids(*program)], 90)


def test_only_a_kernel_that_overwrites_what_it_loads_has_a_barrier():
    assert "debug_barrier" in source(centre_in_place, whole(300, 12))
    assert "debug_barrier" not in source(lambda x: x - x.max(1, keepdims=True), whole(300, 12))


def test_users_names_cannot_hide_ours(machine):
    def function(tl, libdevice, range):
        maximum = np.maximum(tl, libdevice)
        i0 = np.maximum(maximum, np.floor(range))  # """ ends nothing \
        return i0

    x = whole(3, 50)
    np.testing.assert_array_equal(rc.compile(function, backend="triton")(*x), function(*x))


def test_explaining_does_not_import_triton(run_python):
    script = """
import sys, numpy as np, refcomp as rc
text = rc.compile(lambda x: (x @ x).sum(), backend="triton").explain(np.ones((64, 64))).source
print("tl.dot" in text, "triton" in sys.modules)
"""
    assert run_python(script).split() == ["True", "False"]


def test_a_missing_gpu_is_reported_before_anything_is_written(run_python):
    pytest.importorskip("triton")
    script = """
import numpy as np, refcomp as rc
def bump(x): x += 1
x = np.zeros(3)
try:
    rc.compile(bump, backend="triton")(x)
except rc.RefcompError as error:
    print("TRITON_INTERPRET=1" in str(error), x.any())
"""
    assert run_python(script, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="").split() == [
        "True",
        "False",
    ]
