"""Joining arrays, which is a write for each piece, and splitting them into views."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refcomp.ir import ops
from refcomp.ir.steps import Slice
from refcomp.ir.terms import retyped
from refcomp.numpy_api.broadcasting import are_equal
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    Traced,
    as_array,
    concrete,
    deliver,
    integer,
    lowerings,
    lowers,
    new,
    probe,
    specialised,
)
from refcomp.numpy_api.views import reshaped
from refcomp.shapes.affine import minimum
from refcomp.shapes.environment import Relation

_MAX_UNEVEN_PIECES = 4  # with more, proving each one's bounds takes longer than compiling again


def _arrays(recorder: Recorder, sequence: Any) -> list[Any]:
    if not hasattr(sequence, "__getitem__"):
        raise TypeError("arrays to join must be passed as a sequence such as a list or a tuple")
    return [as_array(recorder, item) for item in sequence]


@lowers(np.concatenate)
def concatenate(
    recorder: Recorder,
    arrays: Any,
    axis: Any = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Traced:
    pieces, axis = _arrays(recorder, arrays), concrete(axis)
    given = arrays if axis is None and isinstance(arrays, list | tuple) else pieces
    wanted = dtype if out is None else out.dtype
    like = probe(np.concatenate, given, axis, dtype=wanted, casting=casting)
    if axis is None:
        pieces, axis = [reshaped(piece, (piece.count,)) for piece in pieces], 0
    axis = normalize_axis_index(axis, pieces[0].ndim)
    what = "all the input array dimensions except for the concatenation axis must match exactly"
    first, *others = (piece.sizes[:axis] + piece.sizes[axis + 1 :] for piece in pieces)
    if not all(are_equal(recorder, first, other, ValueError, what) for other in others):
        shapes = ", ".join(str(piece.sizes) for piece in pieces)
        raise ValueError(f"{what}, but the shapes are {shapes}")
    bounds = [0, *itertools.accumulate(piece.sizes[axis] for piece in pieces)]
    shape = (*pieces[0].sizes[:axis], bounds[-1], *pieces[0].sizes[axis + 1 :])
    result = new(recorder.emit(ops.Empty(like.dtype, shape)), like)
    for piece, start, stop in zip(pieces, bounds, bounds[1:]):
        part = result.through(Slice.along(shape, axis, start, stop))
        part.write(retyped(piece.converted(like.dtype), part.sizes))
    return result if out is None else deliver(result.term, like, out)


@lowers(np.stack)
def stack(recorder: Recorder, arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Any:
    pieces = _arrays(recorder, arrays)
    if not pieces:
        raise ValueError("need at least one array to stack")
    what = "all input arrays must have the same shape"
    if not all(are_equal(recorder, pieces[0].sizes, p.sizes, ValueError, what) for p in pieces):
        raise ValueError(what)
    axis = normalize_axis_index(concrete(axis), pieces[0].ndim + 1)
    np.empty((0,) * pieces[0].ndim)[None]  # raises NumPy's error for too many axes
    return concatenate(recorder, [np.expand_dims(p, axis) for p in pieces], axis, out, **options)


@lowers(np.hstack)
def hstack(recorder: Recorder, tup: Any, **options: Any) -> Any:
    pieces = [np.atleast_1d(piece) for piece in _arrays(recorder, tup)]
    return concatenate(recorder, pieces, 0 if pieces and pieces[0].ndim == 1 else 1, **options)


@lowers(np.vstack)
def vstack(recorder: Recorder, tup: Any, **options: Any) -> Any:
    return concatenate(recorder, [np.atleast_2d(p) for p in _arrays(recorder, tup)], 0, **options)


@lowers(np.dstack)
def dstack(recorder: Recorder, tup: Any) -> Any:
    return concatenate(recorder, [np.atleast_3d(p) for p in _arrays(recorder, tup)], 2)


@lowers(np.column_stack)
def column_stack(recorder: Recorder, tup: Any) -> Any:
    pieces = [p if p.ndim > 1 else reshaped(p, (p.count, 1)) for p in _arrays(recorder, tup)]
    return concatenate(recorder, pieces, 1)


@lowers(np.append)
def append(recorder: Recorder, arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate(recorder, _arrays(recorder, [arr, values]), axis)


def _split(
    function: Callable[..., Any],
    recorder: Recorder,
    ary: Any,
    indices_or_sections: Any,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    array, (args, kwargs) = as_array(recorder, ary), concrete((args, kwargs))
    probe(function, array, 1, *args, **kwargs)
    fixed = {np.vsplit: 0, np.hsplit: min(array.ndim - 1, 1), np.dsplit: 2}
    axis = fixed.get(function, [*args, kwargs.get("axis", 0)][0]) % array.ndim
    cuts = indices_or_sections
    if not isinstance(cuts, list | tuple) and np.ndim(cuts) == 0:
        count, length = concrete(cuts), array.sizes[axis]
        (function if function is np.array_split else np.split)(np.empty(0), count)
        each, extra = length // int(count), length % int(count)
        if function is not np.array_split:
            message = "array split does not result in an equal division"
            recorder.require([Relation(extra, "==", 0)], ValueError, message)
            extra = 0
        elif count > _MAX_UNEVEN_PIECES:
            extra = specialised(recorder, extra)
        cuts = [integer(recorder, each * k + minimum(extra, k)) for k in range(1, int(count))]
    bounds = [0, *cuts, None]
    return [array[(*[slice(None)] * axis, slice(a, b))] for a, b in zip(bounds, bounds[1:])]


for _function in (np.split, np.array_split, np.vsplit, np.hsplit, np.dsplit):
    lowerings[_function] = functools.partial(_split, _function)


@lowers(np.unstack)
def unstack(recorder: Recorder, x: Any, *, axis: Any = 0) -> tuple[Any, ...]:
    probe(np.unstack, x, axis=(axis := concrete(axis)))
    return tuple(np.moveaxis(x, axis, 0))
