"""Branches, loops and calls of Python. A subgraph is lowered once, as a block of the program.

Every result has a home. A block computes wherever suits it, and ends with moves to the homes,
nearly all of which `moves` then makes free.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.ops.control import always_goes_on
from refcomp.ir.steps import view_layout
from refcomp.ir.types import Kind
from refcomp.schedule.fusion import whole
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.lowering import Lowering, Shared, temporary
from refcomp.schedule.merging import Move
from refcomp.schedule.ownership import values_overwritten
from refcomp.schedule.program import (
    Allocate,
    Assign,
    Attend,
    Branch,
    Callout,
    Place,
    Repeat,
    Start,
    UserLaunch,
    all_steps,
)

Places = tuple[Place, ...]


def lower_program(graph: Graph, shared: Shared) -> tuple[Places, Places, list[Any]]:
    """The places of the inputs and of the outputs, and the work."""
    inputs = []
    for value, layout in zip(graph.inputs, graph.input_layouts):
        role = Role.INPUT if value.type.kind is Kind.ARRAY else Role.SCALAR
        place = Place(Buffer(value.name, value.dtype, value.size, role), layout)
        inputs.append(shared.register(value.variable) if value.variable else place)
    top = BlockLowering(graph, inputs, shared)
    top.run()
    moves = (item for item in all_steps(top.work) if isinstance(item, Move))
    moved = {place.buffer for move in moves for place in (move.target, move.source)}
    outputs = [top.output(*pair, moved) for pair in zip(graph.outputs, graph.output_layouts)]
    for k, shape in graph.paddable:
        outputs[k] = Place(outputs[k].buffer, replace(outputs[k].layout, shape=shape))
    return tuple(inputs), tuple(outputs), top.work


class BlockLowering(Lowering):
    is_loop_body = False

    def output(self, value: Value, layout: Layout, moved: set[Buffer]) -> Place:
        if (place := self.places[value]).buffer.role is Role.SCALAR:
            return place
        # A carried scalar is better off in a register, and an output is allocated only once.
        is_wanted_inside = place.buffer in moved and (place.buffer.grows or not value.shape)
        fits = place.layout.is_dense(layout.order) and place.buffer.role is Role.TEMPORARY
        if is_wanted_inside or not fits:
            source, place = place, self.new_place(value, layout)
            self.work += self.shared.copy(place, source, self.location)
        place.buffer.role, place.buffer.name = Role.OUTPUT, place.buffer.name or "out"
        place.buffer.is_local = False
        return Place(place.buffer, layout)

    def control(self, node: Node) -> None:
        for value in values_overwritten(node):
            self.places[value].buffer.is_local = False
        if isinstance(node.op, ops.Cond):
            self._branch(node, node.op)
        elif (
            isinstance(node.op, ops.Call)
            and node.op.callee.is_kernel
            and self.target.launches_users
        ):
            self._user_launch(node, node.op)
        elif isinstance(node.op, ops.Call):
            self._call(node, node.op)
        elif isinstance(node.op, ops.Collective):
            self._collective(node, node.op)
        elif isinstance(node.op, ops.Attention):
            self._attend(node, node.op)
        else:
            assert isinstance(node.op, ops.Loop)
            self._loop(node, node.op)
        self.sizes_known_from = len(self.work)

    def is_whole_turn(self, node: Node) -> bool:
        pairs = zip(self.graph.inputs[1:], self.graph.outputs[1:])
        return self.is_loop_body and (node.operands[0], node.result) in pairs

    def _inner(self, graph: Graph, inputs: list[Place], like: Sequence[Layout]) -> BlockLowering:
        """The lowering of a subgraph, whose outputs are best laid out in the order of `like`."""
        wanted = (Layout.dense(x.shape, each.order) for x, each in zip(graph.outputs, like))
        return BlockLowering(replace(graph, output_layouts=tuple(wanted)), inputs, self.shared)

    def _move(self, home: Place, value: Value) -> None:
        source = self.places[value]
        if source.buffer is not home.buffer:
            is_local = source.buffer in self.local
            self.work.append(Move(_resized(home, value), source, is_local, self.location))

    def _call(self, node: Node, op: ops.Call) -> None:
        def fresh(values: Sequence[Value]) -> Places:
            return tuple(self.new_place(x, self.plan.layouts[x], "Python gives it") for x in values)

        arguments = tuple(self.in_memory(x, "Python reads it") for x in node.operands)
        outputs = op.outputs_among(node.results)
        first = node.results[: op.first_output + (0 if op.limits else len(outputs))]
        self.work.append(Callout(op, arguments, places := fresh(first), node.location))
        self.places.update(zip(first, places))
        self.places.update({later: self.places[x] for x, later in op.updates(node)})
        if op.limits:
            for size in first[1:]:
                self.define(size, self.places[size])
            self.work.append(Callout(None, (), places := fresh(outputs), node.location))
            self.places.update(zip(outputs, places))

    def _collective(self, node: Node, op: ops.Collective) -> None:
        sources = tuple(self.in_memory(x, "it is sent", _is_dense) for x in node.operands)
        targets = [self.new_place(x, Layout.dense(x.shape), "it is received") for x in node.results]
        self.work.append(Start(op, sources, tuple(targets), node.location))
        self.places.update(zip(node.results, targets))

    def _user_launch(self, node: Node, op: ops.Call) -> None:
        places, copies_back = [], []
        for (k, steps, wanted, is_written), kind in zip(op.arguments, op.callee.kinds):
            assert isinstance(wanted, Layout)
            if kind is not Kind.ARRAY:
                places.append(self._in_register(node.operands[k]))
                continue
            home = self.in_memory(node.operands[k], "a kernel of the user's reads it")
            if (found := view_layout(home.layout, steps)) and found.has_strides_of(wanted):
                places.append(Place(home.buffer, found))
                continue
            if sum(k == other for other, *_ in op.arguments) > 1:
                raise RefcompError(
                    f"The kernel {op.name} cannot be given these views of one array.",
                    "Pass a copy of one of them.",
                    node.location,
                )
            low, high = wanted.span
            room = self.new_place(node.operands[k], Layout.dense((high - low,)), "of its strides")
            places.append(copy := Place(room.buffer, replace(wanted, offset=-low)))
            axes, index = whole(wanted.shape, wanted.order)
            self.work.append(self._store(copy, index, self.shared.load(home, index, steps), axes))
            back = self._store(home, index, self.shared.load(copy, index), axes, steps)
            copies_back += [back] * is_written
        self.work += [UserLaunch(op, tuple(places), node.location), *copies_back]
        self.places.update({later: self.places[x] for x, later in op.updates(node)})

    def _attend(self, node: Node, op: ops.Attention) -> None:
        def placed(value: Value, fits: Callable[[Layout], bool]) -> Place:
            if (place := self.places.get(value)) and place.buffer.role is Role.SCALAR:
                return place
            return self.in_memory(value, "attention reads it", fits)

        parts = op.parts(node.operands)
        tests = [_has_dense_rows] * (len(node.operands) - op.captures - len(parts.rest))
        tests += [lambda layout: True] * op.captures + [_is_dense, _is_dense, _has_dense_rows]
        operands = list(map(placed, node.operands, tests))
        results = [
            self.new_place(x, Layout.dense(x.shape), "attention gives it") for x in node.results
        ]
        for total in results[3:]:
            axes, index = whole(total.layout.shape, total.layout.order)
            zero = self.shared.exprs.const(total.buffer.dtype.type(0))
            self.work.append(self._store(total, index, zero, axes))
        self.work.append(Attend(op, (*operands, *results), node.location, len(operands)))
        self.places.update(zip(node.results, results))

    def _in_register(self, value: Value) -> Place:
        if (place := self.places.get(value)) and place.buffer.role is Role.SCALAR:
            return place
        source = self.in_memory(value, "a kernel of the user's is passed it")
        register = Buffer(value.name, value.dtype, 1, Role.SCALAR)
        self.work.append(Assign(register, self.shared.load(source), self.location))
        return Place(register, Layout((), ()))

    def _branch(self, node: Node, op: ops.Cond) -> None:
        condition, *operands = (self.places[operand] for operand in node.operands)
        layouts = [self.plan.layouts[result] for result in node.results]
        arms = [self._inner(graph, operands, layouts) for graph in op.subgraphs]
        for arm in arms:
            arm.run()
        for k, (result, layout) in enumerate(zip(node.results, layouts)):
            offered = [operands[j] for j, heir in op.donated if heir == k]
            if result.variable:
                home = self.shared.register(result.variable)
            elif fitting := [place for place in offered if place.layout.shape == result.shape]:
                home = max(fitting, key=lambda place: place.buffer.role is Role.INPUT)
            else:
                home = temporary(result, layout, "a branch gives it")
            self.places[result] = home
            for arm in arms:
                arm._move(home, arm.graph.outputs[k])
        blocks = (tuple(arm.work) for arm in arms)
        self.work.append(Branch(condition.buffer, next(blocks), next(blocks), node.location))

    def _loop(self, node: Node, op: ops.Loop) -> None:
        index, *carries = op.body.inputs[: 1 + op.carries]
        assert index.variable
        homes = [self._first_home(*pair) for pair in zip(carries, node.operands)]
        inputs = [self.shared.register(index.variable), *homes]
        inputs += [self.places[operand] for operand in node.operands[op.carries :]]
        body = self._inner(op.body, inputs, [Layout((), ()), *(home.layout for home in homes)])
        body.is_loop_body = True
        body.run()
        for home, output in zip(homes, op.body.outputs[1:]):
            body._move(home, output)
        goes_on = None if always_goes_on(op.body) else body.places[op.body.outputs[0]].buffer
        if goes_on:
            goes_on.is_local = False
        carried = tuple(home.buffer for home in homes)
        self.work += body.before_loop
        self.work.append(
            Repeat(
                inputs[0].buffer,
                op.start,
                op.stop,
                tuple(body.work),
                goes_on,
                carried,
                node.location,
            )
        )
        for result, home in zip(node.results, homes):
            if result.variable:
                self.define(result, home)
            else:
                self.places[result] = _resized(home, result)

    def _first_home(self, carry: Value, operand: Value) -> Place:
        place = self.places[operand]
        if carry.variable:
            self.define(carry, place)
            return self.places[carry]
        if carry.shape == operand.shape:
            return place
        home = temporary(carry, Layout.dense(carry.shape, place.layout.order), "its size changes")
        self.work.append(Allocate(home.buffer, operand.size, self.location))
        self.work += self.shared.copy(_resized(home, operand), place, self.location)
        return home


def _resized(place: Place, like: Value) -> Place:
    if place.layout.shape == like.shape:
        return place
    return Place(place.buffer, Layout.dense(like.shape, place.layout.order))


def _is_dense(layout: Layout) -> bool:
    return layout.is_dense(tuple(range(len(layout.shape))))


def _has_dense_rows(layout: Layout) -> bool:
    return layout.strides[-1] == 1 or layout.shape[-1] == 1
