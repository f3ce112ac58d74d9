"""The error function, from SciPy and from `math`."""

import math

import numpy as np
import pytest
from scipy import special

import refcomp as rc
from refcomp.ir import ops

each_backend = pytest.mark.parametrize("backend", ["numpy", "c"])


@each_backend
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_error_is_within_two_ulp(backend, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-7, 7, 100_000), 2 ** rng.uniform(-120, 5, 20_000)])
    x = x.astype(dtype)
    found = rc.compile(lambda x: special.erf(x), backend=backend)(x)
    exact = np.array([math.erf(each) for each in x.tolist()])
    assert found.dtype == dtype
    assert (abs(found - exact) <= 2 * np.spacing(abs(exact).astype(dtype))).all()


@each_backend
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values_are_scipys(backend, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, 1e30, -10, np.nan], dtype)
    found = rc.compile(lambda x: special.erf(x), backend=backend)(x)
    np.testing.assert_array_equal(found, special.erf(x))
    np.testing.assert_array_equal(np.signbit(found[:-1]), np.signbit(x[:-1]))


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.int64, bool])
def test_it_takes_what_a_ufunc_takes(dtype):
    def f(x, out):
        special.erf(x, out=out)
        return special.erf(x), special.erf(x[1]), out

    x = np.arange(-2, 3).astype(dtype)
    for found, wanted in zip(rc.compile(f)(x, np.ones(5)), f(x, np.ones(5)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-7, strict=True)


def test_it_has_a_derivative_and_a_batched_form():
    x, step = np.linspace(-3, 3, 41), 1e-6
    slopes = rc.compile(rc.vmap(rc.grad(lambda x: special.erf(x))))(x)
    wanted = (special.erf(x + step) - special.erf(x - step)) / (2 * step)
    np.testing.assert_allclose(slopes, wanted, atol=1e-9)


def test_math_erf_runs_in_a_loop():
    def total(x):
        found = 0.0
        for i in range(len(x)):
            found += math.erf(x[i])
        return found

    x = np.linspace(-1, 3, 500)
    assert rc.compile(total)(x) == pytest.approx(total(x), rel=1e-14)


@pytest.mark.parametrize("function", [special.gamma, lambda x: np.ufunc.__call__(special.gamma, x)])
def test_another_special_function_is_a_library_call(function):
    compiled, x = rc.compile(lambda x: function(x)), np.array([1.0, 3.0, 5.0])
    assert compiled(x).tolist() == [1, 2, 24]
    assert any(isinstance(node.op, ops.Call) for node in rc.trace(lambda x: function(x), x).nodes)
