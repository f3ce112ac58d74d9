"""The clean-up passes in their order. None of them does algebra on floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, map_subgraphs, rewrite
from refcomp.ir.steps import Steps, extend
from refcomp.ir.terms import Term
from refcomp.passes.branches import select_instead_of_branching
from refcomp.passes.common_subexpressions import merge_equal_nodes, remove_repeated_checks
from refcomp.passes.constant_folding import fold_constants
from refcomp.passes.dead_code import remove_dead_nodes
from refcomp.passes.masked_reductions import reduce_under_masks

Pass: TypeAlias = Callable[[Graph], Graph]


def simplify(graph: Graph, speculates: bool = True) -> Graph:
    return run_passes(remove_dead_nodes(graph), clean_up_passes(speculates))


def clean_up_passes(speculates: bool = True) -> list[Pass]:
    """`speculates` allows computing what the program would not. That can make a gradient NaN."""
    return [
        *[select_instead_of_branching] * speculates,
        fold_constants,
        remove_idle_copies,
        join_views,
        merge_equal_nodes,
        remove_repeated_checks,
        *[reduce_under_masks] * speculates,
        remove_dead_nodes,
    ]


def run_passes(graph: Graph, passes: Sequence[Pass]) -> Graph:
    """A subgraph goes through all the passes before the graph around it goes through any."""
    graph = map_subgraphs(graph, lambda inner: run_passes(inner, passes))
    for each in passes:
        graph = each(graph)
    return graph


def base_values(graph: Graph) -> dict[Value, Value]:
    """For each view, the value that it shows, through any views in between."""
    bases: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.View):
            bases[node.result] = bases.get(node.operands[0], node.operands[0])
    return bases


def remove_idle_copies(graph: Graph) -> Graph:
    """Afterwards a copy is left only if it outlives a write to its source, or is written itself.

    Of copies of views of copies, every other one stays, so that no chain of steps grows long.
    """
    if not any(type(node.op) is ops.Copy for node in graph.nodes):
        return graph
    bases, written, needed = base_values(graph), _first_writes(graph), _last_needs(graph)
    idle = set()
    for node in graph.nodes:
        if type(node.op) is ops.Copy:
            source = bases.get(node.operands[0], node.operands[0])
            if node.result in written:
                is_kept = source in written or node.operands[0] in bases
            else:
                is_kept = source in written and written[source] <= needed.get(node.result, -1)
            if not is_kept and source not in idle:
                idle.add(node.result)
    return rewrite(graph, lambda _, node: node.operands[0] if idle & set(node.results) else None)


def _first_writes(graph: Graph) -> dict[Value, int]:
    """For each value whose memory may be written to, the position of the first such node."""
    positions: dict[Value, int] = {}
    for position, node in reversed(list(enumerate(graph.nodes))):
        if isinstance(node.op, ops.Update | ops.Scatter | ops.Commit):
            positions[node.operands[0]] = position
        elif isinstance(node.op, ops.Cond | ops.Loop):
            carries = node.operands[: getattr(node.op, "carries", None)]
            positions.update(dict.fromkeys(carries, position))
        elif isinstance(node.op, ops.Call):
            positions.update({operand: position for operand, _ in node.op.updates(node)})
    return positions


def _last_needs(graph: Graph) -> dict[Value, int]:
    """The last position at which each value may be read, if all that can be fused is fused."""
    positions = dict.fromkeys(graph.outputs, len(graph.nodes))
    for position, node in reversed(list(enumerate(graph.nodes))):
        if not isinstance(node.op, ops.Matmul | ops.Update | ops.Scatter | ops.Control):
            position = max([position, *(positions.get(x, -1) for x in node.results)])
        for operand in node.operands:
            positions[operand] = max(positions.get(operand, -1), position)
    return positions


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
