"""`a[key]`, `a[key] = value`, `ufunc.at` and `take`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.ops.reductions import COMBINERS
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import BOOL, INT64, Kind, is_inexact
from refcomp.numpy_api.broadcasting import assignable
from refcomp.numpy_api.dispatch import on_host
from refcomp.numpy_api.keys import (
    ALL,
    advanced_key,
    basic_view,
    is_mask,
    is_position,
    parse,
    require_matching,
    spelled_out,
)
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    HostScalar,
    Traced,
    as_array,
    concrete,
    deliver,
    lowerings,
    lowers,
    new,
    operand,
    probe,
)
from refcomp.numpy_api.ufuncs import loop_dtypes
from refcomp.numpy_api.views import reshaped
from refcomp.shapes.affine import maximum, product
from refcomp.shapes.environment import Relation


def _parsed(a: Traced, key: Any) -> tuple[Traced, list[Any]]:
    """A lone boolean, which is what `x[x > 0]` has for a 0-d `x`, masks a new first axis."""
    items = parse(a, key)
    if len(items) == 1 and is_mask(items[0]) and not items[0].sizes:
        return a[None], [as_array(a.recorder, items[0])[None]]
    return a, items


@lowers(operator.getitem)
def getitem(recorder: Recorder, a: Traced, key: Any) -> Traced:
    if a.kind is not Kind.ARRAY:
        probe(operator.getitem, a, key)
    array, items = _parsed(as_array(recorder, a), key)
    arrays = [item for item in items if isinstance(item, Traced)]
    if not arrays:
        view = basic_view(array, spelled_out(array, items))
        is_element = not view.sizes and not any(item is ... for item in items)
        return new(view.term, kind=Kind.SCALAR) if is_element else view
    advanced = advanced_key(array, spelled_out(array, items))
    gathered = recorder.emit(ops.Gather(), advanced.view.term, *advanced.indices)
    like = _probe_advanced(array, items)
    return new(gathered.transpose(advanced.axes), like)


def _probe_advanced(a: Traced, items: list[Any]) -> Any:
    def shrink(item: Any) -> Any:
        if isinstance(item, Traced):
            return [np.zeros(1, int)] * item.ndim if is_mask(item) else [item.miniature() * 0]
        return [0 if is_position(item) else ALL if isinstance(item, slice) else item]

    small = a.miniature() if a.count else np.ones([1] * a.ndim)
    masks = [item for item in items if is_mask(item)]
    key = [part for item in items for part in shrink(item)]
    return small[tuple(np.zeros(2, int) if masks and np.shape(k) == (1,) else k for k in key)]


def _stored(a: Traced, value: Any, is_basic: bool) -> Term:
    """The value as assignment converts it. Arrays wrap around; scalars that do not fit raise."""
    if isinstance(value, list | tuple | range):
        value = lowerings[np.array](a.recorder, value, a.dtype)
    x = operand(a.recorder, value)
    if x.kind is Kind.SCALAR and is_basic and a.dtype.kind == "i":
        if isinstance(x, HostScalar):
            x = operand(a.recorder, on_host(int, x))
        else:
            x.check_fits(a.dtype)
    return x.converted(a.dtype)


@lowers(operator.setitem)
def setitem(recorder: Recorder, a: Traced, key: Any, value: Any) -> None:
    if a.kind is not Kind.ARRAY:
        raise TypeError(f"{a.python_type.__name__!r} object does not support item assignment")
    if not a.is_writeable():
        raise ValueError("assignment destination is read-only")
    a, parsed = _parsed(a, key)
    items = spelled_out(a, parsed)
    arrays = [(axis, item) for axis, item in items if isinstance(item, Traced)]
    is_basic = all(index.kind is not Kind.ARRAY and not is_mask(index) for _, index in arrays)
    target = None if arrays else basic_view(a, items)
    if target is not None and isinstance(value, Traced) and value.kind is Kind.ARRAY:
        if value.storage is a.storage and value.layout == target.layout:
            return  # the second half of `a[key] += x`
    term = _stored(a, value, is_basic)
    rank = sum(item is None or isinstance(item, slice) for _, item in items)
    is_element = is_basic and not rank and not any(item is ... for item in parsed)
    if is_element and term.shape:  # whether one element will do depends on NumPy's version
        probe(operator.setitem, np.ones(1, a.dtype), 0, new(term))
    if is_basic and isinstance(value, list | tuple) and len(term.shape) > rank:
        raise ValueError("setting an array element with a sequence.")
    if target is not None:
        target.write(assignable(term, target.sizes))
    elif not (len(arrays) == 1 and is_mask(arrays[0][1]) and _filled_under_mask(a, items, term)):
        key = advanced_key(a, items, term)
        key.view.write(key.in_gather_order(term), *key.indices)


def _filled_under_mask(a: Traced, items: list[tuple[int, Any]], value: Term) -> bool:
    """`a[mask] = value` needs no count of the mask if each chosen place gets the same value."""
    place, (axis, mask) = next((k, pair) for k, pair in enumerate(items) if is_mask(pair[1]))
    later_axes = sum(item is None or isinstance(item, slice) for _, item in items[place + 1 :])
    if len(value.shape) > later_axes and value.shape != (1,):
        return False
    require_matching(a, axis, mask)
    target = basic_view(a, items)
    value = assignable(value, target.sizes[target.ndim - later_axes :])
    chosen = retyped(mask.term, a.sizes[axis : axis + mask.ndim])
    target.write(chosen.reshape(chosen.shape + (1,) * later_axes).select(value, target.term))
    return True


@lowers(np.ufunc.at)
def at(recorder: Recorder, ufunc: np.ufunc, a: Traced, indices: Any, b: Any = None) -> None:
    if (ufunc not in COMBINERS and ufunc is not np.subtract) or b is None:
        raise RefcompError(
            f"np.{ufunc.__name__}.at is not supported.",
            "Use the .at of add, subtract, multiply, maximum, minimum or a bitwise ufunc.",
        )
    if not isinstance(a, Traced) or a.kind is not Kind.ARRAY:
        raise TypeError("first operand must be array")
    if not a.is_writeable():  # later versions of NumPy raise this before they look at the indices
        np.add.at(np.broadcast_to(0.0, 1), np.zeros(0, int), 0)
    values = as_array(recorder, b)
    if not _converts_first(ufunc, a, values):
        raise RefcompError(
            f"np.{ufunc.__name__}.at is not supported with {values.dtype} values and a {a.dtype} "
            "target.",
            "Convert the values with astype first.",
        )
    term = values.converted(a.dtype)
    ufunc, term = (np.add, -term) if ufunc is np.subtract else (ufunc, term)
    items = spelled_out(a, parse(a, indices))
    key = advanced_key(a, items) if any(isinstance(x, Traced) for _, x in items) else None
    target = key.view if key else basic_view(a, items)
    if values.ndim > len(key.shape if key else target.sizes):
        raise ValueError("array is not broadcastable to correct shape")
    if key:
        target.write(key.in_gather_order(term), *key.indices, combine=ufunc)
    else:
        target.write(term.call(ufunc, target.term, assignable(term, target.sizes)))


def _converts_first(ufunc: np.ufunc, a: Traced, values: Traced) -> bool:
    """Whether the values can take the target's dtype up front. NumPy converts after each step."""
    loop = loop_dtypes(ufunc, [a, values])[0]
    if loop == a.dtype or is_inexact(a.dtype):
        return True
    known = values.concrete() if values.is_known() else None
    if a.dtype == BOOL:
        return ufunc is np.add and known is not None and bool(np.all(known >= 0))
    if ufunc in (np.maximum, np.minimum):  # the others wrap alike
        return known is not None and bool(np.all(known == known.astype(a.dtype)))
    return loop.kind in "iu"


