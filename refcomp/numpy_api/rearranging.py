"""Functions that repeat, shift, pad or pick out an array's elements."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from refcomp.ir.steps import Skew
from refcomp.numpy_api.composing import Namespace, along, composes, fresh, unsupported
from refcomp.numpy_api.traced import Traced, concrete, integer, probe, size_of
from refcomp.shapes.affine import maximum, minimum
from refcomp.shapes.environment import Relation


def _listed(x: Any) -> list[Any]:
    return list(x) if np.ndim(x.miniature() if isinstance(x, Traced) else x) else [x]


def _items(x: Any) -> list[Any]:
    """Of a sequence that may hold stand-ins, or else the one number."""
    return list(x) if isinstance(x, list | tuple) else _listed(x)


def _counted(xp: Namespace, x: Any, what: str = "negative dimensions are not allowed") -> Any:
    xp.recorder.require([Relation(size := size_of(x), ">=", 0)], ValueError, what)
    return integer(xp.recorder, size)


@composes(np.roll)
def roll(xp: Namespace, a: Any, shift: Any, axis: Any = None) -> Any:
    a = xp.asarray(a)
    if axis is None:
        return roll(xp, a.ravel(), shift, 0).reshape(a.shape)
    shifts, axes = _items(shift), normalize_axis_tuple(concrete(axis), a.ndim, allow_duplicate=True)
    (count,) = np.broadcast_shapes(len(shifts), len(axes))
    totals = dict.fromkeys(axes, 0)
    for k, each in itertools.islice(zip(itertools.cycle(axes), itertools.cycle(shifts)), count):
        if xp.asarray(each).dtype.kind not in "biu":
            raise unsupported("A shift that is not an integer", "Convert it with int().")
        totals[k] += integer(xp.recorder, size_of(each))
    result, pieces = np.empty_like(a), []
    for k, n in enumerate(a.shape):
        cut = totals.get(k, 0) % integer(xp.recorder, maximum(a.sizes[k], 1))
        moves = (slice(cut, None), slice(n - cut)), (slice(cut), slice(n - cut, None))
        pieces.append(moves if k in totals else [(slice(None), slice(None))])
    for piece in itertools.product(*pieces):
        result[tuple(to for to, _ in piece)] = a[tuple(source for _, source in piece)]
    return result


@composes(np.tile)
def tile(xp: Namespace, A: Any, reps: Any) -> Any:
    counts, a = [_counted(xp, each) for each in _items(reps)], xp.asarray(A)
    a = a[(None,) * (len(counts) - a.ndim) + (...,)]
    if all(each == 1 for each in map(size_of, counts)):
        return a.copy("K")
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, a.shape))
    spread = np.broadcast_to(a[(None, slice(None)) * a.ndim], sum(pairs, ()))
    return fresh(spread).reshape([count * n for count, n in pairs])


@composes(np.repeat, np.ndarray.repeat)
def repeat(xp: Namespace, a: Any, repeats: Any, axis: Any = None) -> Any:
    a, counts, axis = xp.asarray(a), xp.asarray(repeats), concrete(axis)
    a = a.ravel() if axis is None or not a.ndim else a
    axis, what = normalize_axis_index(axis or 0, a.ndim), "repeats may not contain negative values."
    if counts.dtype.kind not in "iu" or counts.dtype == np.uint64 or counts.ndim > 1:
        raise unsupported(f"Repeating by {counts.dtype}{list(counts.sizes)}", "Give integers.")
    before, (n, *after) = a.shape[:axis], a.shape[axis:]
    if counts.count == 1:
        count = _counted(xp, counts[0] if counts.ndim else repeats, what)
        spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, n, count, *after))
        return fresh(spread).reshape(*before, n * count, *after)
    xp.require(counts >= 0, ValueError, what)
    ends = np.cumsum(np.broadcast_to(counts, (n,)), dtype=np.int64)
    places = np.searchsorted(ends, xp.arange(_counted(xp, counts.sum())), "right")
    return np.take(a, places, axis, mode="clip")


def _border(xp: Namespace, mode: str, n: Any, start: Any, count: int) -> Any:
    """For so many places from `start`, which element of `n` each repeats."""
    places = xp.arange(count) + start
    if mode in ("edge", "wrap"):
        return np.clip(places, 0, n - 1) if mode == "edge" else places % n
    last = n - 1 if mode == "reflect" else n
    places = places % xp.maximum(2 * last, 1)
    return np.where(places < n, places, n - 1 + last - places)


@composes(np.pad)
def pad(xp: Namespace, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    a, widths, value = xp.asarray(array), concrete(pad_width), options.get("constant_values", 0)
    is_plain = mode in ("constant", "edge", "wrap", "reflect", "symmetric")
    if not is_plain or options.get("reflect_type", "even") != "even" or isinstance(widths, dict):
        raise unsupported(
            f"np.pad with the mode {mode!r} and these arguments",
            "Use constant, edge, wrap, reflect or symmetric, with widths in tuples.",
        )
    probe(np.pad, a, np.minimum(widths, 1), mode, **options)
    widths = np.broadcast_to(widths, (a.ndim, 2)).tolist() if a.ndim else []
    is_fortran = a.settled_order("A") == "F"
    shape = [n + left + right for n, (left, right) in zip(a.shape, widths)]
    result = xp.empty(shape, a.dtype, "F" if is_fortran else "C")
    inner = [slice(left, left + n) for n, (left, _) in zip(a.shape, widths)]
    result[(*inner, ...)], values = a, np.broadcast_to(xp.asarray(value), (a.ndim, 2))
    for axis, (n, (left, right)) in enumerate(zip(a.shape, widths)):
        band = result[(*along(axis, slice(None)), *inner[axis + 1 :])]
        for side, (start, count) in enumerate([(-left, left), (n, right)]):
            border = along(axis, slice(left + start, left + start + count))
            if count and mode == "constant":
                band[border] = values[axis, side]
            elif count and 0 not in a.sizes:
                places = _border(xp, mode, n, start, count)
                band[border] = np.take(band[along(axis, inner[axis])], places, axis, mode="clip")
    return result


def _triangle(xp: Namespace, m: Any, k: Any) -> Any:
    """Whether each element is on or under that diagonal."""
    probe(np.tril, m)
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    return xp.arange(rows)[:, None] >= xp.arange(columns) - k


@composes(np.tril)
def tril(xp: Namespace, m: Any, k: Any = 0) -> Any:
    return np.where(_triangle(xp, m := xp.asarray(m), k), m, xp.zeros(1, m.dtype))


@composes(np.triu)
def triu(xp: Namespace, m: Any, k: Any = 0) -> Any:
    return np.where(_triangle(xp, m := xp.asarray(m), k - 1), xp.zeros(1, m.dtype), m)


@composes(np.diagonal, np.ndarray.diagonal, folds=False)
def diagonal(xp: Namespace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    a, (offset, *axes) = xp.asarray(a), concrete((offset, axis1, axis2))
    probe(np.diagonal, a, offset, *axes)
    a = np.moveaxis(a, axes, (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    moves = *((k,) for k in range(a.ndim - 2)), (a.ndim - 2, a.ndim - 1)
    return a.through(Skew((*a.sizes[:-2], minimum(*a.sizes[-2:])), moves))


@composes(np.trace, np.ndarray.trace)
def trace(
    xp: Namespace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None
) -> Any:
    return diagonal(xp, a, offset, axis1, axis2).sum(-1, dtype)


@composes(np.diag, folds=False)
def diag(xp: Namespace, v: Any, k: Any = 0) -> Any:
    probe(np.diag, v := xp.asarray(v))
    if v.ndim == 2:
        return diagonal(xp, v, k)
    k = operator.index(concrete(k))
    column = xp.pad(v, (max(-k, 0), max(k, 0)))
    places = xp.arange(column.shape[0])
    return np.where(places[:, None] + k == places, column[:, None], xp.zeros(1, v.dtype))


@composes(np.lib.stride_tricks.sliding_window_view, folds=False)
def sliding_window_view(xp: Namespace, x: Any, window_shape: Any, axis: Any = None) -> Any:
    x, axis = xp.asarray(x), concrete(axis)
    windows = [size_of(_counted(xp, each)) for each in _items(window_shape)]
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    if len(windows) != len(axes):
        raise ValueError("Must provide matching length window_shape and axis")
    sizes = list(x.sizes)
    for k, window in zip(axes, windows):
        message = "window shape cannot be larger than input array shape"
        xp.recorder.require([Relation(window, "<=", sizes[k])], ValueError, message)
        sizes[k] -= window - 1
    return x.through(Skew((*sizes, *windows), tuple((k,) for k in (*range(x.ndim), *axes))))


@composes(np.lib.stride_tricks.as_strided, folds=False)
def as_strided(
    xp: Namespace,
    x: Any,
    shape: Any = None,
    strides: Any = None,
    subok: Any = False,
    writeable: Any = True,
) -> Any:
    """Each axis is a sliding window over the memory, of which every so many elements are taken."""
    x = xp.asarray(x)
    strides = x.strides if strides is None and not x.flags["C"] else strides
    shape = concrete(tuple(x.shape if shape is None else shape))
    given = np.lib.stride_tricks.as_strided(np.empty(1, x.dtype), shape, concrete(strides))
    if not given.size:
        return np.broadcast_to(xp.empty(shape, x.dtype), shape)
    steps, rests = zip(*(divmod(n, x.itemsize) for n in (*given.strides, 0)))
    reach = sum((n - 1) * step for n, step in zip(shape, steps))
    if not (x.flags["FORC"] and reach < x.size) or any(rests) or min(steps) < 0:
        raise unsupported(
            "as_strided that goes backwards, between elements or outside a contiguous array",
            "Use sliding_window_view.",
        )
    view = x.ravel("K")
    for n, step in zip(shape, steps):
        view = sliding_window_view(xp, view, (n - 1) * step + 1, 0)[..., :: step or 1]
    return np.broadcast_to(view[0, ...], shape)


@composes(np.meshgrid)
def meshgrid(xp: Namespace, *xi: Any, sparse: Any = False, indexing: Any = "xy") -> Any:
    np.meshgrid(indexing=indexing)
    axes = [*range(len(xi))]
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    lines = [
        xp.asarray(x).reshape([-1 if k == axis else 1 for k in range(len(xi))])
        for x, axis in zip(xi, axes)
    ]
    shape = [lines[axis].size for axis in axes]
    return tuple(fresh(x if sparse else np.broadcast_to(x, shape)) for x in lines)


@composes(np.kron)
def kron(xp: Namespace, a: Any, b: Any) -> Any:
    a, b = xp.asarray(a), xp.asarray(b)
    if not (a.ndim and b.ndim):
        return np.multiply(a, b)
    a, b = (x[(None,) * (max(a.ndim, b.ndim) - x.ndim) + (...,)] for x in (a, b))
    pairs = a[(slice(None), None) * a.ndim] * b[(None, slice(None)) * b.ndim]
    return pairs.reshape([m * n for m, n in zip(a.shape, b.shape)])
