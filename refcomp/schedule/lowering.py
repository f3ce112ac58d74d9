"""Follows the fusion plan: gives stored values buffers, and builds the stores that fill them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Broadcast, Index, Slice, Steps, base_index, view_layout
from refcomp.ir.types import INT32, INT64, Array, Type
from refcomp.schedule.dependence import clashes
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.fusion import most_trips, plan_fusion, whole
from refcomp.schedule.loops import (
    Apply,
    ArgFold,
    Argument,
    Buffer,
    Expr,
    Fold,
    Indirect,
    Leaf,
    Load,
    Position,
    Recurrence,
    Role,
    Running,
    Store,
    needed_by,
    symbols,
    walk,
)
from refcomp.schedule.program import Allocate, Assign, Place, Product, Stop
from refcomp.schedule.target import Target
from refcomp.shapes.affine import (
    Affine,
    Shape,
    Size,
    Symbol,
    Variable,
    bounds,
    dot,
    is_backed,
    is_static,
)
from refcomp.shapes.guesses import largest_count, typical_count
from refcomp.shapes.proofs import is_nonnegative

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


@dataclass
class Shared:
    """What all the blocks of a program have in common."""

    target: Target
    exprs: Expressions = field(default_factory=Expressions)
    constants: dict[Buffer, Array] = field(default_factory=dict)
    registers: dict[Variable, Buffer] = field(default_factory=dict)

    def register(self, variable: Variable) -> Place:
        buffer = Buffer(variable.name, INT64, 1, Role.SCALAR, variable=variable)
        return Place(self.registers.setdefault(variable, buffer), Layout((), ()))

    def load(self, place: Place, index: Index = (), steps: Steps = ()) -> Expr:
        if (buffer := place.buffer).role is Role.SCALAR:
            return self.exprs.unique(Argument(buffer, dtype=buffer.dtype, name=buffer.name))
        if buffer.size == 0:  # its strides are 0, so a load could leave the loop that never runs
            return self.exprs.const(buffer.dtype.type(0))
        return self.exprs.unique(Load(address(place, index, steps), buffer, dtype=buffer.dtype))

    def copy(self, target: Place, source: Place, at: Location, steps: Steps = ()) -> list[Store]:
        layout = view_layout(target.layout, steps)
        if not (layout and layout.size):
            return []
        axes, index = whole(layout.shape, layout.order)
        value = self.load(source, index, steps)
        return [Store(target.buffer, address(target, index, steps), value, axes, at)]


def temporary(like: Value | Expr | Buffer, layout: Layout, reason: str) -> Place:
    grows = not is_backed(*layout.shape)
    buffer = Buffer(like.name, like.dtype, layout.size, Role.TEMPORARY, reason, grows=grows)
    return Place(buffer, layout)


class Lowering:
    """One graph without its subgraphs, which `blocks.BlockLowering` adds."""

    def __init__(self, graph: Graph, inputs: list[Place], shared: Shared) -> None:
        self.graph = replace(graph, input_layouts=tuple(place.layout for place in inputs))
        self.shared, self.target, self.exprs = shared, shared.target, shared.exprs
        self.plan = plan_fusion(self.graph, shared.target)
        self.work: list[Any] = []  # stores, and the steps of the program other than launches
        self.places: dict[Value, Place] = dict(zip(graph.inputs, inputs))
        self.local: set[Buffer] = set()  # the temporaries that this block made
        self.before_loop: list[Any] = []  # for a loop's body: work that one turn does for all
        self.location: Location = graph.location
        self.sizes_known_from = 0  # the place in `work` after the last that defines a variable
        self._computed: dict[tuple[Value, Index], Expr] = {}
        self._scalars: dict[Value, Expr] = {}
        self._views: dict[Value, tuple[Value, Steps]] = {}
        self._spares: dict[Value, _Spare] = {}

    def run(self) -> None:
        for node in self.graph.nodes:
            self.location = node.location
            self._lower(node)

    def control(self, node: Node) -> None:
        raise NotImplementedError

    def is_whole_turn(self, node: Node) -> bool:
        """Whether this update is all that a turn of a loop does to one of its carries."""
        return False

    def _lower(self, node: Node) -> None:
        match node.op:
            case ops.View(steps):
                self._views[node.result] = (node.operands[0], steps)
                if node.operands[0] not in self.places:
                    self._compute(node)
            case ops.Constant() as constant if not constant.shape:
                self._scalars[node.result] = self.exprs.const(constant.array[()])
            case ops.Constant() as constant:
                place = self.places[node.result] = temporary(
                    node.result, Layout.dense(constant.shape), ""
                )
                place.buffer.role, self.shared.constants[place.buffer] = (
                    Role.CONSTANT,
                    constant.array,
                )
            case ops.Commit():
                home, latest = (self.places[operand] for operand in node.operands)
                if latest.buffer is not home.buffer:
                    self._copy(home, latest)
            case ops.Rethrow():
                self.work.append(Stop(node.op, node.location, self.places[node.operands[0]].buffer))
            case ops.Check():
                holds, detail, *more = (self.places[operand].buffer for operand in node.operands)
                self.work.append(Stop(node.op, node.location, holds, detail, tuple(more)))
            case ops.Raise():
                details = tuple(self.places[operand].buffer for operand in node.operands)
                self.work.append(Stop(node.op, node.location, more=details))
            case ops.Bind():
                self.define(node.result, self.places[node.operands[0]])
            case ops.Control():
                self.control(node)
            case ops.Matmul():
                self._product(node)
            case ops.Update(steps):
                self._update(node, steps)
            case ops.Scatter():
                self._scatter(node, node.op)
            case ops.Copy() if steps := self._overwritten_at_once(node):
                self._copy_borders(node, steps)
            case _ if node in self.plan.roots:
                root = self.plan.roots[node]
                place = self.new_place(node.result, self.plan.layouts[node.result])
                for index in root.indices:
                    self.work.append(
                        self._store(place, index, self._element(node, index), root.axes)
                    )
                self.places[node.result] = place
            case _:
                self._compute(node)

    def define(self, value: Value, source: Place) -> None:
        """Put the scalar at `source` in the register of the value's variable."""
        assert value.variable
        place = self.places[value] = self.shared.register(value.variable)
        self.work.append(Assign(place.buffer, self.shared.load(source), self.location))
        self.sizes_known_from = len(self.work)

    def _overwritten_at_once(self, copy: Node) -> Steps:
        """The block that covers most of a copy, if all that happens to that is this update."""
        source, _ = self._views.get(copy.operands[0], (copy.operands[0], ()))
        readers = self._readers[copy.result]
        if len(readers) != 1 or not isinstance((first := readers[0]).op, ops.Update):
            return ()
        is_at_hand = source in self.places or source in self._scalars
        is_base = first.operands[0] is copy.result and copy.result not in self.graph.outputs
        steps = first.op.steps
        is_fixed = not first.variables
        return (
            steps if is_at_hand and is_base and is_fixed and _is_mostly(steps, copy.result) else ()
        )

    @functools.cached_property
    def _readers(self) -> dict[Value, list[Node]]:
        found = defaultdict(list)
        for node in self.graph.nodes:
            for operand in node.operands:
                found[operand].append(node)
        return found

    def _copy_borders(self, copy: Node, block: Steps) -> None:
        shape = copy.result.shape
        place = self.places[copy.result] = self.new_place(
            copy.result, self.plan.layouts[copy.result]
        )
        for border in (each for each in _borders(shape, block) if 0 not in each.shape):
            axes, index = whole(border.shape, place.layout.order)
            value = self._read(copy.operands[0], base_index(index, shape, (border,)))
            self.work.append(self._store(place, index, value, axes, (border,)))

    def _compute(self, node: Node) -> None:
        for index in self.plan.indices[node.result]:
            self._computed[node.result, index] = self._element(node, index)

    def _read(self, value: Value, index: Index) -> Expr:
        base, steps = self._views.get(value, (value, ()))
        if base in self._scalars:
            return self._scalars[base]
        if base in self.places:
            return self.shared.load(self.places[base], index, steps)
        return self._computed[value, index]

    def _gathered(self, source: Value, positions: list[Expr], index: Index) -> Expr:
        """No check covers an empty array of positions, so the load must stay inside its loops."""
        exprs, rank = self.exprs, len(index) - len(source.shape) + len(positions)
        if 0 in source.shape:
            return exprs.const(source.dtype.type(0))
        for axis in (a for i in index[:rank] for a in sorted(symbols(i), key=str)):
            if bounds(axis.extent)[0] < 1 and not any(axis in each.free for each in positions):
                operands = exprs.position(Affine.of(axis)), exprs.position(0)
                zero = exprs.unique(Apply(ops.Ufunc(np.bitwise_and), operands, dtype=INT64))
                positions = [exprs.apply(ops.Ufunc(np.add), each, zero) for each in positions]
        return self._read(source, (*map(_as_index, positions, source.shape), *index[rank:]))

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
            case ops.SizeOf(size):
                result = exprs.position(size)
            case ops.AssociativeScan(combine, axis, _, output):
                along, parts = symbols(index[axis]), tuple(operands)
                result = operands[output]
                for each in along:
                    steps = self._steps(combine)
                    result = exprs.unique(Recurrence(parts, steps, each, output, dtype=dtype))
            case ops.Pointwise():
                result = exprs.apply(op, *operands)
            case ops.Gather():
                result = self._gathered(node.operands[0], operands, index)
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
                result = operands[0]
                for each in symbols(index[axis]):
                    result = self._accumulated(combine, result, each)
            case _:
                raise AssertionError(f"{op.name} cannot be scheduled")
        result.name = result.name or node.result.name
        result.location = result.location or node.location
        return result

    def _accumulated(self, combine: np.ufunc, x: Expr, axis: Symbol) -> Expr:
        """A sum keeps its order. Regrouped, one of weights could step down as it rounds, and one of
        integers was measured to be no faster."""
        exprs = self.exprs
        if combine not in (np.maximum, np.minimum) or not self.shared.target.regroups_scans:
            return exprs.unique(Running(combine, x, axis, dtype=x.dtype))
        pair = (exprs.unique(Leaf(0, is_later, dtype=x.dtype)) for is_later in (False, True))
        step = exprs.apply(ops.Ufunc(combine), *pair)
        return exprs.unique(Recurrence((x,), (step,), axis, 0, dtype=x.dtype))

    def _steps(self, combine: Graph) -> tuple[Expr, ...]:
        count, known = len(combine.outputs), dict[Value, Expr]()
        for k, value in enumerate(combine.inputs):
            known[value] = self.exprs.unique(Leaf(k % count, k >= count, dtype=value.dtype))
        for node in combine.nodes:
            if isinstance(node.op, ops.Constant):
                known[node.result] = self.exprs.const(node.op.array[()])
            else:
                assert isinstance(node.op, ops.Pointwise)
                known[node.result] = self.exprs.apply(node.op, *(known[x] for x in node.operands))
        return tuple(known[output] for output in combine.outputs)

    def new_place(self, like: Value | Expr | Buffer, layout: Layout, reason: str = "") -> Place:
        if not reason and isinstance(like, Value):
            reason = self.plan.reasons.get(like, "")
        place = temporary(like, layout, reason)
        self.local.add(place.buffer)
        place.buffer.is_local = True
        if place.buffer.grows:  # early, so as not to stand between stores that could be merged
            self.work.insert(
                self.sizes_known_from, Allocate(place.buffer, layout.size, self.location)
            )
        return place

    def _store(
        self, place: Place, index: Index, value: Expr, axes: tuple[Symbol, ...], steps: Steps = ()
    ) -> Store:
        return Store(place.buffer, address(place, index, steps), value, axes, self.location)

    def _copy(self, target: Place, source: Place, steps: Steps = ()) -> None:
        self.work += self.shared.copy(target, source, self.location, steps)

    def _held(self, expr: Expr, axes: tuple[Symbol, ...], reason: str) -> Expr:
        """Store the expression now, and give what loads it back."""
        own = tuple(axis for axis in axes if axis in expr.free)
        layout = Layout.dense(tuple(axis.extent for axis in own))
        place = self.new_place(expr, layout, reason)
        index = tuple(map(Affine.of, own))
        self.work.append(self._store(place, index, expr, own))
        return self.shared.load(place, index)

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
        if not reads_own and not (root.axes and any(clashes(store, loads) for store in stores)):
            self.work += stores
        elif _is_mostly(steps, base):
            # Write to a second buffer and carry on there, rather than copy everything back.
            reason = "a stencil alternates between two buffers"
            dense = Layout.dense(base.shape, place.layout.order)
            other = spare.place if spare else self.new_place(base, dense, reason)
            borders = [] if spare and spare.differs_in == steps else _borders(base.shape, steps)
            copies = [
                x for b in borders for x in self.shared.copy(other, place, self.location, (b,))
            ]
            if self.is_whole_turn(node) and is_backed(*map(Affine.of, node.variables)):
                self.local.discard(other.buffer)
                other.buffer.is_local = False
                self.before_loop += copies
            else:
                self.work += copies
            self.work += [
                self._store(other, i, x, root.axes, steps) for i, x in zip(root.indices, values)
            ]
            self.places[node.result], self._spares[node.result] = other, _Spare(place, steps)
        else:
            held = [self._held(x, root.axes, "it overlaps what it is written to") for x in values]
            self.work += [replace(store, value=x) for store, x in zip(stores, held)]

    def _scatter(self, node: Node, op: ops.Scatter) -> None:
        steps, combine = op.steps, op.combine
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
            is_many = repeating and most_trips(root.axes) > _SERIAL_SCATTER
            if combine is None and is_many and self.target.is_atomic(np.maximum, INT64):
                if not op.in_any_order:
                    store = replace(store, mask=self._is_last(chosen, shape, repeating))
            elif combine is None or not self.target.is_atomic(combine, base.dtype):
                store = replace(store, ordered=repeating)
            self.work.append(store)

    def _is_last(self, chosen: Index, shape: Shape, axes: tuple[Symbol, ...]) -> Expr:
        """For a parallel scatter: whether no later turn writes to the same place."""
        layout = Layout.dense(shape[: len(chosen)])
        reason = "it settles which of two equal indices wins"
        dtype = INT32 if most_trips(axes) < 2**31 else INT64
        latest = self.new_place(Value(Type(dtype, layout.shape), "latest"), layout, reason)
        strides = Layout.dense(tuple(axis.extent for axis in axes)).strides
        turn = self.exprs.apply(
            ops.Cast(dtype), self.exprs.position(dot(map(Affine.of, axes), strides))
        )
        any_turn = replace(self._store(latest, chosen, turn, axes), is_scatter=True)
        self.work += [any_turn, replace(any_turn, combine=np.maximum)]
        return self.exprs.apply(ops.Ufunc(np.equal), self.shared.load(latest, chosen), turn)

    def _product(self, node: Node) -> None:
        shape = node.result.shape
        result = self.places[node.result] = self.new_place(node.result, Layout.dense(shape))
        places, why = [], "a matrix product needs it in this layout"
        for operand in node.operands:
            place = self.in_memory(operand, why, self.target.is_product_operand)
            layout = Broadcast(shape[:-2] + operand.shape[-2:]).layout(place.layout)
            places.append(Place(place.buffer, layout))
        self.work.append(Product(places[0], places[1], result, node.location))

    def in_memory(
        self, value: Value, why: str, fits: Callable[[Layout], bool] = lambda layout: True
    ) -> Place:
        """Where a stored value or a view of one lies. It is copied if no layout of it fits."""
        base, steps = self._views.get(value, (value, ()))
        if (place := self.places.get(base)) and place.buffer.role is not Role.SCALAR:
            if (layout := view_layout(place.layout, steps)) is not None and fits(layout):
                return Place(place.buffer, layout)
        place = self.new_place(value, Layout.dense(value.shape), why)
        axes, index = whole(value.shape, place.layout.order)
        self.work.append(self._store(place, index, self._read(value, index), axes))
        return place


def _as_index(position: Expr, extent: Size) -> Size:
    if isinstance(position, Position):
        if is_nonnegative(position.index) and is_nonnegative(extent - 1 - position.index):
            return position.index
    return Affine.of(Indirect(position, extent))


def _is_mostly(steps: Steps, base: Value) -> bool:
    """Whether the view is a block that covers most of a large base."""
    if not steps:
        return True
    (first, *rest), size = steps, typical_count(base.shape)
    is_block = not rest and isinstance(first, Slice) and set(first.steps) == {1}
    if not is_block or not is_static(*(whole - n for whole, n in zip(base.shape, first.shape))):
        return False
    return largest_count(base.shape) >= _ALTERNATING_SIZE and 2 * typical_count(first.shape) > size


def _borders(shape: Shape, steps: Steps) -> list[Slice]:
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
