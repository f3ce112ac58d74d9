"""What it means to call each kind of thing: inline it, record it, run it now, or refuse."""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import inspect
import itertools
import math
import operator
import sys
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture import attributes, draws, op_calls, sourceless
from refcomp.capture.intrinsics import INTRINSICS, floating_point_errors, ignores_float_errors
from refcomp.capture.objects import Function, Handle, Instance, Method
from refcomp.capture.reach import Reach
from refcomp.capture.scopes import OuterScope, Scope
from refcomp.capture.sources import listed
from refcomp.capture.statements import Closure, Frame
from refcomp.capture.syntax import find_definition
from refcomp.custom import CustomOp
from refcomp.errors import RefcompError
from refcomp.numpy_api import dispatch, messages, python_scalars
from refcomp.numpy_api.traced import Traced, concrete
from refcomp.trees import is_namedtuple

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# These touch nothing but their arguments, and those only through Python's protocols.
_PURE_NAMES = """abs all any ascii bin bool chr dict divmod enumerate filter format
    frozenset hash hex iter len list map max min next oct ord pow range repr reversed set slice
    sorted str tuple zip"""
_PURE = {getattr(builtins, name) for name in _PURE_NAMES.split()}
_PURE |= {functools.partial, functools.reduce, collections.OrderedDict, collections.defaultdict}
_PURE |= {collections.deque, dict.fromkeys, itertools.chain.from_iterable, typing.cast}
_PURE |= {f for module in (itertools, operator) for f in vars(module).values() if callable(f)}
_PURE -= {operator.is_, operator.is_not, operator.attrgetter, operator.methodcaller}
_UNDER_ERRSTATE = np.errstate()(abs).__code__  # of what np.errstate makes as a decorator
_CACHED_CALL = "{}(*{}, **dict(zip({}, {})))"
_EXACT_NUMBERS = {("decimal", "Decimal"), ("fractions", "Fraction")}  # not imported for this
_VALUE_TYPES = (list, tuple, dict, set, frozenset, str, bytes, int, float, range, slice)


