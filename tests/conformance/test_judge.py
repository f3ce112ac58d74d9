"""The judge passes plain NumPy, and fails an engine for each way of differing from it."""

import numpy as np
import pytest

import refcomp as rc
from conformance.dtypes import BFLOAT16, FLOATS
from conformance.judge import Call, Outcome, judge
from conformance.tolerance import EXACT, EXACT_BUT_ZEROS, Tolerance, first_difference


def verdict_on(function, impostor):
    call = Call(lambda: [np.arange(8.0)[1::2]])
    assert judge(function, [call], lambda same: same).passed
    return judge(function, [call], lambda _: impostor)


def increment(x):
    x += 1


def increment_and_spill(x):
    x += 1
    x.base[0] = 9


def write_then_fail(x):
    x[0] = 5
    return x[9]


def twice(x):
    return x, x


DIFFERENCES = {
    "value": (lambda x: x + 1, lambda x: np.nextafter(x + 1, 9), "element [0]"),
    "zero's sign": (lambda x: x * 0, lambda x: x * -0.0, "-0.0"),
    "dtype": (lambda x: x + 1, lambda x: (x + 1).astype(np.float32), "float32"),
    "shape": (lambda x: x + 1, lambda x: x[None] + 1, "[1, 4]"),
    "0-d array": (np.sum, lambda x: np.array(x.sum()), "not NumPy scalar"),
    "Python scalar": (np.sum, lambda x: float(x.sum()), "Python float"),
    "container": (twice, lambda x: [x, x], "list of 2"),
    "length": (twice, lambda x: (x,), "tuple of 1"),
    "lost write": (increment, lambda x: None, "buffer"),
    "write beside the view": (increment, increment_and_spill, "element [0]"),
    "lost view": (lambda x: x[1:], lambda x: x[1:].copy(), "does not share"),
    "lost copy": (lambda x: x * 1, lambda x: x, "shares memory"),
    "merged results": (lambda x: (-x, -x), lambda x: twice(-x), "shares memory"),
    "missing exception": (lambda x: x[9], lambda x: x[3], "no exception"),
    "write lost to an exception": (write_then_fail, lambda x: x[9], "buffer"),
}


@pytest.mark.parametrize("function, impostor, mention", DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_difference_is_wrong(function, impostor, mention):
    verdict = verdict_on(function, impostor)
    assert verdict.outcome is Outcome.WRONG
    assert mention in verdict.detail


def test_a_later_call_may_not_overwrite_an_earlier_result():
    buffer = np.empty(4)
    calls = [Call(lambda: [np.ones(4)]), Call(lambda: [np.zeros(4)])]
    verdict = judge(np.negative, calls, lambda _: lambda x: np.negative(x, out=buffer))
    assert verdict.outcome is Outcome.WRONG


@pytest.mark.parametrize("function", [np.negative, lambda x: x[9]])
def test_a_refusal_is_not_a_pass(function):
    def refuse(x):
        raise rc.RefcompError("Not today.")

    assert verdict_on(function, refuse).outcome is Outcome.REFUSED


@pytest.mark.parametrize("function", [np.negative, lambda x: x[9]])
def test_an_exception_that_numpy_does_not_raise_is_a_crash(function):
    assert verdict_on(function, lambda x: x.reshape(3)).outcome is Outcome.CRASHED


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("start", [0.0, 1.0, 100.0])
def test_ulps_are_counted_in_the_results_dtype(dtype, start):
    expected = np.array([start], dtype)
    for steps in (4, 5):
        actual = (expected.view(f"u{dtype.itemsize}") + steps).view(dtype)
        assert (first_difference(expected, actual, Tolerance(ulps=4)) is None) == (steps == 4)


def test_ulps_are_measured_from_the_precise_result():
    step = np.finfo(np.float32).eps
    precise, expected = np.array([1.5]), np.float32([1.5 + 3 * step])
    assert not first_difference(expected, expected - 7 * step, Tolerance(ulps=4), precise)
    assert first_difference(expected, expected + 2 * step, Tolerance(ulps=4), precise)


@pytest.mark.parametrize("pair", [(np.inf, 3e38), (np.nan, 1), (1, np.nan), (np.inf, -np.inf)])
def test_no_tolerance_covers_nan_or_infinity(pair):
    assert first_difference(*np.array(pair, BFLOAT16)[:, None], Tolerance(ulps=1e9))


def test_nan_payloads_never_count_and_zero_signs_can_be_waived():
    assert not first_difference(np.array([np.nan]), np.array([-np.nan]), EXACT)
    assert not first_difference(np.array([0.0]), np.array([-0.0]), EXACT_BUT_ZEROS)
