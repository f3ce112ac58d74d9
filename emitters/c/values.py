"""Writes the straight-line parts of a kernel: values, loads and stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from emitters.c.code import Code
from emitters.c.recurrences import Scan
from emitters.c.rows import Row
from emitters.c.sizes import as_c
from emitters.c.spelling import CNamer, Needs, Spelling, literal, stored_type
from emitters.c.vectorise import Lanes, stride
from refcomp.ir import ops
from refcomp.ir.types import DType, short_name
from refcomp.schedule.loops import (
    Apply,
    Argument,
    Buffer,
    Const,
    Expr,
    Indirect,
    Load,
    Position,
    Recurrence,
    Running,
    Store,
)
from refcomp.shapes.affine import Atom, Size, Symbol, Variable


@dataclass
class Scope:
    """What is in force at one point of the function."""

    lanes: Lanes | None = None
    active: str | None = None  # how many of the lanes hold elements, unless all do
    names: dict[Expr, str] = field(default_factory=dict)
    vectors: set[Expr] = field(default_factory=set)
    kept: dict[Expr, Row] = field(default_factory=dict)
    states: dict[Expr, str] = field(default_factory=dict)  # of the running values
    scans: dict[Expr, Scan] = field(default_factory=dict)  # of the recurrences


class ValueWriter:
    """A value is a vector where it depends on the vectorised axis, and otherwise a scalar."""

    def __init__(
        self,
        needs: Needs,
        code: Code,
        namer: CNamer,
        buffers: Mapping[Buffer, str],
        shows_lines: bool = True,
    ) -> None:
        self.needs, self.code, self.namer, self.buffers = needs, code, namer, buffers
        self.scope, self._shows_lines = Scope(), shows_lines
        self.axes: dict[Symbol, str] = {}
        self.offsets: dict[Buffer, Size] = {}  # to be added to every address
        self.outlined: set[Expr] = set()  # functions to call, rather than to inline
        self._variables = {b.variable: name for b, name in buffers.items() if b.variable}

    def spelling(self, expr: Expr) -> Spelling:
        lanes = self.scope.lanes
        return Spelling(self.needs, lanes if lanes and lanes.axis in expr.free else None)

    def value(self, expr: Expr, spelling: Spelling) -> str:
        name = self.scope.names[expr]
        return name if expr in self.scope.vectors else spelling.splat(name, expr.dtype)

    def declare(self, expr: Expr, text: str) -> None:
        spelling, name = self.spelling(expr), self.namer.fresh(expr.name)
        self.code.line(f"const {spelling.type(expr.dtype)} {name} = {text};")
        self.scope.names[expr] = name
        if spelling.lanes:
            self.scope.vectors.add(expr)

    def define(self, expr: Expr) -> None:
        match expr:
            case Const() | Argument():
                self.scope.names[expr] = self.text(expr)
            case Running(combine, operand):
                spelling = self.spelling(expr)
                state, value = self.scope.states[expr], self.value(operand, spelling)
                self.code.line(f"{state} = {spelling.ufunc(combine, expr.dtype, state, value)};")
                self.declare(expr, state)
            case Recurrence(operands, _, axis):
                scan = self.scope.scans[expr]
                self.code.mention(expr.location)
                scan.take([self.value(x, scan.spelling) for x in operands], self.axes[axis])
                for member in scan.members:
                    self.declare(member, scan.state[member.output])
            case _:
                if isinstance(expr, Apply) and self._shows_lines:
                    self.code.mention(expr.location)
                self.declare(expr, self.text(expr))

    def text(self, expr: Expr) -> str:
        """C for an expression that has no state, and whose inputs are defined."""
        spelling = self.spelling(expr)
        match expr:
            case Const(value):
                return literal(value)
            case Argument(buffer):
                return self.buffers[buffer]
            case Position(index):
                return self.position(index, expr.dtype, spelling)
            case Load(index, buffer):
                address = index + self.offsets.get(buffer, 0)
                return self.read(self.buffers[buffer], address, expr.dtype, spelling)
        assert isinstance(expr, Apply)
        values = [self.value(operand, spelling) for operand in expr.operands]
        if self.scope.active:
            values = spelling.without_traps(expr.op, expr.dtype, values)
        if isinstance(expr.op, ops.Ufunc) and expr in self.outlined:
            return spelling.outlined(expr.op.ufunc, expr.dtype, values)
        return spelling.apply(expr.op, [operand.dtype for operand in expr.operands], values)

    def index(self, index: Size, by_lane: bool = False) -> str:
        """The index for the first lane or, `by_lane`, for the lane numbered `lane`."""
        lanes = self.scope.lanes

        def leaf(part: Atom) -> str:
            if isinstance(part, Variable):
                return self._variables[part]
            if isinstance(part, Indirect):
                return self.scope.names[part.expr] + "[lane]" * (part.expr in self.scope.vectors)
            assert isinstance(part, Symbol)
            is_lanes = by_lane and lanes and part == lanes.axis
            return f"({self.axes[part]} + lane)" if is_lanes else self.axes[part]

        return as_c(index, leaf)

    def position(self, index: Size, dtype: DType, spelling: Spelling) -> str:
        if not spelling.lanes:
            return self.index(index)
        if (step := stride(index, spelling.lanes.axis)) is None:
            return spelling.gather(short_name(dtype), self.index(index, by_lane=True))
        first = spelling.splat(self.index(index), dtype)
        return f"{first} + {spelling.call('iota', short_name(dtype))} * {step}" if step else first

    def read(self, array: str, index: Size, dtype: DType, spelling: Spelling) -> str:
        element, active = stored_type(dtype), self.scope.active
        if not spelling.lanes:
            text = f"{array}[{self.index(index)}]"
        elif stride(index, spelling.lanes.axis) != 1:
            text = f"{array}[{self.index(index, by_lane=True)}]"
            text = spelling.gather(element, f"lane < {active} ? {text} : 0" if active else text)
        elif not active:
            text = spelling.call("load", element, f"&{array}[{self.index(index)}]")
        else:
            text = spelling.call("load_part", element, f"&{array}[{self.index(index)}]", active)
        return spelling.loaded(text, dtype)

    def store(self, store: Store) -> None:
        assert store.mask is None  # only targets with atomics get masks
        if self._shows_lines:
            self.code.mention(store.location)
        address = store.index + self.offsets.get(store.buffer, 0)
        self.put(self.buffers[store.buffer], address, store.value, store.combine)

    def put(self, array: str, index: Size, expr: Expr, combine: np.ufunc | None = None) -> None:
        spelling, dtype, active = (
            Spelling(self.needs, self.scope.lanes),
            expr.dtype,
            self.scope.active,
        )
        value, element = self.value(expr, spelling), stored_type(dtype)
        if combine:
            value = spelling.ufunc(combine, dtype, self.read(array, index, dtype, spelling), value)
        value = spelling.storable(value, dtype)
        if not spelling.lanes:
            self.code.line(f"{array}[{self.index(index)}] = {value};")
        elif stride(index, spelling.lanes.axis) != 1:
            target = f"{array}[{self.index(index, by_lane=True)}]"
            each = f"RC_EACH_LANE({active or spelling.count})"
            if active and not active.isdecimal():  # a known count unrolls into much less code
                each = f"RC_EACH_LANE({spelling.count}) if (lane < {active})"
            self.code.line(f"{each} {target} = ({value})[lane];")
        elif not active:
            self.code.line(
                spelling.call("store", element, f"&{array}[{self.index(index)}]", value) + ";"
            )
        else:
            place = f"&{array}[{self.index(index)}]"
            self.code.line(spelling.call("store_part", element, place, value, active) + ";")
