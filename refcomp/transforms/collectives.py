"""Derivatives of collectives, and what the partitioner must know of gathered parameters.

The gradient is that of the sum of all ranks' losses. A rank cannot tell what the others need, so it
always takes part: with zeros, if it has nothing to give.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value
from refcomp.ir.types import Type, is_inexact
from refcomp.passes.simplify import base_values
from refcomp.shapes.affine import Shape
from refcomp.transforms.building import Values, filled, producers
from refcomp.world.exchange import Pattern

_TRANSPOSES = {
    Pattern.ALL_REDUCE: Pattern.ALL_REDUCE,
    Pattern.ALL_GATHER: Pattern.REDUCE_SCATTER,
    Pattern.REDUCE_SCATTER: Pattern.ALL_GATHER,
    Pattern.BROADCAST: Pattern.ALL_REDUCE,
}


def differentiated(node: Node, varied: Collection[Value]) -> list[int]:
    """The positions of the operands that have a derivative on any rank."""
    assert isinstance(op := node.op, ops.Collective)
    floats = [k for k, x in enumerate(node.operands) if is_inexact(x.dtype)]
    return [k for k in floats if node.operands[k] in varied or not op.is_of_parameters]


def only(op: ops.Collective, positions: Sequence[int], prefix: str) -> ops.Collective:
    names, shapes = (tuple(each[k] for k in positions) for each in (op.names, op.shapes))
    return replace(op, label=f"{prefix} {op.label}", names=names, shapes=shapes)  # type: ignore[arg-type]


def added(builder: Builder, op: ops.Opaque, given: Values, shapes: Sequence[Shape]) -> Values:
    results = [Value(Type(x.dtype, shape)) for x, shape in zip(given, shapes)]
    builder.add_node(op, given, results)
    return results


def transposed(
    builder: Builder, op: ops.Collective, cotangents: Values, shapes: Sequence[Shape]
) -> Values:
    sums = added(builder, replace(op, pattern=_TRANSPOSES[op.pattern]), cotangents, shapes)
    if op.pattern is Pattern.BROADCAST and not op.is_root:
        return [filled(builder, 0, x.dtype, x.shape).value for x in sums]
    return sums


@dataclass
class Gathered:
    """The partition may differ between the ranks, so it must not add a gather or move one."""

    again: set[Value] = field(default_factory=set)  # what the backward pass gathers for itself
    derived: set[Value] = field(default_factory=set)  # arrays that follow from those alone
    stranded: set[Value] = field(default_factory=set)  # needed before its parameters are back

    @staticmethod
    def of(forward: Graph, rest: Graph) -> Gathered:
        found, back, needed = Gathered(), dict[Value, int](), dict[Value, float]()
        if not any(isinstance(node.op, ops.Release) for node in forward.nodes):
            return found
        for position, node in reversed(list(enumerate(rest.nodes))):
            if isinstance(node.op, ops.Reacquire):
                back.update(dict.fromkeys(node.operands[:1], position))
            else:
                needed.update(dict.fromkeys(node.operands, position))
        bases, made_by = base_values(forward), producers(forward)
        places = {node: k for k, node in enumerate(forward.nodes)}
        for node in reversed(forward.nodes):
            if isinstance(node.op, ops.Release) and (first := node.operands[0]) in back:
                between = forward.nodes[places[made_by[first]] + 1 : places[node]]
                early = (
                    x
                    for x in _dependents(node.operands, between)
                    if needed.get(x, math.inf) < back[first]
                )
                found.stranded.update(bases.get(x, x) for x in early)
                found.again.update(x for x in node.operands if x not in found.stranded)
            elif not isinstance(node.op, ops.Collective):
                repeated = (x for x in node.results if x not in found.stranded)
                soonest = min((needed.get(x, math.inf) for x in repeated), default=math.inf)
                needed.update({x: min(needed.get(x, math.inf), soonest) for x in node.operands})
        constant: set[Value] = set()
        for node in (x for x in forward.nodes if not isinstance(x.op, ops.Control | ops.Bind)):
            arrays = [x for x in node.operands if bases.get(x, x).shape and x not in constant]
            if not arrays:
                constant.update(node.results)
            elif all(x in found.again or x in found.derived for x in arrays):
                found.derived.update({x for x in node.results if x.shape} - found.stranded)
        return found


def _dependents(values: Values, nodes: Sequence[Node]) -> set[Value]:
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.update(node.results)
    return found
