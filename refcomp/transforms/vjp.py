"""Reverse mode: the nodes are visited last to first, and each passes its gradient to its operands.

A gradient is added to in place, part by part, so reading one element costs one element.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.dense_attention import positions
from refcomp.ir.graph import Builder, Graph, Node, Value, map_sizes, subgraph
from refcomp.ir.ops.collectives import communicates
from refcomp.ir.ops.elementwise import broadcast
from refcomp.ir.steps import Broadcast, Skew, Slice, Steps, Transpose, is_invertible
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import INT64, Type, is_inexact
from refcomp.passes.attention import write_out
from refcomp.passes.find_attention import find_attention
from refcomp.passes.functionalize import functionalize_block
from refcomp.shapes.affine import Affine, Shape, product
from refcomp.transforms import collectives, derivatives
from refcomp.transforms.activity import Flows
from refcomp.transforms.attention_gradient import attention_gradients
from refcomp.transforms.building import Values, branch, filled, flipped, repeat, summed_to
from refcomp.transforms.scan_gradient import scan_gradients
from refcomp.transforms.tapes import Block, Top, Turns, Writer, updated_operands

# With fewer keys, saving the weights costs less than computing them again.
_LEAST_KEYS_TO_FIND = 512


def joint_graph(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """One that also takes the cotangents of these outputs, and gives these inputs' gradients."""
    graph = write_out(graph, lambda op: op.is_paged or isinstance(op, ops.AttentionGradient))
    graph = find_attention(graph, _LEAST_KEYS_TO_FIND)
    builder, wanted = Builder(graph.location), [graph.inputs[k] for k in inputs]
    given = [
        Value(Type(graph.outputs[k].dtype, graph.outputs[k].shape), "cotangent") for k in outputs
    ]
    found = pull_back(builder, graph, wanted, list(zip((graph.outputs[k] for k in outputs), given)))
    gradients = [found.get(x) or filled(builder, 0, x.dtype, x.shape).value for x in wanted]
    ends = [*graph.inputs, *given], [*graph.outputs, *gradients]
    return functionalize_block(
        subgraph(graph.name, ends[0], builder.nodes, ends[1], graph.location)
    )


def pull_back(
    builder: Builder,
    graph: Graph,
    wanted: Collection[Value],
    cotangents: Sequence[tuple[Value, Value]],
) -> dict[Value, Value]:
    """Add the graph's own nodes and the backward pass, and give the gradients that are not 0."""
    backward = Builder(builder.location)
    if any(map(communicates, graph.nodes)):
        backward.add_effect(ops.Reacquire())
    sweep = Sweep(top := Top(graph, backward), Flows(), wanted)
    for output, cotangent in cotangents:
        sweep.add(output, Term(backward, cotangent))
    sweep.run()
    top.forward(Writer(builder, {}, is_counting=False))
    builder.nodes += backward.nodes
    return sweep.gradients


