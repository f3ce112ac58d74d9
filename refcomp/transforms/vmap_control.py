"""Batches branches and loops, also where the examples disagree on which way to go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, subgraph
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL
from refcomp.shapes.affine import Size, variables
from refcomp.transforms.building import Values, branch, filled, taken_by
from refcomp.transforms.tapes import updated_operands
from refcomp.transforms.vmap_rules import Batch, Ragged, stacked


def batch_control(batch: Batch, node: Node) -> None:
    if isinstance(node.op, ops.Loop):
        _loop(batch, node, node.op)
    elif isinstance(node.op, ops.Cond) and node.operands[0] in batch.batched:
        _both_ways(batch, node)
    else:
        assert isinstance(node.op, ops.Control)
        _one_way(batch, node, node.op)


def _inside(
    outer: Batch, builder: Builder, mask: Value | None, pairs: Sequence[tuple[Value, Value]]
) -> Batch:
    """For a subgraph, which uses the outer values as they are."""
    inner = replace(
        outer,
        builder=builder,
        mask=mask,
        integers=dict(outer.integers),
        new={},
        batched=set(),
        exposed=set(),
        shielded={},
    )
    given, inputs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    inner.receive(inputs, [outer.new[x] for x in given], [x in outer.batched for x in given])
    return inner


def _results(batch: Batch, old: Values, is_batched: Sequence[bool]) -> list[Value]:
    pairs = zip(old, is_batched)
    new = [
        stacked(x, batch.length) if flag else Value(x.type, x.name, x.variable) for x, flag in pairs
    ]
    batch.receive(old, new, is_batched)
    return new


def _given(batch: Batch, outputs: Values, is_batched: Sequence[bool]) -> list[Value]:
    return [
        (batch.whole(x) if flag else batch.term(x)).value for x, flag in zip(outputs, is_batched)
    ]


def _one_way(batch: Batch, node: Node, op: ops.Control) -> None:
    sides = [
        _inside(batch, Builder(g.location), batch.mask, op.passed(node.operands, g))
        for g in op.subgraphs
    ]
    for side, graph in zip(sides, op.subgraphs):
        side.run(graph)
    each = ([x in side.batched for x in graph.outputs] for side, graph in zip(sides, op.subgraphs))
    is_batched = list(map(any, zip(*each)))
    outputs = [_given(side, graph.outputs, is_batched) for side, graph in zip(sides, op.subgraphs)]
    used = (x for side, given in zip(sides, outputs) for x in taken_by(side.builder, (), given))
    taken = list(dict.fromkeys(used))
    graphs = (
        subgraph(graph.name, taken, side.builder.nodes, given, graph.location)
        for graph, side, given in zip(op.subgraphs, sides, outputs)
    )
    operands = (*[batch.new[x] for x in node.operands[: isinstance(op, ops.Cond)]], *taken)
    results = tuple(_results(batch, node.results, is_batched))
    batch.builder.nodes.append(Node(op.with_subgraphs(*graphs), operands, results, node.location))


def _both_ways(batch: Batch, node: Node) -> None:
    """Each side runs if any example takes it, so what does not differ is valid in there."""
    assert isinstance(op := node.op, ops.Cond)
    if any(x.variable in variables(*y.shape) for x in node.results for y in node.results):
        raise Ragged
    test, sides = batch.term(node.operands[0]), []
    # An array that is only written in small parts goes through one side and then the other.
    updated = updated_operands(node)
    arrays = {k: batch.whole(node.operands[j]).value for k, j in updated.items()}
    for graph, mask in zip(op.subgraphs, (batch.masked(test, False), batch.masked(~test, False))):

        def run(builder: Builder, graph: Graph = graph, mask: Term = mask) -> Values:
            side = _inside(batch, builder, mask.value, op.passed(node.operands, graph))
            side.receive(
                [graph.inputs[j - 1] for j in updated.values()],
                list(arrays.values()),
                [True] * len(arrays),
            )
            side.run(graph)
            return [side.whole(x).value for x in graph.outputs]

        def skip(builder: Builder) -> Values:
            return [
                arrays.get(k) or filled(builder, 0, x.dtype, (batch.length, *x.shape)).value
                for k, x in enumerate(node.results)
            ]

        sides.append(branch(batch.builder, mask.reduce(np.bitwise_or).value, run, skip))
        arrays.update({k: sides[-1][k] for k in updated})
    chosen = [arrays.get(k) or _chosen(test, *pair) for k, pair in enumerate(zip(*sides))]
    batch.receive(node.results, chosen, [True] * len(chosen))


def _chosen(test: Term, if_true: Value, if_false: Value) -> Value:
    choices = (Term(test.builder, x) for x in (if_true, if_false))
    return test.unsqueeze(range(1, len(if_true.shape))).select(*choices).value


def _loop(batch: Batch, node: Node, op: ops.Loop) -> None:
    batch.require_even(op.start)
    is_batched = [x in batch.batched for x in node.operands[: op.carries]]
    while op.stop is None or not batch.differs(op.stop):
        body, inputs = _body(batch, node, op, is_batched, batch.mask)
        body.run(op.body)
        if op.body.outputs[0] in body.batched:
            break
        found = [was or x in body.batched for was, x in zip(is_batched, op.body.outputs[1:])]
        if found == is_batched:
            outputs = _given(body, op.body.outputs, [False, *found])
            first = _given(batch, node.operands, found)
            return _add_loop(
                batch, op, body, inputs, outputs, first, _results(batch, node.results, found)
            )
        is_batched = found
    return _until_all_are_done(batch, node, op)


def _body(
    batch: Batch, node: Node, op: ops.Loop, is_batched: list[bool], mask: Value | None
) -> tuple[Batch, list[Value]]:
    others = op.passed(node.operands, op.body)[op.carries :]
    body = _inside(batch, Builder(node.location), mask, others)
    return body, _results(body, op.body.inputs[: 1 + op.carries], [False, *is_batched])


def _add_loop(
    batch: Batch,
    op: ops.Loop,
    body: Batch,
    inputs: Values,
    outputs: list[Value],
    first: Values,
    results: Values,
) -> None:
    taken, location = taken_by(body.builder, inputs, outputs), batch.builder.location
    graph = subgraph("body", [*inputs, *taken], body.builder.nodes, outputs, location)
    batch.builder.nodes.append(
        Node(op.with_subgraphs(graph), (*first, *taken), tuple(results), location)
    )


def _until_all_are_done(batch: Batch, node: Node, op: ops.Loop) -> None:
    """One more carry says which examples go on. The others keep what they have."""

    def is_due(where: Batch, goes_on: Term, index: Size) -> Term:
        is_within = (
            goes_on
            if op.stop is None
            else goes_on & (where.integer(index) < where.integer(op.stop))
        )
        return where.masked(is_within.broadcast_to((batch.length,)), False)

    everyone, alive = [True] * op.carries, stacked(op.body.outputs[0], batch.length)
    first = [
        *_given(batch, node.operands, everyone),
        is_due(batch, filled(batch.builder, 1, BOOL), op.start).value,
    ]
    body, inputs = _body(batch, node, op, everyone, alive)
    body.run(op.body)
    carries, updated = [body.whole(x).value for x in op.body.outputs[1:]], updated_operands(node)
    for k in range(op.carries):
        if k not in updated:  # small writes have been masked
            carries[k] = _chosen(Term(body.builder, alive), carries[k], inputs[1 + k])
    still = is_due(body, body.term(op.body.outputs[0]), op.index + 1)
    outputs = [still.reduce(np.bitwise_or).value, *carries, still.value]

    def run(builder: Builder) -> Values:
        results = [Value(x.type, x.name) for x in first]
        _add_loop(
            replace(batch, builder=builder),
            replace(op, stop=None),
            body,
            [*inputs, alive],
            outputs,
            first,
            results,
        )
        return results[:-1]

    is_any = Term(batch.builder, first[-1]).reduce(np.bitwise_or).value
    batch.receive(node.results, branch(batch.builder, is_any, run, lambda _: first[:-1]), everyone)
