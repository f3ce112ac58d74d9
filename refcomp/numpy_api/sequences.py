"""Functions of evenly spaced samples: ranges, differences, filters and interpolation."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refcomp.ir.types import is_complex
from refcomp.numpy_api.complex_parts import joined
from refcomp.numpy_api.composing import Namespace, along, composes, unsupported
from refcomp.numpy_api.traced import concrete, extent_of, integer, operand, probe
from refcomp.shapes.environment import Relation

_ABSENT: Any = object()


@composes(np.linspace)
def linspace(
    xp: Namespace,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    size, endpoint = extent_of(xp.recorder, num), bool(concrete(endpoint))
    message = "Number of samples, {}, must be non-negative."
    xp.recorder.require([Relation(size, ">=", 0)], ValueError, message, size)
    num, own = integer(xp.recorder, size), probe(np.linspace, start, stop, 2, device=device).dtype
    start, stop = (operand(xp.recorder, x) for x in (start, stop))
    delta, gaps = xp.asarray(xp.subtract(stop, start, dtype=own)), xp.asarray(num - endpoint)
    places = xp.arange(num)[(..., *[None] * delta.ndim)]
    y, divisor = places.astype(own), np.maximum(gaps, 1).astype(own)
    step = delta / divisor
    y = np.where((step == 0).any(), y / divisor * delta, y * step)  # it may have underflowed
    y = (y + start).astype(own)
    y = np.where((places == gaps) & (gaps > 0), stop, y).astype(own) if endpoint else y
    y = np.moveaxis(y, 0, axis) if concrete(axis) else y
    if dtype is not None:
        y = (np.floor(y) if np.issubdtype(dtype, np.integer) else y).astype(dtype)
    return (y, step if num > endpoint else np.nan) if concrete(retstep) else y


@composes(np.diff)
def diff(
    xp: Namespace, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = _ABSENT, append: Any = _ABSENT
) -> Any:
    if (n := concrete(n)) == 0:
        return a
    probe(np.diff, a := xp.asarray(a), min(n, 1), axis := concrete(axis))
    axis = normalize_axis_index(axis, a.ndim)
    slab = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    parts = [xp.asarray(x) for x in (prepend, a, append) if x is not _ABSENT]
    if len(parts) > 1:
        a = np.concatenate([x if x.ndim else np.broadcast_to(x, slab) for x in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


def _correlated(xp: Namespace, a: Any, v: Any, mode: str) -> Any:
    """`v` is no longer than `a`. The ends sum fewer terms, and so do not meet its infinities."""
    dtype, n = np.result_type(a.dtype, v.dtype), v.shape[0]
    a, v = a.astype(dtype, copy=False), v.astype(dtype, copy=False)
    middle = np.lib.stride_tricks.sliding_window_view(a, n) @ v
    if mode == "valid":
        return middle
    ends = []
    for start, count in zip(
        (1 - n, middle.shape[0]) if mode == "full" else (-(n // 2), middle.shape[0]),
        (n - 1, n - 1) if mode == "full" else (n // 2, n - 1 - n // 2),
    ):
        places = xp.arange(count)[:, None] + xp.arange(n) + start
        terms = np.take(a, places, mode="clip") * v
        ends.append(terms.sum(1, dtype, where=(places >= 0) & (places < a.shape[0])))
    return np.concatenate([ends[0], middle, ends[1]])


def _signals(xp: Namespace, function: Any, a: Any, v: Any, mode: Any) -> tuple[Any, Any]:
    probe(function, a := xp.asarray(a), v := xp.asarray(v), mode)
    if not isinstance(mode, str):
        raise unsupported(f"The mode {mode!r}", 'Give "full", "same" or "valid".')
    return np.atleast_1d(a), np.atleast_1d(v)


@composes(np.convolve)
def convolve(xp: Namespace, a: Any, v: Any, mode: Any = "full") -> Any:
    a, v = _signals(xp, np.convolve, a, v, mode)
    a, v = (v, a) if v.shape[0] > a.shape[0] else (a, v)
    return _correlated(xp, a, v[::-1], mode)


@composes(np.correlate)
def correlate(xp: Namespace, a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = _signals(xp, np.correlate, a, v, mode)
    v = v.conj()
    if v.shape[0] > a.shape[0]:
        return _correlated(xp, v, a, mode)[::-1].copy()
    return _correlated(xp, a, v, mode)


@composes(np.interp)
def interp(space: Namespace, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (space.asarray(each) for each in (x, xp, fp))
    probe(np.interp, x, xp, fp, left, right)
    message = "fp and xp are not of the same length."
    space.recorder.require([Relation(xp.count, "==", fp.count)], ValueError, message)
    if is_complex(fp.dtype):
        ends = [
            [end if end is None else f(end) for end in (left, right)]
            for f in (space.real, space.imag)
        ]
        z = joined(*(interp(space, x, xp, y, *end) for y, end in zip((fp.real, fp.imag), ends)))
        return z if z.ndim else z[()]
    x, xp, fp = (each.astype(np.float64, copy=False) for each in (x, xp, fp))
    y = fp[0]
    if xp.shape[0] > 1:
        j = np.clip(np.searchsorted(xp, x, "right") - 1, 0, xp.shape[0] - 2)
        x0, x1, y0, y1 = (np.take(each, j + k, mode="clip") for each in (xp, fp) for k in (0, 1))
        slope = (y1 - y0) / (x1 - x0)
        y = slope * (x - x0) + y0
        # Beside an infinity, the other end of the interval may still give a number.
        y = np.where(np.isnan(y), slope * (x - x1) + y1, y)
        y = np.where(np.isnan(y) & (y0 == y1) | (x == x0) & ~np.isfinite(slope), y0, y)
        y = np.where(np.isnan(x), x, np.where(x == x1, y1, y))
    y = np.where(x < xp[0], fp[0] if left is None else left, y)
    y = np.where(x > xp[-1], fp[-1] if right is None else right, y)
    return y.copy() if y.ndim else y[()]
