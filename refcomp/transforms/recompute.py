"""Builds the backward graph, with each value that is not saved computed as late as it can be.

To reach one value it may have to compute many that are needed later. It holds on to as many of
those as the budget allows, evenly spaced, and computes the others once more when their turn comes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Value
from refcomp.ir.terms import Term, retyped
from refcomp.passes.dead_code import remove_dead_nodes
from refcomp.shapes.affine import variables
from refcomp.transforms.building import producers


def backward_graph(
    rest: Graph,
    forward: Graph,
    saved: Sequence[Value],
    weights: Mapping[Value, int],
    fraction: float,
) -> Graph:
    """`rest` with the forward values that it needs as its first inputs.

    `weights` has the bytes of each value that the fastest partition would save.
    """
    rebuilder = _Rebuilder(rest, forward, saved, weights, fraction)
    for position, node in enumerate(rest.nodes):
        operands = rebuilder.provide(node.operands, position)
        rebuilder.builder.nodes.append(replace(node, operands=operands))
    outputs = rebuilder.provide(rest.outputs, len(rest.nodes))
    graph = replace(rest, nodes=tuple(rebuilder.builder.nodes), outputs=outputs)
    graph = remove_dead_nodes(
        replace(graph, inputs=(*rebuilder.sizes, *rebuilder.saved, *rest.inputs))
    )
    used = {*graph.outputs, *(x for node in graph.nodes for x in node.operands)}
    arrays = [x for x in rebuilder.saved if x in used]
    sizes = variables(*(n for x in (*arrays, *rest.inputs) for n in x.shape))
    sizes.update(*(node.variables for node in graph.nodes))
    needed = [x for x in rebuilder.sizes if x in used or x.variable in sizes]
    return replace(graph, inputs=(*needed, *arrays, *rest.inputs))


class _Rebuilder:
    def __init__(
        self,
        rest: Graph,
        forward: Graph,
        saved: Sequence[Value],
        weights: Mapping[Value, int],
        fraction: float,
    ) -> None:
        self.builder, self.weights = Builder(rest.location), weights
        self.producers = producers(forward)
        self.order = {node: position for position, node in enumerate(forward.nodes)}
        self.sizes = [x for x in self.producers if x.variable]
        self.saved = list(dict.fromkeys(x for x in (*forward.inputs, *saved) if not x.variable))
        self.held = {x: x for x in (*self.sizes, *self.saved)}
        self.barriers: dict[Value, Value] = {}
        # Beyond the budget, room for about the square root of their number, as Chen et al. do.
        self.room = sum(weights.values()) * (fraction + 1 / math.sqrt(len(weights) or 1))
        self.last_use = dict.fromkeys(rest.outputs, len(rest.nodes))
        for position, node in reversed(list(enumerate(rest.nodes))):
            for operand in node.operands:
                self.last_use.setdefault(operand, position)
        for node in reversed(forward.nodes):  # what is fused into a late use is read that late
            late = [self.last_use.get(x, -1) for x in node.results if x not in weights]
            for operand in node.operands if late else ():
                self.last_use[operand] = max(self.last_use.get(operand, -1), *late)

    def provide(self, values: Sequence[Value], position: int) -> tuple[Value, ...]:
        nodes = self._missing(values)
        costly = [
            x for node in nodes for x in node.results if x in self.weights and x not in self.held
        ]
        kept = self._worth_holding(costly, position)
        if len(kept) < len(costly):  # the next time is not to be merged with this one
            self.barriers = {}
        made: dict[Value, Value] = {}
        for node in nodes:
            self._repeat(node, made)
        if len(kept) < len(costly):
            self.barriers = {}
        self.held.update({x: made[x] for x in kept})
        return tuple(made.get(x) or self.held.get(x, x) for x in values)

    def _missing(self, values: Sequence[Value]) -> list[Node]:
        found: set[Node] = set()
        pending = list(values)
        while pending:
            if (
                (x := pending.pop()) not in self.held
                and (node := self.producers.get(x))
                and node not in found
            ):
                found.add(node)
                pending += node.operands
        return sorted(found, key=self.order.__getitem__)

    def _worth_holding(self, costly: list[Value], position: int) -> list[Value]:
        """The last is needed now, and those just before it soon."""
        if not costly:
            return []
        alive = (x for x in self.held if self.last_use.get(x, -1) >= position)
        room = self.room - sum(self.weights.get(x, 0) for x in alive)
        for gap in range(1, len(costly) + 1):
            if sum(self.weights[x] for x in costly[::-gap]) <= room:
                break
        return costly[::-gap]

    def _repeat(self, node: Node, made: dict[Value, Value]) -> None:
        self.builder.location = node.location
        is_view = isinstance(node.op, ops.View)  # costs nothing, and holds nothing but its base
        operands = {x: made.get(x) or self.held[x] for x in node.operands}
        for x in () if is_view else node.operands:
            source = operands[x]
            if source not in self.barriers:
                self.barriers[source] = (
                    self.builder.add(ops.Again(), source) if self._is_old(x, made) else source
                )
            operands[x] = self.barriers[source]
        self.builder.nodes.append(twin := Cloner(operands, keeps_checks=False).node(node))
        for old, new in zip(node.results, twin.results):
            if not old.variable:
                made[old] = retyped(Term(self.builder, new), old.shape).value

    def _is_old(self, value: Value, made: dict[Value, Value]) -> bool:
        """Whether it is held, or is a view, and so not yet behind a barrier."""
        return value not in made or isinstance(self.producers[value].op, ops.View)
