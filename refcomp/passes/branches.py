"""Turns small branches into selections."""

from __future__ import annotations

from dataclasses import replace

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value

_MAX_NODES = 16  # in each branch: about what a mispredicted jump costs


def select_instead_of_branching(graph: Graph) -> Graph:
    """Afterwards no branch is left that only computes a few scalars from scalars.

    Both sides are computed. That fuses with its neighbours, and a GPU does not wait for the host.
    """
    if not any(map(_is_small_branch, graph.nodes)):
        return graph
    builder = Builder(graph.location)
    for node in graph.nodes:
        builder.location = node.location
        if not _is_small_branch(node):
            builder.nodes.append(node)
            continue
        sides = [_inlined(builder, branch, node.operands[1:]) for branch in node.op.subgraphs]
        for result, *choices in zip(node.results, *sides):
            chosen = builder.add(ops.Select(), node.operands[0], *choices)
            op = ops.Bind() if result.variable else ops.Copy()
            builder.nodes.append(Node(op, (chosen,), (result,), node.location))
    return replace(graph, nodes=tuple(builder.nodes))


def _is_small_branch(node: Node) -> bool:
    if not isinstance(node.op, ops.Cond) or any(x.shape for x in node.operands + node.results):
        return False
    return all(
        len(branch.nodes) <= _MAX_NODES and all(map(_is_safe_anywhere, branch.nodes))
        for branch in node.op.subgraphs
    )


def _is_safe_anywhere(node: Node) -> bool:
    """Not a view or a gather, whose index may be in range only in its own branch."""
    return isinstance(node.op, ops.Pointwise | ops.Constant | ops.SizeOf) and not node.result.shape


def _inlined(builder: Builder, branch: Graph, operands: tuple[Value, ...]) -> list[Value]:
    known = dict(zip(branch.inputs, operands))
    for node in branch.nodes:
        known[node.result] = builder.add(node.op, *(known[x] for x in node.operands))
    return [known[output] for output in branch.outputs]
