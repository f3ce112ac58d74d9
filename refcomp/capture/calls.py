"""What it means to call each kind of thing: inline it, record it, run it now, or refuse."""

from __future__ import annotations

import builtins
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture import attributes, sourceless
from refcomp.capture.objects import (
    MISSING,
    Function,
    Handle,
    Instance,
    Method,
    Super,
    unwrapped,
)
from refcomp.capture.scopes import OuterScope, Scope
from refcomp.capture.statements import Closure, Frame
from refcomp.capture.syntax import find_definition
from refcomp.errors import RefcompError
from refcomp.numpy_api import dispatch, operators, python_scalars
from refcomp.numpy_api.traced import Traced, concrete

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# These touch nothing but their arguments, and those only through Python's protocols.
_PURE_NAMES = """abs all any ascii bin bool chr complex dict divmod enumerate filter format
    frozenset hex iter len list map max min next oct ord pow range repr reversed set slice sorted
    str sum tuple zip"""
_PURE = {getattr(builtins, name) for name in _PURE_NAMES.split()}
_PURE |= {functools.partial, functools.reduce, collections.OrderedDict, collections.defaultdict}
_PURE |= {collections.deque, dict.fromkeys, typing.cast}
_PURE |= {f for module in (itertools, operator) for f in vars(module).values() if callable(f)}
_PURE -= {operator.is_, operator.is_not, operator.attrgetter, operator.methodcaller}
_VALUE_TYPES = (list, tuple, dict, set, frozenset, str, bytes, int, float, range, slice)

_intrinsics: dict[Any, Callable[..., Any]] = {}


