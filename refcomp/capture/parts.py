"""Containers and plain objects as the tracer holds them, taken apart and put together."""

from __future__ import annotations

import collections
import dataclasses
from typing import TYPE_CHECKING, Any

from refcomp.capture.containers import MAPPINGS, is_namedtuple
from refcomp.capture.objects import Instance

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def children_of(tracer: Tracer, x: Any) -> tuple[type, dict[Any, Any]] | None:
    """The class and the parts of a container, or of a plain object."""
    cls = tracer.type_of(x) if isinstance(x, Instance | tuple) else type(x)
    if isinstance(x, Instance) and not issubclass(cls, MAPPINGS):
        if x._source and dataclasses.is_dataclass(cls):
            return cls, {f.name: tracer.attribute(x, f.name) for f in dataclasses.fields(cls)}
        if x._source and not (cls.__new__ is object.__new__ and hasattr(x._real, "__dict__")):
            return None
        x = tracer.attribute(x, "__dict__")
    elif cls not in (tuple, list, dict, collections.OrderedDict) and not is_namedtuple(cls):
        return None
    x = tracer.containers.whole(x)
    return cls, dict(x.items() if isinstance(x, dict) else enumerate(x))


def rebuilt(tracer: Tracer, cls: type, children: dict[Any, Any]) -> Any:
    if issubclass(cls, dict):
        return cls(children)
    if cls is list:
        return list(children.values())
    if issubclass(cls, tuple):
        return tuple.__new__(tracer.containers.tuple_class(cls), children.values())
    instance = Instance(tracer, cls)
    instance._fields.update(children)
    return instance


def in_order_of(tracer: Tracer, x: Any, like: Any) -> Any:
    """The tree `x`, with the keys of each dict in the order that they have in `like`."""
    if (
        x is like
        or not (mine := children_of(tracer, x))
        or not (theirs := children_of(tracer, like))
    ):
        return x
    (cls, children), model = mine, theirs[1]
    if cls is not theirs[0] or children.keys() != model.keys():
        return x
    ordered = {key: in_order_of(tracer, children[key], child) for key, child in model.items()}
    is_same = all(j == k and ordered[k] is children[k] for j, k in zip(children, ordered))
    return x if is_same else rebuilt(tracer, cls, ordered)
