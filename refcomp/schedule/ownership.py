"""Reinplacing: adds the few copies after which every update can be a store into its base."""

from __future__ import annotations

from dataclasses import replace

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value
from refcomp.ir.types import Kind
from refcomp.passes.simplify import base_values


def give_ownership(graph: Graph) -> Graph:
    """Afterwards:

    - The base of an update is not read after it, so the result can take over its memory. That
      base is an input only if the update leads to that input's commit.
    - Each output, and each operand of a check, has memory of its own.
    - What a gather or a product reads can be held in memory.

    A program as captured needs no copy for the first rule. It takes a pass that shares values,
    as merging two `np.zeros(n)` does.
    """
    bases = base_values(graph)
    producers = {node.result: node.op for node in graph.nodes if node.results}
    last_read = {bases.get(x, x): node for node in graph.nodes for x in values_read(node)}
    for output in graph.outputs:
        last_read.pop(bases.get(output, output), None)
    committed = _leading_to_commits(graph)
    builder = Builder(graph.location)
    origins: dict[Value, Value] = {}  # where each updated value's memory began

    def copy(value: Value) -> Value:
        result = builder.add(ops.Copy(), value)
        result.name, producers[result] = value.name, ops.Copy()
        return result

    def is_ours(value: Value) -> bool:
        origin = origins.get(value, value)
        return origin in producers and not isinstance(producers[origin], ops.View | ops.Constant)

    def is_by_value(value: Value) -> bool:
        base = bases.get(value, value)
        if base in producers:
            return isinstance(producers[base], ops.Constant) and not base.shape
        return base.type.kind is not Kind.ARRAY

    for node in graph.nodes:
        builder.location, operands = node.location, list(node.operands)
        match node.op:
            case ops.Update() | ops.Scatter():
                base = operands[0]
                may_write = is_ours(base) or committed.get(node.result) is origins.get(base, base)
                if not may_write or last_read.get(base) is not node:
                    operands[0] = base = copy(base)
                origins[node.result] = origins.get(base, base)
            case ops.Check():
                operands = list(map(copy, operands))
            case ops.Gather() if is_by_value(operands[0]):
                operands[0] = copy(operands[0])
            case ops.Matmul():
                operands = [copy(x) if is_by_value(x) else x for x in operands]
        builder.nodes.append(Node(node.op, tuple(operands), node.results, node.location))

    outputs: list[Value] = []
    for output, layout in zip(graph.outputs, graph.output_layouts):
        is_product = isinstance(producers.get(origins.get(output, output)), ops.Matmul)
        fits = is_ours(output) and output not in outputs and (layout.is_dense() or not is_product)
        outputs.append(output if fits else copy(output))
    return replace(graph, nodes=tuple(builder.nodes), outputs=tuple(outputs))


def values_read(node: Node) -> tuple[Value, ...]:
    """A view reads nothing by itself, and a commit only names its input."""
    if isinstance(node.op, ops.View):
        return ()
    return node.operands[1:] if isinstance(node.op, ops.Commit) else node.operands


def _leading_to_commits(graph: Graph) -> dict[Value, Value]:
    """For each value that is committed, or is updated into one that is: the input."""
    targets: dict[Value, Value] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Commit):
            targets[node.operands[1]] = node.operands[0]
        elif isinstance(node.op, ops.Update | ops.Scatter) and node.result in targets:
            targets[node.operands[0]] = targets[node.result]
    return targets
