"""Writes one kernel as a C function over a range of work items."""

from __future__ import annotations

import math
from dataclasses import dataclass

from emitters.c.loops import LoopWriter
from emitters.c.sizes import extent_of, grouped
from emitters.c.spelling import CNamer, Needs, stored_type
from emitters.c.vectorise import choose, work
from refcomp.schedule.estimates import FUNCTION_COST, operation_cost
from refcomp.schedule.fusion import trips
from refcomp.schedule.loops import Apply, Expr, Kernel, Role, Store, statements
from refcomp.shapes.affine import Size, Symbol, product

_ITEM_COST = 8192  # instructions in one work item: enough to hide the cost of locating it
_MAX_INLINED = 12  # functions such as sin in a kernel: each copy takes the compiler 8 ms


@dataclass(frozen=True)
class WrittenKernel:
    source: str
    items: Size
    work: Size  # an estimate of the instructions, over all items


class KernelWriter(LoopWriter):
    def __init__(self, kernel: Kernel, needs: Needs, vector_bytes: int) -> None:
        namer = CNamer("context", "arguments", "begin", "end", "item", "first", "last")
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
        In an epilogue it is a row, and the product says which stretch.
        """
        grid, lanes, code = self.kernel.grid, self.choice.grid, self.code
        looped, step = (lanes.axis, lanes.count) if lanes else (grid[-1], 1)
        length, is_epilogue = (
            _stretch(step, self.choice.cost / trips(grid)),
            self.kernel.is_epilogue,
        )
        counts = [extent_of(axis) for axis in grid]
        stretches = 1 if is_epilogue else (extent_of(looped) + length - 1) // length
        counts[grid.index(looped)] = stretches
        with code.block("for (i64 item = begin; item < end; item++)"):
            for k, axis in enumerate(grid):
                inner, digit = product(counts[k + 1 :]), "item"
                digit += f" / {grouped(self.index(inner))}" * (inner != 1)
                digit += f" % {grouped(self.index(counts[k]))}" * (k > 0)
                if axis != looped:
                    code.line(f"const i64 {self.axes[axis]} = {digit};")
                elif stretches != 1:
                    code.line(f"const i64 first = {digit} * {length}, last = first + {length};")
            self._hoist(looped)
            is_cut, full = is_epilogue or stretches != 1, self._full(looped, step)
            if full != "0":
                bounds = ("first", f"RC_MIN(last, {full})") if is_cut else ("0", full)
                with self._turns(looped, lanes, *bounds):
                    self._body(self.kernel.body)
            if lanes and extent_of(looped) % step:
                with self._last_turn(lanes, full, [f"last > {full}"] * is_cut):
                    self._body(self.kernel.body)
        return product(counts)

    def _hoist(self, axis: Symbol) -> None:
        """Compute now what does not depend on `axis`. C cannot, as a store might change it."""
        for item in self.kernel.body:
            if isinstance(item, Expr) and axis not in item.free:
                if all(operand in self.scope.names for operand in item.inputs):
                    self.define(item)


def _is_large(expr: Apply) -> bool:
    is_uniform = all(operand.dtype == expr.dtype for operand in expr.operands)
    return is_uniform and operation_cost(expr.op) == FUNCTION_COST


def _stretch(step: int, cost: float) -> int:
    """How many elements of this cost make a work item: one step, or many cache lines."""
    unit = 8 * step
    return step if unit * cost >= _ITEM_COST else math.ceil(_ITEM_COST / cost / unit) * unit
