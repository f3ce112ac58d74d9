"""Trees: any nesting of tuples, lists, dicts, namedtuples, dataclasses and registered classes.

A class that overloads NumPy's functions is one too. Its children are the fields that hold arrays.
"""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Iterable
from typing import Any

Flatten = Callable[[Any], tuple[Iterable[Any], Any]]
Unflatten = Callable[[Any, Any], Any]
Opened = tuple[type, dict[Any, Any], Any]

_registered: dict[type, tuple[Flatten, Unflatten]] = {}


def register_pytree(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """Make instances of `cls` inner nodes of trees.

    `flatten(obj)` gives `(children, static)`, and `unflatten(static, children)` undoes it.
    """
    _registered[cls] = (flatten, unflatten)


def registered(cls: type) -> tuple[Flatten, Unflatten] | None:
    return _registered.get(cls)


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_make")


def is_wrapper(cls: type) -> bool:
    """Whether NumPy hands calls to the class, and its instances are no more than their fields."""
    hooks = (getattr(cls, name, None) for name in ("__array_ufunc__", "__array_function__"))
    is_plain = all("__new__" not in vars(base) for base in cls.__mro__[:-1])
    return is_plain and any(isinstance(x, types.FunctionType) for x in hooks)


def is_sharded(cls: type) -> bool:
    """Whether it is an array that the ranks hold together. To a transform its leaf is the
    shard, but `tree_map` passes it whole."""
    return getattr(cls, "_is_sharded", False) is True


def slot_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, x in members if isinstance(x, types.MemberDescriptorType)]


def fields_of(instance: Any) -> dict[str, Any]:
    filled = (name for name in slot_names(type(instance)) if hasattr(instance, name))
    return {name: getattr(instance, name) for name in filled} | getattr(instance, "__dict__", {})


def _holds_arrays(tree: Any) -> bool:
    return any(hasattr(x, "dtype") and not isinstance(x, type) for x in tree_leaves(tree))


def opened(tree: Any) -> Opened | None:
    """The class, the children by their keys, and the rest of an inner node."""
    cls: Any = type(tree)
    if cls in _registered:
        children, static = _registered[cls][0](tree)
        return cls, dict(enumerate(children)), static
    if cls in (tuple, list) or is_namedtuple(cls):
        return cls, dict(enumerate(tree)), None
    if isinstance(tree, dict):
        return cls, dict(tree), None
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif is_wrapper(cls):
        names = [name for name, x in fields_of(tree).items() if _holds_arrays(x)]
    else:
        return None
    rest = {name: x for name, x in fields_of(tree).items() if name not in names}
    return cls, {name: getattr(tree, name) for name in names}, rest or None


def closed(cls: Any, children: dict[Any, Any], static: Any) -> Any:
    """The reverse of `opened`."""
    if cls in _registered:
        return _registered[cls][1](static, list(children.values()))
    if issubclass(cls, tuple | list):
        return getattr(cls, "_make", cls)(children.values())
    return cls(children) if issubclass(cls, dict) else instance_with(cls, children | (static or {}))


def instance_with(cls: type, fields: dict[str, Any]) -> Any:
    instance = cls() if cls is types.SimpleNamespace else object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same structure, of `function` applied to each leaf and those of the others."""
    if is_sharded(type(tree)) or (parts := opened(tree)) is None:
        return function(tree, *others)
    _, children, static = parts
    beside = [(opened(other) or (None, {}))[1] for other in others]
    if any(each.keys() != children.keys() for each in beside):
        raise ValueError("the trees do not have the same structure")
    new = {k: tree_map(function, x, *(each[k] for each in beside)) for k, x in children.items()}
    return with_children(tree, new, static)


def with_children(tree: Any, new: dict[Any, Any], static: Any) -> Any:
    cls = type(tree)
    if cls in _registered or not (isinstance(tree, dict) or dataclasses.is_dataclass(cls)):
        return closed(cls, new, static)
    result = copy.copy(tree)  # its class may keep more than can be seen
    for key, child in new.items():
        (type(tree).__setitem__ if isinstance(tree, dict) else object.__setattr__)(
            result, key, child
        )
    return result


def tree_leaves(tree: Any) -> list[Any]:
    if is_sharded(type(tree)) or (parts := opened(tree)) is None:
        return [tree]
    return [leaf for child in parts[1].values() for leaf in tree_leaves(child)]
