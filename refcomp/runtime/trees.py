"""Trees: any nesting of tuples, lists, dicts, namedtuples, dataclasses and registered classes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

Flatten = Callable[[Any], tuple[Iterable[Any], Any]]
Unflatten = Callable[[Any, Any], Any]

_registered: dict[type, tuple[Flatten, Unflatten]] = {}


def register_pytree(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """Make instances of `cls` inner nodes of trees.

    `flatten(obj)` gives `(children, static)`, and `unflatten(static, children)` undoes it.
    """
    _registered[cls] = (flatten, unflatten)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure with `function` applied to each leaf."""
    cls = type(tree)
    if cls in _registered:
        flatten, unflatten = _registered[cls]
        children, static = flatten(tree)
        return unflatten(static, [tree_map(function, child) for child in children])
    if cls in (tuple, list):
        return cls(tree_map(function, child) for child in tree)
    if issubclass(cls, tuple) and hasattr(cls, "_make"):
        return cls._make(tree_map(function, child) for child in tree)
    if issubclass(cls, dict):
        mapped = copy.copy(tree)
        mapped.update({key: tree_map(function, child) for key, child in tree.items()})
        return mapped
    if dataclasses.is_dataclass(cls):
        mapped = copy.copy(tree)
        for field in dataclasses.fields(cls):
            object.__setattr__(mapped, field.name, tree_map(function, getattr(tree, field.name)))
        return mapped
    return function(tree)