class Sweep:
    def __init__(self, primals: Top, flows: Flows, varied_inputs: Collection[Value]) -> None:
        self.primals, self.builder, self.flows = primals, primals.builder, flows
        self.varied = flows.varied(primals.graph, varied_inputs)
        self.gradients: dict[Value, Value] = {}
        releases = (x for x in primals.graph.nodes if isinstance(x.op, ops.Release))
        self.gathers = [primals.producers[x.operands[0]] for x in releases]  # still to come
        self.on_their_way: dict[Node, Values] = {}

    def run(self) -> None:
        for node in reversed(self.primals.graph.nodes):
            self.builder.location = node.location
            if isinstance(node.op, ops.Cond | ops.Loop):
                _Blocks(self, node).reverse()
            elif isinstance(node.op, ops.Checkpoint):
                self.checkpoint(node, node.op.body)
            elif isinstance(node.op, ops.Call):
                self.call(node, node.op)
            elif isinstance(node.op, ops.Attention):
                self.attention(node, map_sizes(node.op, self.primals.size))
            elif isinstance(node.op, ops.Collective):
                self.collective(node, map_sizes(node.op, self.primals.size))
            elif isinstance(node.op, ops.Release):
                self.gather_again()
            elif node.results and node.result in self.gradients:
                self.rule(node, Term(self.builder, self.gradients.pop(node.result)))
            self.primals.undo(node)

    def zeros(self, value: Value) -> Term:
        return filled(self.builder, 0, value.dtype, self.primals.shape(value.shape))

    def so_far(self, value: Value) -> Term:
        return (
            Term(self.builder, self.gradients[value])
            if value in self.gradients
            else self.zeros(value)
        )

    def add(self, value: Value, g: Term | None) -> None:
        if g is not None and value in self.varied:
            shape = self.primals.shape(value.shape)
            g = summed_to(g.broadcast_to(broadcast(g.shape, shape)), shape)
            self.gradients[value] = (self.so_far(value) + g if value in self.gradients else g).value
            self.gradients[value].name = self.gradients[value].name or (
                value.name and f"d_{value.name}"
            )

    def rule(self, node: Node, g: Term) -> None:
        def primal(k: int) -> Term:
            return Term(self.builder, self.primals.value((*node.operands, node.result)[k]))

        op, x = map_sizes(node.op, self.primals.size), node.operands[0]
        varied = [k for k in sorted(self.flows.sources(node)[0]) if node.operands[k] in self.varied]
        match op:
            case ops.Pointwise():
                for k in varied:
                    self.add(node.operands[k], derivatives.pointwise(node, k, g, primal, True))
            case ops.View(steps):
                self.view(x, steps, g)
            case ops.Reduce() | ops.SquaredDeviations():
                weights, g = derivatives.reduction_weights(op, primal), g.unsqueeze(op.axes)
                self.add(x, g if weights is None else g * weights)
            case ops.Accumulate(np.add, axis):
                self.add(x, flipped(g.emit(op, flipped(g, axis)), axis))
            case ops.Accumulate() | ops.AssociativeScan():
                scan = derivatives.as_scan(op, node) if isinstance(op, ops.Accumulate) else op
                leaves = list(map(primal, range(len(node.operands))))
                for leaf, found in zip(
                    node.operands, scan_gradients(scan, leaves, varied, g, pull_back)
                ):
                    self.add(leaf, found)
            case ops.Matmul():
                for k in varied:
                    shape = self.primals.shape(node.operands[k].shape)
                    self.add(node.operands[k], _through_product(g, primal(1 - k), k, shape))
            case ops.Gather():
                self.gather(x, g, list(map(primal, range(1, len(node.operands)))))
            case ops.Update(steps):
                self.add(node.operands[1], g.emit(ops.Copy(), g.view(*steps)))
                self.add(x, g.emit(op, g, g.constant(0)) if steps else None)
            case ops.Scatter():
                self.scatter(node, op, g, primal)
            case ops.Hook():
                self.add(x, self.hook(node, g, list(map(primal, range(1, len(node.operands))))))
            case _:
                raise derivatives.no_derivative(node)

    def view(self, base: Value, steps: Steps, g: Term) -> None:
        """The steps are inverted from the last, until only those up to a slice are left."""
        shapes = [self.primals.shape(base.shape), *(step.shape for step in steps)]
        while steps:
            step, parent = steps[-1], shapes[len(steps) - 1]
            if isinstance(step, Slice) and is_invertible(steps):
                whole = self.so_far(base)
                part = whole.view(*steps) + g if base in self.gradients else g
                self.gradients[base] = g.emit(ops.Update(steps), whole, part).value
                return
            if isinstance(step, Slice):
                g = g.emit(ops.Update((step,)), filled(self.builder, 0, g.dtype, parent), g)
            elif isinstance(step, Skew):
                places = step.parent_index(positions(g, step.shape), parent)
                zeros = filled(self.builder, 0, g.dtype, parent)
                places = tuple(each.broadcast_to(step.shape) for each in places)
                g = g.emit(ops.Scatter((), np.add), zeros, g, *places)
            elif isinstance(step, Transpose):
                g = g.transpose([step.axes.index(axis) for axis in range(len(parent))])
            else:
                g = summed_to(g, parent) if isinstance(step, Broadcast) else g.reshape(parent)
            steps = steps[:-1]
        self.add(base, g)

    def gather(self, source: Value, g: Term, indices: list[Term]) -> None:
        node, steps = self.primals.producers.get(source), Steps()
        if node and isinstance(node.op, ops.View):
            if is_invertible(node.op.steps):
                source, steps = node.operands[0], map_sizes(node.op.steps, self.primals.size)
        scatter = ops.Scatter(steps, np.add)
        self.gradients[source] = g.emit(scatter, self.so_far(source), g, *indices).value

    def scatter(self, node: Node, op: ops.Scatter, g: Term, primal: derivatives.Primal) -> None:
        indices = list(map(primal, range(2, len(node.operands))))
        place = g.view(*op.steps)
        taken, rest = g.emit(ops.Gather(), place, *indices), g
        if op.combine is None:
            rest = g.emit(op, g, g.constant(0), *indices)
            if product(shape := broadcast(*(index.shape for index in indices))) != 1:
                is_last = _is_last(place.shape[: len(indices)], shape, indices)
                taken = is_last.unsqueeze(range(len(shape), len(taken.shape))).select(taken, 0)
        elif op.combine is not np.add:
            by_base, by_values = derivatives.scatter_weights(op, primal, indices)
            rest, taken = g * by_base, taken * by_values
        self.add(node.operands[1], taken)
        self.add(node.operands[0], rest)

    def hook(self, node: Node, g: Term, others: list[Term]) -> Term:
        assert isinstance(op := node.op, ops.Hook)
        cloner = Cloner(sizes={v: self.primals.size(Affine.of(v)) for v in op.graph.free_variables})
        operands = [term.value for term in (g, *others)]
        if op.named or op.graph.has_effect:
            return g.emit(ops.RunHook(cloner.graph(op.graph), op.named), g, *others)
        return Term(self.builder, cloner.inline(self.builder, op.graph, operands)[0])

    def call(self, node: Node, op: ops.Call) -> None:
        if not any(result in self.gradients for result in node.results):
            return
        outputs = op.outputs_among(node.results)
        given = [self.primals.value(x) for x in (*node.operands, *outputs)]
        given += [self.so_far(x).value for x in outputs if is_inexact(x.dtype)]
        rule = op.callee.pullback(node, [x.type for x in given])
        for operand, g in zip(node.operands, Cloner().inline(self.builder, rule, given)):
            self.add(operand, Term(self.builder, g))

    def attention(self, node: Node, op: ops.Attention) -> None:
        if any(result in self.gradients for result in node.results):
            operands, results = (
                [Term(self.builder, self.primals.value(x)) for x in each]
                for each in (node.operands, node.results)
            )
            varied = [k for k, x in enumerate(node.operands) if x in self.varied]
            given = [self.so_far(x) for x in node.results]
            for k, g in attention_gradients(
                op, operands, results, given, varied, joint_graph
            ).items():
                self.add(node.operands[k], g)

    def collective(self, node: Node, op: ops.Collective) -> None:
        if chosen := collectives.differentiated(node, self.varied):
            operands = [node.operands[k] for k in chosen]
            given = [self.so_far(node.results[k]).value for k in chosen]
            shapes = [self.primals.shape(x.shape) for x in operands]
            op = collectives.only(op, chosen, "the gradient of")
            for x, g in zip(operands, collectives.transposed(self.builder, op, given, shapes)):
                self.add(x, Term(self.builder, g))

    def gather_again(self) -> None:
        """The layer that is next is asked for too, since no later stage may reorder collectives."""
        for node in reversed(self.gathers[-2:]):
            if node not in self.on_their_way:
                assert isinstance(op := node.op, ops.Collective)
                op = replace(op, label=f"{op.label} for the backward pass")
                shards = list(map(self.primals.value, node.operands))
                self.builder.location = node.location
                self.on_their_way[node] = collectives.added(self.builder, op, shards, op.shapes)
        node = self.gathers.pop()
        self.primals.reacquire(node.results, self.on_their_way.pop(node))

    def checkpoint(self, node: Node, body: Graph) -> None:
        cotangents = [
            (k, self.gradients.pop(x)) for k, x in enumerate(node.results) if x in self.gradients
        ]
        if not cotangents and not communicates(node):
            return
        sizes = {
            variable: self.primals.size(Affine.of(variable)) for variable in body.free_variables
        }
        again = [self.builder.add(ops.Again(), self.primals.value(x)) for x in node.operands]
        inner = Builder(node.location)
        cloner = Cloner(sizes=dict(sizes), keeps_checks=False, keeps_effects=False)  # type: ignore[arg-type]
        outputs = cloner.inline(inner, body, again)
        graph = subgraph(body.name, again, inner.nodes, list(outputs), node.location)
        wanted = [copy for copy, x in zip(again, node.operands) if x in self.varied]
        found = pull_back(self.builder, graph, wanted, [(outputs[k], g) for k, g in cotangents])
        for copy, x in zip(again, node.operands):
            self.add(x, Term(self.builder, found[copy]) if copy in found else None)