@lowers(np.take, np.ndarray.take)
def take(
    recorder: Recorder, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise"
) -> Traced:
    array, index = as_array(recorder, a), as_array(recorder, indices)
    if axis is None or not array.sizes:
        array, axis = reshaped(array, (array.count,)), axis or 0
    if (
        isinstance(indices, Traced)
        and index.sizes
        and not np.can_cast(index.dtype, INT64, "same_kind")
    ):
        raise TypeError(f"Cannot cast array data from {index.dtype!r} to {INT64!r}")
    if out is not None:
        probe(np.take, np.ones(1, array.dtype), [0], out=np.ones(1, out.dtype))
    leading = (ALL,) * normalize_axis_index(concrete(axis), array.ndim)
    np.take([0], 0, mode=(mode := concrete(mode)))
    if mode in ("raise", None, 2):
        taken = array[(*leading, new(index.term.astype(INT64)))].term
    else:
        taken = _unchecked(array, index.term.astype(INT64), len(leading), mode in ("wrap", 1))
    return deliver(taken, np.ones([1] * len(taken.shape), array.dtype)[()], out)


def _unchecked(array: Traced, index: Term, axis: int, wraps: bool) -> Term:
    """The index is brought into range, so there is no check for a GPU's host to wait for."""
    size, rank = array.sizes[axis], len(index.shape)
    is_filled = Relation(maximum(size, 1 - product(index.shape)), ">", 0)
    array.recorder.require(
        [is_filled], IndexError, "cannot do a non-empty take from an empty axes."
    )
    if wraps:
        index = index.call(np.remainder, index, maximum(size, 1))
    else:
        index = index.call(np.maximum, index.call(np.minimum, index, size - 1), 0)
    first = array.term.transpose(sorted(range(array.ndim), key=axis.__ne__))
    order = [*range(rank, rank + axis), *range(rank), *range(rank + axis, rank + array.ndim - 1)]
    return index.emit(ops.Gather(), first, index).transpose(order)


@lowers(np.take_along_axis)
def take_along_axis(recorder: Recorder, arr: Any, indices: Any, axis: Any = -1) -> Any:
    array, index = as_array(recorder, arr), as_array(recorder, indices)
    if axis is None:
        array, axis = reshaped(array, (array.count,)), 0
    axis = normalize_axis_index(concrete(axis), array.ndim)
    if index.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if index.ndim != array.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    counts = [recorder.emit(ops.Iota(n)) for n in array.sizes]
    key = [new(c.reshape((*c.shape, *[1] * (array.ndim - k - 1)))) for k, c in enumerate(counts)]
    return array[(*key[:axis], index, *key[axis + 1 :])]
