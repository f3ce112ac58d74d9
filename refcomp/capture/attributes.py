"""Python's rules for attributes and special methods, with each step guarded."""

from __future__ import annotations

import enum
import functools
import itertools
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture import draws
from refcomp.capture.arguments import Labelled
from refcomp.capture.containers import MAPPINGS, SEQUENCES
from refcomp.capture.objects import (
    MISSING,
    Function,
    Handle,
    Instance,
    Method,
    Super,
    Transformation,
    Transparent,
    Unusable,
    refuse_if_ours,
)
from refcomp.capture.outside import is_fixed
from refcomp.capture.pullbacks import TracedPullback
from refcomp.capture.sources import Source
from refcomp.capture.targets import Holder, Target
from refcomp.errors import RefcompError
from refcomp.numpy_api import operators
from refcomp.numpy_api.dispatch import evaluate_now, is_plain
from refcomp.numpy_api.flat import Flags
from refcomp.numpy_api.traced import Traced
from refcomp.trees import is_namedtuple

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_ARRAY_MAKERS = (np.mgrid, np.ogrid, np.r_, np.c_)
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def get_attribute(tracer: Tracer, owner: Any, name: str) -> Any:
    if isinstance(owner, Traced):
        return _wrapped(tracer, operators.attribute(owner, name))
    if name == "__class__":
        return tracer.handle(tracer.type_of(owner))
    match owner:
        case Handle():
            return _of_handle(tracer, owner._target, name)
        case Function():
            return _of_plain(tracer, owner._real, owner._source, name)
        case Instance():
            return _of_instance(tracer, owner, name)
        case Super():
            return class_member(tracer, owner._instance, name, after=owner._after)
        case TracedPullback() if name == "saved_bytes":
            return owner.saved_bytes
        case Flags():
            return owner[name.upper()]
        case Labelled():
            return owner._attribute(name)
        case Unusable():
            raise owner._not_an_array()
        case enum.Enum():
            return _read(tracer, owner, owner, name)
        case Method() if name == "__self__" and owner._first:
            return owner._first[0]
        case Method() if name.startswith("_"):
            return tracer.attribute(owner.__func__, name)
    if type(owner).__module__.startswith("refcomp") or name in ("gi_frame", "__globals__"):
        raise RefcompError(f"The attribute .{name} is not supported here.", "Read it outside.")
    # What is left is immutable, or a container that holds only stand-ins.
    return _wrapped(tracer, getattr(owner, name))


def _wrapped(tracer: Tracer, value: Any) -> Any:
    return tracer.handle(value) if isinstance(value, type | types.ModuleType) else value


def _is_python(attribute: Any) -> bool:
    kinds = (types.FunctionType, property, classmethod, staticmethod, Transparent, Transformation)
    return isinstance(attribute, kinds) and getattr(attribute, "__module__", "") != "collections"


def _read(tracer: Tracer, real: Any, source: Any, name: str) -> Any:
    """Take the attribute as it is, now and in the guards."""
    if not hasattr(real, name):
        tracer.outside.guard("not hasattr({}, {})", source, name)
    return tracer.outside.read(real, source, name)


def _of_handle(tracer: Tracer, target: Any, name: str) -> Any:
    if name == "_make" and isinstance(target, type) and is_namedtuple(target):
        return lambda items: tracer.call(tracer.handle(target), tuple(items), {})
    if isinstance(target, np.ufunc) or target in (dict, int, float, str, itertools.chain):
        value = getattr(target, name)
        return tracer.handle(value) if callable(value) else value
    if not isinstance(target, type):
        return _of_plain(tracer, target, target, name)
    value = _assigned_in_class(tracer, target, name)
    return _read(tracer, target, target, name) if value is MISSING else value


def holder_of(tracer: Tracer, real: Any, source: Any, name: str) -> Holder | None:
    """Where an outside object keeps this attribute of its own, if Python code can put it there."""
    found = lookup(type(real), name)
    if isinstance(found, types.MemberDescriptorType) and "__slots__" in vars(found.__objclass__):
        return Holder(real, source)
    if hasattr(type(found), "__set__") or not type(real).__dictoffset__:
        return None
    return Holder(
        object.__getattribute__(real, "__dict__"), tracer.outside.attribute(source, "__dict__")
    )


