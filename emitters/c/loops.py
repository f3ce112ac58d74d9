"""Writes the loops inside a kernel, with their vectors, accumulators and kept rows."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from emitters.c import folds, rows
from emitters.c.code import Code
from emitters.c.recurrences import Scan
from emitters.c.sizes import extent_of, grouped, most_turns
from emitters.c.spelling import CNamer, Needs, Spelling, literal, stored_type
from emitters.c.values import ValueWriter
from emitters.c.vectorise import Choice, Lanes
from refcomp.ir.ops.reductions import identity
from refcomp.schedule.loops import (
    Expr,
    Kernel,
    Loop,
    Recurrence,
    Running,
    Statement,
    Store,
    statements,
    walk,
)
from refcomp.shapes.affine import Affine, Atom, Size, Symbol, substitute

Rows = dict[Expr, rows.Row]


class LoopWriter(ValueWriter):
    def __init__(self, kernel: Kernel, choice: Choice, needs: Needs, namer: CNamer) -> None:
        loops = [item.axis for item in statements(kernel.body) if isinstance(item, Loop)]
        distinct = dict.fromkeys([*kernel.grid, *loops])
        axes = {axis: namer.fresh("ijklmn"[min(k, 5)]) for k, axis in enumerate(distinct)}
        super().__init__(needs, Code(), namer, {b: namer.fresh(b.name) for b in kernel.parameters})
        self.kernel, self.axes, self.choice = kernel, axes, choice
        self.stack_left = rows.STACK_BYTES

    def _full(self, axis: Symbol, step: int) -> str:
        """How many of the axis's elements fill whole vectors. A constant, or the name of one."""
        extent = extent_of(axis)
        if isinstance(extent, int):
            return str(extent // step * step)
        text = f"{grouped(self.index(extent))} & -{step}" if extent % step else self.index(extent)
        if text.isidentifier():
            return text
        self.code.line(f"const i64 {(name := self.namer.fresh('full'))} = {text};")
        return name

    @contextlib.contextmanager
    def _inside(
        self, heading: str, lanes: Lanes | None = None, active: str | None = None
    ) -> Iterator[None]:
        outer = self.scope
        self.scope = replace(
            outer, names=dict(outer.names), vectors=set(outer.vectors), kept=dict(outer.kept)
        )
        if lanes:
            self.scope.lanes, self.scope.active = lanes, active
        with self.code.block(heading):
            yield
        self.scope = outer

    def _only_if(self, condition: str, is_needed: bool) -> contextlib.AbstractContextManager[None]:
        return self.code.block(f"if ({condition})") if is_needed else contextlib.nullcontext()

    def _turns(
        self, axis: Symbol, lanes: Lanes | None, start: str, stop: str
    ) -> contextlib.AbstractContextManager[None]:
        name = self.axes[axis]
        advance = f"{name} += {lanes.count}" if lanes else f"{name}++"
        return self._inside(f"for (i64 {name} = {start}; {name} < {stop}; {advance})", lanes)

    @contextlib.contextmanager
    def _last_turn(self, lanes: Lanes, full: str, conditions: Sequence[str] = ()) -> Iterator[None]:
        """The same code again, for the elements that do not fill a vector."""
        extent, name = extent_of(lanes.axis), self.axes[lanes.axis]
        if isinstance(extent, int):
            active = str(extent % lanes.count)
            start = f"const i64 {name} = {full};  // {active} more"
        else:
            active, conditions = (
                self.namer.fresh("rest"),
                [*conditions, f"{full} < {self.index(extent)}"],
            )
            start = f"const i64 {name} = {full}, {active} = {self.index(extent)} - {full};"
        with self._inside(f"if ({' && '.join(conditions)})" if conditions else "", lanes, active):
            self.code.line(start)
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
        full, turns = self._full(axis, step), most_turns(axis) // step
        keeping = {} if scope.lanes else self._declare_rows(loop, later)
        self._start_states(loop, lanes)
        accumulators = []
        for fold in loop.folds:
            self.code.mention(fold.location)
            spelling = Spelling(self.needs, lanes) if lanes else self.spelling(fold)
            accumulators.append(folds.accumulator(fold, spelling, self.code, self.namer, turns))

        def plain_loop() -> None:
            with self._turns(axis, lanes, "0", full):
                self._turn(loop, accumulators, keeping)

        if not accumulators or turns <= folds.BLOCK_TURNS or loop.ordered:
            if full != "0":
                plain_loop()
        elif full.isdecimal():
            self._blocks(loop, full, accumulators, keeping)
        else:  # a row of 64 elements would spend a fifth of its time on its one block
            with self.code.block(f"if ({full} <= {folds.BLOCK_TURNS * step})"):
                plain_loop()
            with self.code.block("else"):
                self._blocks(loop, full, accumulators, keeping)
        if lanes and extent_of(axis) % step:
            with self._last_turn(lanes, full):
                self._turn(loop, accumulators, keeping)

        may_be_short = not full.isdecimal() and any(each.lost for each in accumulators)
        with self._only_if(f"{full} > {folds.PLAIN_TURNS * step}", is_needed=may_be_short):
            for each in accumulators:
                each.add_lost()
        for each in accumulators:
            self.declare(each.fold, each.result(across_lanes=lanes is not None))
        scope.kept.update(keeping)

    def _blocks(
        self, loop: Loop, full: str, accumulators: list[folds.Accumulator], keeping: Rows
    ) -> None:
        lanes, block = self.choice.loops.get(id(loop)), self.namer.fresh("block")
        length = folds.BLOCK_TURNS * (lanes.count if lanes else 1)
        is_even = full.isdecimal() and int(full) % length == 0
        stop = f"{block} + {length}" if is_even else f"RC_MIN({block} + {length}, {full})"
        with self.code.block(f"for (i64 {block} = 0; {block} < {full}; {block} += {length})"):
            for each in accumulators:
                each.begin_block()
            with self._turns(loop.axis, lanes, block, stop):
                self._turn(loop, accumulators, keeping)
            for each in accumulators:
                each.end_block()
            settled = [each.is_settled(across_lanes=lanes is not None) for each in accumulators]
            if all(settled) and not keeping:
                self.code.line(f"if ({' && '.join(filter(None, settled))}) break;")

    def _declare_rows(self, loop: Loop, later: Sequence[Statement]) -> Rows:
        arrays, length, limit = {}, most_turns(loop.axis), None
        for expr in rows.worth_keeping(loop, later, {*self.scope.names, *self.scope.kept}):
            if not isinstance(loop.axis.extent, int) and length > self._row_length:
                length = limit = self._row_length
            if (size := length * expr.dtype.itemsize) > self.stack_left:
                break
            self.stack_left -= size
            arrays[expr] = rows.Row(self.namer.fresh(f"{expr.name or 'kept'}_row"), limit)
            self.code.line(f"{stored_type(expr.dtype)} {arrays[expr].name}[{length}];")
        return arrays

    @functools.cached_property
    def _row_length(self) -> int:
        return rows.symbolic_length(self.kernel.body)

    def _turn(self, loop: Loop, accumulators: list[folds.Accumulator], keeping: Rows) -> None:
        """One turn, which recalls what is kept. Past the end of that, it computes it again."""
        for load in rows.worth_prefetching(self.kernel, loop) if not self.choice.grid else ():
            row = self.kernel.grid[-1]
            next_row: dict[Atom, Size] = {row: Affine.of(row) + 1}
            ahead = self.index(substitute(load.index, next_row.get))
            self.code.line(f"__builtin_prefetch({self.buffers[load.buffer]} + {grouped(ahead)});")
        kept = self.scope.kept
        recalled = [expr for expr in rows.computed_in(loop) if expr in kept]
        limit = kept[recalled[0]].limit if recalled else None
        if limit is None:
            self._compute_turn(loop, accumulators, keeping, recalled)
        else:
            with self._inside(f"if (RC_LIKELY({self.axes[loop.axis]} < {limit}))"):
                self._compute_turn(loop, accumulators, keeping, recalled)
            with self._inside("else"):
                self._compute_turn(loop, accumulators, keeping, [])

    def _compute_turn(
        self, loop: Loop, accumulators: list[folds.Accumulator], keeping: Rows, recalled: list[Expr]
    ) -> None:
        scope, here = self.scope, Affine.of(loop.axis)
        needed = walk(rows.results(loop), recalled)
        used = {*rows.results(loop), *(x for expr in needed for x in expr.inputs)}
        for expr in (expr for expr in recalled if expr in used):
            row = scope.kept[expr].name
            self.declare(expr, self.read(row, here, expr.dtype, self.spelling(expr)))
        self._body(loop.body, set(needed))
        for expr, array in keeping.items():
            fits = f"RC_LIKELY({self.axes[loop.axis]} < {array.limit})"
            with self._only_if(fits, is_needed=array.limit is not None):
                self.put(array.name, here, expr)
        for each in accumulators:
            spelling, operand = each.spelling, each.fold.operand
            value = self.value(operand, spelling)
            if scope.lanes and scope.lanes.axis == loop.axis and scope.active:
                bits = f"i{spelling.mask_bits}"
                count = scope.active if scope.active.isdecimal() else f"({bits}){scope.active}"
                is_active = f"({spelling.of(bits)})({spelling.call('iota', bits)} < {count})"
                value = f"({spelling.select(operand.dtype, is_active, value, each.start)})"
            elif each.fuses and all(x in scope.names for x in operand.inputs):
                each.take_product(*(self.value(x, spelling) for x in operand.inputs))
                continue
            dtype = each.position_dtype
            each.take(value, self.position(here, dtype, spelling) if dtype else "")

    def _start_states(self, loop: Loop, lanes: Lanes | None) -> None:
        alike: dict[object, list[Recurrence]] = defaultdict(list)
        for item in statements(loop.body):
            if isinstance(item, Running) and item.axis == loop.axis:
                self._start_running(item)
            elif isinstance(item, Recurrence) and item.axis == loop.axis:
                alike[item.operands, item.steps].append(item)
        for members in alike.values():
            spelling = Spelling(self.needs, lanes) if lanes else self.spelling(members[0])
            scan = Scan(members, spelling, lanes is not None, self.code, self.namer)
            self.scope.scans.update(dict.fromkeys(members, scan))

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
