"""`a[key]` and `a[key] = value`: basic indices, integer arrays and masks."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.ops.reductions import COMBINERS
from refcomp.ir.steps import Reshape, Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, FLOAT64, INT64, Kind, is_float
from refcomp.numpy_api.dispatch import on_host
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    HostScalar,
    Storage,
    Traced,
    as_array,
    broadcast_shapes,
    concrete,
    constant,
    deliver,
    lowerings,
    lowers,
    new,
    operand,
    probe,
    to_scalar,
)
from refcomp.numpy_api.ufuncs import loop_dtypes
from refcomp.numpy_api.views import reshaped, transposed

_ALL = slice(None)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.dtype == BOOL


def _width(item: Any) -> int:
    """How many axes of the array this item of a key takes."""
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _parse(a: Traced, key: Any) -> list[Any]:
    """The key as ints, slices, None, one Ellipsis and traced arrays, checked by NumPy."""
    items = [_parse_item(a.recorder, item) for item in (key if isinstance(key, tuple) else [key])]
    blanks = [[_ALL] * _width(item) if isinstance(item, Traced) else [item] for item in items]
    a.phantom()[tuple(item for blank in blanks for item in blank)]
    return items


def _parse_item(recorder: Recorder, item: Any) -> Any:
    if isinstance(item, list | tuple | range | np.ndarray):
        item = as_array(recorder, item)
        item = new(item.term.astype(INT64)) if item.size == 0 and is_float(item.dtype) else item
    if isinstance(item, bool | np.bool_):
        return operand(recorder, item)
    if not isinstance(item, Traced):
        item = concrete(item)
        return int(item) if isinstance(item, np.integer) else item
    if is_float(item.dtype):
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    is_number = item.kind is not Kind.ARRAY and not _is_mask(item)
    return int(item.concrete()) if is_number and item.is_known() else item


def _spelled_out(a: Traced, items: list[Any]) -> list[tuple[int, Any]]:
    """Each item with the first axis it takes. The Ellipsis is followed by the slices it means."""
    if not any(item is ... for item in items):
        items = [*items, ...]
    missing = a.ndim - sum(map(_width, items))
    result, axis = [], 0
    for item in items:
        for part in [..., *[_ALL] * missing] if item is ... else [item]:
            result.append((axis, part))
            axis += _width(part)
    return result


def _basic_view(a: Traced, items: list[tuple[int, Any]]) -> Traced:
    """Apply the ints, slices and new axes. Axes that arrays index stay whole."""
    ranges: list[range] = []
    shape: list[int] = []
    for axis, item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, int):
            ranges.append(range(item % a.shape[axis], item % a.shape[axis] + 1))
        elif item is not ...:
            for n in a.shape[axis : axis + _width(item)]:
                ranges.append(range(n)[item if isinstance(item, slice) else _ALL] or range(0))
                shape.append(len(ranges[-1]))
    sizes, starts = tuple(map(len, ranges)), tuple(r.start for r in ranges)
    steps = tuple(r.step if len(r) > 1 else 1 for r in ranges)
    return a.through(Slice(sizes, starts, steps), Reshape(tuple(shape)))


@dataclass
class _Advanced:
    """A key with arrays in it, as `view[indices]` followed by a transposition."""

    view: Traced  # the indexed axes come first
    indices: list[Term]
    shape: tuple[int, ...]  # of `view[indices]`
    axes: list[int]  # the order in which the user's result has them

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    def in_gather_order(self, value: Term) -> Term:
        whole = assignable(value, self.result_shape)
        padded = whole.reshape((1,) * (len(self.shape) - len(whole.shape)) + whole.shape)
        return padded.transpose([self.axes.index(axis) for axis in range(len(self.axes))])


def _advanced(a: Traced, items: list[tuple[int, Any]]) -> _Advanced:
    view = _basic_view(a, items)
    arrays: list[tuple[int, int, Traced]] = []  # axis of a, axis of the view, index
    places, view_axis, first = [], 0, None
    for place, (axis, item) in enumerate(items):
        if isinstance(item, int | Traced):
            places.append(place)
            first = view_axis if first is None else first
        if isinstance(item, Traced):
            parts = _true_positions(a, axis, item) if _is_mask(item) else [item]
            arrays += [(axis + k, view_axis + k, part) for k, part in enumerate(parts)]
        view_axis += 1 if item is None else 0 if isinstance(item, int) else _width(item)
    try:
        index_shape = broadcast_shapes(*(index.shape for _, _, index in arrays))
    except ValueError as error:
        raise IndexError(f"shape mismatch: indexing {error}") from None
    is_used = 0 not in index_shape
    indices = [_in_range(index, a.shape[axis], axis, is_used) for axis, _, index in arrays]
    indexed = [axis for _, axis, _ in arrays]
    view = transposed(view, indexed + [axis for axis in range(view.ndim) if axis not in indexed])
    shape = index_shape + view.shape[len(indexed) :]
    # The index axes stand where the indices stood if those are neighbours, or else first.
    before = first if first and places[-1] - places[0] == len(places) - 1 else 0
    rest = list(range(len(index_shape), len(shape)))
    return _Advanced(
        view, indices, shape, [*rest[:before], *range(len(index_shape)), *rest[before:]]
    )


def _require_matching(a: Traced, axis: int, mask: Traced) -> None:
    if mask.shape != a.shape[axis : axis + mask.ndim]:
        raise IndexError(
            f"boolean index did not match indexed array along axis {axis}; the sizes are "
            f"{a.shape[axis : axis + mask.ndim]} but the mask's are {mask.shape}"
        )


def _true_positions(a: Traced, axis: int, mask: Traced) -> list[Traced]:
    _require_matching(a, axis, mask)
    if not mask.shape:
        raise RefcompError("A single boolean is not supported as an index.", "Use np.where.")
    if not mask.is_known():
        raise RefcompError(
            "Selecting by a boolean mask gives a size that depends on the data, which is not "
            "supported. Only `a[mask] = scalar` is.",
            "Use np.where(mask, x, y), or the where= argument of a ufunc or a reduction.",
        )
    return [constant(a.recorder, positions) for positions in np.nonzero(mask.concrete())]


def _in_range(index: Traced, size: int, axis: int, is_used: bool) -> Term:
    """The index checked against `size`, with negative entries counted from the end."""
    term = index.term.astype(INT64)
    if not is_used:
        return term
    low, high = term.reduce(np.minimum), term.reduce(np.maximum)
    message = f"index {{}} is out of bounds for axis {axis} with size {size}"
    fits = (low >= -size) & (high < size)
    index.recorder.check(fits, IndexError, message, (high < size).select(low, high))
    if index.is_known() and index.recorder.evaluate(low.value) >= 0:
        return term
    return (term < 0).select(term + size, term)


@dataclass(eq=False, kw_only=True)
class ChosenRow(Storage):
    """`a[i]` for an integer that is computed at run time. NumPy gives a view.

    It is held as a gathered copy, which is gathered again after a write to `a`, and scattered
    back after a write to it.
    """

    parent: Traced  # with the indexed axes first
    indices: list[Traced]
    seen: int

    def is_writeable(self) -> bool:
        return self.parent.is_writeable()

    @property
    def version(self) -> int:
        return self.parent.storage.version

    def before_read(self) -> None:
        if self.seen != self.version:
            self.seen, recorder = self.version, self.parent.recorder
            row = recorder.emit(ops.Gather(), self.parent.term, *(i.term for i in self.indices))
            recorder.add_effect(ops.Write(), self.root, row.value)

    def after_write(self) -> None:
        self.parent.write(Term(self.parent.recorder, self.root), *(i.term for i in self.indices))
        self.seen = self.version


def _chosen_row(key: _Advanced, gathered: Term) -> Traced:
    parent, count = key.view, len(key.indices)
    storage = ChosenRow(
        parent.recorder.claim(gathered),
        type(parent.layout)(parent.shape[count:], parent.layout.strides[count:]),
        parent=parent,
        indices=[new(index, kind=Kind.SCALAR) for index in key.indices],
        seen=parent.storage.version,
    )
    return Traced(parent.recorder, storage)


@lowers(operator.getitem)
def getitem(recorder: Recorder, a: Traced, key: Any) -> Traced:
    if a.kind is not Kind.ARRAY:
        probe(operator.getitem, a, key)
    array = as_array(recorder, a)
    items = _parse(array, key)
    arrays = [item for item in items if isinstance(item, Traced)]
    if not arrays:
        view = _basic_view(array, _spelled_out(array, items))
        is_element = not view.shape and not any(item is ... for item in items)
        return new(view.term, kind=Kind.SCALAR) if is_element else view
    advanced = _advanced(array, _spelled_out(array, items))
    gathered = recorder.emit(ops.Gather(), advanced.view.term, *advanced.indices)
    like = _probe_advanced(array, items)
    if isinstance(like, np.ndarray) and all(index.kind is not Kind.ARRAY for index in arrays):
        return _chosen_row(advanced, gathered)
    return new(gathered.transpose(advanced.axes), like)


def _probe_advanced(a: Traced, items: list[Any]) -> Any:
    def shrink(item: Any) -> Any:
        if isinstance(item, Traced):
            return [np.zeros(1, int)] * item.ndim if _is_mask(item) else [item.miniature() * 0]
        return [0 if isinstance(item, int) else _ALL if isinstance(item, slice) else item]

    small = a.miniature() if a.size else np.ones([1] * a.ndim)
    masks = [item for item in items if _is_mask(item)]
    key = [part for item in items for part in shrink(item)]
    return small[tuple(np.zeros(2, int) if masks and np.shape(k) == (1,) else k for k in key)]


def assignable(value: Term, shape: tuple[int, ...]) -> Term:
    """The value without spare leading axes, if it can be broadcast to `shape`."""
    spare = max(len(value.shape) - len(shape), 0)
    fits = all(n in (1, m) for n, m in zip(value.shape[::-1], shape[::-1]))
    if not fits or any(n != 1 for n in value.shape[:spare]):
        raise ValueError(
            f"could not broadcast input array from shape {value.shape} into shape {shape}"
        )
    return value.reshape(value.shape[spare:])


def _stored(a: Traced, value: Any, is_basic: bool) -> Term:
    """The value as assignment converts it. Arrays wrap around; scalars that do not fit raise."""
    if isinstance(value, list | tuple | range):
        value = lowerings[np.array](a.recorder, value, a.dtype)
    x = operand(a.recorder, value)
    is_checked = x.kind is Kind.PYTHON or (
        x.kind is Kind.SCALAR and is_basic and a.dtype.kind == "i"
    )
    if not is_checked or a.dtype.kind not in "iu" or np.can_cast(x.dtype, a.dtype):
        return x.converted(a.dtype)
    if isinstance(x, HostScalar):
        return operand(a.recorder, on_host(to_scalar, on_host(int, x), a.dtype)).term
    limits, wide = np.iinfo(a.dtype), x.term.astype(FLOAT64).call(np.trunc)
    a.recorder.check(wide.equals(wide), ValueError, "cannot convert float NaN to integer")
    if is_float(x.dtype):
        fits = (wide >= limits.min) & (wide < float(limits.max + 1))
    else:
        fits = (wide >= limits.min) & (x.term <= min(limits.max, np.iinfo(x.dtype).max))
    a.recorder.check(fits, OverflowError, f"Python integer out of bounds for {a.dtype}")
    return x.term.astype(a.dtype)


@lowers(operator.setitem)
def setitem(recorder: Recorder, a: Traced, key: Any, value: Any) -> None:
    if a.kind is not Kind.ARRAY:
        raise TypeError(f"{a.python_type.__name__!r} object does not support item assignment")
    if not a.is_writeable():
        raise ValueError("assignment destination is read-only")
    parsed = _parse(a, key)
    items = _spelled_out(a, parsed)
    arrays = [(axis, item) for axis, item in items if isinstance(item, Traced)]
    if not arrays:
        target = _basic_view(a, items)
        if isinstance(value, Traced) and value.kind is Kind.ARRAY:
            if value.storage is a.storage and value.layout == target.layout:
                return  # the second half of `a[key] += x`
        term = _stored(a, value, is_basic=True)
        if term.shape and not target.shape and not any(item is ... for item in parsed):
            probe(operator.setitem, new(target.term), (), new(term))
        target.write(assignable(term, target.shape))
        return
    term = _stored(a, value, is_basic=all(index.kind is not Kind.ARRAY for _, index in arrays))
    if len(arrays) == 1 and _is_mask(arrays[0][1]) and term.value.size == 1 and len(term.shape) < 2:
        _fill_under_mask(a, items, term.reshape(()))
        return
    advanced = _advanced(a, items)
    advanced.view.write(advanced.in_gather_order(term), *advanced.indices)


def _fill_under_mask(a: Traced, items: list[tuple[int, Any]], value: Term) -> None:
    place, (axis, mask) = next((k, pair) for k, pair in enumerate(items) if _is_mask(pair[1]))
    _require_matching(a, axis, mask)
    later_axes = sum(item is None or isinstance(item, slice) for _, item in items[place + 1 :])
    target = _basic_view(a, items)
    target.write(mask.term.reshape(mask.shape + (1,) * later_axes).select(value, target.term))


@lowers(np.ufunc.at)
def at(recorder: Recorder, ufunc: np.ufunc, a: Traced, indices: Any, b: Any = None) -> None:
    if (ufunc not in COMBINERS and ufunc is not np.subtract) or b is None:
        raise RefcompError(
            f"np.{ufunc.__name__}.at is not supported.",
            "Use the .at of add, subtract, multiply, maximum, minimum or a bitwise ufunc.",
        )
    values = as_array(recorder, b)
    if not _converts_first(ufunc, a, values):
        raise RefcompError(
            f"np.{ufunc.__name__}.at is not supported with {values.dtype} values and a {a.dtype} "
            "target.",
            "Convert the values with astype first.",
        )
    term = values.converted(a.dtype)
    ufunc, term = (np.add, -term) if ufunc is np.subtract else (ufunc, term)
    items = _spelled_out(a, _parse(a, indices))
    if not any(isinstance(item, Traced) for _, item in items):
        target = _basic_view(a, items)
        target.write(term.call(ufunc, target.term, assignable(term, target.shape)))
        return
    advanced = _advanced(a, items)
    advanced.view.write(advanced.in_gather_order(term), *advanced.indices, combine=ufunc)


def _converts_first(ufunc: np.ufunc, a: Traced, values: Traced) -> bool:
    """Whether the values can take the target's dtype up front. NumPy converts after each step."""
    loop = loop_dtypes(ufunc, [a, values])[0]
    if loop == a.dtype or is_float(a.dtype):
        return True
    if a.dtype == BOOL:
        return ufunc is np.add and values.is_known() and bool(np.all(values.concrete() >= 0))
    return loop.kind in "iu" and ufunc not in (np.maximum, np.minimum)  # the others wrap alike


