"""For each value, the order of axes in which to loop over it and to store it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Broadcast, view_layout
from refcomp.shapes.guesses import typical_count


@dataclass(frozen=True)
class Footing:
    """How a value relates to the memory that it is computed from."""

    layout: Layout  # only the order of the strides matters
    footprint: int  # the elements of the largest array in memory that it reads


class MemoryOrder(dict[Value, Footing]):
    """Follows the inputs' strides through the graph. Any order is right; a poor one is slow."""

    def __init__(self, graph: Graph) -> None:
        for value, layout in zip(graph.inputs, graph.input_layouts):
            self[value] = Footing(layout, typical_count(value.shape))

    def visit(self, node: Node) -> None:
        if not node.results:
            return
        if isinstance(node.op, ops.Control):
            for x, axes in zip(node.results, self._result_orders(node, node.op)):
                self[x] = Footing(Layout.dense(x.shape, axes), typical_count(x.shape))
            return
        result, operands = node.result, [self[operand] for operand in node.operands]
        order, footprint = None, typical_count(result.shape)
        match node.op:
            case ops.View(steps):
                layout = view_layout(operands[0].layout, steps) or Layout.dense(result.shape)
                self[result] = Footing(layout, min(operands[0].footprint, footprint))
                return
            case ops.Pointwise():
                layouts = [Broadcast(result.shape).layout(each.layout) for each in operands]
                order = max(layouts, key=_stored_elements).order
                footprint = max(each.footprint for each in operands)
            case ops.Update() | ops.Scatter() | ops.Accumulate() | ops.AssociativeScan():
                order = operands[0].layout.order
            case ops.Reduce() | ops.SquaredDeviations() | ops.ArgReduce():
                kept = [
                    a for a in range(len(node.operands[0].shape)) if a not in reduced_axes(node)
                ]
                order = tuple(kept.index(a) for a in operands[0].layout.order if a in kept)
        self[result] = Footing(Layout.dense(result.shape, order), footprint)

    def _result_orders(self, node: Node, op: ops.Control) -> list[tuple[int, ...]]:
        if isinstance(op, ops.Opaque):
            updated = {later: self[x].layout.order for x, later in op.updates(node)}
            return [updated.get(x, tuple(range(len(x.shape)))) for x in node.results]
        if isinstance(op, ops.Loop):
            return [self[operand].layout.order for operand in node.operands[: op.carries]]
        sides = []
        for branch in op.subgraphs:
            orders = memory_order(self.with_input_layouts(node, branch))
            sides.append([orders[output].layout.order for output in branch.outputs])
        return [max(orders) for orders in zip(*sides)]  # C order is the least, and the default

    def with_input_layouts(self, node: Node, graph: Graph) -> Graph:
        """One of the node's subgraphs, with its inputs laid out like the operands."""
        assert isinstance(node.op, ops.Control)
        orders = {
            to: self[given].layout.order for given, to in node.op.passed(node.operands, graph)
        }
        layouts = tuple(Layout.dense(value.shape, orders.get(value)) for value in graph.inputs)
        return replace(graph, input_layouts=layouts)


def memory_order(graph: Graph) -> MemoryOrder:
    orders = MemoryOrder(graph)
    for node in graph.nodes:
        orders.visit(node)
    return orders


def reduced_axes(node: Node) -> tuple[int, ...]:
    assert isinstance(node.op, ops.Reduce | ops.SquaredDeviations | ops.ArgReduce)
    return (node.op.axis,) if isinstance(node.op, ops.ArgReduce) else node.op.axes


def _stored_elements(layout: Layout) -> int:
    return typical_count(n for n, stride in zip(layout.shape, layout.strides) if stride)
