"""Which values a derivative flows through.

Leaving the others out is not only faster. A zero gradient that went through `sqrt(0)` would be NaN.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Op, Value
from refcomp.ir.ops.collectives import communicates
from refcomp.ir.types import is_inexact
from refcomp.transforms.derivatives import is_flat


class Flows:
    def __init__(self) -> None:
        self._known: dict[Op, list[set[int]]] = {}

    def sources(self, node: Node) -> list[set[int]]:
        """For each result, the positions of the operands that its derivative depends on."""
        if isinstance(node.op, ops.Collective):
            return [{k} if is_inexact(x.dtype) else set() for k, x in enumerate(node.results)]
        if isinstance(node.op, ops.Opaque):
            floats = {k for k, operand in enumerate(node.operands) if is_inexact(operand.dtype)}
            return [floats if is_inexact(result.dtype) else set() for result in node.results]
        if isinstance(node.op, ops.Control):
            if node.op not in self._known:
                self._known[node.op] = self._through_subgraphs(node, node.op)
            return self._known[node.op]
        if not node.results or not is_inexact(node.result.dtype) or is_flat(node):
            return [set() for _ in node.results]
        operands = node.operands[:1] if isinstance(node.op, ops.Hook) else node.operands
        return [{k for k, operand in enumerate(operands) if is_inexact(operand.dtype)}]

    def _through_subgraphs(self, node: Node, op: ops.Control) -> list[set[int]]:
        found: list[set[int]] = [set() for _ in node.results]
        for graph in op.subgraphs:
            shift = len(node.operands) - len(graph.inputs)
            reach = {x: {k + shift} for k, x in enumerate(graph.inputs) if is_inexact(x.dtype)}
            for inner in graph.nodes:
                for result, positions in zip(inner.results, self.sources(inner)):
                    reach[result] = set().union(
                        *(reach.get(inner.operands[k], ()) for k in positions)
                    )
            for positions, output in zip(found, op.yielded(graph)):
                positions |= reach.get(output, set())
        for k, positions in enumerate(found) if isinstance(op, ops.Loop) else ():
            positions |= {k} if is_inexact(node.results[k].dtype) else set()  # there may be no turn
            while more := set().union(*(found[j] for j in positions if j < len(found))) - positions:
                positions |= more
        return found

    def varied(self, graph: Graph, inputs: Iterable[Value]) -> set[Value]:
        """The values that change, smoothly, with these inputs, or may with another rank's."""
        found = set(inputs)
        for node in graph.nodes:
            if communicates(node) and not getattr(node.op, "is_of_parameters", False):
                found.update(x for x in node.results if is_inexact(x.dtype))
            for result, positions in zip(node.results, self.sources(node)):
                if any(node.operands[k] in found for k in positions):
                    found.add(result)
        return found

    def varied_inputs(self, node: Node, graph: Graph, varied: Collection[Value]) -> set[Value]:
        """Those of a subgraph of the node, in any turn."""
        assert isinstance(node.op, ops.Control)
        found = {to for given, to in node.op.passed(node.operands, graph) if given in varied}
        if isinstance(node.op, ops.Loop):
            found.update(
                to for to, result in zip(graph.inputs[1:], node.results) if result in varied
            )
        return found
