"""Checks that a graph is well formed. It runs after every stage."""

from __future__ import annotations

from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.ops import Commit, Write, WriteAt


class InvalidGraph(AssertionError):
    """A stage of the compiler broke one of the IR's rules."""


def verify(graph: Graph, *, functional: bool = True) -> None:
    """Each value is defined once and before use, with the type that its op infers."""
    defined = set(graph.inputs)
    for node in graph.nodes:
        if problem := _problem(node, defined, graph, functional):
            raise InvalidGraph(f"{node.op.name} at {node.location} {problem}\n{graph}")
        defined.update(node.results)
        if isinstance(node.op, Commit):
            defined.discard(node.operands[0])  # its memory now holds something else
    if not defined.issuperset(graph.outputs):
        raise InvalidGraph(f"an output is never defined\n{graph}")
    shapes = [value.shape for value in graph.inputs + graph.outputs]
    if shapes != [layout.shape for layout in graph.input_layouts + graph.output_layouts]:
        raise InvalidGraph(f"the layouts do not fit the inputs and outputs\n{graph}")


def _problem(node: Node, defined: set[Value], graph: Graph, functional: bool) -> str | None:
    is_commit = isinstance(node.op, Commit)
    if not defined.issuperset(node.operands[is_commit:]):
        return "uses a value before its definition"
    if not defined.isdisjoint(node.results):
        return "defines a value again"
    if functional and isinstance(node.op, Write | WriteAt):
        return "writes to memory after functionalization"
    if is_commit and node.operands[0] not in graph.inputs:
        return "does not write to an input"
    try:
        inferred = node.op.infer(*(operand.type for operand in node.operands))
    except AssertionError:
        return "has operands of the wrong types"
    expected = [(inferred.dtype, inferred.shape)] if inferred else []
    if expected != [(result.dtype, result.type.shape) for result in node.results]:
        return f"should give {inferred}"
    return None
