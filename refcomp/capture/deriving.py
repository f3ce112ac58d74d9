"""The derivatives of a graph, from the cache if it has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from refcomp.capture.op_rules import rules_traced_by
from refcomp.events import stage
from refcomp.ir.graph import Graph, all_nodes
from refcomp.passes.simplify import simplify
from refcomp.transforms.jvp import jvp
from refcomp.transforms.partition import Partition, partition
from refcomp.transforms.solvers import Budget
from refcomp.transforms.vjp import joint_graph

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

T = TypeVar("T")


def partitioned(
    tracer: Tracer, graph: Graph, inputs: int, outputs: Sequence[int], budget: Budget
) -> Partition:
    """For the gradients of so many of the first inputs."""

    def derive() -> Partition:
        with stage("differentiate"):
            joint = simplify(joint_graph(graph, range(inputs), outputs), speculates=False)
        with stage("partition"):
            return partition(joint, graph, budget)

    if budget.key is None:
        tracer.strategy.unkeyed = "its activation_memory_budget_solver has no `cache_key`"
    # A solver of the user's sees the names, which a key otherwise leaves out.
    made = (x for node in all_nodes(graph.nodes) for x in node.results)
    names = [x.name for x in (*graph.inputs, *made)] if callable(budget.solver) else []
    settings = "vjp", inputs, outputs, budget.key, names
    # Whether a budget is met depends on the sizes. Without one, only the speed does.
    return _cached(tracer, graph, settings, derive, budget.fraction < 1)


def with_tangents(tracer: Tracer, graph: Graph, inputs: int, outputs: Sequence[int]) -> Graph:
    derive = stage("differentiate")(lambda: jvp(graph, range(inputs), outputs))
    return _cached(tracer, graph, ("jvp", inputs, outputs), derive, False)


def _cached(
    tracer: Tracer, graph: Graph, settings: Any, derive: Callable[[], T], with_sizes: bool
) -> T:
    def run() -> tuple[T, str | None]:
        with rules_traced_by(tracer) as asked:
            found = derive()
        return found, f"the rule of {asked[0]} is traced for it" if asked else None

    if tracer.strategy.unkeyed or not (remembered := tracer.strategy.remembered):
        return run()[0]
    return remembered(graph.name, (graph, settings), run, with_sizes)  # type: ignore[no-any-return]
