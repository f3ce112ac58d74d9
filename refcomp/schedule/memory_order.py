"""For each value, the order of axes in which to loop over it and to store it."""

from __future__ import annotations

from dataclasses import dataclass

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Broadcast, view_layout


@dataclass(frozen=True)
class Footing:
    """How a value relates to the memory that it is computed from."""

    layout: Layout  # only the order of the strides matters
    footprint: int  # the elements of the largest array in memory that it reads


class MemoryOrder(dict[Value, Footing]):
    """Follows the inputs' strides through the graph. Any order is right; a poor one is slow."""

    def __init__(self, graph: Graph) -> None:
        for value, layout in zip(graph.inputs, graph.input_layouts):
            self[value] = Footing(layout, value.size)

    def visit(self, node: Node) -> None:
        if not node.results:
            return
        result, operands = node.result, [self[operand] for operand in node.operands]
        order, footprint = None, result.size
        match node.op:
            case ops.View(steps):
                layout = view_layout(operands[0].layout, steps) or Layout.dense(result.shape)
                self[result] = Footing(layout, min(operands[0].footprint, result.size))
                return
            case ops.Pointwise():
                layouts = [Broadcast(result.shape).layout(each.layout) for each in operands]
                order = max(layouts, key=_stored_elements).order
                footprint = max(each.footprint for each in operands)
            case ops.Update() | ops.Scatter() | ops.Accumulate():
                order = operands[0].layout.order
            case ops.Reduce() | ops.SquaredDeviations() | ops.ArgReduce():
                kept = [
                    a for a in range(len(node.operands[0].shape)) if a not in reduced_axes(node)
                ]
                order = tuple(kept.index(a) for a in operands[0].layout.order if a in kept)
        self[result] = Footing(Layout.dense(result.shape, order), footprint)


def memory_order(graph: Graph) -> MemoryOrder:
    orders = MemoryOrder(graph)
    for node in graph.nodes:
        orders.visit(node)
    return orders


def reduced_axes(node: Node) -> tuple[int, ...]:
    assert isinstance(node.op, ops.Reduce | ops.SquaredDeviations | ops.ArgReduce)
    return (node.op.axis,) if isinstance(node.op, ops.ArgReduce) else node.op.axes


def _stored_elements(layout: Layout) -> int:
    return Layout(tuple(n for n, stride in zip(layout.shape, layout.strides) if stride), ()).size
