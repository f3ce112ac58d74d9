"""What an index means: a view for its basic part, and a gather for its arrays."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir.steps import Reshape, Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, INT64, Kind, is_float
from refcomp.numpy_api.dispatch import on_host
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    HostScalar,
    Traced,
    as_array,
    broadcast_shapes,
    concrete,
    constant,
    new,
    operand,
)
from refcomp.numpy_api.views import transposed

ALL = slice(None)


def is_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.dtype == BOOL


def _width(item: Any) -> int:
    """How many axes of the array this item of a key takes."""
    return 0 if item is None or item is ... else item.ndim if is_mask(item) else 1


def parse(a: Traced, key: Any) -> list[Any]:
    """The key as ints, slices, None, one Ellipsis and traced arrays, checked by NumPy."""
    items = [_parse_item(a.recorder, item) for item in (key if isinstance(key, tuple) else [key])]
    items = [_settled(a, item) for item in items]
    blanks = [[ALL] * _width(item) if isinstance(item, Traced) else [item] for item in items]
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
    return item


def _settled(a: Traced, item: Any) -> Any:
    """An integer scalar as an int, unless it can differ from call to call."""
    if not isinstance(item, Traced) or item.kind is Kind.ARRAY or is_mask(item):
        return item
    varies = isinstance(item, HostScalar) and type(item) is not HostScalar and not a.is_known()
    return int(item.concrete()) if item.is_known() and not varies else item


def spelled_out(a: Traced, items: list[Any]) -> list[tuple[int, Any]]:
    """Each item with the first axis it takes. The Ellipsis is followed by the slices it means."""
    if not any(item is ... for item in items):
        items = [*items, ...]
    missing = a.ndim - sum(map(_width, items))
    result, axis = [], 0
    for item in items:
        for part in [..., *[ALL] * missing] if item is ... else [item]:
            result.append((axis, part))
            axis += _width(part)
    return result


def basic_view(a: Traced, items: list[tuple[int, Any]]) -> Traced:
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
                ranges.append(range(n)[item if isinstance(item, slice) else ALL] or range(0))
                shape.append(len(ranges[-1]))
    sizes, starts = tuple(map(len, ranges)), tuple(r.start for r in ranges)
    steps = tuple(r.step if len(r) > 1 else 1 for r in ranges)
    return a.through(Slice(sizes, starts, steps), Reshape(tuple(shape)))


@dataclass
class Advanced:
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


def advanced_key(a: Traced, items: list[tuple[int, Any]], value: Term | None = None) -> Advanced:
    """Records the checks on the indices. As in NumPy, the shape of a `value` is checked first."""
    view = basic_view(a, items)
    arrays: list[tuple[int, int, Traced]] = []  # axis of a, axis of the view, index
    places, view_axis, first = [], 0, None
    for place, (axis, item) in enumerate(items):
        if isinstance(item, int | Traced):
            places.append(place)
            first = view_axis if first is None else first
        if isinstance(item, Traced):
            parts = _true_positions(a, axis, item) if is_mask(item) else [item]
            arrays += [(axis + k, view_axis + k, part) for k, part in enumerate(parts)]
        view_axis += 1 if item is None else 0 if isinstance(item, int) else _width(item)
    try:
        index_shape = broadcast_shapes(*(index.shape for _, _, index in arrays))
    except ValueError as error:
        raise IndexError(f"shape mismatch: indexing {error}") from None
    indexed = [axis for _, axis, _ in arrays]
    view = transposed(view, indexed + [axis for axis in range(view.ndim) if axis not in indexed])
    shape = index_shape + view.shape[len(indexed) :]
    # The index axes stand where the indices stood if those are neighbours, or else first.
    before = first if first and places[-1] - places[0] == len(places) - 1 else 0
    rest = list(range(len(index_shape), len(shape)))
    axes = [*rest[:before], *range(len(index_shape)), *rest[before:]]
    if value:
        assignable(value, tuple(shape[axis] for axis in axes))
    is_used = 0 not in index_shape
    indices = [_in_range(index, a.shape[axis], axis, is_used) for axis, _, index in arrays]
    return Advanced(view, indices, shape, axes)


def require_matching(a: Traced, axis: int, mask: Traced) -> None:
    if mask.shape != a.shape[axis : axis + mask.ndim]:
        raise IndexError(
            f"boolean index did not match indexed array along axis {axis}; the sizes are "
            f"{a.shape[axis : axis + mask.ndim]} but the mask's are {mask.shape}"
        )


def _true_positions(a: Traced, axis: int, mask: Traced) -> list[Traced]:
    require_matching(a, axis, mask)
    if not mask.shape:
        raise RefcompError("A single boolean is not supported as an index.", "Use np.where.")
    if not mask.is_known():
        raise RefcompError(
            "Selecting by a boolean mask gives a size that depends on the data, which is not "
            "supported. Only `a[mask] = one_value` is.",
            "Use np.where(mask, x, y), or the where= argument of a ufunc or a reduction.",
        )
    return [constant(a.recorder, positions) for positions in np.nonzero(mask.concrete())]


def is_within(index: int, size: int) -> bool:
    return -size <= int(index) < size


def _in_range(index: Traced, size: int, axis: int, is_used: bool) -> Term:
    """The index checked against `size`, with negative entries counted from the end."""
    message = f"index {{}} is out of bounds for axis {axis} with size {size}"
    if isinstance(index, HostScalar):
        if not on_host(is_within, index, size):
            raise IndexError(message.format(index.concrete()))
        return operand(index.recorder, on_host(operator.mod, on_host(int, index), size)).term
    term = index.term.astype(INT64)
    if not is_used:
        return term
    low, high = term.reduce(np.minimum), term.reduce(np.maximum)
    fits = (low >= -size) & (high < size)
    index.recorder.check(fits, IndexError, message, (high < size).select(low, high))
    if index.is_known() and index.recorder.evaluate(low.value) >= 0:
        return term
    return (term < 0).select(term + size, term)


def assignable(value: Term, shape: tuple[int, ...]) -> Term:
    """The value without spare leading axes, if it can be broadcast to `shape`."""
    spare = max(len(value.shape) - len(shape), 0)
    fits = all(n in (1, m) for n, m in zip(value.shape[::-1], shape[::-1]))
    if not fits or any(n != 1 for n in value.shape[:spare]):
        raise ValueError(
            f"could not broadcast input array from shape {value.shape} into shape {shape}"
        )
    return value.reshape(value.shape[spare:])
