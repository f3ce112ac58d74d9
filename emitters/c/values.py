"""Writes the straight-line parts of a kernel: values, loads and stores."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from emitters.c.code import Code
from emitters.c.spelling import CNamer, Needs, Spelling, literal, stored_type
from emitters.c.vectorise import Lanes, stride
from refcomp.ir import ops
from refcomp.ir.types import DType, short_name
from refcomp.schedule.estimates import FUNCTION_COST, operation_cost
from refcomp.schedule.loops import (
    Apply,
    Argument,
    Const,
    Expr,
    Indirect,
    Kernel,
    Load,
    Loop,
    Position,
    Running,
    Statement,
    Store,
    statements,
)
from refcomp.shapes.affine import Atom, Quotient, Remainder, Size, Symbol, spell

_MAX_INLINED = 12  # functions such as sin in a kernel: each copy takes the compiler 8 ms


@dataclass
class Scope:
    """What is in force at one point of the function."""

    lanes: Lanes | None = None
    active: int = 0  # how many of the lanes hold elements
    names: dict[Expr, str] = field(default_factory=dict)
    vectors: set[Expr] = field(default_factory=set)
    kept: dict[Expr, str] = field(default_factory=dict)  # arrays with a value for each turn
    states: dict[Expr, str] = field(default_factory=dict)  # of the running values


class ValueWriter:
    """A value is a vector where it depends on the vectorised axis, and otherwise a scalar."""

    def __init__(self, kernel: Kernel, needs: Needs) -> None:
        self.needs, self.code, self.scope = needs, Code(), Scope()
        self.namer = CNamer("context", "arguments", "begin", "end", "item", "first", "last")
        loops = [item.axis for item in statements(kernel.body) if isinstance(item, Loop)]
        axes = dict.fromkeys([*kernel.grid, *loops])
        self.axes = {axis: self.namer.fresh("ijklmn"[min(k, 5)]) for k, axis in enumerate(axes)}
        self.buffers = {buffer: self.namer.fresh(buffer.name) for buffer in kernel.parameters}
        large = {item for item in statements(kernel.body) if _is_large_function(item)}
        self.outlined = large if len(large) > _MAX_INLINED else set()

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
        spelling = self.spelling(expr)
        match expr:
            case Const(value):
                self.scope.names[expr] = literal(value)
            case Argument(buffer):
                self.scope.names[expr] = self.buffers[buffer]
            case Position(index):
                self.declare(expr, self.position(index, expr.dtype, spelling))
            case Load(index, buffer):
                self.declare(expr, self.read(self.buffers[buffer], index, expr.dtype, spelling))
            case Apply():
                self.code.mention(expr.location)
                self.declare(expr, self._applied(expr, spelling))
            case Running(combine, operand):
                state, value = self.scope.states[expr], self.value(operand, spelling)
                self.code.line(f"{state} = {spelling.ufunc(combine, expr.dtype, state, value)};")
                self.declare(expr, state)

    def _applied(self, expr: Apply, spelling: Spelling) -> str:
        values = [self.value(operand, spelling) for operand in expr.operands]
        is_partial = spelling.lanes and self.scope.active < spelling.count
        if is_partial and expr.op == ops.Ufunc(np.floor_divide):  # idle lanes may hold 0
            values[1] = f"({values[1]} | ({spelling.type(expr.dtype)})({values[1]} == 0))"
        if isinstance(expr.op, ops.Ufunc) and expr in self.outlined:
            return spelling.outlined(expr.op.ufunc, expr.dtype, values)
        return spelling.apply(expr.op, [operand.dtype for operand in expr.operands], values)

    def _index(self, index: Size, by_lane: bool = False) -> str:
        """The index for the first lane or, `by_lane`, for the lane numbered `lane`."""
        lanes = self.scope.lanes

        def atom(part: Atom) -> str:
            if isinstance(part, Quotient | Remainder):
                sign = "/" if isinstance(part, Quotient) else "%"
                return f"(i64)((u64)({spell(part.dividend, atom)}) {sign} {part.divisor})"
            if isinstance(part, Indirect):
                return self.scope.names[part.expr] + "[lane]" * (part.expr in self.scope.vectors)
            assert isinstance(part, Symbol)
            is_lanes = by_lane and lanes and part == lanes.axis
            return f"({self.axes[part]} + lane)" if is_lanes else self.axes[part]

        return spell(index, atom)

    def position(self, index: Size, dtype: DType, spelling: Spelling) -> str:
        if not spelling.lanes:
            return self._index(index)
        if (step := stride(index, spelling.lanes.axis)) is None:
            return spelling.gather(short_name(dtype), self._index(index, by_lane=True))
        first = spelling.splat(self._index(index), dtype)
        return f"{first} + {spelling.call('iota', short_name(dtype))} * {step}" if step else first

    def read(self, array: str, index: Size, dtype: DType, spelling: Spelling) -> str:
        element, active = stored_type(dtype), self.scope.active
        if not spelling.lanes:
            text = f"{array}[{self._index(index)}]"
        elif stride(index, spelling.lanes.axis) != 1:
            text = f"{array}[{self._index(index, by_lane=True)}]"
            text = spelling.gather(
                element, text if active == spelling.count else f"lane < {active} ? {text} : 0"
            )
        elif active == spelling.count:
            text = spelling.call("load", element, f"&{array}[{self._index(index)}]")
        else:
            text = spelling.call(
                "load_part", element, f"&{array}[{self._index(index)}]", str(active)
            )
        return spelling.loaded(text, dtype)

    def store(self, store: Store) -> None:
        assert store.mask is None  # only targets with atomics get masks
        self.code.mention(store.location)
        self.put(self.buffers[store.buffer], store.index, store.value, store.combine)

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
            self.code.line(f"{array}[{self._index(index)}] = {value};")
        elif stride(index, spelling.lanes.axis) != 1:
            target = f"{array}[{self._index(index, by_lane=True)}]"
            self.code.line(f"RC_EACH_LANE({active}) {target} = ({value})[lane];")
        elif active == spelling.count:
            self.code.line(
                spelling.call("store", element, f"&{array}[{self._index(index)}]", value) + ";"
            )
        else:
            place = f"&{array}[{self._index(index)}]"
            self.code.line(spelling.call("store_part", element, place, value, str(active)) + ";")


def _is_large_function(item: Statement) -> bool:
    is_uniform = isinstance(item, Apply) and all(x.dtype == item.dtype for x in item.operands)
    return isinstance(item, Apply) and is_uniform and operation_cost(item.op) == FUNCTION_COST
