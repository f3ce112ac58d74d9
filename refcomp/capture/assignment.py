"""Python's rules for assigning to an attribute, and for deleting one."""

from __future__ import annotations

import types
import warnings
from typing import TYPE_CHECKING, Any

from refcomp.capture.attributes import (
    class_attribute,
    holder_of,
    lookup,
    own_attribute,
    unsupported_descriptor,
)
from refcomp.capture.objects import MISSING, Function, Handle, Instance
from refcomp.capture.targets import Holder, cannot_replay
from refcomp.errors import RefcompError
from refcomp.ir.types import Kind
from refcomp.numpy_api.traced import Traced

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
# Written in C, and known to do nothing but store.
_PLAIN = (object, types.SimpleNamespace, types.ModuleType, types.FunctionType, BaseException)
_IMMUTABLE_TYPE = 1 << 8


def set_attribute(tracer: Tracer, owner: Any, name: str, value: Any, raw: bool = False) -> None:
    """`owner.name = value`; MISSING deletes. `raw` is for `object.__setattr__`."""
    match owner:
        case Traced():
            _of_array(tracer, owner, name, value)
        case Instance():
            _of_instance(tracer, owner, name, value, raw)
        case Handle() if isinstance(owner._target, type):
            _of_class(tracer, owner._target, name, value)
        case Handle():
            shown = f"{getattr(owner._target, '__name__', '')}.{name}"
            _of_outside(tracer, owner._target, owner._target, name, value, shown)
        case Function():
            _of_outside(tracer, owner._real, owner._source, name, value, f"{owner._source}.{name}")
        case _:
            kind = tracer.type_of(owner).__name__
            raise RefcompError(
                f"The .{name} of a {kind} cannot be assigned to.", "Do that outside."
            )


def _of_array(tracer: Tracer, x: Traced, name: str, value: Any) -> None:
    is_settable = x.kind is Kind.ARRAY and value is not MISSING
    if is_settable and name in ("real", "imag"):
        is_number = tracer.type_of(value) is complex
        with warnings.catch_warnings(action="ignore"):  # some versions of NumPy take its real part
            setattr(x.miniature().copy(), name, 0j if is_number else 0)
        tracer.attribute(x, name)[...] = value.real if is_number else value
    elif is_settable and name == "shape" and x.term.value in tracer.recorder.regions[-1].defined:
        view = tracer.attribute(x, "reshape")(value)
        if view.storage is not x.storage or (x.storage.is_input and not x.is_view):
            raise RefcompError("This shape needs a copy of the array.", "Use reshape.")
        x.become(view)
    else:
        raise RefcompError(f"This array's .{name} cannot be assigned to.", "Make a new array.")


def _of_instance(tracer: Tracer, owner: Instance, name: str, value: Any, raw: bool) -> None:
    cls, (found, source) = owner._class, class_attribute(tracer, owner._class, name)
    given = () if value is MISSING else (value,)
    special, accessor = ("__setattr__", "fset") if given else ("__delattr__", "fdel")
    if not raw and isinstance(lookup(cls, special), types.FunctionType):
        tracer.call_special(owner, special, name, *given)
    elif isinstance(found, property):
        if getattr(found, accessor) is None:
            raise AttributeError(f"property {name!r} has no {'setter' if given else 'deleter'}")
        tracer.call(tracer.outside.read(found, source, accessor), (owner, *given), {})
    elif hasattr(type(found), "__set__") and not isinstance(found, _SLOTS):
        raise unsupported_descriptor(cls, name, found)
    elif not (cls.__dictoffset__ or isinstance(found, _SLOTS)) and _stores_plainly(cls):
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    elif owner._source:
        _of_outside(tracer, owner._real, owner._source, name, value, f"{owner._source}.{name}")
    elif given:
        owner._fields[name] = value
    elif owner._fields.pop(name, MISSING) is MISSING:
        raise AttributeError(name)
    tracer.containers.after_use(owner._fields)


def _of_outside(tracer: Tracer, real: Any, source: Any, name: str, value: Any, shown: str) -> None:
    holder = holder_of(tracer, real, source, name)
    if holder is None or not _stores_plainly(type(real)) or _is_special(name):
        raise cannot_replay(f"the attribute {shown}", "Python does more than store it")
    if value is MISSING and own_attribute(tracer, real, source, name)[0] is MISSING:
        raise cannot_replay(f"the attribute {shown}", "there is none to delete")
    tracer.changes.write(holder, name, value, shown)


def _of_class(tracer: Tracer, cls: type, name: str, value: Any) -> None:
    shown = f"{cls.__name__}.{name}"
    is_plain = type(cls).__setattr__ is type.__setattr__ and not cls.__flags__ & _IMMUTABLE_TYPE
    kinds = (type(lookup(cls, name)), tracer.type_of(value))
    if (
        not is_plain
        or _is_special(name)
        or value is MISSING
        or any(hasattr(x, "__get__") for x in kinds)
    ):
        raise cannot_replay(f"the attribute {shown}", "only a class's data can be assigned to")
    tracer.changes.write(Holder(cls, cls), name, value, shown)


def _stores_plainly(cls: type) -> bool:
    setters = ((x, vars(x).get("__setattr__")) for x in cls.__mro__)
    return next(x for x, f in setters if isinstance(f, types.WrapperDescriptorType)) in _PLAIN


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
