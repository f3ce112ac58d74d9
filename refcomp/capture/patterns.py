"""The arguments or the results of a call of Python, with slots for the arrays and the numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp import trees
from refcomp.capture import parts
from refcomp.capture.objects import Handle
from refcomp.capture.outside import is_fixed
from refcomp.errors import RefcompError
from refcomp.ir.ops.calls import Slot
from refcomp.numpy_api.traced import Traced

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_PLAIN = (type(None), int, float, complex, str, bytes, range, np.dtype, np.generic, type(...), type)

Leaf = Callable[[Any], Any]


@dataclass(frozen=True)
class Inner:
    """A node of a tree. All else in a pattern is a slot, or a plain value."""

    cls: type
    children: dict[Any, Any]
    static: Any


def pattern_of(tree: Any, opened: Leaf, leaf: Leaf, static_leaf: Leaf | None = None) -> Any:
    if tree is None or (found := opened(tree)) is None:
        return tree if tree is None else leaf(tree)
    children = {k: pattern_of(x, opened, leaf, static_leaf) for k, x in found[1].items()}
    return Inner(found[0], children, pattern_of(found[2], opened, static_leaf or leaf))


def of_stand_ins(tracer: Tracer, name: str, tree: Any, found: list[Traced]) -> Any:
    """The contents of its slots are added to `found`."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Traced):
            found.append(x)
            return Slot(len(found) - 1, x.kind)
        if isinstance(x, (*_PLAIN, Handle)):
            return x._target if isinstance(x, Handle) else x
        raise RefcompError(
            f"A {tracer.type_of(x).__name__} cannot be passed to {name} in a compiled function.",
            "Pass arrays, numbers and strings, or trees of those.",
        )

    return pattern_of(tree, functools.partial(parts.opened, tracer), leaf)


def slots(pattern: Any) -> list[Slot]:
    if type(pattern) is not Inner:
        return [pattern] * (type(pattern) is Slot)
    return [slot for x in (*pattern.children.values(), pattern.static) for slot in slots(x)]


def built(
    pattern: Any, leaf: Leaf, closed: Callable[..., Any], static_leaf: Leaf | None = None
) -> Any:
    if type(pattern) is not Inner:
        return leaf(pattern)
    children = {k: built(x, leaf, closed, static_leaf) for k, x in pattern.children.items()}
    return closed(pattern.cls, children, built(pattern.static, static_leaf or leaf, closed))


def filled(pattern: Any, values: Sequence[Any], closed: Callable[..., Any] = trees.closed) -> Any:
    return built(pattern, lambda x: values[x.number] if type(x) is Slot else x, closed)


def filled_for(
    tracer: Tracer, pattern: Any, values: Sequence[Any], leaf: Leaf | None = None
) -> Any:
    """As the traced program is to see it. With `leaf`, that gives each of the tree's leaves."""

    def stand_in(x: Any) -> Any:
        return values[x.number] if type(x) is Slot else tracer.handle(x) if is_fixed(x) else x

    return built(pattern, leaf or stand_in, functools.partial(parts.closed, tracer), stand_in)
