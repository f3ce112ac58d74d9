"""Sorting, which NumPy does, and searching and counting, which are fused."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refcomp.custom import ArraySpec, unknown_size
from refcomp.ir.types import is_float
from refcomp.numpy_api.composing import Namespace, composes, fresh, require_real, unsupported
from refcomp.numpy_api.library import routine
from refcomp.numpy_api.traced import concrete, integer, probe, size_of
from refcomp.shapes.affine import bounds, is_backed, maximum
from refcomp.shapes.environment import MAX_SIZE, Relation


def _unsorted(inputs: Any, output: Any, g: Any) -> Any:
    a, axis, _ = inputs
    ranks = np.argsort(np.argsort(a, axis, "stable"), axis)
    return np.take_along_axis(g, ranks, axis), None, None


_sort = routine("np.sort", np.sort, lambda a, *_: a, _unsorted)
_argsort = routine("np.argsort", np.argsort, lambda a, *_: ArraySpec(a.shape, np.intp))


@composes(np.sort)
def sort(xp: Namespace, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    like = probe(np.sort, a := xp.asarray(a), axis := concrete(axis), kind, stable=stable)
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    return fresh(_sort(xp, a, axis, "stable" if stable else kind), like)


@composes(np.ndarray.sort, folds=False)
def sort_in_place(xp: Namespace, a: Any, axis: Any = -1, kind: Any = None, **options: Any) -> None:
    a.miniature().copy().sort(axis := concrete(axis), kind, **options)
    if not a.is_writeable():
        raise ValueError("sort array is read-only")
    a[...] = np.sort(a, axis, kind, **options)


@composes(np.argsort, np.ndarray.argsort)
def argsort(xp: Namespace, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    probe(np.argsort, a := xp.asarray(a), axis := concrete(axis), kind, stable=stable)
    a, axis = (a.ravel(), 0) if axis is None or not a.ndim else (a, axis)
    return _argsort(xp, a, axis, "stable" if stable else kind)


def _unique_shapes(a: Any, options: Any, *wanted: bool) -> Any:
    count = unknown_size(0, math.prod(a.shape))
    values, (firsts, inverse, counts) = ArraySpec((count,), a.dtype), [(count,), a.shape, (count,)]
    others = [ArraySpec(x, np.intp) for x, flag in zip((firsts, inverse, counts), wanted) if flag]
    return (values, *others) if others else values


_unique = routine(
    "np.unique", lambda a, options, *wanted: np.unique(a, *wanted, **options), _unique_shapes
)


@composes(np.unique)
def unique(
    xp: Namespace,
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    axis: Any = None,
    **options: Any,
) -> Any:
    probe(np.unique, ar := xp.asarray(ar), **(options := concrete(options)))
    if axis is not None:
        raise unsupported("np.unique along an axis")
    wanted = map(bool, concrete((return_index, return_inverse, return_counts)))
    found = _unique(xp, ar, options, *wanted)
    return tuple(map(xp.asarray, found)) if isinstance(found, tuple) else found


def _halvings(xp: Namespace, a: Any) -> int:
    """That a search of `a` needs. A symbolic length is guarded within a factor of 16."""
    if isinstance(a.count, int) or not is_backed(a.count):
        return min(bounds(a.count)[1], MAX_SIZE).bit_length()
    return next(bits for bits in range(4, 68, 4) if a.size < 2**bits)


@composes(np.searchsorted, np.ndarray.searchsorted)
def searchsorted(xp: Namespace, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    probe(np.searchsorted, a := xp.asarray(a), v := xp.asarray(v), side)
    common, n = np.result_type(a.dtype, v.dtype), a.shape[0]
    require_real("A search", common)
    a, v = (a if sorter is None else a[sorter]).astype(common), v.astype(common)
    a = a if is_backed(a.count) else np.append(a, xp.zeros(1, common))  # it may be empty
    found = xp.zeros(v.shape, np.intp)
    for bit in reversed(range(_halvings(xp, a))):
        further = found + 2**bit
        met = np.take(a, further - 1, mode="clip")
        passes = met < v if side == "left" else met <= v
        if is_float(common):  # NaN comes last
            passes = passes | (np.isnan(v) & ~np.isnan(met) if side == "left" else np.isnan(v))
        found = np.where((further <= n) & passes, further, found)
    return fresh(found) if found.ndim else found[()]


@composes(np.bincount)
def bincount(xp: Namespace, x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    like = probe(np.bincount, x := xp.asarray(x), weights, probe(min, minlength, 1))
    x = x.astype(np.intp)
    xp.require(x >= 0, ValueError, "'list' argument must have no negative elements")
    length = maximum(size_of(x.max(initial=-1) + 1), size_of(minlength))
    counts = xp.zeros(integer(xp.recorder, length), like.dtype)
    np.add.at(counts, x, 1 if weights is None else _weights(xp, weights, x).astype(like.dtype))
    return counts


def _weights(xp: Namespace, weights: Any, like: Any) -> Any:
    if (weights := xp.asarray(weights)).ndim != like.ndim or any(
        size_of(m) != size_of(n) and m != n for m, n in zip(weights.shape, like.shape)
    ):
        raise ValueError("weights should have the same shape as the values.")
    return weights


def _even_edges(xp: Namespace, a: Any, bins: Any, limits: Any) -> Any:
    dtype = probe(np.histogram_bin_edges, a, probe(min, bins, 1), limits and probe(_ends, limits))
    message = "`bins` must be positive, when an integer"
    xp.recorder.require([Relation(size_of(bins), ">", 0)], ValueError, message)
    if limits is None:
        filled = np.append(a, xp.zeros(1, a.dtype))
        is_empty, anyone = xp.asarray(a.size) == 0, filled[0]
        low = np.where(is_empty, 0, a.min(initial=anyone))
        high = np.where(is_empty, 1, a.max(initial=anyone))
    else:
        low, high = limits
        xp.require(xp.asarray(low <= high), ValueError, "max must be larger than min in range")
    xp.require(xp.isfinite(low) & xp.isfinite(high), ValueError, "the range is not finite")
    if limits is None:
        margin = np.where(low == high, 0.5, 0.0).astype(np.result_type(low.dtype, 0.5))
    else:
        margin = 0.5 * (low == high)
    edges = xp.linspace(low - margin, high + margin, bins + 1, dtype=dtype.dtype)
    xp.require(edges[:-1] < edges[1:], ValueError, "Too many bins for data range.")
    return edges


def _ends(limits: Any) -> Any:
    """Of the same types, but sure to be in order."""
    return type(limits[0])(0), type(limits[1])(1)


def _even_search(edges: Any, a: Any) -> Any:
    """How many of the evenly spaced edges `a` has reached. A guess is one bin off at most."""
    count, low, high = edges.shape[0] - 1, edges[0].astype(float), edges[-1].astype(float)
    share = (a.astype(float) - low) / (high - low)
    guess = np.fmin(np.fmax(share * count, 0), count - 1).astype(np.intp)
    below, above = (np.take(edges, guess + k, mode="clip") for k in (0, 1))
    return guess + (a >= below) + (a >= above)


@composes(np.histogram)
def histogram(
    xp: Namespace,
    a: Any,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Any = None,
) -> Any:
    if isinstance(bins, str):
        raise unsupported(f"bins={bins!r}", "Give their number, or their edges.")
    require_real("A histogram", (a := xp.asarray(a)).dtype)
    weights = None if weights is None else _weights(xp, weights, a).ravel()
    a = (a.astype(np.uint8) if a.dtype == bool else a).ravel()
    if (edges := xp.asarray(bins)).ndim > 1:
        raise ValueError("`bins` must be 1d, when an array")
    if edges.ndim:
        xp.require(~(edges[:-1] > edges[1:]), ValueError, "`bins` must increase monotonically")
        reached = np.searchsorted(edges, a, "right")
    else:
        edges = _even_edges(xp, a, bins, None if range is None else tuple(range))
        reached = _even_search(edges, a)
    count = edges.shape[0] - 1
    # What lies outside is counted in one more bin at each end.
    places = np.where(a == edges[-1], count, reached)
    totals = xp.zeros(count + 2, np.intp if weights is None else np.result_type(weights.dtype, 0.0))
    totals = totals.astype(np.float64) if is_float(totals.dtype) else totals
    np.add.at(totals, np.clip(places, 0, count + 1), 1 if weights is None else weights)
    counts = totals[1:-1].astype(np.intp if weights is None else weights.dtype)
    if concrete(density):
        return counts / np.diff(edges).astype(float) / counts.sum(), edges
    return counts, edges