def call(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    match function:
        case Function() if function._real in INTRINSICS or function._real in _PURE:
            tracer.outside.guard("{} is {}", function._source, function._real)
            return _call_fixed(tracer, function._real, args, kwargs)
        case Function():
            return _inlined(tracer, function)(*args, **kwargs)
        case Instance():
            return _call_instance(tracer, function, args, kwargs)
        case Handle():
            return _call_fixed(tracer, function._target, args, kwargs)
        case type() | np.ufunc():
            return _call_fixed(tracer, function, args, kwargs)
    # Made during this trace: a closure, a partial, or a method of an array or of a container.
    result = function(*args, **kwargs)
    tracer.containers.after_use(getattr(function, "__self__", None))
    return result


def _call_instance(tracer: Tracer, instance: Instance, args: Args, kwargs: Kwargs) -> Any:
    real, source = instance._real, instance._source
    if source and draws.is_function(real):
        tracer.outside.guard("{} is {}", source, real)
        return draws.call(tracer, real, args, kwargs)
    _refuse_random(real)
    if isinstance(real, CustomOp) and source:
        tracer.outside.guard("{}.definition is {}", source, real.definition)
        return op_calls.call_op(tracer, real.definition, args, kwargs)
    if type(real).__name__ == "ConstexprFunction":  # such as triton.cdiv
        return tracer.call(tracer.attribute(instance, "fn"), args, kwargs)
    if type(real) is functools.partial:
        function, first, keywords = (
            tracer.attribute(instance, n) for n in ("func", "args", "keywords")
        )
        return tracer.call(function, (*first, *args), {**keywords, **kwargs})
    if isinstance(real, functools._lru_cache_wrapper) and source:
        if all(_is_key(tracer, x) for x in dispatch.leaves((args, kwargs))):
            return _call_cached(tracer, instance, args, kwargs)
    if source and type(real) is types.BuiltinMethodType and real.__name__ == "__subclasses__":
        return list(
            tracer.outside.lift(tuple(real()), tracer.outside.source("tuple({}())", source))
        )
    return attributes.call_special(tracer, instance, "__call__", *args, **kwargs)


def _is_key(tracer: Tracer, x: Any) -> bool:
    """A plain value, or an object that a cache gave and that the program has left as it was."""
    if isinstance(x, Instance) and x._source and x._source.code == _CACHED_CALL:
        return id(getattr(x._real, "__dict__", x._real)) not in tracer.changes.written
    return dispatch.is_on_host(x)


def _call_cached(tracer: Tracer, function: Instance, args: Args, kwargs: Kwargs) -> Any:
    """A cached function is meant to be called again, so each call's guards do just that."""
    if tracer.changes.written or tracer.changes.mirrors or tracer.recorder.writes:
        for what in tracer.changes.seen_by(Reach(function._real.__wrapped__)):
            raise RefcompError(
                f"{function._source} is cached, and can read {what}, which this call has changed.",
                "Call it before the change, or take away its cache.",
            )
    given = [*args, *kwargs.values()]
    real = [x._real if isinstance(x, Instance) else concrete(x) for x in given]
    parts = [x._source if isinstance(x, Instance) else y for x, y in zip(given, real)]
    by_position, by_name = listed("(*)", parts[: len(args)]), listed("(*)", parts[len(args) :])
    source = tracer.outside.source(
        _CACHED_CALL, function._source, by_position, tuple(kwargs), by_name
    )
    result = function._real(*real[: len(args)], **dict(zip(kwargs, real[len(args) :])))
    return tracer.outside.lift(result, source)


def _inlined(tracer: Tracer, function: Function) -> Callable[..., Any]:
    real, source, outside = function._real, function._source, tracer.outside
    if id(function) in tracer.inlined:
        return tracer.inlined[id(function)]
    if real.__code__ is _UNDER_ERRSTATE:
        outside.guard("{} is {}", source, real)
        if not inspect.getclosurevars(real).nonlocals["self"](ignores_float_errors)():
            raise floating_point_errors()
        return Method(outside.read(real, source, "__wrapped__"))
    module = real.__globals__.get("__name__", "")
    is_library = module.partition(".")[0] in ("numpy", "scipy") and module != "numpy.lib.mixins"
    is_followed = tracer.is_in_numpy and module.startswith(
        ("numpy._core", "numpy.lib", "numpy.linalg")
    )
    if is_library and not is_followed and real is not type(np.s_).__getitem__:
        raise _cannot_call(real)
    if real.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise RefcompError("An async function cannot be compiled.", "Compile a plain helper.")
    outside.guard("{}.__code__ is {}", source, real.__code__, name=f"{source} has the same code")
    defaults, keywords = (outside.read(real, source, n) for n in ("__defaults__", "__kwdefaults__"))
    keywords = tracer.containers.whole(keywords)
    is_generator = real.__code__.co_flags & inspect.CO_GENERATOR
    result: Callable[..., Any]
    if definition := None if is_generator else find_definition(real):
        scope = Scope(frozenset(), frozenset(), None, OuterScope(function))
        home = Frame(tracer, scope, real.__code__.co_filename, "", definition.class_name)
        result = Closure(definition.node, home, defaults, keywords)
    else:
        result = sourceless.rebound(function, defaults, keywords)
    tracer.inlined[id(function)] = result
    return result


def _call_fixed(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function in INTRINSICS:
        return INTRINSICS[function](tracer, *args, **kwargs)
    if dispatch.is_numpy(function) and getattr(function, "__module__", "") != "_operator":
        return dispatch.call(tracer.recorder, function, args, kwargs)
    if draws.is_function(function):
        return draws.call(tracer, function, args, kwargs)
    owner = getattr(function, "__objclass__", None)
    if owner in (dict, list) and args and isinstance(args[0], Instance) and args[0]._source:
        if isinstance(args[0]._real, owner):
            return tracer.containers.method(args[0], function.__name__)(*args[1:], **kwargs)
    if function in _PURE or owner in _VALUE_TYPES:
        result = function(*args, **kwargs)
        tracer.containers.after_use(*args[:1], None)
        return result
    if getattr(function, "__module__", "") == "math":
        return _call_math(tracer, function, args, kwargs)
    if getattr(function, "__module__", "") == "cmath" and all(map(dispatch.is_on_host, args)):
        return dispatch.on_host(functools.partial(function, **concrete(kwargs)), *args)
    if isinstance(function, type):
        return _construct(tracer, function, args, kwargs)
    raise _cannot_call(function)


def _cannot_call(function: Any) -> RefcompError:
    _refuse_random(function)
    name = getattr(function, "__qualname__", "This function")
    return RefcompError(
        f"{name}() cannot be called in a compiled function: refcomp cannot see what it does.",
        "Call it outside the compiled function and pass in the result, or use rc.custom_op.",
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
            "These random numbers cannot be drawn in a compiled function.",
            "Use np.random's functions or a Generator's methods, or draw them before the call.",
        )


def _call_math(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function in (math.prod, math.fsum) and args:
        args = (list(args[0]),)
        if function is math.prod:
            return function(*args, **kwargs)
    if all(map(dispatch.is_on_host, args)):
        given = functools.partial(function, **concrete(kwargs)) if kwargs else function
        return dispatch.on_host(given, *args)
    if any(isinstance(x, Traced) and not x.is_known() for x in args):
        return python_scalars.call_math(tracer.recorder, function, *args)
    return function(*concrete(args), **concrete(kwargs))


def _decimal_context() -> tuple[Any, ...]:
    context = sys.modules["decimal"].getcontext()
    return context.prec, context.rounding, context.Emin, context.Emax, *context.traps.values()


def _construct(tracer: Tracer, cls: type, args: Args, kwargs: Kwargs) -> Any:
    if issubclass(cls, BaseException):
        args = tuple(messages.mark(x, lambda number: number) or x for x in args)
        return cls(*concrete(args), **concrete(kwargs))
    if (cls.__module__, cls.__name__) in _EXACT_NUMBERS:
        if cls.__name__ == "Decimal":
            tracer.outside.guard_value(
                tracer.outside.source("{}()", _decimal_context), _decimal_context()
            )
        return cls(*concrete(args), **concrete(kwargs))
    if issubclass(cls, enum.Enum):
        return tracer.attribute(tracer.handle(cls), cls(*concrete(args)).name)
    if is_namedtuple(cls) and cls.__new__.__module__.startswith("namedtuple_"):
        fields, defaults = (
            tracer.attribute(tracer.handle(cls), n) for n in ("_fields", "_field_defaults")
        )
        omitted = (name for name in fields[len(args) :] if name not in kwargs and name in defaults)
        return tracer.containers.tuple_class(cls)(
            *args, **kwargs, **{n: defaults[n] for n in omitted}
        )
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
