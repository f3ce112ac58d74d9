"""Dead-code removal."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.shapes.affine import Variable, variables

T = TypeVar("T")
Needed = set[Value | Variable | None]


def remove_dead_nodes(graph: Graph) -> Graph:
    """Afterwards each node has an effect, or leads to one or to an output, perhaps as a size.

    The same goes for each operand and result of a branch or a loop.
    """
    defined = [*graph.inputs, *(result for node in graph.nodes for result in node.results)]
    return _swept(graph, any(value.variable for value in defined))[0]


def _swept(graph: Graph, has_variables: bool = True) -> tuple[Graph, set[int]]:
    """The graph, and the positions of the inputs that it needs."""
    needed: Needed = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        wanted = _among(node.results, needed)
        if wanted or node.op.has_effect:
            if isinstance(node.op, ops.Cond):
                node = _pruned_cond(node, node.op, wanted)
            elif isinstance(node.op, ops.Loop):
                node = _pruned_loop(node, node.op, wanted)
            needed.update(node.operands, node.variables if has_variables else ())
            nodes.append(node)
    return replace(graph, nodes=tuple(reversed(nodes))), _among(graph.inputs, needed)


def _among(values: Sequence[Value], needed: Needed) -> set[int]:
    """The positions of the needed values, and of those that define their sizes."""
    found = {k for k, x in enumerate(values) if x in needed or x.variable in needed}
    if len(values) > 1:
        sizes = variables(*(size for k in found for size in values[k].shape))
        found.update(k for k, x in enumerate(values) if x.variable in sizes)
    return found


def _only(items: Sequence[T], positions: Collection[int]) -> tuple[T, ...]:
    return tuple(items[k] for k in sorted(positions))


def _pruned_cond(node: Node, op: ops.Cond, wanted: set[int]) -> Node:
    swept = [_swept(replace(each, outputs=_only(each.outputs, wanted))) for each in op.subgraphs]
    used = swept[0][1] | swept[1][1]
    branches = (replace(each, inputs=_only(each.inputs, used)) for each, _ in swept)
    operands = (node.operands[0], *_only(node.operands[1:], used))
    return Node(op.with_subgraphs(*branches), operands, _only(node.results, wanted), node.location)


def _pruned_loop(node: Node, op: ops.Loop, wanted: set[int]) -> Node:
    """A carry is needed after the loop, or by the next turn of one that is needed."""
    while True:
        outputs = (op.body.outputs[0], *_only(op.body.outputs[1:], wanted))
        body, inputs = _swept(replace(op.body, outputs=outputs))
        used = {k - 1 for k in inputs if k} | wanted
        carried = _among(node.results, {node.results[k] for k in used if k < op.carries})
        if carried == wanted:
            break
        wanted = carried
    body = replace(body, inputs=(body.inputs[0], *_only(body.inputs[1:], used)))
    operands, results = _only(node.operands, used), _only(node.results, wanted)
    return Node(op.with_subgraphs(body), operands, results, node.location)
