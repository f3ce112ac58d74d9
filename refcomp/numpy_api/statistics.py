"""Medians, covariances and the reductions that pass over NaN."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from refcomp.ir.ops import reductions
from refcomp.ir.types import is_complex, is_inexact
from refcomp.numpy_api.composing import Namespace, composes, fresh, unsupported
from refcomp.numpy_api.traced import concrete, operand, probe


def _without_nan(xp: Namespace, a: Any, value: Any) -> Any:
    """As in NumPy, only its own floats are looked at."""
    a = xp.asarray(a)
    return np.where(np.isnan(a), a.dtype.type(value), a) if a.dtype.kind in "fc" else a


def _with_identity(name: str, identity: int, xp: Namespace, a: Any, *args: Any, **rest: Any) -> Any:
    return getattr(np, name)(_without_nan(xp, a, identity), *args, **rest)


def _extreme(name: str, xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    reduce = functools.partial(getattr(np, name), axis=axis, keepdims=keepdims)
    if not is_inexact((a := xp.asarray(a)).dtype):
        return reduce(a)
    is_nan, worst = (
        np.isnan(a),
        reductions.identity(np.maximum if name == "max" else np.minimum, a.dtype),
    )
    is_empty, found = is_nan.all(axis, keepdims=keepdims), reduce(np.where(is_nan, worst, a))
    return fresh(np.where(is_empty, a.dtype.type(np.nan), found), found.miniature())


def _position(name: str, xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if (a := xp.asarray(a)).dtype.kind in "fc" and 0 not in a.sizes:
        xp.require(~np.isnan(a).all(axis), ValueError, "All-NaN slice encountered")
    a = _without_nan(xp, a, -np.inf if name == "argmax" else np.inf)
    return getattr(np, name)(a, axis, keepdims=keepdims)


for _name, _identity in (("sum", 0), ("prod", 1), ("cumsum", 0), ("cumprod", 1)):
    composes(getattr(np, f"nan{_name}"))(functools.partial(_with_identity, _name, _identity))
for _name in ("max", "min"):
    composes(getattr(np, f"nan{_name}"))(functools.partial(_extreme, _name))
    composes(getattr(np, f"nanarg{_name}"))(functools.partial(_position, f"arg{_name}"))


def _numbers(a: Any) -> Any:
    return ~np.isnan(a) if a.dtype.kind in "fc" else True


@composes(np.nanmean)
def nanmean(
    xp: Namespace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
) -> Any:
    probe(np.nanmean, a := xp.asarray(a), axis := concrete(axis), dtype)
    return np.mean(a, axis, dtype, keepdims=keepdims, where=_numbers(a))


@composes(np.nanvar)
def nanvar(xp: Namespace, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    if (a := xp.asarray(a)).dtype.kind not in "fc":
        return np.var(a, axis, ddof=ddof, keepdims=keepdims)
    counts = _numbers(a).sum(axis, keepdims=keepdims)
    found = np.var(_without_nan(xp, a, 0), axis, ddof=ddof, keepdims=keepdims, where=_numbers(a))
    return fresh(np.where(counts > ddof, found, found.dtype.type(np.nan)), found.miniature())


@composes(np.nanstd)
def nanstd(xp: Namespace, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return np.sqrt(nanvar(xp, a, axis, ddof=ddof, keepdims=keepdims))


def _median(
    function: Any, xp: Namespace, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    a, (axis, keepdims) = xp.asarray(a), concrete((axis, keepdims))
    like = probe(function, a, axis, keepdims=keepdims)
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    kept, n = (
        [m for k, m in enumerate(a.shape) if k not in axes],
        math.prod(a.shape[k] for k in axes),
    )
    if 0 in a.sizes:
        return fresh(np.mean(a, axis, keepdims=keepdims), like)
    rows = np.sort(np.moveaxis(a, axes, tuple(range(-len(axes), 0))).reshape(*kept, n))
    count = xp.full((*kept, 1), n)
    if function is np.nanmedian and a.dtype.kind in "fc":
        count = _numbers(rows).sum(-1, keepdims=True)
    middle = np.take_along_axis(rows, np.maximum(count + xp.arange(-1, 1), 0) // 2, -1)
    found = np.where(count[..., 0] % 2 == 1, middle[..., 0].astype(like.dtype), middle.mean(-1))
    if function is np.median and a.dtype.kind in "fc":
        found = np.where(np.isnan(rows[..., -1]), rows[..., -1], found)
    return fresh(np.expand_dims(found, axes) if keepdims else found, like)


for _function in (np.median, np.nanmedian):
    composes(_function)(functools.partial(_median, _function))


@composes(np.average)
def average(
    xp: Namespace, a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False
) -> Any:
    if weights is None:
        return xp.mean(a, axis, keepdims=keepdims)
    a, weights, axis = xp.asarray(a), xp.asarray(weights), concrete(axis)
    dtype = probe(np.average, a, axis, weights).dtype
    if weights.ndim not in (1, a.ndim) or (weights.ndim != a.ndim and np.ndim(axis)):
        raise unsupported("np.average with weights for several axes", "Broadcast them first.")
    wanted = a.shape if weights.ndim == a.ndim else (a.shape[axis],)
    if any(m != n for m, n in zip(weights.shape, wanted)):
        raise (TypeError if axis is None else ValueError)("Shapes of a and weights differ.")
    if weights.ndim != a.ndim:
        weights = np.moveaxis(weights[(..., *[None] * (a.ndim - 1))], 0, axis)
    total = weights.sum(axis, dtype, keepdims=keepdims)
    xp.require(total != 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    return np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total


@composes(np.cov)
def cov(
    xp: Namespace, m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None
) -> Any:
    given = [xp.asarray(each) for each in (m, y) if each is not None]
    rowvar, bias, ddof = concrete((rowvar, bias, ddof))
    probe(lambda: [np.cov(each.miniature(), ddof=ddof) for each in given])
    if not rowvar and any(each.ndim == 2 and each.sizes[0] == 1 for each in given):
        raise unsupported("np.cov of one row with rowvar=False", "Transpose it.")  # NumPys differ
    dtype = np.result_type(float, *(each.dtype for each in given))
    x = xp.concatenate([np.atleast_2d(each if rowvar else each.T) for each in given], dtype=dtype)
    if x.sizes[0] == 0:
        return xp.zeros((0, 0))
    x = x - x.mean(axis=1, keepdims=True)
    freedom = xp.maximum(xp.asarray(x.shape[1] - (int(not bias) if ddof is None else ddof)), 0)
    return np.squeeze(x @ x.T.conj() * (1 / freedom))


@composes(np.corrcoef)
def corrcoef(xp: Namespace, x: Any, y: Any = None, rowvar: Any = True) -> Any:
    if not (c := cov(xp, x, y, rowvar)).ndim:
        return c / c
    spread = np.sqrt(np.diagonal(c).real)
    c = c / spread[:, None] / spread
    for part in (c.real, c.imag) if is_complex(c.dtype) else (c,):
        np.clip(part, -1, 1, out=part)
    return c


@composes(np.isclose)
def isclose(
    xp: Namespace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False
) -> Any:
    x: Any = operand(xp.recorder, a)
    y: Any = operand(xp.recorder, b)
    y = y if is_inexact(y.dtype) else y * 1.0
    found = (abs(x - y) <= atol + rtol * abs(y)) & xp.isfinite(y) | (x == y)
    return found | xp.isnan(x) & xp.isnan(y) if concrete(equal_nan) else found


@composes(np.allclose)
def allclose(xp: Namespace, *args: Any, **kwargs: Any) -> Any:
    return xp.all(xp.isclose(*args, **kwargs)).item()
