"""Writes one kernel as a C function over a range of work items."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

from emitters.c import tiles
from emitters.c.folds import Accumulator
from emitters.c.loops import LoopWriter
from emitters.c.sizes import extent_of, grouped
from emitters.c.spelling import CNamer, Needs, Spelling, stored_type
from emitters.c.vectorise import Lanes, choose, work
from refcomp.schedule.estimates import FUNCTION_COST, operation_cost
from refcomp.schedule.fusion import trips
from refcomp.schedule.loops import Apply, Expr, Kernel, Loop, Role, Store, statements
from refcomp.shapes.affine import Size, Symbol, maximum, product

_ITEM_COST = 8192  # instructions in one work item: enough to hide the cost of locating it
_MAX_UNROLLED = 4  # statements in a band: a longer body hides the cost of its loop
_MAX_INLINED = 12  # functions such as sin in a kernel: each copy takes the compiler 8 ms


@dataclass(frozen=True)
class WrittenKernel:
    source: str
    items: Size
    work: Size  # an estimate of the instructions, over all items


class KernelWriter(LoopWriter):
    def __init__(self, kernel: Kernel, needs: Needs, vector_bytes: int) -> None:
        namer = CNamer(
            "context", "arguments", "begin", "end", "item", "first", "last", "top", "tile"
        )
        super().__init__(kernel, choose(kernel, vector_bytes), needs, namer)
        large = {x for x in statements(kernel.body) if isinstance(x, Apply) and _is_large(x)}
        if len(large) > _MAX_INLINED:
            self.outlined.update(large)

    def write(self) -> WrittenKernel:
        kernel, code = self.kernel, self.code
        stored = {item.buffer for item in statements(kernel.body) if isinstance(item, Store)}
        span = "i64 begin, i64 end" + ", i64 first, i64 last" * kernel.is_epilogue
        with code.block(f"RC_KERNEL {kernel.name}(const void *context, {span})"):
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
        return WrittenKernel(str(code), items, work(kernel, self.choice))

    def _grid(self) -> Size:
        """Loop over the items, and say how many there are.

        An item is a stretch of one axis, the vectorised or else the last, at one point of the rest.
        In a transpose it has several rows. In an epilogue it is a row, and the product says which
        stretch.
        """
        grid, lanes, code = self.kernel.grid, self.choice.grid, self.code
        looped, step = (lanes.axis, lanes.count) if lanes else (grid[-1], 1)
        is_epilogue, across = self.kernel.is_epilogue, tiles.crossing_axis(self.kernel, looped)
        outside = self._invariants({looped, across})
        stages, tile = (
            tiles.stages(self.kernel, lanes, outside) if lanes and not across else ([], 0)
        )
        length = tiles.WIDTH if across else _stretch(step, self.choice.cost / trips(grid))
        length += -length % (tile or 1)
        counts = {axis: extent_of(axis) for axis in grid}
        counts[looped] = 1 if is_epilogue else (counts[looped] + length - 1) // length
        if across:
            counts[across] = (counts[across] + tiles.HEIGHT - 1) // tiles.HEIGHT
        with code.block("for (i64 item = begin; item < end; item++)"):
            for k, axis in enumerate(grid):
                inner, digit = product(counts[each] for each in grid[k + 1 :]), "item"
                digit += f" / {grouped(self.index(inner))}" * (inner != 1)
                digit += f" % {grouped(self.index(counts[axis]))}" * (k > 0)
                if axis == across:
                    code.line(f"const i64 top = {digit} * {tiles.HEIGHT};")
                elif axis != looped:
                    code.line(f"const i64 {self.axes[axis]} = {digit};")
                elif counts[axis] != 1:
                    code.line(f"const i64 first = {digit} * {length}, last = first + {length};")
            self._body(list(outside))
            is_cut, full = is_epilogue or counts[looped] != 1, self._full(looped, step)
            bounds = ("first", f"RC_MIN(last, {full})") if is_cut else ("0", full)
            if full != "0" and lanes and stages:
                self._in_stages(stages, lanes, tile, *bounds)
            elif full != "0":
                with self._turns(looped, lanes, *bounds):
                    self._column(across)
            if lanes and extent_of(looped) % step:
                with self._last_turn(lanes, full, [f"last > {full}"] * is_cut):
                    self._column(across)
        return product(counts.values())

    def _column(self, across: Symbol | None) -> None:
        """The body, once or for each row of a tile."""
        if not across:
            return self._body(self.kernel.body)
        bottom = f"RC_MIN(top + {tiles.HEIGHT}, {self.index(extent_of(across))})"
        with self._turns(across, None, "top", bottom):
            self._body(self.kernel.body)

    def _in_stages(
        self, stages: list[tiles.Stage], lanes: Lanes, length: int, start: str, stop: str
    ) -> None:
        code, spelling, slots = self.code, Spelling(self.needs, lanes), dict[Expr, str]()
        turn = f"(u64)({self.axes[lanes.axis]} - tile) / {lanes.count}"
        with code.block(f"for (i64 tile = {start}; tile < {stop}; tile += {length})"):
            for stage in stages:
                for expr in stage.gives:
                    array = self.namer.fresh(f"{expr.name or 'kept'}_tile")
                    code.line(f"{spelling.type(expr.dtype)} {array}[{length // lanes.count}];")
                    slots[expr] = f"{array}[{turn}]"
                loop = stage.body[0] if isinstance(stage.body[0], Loop) else None
                along = self._turns(lanes.axis, lanes, "tile", f"RC_MIN(tile + {length}, {stop})")
                with self._bands(loop) if loop else contextlib.nullcontext(), along:
                    for expr in stage.takes:
                        self.declare(expr, slots[expr])
                    if loop:
                        self._band(loop, slots)
                    else:
                        self._body(stage.body)
                    for expr in stage.gives:
                        code.line(f"{slots[expr]} = {self.scope.names[expr]};")

    def _bands(self, loop: Loop) -> contextlib.AbstractContextManager[None]:
        """At least one, which starts the totals."""
        rows = self.index(maximum(loop.axis.extent, 1))
        return self.code.block(f"for (i64 top = 0; top < {rows}; top += {tiles.STREAMS})")

    def _band(self, loop: Loop, slots: dict[Expr, str]) -> None:
        """A few turns of a loop, which go on from the totals in `slots`."""
        extent, bottom = extent_of(loop.axis), f"top + {tiles.STREAMS}"
        totals = [Accumulator(x, self.spelling(x), self.code, self.namer, 1) for x in loop.folds]
        for each in totals:
            self.code.line(f"if (top) {each.total} = {slots[each.fold]};")
        if not isinstance(extent, int) or extent % tiles.STREAMS:
            bottom = f"RC_MIN({bottom}, {self.index(extent)})"
        elif len(loop.body) <= _MAX_UNROLLED:
            self.code.line(f"#pragma GCC unroll {tiles.STREAMS}")
        with self._turns(loop.axis, None, "top", bottom):
            self._turn(loop, totals, {})
        for each in totals:
            self.declare(each.fold, each.total)

    def _invariants(self, axes: set[Symbol | None]) -> dict[Expr, None]:
        """What does not depend on `axes`. C cannot hoist it, as a store might change it."""
        found: dict[Expr, None] = {}
        for item in self.kernel.body:
            if isinstance(item, Expr) and axes.isdisjoint(item.free):
                if all(operand in found for operand in item.inputs):
                    found[item] = None
        return found


def _is_large(expr: Apply) -> bool:
    is_uniform = all(operand.dtype == expr.dtype for operand in expr.operands)
    return is_uniform and operation_cost(expr.op) == FUNCTION_COST


def _stretch(step: int, cost: float) -> int:
    """How many elements of this cost make a work item: one step, or many cache lines."""
    unit = 8 * step
    return step if unit * cost >= _ITEM_COST else math.ceil(_ITEM_COST / cost / unit) * unit
