"""The common functions of `scipy.special`. SciPy is no dependency, so they go by their names."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomp.numpy_api import by_example
from refcomp.numpy_api.composing import Namespace, fresh, lowering_of, require_real
from refcomp.numpy_api.dispatch import scipy_lowerings
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import concrete, probe

Function = Callable[..., Any]


def _theirs(name: str) -> Any:
    return getattr(sys.modules["scipy.special"], name)


def _special(body: Function) -> Function:
    def lowering(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
        return lowering_of(_theirs(body.__name__), body)(recorder, *args, **kwargs)

    scipy_lowerings[body.__name__] = lowering
    return body


def _other_ufunc(ufunc: np.ufunc, recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    return lowering_of(ufunc, functools.partial(by_example.call, ufunc))(recorder, *args, **kwargs)


scipy_lowerings[np.ufunc] = _other_ufunc


def _in_its_dtype(xp: Namespace, name: str, x: Any, *args: Any) -> tuple[Any, Any]:
    """With a miniature of the result."""
    like = probe(_theirs(name), x := xp.asarray(x), *args)
    require_real(name, like.dtype)
    return x.astype(like.dtype, copy=False), like


@_special
def expit(xp: Namespace, x: Any, /) -> Any:
    x, like = _in_its_dtype(xp, "expit", x)
    small = np.exp(np.where(x < 0, x, -x))  # so that no derivative overflows
    return fresh(np.where(x < 0, small, 1) / (1 + small), like)


@_special
def log_expit(xp: Namespace, x: Any, /) -> Any:
    x, like = _in_its_dtype(xp, "log_expit", x)
    return fresh(np.where(x < 0, x, 0) - np.log1p(np.exp(np.where(x < 0, x, -x))), like)


@_special
def logit(xp: Namespace, x: Any, /) -> Any:
    x, like = _in_its_dtype(xp, "logit", x)
    is_central = abs(x - 0.5) < 0.2  # where the quotient is near 1
    near = 2 * np.arctanh(np.where(is_central, 2 * x - 1, 0))
    return fresh(np.where(is_central, near, np.log(x / (1 - x))), like)


_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156
_STIRLING_FROM = 10.5


def _polynomial(coefficients: Any, x: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


@functools.cache
def _about_two(terms: int) -> list[float]:
    """The Taylor series of gammaln(2 + t) / t."""
    zeta = _theirs("zetac")
    return [1 - np.euler_gamma, *((-1) ** k * float(zeta(k)) / k for k in range(2, terms))]


def _log_gamma(x: Any) -> Any:
    """For x > 0. Each form gets only numbers of its own range, to keep the derivative finite."""
    is_large = x > _STIRLING_FROM
    large, small = np.where(is_large, x, _STIRLING_FROM), np.where(is_large, 2, x)
    tail = _polynomial(_STIRLING, 1 / (large * large)) / large + (math.log(2 * math.pi) - 1) / 2
    t = small - (n := np.rint(small))
    factors = np.where(n < 1, small * (small + 1), np.where(n < 2, small, 1))
    for k in range(2, int(_STIRLING_FROM)):
        factors = factors * np.where(n > k, t + k, 1)
    near = t * _polynomial(_about_two(3 * x.itemsize + 4), t)
    near = near + np.where(n < 2, -np.log(factors), np.log(factors))
    return np.where(is_large, (large - 0.5) * (np.log(large) - 1) + tail, near)


@_special
def gammaln(xp: Namespace, x: Any, /) -> Any:
    x, like = _in_its_dtype(xp, "gammaln", x)
    negative = np.where(x < 0, x, -0.5)
    wave = abs(np.sin(np.pi * (negative - np.rint(negative))))
    positive = _log_gamma(np.where(x < 0, 1 - x, x))
    found = np.where(x < 0, math.log(math.pi) - np.log(wave) - positive, positive)
    found = np.where((x <= 0) & (x == np.rint(x)), np.inf, found)
    return fresh(np.where(x == -np.inf, float(_theirs("gammaln")(-np.inf)), found), like)


@_special
def softmax(xp: Namespace, x: Any, axis: Any = None) -> Any:
    e = np.exp((x := xp.asarray(x)) - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _finite_peak(x: Any, axis: Any) -> Any:
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(peak), peak, 0)


@_special
def log_softmax(xp: Namespace, x: Any, axis: Any = None) -> Any:
    x, like = _in_its_dtype(xp, "log_softmax", x, concrete(axis))
    shifted = x - _finite_peak(x, axis)
    return fresh(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)), like)


@_special
def logsumexp(xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a, like = _in_its_dtype(xp, "logsumexp", a, axis := concrete(axis), None, concrete(keepdims))
    peak = _finite_peak(a := np.atleast_1d(a), axis)
    found = np.log(np.exp(a - peak).sum(axis, keepdims=True)) + peak
    return fresh(found if keepdims else np.squeeze(found, axis), like)
