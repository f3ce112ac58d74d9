"""The clean-up passes in their order. None of them does algebra on floats."""

from __future__ import annotations

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, rewrite
from refcomp.ir.steps import Steps, extend
from refcomp.ir.terms import Term
from refcomp.passes.common_subexpressions import merge_equal_nodes
from refcomp.passes.constant_folding import fold_constants
from refcomp.passes.dead_code import remove_dead_nodes


def simplify(graph: Graph) -> Graph:
    for stage in (
        remove_dead_nodes,
        fold_constants,
        join_views,
        merge_equal_nodes,
        remove_dead_nodes,
    ):
        graph = stage(graph)
    return graph


def join_views(graph: Graph) -> Graph:
    """Afterwards the operand of a view is never a view."""
    views: dict[Value, tuple[Value, Steps]] = {}

    def rule(builder: Builder, node: Node) -> Value | None:
        if not isinstance(node.op, ops.View):
            return None
        base, steps = views.get(node.operands[0], (node.operands[0], ()))
        steps = extend(base.shape, steps, node.op.steps)
        result = Term(builder, base).view(*steps).value
        if steps:
            views[result] = (base, steps)
        return result

    return rewrite(graph, rule)
