"""What an index means: a view for its basic part, and a gather for its arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir.steps import Reshape, Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, INT64, Kind, is_inexact
from refcomp.numpy_api.broadcasting import are_equal, assignable, broadcast_shapes, fitted
from refcomp.numpy_api.masks import true_positions
from refcomp.numpy_api.positions import position, sliced
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import HostScalar, Traced, as_array, concrete, constant, new, operand
from refcomp.numpy_api.views import transposed
from refcomp.shapes.affine import Affine, Shape, Size, is_static, product

ALL = slice(None)


def is_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.dtype == BOOL


def _width(item: Any) -> int:
    """How many axes of the array this item of a key takes."""
    return 0 if item is None or item is ... else item.ndim if is_mask(item) else 1


def is_position(item: Any) -> bool:
    return isinstance(item, int | Affine)


def parse(a: Traced, key: Any) -> list[Any]:
    """The key as sizes, slices, None, one Ellipsis and traced arrays, checked by NumPy."""
    items = [_parse_item(a.recorder, item) for item in (key if isinstance(key, tuple) else [key])]
    # An index from the data that picks one element is a gather. One that picks a row is a view.
    scalars = [x for x in items if type(x) is int or isinstance(x, Traced) and not x.sizes]
    is_view = len(scalars) < max(a.ndim, len(items)) and not any(map(_is_array, items))
    items = [_settled(item, is_view) for item in items]
    blanks = [
        [ALL] * _width(item) if isinstance(item, Traced) else [_blank(item)] for item in items
    ]
    np.broadcast_to(0, [1] * a.ndim)[tuple(item for blank in blanks for item in blank)]
    return items


def _is_array(item: Any) -> bool:
    return isinstance(item, Traced) and (item.kind is Kind.ARRAY or is_mask(item))


def _blank(item: Any) -> Any:
    return 0 if is_position(item) else ALL if isinstance(item, slice) else item


def _parse_item(recorder: Recorder, item: Any) -> Any:
    if isinstance(item, list | tuple | range | np.ndarray):
        item = as_array(recorder, item)
        item = new(item.term.astype(INT64)) if item.count == 0 and is_inexact(item.dtype) else item
    if isinstance(item, bool | np.bool_):
        return operand(recorder, item)
    if isinstance(item, slice):
        return item
    if not isinstance(item, Traced):
        item = concrete(item)
        return int(item) if isinstance(item, np.integer) else item
    if is_inexact(item.dtype):
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return item


def _settled(item: Any, is_view: bool) -> Any:
    if not isinstance(item, Traced) or _is_array(item):
        return item
    is_size = isinstance(item, HostScalar) or item.kind is Kind.PYTHON or item.is_known()
    is_size = is_size or bool(item.storage.root.variable and not item.is_view)  # in a score_mod
    return item.as_size() if is_size or is_view else item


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
    ranges: list[tuple[Size, Size, Size]] = []  # size, start, step
    shape: list[Size] = []
    for axis, item in items:
        if item is None:
            shape.append(1)
        elif is_position(item):
            ranges.append((1, position(a.recorder, item, a.sizes[axis], axis), 1))
        elif item is not ...:
            for n in a.sizes[axis : axis + _width(item)]:
                ranges.append(sliced(a.recorder, item, n) if isinstance(item, slice) else (n, 0, 1))
                shape.append(ranges[-1][0])
    sizes, starts, steps = zip(*ranges) if ranges else ((), (), ())
    return a.through(Slice(sizes, starts, steps), Reshape(tuple(shape)))


@dataclass
class Advanced:
    """A key with arrays in it, as `view[indices]` followed by a transposition."""

    view: Traced  # the indexed axes come first
    indices: list[Term]
    shape: Shape  # of `view[indices]`
    axes: list[int]  # the order in which the user's result has them

    @property
    def result_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    def in_gather_order(self, value: Term) -> Term:
        whole = assignable(value, self.result_shape)
        padded = whole.reshape((1,) * (len(self.shape) - len(whole.shape)) + whole.shape)
        return padded.transpose([self.axes.index(axis) for axis in range(len(self.axes))])


def advanced_key(a: Traced, items: list[tuple[int, Any]], value: Term | None = None) -> Advanced:
    """Records the checks on the indices. As in NumPy, the shape of a `value` is checked first."""
    a, items = _with_flat_mask(a, items)
    view = basic_view(a, items)
    arrays: list[tuple[int, int, Traced]] = []  # axis of a, axis of the view, index
    in_range: set[int] = set()
    places, view_axis, first = [], 0, None
    for place, (axis, item) in enumerate(items):
        if isinstance(item, Traced) or is_position(item):
            places.append(place)
            first = view_axis if first is None else first
        if isinstance(item, Traced):
            parts = _true_positions(a, axis, item) if is_mask(item) else [item]
            arrays += [(axis + k, view_axis + k, part) for k, part in enumerate(parts)]
            in_range.update(range(axis, axis + len(parts)) if is_mask(item) else ())
        view_axis += 1 if item is None else 0 if is_position(item) else _width(item)
    try:
        index_shape = broadcast_shapes(a.recorder, *(index.sizes for _, _, index in arrays))
    except ValueError as error:
        raise IndexError(f"shape mismatch: indexing {error}") from None
    indexed = [axis for _, axis, _ in arrays]
    view = transposed(view, indexed + [axis for axis in range(view.ndim) if axis not in indexed])
    shape = index_shape + view.sizes[len(indexed) :]
    # The index axes stand where the indices stood if those are neighbours, or else first.
    before = first if first and places[-1] - places[0] == len(places) - 1 else 0
    rest = list(range(len(index_shape), len(shape)))
    axes = [*rest[:before], *range(len(index_shape)), *rest[before:]]
    if value:
        assignable(value, tuple(shape[axis] for axis in axes))
    indices = [
        fitted(
            index.term if axis in in_range else _in_range(index, a.sizes[axis], axis, index_shape),
            index_shape,
        )
        for axis, _, index in arrays
    ]
    return Advanced(view, indices, shape, axes)


def _with_flat_mask(
    a: Traced, items: list[tuple[int, Any]]
) -> tuple[Traced, list[tuple[int, Any]]]:
    """A mask of several axes as one of a single axis, where that is a view and the whole key."""
    (_, mask), *rest = items
    if not is_mask(mask) or mask.ndim < 2 or any(x is not ... and x is not ALL for _, x in rest):
        return a, items
    require_matching(a, 0, mask)
    shape = (product(a.sizes[: mask.ndim]), *a.sizes[mask.ndim :])
    if not (a.layout.reshaped(shape) and mask.layout.reshaped((mask.count,))):
        return a, items
    flat = a.through(Reshape(shape))
    return flat, spelled_out(flat, [mask.through(Reshape((mask.count,)))])


def require_matching(a: Traced, axis: int, mask: Traced) -> None:
    what = f"boolean index did not match indexed array along axis {axis}"
    if not are_equal(a.recorder, a.sizes[axis : axis + mask.ndim], mask.sizes, IndexError, what):
        raise IndexError(
            f"{what}; the sizes are "
            f"{a.sizes[axis : axis + mask.ndim]} but the mask's are {mask.sizes}"
        )


def _true_positions(a: Traced, axis: int, mask: Traced) -> list[Traced]:
    require_matching(a, axis, mask)
    if not mask.sizes:
        raise RefcompError("A single boolean is not supported in this index.", "Use np.where.")
    if not mask.is_known():
        return [new(positions) for positions in true_positions(mask)]
    return [constant(a.recorder, positions) for positions in np.nonzero(mask.concrete())]


def _in_range(index: Traced, size: Size, axis: int, shape: Shape) -> Term:
    """The index checked against `size`, with negative entries counted from the end."""
    if type(index) is not Traced:
        return _checked(index, size, axis, shape)
    term: Term = index.derived(lambda: _checked(index, size, axis, shape), size, shape)
    return term


def _checked(index: Traced, size: Size, axis: int, shape: Shape) -> Term:
    term = index.term.astype(INT64)
    if 0 in shape:
        return term
    low, high = term.reduce(np.minimum), term.reduce(np.maximum)
    fits = (low >= -size) & (high < size)
    if not is_static(*shape) and product(shape) != index.count:
        fits |= low.constant(product(shape)).equals(0)
    message = f"index {{}} is out of bounds for axis {axis} with size "
    more = [] if isinstance(size, int) else [low.constant(size)]
    message += "{}" if more else str(size)
    index.recorder.check(fits, IndexError, message, (high < size).select(low, high), *more)
    if index.is_known() and index.recorder.evaluate(low.value) >= 0:
        return term
    return (term < 0).select(term + size, term)
