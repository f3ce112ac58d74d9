"""NumPy's protocols for the user's own array classes: it hands them the call, or converts them."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.arguments import Labelled
from refcomp.capture.attributes import class_attribute, lookup
from refcomp.capture.objects import MISSING, Instance
from refcomp.ir.types import Kind
from refcomp.numpy_api import dispatch
from refcomp.numpy_api.traced import Traced

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_CONVERTERS = (np.asarray, np.array, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
_REDUCTIONS = {np.sum: np.add, np.prod: np.multiply, np.max: np.maximum, np.min: np.minimum}
_WRITERS = (np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis)
_UFUNC, _FUNCTION = "__array_ufunc__", "__array_function__"


def overridden(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    """A call of NumPy with objects among its arguments. NotImplemented if they have no say."""
    if args and isinstance(args[0], Labelled) and function in _CONVERTERS:
        return dispatch.call(tracer.recorder, function, (args[0]._array(), *args[1:]), kwargs)
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc) or isinstance(owner, np.ufunc):
        ufunc, method = (owner, function.__name__) if owner else (function, "__call__")
        inputs, keywords = _as_numpy_passes(ufunc, method, args, kwargs)
        given = [*inputs, *keywords.get("out", ()), keywords.get("where")]
        if takers := _takers(tracer, given, _UFUNC):
            return _first_answer(takers, _UFUNC, tracer.handle(ufunc), method, *inputs, **keywords)
        given = [*inputs[method == "at" :]]
    elif isinstance(function, type(np.sum)):
        given = _consulted(function, args, kwargs)
        if takers := _takers(tracer, given, _FUNCTION):
            classes = map(tracer.type_of, _with_arrays(given, takers))
            kinds = tuple(map(tracer.handle, dict.fromkeys(classes)))
            return _first_answer(takers, _FUNCTION, tracer.handle(function), kinds, args, kwargs)
        if args and isinstance(args[0], Instance) and _has(tracer, args[0], function.__name__):
            return NotImplemented  # NumPy may call that method, in a way of its own for each
        others = [*args[:1], kwargs.get("out"), kwargs.get("where")]
        if function in _REDUCTIONS and _takers(tracer, others, _UFUNC) and len(args) <= 2:
            settings = {"axis": args[1] if args[1:] else None, "dtype": None, **kwargs}
            return overridden(tracer, _REDUCTIONS[function].reduce, args[:1], settings)
        given = [] if function is np.result_type else given[function in _WRITERS :]
    else:
        converts = dispatch.is_scalar_type(function) or any(function is x for x in _CONVERTERS)
        given = [*args[:1]] if converts else []
    wanted: list[Any] = [x for x in given if _is_convertible(tracer, function, x)]
    if not wanted:
        return NotImplemented
    if function is np.array and kwargs.get("copy", True) and _takes_copy(wanted[0]):
        kwargs = kwargs | {"copy": None}  # NumPy leaves the copy to the class
        arrays = {id(wanted[0]): _converted(tracer, wanted[0], kwargs.get("dtype"), copy=True)}
    else:
        arrays = {id(x): _converted(tracer, x, kwargs.get("dtype")) for x in wanted}
    args, kwargs = _replaced((args, kwargs), lambda x: arrays.get(id(x), x))
    return dispatch.call(tracer.recorder, function, args, kwargs)


def _replaced(x: Any, change: Callable[[Any], Any]) -> Any:
    if type(x) is dict:
        return {key: _replaced(item, change) for key, item in x.items()}
    return type(x)(_replaced(item, change) for item in x) if type(x) in (list, tuple) else change(x)


def _consulted(function: Any, args: tuple[Any, ...], kwargs: Any) -> list[Any]:
    """The arguments that NumPy offers the call to. It is asked, with probes that all decline."""
    found: list[Any] = []

    def probe(x: Any) -> Any:
        def decline(*_: Any) -> Any:
            found.append(x)
            return NotImplemented

        return type("Probe", (), {_FUNCTION: decline})() if isinstance(x, Instance | Traced) else x

    with contextlib.suppress(Exception):
        function(*_replaced(args, probe), **_replaced(kwargs, probe))
    return found or list(dispatch.leaves(args[:1]))  # a probe is no sequence of arrays


def _has(tracer: Tracer, x: Instance, name: str) -> bool:
    return class_attribute(tracer, x._class, name)[0] is not MISSING


def _as_numpy_passes(
    ufunc: np.ufunc, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Only the inputs are passed by position, and `out` is a tuple or absent."""
    if method == "__call__" and args[ufunc.nin :]:
        args, kwargs = args[: ufunc.nin], {"out": args[ufunc.nin :], **kwargs}
    elif method in ("reduce", "accumulate"):
        args, kwargs = args[:1], dict(zip(("axis", "dtype", "out", "keepdims"), args[1:])) | kwargs
    elif method == "reduceat":
        args, kwargs = args[:2], dict(zip(("axis", "dtype", "out"), args[2:])) | kwargs
    kwargs = dict(kwargs)
    out = x if isinstance(x := kwargs.pop("out", None), tuple) else (x,)
    return args, kwargs | ({"out": out} if any(x is not None for x in out) else {})


def _takers(tracer: Tracer, given: Any, hook: str) -> list[Instance]:
    """The first of each class that has the hook, with subclasses before their bases."""
    found: list[Instance] = []
    for x in given:
        if isinstance(x, Instance) and not any(x._class is other._class for other in found):
            if _has(tracer, x, hook) and isinstance(lookup(x._class, hook), types.FunctionType):
                later = (k for k, other in enumerate(found) if issubclass(x._class, other._class))
                found.insert(next(later, len(found)), x)
    return found


def _with_arrays(given: list[Any], takers: list[Instance]) -> list[Any]:
    wanted = set(map(id, takers))
    return [x for x in given if id(x) in wanted or (isinstance(x, Traced) and x.kind is Kind.ARRAY)]


def _first_answer(takers: list[Instance], hook: str, /, *args: Any, **kwargs: Any) -> Any:
    for x in takers:
        if (result := x._tracer.call_special(x, hook, *args, **kwargs)) is not NotImplemented:
            return result
    names = ", ".join(x._class.__name__ for x in takers)
    raise TypeError(f"no implementation of {args[0]._target.__name__} in {hook} of: {names}")


def _is_convertible(tracer: Tracer, function: Any, x: Any) -> bool:
    """By `__array__`, unless NumPy would go on to consult the class."""
    if not (
        isinstance(x, Instance) and isinstance(lookup(x._class, "__array__"), types.FunctionType)
    ):
        return False
    is_consulted = _has(tracer, x, _UFUNC) or _has(tracer, x, "__array_wrap__")
    return not is_consulted or any(function is each for each in _CONVERTERS)


def _takes_copy(x: Instance) -> bool:
    parameters = inspect.signature(lookup(x._class, "__array__")).parameters
    return "copy" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _converted(tracer: Tracer, x: Instance, dtype: Any, **settings: Any) -> Any:
    array = tracer.call_special(x, "__array__", *([] if dtype is None else [dtype]), **settings)
    if not (isinstance(array, Traced) and array.kind is Kind.ARRAY):
        raise ValueError("object __array__ method not producing an array")
    return array
