"""Turns the notes that the ranks must agree into one collective at the end of each block.

A sharded array means something only if every rank has done the same to it. Ranks that went through
other blocks disagree on that collective. Those that used other numbers disagree on its sums.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Op, Value, all_nodes
from refcomp.ir.ops.collectives import TOLERANCE, UNEQUAL, communicates
from refcomp.ir.steps import Reshape, Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import FLOAT64, INT64, Type
from refcomp.world.exchange import Pattern

Site = tuple[Location, ops.Agreed]


def check_agreements(graph: Graph) -> Graph:
    """Afterwards there is no `Agreed`, hooks aside."""
    if not any(isinstance(node.op, ops.Agreed) for node in all_nodes(graph.nodes)):
        return graph
    builder = Builder(graph.location)
    constants = {x.result: x.op for x in graph.nodes if isinstance(x.op, ops.Constant)}
    sums: dict[Value | Op, tuple[Term, Term]] = {}
    counts: dict[Site, Counter[Value | Op]] = defaultdict(Counter)
    for node in graph.nodes:
        builder.location = node.location
        if isinstance(node.op, ops.Agreed):
            counts[node.location, node.op].update(constants.get(x, x) for x in node.operands)
            for x in (x for x in node.operands if constants.get(x, x) not in sums):
                sums[constants.get(x, x)] = _sums(Term(builder, x))
        elif node.op.subgraphs and communicates(node):
            inner = map(check_agreements, node.op.subgraphs)
            builder.nodes.append(replace(node, op=node.op.with_subgraphs(*inner)))
        else:
            builder.nodes.append(node)
    if counts:
        table = Term(builder, builder.add(ops.Constant.of(0.0))).broadcast_to((len(counts), 2))
        for row, used in enumerate(counts.values()):
            for column in (0, 1) if used else ():
                first, *rest = (sums[key][column] * count for key, count in used.items())
                cell = Slice((1, 1), (row, column), (1, 1)), Reshape(())
                table = table.emit(ops.Update(cell), table, sum(rest, first))
        _compare(table, list(counts))
    return replace(graph, nodes=tuple(builder.nodes))


def _sums(x: Term) -> tuple[Term, Term]:
    signed = x.astype(FLOAT64)
    pair = signed, abs(signed)
    return (pair[0].reduce(np.add), pair[1].reduce(np.add)) if x.shape else pair


def _compare(table: Term, sites: list[Site]) -> None:
    """It travels as integers, which have no gradient."""
    builder, ranks = table.builder, sites[0][1].ranks
    lines = ", ".join(dict.fromkeys(str(location.line) for location, _ in sites))
    shape, label = (ranks, len(sites), 2), f"the end of its work on shards at line {lines}"
    op = ops.Collective(Pattern.ALL_GATHER, label, ("sums",), (shape,))
    own = table.bitcast(INT64).reshape((1, *table.shape))
    builder.add_node(op, [own.value], [seen := Value(Type(INT64, shape))])
    every = Term(builder, seen).bitcast(FLOAT64)
    first = every.slice(0, 0, 1)
    # Where one is NaN, so is the difference, and only NaN in both is the same.
    is_far = (abs(every - first) > first.slice(2, 1, 2) * TOLERANCE) | (
        every.equals(every) ^ first.equals(first)
    )
    numbers = table.emit(ops.Iota(ranks)).reshape((ranks, 1, 1))
    culprits = is_far.select(numbers, 0).reduce(np.maximum, [0, 2])
    for location in dict.fromkeys(location for location, _ in sites):
        builder.location = location
        rows = (culprits.slice(0, k, k + 1) for k, site in enumerate(sites) if site[0] == location)
        culprit = next(rows)
        for other in rows:
            culprit = culprit.call(np.maximum, culprit, other)
        culprit = culprit.reshape(())
        builder.add_effect(ops.Check(ValueError, UNEQUAL), culprit.equals(0).value, culprit.value)
