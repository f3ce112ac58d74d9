"""Moves the test of a `while` loop from the start of a turn to the end of the turn before.

As traced, a turn is a branch on the test. On a GPU that is a second decision in every turn.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Value, map_subgraphs
from refcomp.ir.ops.control import always_goes_on
from refcomp.ir.terms import Term
from refcomp.ir.types import INT64, Kind, Type
from refcomp.passes.dead_code import remove_dead_nodes
from refcomp.passes.simplify import simplify
from refcomp.shapes.affine import Affine, Size, Variable

_ENDLESS = 2**62


def rotate_loops(graph: Graph) -> Graph:
    """Afterwards no loop that has only one way out starts its turns by deciding to take it."""
    graph = map_subgraphs(graph, rotate_loops)
    if not any(isinstance(node.op, ops.Loop) for node in graph.nodes):
        return graph
    used: set[object] = {*graph.outputs}
    for node in graph.nodes:
        used.update(node.operands, node.variables)
    builder = Builder(graph.location)
    for node in graph.nodes:
        builder.location = node.location
        is_while = isinstance(node.op, ops.Loop) and node.op.stop is None
        builder.nodes.append(is_while and _rotated(builder, node, used) or node)
    return replace(graph, nodes=tuple(builder.nodes))


def _rotated(builder: Builder, node: Node, used: Collection[object]) -> Node | None:
    assert isinstance(loop := node.op, ops.Loop)
    body, count = loop.body, loop.carries
    branches = [k for k, each in enumerate(body.nodes) if isinstance(each.op, ops.Cond)]
    if not branches or any(x.shape != y.shape for x, y in zip(node.operands, node.results)):
        return None
    before, branch = body.nodes[: branches[-1]], body.nodes[branches[-1]]
    test = replace(body, nodes=before, outputs=branch.operands[:1])
    if test.has_effect or not _is_only_for_the_test(body, before, branch):
        return None
    staying, leaving = (_through(body, branches[-1], arm) for arm in branch.op.subgraphs)
    wanted = [k for k, x in enumerate(node.results, 1) if x in used or x.variable in used]
    if not always_goes_on(staying) or not _only_leaves(leaving, wanted):
        return None

    inner = Builder(node.location)
    inner.nodes += staying.nodes
    index, others = staying.inputs[0], staying.inputs[1 + count :]
    assert index.variable
    following = inner.add(ops.SizeOf(Affine.of(index.variable) + 1))
    (again,) = _inline(inner, test, [following, *staying.outputs[1:], *others])
    body = replace(staying, nodes=tuple(inner.nodes), outputs=(again, *staying.outputs[1:]))

    (first,) = _inline(builder, test, [builder.add(ops.SizeOf(loop.start)), *node.operands])
    runs = _bind(builder, Term(builder, first).astype(INT64).value, Variable("runs", 0, 1))
    return replace(node, op=ops.Loop(body, loop.start, loop.start + runs * _ENDLESS))


def _is_only_for_the_test(body: Graph, before: Sequence[Node], branch: Node) -> bool:
    """Whether the turn would repeat no work on arrays, and the branch settles no array's size."""
    unknown = Value(branch.operands[0].type)
    blind = replace(branch, operands=(unknown, *branch.operands[1:]))
    rest = remove_dead_nodes(
        replace(body, nodes=tuple(blind if x is branch else x for x in body.nodes))
    )
    costly = {
        result
        for node in before
        if not isinstance(node.op, ops.View) and any(x.shape for x in node.operands)
        for result in node.results
    }
    sized = any(
        x.shape != y.shape
        for arm in branch.op.subgraphs
        for x, y in zip(arm.outputs, branch.results)
    )
    return not sized and costly.isdisjoint(x for node in rest.nodes for x in node.results)


def _through(body: Graph, position: int, arm: Graph) -> Graph:
    """The body, for a turn in which the branch at `position` takes this arm."""
    builder, cloner, branch = Builder(body.location), Cloner(), body.nodes[position]
    inputs = cloner.define(body.inputs)
    builder.nodes += cloner.nodes(body.nodes[:position])
    outputs = _inline(builder, arm, cloner.get(branch.operands[1:]), cloner)
    _assign(builder, cloner, branch.results, outputs)
    builder.nodes += map(_with_constant, cloner.nodes(body.nodes[position + 1 :]))
    outputs = cloner.get(body.outputs)
    return simplify(replace(body, inputs=inputs, nodes=tuple(builder.nodes), outputs=outputs))


def _only_leaves(turn: Graph, wanted: Sequence[int]) -> bool:
    """Whether the turn ends the loop, and changes none of the wanted carries."""
    makers = {result: node.op for node in turn.nodes for result in node.results}

    def is_kept(carry: Value, output: Value) -> bool:
        by_size = carry.variable and makers.get(output) == ops.SizeOf(Affine.of(carry.variable))
        return output is carry or bool(by_size)

    ends = makers.get(turn.outputs[0]) == ops.Constant.of(False)
    return (
        ends
        and not turn.has_effect
        and all(is_kept(turn.inputs[k], turn.outputs[k]) for k in wanted)
    )


def _inline(
    builder: Builder, graph: Graph, operands: Sequence[Value], cloner: Cloner | None = None
) -> tuple[Value, ...]:
    cloner = cloner or Cloner()
    _assign(builder, cloner, graph.inputs, operands)
    builder.nodes += map(_with_constant, cloner.nodes(graph.nodes))
    return cloner.get(graph.outputs)


def _assign(
    builder: Builder, cloner: Cloner, names: Sequence[Value], values: Sequence[Value]
) -> None:
    makers = {result: node.op for node in builder.nodes for result in node.results}
    for name, value in zip(names, values, strict=True):
        cloner.values[name] = value
        if old := name.variable:
            match makers.get(value):
                case ops.Constant() as constant:
                    cloner.sizes[old] = int(constant.array)
                case ops.SizeOf(size):
                    cloner.sizes[old] = size
                case _:
                    new = old.twin(cloner.size(old.low), cloner.size(old.high))
                    cloner.sizes[old] = _bind(builder, value, new)


def _bind(builder: Builder, value: Value, variable: Variable) -> Size:
    result = Value(Type(INT64, (), Kind.PYTHON), variable=variable)
    builder.nodes.append(Node(ops.Bind(), (value,), (result,), builder.location))
    return Affine.of(variable)


def _with_constant(node: Node) -> Node:
    """A size that has become a number can be folded."""
    if isinstance(node.op, ops.SizeOf) and isinstance(node.op.size, int):
        return replace(node, op=ops.Constant.of(node.op.size, INT64))
    return node
