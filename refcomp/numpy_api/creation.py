"""New arrays: filled, counted, copied and converted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.types import Kind
from refcomp.numpy_api.broadcasting import assignable
from refcomp.numpy_api.contiguity import contiguous, require_sure
from refcomp.numpy_api.dispatch import evaluate_now, leaves
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    Foreign,
    Traced,
    as_array,
    concrete,
    extent_of,
    lowerings,
    lowers,
    new,
    operand,
    probe,
    require_supported,
)
from refcomp.numpy_api.views import reshaped, shape_argument
from refcomp.shapes.affine import Shape, Size, is_static, maximum
from refcomp.shapes.environment import Relation

Function = Callable[..., Any]

# Up to here a float32 holds every integer, so counting in integers gives NumPy's floats.
_EXACT_IN_FLOAT32 = 2**24


def _checked_shape(recorder: Recorder, shape: Any) -> Shape:
    if shape is None:
        raise TypeError("Use () not None as shape arguments")
    sizes = shape_argument(recorder, shape)
    np.empty([size if isinstance(size, int) else 1 for size in sizes], "V0")
    positive = [Relation(size, ">=", 0) for size in sizes]
    recorder.require(positive, ValueError, "negative dimensions are not allowed")
    return sizes


def _small(shape: Shape) -> list[int]:
    return [min(size, 2) if isinstance(size, int) else 2 for size in shape]


def _fill(recorder: Recorder, shape: Shape, like: Any, value: Any) -> Traced:
    if value is None:
        return new(recorder.emit(ops.Empty(like.dtype, shape)), like)
    source = operand(recorder, value)
    is_python_int = source.python_type is int
    term = source.converted(like.dtype) if is_python_int else source.term.astype(like.dtype)
    return new(assignable(term, shape).broadcast_to(shape), like)


def _blank(
    value: Any,
    recorder: Recorder,
    shape: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
) -> Traced:
    shape = _checked_shape(recorder, shape)
    like = probe(np.empty, _small(shape), dtype, order, device=device)
    return _fill(recorder, shape, like, value)


def _blank_like(
    value: Any,
    recorder: Recorder,
    a: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Traced:
    model = as_array(recorder, a)
    shape = model.sizes if shape is None else _checked_shape(recorder, shape)
    small = _small(shape)
    like = probe(
        np.empty_like, model, dtype, model.settled_order(order), shape=small, device=device
    )
    return _fill(recorder, shape, like, value)


for _value, _plain, _like in (
    (None, np.empty, np.empty_like),
    (0, np.zeros, np.zeros_like),
    (1, np.ones, np.ones_like),
):
    lowerings[_plain] = functools.partial(_blank, _value)
    lowerings[_like] = functools.partial(_blank_like, _value)


@lowers(np.ndarray)
def ndarray(recorder: Recorder, shape: Any, dtype: Any = None, *, order: Any = None) -> Traced:
    return _blank(None, recorder, shape, dtype, order or "C")


@lowers(np.full)
def full(
    recorder: Recorder,
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "C",
    *,
    device: Any = None,
) -> Traced:
    value = operand(recorder, fill_value) if dtype is not None else as_array(recorder, fill_value)
    return _blank(
        value, recorder, shape, value.dtype if dtype is None else dtype, order, device=device
    )


@lowers(np.full_like)
def full_like(recorder: Recorder, a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Traced:
    return _blank_like(operand(recorder, fill_value), recorder, a, *args, **kwargs)


@lowers(np.arange)
def arange(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    np.empty(0, device=kwargs.pop("device", None))
    if (counted := _symbolic_range(recorder, args, kwargs)) is not None:
        return counted
    args, kwargs = concrete((args, kwargs))
    dtype = require_supported(np.dtype(kwargs.get("dtype") or np.int64))
    if 1 <= len(args) <= 3 and set(kwargs) <= {"dtype"} and all(type(x) is int for x in args):
        ends = [*args[:2], 0]
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            is_exact = limits.min <= min(ends) and max(ends) <= min(limits.max, 2**62)
        else:
            is_exact = dtype.itemsize >= 4 and max(map(abs, ends)) <= _EXACT_IN_FLOAT32 // 2
        if is_exact and 0 not in args[2:] and len(numbers := range(*args)) > 1:
            term = recorder.emit(ops.Iota(len(numbers)))
            term = term if numbers.step == 1 else term * numbers.step
            return new((term + numbers.start if numbers.start else term).astype(dtype))
    return evaluate_now(recorder, np.arange, *args, **kwargs)


def _symbolic_range(recorder: Recorder, args: Any, kwargs: Any) -> Traced | None:
    """`np.arange` of integers, of which the start or the stop is symbolic."""
    is_whole = (type(x) is int or isinstance(x, Traced) and x.dtype.kind == "i" for x in args)
    if not (1 <= len(args) <= 3 and set(kwargs) <= {"dtype"} and all(is_whole)):
        return None
    ends: list[Size] = [0, *(extent_of(recorder, x) for x in args[:2])]
    if is_static(*ends):
        return None
    (start, stop), step = ends[-2:], concrete(args[2]) if args[2:] else 1
    dtype = probe(np.arange, *args[:2], step, **kwargs).dtype
    if dtype.kind == "b" or (dtype.kind not in "iu" and dtype.itemsize < 4):
        return None
    if dtype != np.int64:  # beyond these, NumPy's way of counting gives other numbers
        most = np.iinfo(dtype).max if dtype.kind in "iu" else 2 ** np.finfo(dtype).nmant
        least = 0 if dtype.kind == "u" else -most
        limits = [
            Relation(end, *limit)
            for end in (start, stop)
            for limit in ((">=", least), ("<=", most))
        ]
        message = f"np.arange with a symbolic end must stay within what {dtype} holds exactly."
        recorder.require(limits, RefcompError, message)
    length = ((stop - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)
    is_plain = recorder.shapes.ensure(Relation(length, ">=", 0))
    term = recorder.emit(ops.Iota(length if is_plain else maximum(length, 0)))
    term = term if step == 1 else term * step
    return new((term + start if start else term).astype(dtype))


@lowers(np.array)
def array(
    recorder: Recorder,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Any:
    if not any(isinstance(leaf, Traced | Foreign) for leaf in leaves(object)):
        copy = True if isinstance(object, np.ndarray) else copy
        return evaluate_now(recorder, np.array, object, dtype, copy=copy, order=order, ndmin=ndmin)
    if isinstance(object, list | tuple):
        found = [np.asarray(probe(lambda x: x, leaf)).dtype for leaf in leaves(object)]
        like = probe(
            np.array, [], np.result_type(*set(found)) if dtype is None else dtype, copy=copy
        )
        source = _blank(
            None, recorder, _nested_shape(object), like.dtype, "F" if order in ("F", "f") else "C"
        )
        _fill_nested(source, object)
    else:
        source = _convert(operand(recorder, object), dtype, copy, order or "K")
    missing = concrete(ndmin) - source.ndim
    return reshaped(source, (1,) * missing + source.sizes) if missing > 0 else source


def _convert(a: Traced, dtype: Any, copy: bool | None, order: str) -> Traced:
    like = probe(np.array, a, dtype, order=a.settled_order(order))
    if not copy and a.kind is Kind.ARRAY and like.dtype == a.dtype:
        if (letter := order.upper()) not in ("C", "F"):
            return a
        result = contiguous(a, range(a.ndim)[:: 1 if letter == "C" else -1])
        if result is a or copy is None:
            return result
        require_sure(a)
    if copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if like.dtype == np.float64 != a.dtype:
        a.recorder.converting.add(a.recorder.location)
    return new(a.converted(like.dtype), like)


def _nested_shape(items: Any) -> Shape:
    if not isinstance(items, list | tuple | range):
        return items.sizes if isinstance(items, Traced) else ()
    shapes = {_nested_shape(item) for item in items}
    if len(shapes) > 1 and not all(is_static(*shape) for shape in shapes):
        raise RefcompError(
            "np.array needs its items to have sizes that are plainly equal.", "Use np.stack."
        )
    if len(shapes) > 1:
        raise ValueError("setting an array element with a sequence: the shape is inhomogeneous")
    return (len(items), *(shapes.pop() if shapes else ()))


def _fill_nested(target: Any, items: Any) -> None:
    for position, item in enumerate(items):
        if isinstance(item, list | tuple) and any(isinstance(x, Traced) for x in leaves(item)):
            _fill_nested(target[position], item)
        else:
            target[position] = item


@lowers(np.asarray, np.asanyarray)
def asarray(
    recorder: Recorder,
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    copy: bool | None = None,
    device: Any = None,
) -> Any:
    np.empty(0, device=device)
    return array(recorder, a, dtype, copy=copy, order=order)


def _contiguous(order: str, recorder: Recorder, a: Any, dtype: Any = None) -> Any:
    return array(recorder, a, dtype, copy=None, order=order, ndmin=1)


lowerings[np.ascontiguousarray] = functools.partial(_contiguous, "C")
lowerings[np.asfortranarray] = functools.partial(_contiguous, "F")


@lowers(np.copy)
def copy(recorder: Recorder, a: Any, order: str = "K", subok: bool = False) -> Any:
    return array(recorder, a, order=order)


@lowers(np.ndarray.copy)
def copy_method(recorder: Recorder, a: Traced, order: str = "C") -> Any:
    return array(recorder, a, order=order) if a.kind is Kind.ARRAY else a


@lowers(np.ndarray.astype, np.astype)
def astype(
    recorder: Recorder,
    a: Any,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
    *,
    device: Any = None,
) -> Traced:
    np.empty(0, device=device)
    if casting == "same_value":
        raise RefcompError("casting='same_value' is not supported.", "Use casting='unsafe'.")
    x = operand(recorder, a)
    like = probe(lambda small: small.astype(dtype, x.settled_order(order), casting), x)
    if x.kind is not Kind.ARRAY:
        return new(x.term.astype(like.dtype), like)
    return _convert(x, like.dtype, True if copy else None, x.settled_order(order))


@lowers(np.ndarray.to_device)
def to_device(recorder: Recorder, a: Traced, device: Any, /) -> Traced:
    np.empty(0).to_device(device)
    return a


@lowers(np.generic)
def scalar_type(recorder: Recorder, cls: type, value: Any) -> Any:
    """`np.float32(x)`."""
    x = operand(recorder, value)
    like = probe(cls, x)
    return x if x.sizes and like.dtype == x.dtype else new(x.converted(like.dtype), like)


@lowers(np.ndarray.fill)
def fill(recorder: Recorder, a: Traced, value: Any) -> None:
    target = as_array(recorder, a)
    probe(np.ndarray.fill, target, value)
    target[...] = value


@lowers(np.copyto)
def copyto(
    recorder: Recorder, dst: Traced, src: Any, casting: str = "same_kind", where: Any = True
) -> None:
    source, mask = operand(recorder, src), operand(recorder, where)
    probe(np.copyto, dst, source, casting, mask)
    term = assignable(source.converted(dst.dtype), dst.sizes)
    if where is not True:
        term = assignable(mask.converted(np.dtype(bool)), dst.sizes).select(term, dst.term)
    dst.write(term)
