"""What most tests do: call a function plain and compiled, and compare."""

import copy
import warnings

import numpy as np
import pytest

import refcomp as rc
from conformance.judge import Call, judge


def numbers(*shape, dtype=np.float64, seed=0):
    """Small multiples of a quarter, whose sums and products are exact in any order."""
    values = np.random.default_rng([seed, *shape]).integers(-12, 13, shape)
    return np.asarray(values / 4 if np.dtype(dtype).kind in "fV" else values).astype(dtype)


def same(function, *calls, backend="numpy", **options):
    """Each call is a tuple of arguments, or a function that makes one. Results must be exact.

    Gives the compiled function.
    """
    made = [Call(c if callable(c) else lambda c=c: copy.deepcopy(c)) for c in calls]
    compiled = rc.compile(function, backend=backend, **options)
    verdict = judge(function, made, lambda _: compiled)
    assert verdict.passed, str(verdict)
    return compiled


def refusal(function, *args, backend="numpy", **options):
    """The RefcompError for this call, which must leave its array arguments as they were."""
    before = [x.tobytes() for x in args if isinstance(x, np.ndarray)]
    with pytest.raises(rc.RefcompError) as caught:
        rc.compile(function, backend=backend, **options)(*args)
    assert [x.tobytes() for x in args if isinstance(x, np.ndarray)] == before
    assert caught.value.advice
    return caught.value


def outcome(function, given):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*given), given
    except Exception as error:
        return error


def assert_alike(found, wanted, tolerance):
    """`tolerance` is a share of the largest element, for each width of float."""
    if isinstance(wanted, Exception) or isinstance(found, Exception):
        assert type(found) is type(wanted), [x for x in (found, wanted) if isinstance(x, Exception)]
        return
    assert type(found) is type(wanted)
    if isinstance(wanted, tuple | list):
        for x, y in zip(found, wanted, strict=True):
            assert_alike(x, y, tolerance)
    elif wanted is not None:
        x, y = np.asarray(found), np.asarray(wanted)
        share = tolerance[y.real.itemsize] if y.dtype.kind in "fc" else 0
        finite = y[np.isfinite(y)] * 1.0
        scale = abs(np.append(finite.real, finite.imag)).max(initial=1)
        np.testing.assert_allclose(x, y, 0, share * scale, strict=True)
        assert (x.flags.c_contiguous, x.flags.writeable) == (
            y.flags.c_contiguous,
            y.flags.writeable,
        )
