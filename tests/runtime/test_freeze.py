"""`freeze=True`."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import refcomp as rc


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def test_what_follows_from_the_weights_is_folded(backend):
    w, scale, b = whole_numbers(90, 70), whole_numbers(90, 1), whole_numbers(2, 90)

    def layer(x):
        return x @ (w * scale).T + b.sum(axis=0)

    compiled, x = rc.compile(layer, backend=backend, freeze=True), whole_numbers(20, 70)
    np.testing.assert_array_equal(compiled(x), layer(x))
    graphs = compiled.explain(x).graphs
    assert "multiply" in graphs["functional"] and "multiply" not in graphs["simplified"]


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[3:, 5:], np.s_[::-1, ::2]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_weights_are_packed_once_for_any_number_of_rows(view, dtype):
    w = whole_numbers(60, 75).astype(dtype)

    def layer(x):
        return x @ w[view], w[1] * 1

    compiled = rc.compile(layer, backend="c", freeze=True, dynamic=True)
    for rows in (40, 7):
        x = whole_numbers(rows, len(w[view])).astype(dtype)
        for result, expected in zip(compiled(x), layer(x)):
            np.testing.assert_array_equal(result, expected)
    assert compiled.stats.compiles == 1
    if view[1].step is None:
        assert "is_b_packed = 1" in compiled.explain(x).source


def test_a_change_in_place_is_not_seen_but_another_array_is():
    w = np.ones(3)
    frozen, plain = (rc.compile(lambda x: x + w, freeze=flag) for flag in (True, False))
    assert frozen(0.0)[0] == plain(0.0)[0] == 1
    w[:] = 2
    assert (frozen(0.0)[0], plain(0.0)[0]) == (1, 2)
    w = np.full(3, 3.0)
    assert frozen(0.0)[0] == 3
    assert frozen.stats.recompile_reasons == ["w is the array that was frozen"]


def test_arguments_and_what_is_written_stay_inputs():
    state = np.zeros(4)
    half = state[:2]

    @rc.compile(freeze=True)
    def step(params):
        state[:] += params["x"]
        return half * 1

    x = np.ones(4)
    assert step({"x": x}).tolist() == [1, 1]
    x *= 2
    assert step({"x": x}).tolist() == [3, 3]
    assert step.stats.compiles == 1


def test_a_value_that_is_no_truth_value_is_refused():
    with pytest.raises(TypeError, match="freeze must be True or False"):
        rc.compile(freeze="yes")


@pytest.mark.parametrize("first", [False, True])
def test_an_array_that_only_some_calls_write_is_not_frozen(first):
    def make():
        w = np.zeros(4)
        half = w[:2]

        def f(x, trains):
            if trains:
                half[:] += x
                return x
            return w[1:3] * 1

        return f

    compiled, plain = rc.compile(make(), freeze=True), make()
    for trains in (first, not first, True, False, True, False):
        np.testing.assert_array_equal(compiled(np.ones(2), trains), plain(np.ones(2), trains))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_masked_negative_exponent_is_no_error(backend, freeze):
    bases, exponents = np.array([2, 2, 2]), np.array([-1, 2, 3])

    def f(x):
        return x + np.power(bases, exponents, out=np.zeros(3, int), where=exponents >= 0)

    np.testing.assert_array_equal(rc.compile(f, backend=backend, freeze=freeze)(1), f(1))
    with pytest.raises(ValueError, match="negative integer powers"):
        rc.compile(lambda x: x + bases**exponents, backend=backend, freeze=freeze)(1)


class Quantised:
    """int8 weights with a scale for each output channel, to stand on the right of `@`."""

    def __init__(self, rows, columns):
        self.q = np.random.default_rng(0).integers(-128, 128, (rows, columns), np.int8)
        self.scale = np.float32(2) ** (whole_numbers(columns) - 3)

    def __array_ufunc__(self, ufunc, method, x, weights):
        return ufunc(x, self.q * self.scale)


@pytest.mark.parametrize("rows", [1, 9, 40])
def test_int8_weights_in_nested_wrappers_are_never_widened_in_memory(backend, rows):
    model = {"layers": [Quantised(300, 130)]}
    compiled = rc.compile(lambda x: x @ model["layers"][0], backend=backend, freeze=True)
    x = whole_numbers(rows, 300)
    np.testing.assert_array_equal(compiled(x), x @ model["layers"][0])
    report = compiled.explain(x)
    assert "i8[300, 130]" in report.graphs["simplified"]
    assert "i8[" not in report.graphs["simplified"].splitlines()[0]
    if backend != "numpy":
        assert report.peak_bytes < 300 * 130


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_each_form_of_an_int8_product(backend, dtype, freeze):
    pytest.importorskip("ml_dtypes")
    q, cube = (whole_numbers(*shape).astype(np.int8) for shape in [(600, 45), (2, 600, 20)])
    scale = whole_numbers(600, 1).astype(dtype)

    def f(x):
        w, wide = q.astype(dtype), np.float32 if x.itemsize == 2 else dtype
        products = x @ w, w.T @ x.T, x[:, :45] @ w.T, x @ (w * scale), x @ cube.astype(dtype)
        return [y.astype(dtype).astype(wide) for y in (*products, x[0] @ w[:, ::-2])]

    compiled = rc.compile(f, backend=backend, freeze=freeze, dynamic=True)
    for rows in (9, 20):
        x = whole_numbers(rows, 600).astype(dtype)
        for found, expected in zip(compiled(x), f(x)):
            np.testing.assert_array_equal(found, expected)


def test_a_scale_that_is_not_moderate_stays_where_it_is(backend):
    q, scale = np.array([[0, 1] * 10] * 20, np.int8), np.full(20, np.inf, np.float32)
    q[0] = 1
    x = np.ones((20, 20), np.float32)
    with np.errstate(all="ignore"):
        expected = x @ (q * scale)
    found = rc.compile(lambda x: x @ (q * scale), backend=backend, freeze=True)(x)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.parametrize("rows", [(), (9,)])
def test_one_copy_of_the_weights_is_kept(dtype, rows):
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    def call_both():
        compiled(np.ones((*rows, 2048), np.float32), "one")
        compiled(np.ones((*rows, 2048), np.float32), "another")

    model = {"w": np.ones((2048, 64), dtype)}
    compiled = rc.compile(lambda x, mode: x @ model["w"], freeze=True, dynamic=False)
    call_both()
    tracemalloc.start()
    try:
        model["w"] = np.ones((2048, 4096), dtype)
        size, original = model["w"].nbytes, weakref.ref(model["w"])
        call_both()
        assert 2 * size <= held() < 2.2 * size
        model["w"] = np.ones((2048, 64), dtype)
        assert original() is None
        call_both()
        assert held() < 0.2 * size
    finally:
        tracemalloc.stop()
