"""Writes a kernel of the schedule as a Triton function.

A value is a scalar if none of its axes has a dimension, and otherwise a tensor of the kernel's
rank, with a size of 1 along every dimension that it does not depend on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emitters.triton import scalars
from emitters.triton.combining import neutral, reduction_of, scan_of
from emitters.triton.indexing import Indexing, needs_wide_indices
from emitters.triton.recurrence import RecurrenceScan
from emitters.triton.sizes import extent_of, is_symbolic
from emitters.triton.source import KernelSource, stating_multiple
from emitters.triton.target import is_atomic
from emitters.triton.text import Text
from emitters.triton.tiling import Tiling
from emitters.triton.variants import Grid
from refcomp.ir import ops
from refcomp.ir.types import BOOL, FLOAT32, INT32, INT64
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
    Recurrence,
    Role,
    Running,
    Statement,
    Store,
    indirections,
    statements,
    symbols,
    walk,
)
from refcomp.shapes.affine import Size, Symbol, as_python, is_static, product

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


@dataclass(frozen=True)
class Promises:
    """What holds in every launch."""

    aligned: frozenset[int]  # the positions of the pointers that are divisible by 16
    may_be_wide: bool = False  # whether an index with symbolic sizes may need 64 bits
    multiples: Mapping[Size, int] = field(default_factory=dict)  # what divides a symbolic size
    ranges: Mapping[Size, tuple[int, int]] = field(default_factory=dict)  # and what it lies between


def write_kernel(
    kernel: Kernel, name: str, tiling: Tiling, promises: Promises, overwrites: Collection[Buffer]
) -> Grid:
    """`overwrites` has the parameters that point into memory which the kernel also loads."""
    writer, aligned = Writer(kernel, tiling, promises, overwrites), promises.aligned
    text, sizes = writer.text, writer.sizes
    text.name(kernel, name)
    parameters = [text.name(buffer, buffer.name) for buffer in kernel.parameters]
    splitting = [a for a in tiling.streamed if tiling.is_ragged(a) and _splits_vector(a, promises)]
    is_long = splitting and tiling.count(splitting[0]) >= _MANY_BLOCKS
    if is_long and is_flat(kernel) and not tiling.leads:
        writer.write_with_last_block_apart()
    else:
        writer.write()
        # Triton would still give each thread neighbouring elements, and then load them one by
        # one. That took 2.3 times as long as having no hints.
        aligned = frozenset() if splitting or tiling.leads else aligned
    signature = signature_of(kernel) + ("i64" if writer.is_wide else "i32",) * len(sizes)
    heading = ["@triton.jit", f"def {name}({', '.join([*parameters, *sizes.values()])}):"]
    names: dict[Any, str] = {p.variable: each for p, each in zip(kernel.parameters, parameters)}
    for size, parameter in sizes.items():
        heading.append(f"    # {parameter} is {as_python(size, names.__getitem__)}")
        if size in promises.ranges:
            low, high = promises.ranges[size]
            heading.append(f"    {parameter} = tl.minimum(tl.maximum({parameter}, {low}), {high})")
        if multiple := promises.multiples.get(size):
            heading.append(f"    {stating_multiple(parameter, multiple)}")
    helpers = [line for scan in writer.recurrences for line in (*scan.definition(), "", "")]
    source = "\n".join([*helpers, *heading, *text.lines, ""])
    programs = product(_blocks(axis, tiling) for axis in kernel.grid)
    return Grid(KernelSource(name, source, signature, aligned, tiling.warps), programs, (*sizes,))


def signature_of(kernel: Kernel) -> tuple[str, ...]:
    return tuple(
        (scalars.scalar_type if buffer.role is Role.SCALAR else scalars.pointer_type)(buffer.dtype)
        for buffer in kernel.parameters
    )


def is_flat(kernel: Kernel) -> bool:
    return len(kernel.grid) == 1 and not any(isinstance(item, Loop) for item in kernel.body)


def _splits_vector(axis: Symbol, promises: Promises) -> bool:
    if isinstance(axis.extent, int):
        return axis.extent % _VECTOR != 0
    return extent_of(axis) not in promises.multiples


def _blocks(axis: Symbol, tiling: Tiling) -> Size:
    if is_static(axis.extent):
        return tiling.count(axis)
    return (extent_of(axis) + tiling.blocks[axis] - 1) // tiling.blocks[axis]


class Writer:
    def __init__(
        self, kernel: Kernel, tiling: Tiling, promises: Promises, overwrites: Collection[Buffer]
    ) -> None:
        self.tiling, self.text = tiling, Text()
        self.is_wide = (
            promises.may_be_wide if is_symbolic(kernel) else needs_wide_indices(kernel, tiling)
        )
        self.indexing, self._ranges = Indexing(tiling, self.text, self.is_wide), promises.ranges
        self.sizes = self.indexing.sizes
        self.recurrences: list[RecurrenceScan] = []
        self._latest: dict[Hashable, RecurrenceScan] = {}  # for each `_shared_work`
        self._kernel, self._overwrites = kernel, overwrites
        self._known: set[Expr | Symbol | RecurrenceScan] = set()  # what has a variable here
        self._has_loaded = False  # since the last barrier

    def write(self) -> None:
        self.indexing.enter_grid(self._kernel.grid)
        self._write_point()

    def write_with_last_block_apart(self) -> None:
        """So that the other blocks need no mask."""
        (axis,) = self._kernel.grid
        self.indexing.enter_grid([axis])
        is_known = is_static(axis.extent)
        last = self.tiling.count(axis) - 1 if is_known else f"{self.indexing.count(axis)} - 1"
        with self._scope(f"if {self.indexing.block_name(axis)} == {last}:"):
            self._write_point()
        self.indexing.masked.remove(axis)
        with self._scope("else:"):
            self._write_point()

    def _write_point(self) -> None:
        for axis in self._kernel.grid:
            self.indexing.define(axis)
        self.write_body(self._kernel.body)

    @contextlib.contextmanager
    def _scope(self, heading: str) -> Iterator[None]:
        """Triton forgets the variables of a `for` or an `if` at its end."""
        outside = set(self._known)
        with self.text.under(heading):
            yield
        self._known = outside

    def write_body(self, body: Iterable[Statement]) -> None:
        for item in body:
            if isinstance(item, Loop):
                self._write_loop(item)
            elif isinstance(item, Store):
                self._write_store(item)
            elif item not in self._known:
                self._known.add(item)
                self.text.cite(item.location)
                if isinstance(item, Running):
                    scan_of(item, self.tiling, self.indexing, self.text).turn()
                else:
                    self.text.add(f"{self._name(item)} = {self.value(item)}")

    def _write_loop(self, loop: Loop) -> None:
        """A loop of one block needs no `for`, so its values are still there for its siblings."""
        axis, context = loop.axis, (self.tiling, self.indexing, self.text)
        folds = [fold for fold in loop.folds if fold not in self._known]
        if loop.folds and not folds:
            return
        reductions = [reduction_of(fold, *context) for fold in folds]
        scans = [scan_of(item, *context) for item in loop.body if isinstance(item, Running)]
        for combiner in [*reductions, *scans]:
            combiner.start()
        self._start_recurrences(loop)
        # Turns beyond the end of the axis are masked, and so change nothing.
        is_bounded = extent_of(axis) in self._ranges and self.tiling.is_ragged(axis)
        turns = self.tiling.count(axis) if is_bounded else self.indexing.count(axis)
        heading = f"for {self.indexing.block_name(axis)} in range({turns}):"
        with self._scope(heading) if self.tiling.has_several(axis) else contextlib.nullcontext():
            if axis not in self._known:
                self._known.add(axis)
                self.indexing.define(axis)
            self.write_body(loop.body)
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

    def _start_recurrences(self, loop: Loop) -> None:
        wanted = (x for x in loop.body if isinstance(x, Recurrence) and x not in self._known)
        for work, expr in {_shared_work(expr): expr for expr in wanted}.items():
            hint = f"{self.text.name(self._kernel, '')}_combine"
            function = self.text.name((hint, len(self.recurrences)), hint)
            scan = RecurrenceScan(expr, function, self.tiling, self.indexing, self.text)
            self.recurrences.append(scan)
            self._latest[work] = scan
            scan.start()

    def _name(self, expr: Expr) -> str:
        return self.text.name(expr, expr.name)

    def value(self, expr: Expr) -> str:
        match expr:
            case Const(value):
                return scalars.constant(value)
            case Argument(buffer):
                return scalars.from_parameter(self.text.name(buffer, buffer.name), expr.dtype)
            case Position(int(number)):
                return scalars.constant(expr.dtype.type(number))
            case Position(index):
                is_wide = self.indexing.is_wide or indirections(index)
                position = self.indexing.index(index)
                if expr.dtype == (INT64 if is_wide else INT32):
                    return position
                return f"({position}).to({scalars.type_name(expr.dtype)})"
            case Load(index, buffer):
                self._has_loaded = True
                mask = _mask_option(self.indexing.masks(expr.free))
                loaded = f"tl.load({self.indexing.address(buffer, index)}{mask})"
                return scalars.from_memory(loaded, expr.dtype)
            case Recurrence():
                if (scan := self._latest[_shared_work(expr)]) not in self._known:
                    self._known.add(scan)
                    scan.turn()
                return scan.output(expr)
        assert isinstance(expr, Apply)
        names = [self._name(operand) for operand in expr.operands]
        if (
            expr.op == ops.Ufunc(np.divide)
            and expr.dtype == FLOAT32
            and _is_masked(expr.operands[0])
        ):
            return f"divide_sparse({', '.join(names)})"
        return scalars.operation(expr.op, expr.operands[0].dtype, names)

    def _write_store(self, store: Store) -> None:
        indexing, dtype, value = self.indexing, store.buffer.dtype, self._name(store.value)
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
        value = self.indexing.spread(self._name(store.value), store.value.free, store.axes)
        native = None if dtype.kind == "f" else _INTEGER_ATOMICS.get(combine)
        if native or (combine is np.add and dtype != FLOAT32):
            options = f'{_mask_option(masks)}, sem="relaxed"'
            return f"tl.atomic_{native or 'add'}({address}, {value}{options})"
        mask = " & ".join([scalars.constant(np.True_, shape), *masks])
        if combine is np.add:
            return f"atomic_add_float32({address}, {value}, {mask})"
        nothing = scalars.constant(neutral(combine, dtype))
        return f"atomic_combine({address}, {value}, {mask}, {combine.__name__}, {nothing})"


def _is_masked(expr: Expr) -> bool:
    """Whether it comes from a selection, a threshold or a bool, and so may be full of zeros."""
    applied = (x for x in walk([expr]) if isinstance(x, Apply) and x.free == expr.free)
    return any(x.dtype == BOOL or x.op == ops.Ufunc(np.maximum) for x in applied)


def _shared_work(expr: Recurrence) -> Hashable:
    return expr.operands, expr.steps, expr.axis


def _mask_option(masks: list[str]) -> str:
    return f", mask={' & '.join(masks)}" if masks else ""
