"""Writes a kernel of the schedule as a Triton function.

A value is a scalar if none of its axes has a dimension, and otherwise a tensor of the kernel's
rank, with a size of 1 along every dimension that it does not depend on.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from emitters.triton import scalars
from emitters.triton.combining import neutral, reduction_of, scan_of
from emitters.triton.indexing import Indexing
from emitters.triton.source import KernelSource
from emitters.triton.target import is_atomic
from emitters.triton.text import Text
from emitters.triton.tiling import Tiling
from refcomp.ir.types import FLOAT32, INT32, INT64
from refcomp.schedule.loops import (
    Apply,
    Argument,
    Buffer,
    Const,
    Expr,
    Kernel,
    Load,
    Loop,
    Position,
    Role,
    Running,
    Statement,
    Store,
    indirections,
    statements,
    symbols,
)
from refcomp.shapes.affine import Symbol

# A mask allows loads of 16 bytes only if it ends at a multiple of this many float32s.
_VECTOR = 4
# With fewer blocks the launch takes most of the time, so writing a body twice would not pay.
_MANY_BLOCKS = 1024

_INTEGER_ATOMICS: dict[np.ufunc, str] = {
    np.maximum: "max",
    np.minimum: "min",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
}


def write_kernel(
    kernel: Kernel,
    name: str,
    tiling: Tiling,
    aligned: frozenset[int],
    overwrites: Collection[Buffer],
) -> tuple[KernelSource, int]:
    """The kernel, and its number of programs.

    `aligned` has the positions of the pointers that are divisible by 16, and `overwrites` the
    parameters that point into memory which the kernel also loads.
    """
    writer = _Writer(kernel, tiling, overwrites)
    text = writer.text
    text.name(kernel, name)
    parameters = ", ".join(text.name(buffer, buffer.name) for buffer in kernel.parameters)
    splitting = [a for a in tiling.streamed if tiling.is_ragged(a) and a.extent % _VECTOR]
    if splitting and not tiling.leads and _is_long_and_flat(kernel, tiling.count(splitting[0])):
        writer.write_with_last_block_apart()
    else:
        writer.write()
        # Triton would still give each thread neighbouring elements, and then load them one by
        # one. That took 2.3 times as long as having no hints.
        aligned = frozenset() if splitting or tiling.leads else aligned
    signature = tuple(
        (scalars.scalar_type if buffer.role is Role.SCALAR else scalars.pointer_type)(buffer.dtype)
        for buffer in kernel.parameters
    )
    source = "\n".join(["@triton.jit", f"def {name}({parameters}):", *text.lines, ""])
    programs = math.prod(map(tiling.count, kernel.grid))
    return KernelSource(name, source, signature, aligned, tiling.warps), programs


def _is_long_and_flat(kernel: Kernel, blocks: int) -> bool:
    has_loops = any(isinstance(item, Loop) for item in kernel.body)
    return len(kernel.grid) == 1 and not has_loops and blocks >= _MANY_BLOCKS


class _Writer:
    def __init__(self, kernel: Kernel, tiling: Tiling, overwrites: Collection[Buffer]) -> None:
        self.tiling, self.text = tiling, Text()
        self._indexing = Indexing(kernel, self.tiling, self.text)
        self._kernel, self._overwrites = kernel, overwrites
        self._known: set[Expr | Symbol] = set()  # what has a variable here
        self._has_loaded = False  # since the last barrier

    def write(self) -> None:
        self._indexing.enter_grid(self._kernel.grid)
        self._write_point()

    def write_with_last_block_apart(self) -> None:
        """So that the other blocks need no mask."""
        (axis,) = self._kernel.grid
        self._indexing.enter_grid([axis])
        with self._scope(f"if {self._indexing.block_name(axis)} == {self.tiling.count(axis) - 1}:"):
            self._write_point()
        self._indexing.masked.remove(axis)
        with self._scope("else:"):
            self._write_point()

    def _write_point(self) -> None:
        for axis in self._kernel.grid:
            self._indexing.define(axis)
        self._write_body(self._kernel.body)

    @contextlib.contextmanager
    def _scope(self, heading: str) -> Iterator[None]:
        """Triton forgets the variables of a `for` or an `if` at its end."""
        outside = set(self._known)
        with self.text.under(heading):
            yield
        self._known = outside

    def _write_body(self, body: Iterable[Statement]) -> None:
        for item in body:
            if isinstance(item, Loop):
                self._write_loop(item)
            elif isinstance(item, Store):
                self._write_store(item)
            elif item not in self._known:
                self._known.add(item)
                self.text.cite(item.location)
                if isinstance(item, Running):
                    scan_of(item, self.tiling, self._indexing, self.text).turn()
                else:
                    self.text.add(f"{self._name(item)} = {self._value(item)}")

    def _write_loop(self, loop: Loop) -> None:
        """A loop of one block needs no `for`, so its values are still there for its siblings."""
        axis, context = loop.axis, (self.tiling, self._indexing, self.text)
        folds = [fold for fold in loop.folds if fold not in self._known]
        if loop.folds and not folds:
            return
        reductions = [reduction_of(fold, *context) for fold in folds]
        scans = [scan_of(item, *context) for item in loop.body if isinstance(item, Running)]
        for combiner in [*reductions, *scans]:
            combiner.start()
        turns = self.tiling.count(axis)
        heading = f"for {self._indexing.block_name(axis)} in range({turns}):"
        with self._scope(heading) if turns > 1 else contextlib.nullcontext():
            if axis not in self._known:
                self._known.add(axis)
                self._indexing.define(axis)
            self._write_body(loop.body)
            for reduction in reductions:
                reduction.turn()
            if loop.ordered and any(
                isinstance(x, Store) and x.ordered for x in statements(loop.body)
            ):
                self.text.add("tl.debug_barrier()")
        for fold, reduction in zip(folds, reductions):
            self.text.cite(fold.location)
            reduction.finish()
        self._known.update(folds)

    def _name(self, expr: Expr) -> str:
        return self.text.name(expr, expr.name)

    def _value(self, expr: Expr) -> str:
        match expr:
            case Const(value):
                return scalars.constant(value)
            case Argument(buffer):
                return scalars.from_parameter(self.text.name(buffer, buffer.name), expr.dtype)
            case Position(int(number)):
                return scalars.constant(expr.dtype.type(number))
            case Position(index):
                is_wide = self._indexing.is_wide or indirections(index)
                position = self._indexing.index(index)
                if expr.dtype == (INT64 if is_wide else INT32):
                    return position
                return f"({position}).to({scalars.type_name(expr.dtype)})"
            case Load(index, buffer):
                self._has_loaded = True
                mask = _mask_option(self._indexing.masks(expr.free))
                loaded = f"tl.load({self._indexing.address(buffer, index)}{mask})"
                return scalars.from_memory(loaded, expr.dtype)
        assert isinstance(expr, Apply)
        names = [self._name(operand) for operand in expr.operands]
        return scalars.operation(expr.op, expr.operands[0].dtype, names)

    def _write_store(self, store: Store) -> None:
        indexing, dtype, value = self._indexing, store.buffer.dtype, self._name(store.value)
        self.text.cite(store.location)
        if self._has_loaded and store.buffer in self._overwrites:
            # Several threads may load an element that only one of them stores.
            self.text.add("tl.debug_barrier()")
            self._has_loaded = False
        address = indexing.address(store.buffer, store.index)
        address = indexing.spread(address, symbols(store.index), store.axes)
        masks = indexing.masks(store.axes) + ([self._name(store.mask)] if store.mask else [])
        if store.combine and not store.ordered and is_atomic(store.combine, dtype):
            self.text.add(self._atomic(store, store.combine, address, masks))
            return
        if store.combine:
            old = f"tl.load({address}{_mask_option(masks)})"
            value = scalars.ufunc_of(store.combine, dtype, old, value)
        self.text.add(
            f"tl.store({address}, {scalars.to_memory(value, dtype)}{_mask_option(masks)})"
        )

    def _atomic(self, store: Store, combine: np.ufunc, address: str, masks: list[str]) -> str:
        dtype, shape = store.buffer.dtype, self.tiling.shape(store.axes)
        value = self._indexing.spread(self._name(store.value), store.value.free, store.axes)
        native = None if dtype.kind == "f" else _INTEGER_ATOMICS.get(combine)
        if native or (combine is np.add and dtype != FLOAT32):
            options = f'{_mask_option(masks)}, sem="relaxed"'
            return f"tl.atomic_{native or 'add'}({address}, {value}{options})"
        mask = " & ".join([scalars.constant(np.True_, shape), *masks])
        if combine is np.add:
            return f"atomic_add_float32({address}, {value}, {mask})"
        nothing = scalars.constant(neutral(combine, dtype))
        return f"atomic_combine({address}, {value}, {mask}, {combine.__name__}, {nothing})"


def _mask_option(masks: list[str]) -> str:
    return f", mask={' & '.join(masks)}" if masks else ""
