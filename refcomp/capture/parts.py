"""Containers and plain objects as the tracer holds them, taken apart and put together."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp import trees
from refcomp.capture.containers import MAPPINGS
from refcomp.capture.escapes import arrays_in
from refcomp.capture.objects import Function, Instance, Method, StandIn
from refcomp.capture.state import reachable
from refcomp.capture.targets import contents_of
from refcomp.errors import RefcompError
from refcomp.ir.types import Kind, is_inexact
from refcomp.numpy_api.traced import HostScalar, Traced
from refcomp.trees import is_namedtuple

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def children_of(tracer: Tracer, x: Any) -> tuple[type, dict[Any, Any]] | None:
    """The class and the parts of a container, or of a plain object."""
    cls = tracer.type_of(x) if isinstance(x, Instance | tuple) else type(x)
    if isinstance(x, Instance) and not issubclass(cls, MAPPINGS) and cls is not list:
        is_tree = dataclasses.is_dataclass(cls) or trees.is_wrapper(cls)
        if x._source and is_tree and (slots := trees.slot_names(cls)):
            own = (
                tracer.containers.whole(tracer.attribute(x, "__dict__"))
                if cls.__dictoffset__
                else {}
            )
            return cls, {name: tracer.attribute(x, name) for name in slots} | own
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
    slots = {name: children[name] for name in trees.slot_names(cls) if name in children}
    instance._fields.update(slots | children)  # in the order of one from outside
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


Rebuild = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Outline:
    """The structure of a tree."""

    cls: type | None  # None for a leaf
    children: dict[Any, Any]
    other: Any = None  # a leaf's number, or what a class keeps besides its children

    def with_statics(self, change: Callable[[Any], Any]) -> Outline:
        children = {key: child.with_statics(change) for key, child in self.children.items()}
        is_static = self.cls is not None and self.other is not None
        return Outline(self.cls, children, change(self.other) if is_static else self.other)


def opened(tracer: Tracer, tree: Any, floats: bool = False) -> trees.Opened | None:
    """As `trees.opened`. With `floats`, a wrapper's other arrays are not among its children."""
    cls = tracer.type_of(tree)
    if functions := trees.registered(cls):
        children, static = tracer.call(lifted(tracer, functions[0]), (tree,), {})
        return cls, dict(enumerate(children)), static
    if tree is None:
        return cls, {}, None
    has_fields = dataclasses.is_dataclass(cls) or trees.is_wrapper(cls)
    is_tree = has_fields or issubclass(cls, tuple | list | dict)
    if not (is_tree and (found := children_of(tracer, tree))):
        return None
    if not has_fields:
        return *found, None
    rest = found[1]
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.name in rest]
    else:
        names = [name for name, x in rest.items() if _holds_arrays(tracer, x, floats)]
    fields = {name: rest.pop(name) for name in names}
    return cls, fields, rest or None


def _holds_arrays(tracer: Tracer, tree: Any, floats: bool) -> bool:
    """A Python number counts only if it is computed."""
    for x in flatten(tracer, tree)[0]:
        is_setting = isinstance(x, HostScalar) and x.kind is Kind.PYTHON
        if isinstance(x, Traced | np.generic) and not is_setting:
            if is_inexact(x.dtype) or not floats:
                return True
    return False


def closed(tracer: Tracer, cls: type, children: dict[Any, Any], static: Any) -> Any:
    if functions := trees.registered(cls):
        return tracer.call(lifted(tracer, functions[1]), (static, list(children.values())), {})
    return (
        None
        if cls is type(None)
        else rebuilt(tracer, cls, children | (tracer.containers.whole(static) or {}))
    )


def lifted(tracer: Tracer, function: Any) -> Any:
    return tracer.outside.lift(function, tracer.outside.source("{}", function))


def outline(
    tracer: Tracer, tree: Any, number: Callable[[Any], Any], floats: bool = False
) -> Outline:
    if (found := opened(tracer, tree, floats)) is None:
        return Outline(None, {}, number(tree))
    return Outline(
        found[0], {k: outline(tracer, x, number, floats) for k, x in found[1].items()}, found[2]
    )


def from_outline(tracer: Tracer, shape: Outline, leaves: Iterator[Any]) -> Any:
    if shape.cls is None:
        return next(leaves)
    children = {key: from_outline(tracer, child, leaves) for key, child in shape.children.items()}
    return closed(tracer, shape.cls, children, shape.other)


def in_outline_order(
    tracer: Tracer, tree: Any, shape: Outline, what: str, whose: str
) -> list[tuple[Any, Any]]:
    """Each leaf of a tree of that structure, with the outline's number for it."""
    if shape.cls is None:
        return [(tree, shape.other)]
    found = opened(tracer, tree)
    if found and trees.is_wrapper(found[0]) and not trees.registered(found[0]):
        fields = found[1] | (found[2] or {})  # of which the outline knows the ones that count
        found = found[0], {k: x for k, x in fields.items() if k in shape.children}, None
    if found is None or found[1].keys() != shape.children.keys():
        raise RefcompError(
            f"{what} must have the structure of {whose}.", "Give a value for each array in that."
        )
    pairs = ((found[1][key], child) for key, child in shape.children.items())
    return [leaf for pair in pairs for leaf in in_outline_order(tracer, *pair, what, whose)]


def flatten(tracer: Tracer, tree: Any, floats: bool = False) -> tuple[list[Any], Rebuild]:
    """The leaves other than None, and what makes the same tree of others."""
    leaves: list[Any] = []
    shape = outline(tracer, tree, leaves.append, floats)
    return leaves, lambda given: from_outline(tracer, shape, iter(given))


def besides_arrays(tracer: Tracer, tree: Any) -> list[Any]:
    """The other leaves of a tree, and its static parts."""
    found: list[Any] = []
    outline(tracer, tree, found.append).with_statics(found.append)
    return [x for x in found if not isinstance(x, Traced)]


def require_tree(tracer: Tracer, tree: Any, what: str) -> None:
    """Computed floats that are not leaves would be passed over."""
    hidden = arrays_in(*besides_arrays(tracer, tree))
    if any(is_inexact(x.dtype) and not x.storage.is_input for x in hidden):
        raise RefcompError(
            f"{what} holds arrays in an object that is not a tree.",
            "Use a tuple, a dict or the fields of a dataclass, or rc.register_pytree.",
        )


@contextlib.contextmanager
def unchanged(copy: Any, original: Any) -> Iterator[None]:
    """A transformed function is given a copy of a tree, so the caller would miss a change to it."""
    shared = reachable([original])
    own = [x for key, x in reachable([copy]).items() if key not in shared]
    before = [(x, contents_of(x)) for x in own if isinstance(x, dict | list)]
    yield
    if any(list(map(id, contents_of(x))) != list(map(id, was)) for x, was in before):
        raise RefcompError(
            "This transformed function changes a list, a dict or an object that it is passed.",
            "Change a copy of it, or write into the array with x[...] = y.",
        )


def name_of(function: Any) -> str:
    while isinstance(function, Method):
        function = function.__func__ if len(function._first) < 3 else function._first[1]
    real = function._real if isinstance(function, Function) else function
    return "function" if isinstance(real, StandIn) else getattr(real, "__name__", "function")
