"""Writes one kernel as a C function over a range of work items."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from emitters.c import folds, rows
from emitters.c.code import Code
from emitters.c.spelling import CNamer, Needs, Spelling, literal, stored_type
from emitters.c.vectorise import Lanes, choose, stride
from refcomp.ir import ops
from refcomp.ir.ops.reductions import identity
from refcomp.ir.types import DType, short_name
from refcomp.schedule.fusion import FUNCTION_COST, operation_cost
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
    Role,
    Running,
    Statement,
    Store,
    statements,
    walk,
)
from refcomp.shapes.affine import Affine, Atom, Quotient, Remainder, Size, Symbol, spell

_ITEM_COST = 8192  # instructions in one work item: enough to hide the cost of locating it
_MAX_INLINED = 12  # functions such as sin in a kernel: each copy takes the compiler 8 ms


@dataclass(frozen=True)
class WrittenKernel:
    source: str
    items: int
    cost: float  # an estimate of the instructions, over all items


@dataclass
class _Scope:
    """What is in force at one point of the function."""

    lanes: Lanes | None = None
    active: int = 0  # how many of the lanes hold elements
    names: dict[Expr, str] = field(default_factory=dict)
    vectors: set[Expr] = field(default_factory=set)
    kept: dict[Expr, str] = field(default_factory=dict)  # arrays with a value for each turn
    states: dict[Expr, str] = field(default_factory=dict)  # of the running values


class KernelWriter:
    def __init__(self, kernel: Kernel, needs: Needs, vector_bytes: int) -> None:
        self.kernel, self.needs, self.choice = kernel, needs, choose(kernel, vector_bytes)
        self.code, self.scope, self.stack_left = Code(), _Scope(), rows.STACK_BYTES
        self.namer = CNamer("context", "arguments", "begin", "end", "item", "first", "last")
        loops = [item.axis for item in statements(kernel.body) if isinstance(item, Loop)]
        large = {item for item in statements(kernel.body) if _is_large_function(item)}
        self.outlined = large if len(large) > _MAX_INLINED else set()
        axes = dict.fromkeys([*kernel.grid, *loops])
        self.axes = {axis: self.namer.fresh("ijklmn"[min(k, 5)]) for k, axis in enumerate(axes)}
        self.buffers = {buffer: self.namer.fresh(buffer.name) for buffer in kernel.parameters}

    def write(self) -> WrittenKernel:
        kernel, code = self.kernel, self.code
        stored = {item.buffer for item in statements(kernel.body) if isinstance(item, Store)}
        with code.block(f"RC_KERNEL {kernel.name}(const void *context, i64 begin, i64 end)"):
            code.line("void *const *arguments = context;")
            for k, (buffer, name) in enumerate(self.buffers.items()):
                element = stored_type(buffer.dtype)
                if buffer.role is Role.SCALAR:
                    code.line(f"const {element} {name} = *({element} *)arguments[{k}];")
                else:
                    code.line(
                        f"{'const ' * (buffer not in stored)}{element} *{name} = arguments[{k}];"
                    )
            if kernel.grid:
                items = self._grid()
            else:
                items = 1
                self._body(kernel.body)
        return WrittenKernel(str(code), items, self.choice.cost)

    def _grid(self) -> int:
        """Loop over the items, and say how many there are.

        An item is a stretch of one axis, the vectorised or else the last, at one point of the rest.
        """
        grid, lanes, code = self.kernel.grid, self.choice.grid, self.code
        looped, step = (lanes.axis, lanes.count) if lanes else (grid[-1], 1)
        cost = max(self.choice.cost / math.prod(axis.extent for axis in grid), 0.01)
        length = (
            math.ceil(_ITEM_COST / cost / (8 * step)) * 8 * step
            if 8 * step * cost < _ITEM_COST
            else step
        )
        counts = [-(-axis.extent // length) if axis == looped else axis.extent for axis in grid]
        with code.block("for (i64 item = begin; item < end; item++)"):
            for k, axis in enumerate(grid):
                inner = math.prod(counts[k + 1 :])
                digit = "item" + f" / {inner}" * (inner > 1) + f" % {counts[k]}" * (k > 0)
                if axis != looped:
                    code.line(f"const i64 {self.axes[axis]} = {digit};")
                elif counts[k] > 1:
                    code.line(f"const i64 first = {digit} * {length}, last = first + {length};")
            invariant = [
                e for e in self.kernel.body if isinstance(e, Expr) and looped not in e.free
            ]
            self._body([expr for expr in invariant if all(x in invariant for x in walk([expr]))])
            is_cut, full = counts[grid.index(looped)] > 1, looped.extent // step * step
            if full:
                bounds = ("first", f"RC_MIN(last, {full})") if is_cut else ("0", str(full))
                with self._turns(looped, lanes, *bounds):
                    self._body(self.kernel.body)
            if full < looped.extent:
                with self._last_turn(looped, lanes, f"if (last > {full})" if is_cut else ""):
                    self._body(self.kernel.body)
        return math.prod(counts)

    @contextlib.contextmanager
    def _inside(self, heading: str, lanes: Lanes | None = None, active: int = 0) -> Iterator[None]:
        outer = self.scope
        self.scope = replace(
            outer, names=dict(outer.names), vectors=set(outer.vectors), kept=dict(outer.kept)
        )
        if lanes:
            self.scope.lanes, self.scope.active = lanes, active or lanes.count
        with self.code.block(heading):
            yield
        self.scope = outer

    def _turns(
        self, axis: Symbol, lanes: Lanes | None, start: str, stop: str
    ) -> contextlib.AbstractContextManager[None]:
        name = self.axes[axis]
        advance = f"{name} += {lanes.count}" if lanes else f"{name}++"
        return self._inside(f"for (i64 {name} = {start}; {name} < {stop}; {advance})", lanes)

    @contextlib.contextmanager
    def _last_turn(self, axis: Symbol, lanes: Lanes | None, heading: str = "") -> Iterator[None]:
        """The same code again, for the elements that do not fill a vector."""
        assert lanes
        active = axis.extent % lanes.count
        with self._inside(heading, lanes, active):
            self.code.line(
                f"const i64 {self.axes[axis]} = {axis.extent - active};  // {active} more"
            )
            yield

    def _body(self, body: Sequence[Statement], needed: set[Expr] | None = None) -> None:
        for position, item in enumerate(body):
            if isinstance(item, Loop):
                if needed is None or not item.folds or not needed.isdisjoint(item.folds):
                    self._loop(item, body[position + 1 :])
            elif isinstance(item, Store):
                self._store(item)
            elif item not in self.scope.names and (needed is None or item in needed):
                self._define(item)

    def _loop(self, loop: Loop, later: Sequence[Statement]) -> None:
        lanes, scope, axis = self.choice.loops.get(id(loop)), self.scope, loop.axis
        step = lanes.count if lanes else 1
        full, turns = axis.extent // step * step, axis.extent // step
        keeping = {} if scope.lanes else self._declare_rows(loop, later)
        for running in (
            e for e in statements(loop.body) if isinstance(e, Running) and e.axis == axis
        ):
            self._start_running(running)
        accumulators = []
        for fold in loop.folds:
            self.code.mention(fold.location)
            spelling = Spelling(self.needs, lanes) if lanes else self._spelling(fold)
            accumulators.append(folds.accumulator(fold, spelling, self.code, self.namer, turns))

        if accumulators and turns > folds.BLOCK_TURNS and not loop.ordered:
            block, length = self.namer.fresh("block"), folds.BLOCK_TURNS * step
            stop = f"RC_MIN({block} + {length}, {full})" if full % length else f"{block} + {length}"
            with self.code.block(f"for (i64 {block} = 0; {block} < {full}; {block} += {length})"):
                for each in accumulators:
                    each.begin_block()
                with self._turns(axis, lanes, block, stop):
                    self._turn(loop, accumulators, keeping)
                for each in accumulators:
                    each.end_block()
        elif full:
            with self._turns(axis, lanes, "0", str(full)):
                self._turn(loop, accumulators, keeping)
        if full < axis.extent:
            with self._last_turn(axis, lanes):
                self._turn(loop, accumulators, keeping)

        for each in accumulators:
            self._declare(each.fold, each.result(across_lanes=lanes is not None))
        scope.kept.update(keeping)

    def _declare_rows(self, loop: Loop, later: Sequence[Statement]) -> dict[Expr, str]:
        arrays = {}
        for expr in rows.worth_keeping(loop, later, {*self.scope.names, *self.scope.kept}):
            if (size := loop.axis.extent * expr.dtype.itemsize) > self.stack_left:
                break
            self.stack_left -= size
            arrays[expr] = self.namer.fresh(f"{expr.name or 'kept'}_row")
            self.code.line(f"{stored_type(expr.dtype)} {arrays[expr]}[{loop.axis.extent}];")
        return arrays

    def _turn(
        self, loop: Loop, accumulators: list[folds.Accumulator], keeping: dict[Expr, str]
    ) -> None:
        scope, here = self.scope, Affine.of(loop.axis)
        recalled = [expr for expr in rows.computed_in(loop) if expr in scope.kept]
        needed = walk(rows.results(loop), recalled)
        used = {*rows.results(loop), *(x for expr in needed for x in expr.inputs)}
        for expr in (expr for expr in recalled if expr in used):
            self._declare(
                expr, self._read(scope.kept[expr], here, expr.dtype, self._spelling(expr))
            )
        self._body(loop.body, set(needed))
        for expr, array in keeping.items():
            self._write(array, here, expr)
        for each in accumulators:
            spelling, operand = each.spelling, each.fold.operand
            value = self._value(operand, spelling)
            if scope.lanes and scope.lanes.axis == loop.axis and scope.active < scope.lanes.count:
                bits = f"i{spelling.mask_bits}"
                is_active = f"({spelling.of(bits)})({spelling.call('iota', bits)} < {scope.active})"
                value = f"({spelling.select(operand.dtype, is_active, value, each.start)})"
            dtype = getattr(each, "position_dtype", None)
            each.take(value, self._position(here, dtype, spelling) if dtype else "")

    def _start_running(self, running: Running) -> None:
        # Adding to -0.0 changes nothing, not even -0.0.
        is_float_sum = running.combine is np.add and running.dtype.kind == "f"
        start = (
            running.dtype.type(-0.0) if is_float_sum else identity(running.combine, running.dtype)
        )
        spelling, state = self._spelling(running), self.namer.fresh("so_far")
        first = spelling.splat(literal(start), running.dtype)
        self.code.line(f"{spelling.type(running.dtype)} {state} = {first};")
        self.scope.states[running] = state

    def _spelling(self, expr: Expr) -> Spelling:
        lanes = self.scope.lanes
        return Spelling(self.needs, lanes if lanes and lanes.axis in expr.free else None)

    def _value(self, expr: Expr, spelling: Spelling) -> str:
        name = self.scope.names[expr]
        return name if expr in self.scope.vectors else spelling.splat(name, expr.dtype)

    def _declare(self, expr: Expr, text: str) -> None:
        spelling, name = self._spelling(expr), self.namer.fresh(expr.name)
        self.code.line(f"const {spelling.type(expr.dtype)} {name} = {text};")
        self.scope.names[expr] = name
        if spelling.lanes:
            self.scope.vectors.add(expr)

    def _define(self, expr: Expr) -> None:
        spelling = self._spelling(expr)
        match expr:
            case Const(value):
                self.scope.names[expr] = literal(value)
            case Argument(buffer):
                self.scope.names[expr] = self.buffers[buffer]
            case Position(index):
                self._declare(expr, self._position(index, expr.dtype, spelling))
            case Load(index, buffer):
                self._declare(expr, self._read(self.buffers[buffer], index, expr.dtype, spelling))
            case Apply(op, operands):
                self.code.mention(expr.location)
                values = [self._value(operand, spelling) for operand in operands]
                is_partial = spelling.lanes and self.scope.active < spelling.count
                if is_partial and op == ops.Ufunc(np.floor_divide):  # idle lanes may hold 0
                    values[1] = f"({values[1]} | ({spelling.type(expr.dtype)})({values[1]} == 0))"
                if isinstance(op, ops.Ufunc) and expr in self.outlined:
                    self._declare(expr, spelling.outlined(op.ufunc, expr.dtype, values))
                else:
                    self._declare(expr, spelling.apply(op, [x.dtype for x in operands], values))
            case Running(combine, operand):
                state, value = self.scope.states[expr], self._value(operand, spelling)
                self.code.line(f"{state} = {spelling.ufunc(combine, expr.dtype, state, value)};")
                self._declare(expr, state)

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

    def _position(self, index: Size, dtype: DType, spelling: Spelling) -> str:
        if not spelling.lanes:
            return self._index(index)
        if (step := stride(index, spelling.lanes.axis)) is None:
            return spelling.gather(short_name(dtype), self._index(index, by_lane=True))
        first = spelling.splat(self._index(index), dtype)
        return f"{first} + {spelling.call('iota', short_name(dtype))} * {step}" if step else first

    def _read(self, array: str, index: Size, dtype: DType, spelling: Spelling) -> str:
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

    def _store(self, store: Store) -> None:
        assert store.mask is None  # only targets with atomics get masks
        self.code.mention(store.location)
        self._write(self.buffers[store.buffer], store.index, store.value, store.combine)

    def _write(self, array: str, index: Size, expr: Expr, combine: np.ufunc | None = None) -> None:
        spelling, dtype, active = (
            Spelling(self.needs, self.scope.lanes),
            expr.dtype,
            self.scope.active,
        )
        value, element = self._value(expr, spelling), stored_type(dtype)
        if combine:
            value = spelling.ufunc(combine, dtype, self._read(array, index, dtype, spelling), value)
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
