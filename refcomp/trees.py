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


def registered(cls: type) -> tuple[Flatten, Unflatten] | None:
    return _registered.get(cls)


def _taken_apart(tree: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]] | None:
    """The children by their keys, and what makes a tree like this one of others."""
    cls: Any = type(tree)
    if cls in _registered:
        flatten, unflatten = _registered[cls]
        children, static = flatten(tree)
        return dict(enumerate(children)), lambda new: unflatten(static, list(new.values()))
    if cls in (tuple, list) or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return dict(enumerate(tree)), lambda new: getattr(cls, "_make", cls)(new.values())
    if not (issubclass(cls, dict) or dataclasses.is_dataclass(cls)):
        return None

    def remade(new: dict[Any, Any]) -> Any:
        result = copy.copy(tree)
        for key, child in new.items():
            (cls.__setitem__ if isinstance(tree, dict) else object.__setattr__)(result, key, child)
        return result

    if isinstance(tree, dict):
        return dict(tree), remade
    return {field.name: getattr(tree, field.name) for field in dataclasses.fields(cls)}, remade


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same structure, of `function` applied to each leaf and those of the others."""
    if (parts := _taken_apart(tree)) is None:
        return function(tree, *others)
    children, remake = parts
    beside = [(_taken_apart(other) or ({}, None))[0] for other in others]
    if any(each.keys() != children.keys() for each in beside):
        raise ValueError("the trees do not have the same structure")
    return remake(
        {k: tree_map(function, x, *(each[k] for each in beside)) for k, x in children.items()}
    )


def tree_leaves(tree: Any) -> list[Any]:
    if (parts := _taken_apart(tree)) is None:
        return [tree]
    return [leaf for child in parts[0].values() for leaf in tree_leaves(child)]