def _was_own(holder: Holder, name: str) -> bool:
    if isinstance(holder.real, dict):
        return name in holder.real
    try:
        object.__getattribute__(holder.real, name)
    except AttributeError:
        return False
    return True


def own_attribute(tracer: Tracer, real: Any, source: Any, name: str) -> tuple[Any, bool]:
    """Its value or MISSING, and whether the real object has one."""
    if (holder := holder_of(tracer, real, source, name)) is None:
        return MISSING, False
    was_own = _was_own(holder, name)
    original = (lambda: _read(tracer, real, source, name)) if was_own else lambda: MISSING
    return tracer.changes.read(holder, name, original), was_own


def _of_plain(tracer: Tracer, real: Any, source: Any, name: str) -> Any:
    """An attribute of a module or a function."""
    value, was_own = own_attribute(tracer, real, source, name)
    if value is MISSING and was_own:
        raise AttributeError(f"{real.__name__} has no attribute {name!r}")
    return _read(tracer, real, source, name) if value is MISSING else value


def _assigned_in_class(tracer: Tracer, cls: type, name: str, after: type | None = None) -> Any:
    """The class attribute, if the program has assigned to it."""
    changes, passed = tracer.changes, list[type]()
    if not changes.written:
        return MISSING
    for base in cls.__mro__[cls.__mro__.index(after) + 1 if after else 0 :]:
        if Target(id(base), name, name, "") in changes.assigned:
            for earlier in passed:
                tracer.outside.guard("{} not in {}.__dict__", name, earlier)
            return changes.read(Holder(base, base), name, lambda: _read(tracer, base, base, name))  # noqa: B023
        if name in vars(base):
            break
        passed.append(base)
    return MISSING


def lookup(cls: type, name: str, after: type | None = None) -> Any:
    """The class attribute as it is stored, before any descriptor has bound it."""
    classes = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    for base in classes:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def class_attribute(
    tracer: Tracer, cls: type, name: str, after: type | None = None
) -> tuple[Any, Source]:
    shown = f"{cls.__name__}.{name}"
    source = tracer.outside.source("{}({}, {}, {})", lookup, cls, name, after, name=shown)
    found = lookup(cls, name, after)
    if found is MISSING or isinstance(found, (*_SLOTS, property, classmethod, staticmethod)):
        tracer.outside.guard("{} is {}", source, found, name=f"{shown} is unchanged")
    return found, source


def class_member(tracer: Tracer, instance: Any, name: str, after: type | None = None) -> Any:
    """`instance.name`, where the class provides it."""
    is_class = after is not None and isinstance(instance, Handle)
    cls = instance._target if is_class else tracer.type_of(instance)
    if (value := _assigned_in_class(tracer, cls, name, after)) is not MISSING:
        return value
    found, source = class_attribute(tracer, cls, name, after)
    if found is MISSING or isinstance(found, _SLOTS):
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    if isinstance(found, property):
        return tracer.call(tracer.outside.read(found, source, "fget"), (instance,), {})
    if isinstance(found, staticmethod | classmethod):
        function = tracer.outside.read(found, source, "__func__")
        return Method(function, tracer.handle(cls)) if isinstance(found, classmethod) else function
    if type(found) is functools.cached_property and isinstance(instance, Instance):
        value = tracer.call(tracer.outside.read(found, source, "func"), (instance,), {})
        tracer.set_attribute(instance, name, value, raw=True)
        return value
    if not hasattr(type(found), "__get__"):
        return tracer.outside.lift(found, source)
    if not (
        isinstance(found, types.FunctionType | Transparent | Transformation) or is_fixed(found)
    ):
        raise unsupported_descriptor(cls, name, found)
    return Method(tracer.outside.lift(found, source), instance)


def unsupported_descriptor(cls: type, name: str, found: Any) -> RefcompError:
    return RefcompError(
        f"{cls.__name__}.{name} is a {type(found).__name__}, which is not supported.",
        "Read it outside, and pass it in.",
    )


