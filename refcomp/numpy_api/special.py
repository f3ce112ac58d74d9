"""The common functions of `scipy.special`. SciPy is no dependency, so they go by their names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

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