@lowers(np.take, np.ndarray.take)
def take(recorder: Recorder, a: Any, indices: Any, axis: Any = None, out: Any = None) -> Traced:
    array, index = as_array(recorder, a), as_array(recorder, indices)
    if axis is None:
        array, axis = reshaped(array, (array.size,)), 0
    if index.size and not np.can_cast(index.dtype, INT64, "same_kind"):
        raise TypeError(f"Cannot cast array data from {index.dtype!r} to {INT64!r}")
    leading = (_ALL,) * normalize_axis_index(concrete(axis), array.ndim)
    taken = array[(*leading, new(index.term.astype(INT64)))]
    return deliver(taken.term, np.ones([1] * taken.ndim, array.dtype)[()], out)


@lowers(np.take_along_axis)
def take_along_axis(recorder: Recorder, arr: Any, indices: Any, axis: Any = -1) -> Any:
    array, index = as_array(recorder, arr), as_array(recorder, indices)
    if axis is None:
        array, axis = reshaped(array, (array.size,)), 0
    axis = normalize_axis_index(concrete(axis), array.ndim)
    if index.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != array.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    counts = [recorder.emit(ops.Iota(n)) for n in array.shape]
    key = [new(c.reshape((*c.shape, *[1] * (array.ndim - k - 1)))) for k, c in enumerate(counts)]
    return array[(*key[:axis], index, *key[axis + 1 :])]