def _of_instance(tracer: Tracer, instance: Instance, name: str) -> Any:
    cls, real = instance._class, instance._real
    if instance._source and cls in draws.generator_classes():
        return draws.method(instance, name)
    if isinstance(lookup(cls, "__getattribute__"), types.FunctionType):
        raise unsupported_descriptor(cls, "__getattribute__", get_attribute)
    found = lookup(cls, name)
    if isinstance(found, property):
        try:
            return class_member(tracer, instance, name)
        except AttributeError as error:
            refuse_if_ours(error)
            if lookup(cls, "__getattr__") is MISSING:
                raise
            return call_special(tracer, instance, "__getattr__", name)
    if instance._source is None:
        if name == "__dict__":
            return instance._fields
        if name in instance._fields:
            return instance._fields[name]
    elif (own := own_attribute(tracer, real, instance._source, name))[0] is not MISSING:
        return own[0]
    elif own[1] or _needs_the_class(tracer, cls, name):  # the real object would answer wrongly
        if not own[1] and holder_of(tracer, real, instance._source, name):
            tracer.outside.guard("{} not in {}.__dict__", name, instance._source)
        if own[1] and found is MISSING and lookup(cls, "__getattr__") is not MISSING:
            return call_special(tracer, instance, "__getattr__", name)
        return class_member(tracer, instance, name)
    elif _is_containers(found):
        return tracer.containers.method(instance, found.__name__)
    elif found is not MISSING:
        has_python_getter = isinstance(lookup(type(found), "__get__"), types.FunctionType)
        if has_python_getter and not isinstance(
            found, Transparent | Transformation | enum.property
        ):
            raise unsupported_descriptor(cls, name, found)
        return _read(tracer, real, instance._source, name)
    if found is MISSING and lookup(cls, "__getattr__") is not MISSING:
        if instance._source and hasattr(real, "__dict__"):
            tracer.outside.guard("{} not in {}.__dict__", name, instance._source)
        return call_special(tracer, instance, "__getattr__", name)
    if instance._source:
        return _read(tracer, real, instance._source, name)
    return class_member(tracer, instance, name)


def _needs_the_class(tracer: Tracer, cls: type, name: str) -> bool:
    is_cached = type(lookup(cls, name)) is functools.cached_property
    return is_cached or _assigned_in_class(tracer, cls, name) is not MISSING


def _is_containers(found: Any) -> bool:
    """Whether this is a method of dict, list or their kin."""
    owner = getattr(found, "__objclass__", object)
    return callable(found) and issubclass(owner, MAPPINGS + SEQUENCES)


def call_special(
    tracer: Tracer, instance: Instance, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    """What an operator or a builtin does with an instance."""
    cls, source = instance._class, instance._source
    found, _ = class_attribute(tracer, cls, name)
    if name == "__getitem__" and any(instance._real is maker for maker in _ARRAY_MAKERS):
        tracer.outside.guard("{} is {}", source, instance._real)
        if found is lookup(type(np.r_), name) and not is_plain(args):
            return tracer.recorder.trace_through(found, (instance, *args), {})
        return evaluate_now(tracer.recorder, instance._real.__getitem__, *args)
    if _is_python(found):
        return tracer.call(class_member(tracer, instance, name), args, kwargs)
    if name in ("__eq__", "__ne__") and found is lookup(object, name):
        if _is_python(lookup(cls, "__eq__")):
            return not call_special(tracer, instance, "__eq__", *args)
        return name == "__eq__" if tracer.outside.same(instance, args[0]) else NotImplemented
    if found is MISSING:
        if name == "__bool__":
            return lookup(cls, "__len__") is MISSING or bool(
                call_special(tracer, instance, "__len__") > 0
            )
        if name == "__iter__" and lookup(cls, "__getitem__") is not MISSING:
            return _by_position(instance)
        if name == "__reversed__" and lookup(cls, "__getitem__") is not MISSING:
            return (instance[k] for k in reversed(range(len(instance))))  # type: ignore[index]
        if name == "__contains__":
            return any(item is args[0] or item == args[0] for item in instance)  # type: ignore[attr-defined]
        if len(args) == 1 and "item" not in name:
            return NotImplemented
        raise TypeError(f"{cls.__name__!r} object does not support {name}")
    if source and _is_containers(found):
        return tracer.containers.method(instance, found.__name__)(*args)
    if name in ("__str__", "__format__") and found is lookup(object, name):
        return call_special(tracer, instance, "__repr__" if name == "__str__" else "__str__")
    raise RefcompError(
        f"{source or 'This object'} is a {cls.__name__}, whose {name} cannot be traced.",
        "Use it outside the compiled function, and pass in plain arrays and numbers.",
    )


def _by_position(instance: Any) -> Any:
    position = 0
    while True:
        try:
            yield instance[position]
        except IndexError:
            return
        position += 1
