"""Loop shapes that exist only for speed: each is chosen where it should be, and is right."""

import numpy as np
import pytest

import refcomp as rc

each_sizing = pytest.mark.parametrize("dynamic", [False, True])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def whole(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


def source_after_checking(function, *arguments, dynamic=False, tolerance=0.0):
    compiled = rc.compile(function, backend="c", dynamic=dynamic)
    mine, theirs = ([x.copy("K") for x in arguments] for _ in range(2))
    for found, wanted in zip([compiled(*mine), *mine], [function(*theirs), *theirs], strict=True):
        np.testing.assert_allclose(found, wanted, rtol=tolerance, strict=True)
    return compiled.explain(*arguments).source


@each_sizing
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(64, 128), (65, 129), (191, 67), (3, 130, 257)])
def test_a_transpose_runs_in_tiles(shape, dtype, dynamic):
    def f(x, y):
        x += y.swapaxes(-1, -2)[..., ::-1, :]
        return x * 2

    x, y = whole(shape, dtype), whole((*shape[:-2], shape[-1], shape[-2]), dtype)
    assert "top = " in source_after_checking(f, x, y, dynamic=dynamic)


@each_sizing
@pytest.mark.parametrize("shape", [(1000,), (3, 517), (70_001,)])
def test_a_long_chain_runs_in_stages(shape, dynamic):
    def f(x, y):
        is_large, old = x > 0.5, x + 1
        x[...] = np.sin(y) + 2
        y[...] = np.where(is_large, np.exp(x), np.log(old * x))
        return np.tanh(y) * old

    x, y = np.random.default_rng(0).random((2, *shape))
    assert "_tile[" in source_after_checking(f, x, y, dynamic=dynamic, tolerance=1e-13)


@pytest.mark.parametrize(("rows", "together"), [(1024, 4), (1023, 3), (1022, 2), (1021, 1)])
def test_long_rows_are_reduced_side_by_side(rows, together):
    def f(matrix, vector, total):
        total += matrix[::-1] @ vector
        return total

    source = source_after_checking(f, whole((rows, 301)), whole(301), whole(rows))
    assert source.count("RC_KERNEL") == 1
    assert source.count("[0];") - source.count("arguments[0];") == together


@pytest.mark.parametrize("reduce", [np.sum, np.max, np.argmin, np.count_nonzero])
@pytest.mark.parametrize("length", [600, 4098])
def test_a_reduction_of_the_whole_is_not_taken_for_one_of_rows(length, reduce):
    source_after_checking(lambda x: x - reduce(x), whole(length, np.int64).cumsum())


@each_sizing
@pytest.mark.parametrize("dtype", [np.int32, np.float64])
@pytest.mark.parametrize("rows", [67, 255, 256, 333])
def test_wide_rows_are_streamed(rows, dtype, dynamic):
    def f(x, weights):
        columns = x.var(0), weights @ x, x.max(0) - x.min(0), (x > 8).any(0)
        return np.stack(columns)

    x, weights = whole((rows, 3072), dtype), whole(rows, dtype)
    source = source_after_checking(f, x, weights, dynamic=dynamic, tolerance=1e-13)
    assert ("if (top)" in source) != dynamic
    source_after_checking(lambda x: x[:, 3:2090].sum(0), x, dynamic=dynamic)
    source_after_checking(lambda x: x.argmin(0) + x.sum(0), x, dynamic=dynamic)


def test_any_number_of_wide_rows_is_streamed():
    compiled = rc.compile(lambda x: x.sum(0), backend="c")
    for rows in (70, 71, 2, 64, 128, 129, 1000):
        np.testing.assert_array_equal(compiled(x := whole((rows, 1024))), x.sum(0))
    assert compiled.stats.compiles == 2
    assert "if (top)" in compiled.explain(x).source


def log_sum_exp(x, axis):
    peak = x.max(axis, keepdims=True)
    return peak.squeeze(axis) + np.log(np.exp(x - peak).sum(axis))


@each_sizing
@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("special", [0.0, -np.inf, np.inf, np.nan, 1e30])
@pytest.mark.parametrize("count", [1, 40_000, 150_001])
def test_a_long_softmax_is_right_whatever_fills_its_pieces(count, special, axis, dynamic):
    x = np.random.default_rng(0).normal(0, 30, (2, 150_001))
    x[0, :count] = special
    source_after_checking(lambda x: log_sum_exp(x, axis), x, dynamic=dynamic, tolerance=1e-14)


def test_a_long_softmax_takes_its_maximum_and_its_sum_in_one_pass():
    x = np.random.default_rng(0).normal(0, 3, 1 << 18)
    source = source_after_checking(lambda x: log_sum_exp(x, None), x, tolerance=1e-14)
    assert sum("&x[" in kernel for kernel in source.split("RC_KERNEL")) == 1
    assert "prefetch" in source


def test_a_shift_that_is_not_the_maximum_is_left_alone():
    x = np.zeros((2, 100_000))
    x[0, 5] = np.inf
    source_after_checking(lambda x: np.exp(x - x.max(1)[::-1, None]).sum(1), x)


@each_sizing
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("ufunc", [np.maximum, np.minimum])
def test_a_running_extremum_is_taken_among_lanes(ufunc, dtype, dynamic):
    x = whole(1003).cumsum().astype(dtype)
    x[900] = np.nan if x.dtype.kind == "f" else 0
    assert "earlier" in source_after_checking(lambda x: ufunc.accumulate(x), x, dynamic=dynamic)


@pytest.mark.parametrize("shape", [(5000,), (37, 1000)])
def test_a_running_sum_has_numpys_bits(shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    source_after_checking(lambda x: x.cumsum(-1), x)


@pytest.mark.parametrize("shift", [-9, -1, 0, 1, 9])
def test_a_scalar_loop_keeps_its_order_and_its_roundings(shift):
    def f(x, y):
        total = np.float32(0)
        for i in range(10, len(x) - 10):
            x[i + shift] = x[i] * y[i] + y[i]
        for i in range(len(x)):
            total += x[i] * y[i]
        return total

    source_after_checking(f, *np.random.default_rng(0).random((2, 20_000), np.float32))


@each_sizing
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [None, 4])
def test_alternating_signs_are_not_fused_with_their_products(count, dtype, dynamic):
    def in_a_loop(a, b, c):
        for i in range(len(a) // 2):
            c[2 * i] = a[2 * i] * b[2 * i] - c[2 * i]
            c[2 * i + 1] = a[2 * i + 1] * b[2 * i + 1] + c[2 * i + 1]
        return c

    def in_a_kernel(a, b, c):
        return np.stack([a[k] * b[k] + c[k] if k % 2 else a[k] * b[k] - c[k] for k in range(count)])

    arrays = np.random.default_rng(0).random((3, 1000), dtype)
    source_after_checking(in_a_kernel if count else in_a_loop, *arrays, dynamic=dynamic)
