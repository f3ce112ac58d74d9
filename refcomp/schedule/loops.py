"""The loop IR: what happens inside a kernel.

An expression is a scalar that depends on loop indices. Equal expressions are one object, so a
kernel is a DAG and an emitter can name each node once. Every load sees memory as it was before
the kernel; where a kernel stores to what it loads, each element is loaded before it is stored.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.types import DType
from refcomp.shapes.affine import Atom, Size, Symbol, Variable, atoms, bounds


class Role(enum.Enum):
    INPUT = "input"
    SCALAR = "scalar"  # passed by value: an input, or a register of the host program
    CONSTANT = "constant"
    OUTPUT = "output"
    TEMPORARY = "temporary"
    PARAMETER = "parameter"  # of a kernel: a pointer into any of the above


@dataclass(eq=False)
class Buffer:
    """Memory. Addresses count elements, and can be negative in an input. A bool is one byte."""

    name: str
    dtype: DType
    size: Size
    role: Role
    reason: str = ""  # why a temporary was not fused away
    variable: Variable | None = None  # for a scalar: what sizes and indices call it
    grows: bool = False  # its size depends on the data, so it gets its memory from `Allocate`
    is_local: bool = False  # a temporary that is stored only by the block that made it


_serials = itertools.count()


@dataclass(eq=False, kw_only=True)
class Expr:
    dtype: DType
    name: str = ""
    location: Location | None = None
    free: frozenset[Symbol] = field(init=False)  # the loop indices that it depends on
    serial: int = field(init=False)  # operands have lower ones

    def __post_init__(self) -> None:
        self.serial = next(_serials)
        own = symbols(self.index) if isinstance(self, Indexed) else frozenset()
        inherited = own.union(*(operand.free for operand in self.inputs))
        self.free = inherited.difference(self.axes) if isinstance(self, Fold) else inherited
        if isinstance(self, Running | Recurrence):
            self.free |= {self.axis}

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return ()


@dataclass(eq=False)
class Const(Expr):
    value: Any  # a NumPy scalar


@dataclass(eq=False)
class Argument(Expr):
    buffer: Buffer  # a SCALAR


@dataclass(eq=False)
class Indexed(Expr):
    index: Size

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return indirections(self.index)


@dataclass(eq=False)
class Position(Indexed):
    """The index itself, as an int32 or an int64."""


@dataclass(eq=False)
class Load(Indexed):
    buffer: Buffer


@dataclass(eq=False)
class Apply(Expr):
    op: ops.Pointwise  # a core Ufunc (see passes.decompose), Select, Cast or Bitcast
    operands: tuple[Expr, ...]

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(eq=False)
class Combining(Expr):
    combine: np.ufunc
    operand: Expr

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return (self.operand,)


@dataclass(eq=False)
class Fold(Combining):
    """The operand combined over all values of `axes`. In a finished kernel there is one axis."""

    axes: tuple[Symbol, ...]


@dataclass(eq=False)
class ArgFold(Fold):
    """The first position along the axis of a NaN, or else of the maximum or minimum."""


@dataclass(eq=False)
class Running(Combining):
    """The operand combined from the start of `axis` up to and including the present position."""

    axis: Symbol


@dataclass(eq=False)
class Leaf(Expr):
    """In the `steps` of a recurrence: one part of the earlier or of the later element."""

    position: int
    is_later: bool


@dataclass(eq=False)
class Recurrence(Expr):
    """Like `Running`, for elements of several parts, with no identity: it starts at the first.

    `steps` combine two elements into one, by `Const`, `Apply` and `Leaf` alone. This expression is
    part `output` of the result. Those that differ in nothing else can share their work.
    """

    operands: tuple[Expr, ...]
    steps: tuple[Expr, ...]
    axis: Symbol
    output: int

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True)
class Indirect(Atom):
    """An int64 expression used in an address. It is known to lie in `range(least, extent)`."""

    expr: Expr
    extent: Size
    least: int = 0

    @property
    def bounds(self) -> tuple[int, int]:
        return self.least, max(bounds(self.extent)[1] - 1, self.least)

    @functools.cached_property
    def sort_key(self) -> str:
        return f"~{self.expr.serial:012}"

    def __str__(self) -> str:
        return self.sort_key


@dataclass(frozen=True)
class Store:
    """`buffer[index] = value` at each point of `axes`, where `mask` holds.

    Only a scatter can reach an element twice. Then either its `ordered` axes run in order, or it
    combines atomically, or it does not matter which of the stores wins.
    """

    buffer: Buffer
    index: Size
    value: Expr
    axes: tuple[Symbol, ...]
    location: Location
    is_scatter: bool = False
    combine: np.ufunc | None = None  # with what is there already
    mask: Expr | None = None
    ordered: tuple[Symbol, ...] = ()

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return (self.value, *indirections(self.index), *([self.mask] if self.mask else []))


@dataclass(frozen=True)
class Loop:
    """`for axis in range(axis.extent): body`.

    Each of `folds` takes in its operand after every turn, and has its value after the loop. A
    `Running` or a `Recurrence` in the body carries its value from turn to turn. If `ordered`, each
    turn must finish, with its stores and its folds, before the next.
    """

    axis: Symbol
    body: tuple[Statement, ...]
    folds: tuple[Fold, ...] = ()
    ordered: bool = False


# An expression as a statement is computed there. One that two sibling loops over the same axis
# need is listed in both, and an emitter may keep it instead of computing it again.
Statement: TypeAlias = Expr | Store | Loop


@dataclass(frozen=True, eq=False)
class Kernel:
    """`body` runs once for each point of `grid`, in any order. Its last axis is the fastest.

    Each variable in an extent or an index is a scalar parameter. A symbolic extent may be 0.
    """

    name: str
    parameters: tuple[Buffer, ...]  # two may point into the same memory
    grid: tuple[Symbol, ...]
    body: tuple[Statement, ...]
    is_epilogue: bool = False


def symbols(index: Size) -> frozenset[Symbol]:
    """The loop indices in `index`, those behind an indirection too."""
    found: set[Symbol] = set()
    for atom in atoms(index):
        if isinstance(atom, Symbol):
            found.add(atom)
        elif isinstance(atom, Indirect):
            found |= atom.expr.free
    return frozenset(found)


def indirections(index: Size) -> tuple[Expr, ...]:
    return tuple(atom.expr for atom in atoms(index) if isinstance(atom, Indirect))


def walk(roots: Iterable[Expr], known: Collection[Expr] = ()) -> list[Expr]:
    """Each expression that the roots need, operands first, without going into `known` ones."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        expr, is_ready = pending.pop()
        if is_ready:
            order.append(expr)
        elif expr not in seen and expr not in known:
            seen.add(expr)
            pending += [(expr, True), *((operand, False) for operand in reversed(expr.inputs))]
    return order


def needed_by(stores: Iterable[Store]) -> list[Expr]:
    return walk(expr for store in stores for expr in store.inputs)


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement at any depth, a loop before its body."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)
