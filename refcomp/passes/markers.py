"""Takes out the ops that only say how to differentiate."""

from __future__ import annotations

from dataclasses import replace

from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Op, all_nodes, map_subgraphs, rewrite
from refcomp.passes.simplify import join_views


def _is_marker(op: Op) -> bool:
    is_plain = isinstance(op, ops.StopGradient | ops.OnGrad | ops.Checkpoint | ops.Residence)
    return is_plain or (isinstance(op, ops.Call) and op.callee.is_marker)


def remove_markers(graph: Graph) -> Graph:
    """Afterwards a marker is a plain copy, and a checkpoint is inlined. Only `Again` is left."""
    if not any(_is_marker(node.op) for node in all_nodes(graph.nodes)):
        return graph
    builder = Builder(graph.location)
    for node in map_subgraphs(graph, remove_markers).nodes:
        if not _is_marker(node.op):
            builder.nodes.append(node)
            continue
        given, results = node.operands, node.results
        if isinstance(node.op, ops.Call):
            given, results = given[len(given) - len(results) + 1 :], results[1:]
        if isinstance(node.op, ops.Checkpoint):
            given = Cloner().inline(builder, node.op.body, given)
        builder.nodes += [
            Node(ops.Copy(), (x,), (y,), node.location) for x, y in zip(given, results)
        ]
    return replace(graph, nodes=tuple(builder.nodes))


def remove_barriers(graph: Graph) -> Graph:
    """Afterwards there is no `Again`, so equal nodes must not be merged any more."""
    if not any(isinstance(node.op, ops.Again) for node in all_nodes(graph.nodes)):
        return graph
    graph = map_subgraphs(graph, remove_barriers)
    return join_views(
        rewrite(graph, lambda _, n: n.operands[0] if isinstance(n.op, ops.Again) else None)
    )
