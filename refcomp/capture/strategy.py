"""What a trace assumes before it starts: which sizes are symbols, and which loops stay loops.

A trace that learns better starts again. Tracing has no side effects, and takes milliseconds.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir.types import Array
from refcomp.shapes.affine import Size
from refcomp.transforms.solvers import Budget


class Retrace(BaseException):
    """The strategy has been changed. No `except` of the traced program is to see this."""


@dataclass
class History:
    """The sizes, strides and ints that the compilations of one function have read."""

    seen: list[dict[str, int]] = field(default_factory=list)  # by what the user calls each
    written: list[Array] = field(default_factory=list)  # outside arrays, which cannot be frozen
    changed_lists: set[str] = field(default_factory=set)  # these are first tried item by item

    def writes_to(self, array: Array) -> bool:
        return any(np.may_share_memory(array, other) for other in self.written)

    def has_changed(self, origin: str, value: int) -> bool:
        return any(earlier.get(origin, value) != value for earlier in self.seen)

    def were_equal(self, a: str, b: str) -> bool:
        return all(each[a] == each[b] for each in self.seen if a in each and b in each)


@dataclass
class Strategy:
    history: History
    dynamic: bool | None = None  # as the option of `compile`
    takes_variables: bool = True  # whether the emitter does
    budget: Budget = field(default_factory=Budget)
    freezes: bool = False
    remembered: Callable[..., Any] | None = None  # the cache of derivatives, if it is to be used
    unkeyed: str = ""  # why the program cannot be cached
    # What guards showed of a size: it follows from earlier sizes, or is a multiple of a number.
    derived: dict[str, Size] = field(default_factory=dict)
    multiples: dict[str, int] = field(default_factory=dict)
    # Loops found too long to unroll, and those that cannot stay loops, each with the reason.
    rolled: set[ast.AST] = field(default_factory=set)
    unrolled: dict[ast.AST, RefcompError] = field(default_factory=dict)
    unrolls_all: bool = False
    unending: set[ast.AST] = field(default_factory=set)  # even then, these stay
    whole: set[int] = field(default_factory=set)  # outside containers that need a mirror, by id
    # For a custom op, the outside arrays that its rules read, each with its source.
    read_by_rules: dict[Any, list[tuple[Any, Any]]] = field(default_factory=dict)
    # Loops that use sharded arrays. Another rank may have to roll one, so all do, however short.
    never_short: set[ast.AST] = field(default_factory=set)

    notes: list[str] = field(default_factory=list)  # why it has had to give something up

    def give_up(self, what: str, reason: BaseException | str) -> None:
        place, cause = getattr(reason, "location", None), getattr(reason, "cause", reason)
        self.notes.append(f"{what}{f' because of {place}' if place else ''}: {cause}")

    def specialise(self, reason: BaseException | str) -> None:
        self.give_up("Sizes are specialised", reason)
        self.dynamic = False
        self.unrolled.clear()  # a symbolic size may have been the obstacle
