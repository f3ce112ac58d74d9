"""Functions that rearrange an array without copying it, where NumPy does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from refcomp.errors import RefcompError
from refcomp.ir.steps import Broadcast, Reshape, Transpose
from refcomp.ir.types import Kind
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    Traced,
    as_array,
    concrete,
    lowerings,
    lowers,
    new,
    operand,
    probe,
)

Function = Callable[..., Any]


def transposed(a: Traced, axes: Any) -> Traced:
    return a.through(Transpose.of(a.shape, axes))


def reshaped(a: Traced, shape: tuple[int, ...]) -> Traced:
    """A view if the strides allow one, or else a view of a copy."""
    return (a if a.layout.reshaped(shape) else new(a.term)).through(Reshape(shape))


def _stays_scalar(a: Any, result: Traced) -> Traced:
    """A NumPy scalar's own methods give a scalar back if they add no axis."""
    is_scalar = isinstance(a, np.generic) or (isinstance(a, Traced) and a.kind is Kind.SCALAR)
    return new(result.term, kind=Kind.SCALAR) if is_scalar and not result.shape else result


def _permute(function: Function, recorder: Recorder, a: Any, *args: Any, **kwargs: Any) -> Traced:
    array = as_array(recorder, a)
    # Each axis of this array has its own number as its stride.
    numbered = np.ndarray((1,) * array.ndim, np.int8, bytes(1), strides=range(array.ndim))
    axes = function(numbered, *concrete(args), **concrete(kwargs)).strides
    return _stays_scalar(a, transposed(array, axes))


def _add_or_drop_axes(
    function: Function, recorder: Recorder, a: Any, *args: Any, **kwargs: Any
) -> Traced:
    array = as_array(recorder, a)
    phantom = array.phantom()
    result = function(phantom, *concrete(args), **concrete(kwargs))
    return _stays_scalar(a, array if result is phantom else reshaped(array, result.shape))


def _at_least(function: Function, recorder: Recorder, *arrays: Any) -> Any:
    results = tuple(_add_or_drop_axes(function, recorder, a) for a in arrays)
    return results[0] if len(results) == 1 else results


def _register(lowering: Function, *functions: Any) -> None:
    lowerings.update({function: functools.partial(lowering, function) for function in functions})


_register(_permute, np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose)
_register(_permute, np.ndarray.transpose, np.ndarray.swapaxes)
_register(_add_or_drop_axes, np.squeeze, np.ndarray.squeeze, np.expand_dims)
_register(_at_least, np.atleast_1d, np.atleast_2d, np.atleast_3d)


def in_c_order(a: Traced, order: str | None) -> Traced:
    """A view whose C order visits the elements as `order` does."""
    if (letter := a.settled_order(order)) == "K":
        return transposed(a, a.layout.order)
    return transposed(a, range(a.ndim)[::-1]) if letter == "F" else a


@lowers(np.reshape)
def reshape(
    recorder: Recorder, a: Any, shape: Any, order: str = "C", *, copy: Any = None
) -> Traced:
    array = as_array(recorder, a)
    shape = array.phantom().reshape(concrete(shape), order=order).shape  # type: ignore[call-overload]
    source = in_c_order(array, order)
    is_fortran = source is not array or order in ("F", "f")
    wanted = shape[::-1] if is_fortran else shape
    if copy is False and not source.layout.reshaped(wanted):
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    result = reshaped(new(source.term) if copy else source, wanted)
    return _stays_scalar(a, in_c_order(result, "F") if is_fortran else result)


@lowers(np.ndarray.reshape)
def reshape_method(recorder: Recorder, a: Traced, first: Any, *rest: Any, **options: Any) -> Any:
    return reshape(recorder, a, (first, *rest) if rest else first, **options)


@lowers(np.ravel, np.ndarray.ravel)
def ravel(recorder: Recorder, a: Any, order: str = "C") -> Traced:
    array = as_array(recorder, a)
    probe(np.ravel, array, order)
    source = in_c_order(array, order)
    return reshaped(source if source.layout.is_dense() else new(source.term), (array.size,))


@lowers(np.ndarray.flatten)
def flatten(recorder: Recorder, a: Traced, order: str = "C") -> Traced:
    array = as_array(recorder, a)
    probe(np.ravel, array, order)
    return new(in_c_order(array, order).term.reshape((array.size,)))


@lowers(np.broadcast_to)
def broadcast_to(recorder: Recorder, array: Any, shape: Any, subok: bool = False) -> Traced:
    source = as_array(recorder, array)
    step = Broadcast(np.broadcast_to(source.phantom(), concrete(shape)).shape)
    # The step stays in the chain even if it changes nothing: it makes the view read-only.
    return Traced(recorder, source.storage, (*source.steps, step), source.term.view(step).value)


@lowers(np.flip)
def flip(recorder: Recorder, m: Any, axis: Any = None) -> Any:
    array = as_array(recorder, m)
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(concrete(axis), array.ndim)
    return array[tuple(slice(None, None, -1 if a in axes else 1) for a in range(array.ndim))]


def _flip_along(function: Function, axis: int, recorder: Recorder, m: Any) -> Any:
    probe(function, m)
    return flip(recorder, m, axis)


lowerings[np.flipud] = functools.partial(_flip_along, np.flipud, 0)
lowerings[np.fliplr] = functools.partial(_flip_along, np.fliplr, 1)


@lowers(np.ndarray.view)
def view(recorder: Recorder, a: Traced, dtype: Any = None) -> Traced:
    if dtype is not None and dtype is not np.ndarray and np.dtype(dtype) != a.dtype:
        raise RefcompError(
            "A view with another dtype is not supported.",
            "Take the view outside the compiled function, and pass it in.",
        )
    return a.through() if a.kind is Kind.ARRAY else a


def _describe(function: Function, recorder: Recorder, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(operand(recorder, a).phantom(), *concrete(args), **concrete(kwargs))


def _classify(function: Function, recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    return probe(function, *args, **kwargs)


_register(_describe, np.shape, np.ndim, np.size)
_register(_classify, np.result_type, np.isscalar, np.iscomplexobj, np.isrealobj, np.iterable)
