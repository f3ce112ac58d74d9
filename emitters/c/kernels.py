"""Writes one kernel as a C function over a range of work items."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emitters.c import folds, rows
from emitters.c.spelling import Needs, Spelling, literal, stored_type
from emitters.c.values import ValueWriter
from emitters.c.vectorise import Lanes, choose
from refcomp.ir.ops.reductions import identity
from refcomp.schedule.loops import (
    Expr,
    Kernel,
    Loop,
    Role,
    Running,
    Statement,
    Store,
    statements,
    walk,
)
from refcomp.shapes.affine import Affine, Symbol

_ITEM_COST = 8192  # instructions in one work item: enough to hide the cost of locating it


@dataclass(frozen=True)
class WrittenKernel:
    source: str
    items: int
    cost: float  # an estimate of the instructions, over all items


class KernelWriter(ValueWriter):
    def __init__(self, kernel: Kernel, needs: Needs, vector_bytes: int) -> None:
        super().__init__(kernel, needs)
        self.kernel, self.choice = kernel, choose(kernel, vector_bytes)
        self.stack_left = rows.STACK_BYTES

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
                    qualifier = "" if buffer in stored else "const "
                    code.line(f"{qualifier}{element} *{name} = arguments[{k}];")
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
        length = _stretch(step, self.choice.cost / math.prod(axis.extent for axis in grid))
        counts = [-(-axis.extent // length) if axis == looped else axis.extent for axis in grid]
        with code.block("for (i64 item = begin; item < end; item++)"):
            for k, axis in enumerate(grid):
                inner = math.prod(counts[k + 1 :])
                digit = "item" + f" / {inner}" * (inner > 1) + f" % {counts[k]}" * (k > 0)
                if axis != looped:
                    code.line(f"const i64 {self.axes[axis]} = {digit};")
                elif counts[k] > 1:
                    code.line(f"const i64 first = {digit} * {length}, last = first + {length};")
            self._hoist(looped)
            is_cut, full = counts[grid.index(looped)] > 1, looped.extent // step * step
            if full:
                bounds = ("first", f"RC_MIN(last, {full})") if is_cut else ("0", str(full))
                with self._turns(looped, lanes, *bounds):
                    self._body(self.kernel.body)
            if full < looped.extent:
                with self._last_turn(looped, lanes, f"if (last > {full})" if is_cut else ""):
                    self._body(self.kernel.body)
        return math.prod(counts)

    def _hoist(self, axis: Symbol) -> None:
        """Compute now what does not depend on `axis`. C cannot, as a store might change it."""
        for item in self.kernel.body:
            if isinstance(item, Expr) and axis not in item.free:
                if all(operand in self.scope.names for operand in item.inputs):
                    self.define(item)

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
                self.store(item)
            elif item not in self.scope.names and (needed is None or item in needed):
                self.define(item)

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
            spelling = Spelling(self.needs, lanes) if lanes else self.spelling(fold)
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
            self.declare(each.fold, each.result(across_lanes=lanes is not None))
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
            self.declare(expr, self.read(scope.kept[expr], here, expr.dtype, self.spelling(expr)))
        self._body(loop.body, set(needed))
        for expr, array in keeping.items():
            self.put(array, here, expr)
        for each in accumulators:
            spelling, operand = each.spelling, each.fold.operand
            value = self.value(operand, spelling)
            if scope.lanes and scope.lanes.axis == loop.axis and scope.active < scope.lanes.count:
                bits = f"i{spelling.mask_bits}"
                is_active = f"({spelling.of(bits)})({spelling.call('iota', bits)} < {scope.active})"
                value = f"({spelling.select(operand.dtype, is_active, value, each.start)})"
            dtype = each.position_dtype
            each.take(value, self.position(here, dtype, spelling) if dtype else "")

    def _start_running(self, running: Running) -> None:
        # Adding to -0.0 changes nothing, not even -0.0.
        is_float_sum = running.combine is np.add and running.dtype.kind == "f"
        start = (
            running.dtype.type(-0.0) if is_float_sum else identity(running.combine, running.dtype)
        )
        spelling, state = self.spelling(running), self.namer.fresh("so_far")
        first = spelling.splat(literal(start), running.dtype)
        self.code.line(f"{spelling.type(running.dtype)} {state} = {first};")
        self.scope.states[running] = state


def _stretch(step: int, cost: float) -> int:
    """How many elements of this cost make a work item: one step, or many cache lines."""
    unit = 8 * step
    return step if unit * cost >= _ITEM_COST else math.ceil(_ITEM_COST / cost / unit) * unit
