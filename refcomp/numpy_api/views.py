"""Functions that rearrange an array without copying it, where NumPy does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from refcomp.errors import RefcompError
from refcomp.ir.steps import Broadcast, Reshape, Slice, Transpose
from refcomp.ir.types import Kind
from refcomp.numpy_api.broadcasting import assignable, broadcast_shapes
from refcomp.numpy_api.contiguity import contiguous, require_sure, reshapeable
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    Traced,
    as_array,
    concrete,
    extent_of,
    integer,
    lowerings,
    lowers,
    new,
    operand,
    probe,
)
from refcomp.shapes import algebra
from refcomp.shapes.affine import Affine, Shape, Size, is_static, product, static
from refcomp.shapes.environment import Relation

Function = Callable[..., Any]


def transposed(a: Traced, axes: Any) -> Traced:
    return a.through(Transpose.of(a.sizes, axes))


def reshaped(a: Traced, shape: Shape) -> Traced:
    """A view if the strides allow one, or else a view of a copy."""
    return reshapeable(a, shape).through(Reshape(shape))


def shape_argument(recorder: Recorder, shape: Any) -> Shape:
    if isinstance(shape, Traced) and shape.sizes or isinstance(shape, np.ndarray | range):
        shape = [shape[k] for k in range(len(shape))]  # type: ignore[arg-type]
    items = shape if isinstance(shape, list | tuple) else [shape]
    if any(isinstance(item, bool) for item in items):
        raise TypeError("an integer is required")
    return tuple(x if isinstance(x, Affine) else extent_of(recorder, x) for x in items)


def _stays_scalar(a: Any, result: Traced) -> Traced:
    """A NumPy scalar's own methods give a scalar back if they add no axis."""
    is_scalar = isinstance(a, np.generic) or (isinstance(a, Traced) and a.kind is Kind.SCALAR)
    return new(result.term, kind=Kind.SCALAR) if is_scalar and not result.sizes else result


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
    sizes = list(array.sizes)
    args, kwargs = concrete((args, kwargs))
    if function in (np.squeeze, np.ndarray.squeeze):
        axis = [*args, kwargs.get("axis")][0]
        for k in range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim or 1):
            if k < array.ndim and _is_squeezed(array, k, is_named=axis is not None):
                sizes[k] = 1
    phantom = np.broadcast_to(np.ones(()), [n if isinstance(n, int) else 2 for n in sizes])
    result, longer = function(phantom, *args, **kwargs), (n for n in sizes if n != 1)
    shape = tuple(1 if n == 1 else next(longer) for n in result.shape)
    return _stays_scalar(a, array if result is phantom else reshaped(resized(array, sizes), shape))


def _is_squeezed(a: Traced, axis: int, is_named: bool) -> bool:
    is_one = Relation(a.sizes[axis], "==", 1)
    if (answer := a.recorder.shapes.decide(is_one)) is not None:
        return answer
    if is_named:
        message = "cannot select an axis to squeeze out which has size not equal to one"
        a.recorder.require([is_one], ValueError, message)
    else:
        message = "squeeze() met a size that depends on the data and is 1. Name the axes."
        a.recorder.require([~is_one], RefcompError, message)
    return is_named


def resized(a: Traced, sizes: Any) -> Traced:
    """The array with sizes that are known to equal its own."""
    return (
        a
        if tuple(sizes) == a.sizes
        else a.through(Slice(tuple(sizes), (0,) * a.ndim, (1,) * a.ndim))
    )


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


def _new_shape(a: Traced, given: Any) -> Shape:
    recorder = a.recorder
    shape = list(a.sizes if given is None else shape_argument(recorder, given))
    if is_static(*a.sizes, *shape):
        return a.phantom().reshape(static(shape)).shape
    free = [k for k, n in enumerate(shape) if recorder.shapes.decide(Relation(n, "<", 0))]
    if len(free) > 1:
        raise ValueError("can only specify one unknown dimension")
    fixed = [n for k, n in enumerate(shape) if k not in free]
    message = "A size for reshape that depends on the data must not be negative."
    recorder.require([Relation(n, ">=", 0) for n in fixed], RefcompError, message)
    rest, message = product(fixed), "cannot reshape array of size {} into the given shape"
    recorder.require(
        [Relation(rest, ">", 0) if free else Relation(a.count, "==", rest)],
        ValueError,
        message,
        a.count,
    )
    for k in free:
        if (exact := algebra.divided(a.count, rest)) is None:
            recorder.require([Relation(a.count % rest, "==", 0)], ValueError, message, a.count)
        shape[k] = a.count // rest if exact is None else exact
    return tuple(shape)


@lowers(np.reshape)
def reshape(
    recorder: Recorder, a: Any, shape: Any, order: str = "C", *, copy: Any = None
) -> Traced:
    array = as_array(recorder, a)
    probe(np.reshape, np.ones(1), 1, order=order)
    shape = _new_shape(array, shape)
    source = in_c_order(array, order)
    is_fortran = source is not array or order in ("F", "f")
    wanted = shape[::-1] if is_fortran else shape
    if copy is False and not source.layout.reshaped(wanted):
        require_sure(source)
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
    return contiguous(in_c_order(array, order)).through(Reshape((array.count,)))


@lowers(np.ndarray.flatten)
def flatten(recorder: Recorder, a: Traced, order: str = "C") -> Traced:
    array = as_array(recorder, a)
    probe(np.ravel, array, order)
    return new(in_c_order(array, order).term.reshape((array.count,)))


@lowers(np.broadcast_to)
def broadcast_to(recorder: Recorder, array: Any, shape: Any, subok: bool = False) -> Traced:
    source = as_array(recorder, array)
    sizes = shape_argument(recorder, shape)
    if is_static(*sizes, *source.sizes) or len(sizes) < source.ndim:
        np.broadcast_to(source.phantom(), concrete(shape))
    message = "all elements of broadcast shape must be non-negative"
    recorder.require([Relation(size, ">=", 0) for size in sizes], ValueError, message)
    source, step = resized(source, assignable(source.term, sizes).shape), Broadcast(sizes)
    # The step stays in the chain even if it changes nothing: it makes the view read-only.
    return Traced(recorder, source.storage, (*source.steps, step), source.term.view(step).value)


@lowers(np.broadcast_arrays)
def broadcast_arrays(recorder: Recorder, *args: Any, subok: bool = False) -> tuple[Traced, ...]:
    arrays = [as_array(recorder, x) for x in args]
    shape = broadcast_shapes(recorder, *(x.sizes for x in arrays))
    return tuple(x if x.sizes == shape else broadcast_to(recorder, x, shape) for x in arrays)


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


@lowers(np.shape)
def shape_of(recorder: Recorder, a: Any) -> tuple[Any, ...]:
    return tuple(integer(recorder, size) for size in operand(recorder, a).sizes)


@lowers(np.ndim)
def rank_of(recorder: Recorder, a: Any) -> int:
    return operand(recorder, a).ndim


@lowers(np.size)
def count_of(recorder: Recorder, a: Any, axis: Any = None) -> Any:
    sizes: tuple[Size, ...] = operand(recorder, a).sizes
    if axis is not None:
        probe(np.size, a, axis := concrete(axis))
        sizes = tuple(sizes[k] for k in normalize_axis_tuple(axis, len(sizes)))
    return integer(recorder, product(sizes))


def _classify(function: Function, recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    return probe(function, *args, **kwargs)


_register(_classify, np.result_type, np.isscalar, np.iscomplexobj, np.isrealobj, np.iterable)
_register(_classify, np.can_cast, np.common_type, np.finfo, np.iinfo)