def call(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    match function:
        case Function() if _is_special(function._real):
            tracer.outside.guard("{} is {}", function._source, function._real)
            return _call_fixed(tracer, function._real, args, kwargs)
        case Function():
            return _inlined(tracer, function)(*args, **kwargs)
        case Instance():
            _refuse_random(function._real)
            return attributes.call_special(tracer, function, "__call__", *args, **kwargs)
        case Handle():
            return _call_fixed(tracer, function._target, args, kwargs)
        case type() | np.ufunc():
            return _call_fixed(tracer, function, args, kwargs)
    # Made during this trace: a closure, a partial, or a method of an array or of a container.
    result = function(*args, **kwargs)
    tracer.outside.require_unchanged(getattr(function, "__self__", None))
    return result


def _inlined(tracer: Tracer, function: Function) -> Callable[..., Any]:
    real, source, outside = function._real, function._source, tracer.outside
    if function in tracer.inlined:
        return tracer.inlined[function]
    if (real.__module__ or "").partition(".")[0] in ("numpy", "scipy"):
        raise _cannot_call(real)
    if real.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise RefcompError("An async function cannot be compiled.", "Compile a plain helper.")
    outside.guard("{}.__code__ is {}", source, real.__code__, name=f"{source} has the same code")
    defaults, keywords = (outside.read(real, source, n) for n in ("__defaults__", "__kwdefaults__"))
    is_generator = real.__code__.co_flags & inspect.CO_GENERATOR
    result: Callable[..., Any]
    if definition := None if is_generator else find_definition(real):
        scope = Scope(frozenset(), frozenset(), None, OuterScope(function))
        home = Frame(tracer, scope, real.__code__.co_filename, "", definition.class_name)
        result = Closure(definition.node, home, defaults, keywords)
    else:
        result = sourceless.rebound(function, defaults, keywords)
    tracer.inlined[function] = result
    return result


def _call_fixed(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function in _intrinsics:
        return _intrinsics[function](tracer, *args, **kwargs)
    if dispatch.is_numpy(function) and getattr(function, "__module__", "") != "_operator":
        return dispatch.call(tracer.recorder, function, args, kwargs)
    if function in _PURE or getattr(function, "__objclass__", None) in _VALUE_TYPES:
        result = function(*args, **kwargs)
        tracer.outside.require_unchanged(*args[:1], None)
        return result
    if getattr(function, "__module__", "") == "math":
        return _call_math(function, args, kwargs)
    if isinstance(function, type):
        return _construct(tracer, function, args, kwargs)
    raise _cannot_call(function)


def _cannot_call(function: Any) -> RefcompError:
    _refuse_random(function)
    name = getattr(function, "__name__", "This function")
    return RefcompError(
        f"{name}() cannot be called in a compiled function: refcomp cannot see what it does.",
        "Call it outside the compiled function, and pass in the result.",
    )


def _refuse_random(function: Any) -> None:
    modules = [
        type(getattr(function, "__self__", None)).__module__,
        getattr(function, "__module__", ""),
    ]
    if any(
        module and module.startswith(("numpy.random", "random", "_random")) for module in modules
    ):
        raise RefcompError(
            "Random numbers cannot be drawn in a compiled function.",
            "Draw them before the call, and pass them in as an array.",
        )


def _call_math(function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function in (math.prod, math.fsum) and args:
        args = (list(args[0]),)
        if function is math.prod:
            return function(*args, **kwargs)
    if all(map(dispatch.is_on_host, args)) and not kwargs:
        return dispatch.on_host(function, *args)
    if any(isinstance(x, Traced) and not x.is_known() for x in args):
        return python_scalars.call_math(function, *args)
    return function(*concrete(args), **concrete(kwargs))


def _construct(tracer: Tracer, cls: type, args: Args, kwargs: Kwargs) -> Any:
    if issubclass(cls, BaseException | enum.Enum):
        return cls(*concrete(args), **concrete(kwargs))
    if issubclass(cls, tuple) and hasattr(cls, "_make"):
        if cls.__new__.__module__.startswith("namedtuple_"):
            return cls(*args, **kwargs)
    instance = Instance(tracer, cls)
    if cls is types.SimpleNamespace:
        instance._fields.update(*args, **kwargs)
        return instance
    is_plain = cls.__new__ is object.__new__ and type(cls).__call__ is type.__call__
    if not is_plain or hasattr(cls, "__del__") or inspect.isabstract(cls):
        raise _cannot_call(cls)
    if cls.__init__ is not object.__init__:
        attributes.call_special(tracer, instance, "__init__", *args, **kwargs)
    elif args or kwargs:
        raise TypeError(f"{cls.__name__}() takes no arguments")
    return instance


def _intrinsic(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register what to do in place of functions that would see through a stand-in."""

    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        _intrinsics.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


_intrinsics[type] = lambda tracer, x: tracer.handle(tracer.type_of(x))
_intrinsics[isinstance] = lambda tracer, x, cls: issubclass(tracer.type_of(x), _classes(cls))
_intrinsics[issubclass] = lambda tracer, x, cls: issubclass(unwrapped(x), _classes(cls))
_intrinsics[callable] = lambda tracer, x: "__call__" in dir(tracer.type_of(x))
_intrinsics[setattr] = attributes.set_attribute
_intrinsics[object.__setattr__] = functools.partial(attributes.set_attribute, raw=True)
_intrinsics[object.__init__] = lambda tracer, instance: None
_intrinsics[super] = lambda tracer, cls, x: Super(tracer, _after=unwrapped(cls), _instance=x)
_intrinsics[functools.wraps] = lambda tracer, wrapped: Method(lambda wrapper: wrapper)


def _classes(classes: Any) -> Any:
    if any(isinstance(cls, Instance) for cls in dispatch.leaves(classes)):
        raise RefcompError("isinstance() needs plain classes here.", "Name the classes themselves.")
    return unwrapped(classes)


@_intrinsic(getattr)
def _getattr(tracer: Tracer, owner: Any, name: str, *default: Any) -> Any:
    try:
        return tracer.attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@_intrinsic(hasattr)
def _hasattr(tracer: Tracer, owner: Any, name: str) -> bool:
    if isinstance(owner, Traced):
        return hasattr(owner.python_type, name)
    return _getattr(tracer, owner, name, MISSING) is not MISSING


def _convert(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """float(), int() and round()."""
    if kwargs or not args or not isinstance(args[0], Traced):
        return function(*args, **kwargs)
    if all(map(dispatch.is_on_host, args)):
        return dispatch.on_host(function, *args)
    return operators.to_python(args[0], function) if len(args) == 1 else function(*args)


_intrinsics.update({f: functools.partial(_convert, f) for f in (float, int, round)})


@_intrinsic(sum)
def _sum(tracer: Tracer, items: Any, /, start: Any = 0) -> Any:
    """Python may sum its own floats with compensation, so leave those to it."""
    numbers, items = [start], iter(items)
    for item in items:
        if not (dispatch.is_on_host(item) and dispatch.is_on_host(start)):
            first = dispatch.on_host(sum_of, *numbers) if len(numbers) > 1 else start
            return sum(items, first + item)
        numbers.append(item)
    return dispatch.on_host(sum_of, *numbers)


def sum_of(start: Any, *items: Any) -> Any:
    return sum(items, start)


@_intrinsic(copy.copy)
def _copy(tracer: Tracer, x: Any) -> Any:
    if isinstance(x, Instance):
        raise _cannot_call(copy.copy)
    return copy.copy(x)


@_intrinsic(dataclasses.replace)
def _replace(tracer: Tracer, instance: Any, /, **changes: Any) -> Any:
    cls = tracer.type_of(instance)
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    kept = {name: tracer.attribute(instance, name) for name in names if name not in changes}
    return _construct(tracer, cls, (), kept | changes)


@_intrinsic(np.errstate)
def _errstate(tracer: Tracer, **modes: Any) -> Any:
    np.errstate(**(modes := concrete(modes)))
    if not set(modes.values()) <= {"ignore", "warn", "print", None}:
        raise floating_point_errors()
    return contextlib.nullcontext()


def floating_point_errors() -> RefcompError:
    return RefcompError(
        "np.errstate or np.seterr asks to act on floating-point errors, which compiled code "
        "does not detect.",
        "Call it under np.errstate(all='ignore'), and test the result with np.isfinite.",
    )


def _is_special(function: Any) -> bool:
    """Whether this Python function is handled here rather than inlined."""
    return function in _intrinsics or function in _PURE
