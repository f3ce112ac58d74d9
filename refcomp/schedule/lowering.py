"""Follows the fusion plan: gives stored values buffers, and builds the stores that fill them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Broadcast, Index, Slice, Steps, base_index, view_layout
from refcomp.ir.types import INT32, INT64, Array, Kind
from refcomp.schedule.dependence import clashes
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.fusion import Plan, trips, whole
from refcomp.schedule.loops import (
    ArgFold,
    Argument,
    Buffer,
    Expr,
    Fold,
    Indirect,
    Load,
    Position,
    Role,
    Running,
    Store,
    needed_by,
    symbols,
    walk,
)
from refcomp.schedule.program import Place, Product, Stop
from refcomp.schedule.target import Target
from refcomp.shapes.affine import Affine, Size, Symbol, bounds, dot

# Below this, copying a stencil's result back costs less than launching kernels for its border.
_ALTERNATING_SIZE = 4096
# So few stores take less time in order than the three launches of a parallel scatter.
_SERIAL_SCATTER = 16


def address(place: Place, index: Index, steps: Steps = ()) -> Size:
    if (layout := view_layout(place.layout, steps)) is None:
        layout, index = place.layout, base_index(index, place.layout.shape, steps)
    return dot(index, layout.strides) + layout.offset


@dataclass(frozen=True)
class _Spare:
    """A second buffer for a value that stencils update."""

    place: Place
    differs_in: Steps | None  # outside this view the two are equal


class Lowering:
    def __init__(self, graph: Graph, plan: Plan, target: Target, exprs: Expressions) -> None:
        self.plan, self.target, self.exprs = plan, target, exprs
        self.work: list[Store | Product | Stop] = []
        self.places: dict[Value, Place] = {}
        self.constants: dict[Buffer, Array] = {}
        self._location: Location = graph.location
        self._computed: dict[tuple[Value, Index], Expr] = {}
        self._scalars: dict[Value, Expr] = {}
        self._views: dict[Value, tuple[Value, Steps]] = {}
        self._spares: dict[Value, _Spare] = {}
        for value, layout in zip(graph.inputs, graph.input_layouts):
            role = Role.INPUT if value.type.kind is Kind.ARRAY else Role.SCALAR
            buffer = Buffer(value.name, value.dtype, value.size, role)
            self.places[value] = Place(buffer, layout)
            if role is Role.SCALAR:
                self._scalars[value] = exprs.unique(
                    Argument(buffer, dtype=value.dtype, name=value.name)
                )
        for node in graph.nodes:
            self._location = node.location
            self._lower(node)

    def _lower(self, node: Node) -> None:
        match node.op:
            case ops.View(steps):
                self._views[node.result] = (node.operands[0], steps)
                if node.operands[0] not in self.places:
                    self._compute(node)
            case ops.Constant() as constant if not constant.shape:
                self._scalars[node.result] = self.exprs.const(constant.array[()])
            case ops.Constant() as constant:
                place = self.places[node.result] = self._new_place(
                    node.result, Layout.dense(constant.shape)
                )
                place.buffer.role, self.constants[place.buffer] = Role.CONSTANT, constant.array
            case ops.Commit():
                home, latest = (self.places[operand] for operand in node.operands)
                if latest.buffer is not home.buffer:
                    self._copy(home, latest)
            case ops.Check():
                holds, detail = (self.places[operand].buffer for operand in node.operands)
                self.work.append(Stop(node.op, node.location, holds, detail))
            case ops.Raise():
                self.work.append(Stop(node.op, node.location))
            case ops.Matmul():
                self._product(node)
            case ops.Update(steps):
                self._update(node, steps)
            case ops.Scatter(steps, combine):
                self._scatter(node, steps, combine)
            case _ if node in self.plan.roots:
                root = self.plan.roots[node]
                place = self._new_place(node.result, self.plan.layouts[node.result])
                for index in root.indices:
                    self.work.append(
                        self._store(place, index, self._element(node, index), root.axes)
                    )
                self.places[node.result] = place
            case _:
                self._compute(node)

    def _compute(self, node: Node) -> None:
        for index in self.plan.indices[node.result]:
            self._computed[node.result, index] = self._element(node, index)

    def _read(self, value: Value, index: Index) -> Expr:
        base, steps = self._views.get(value, (value, ()))
        if base in self._scalars:
            return self._scalars[base]
        if base in self.places:
            return self._load(self.places[base], index, steps)
        return self._computed[value, index]

    def _element(self, node: Node, index: Index) -> Expr:
        exprs, op, dtype = self.exprs, node.op, node.result.dtype
        operands = [self._read(*read) for read in self.plan.reads(node, index)]
        axes = tuple(self.plan.fold_axes(node, index).values())
        result: Expr
        match op:
            case ops.View():
                result = operands[0]
            case ops.Iota():
                result = exprs.position(index[0])
            case ops.Pointwise():
                result = exprs.apply(op, *operands)
            case ops.Gather():
                source = node.operands[0]
                trailing = index[len(index) - len(source.shape) + len(operands) :]
                result = self._read(source, (*map(_as_index, operands, source.shape), *trailing))
            case ops.Reduce(combine) if not axes:
                # NumPy's sum starts from zero, which turns a sum of -0.0 into 0.0.
                start = (
                    [exprs.const(dtype.type(0))] if combine is np.add and dtype.kind == "f" else []
                )
                result = functools.reduce(
                    functools.partial(exprs.apply, ops.Ufunc(combine)), [*start, *operands]
                )
            case ops.Reduce(combine):
                result = exprs.unique(Fold(combine, operands[0], axes, dtype=dtype))
            case ops.ArgReduce(combine):
                result = (
                    exprs.unique(ArgFold(combine, operands[0], axes, dtype=dtype))
                    if axes
                    else exprs.position(0)
                )
            case ops.Accumulate(combine, axis):
                along = symbols(index[axis])
                result = (
                    exprs.unique(Running(combine, operands[0], *along, dtype=dtype))
                    if along
                    else operands[0]
                )
            case _:
                raise AssertionError(f"{op.name} cannot be scheduled")
        result.name = result.name or node.result.name
        result.location = result.location or node.location
        return result

    def _new_place(self, value: Value, layout: Layout, reason: str = "") -> Place:
        reason = reason or self.plan.reasons.get(value, "")
        return Place(Buffer(value.name, value.dtype, layout.size, Role.TEMPORARY, reason), layout)

    def _load(self, place: Place, index: Index, steps: Steps = ()) -> Expr:
        buffer = place.buffer
        return self.exprs.unique(Load(address(place, index, steps), buffer, dtype=buffer.dtype))

    def _store(
        self, place: Place, index: Index, value: Expr, axes: tuple[Symbol, ...], steps: Steps = ()
    ) -> Store:
        return Store(place.buffer, address(place, index, steps), value, axes, self._location)

    def _copy(self, target: Place, source: Place, steps: Steps = ()) -> None:
        layout = view_layout(target.layout, steps)
        if layout and layout.size:
            axes, index = whole(layout.shape, layout.order)
            self.work.append(
                self._store(target, index, self._load(source, index, steps), axes, steps)
            )

    def _held(self, expr: Expr, axes: tuple[Symbol, ...], reason: str) -> Expr:
        """Store the expression now, and give what loads it back."""
        own = tuple(axis for axis in axes if axis in expr.free)
        layout = Layout.dense(tuple(axis.extent for axis in own))
        place = Place(Buffer(expr.name, expr.dtype, layout.size, Role.TEMPORARY, reason), layout)
        index = tuple(map(Affine.of, own))
        self.work.append(self._store(place, index, expr, own))
        return self._load(place, index)

    def _update(self, node: Node, steps: Steps) -> None:
        root, base = self.plan.roots[node], node.operands[0]
        place = self.places[node.result] = self.places[base]
        if spare := self._spares.get(base):
            self._spares[node.result] = _Spare(spare.place, None)
        values = [self._read(*self.plan.reads(node, index)[0]) for index in root.indices]
        stores = [self._store(place, i, x, root.axes, steps) for i, x in zip(root.indices, values)]
        loads = [expr for expr in needed_by(stores) if isinstance(expr, Load)]
        # Of written-out stores, one may also overwrite what the next is to load.
        reads_own = len(stores) > 1 and any(load.buffer is place.buffer for load in loads)
        if not reads_own and not any(clashes(store, loads) for store in stores):
            self.work += stores
        elif _is_mostly(steps, base):
            # Write to a second buffer and carry on there, rather than copy everything back.
            reason = "a stencil alternates between two buffers"
            dense = Layout.dense(base.shape, place.layout.order)
            other = spare.place if spare else self._new_place(base, dense, reason)
            for border in (
                () if spare and spare.differs_in == steps else _borders(base.shape, steps)
            ):
                self._copy(other, place, (border,))
            self.work += [
                self._store(other, i, x, root.axes, steps) for i, x in zip(root.indices, values)
            ]
            self.places[node.result], self._spares[node.result] = other, _Spare(place, steps)
        else:
            held = [self._held(x, root.axes, "it overlaps what it is written to") for x in values]
            self.work += [replace(store, value=x) for store, x in zip(stores, held)]

    def _scatter(self, node: Node, steps: Steps, combine: np.ufunc | None) -> None:
        root, base = self.plan.roots[node], node.operands[0]
        place = self.places[node.result] = self.places[base]
        shape = steps[-1].shape if steps else base.shape
        for index in root.indices:
            operands = [self._read(*read) for read in self.plan.reads(node, index)]
            for k, operand in enumerate(operands):
                if any(isinstance(e, Load) and e.buffer is place.buffer for e in walk([operand])):
                    operands[k] = self._held(
                        operand, root.axes, "it overlaps what it is written to"
                    )
            value, *positions = operands
            rank = len(index) - len(shape) + len(positions)
            chosen = tuple(map(_as_index, positions, shape))
            store = self._store(place, (*chosen, *index[rank:]), value, root.axes, steps)
            repeating = tuple(axis for i in index[:rank] for axis in symbols(i))
            store = replace(store, combine=combine, is_scatter=True)
            is_many = repeating and trips(root.axes) > _SERIAL_SCATTER
            if combine is None and is_many and self.target.is_atomic(np.maximum, INT64):
                store = replace(store, mask=self._is_last(chosen, shape, repeating))
            elif combine is None or not self.target.is_atomic(combine, base.dtype):
                store = replace(store, ordered=repeating)
            self.work.append(store)

    def _is_last(self, chosen: Index, shape: tuple[int, ...], axes: tuple[Symbol, ...]) -> Expr:
        """For a parallel scatter: whether no later turn writes to the same place."""
        layout = Layout.dense(shape[: len(chosen)])
        reason = "it settles which of two equal indices wins"
        dtype = INT32 if trips(axes) < 2**31 else INT64
        latest = Place(Buffer("latest", dtype, layout.size, Role.TEMPORARY, reason), layout)
        strides = Layout.dense(tuple(axis.extent for axis in axes)).strides
        turn = self.exprs.apply(
            ops.Cast(dtype), self.exprs.position(dot(map(Affine.of, axes), strides))
        )
        any_turn = replace(self._store(latest, chosen, turn, axes), is_scatter=True)
        self.work += [any_turn, replace(any_turn, combine=np.maximum)]
        return self.exprs.apply(ops.Ufunc(np.equal), self._load(latest, chosen), turn)

    def _product(self, node: Node) -> None:
        shape = node.result.shape
        result = self.places[node.result] = self._new_place(node.result, Layout.dense(shape))
        places = []
        for operand in node.operands:
            base, steps = self._views.get(operand, (operand, ()))
            place = self.places[base]
            layout = view_layout(place.layout, steps)
            if layout is None or not self.target.is_product_operand(layout):
                layout = Layout.dense(operand.shape)
                place = self._new_place(operand, layout, "a matrix product needs it in this layout")
                axes, index = whole(layout.shape, layout.order)
                self.work.append(self._store(place, index, self._read(operand, index), axes))
            places.append(
                Place(place.buffer, Broadcast(shape[:-2] + operand.shape[-2:]).layout(layout))
            )
        self.work.append(Product(places[0], places[1], result, node.location))


def _as_index(position: Expr, extent: int) -> Size:
    if (
        isinstance(position, Position)
        and 0 <= min(bounds(position.index)) <= max(bounds(position.index)) < extent
    ):
        return position.index
    return Affine.of(Indirect(position, extent))


def _is_mostly(steps: Steps, base: Value) -> bool:
    """Whether the view is a block that covers most of a large base."""
    if not steps:
        return True
    (first, *rest), size = steps, base.size
    is_block = not rest and isinstance(first, Slice) and set(first.steps) == {1}
    return is_block and size >= _ALTERNATING_SIZE and 2 * Layout.dense(first.shape).size > size


def _borders(shape: tuple[int, ...], steps: Steps) -> list[Slice]:
    """Blocks that cover what the one block in `steps` leaves out."""
    borders = []
    for block in steps:
        assert isinstance(block, Slice)
        for axis, (start, size) in enumerate(zip(block.starts, block.shape)):
            for low, high in ((0, start), (start + size, shape[axis])):
                sizes = (*block.shape[:axis], high - low, *shape[axis + 1 :])
                starts = (*block.starts[:axis], low, *[0] * (len(shape) - axis - 1))
                borders.append(Slice(sizes, starts, block.steps))
    return borders
