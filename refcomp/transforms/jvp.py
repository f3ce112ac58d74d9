"""Forward mode: beside each value that varies, its tangent."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Value
from refcomp.ir.ops.collectives import communicates
from refcomp.ir.terms import Term
from refcomp.ir.types import Type, is_inexact, widened
from refcomp.passes.attention import write_out
from refcomp.passes.gathers import remove_releases
from refcomp.transforms import collectives, derivatives
from refcomp.transforms.activity import Flows
from refcomp.transforms.building import filled
from refcomp.transforms.vjp import joint_graph


def jvp(
    graph: Graph, inputs: Collection[int], outputs: Collection[int], flows: Flows | None = None
) -> Graph:
    """A graph that also takes the tangents of these inputs, and gives those of these outputs."""
    graph = write_out(remove_releases(graph))
    forward = _Forward(graph, flows or Flows())
    given = [_tangent_like(graph.inputs[k]) for k in inputs]
    forward.tangents.update(zip((graph.inputs[k] for k in inputs), given))
    for node in graph.nodes:
        forward.visit(node)
    results = [forward.tangent(graph.outputs[k]).value for k in outputs]
    nodes = tuple(forward.builder.nodes)
    return replace(
        graph, inputs=(*graph.inputs, *given), nodes=nodes, outputs=(*graph.outputs, *results)
    )


def _tangent_like(value: Value) -> Value:
    return Value(Type(value.dtype, value.shape), value.name and f"d_{value.name}")


class _Forward:
    def __init__(self, graph: Graph, flows: Flows) -> None:
        self.builder, self.flows = Builder(graph.location), flows
        self.tangents: dict[Value, Value] = {}
        self.calls: dict[Value, Node] = {}  # that vary, by whether they went well

    def tangent(self, value: Value) -> Term:
        if value in self.tangents:
            return Term(self.builder, self.tangents[value])
        return filled(self.builder, 0, value.dtype, value.shape)

    def visit(self, node: Node) -> None:
        self.builder.location = node.location
        sources = [
            [k for k in sorted(each) if node.operands[k] in self.tangents]
            for each in self.flows.sources(node)
        ]
        if isinstance(node.op, ops.Call | ops.Rethrow):
            self.builder.nodes.append(node)
            if any(sources) and isinstance(node.op, ops.Call) and not node.op.callee.is_checked:
                self.call(node)
            elif any(sources):
                self.calls[node.results[0]] = node
            elif not node.results and node.operands[0] in self.calls:
                self.call(self.calls[node.operands[0]])
            return
        if isinstance(node.op, ops.Collective):
            return self.collective(node, node.op)
        if isinstance(node.op, ops.Control) and communicates(node):
            floats = [k for k, x in enumerate(node.results) if is_inexact(x.dtype)]
            return self.control(node, node.op, floats)
        if isinstance(node.op, ops.Control) and any(sources):
            self.control(node, node.op, [k for k, each in enumerate(sources) if each])
            return
        self.builder.nodes.append(node)
        if any(sources) and (tangent := self.rule(node, sources[0])) is not None:
            self.tangents[node.result] = tangent.broadcast_to(node.result.shape).value

    def collective(self, node: Node, op: ops.Collective) -> None:
        self.builder.nodes.append(node)
        if chosen := collectives.differentiated(node, self.tangents):
            given = [self.tangent(node.operands[k]).value for k in chosen]
            results = [node.results[k] for k in chosen]
            op = collectives.only(op, chosen, "the tangent of")
            found = collectives.added(self.builder, op, given, [x.shape for x in results])
            self.tangents.update(zip(results, found))

    def call(self, node: Node) -> None:
        """The gradient is linear in the cotangent, so the gradient of the rule is the tangent."""
        assert isinstance(node.op, ops.Call)
        outputs = node.op.outputs_among(node.results)
        floats = [x for x in outputs if is_inexact(x.dtype)]
        given = [*node.operands, *outputs]
        given += [filled(self.builder, 0, x.dtype, x.shape).value for x in floats]
        rule = node.op.callee.pullback(node, [x.type for x in given])
        varied = [k for k, operand in enumerate(node.operands) if operand in self.tangents]
        joint = joint_graph(rule, range(len(given) - len(floats), len(given)), varied)
        given += [self.tangents[node.operands[k]] for k in varied]
        found = Cloner(keeps_effects=False).inline(self.builder, joint, given)
        self.tangents.update(zip(floats, found[len(rule.outputs) :]))

    def rule(self, node: Node, varied: list[int]) -> Term | None:
        def primal(k: int) -> Term:
            return Term(self.builder, (*node.operands, node.result)[k])

        op, first = node.op, self.tangent(node.operands[varied[0]])
        indices = [primal(k) for k in range(1, len(node.operands))]
        match op:
            case ops.Pointwise():
                found = (
                    derivatives.pointwise(node, k, self.tangent(node.operands[k]), primal, False)
                    for k in varied
                )
                parts = [part for part in found if part is not None]
                return functools.reduce(operator.add, parts) if parts else None
            case ops.Hook():
                return first
            case ops.View() | ops.Gather() | ops.Accumulate(np.add):
                return first.emit(op, first, *indices)
            case ops.Reduce() | ops.SquaredDeviations():
                weights = derivatives.reduction_weights(op, primal)
                terms = first if weights is None else first * weights
                return (
                    terms.astype(widened(first.dtype)).reduce(np.add, op.axes).astype(first.dtype)
                )
            case ops.Matmul():
                a, b = node.operands
                pairs = [(self.tangent(a), primal(1)), (primal(0), self.tangent(b))]
                return functools.reduce(operator.add, (first.emit(op, *pairs[k]) for k in varied))
            case ops.Update() | ops.Scatter():
                base, values = map(self.tangent, node.operands[:2])
                if isinstance(op, ops.Scatter) and op.combine not in (None, np.add):
                    by_base, by_values = derivatives.scatter_weights(op, primal, indices[1:])
                    op, base, values = (
                        replace(op, combine=np.add),
                        base * by_base,
                        values * by_values,
                    )
                return base.emit(op, base, values, *indices[1:])
            case ops.Accumulate():
                return self.scan(node, derivatives.as_scan(op, node))
            case ops.AssociativeScan():
                return self.scan(node, op)
        raise derivatives.no_derivative(node)

    def scan(self, node: Node, op: ops.AssociativeScan) -> Term:
        """Elements with their tangents combine associatively too."""
        count = len(node.operands)
        floats = [k for k, x in enumerate(node.operands) if is_inexact(x.dtype)]
        both = jvp(op.combine, [*floats, *(k + count for k in floats)], floats, self.flows)
        plain, extra = both.inputs[: 2 * count], both.inputs[2 * count :]
        inputs = (*plain[:count], *extra[: len(floats)], *plain[count:], *extra[len(floats) :])
        op = replace(
            op, combine=replace(both, inputs=inputs), output=count + floats.index(op.output)
        )
        tangents = (self.tangent(node.operands[k]).value for k in floats)
        return Term(self.builder, self.builder.add(op, *node.operands, *tangents))

    def control(self, node: Node, op: ops.Control, varied: list[int]) -> None:
        carries = op.carries if isinstance(op, ops.Loop) else 0
        carried = varied if carries else []
        others = [k for k, x in enumerate(node.operands) if k >= carries and x in self.tangents]
        shift = len(op.subgraphs[0].inputs) - len(node.operands)
        wanted = [k + isinstance(op, ops.Loop) for k in varied]
        graphs = [
            jvp(g, [k + shift for k in carried + others], wanted, self.flows) for g in op.subgraphs
        ]
        operands = [
            *node.operands,
            *(self.tangent(node.operands[k]).value for k in carried + others),
        ]
        if carries:  # the tangents of the carries go next to the carries

            def regrouped(items: list[Value], end: int) -> list[Value]:
                cut = len(items) - len(carried) - len(others)
                return (
                    items[:end]
                    + items[cut : cut + len(carried)]
                    + items[end:cut]
                    + items[cut + len(carried) :]
                )

            operands = regrouped(operands, carries)
            graphs = [
                replace(g, inputs=tuple(regrouped(list(g.inputs), carries + 1))) for g in graphs
            ]
        results = [_tangent_like(node.results[k]) for k in varied]
        self.tangents.update(zip((node.results[k] for k in varied), results))
        new = Node(
            op.with_subgraphs(*graphs), tuple(operands), (*node.results, *results), node.location
        )
        self.builder.nodes.append(new)
