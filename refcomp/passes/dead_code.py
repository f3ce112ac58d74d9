"""Dead-code removal."""

from __future__ import annotations

from dataclasses import replace

from refcomp.ir.graph import Graph


def remove_dead_nodes(graph: Graph) -> Graph:
    """Afterwards each node has an effect, or leads to one or to an output."""
    needed = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if node.op.has_effect or needed.intersection(node.results):
            needed.update(node.operands)
            nodes.append(node)
    return replace(graph, nodes=tuple(reversed(nodes)))
