"""Common-subexpression elimination."""

from __future__ import annotations

from dataclasses import replace

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Op, Value, rewrite


def merge_equal_nodes(graph: Graph) -> Graph:
    """Afterwards no two pure nodes apply the same op to the same operands.

    This shares values, never memory: the schedule gives each output a buffer of its own.
    """
    first: dict[tuple[Op, tuple[Value, ...]], Value] = {}

    def rule(builder: Builder, node: Node) -> Value | None:
        if node.op.has_effect or node.op.subgraphs or isinstance(node.op, ops.Opaque):
            return None
        earlier = first.setdefault((node.op, node.operands), node.result)
        return None if earlier is node.result else earlier

    return rewrite(graph, rule)


def remove_repeated_checks(graph: Graph) -> Graph:
    """One that has passed would pass again, and on a GPU each makes the host wait."""
    checks = [node for node in graph.nodes if type(node.op) is ops.Check]
    firsts = {(node.op, node.operands): node for node in reversed(checks)}
    repeated = set(map(id, checks)).difference(map(id, firsts.values()))
    nodes = (node for node in graph.nodes if id(node) not in repeated)
    return replace(graph, nodes=tuple(nodes)) if repeated else graph