def _through_product(g: Term, other: Term, position: int, shape: Shape) -> Term:
    def turned(x: Term) -> Term:
        rank = len(x.shape)
        return x.transpose([*range(rank - 2), rank - 1, rank - 2])

    g = g.astype(other.dtype)
    if position == 1 and len(shape) == 2 < len(g.shape):  # one product sums over the batch too
        g, other = (x.reshape((product(x.shape[:-1]), x.shape[-1])) for x in (g, other))
    pair = (g, turned(other)) if position == 0 else (turned(other), g)
    return g.emit(ops.Matmul(other.dtype), *pair)


def _is_last(extents: Shape, shape: Shape, indices: list[Term]) -> Term:
    """Of the values that are stored at one place, only the last has any effect."""
    emit = indices[0].emit
    order = emit(ops.Iota(product(shape))).reshape(shape)
    latest = emit(ops.Scatter((), None), emit(ops.Empty(INT64, extents)), order, *indices)
    return emit(ops.Gather(), latest, *indices).equals(order)


class _Blocks:
    """The reverse of a branch is a branch, and that of a loop is a loop that counts down."""

    def __init__(self, outer: Sweep, node: Node) -> None:
        assert isinstance(node.op, ops.Cond | ops.Loop)
        self.outer, self.node, self.op = outer, node, node.op
        sources = outer.flows.sources(node)
        self.given = [k for k, result in enumerate(node.results) if result in outer.gradients]
        reached = sorted(set().union(*(sources[k] for k in self.given)))
        if communicates(node):  # gradients come from the other ranks too
            reached = list(range(len(node.operands)))
        carries = node.op.carries if isinstance(node.op, ops.Loop) else 0
        if carries:
            self.given = [k for k in reached if k < carries and node.results[k] in outer.varied]
        self.is_needed = bool(self.given) or communicates(node)
        self.summed = [k for k in reached if k >= carries and node.operands[k] in outer.varied]
        # Only what is needed in here, or has been put back this far, is put back further.
        needed = (
            pair
            for pair in updated_operands(node).items()
            if self.is_needed or node.results[pair[0]] in outer.primals.now
        )
        self.updated = dict(needed)

    def reverse(self) -> None:
        outer, node = self.outer, self.node
        if not self.is_needed and not self.updated:
            return
        cotangents = [outer.so_far(node.results[k]).value for k in self.given]
        sums = [outer.gradients.pop(node.operands[k], None) for k in self.summed]
        states = [outer.primals.value(node.results[k]) for k in self.updated]
        if isinstance(self.op, ops.Loop):
            results = self.loop(cotangents, sums, states)
            receivers = self.given + self.summed
        else:
            sides = (lambda b, k=k: self.side(b, k, cotangents, sums, states) for k in range(2))
            results = branch(outer.builder, outer.primals.value(node.operands[0]), *sides)
            receivers = self.summed
        for k, result in zip(receivers, results):
            shape = outer.primals.shape(node.operands[k].shape)
            outer.add(node.operands[k], retyped(Term(outer.builder, result), shape))
        for (k, j), state in zip(self.updated.items(), results[len(receivers) :]):
            outer.primals.restore(node.operands[j], state, node.results[k])

    def side(self, builder: Builder, which: int, *given: Sequence[Value | None]) -> Values:
        block = Block(self.outer.primals, self.node, which)
        block.builder = builder
        return self.block(block, self.summed, *given)

    def loop(self, cotangents: Values, sums: Sequence[Value | None], states: Values) -> Values:
        outer, node = self.outer, self.node
        block = Turns(outer.primals, node)
        started = [x or outer.zeros(node.operands[k]).value for k, x in zip(self.summed, sums)]
        cuts = len(cotangents), len(cotangents) + len(sums)

        def turn(builder: Builder, index: Affine, carries: Values) -> Values:
            block.enter(builder, index)
            parts = carries[: cuts[0]], carries[cuts[0] : cuts[1]], carries[cuts[1] :]
            return self.block(block, self.given + self.summed, *parts)

        shapes = (zip(node.operands[k].shape, node.results[k].shape) for k in self.given)
        varying = [
            (k, axis)
            for k, pairs in enumerate(shapes)
            for axis, (m, n) in enumerate(pairs)
            if m != n
        ]
        return repeat(outer.builder, block.count, [*cotangents, *started, *states], turn, varying)

    def block(self, block: Block, receivers: list[int], *given: Sequence[Value | None]) -> Values:
        """The gradients of these operands after one run of the block, and the arrays before it."""
        (cotangents, sums, states), graph, flows = given, block.graph, self.outer.flows
        sweep = Sweep(block, flows, flows.varied_inputs(self.node, graph, self.outer.varied))
        outputs, shift = self.op.yielded(graph), len(graph.inputs) - len(self.node.operands)
        sweep.gradients = {graph.inputs[k + shift]: x for k, x in zip(self.summed, sums) if x}
        for k, g in zip(self.given, filter(None, cotangents)):
            sweep.add(outputs[k], retyped(Term(block.builder, g), block.shape(outputs[k].shape)))
        block.now = dict(zip((outputs[k] for k in self.updated), filter(None, states)))
        sweep.run()
        gradients = [sweep.so_far(graph.inputs[k + shift]).value for k in receivers]
        return [*gradients, *(block.value(graph.inputs[j + shift]) for j in self.updated.values())]
