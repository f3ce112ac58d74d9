"""Checks that a graph is well formed. It runs after every stage."""

from __future__ import annotations

from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.ops import Commit, Control
from refcomp.ir.ops.calls import targets
from refcomp.ir.ops.control import values_used
from refcomp.shapes.affine import Variable, variables


class InvalidGraph(AssertionError):
    """A stage of the compiler broke one of the IR's rules."""


def verify(graph: Graph, *, functional: bool = True) -> None:
    """Each value and variable is defined once and before use, with the type that its op infers."""
    if problem := _graph_problem(graph, set(), functional):
        raise InvalidGraph(f"{problem}\n{graph}")
    shapes = [value.shape for value in graph.inputs + graph.outputs]
    if shapes != [layout.shape for layout in graph.input_layouts + graph.output_layouts]:
        raise InvalidGraph(f"the layouts do not fit the inputs and outputs\n{graph}")


def _graph_problem(graph: Graph, outer: set[Variable | None], functional: bool) -> str | None:
    defined, bound = set(graph.inputs), outer | {value.variable for value in graph.inputs}
    if not variables(*(size for value in graph.inputs for size in value.shape)) <= bound:
        return f"an input of {graph.name} has a size that is not defined"
    for node in graph.nodes:
        if len(bound) > 1 and not node.variables <= bound:
            return f"{node.op.name} at {node.location} uses a variable outside its scope"
        if problem := _problem(node, defined, graph, functional):
            return f"{node.op.name} at {node.location} {problem}"
        for inner in node.op.subgraphs:
            if problem := _graph_problem(inner, bound, functional):
                return problem
        defined.update(node.results)
        bound.update(result.variable for result in node.results)
        if isinstance(node.op, Commit):
            defined.discard(node.operands[0])  # its memory now holds something else
    return None if defined.issuperset(graph.outputs) else "an output is never defined"


def _problem(node: Node, defined: set[Value], graph: Graph, functional: bool) -> str | None:
    if not defined.issuperset(values_used(node)):
        return "uses a value before its definition"
    if not defined.isdisjoint(node.results):
        return "defines a value again"
    if functional and targets(node):
        return "writes to memory after functionalization"
    if isinstance(node.op, Commit) and node.operands[0] not in graph.inputs:
        return "does not write to an input"
    try:
        if isinstance(node.op, Control):
            node.op.assert_fits(node.operands, node.results)
            return None
        inferred = node.op.infer(*(operand.type for operand in node.operands))
    except AssertionError:
        return "has operands of the wrong types"
    expected = [(inferred.dtype, inferred.shape)] if inferred else []
    if expected != [(result.dtype, result.shape) for result in node.results]:
        return f"should give {inferred}"
    return None


def verify_block(graph: Graph) -> None:
    """The same for a functional graph that will be inlined where its free variables are bound."""
    if problem := _graph_problem(graph, {None, *graph.free_variables}, functional=True):
        raise InvalidGraph(f"{problem}\n{graph}")
