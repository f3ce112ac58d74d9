"""Builds the backward graph, with each value that is not saved computed as late as it can be.

To reach one value it may have to compute many that are needed later. It holds on to as many of
those as the budget allows, evenly spaced, and computes the others once more when their turn comes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter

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
        if isinstance(node.op, ops.Reacquire):
            rebuilder.reacquire(node.operands, position)
            continue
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
        self.in_use, self.freed_after = 0, Counter[int]()  # bytes of what is held
        self._count(self.held, 0)

    def _count(self, values: Iterable[Value], position: int) -> None:
        for x in values:
            if self.last_use.get(x, -1) >= position:
                self.in_use += self.weights.get(x, 0)
                self.freed_after[self.last_use[x]] += self.weights.get(x, 0)

    def provide(self, values: Sequence[Value], position: int) -> tuple[Value, ...]:
        """To be called for each position in turn."""
        nodes = self._missing(values)
        costly = [
            x for node in nodes for x in node.results if x in self.weights and x not in self.held
        ]
        kept = self._worth_holding(costly, nodes)
        if len(kept) < len(costly):  # the next time is not to be merged with this one
            self.barriers = {}
        made: dict[Value, Value] = {}
        for node in nodes:
            self._repeat(node, made)
        if len(kept) < len(costly):
            self.barriers = {}
        self.held.update({x: made[x] for x in kept})
        self._count(kept, position)
        self.in_use -= self.freed_after[position]
        return tuple(made.get(x) or self.held.get(x, x) for x in values)

    def reacquire(self, pairs: Sequence[Value], position: int) -> None:
        self.provide((), position)
        gathered, again = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
        self.held.update({x: y for x, y in zip(gathered, again) if x in self.producers})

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

    def _worth_holding(self, costly: list[Value], nodes: list[Node]) -> list[Value]:
        """Evenly spaced cuts in half of the room, and in the rest what is needed soonest."""
        room = self.room - self.in_use
        if not costly or self._bytes(costly) <= room:
            return costly
        cuts = [(self._bytes(cut), cut) for cut in reversed(_cuts(costly, nodes))]
        for gap in range(2, len(cuts) + 2):
            stretches = (cuts[k : k + gap] for k in range(gap // 2, len(cuts) - gap // 2, gap))
            kept = {x: None for each in stretches for x in min(each, key=itemgetter(0))[1]}
            if self._bytes(kept) <= room / 2:
                break
        kept[costly[-1]] = None
        room -= self._bytes(kept)
        for value in reversed(costly):
            if value not in kept and (room := room - self.weights[value]) >= 0:
                kept[value] = None
        return list(kept)

    def _bytes(self, values: Iterable[Value]) -> int:
        return sum(self.weights[x] for x in values)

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


def _cuts(costly: list[Value], nodes: list[Node]) -> list[list[Value]]:
    """After each costly value, those up to it that the later ones are computed from.

    Between two residual blocks that is one array, and within a block it is several.
    """
    numbers = {x: number for number, x in enumerate(costly)}
    reach: dict[Value, int] = {}
    for node in reversed(nodes):
        last = max(numbers.get(x, reach.get(x, -1)) for x in node.results)
        for operand in node.operands:
            reach[operand] = max(reach.get(operand, -1), last)
    cuts: list[list[Value]] = [[]]
    for number, value in enumerate(costly):
        cuts.append([x for x in (*cuts[-1], value) if reach.get(x, -1) > number])
    return cuts[1:]
