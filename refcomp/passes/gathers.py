"""Turns the uses of sharded arrays into one gather for each layer.

It must run before any pass that simplifies. Then the gathers follow from the program's text alone,
and are the same on a rank that needs none of their results, or has other sizes.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value, all_nodes, map_subgraphs
from refcomp.ir.ops.collectives import communicates
from refcomp.ir.ops.control import always_goes_on
from refcomp.ir.types import Type
from refcomp.shapes.affine import is_backed
from refcomp.shapes.guesses import typical_count

# A larger layer is gathered in parts. At 50 GB/s this takes a hundred times a collective's latency.
_MOST_BYTES = 64 << 20


def place_gathers(graph: Graph, with_releases: bool = False) -> Graph:
    """Afterwards there is no `Unshard`, hooks aside. A run of uses of one layer reads one gather.

    The gather comes ahead of a block that the ranks might not all run equally often.
    """
    if not any(isinstance(node.op, ops.Unshard) for node in all_nodes(graph.nodes)):
        return graph
    return _placed(_lifted(graph, is_uncertain=False), with_releases)


def remove_releases(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.Residence) for node in all_nodes(graph.nodes)):
        return graph
    nodes = map_subgraphs(graph, remove_releases).nodes
    return replace(graph, nodes=tuple(x for x in nodes if not isinstance(x.op, ops.Residence)))


def _originals(graph: Graph) -> dict[Value, Value]:
    """For each copy, the first value that equals it."""
    found: dict[Value, Value] = {}
    for node in graph.nodes:
        if type(node.op) is ops.Copy:
            found[node.result] = found.get(node.operands[0], node.operands[0])
    return found


def _replaced(graph: Graph, nodes: list[Node], values: dict[Value, Value]) -> Graph:
    def get(old: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(values.get(x, x) for x in old)

    renamed = (replace(node, operands=get(node.operands)) for node in nodes)
    return replace(graph, nodes=tuple(renamed), outputs=get(graph.outputs))


def _lifted(graph: Graph, is_uncertain: bool) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        has_uses = node.op.subgraphs and communicates(node)
        nodes += _ahead_of(node, is_uncertain) if has_uses else [node]
    return replace(graph, nodes=tuple(nodes))


def _ahead_of(node: Node, is_uncertain: bool) -> list[Node]:
    """Several layers stay inside a checkpoint or a counted loop, which then holds few at a time."""
    assert isinstance(op := node.op, ops.Control)
    is_uncertain |= isinstance(op, ops.Cond) or (isinstance(op, ops.Loop) and not _is_counted(op))
    graphs = [_lifted(graph, is_uncertain) for graph in op.subgraphs]
    layers = {x.op.layer for g in graphs for x in all_nodes(g.nodes) if type(x.op) is ops.Unshard}
    ahead, stops = list[Node](), list[Node]()
    moved, numbers = dict[Node, int](), dict[Value, int]()  # positions in `ahead`, by use and shard
    for graph in graphs if is_uncertain or len(layers) == 1 else ():
        fixed = op.passed(node.operands, graph)[getattr(op, "carries", 0) :]
        outside, originals = {to: given for given, to in fixed}, _originals(graph)
        for use in (x for x in graph.nodes if isinstance(x.op, ops.Unshard | ops.StopGradient)):
            shard = outside.get(originals.get(use.operands[0], use.operands[0]))
            if shard and isinstance(use.op, ops.StopGradient):
                outside[use.result] = _like(use.result)
                stops.append(replace(use, operands=(shard,), results=(outside[use.result],)))
            elif shard:
                moved[use] = numbers.setdefault(shard, len(ahead))
                if moved[use] == len(ahead):
                    ahead.append(replace(use, operands=(shard,), results=(_like(use.result),)))

    def given_them(graph: Graph) -> Graph:
        inputs = [_like(x.result) for x in ahead]
        values = {x.result: inputs[moved[x]] for x in graph.nodes if x in moved}
        graph = _replaced(graph, [x for x in graph.nodes if x not in moved], values)
        return replace(graph, inputs=(*graph.inputs, *inputs))

    operands = (*node.operands, *(x.result for x in ahead))
    return [
        *stops,
        *ahead,
        replace(node, op=op.with_subgraphs(*map(given_them, graphs)), operands=operands),
    ]


def _is_counted(op: ops.Loop) -> bool:
    return op.stop is not None and is_backed(op.start, op.stop) and always_goes_on(op.body)


def _like(value: Value) -> Value:
    return Value(Type(value.dtype, value.shape), value.name)


@dataclass
class _Run:
    """Uses that one gather serves."""

    position: int
    layer: str
    wholes: dict[Value, Value] = field(default_factory=dict)  # by shard
    uses: list[Node] = field(default_factory=list)  # the first of each

    def takes(self, use: Node, defined: int) -> bool:
        assert isinstance(use.op, ops.Unshard)
        nbytes = sum(map(_nbytes, [*self.wholes.values(), use.result]))
        return use.op.layer == self.layer and defined < self.position and nbytes <= _MOST_BYTES


def _placed(graph: Graph, with_releases: bool) -> Graph:
    nodes: list[Node] = []
    originals, runs, run = _originals(graph), list[_Run](), _Run(0, "")
    values: dict[Value, Value] = {}
    defined: dict[Value, int] = {}
    at_hand = latest = dict[Value, Value]()  # from a gradient's last two gathers, and its last one
    for node in graph.nodes:
        if isinstance(op := node.op, ops.Unshard):
            shard = originals.get(node.operands[0], node.operands[0])
            if shard in at_hand and shard not in run.wholes:
                values[node.result] = at_hand[shard]
                continue
            if shard not in run.wholes:
                if not run.takes(node, defined.get(shard, -1)):
                    runs.append(run := _Run(len(nodes), op.layer))
                    at_hand = latest = {}
                    nodes.append(node)  # until the run is complete
                run.wholes[shard] = node.result
                run.uses.append(node)
            values[node.result] = run.wholes[shard]
            continue
        if op.subgraphs and communicates(node):
            inner = (_placed(each, with_releases) for each in op.subgraphs)
            node = replace(node, op=op.with_subgraphs(*inner))
        elif isinstance(op, ops.Collective) and op.gathers_parameters and not with_releases:
            # A hook's uses can read what the backward pass has gathered.
            found = dict(zip((originals.get(x, x) for x in node.operands), node.results))
            at_hand, latest, run = latest | found, found, _Run(0, "")
        defined.update(dict.fromkeys(node.results, len(nodes)))
        nodes.append(node)
    for run in runs:
        op = ops.Collective.of_parameters([x.op for x in run.uses if type(x.op) is ops.Unshard])
        ends = tuple(run.wholes), tuple(run.wholes.values())
        nodes[run.position] = Node(op, *ends, run.uses[0].location)
    graph = _replaced(graph, nodes, values)
    return _with_releases(graph, [run.position for run in runs]) if with_releases else graph


def _nbytes(value: Value) -> int:
    return typical_count(value.shape) * value.dtype.itemsize


def _with_releases(graph: Graph, gathers: list[int]) -> Graph:
    """The backward pass may have to save what is alive at a release. So that comes where this is
    least, after the last use and before the next collective or release."""
    nodes, bases = graph.nodes, dict[Value, Value]()
    last: dict[Value, int] = {}
    for position, node in enumerate(nodes):
        if type(node.op) in (ops.View, ops.Copy):
            bases[node.result] = bases.get(node.operands[0], node.operands[0])
        last.update({bases.get(x, x): position for x in (*node.operands, *node.results)})
    last.update({bases.get(x, x): len(nodes) - 1 for x in graph.outputs})
    changes = [0] * (len(nodes) + 1)
    for position, node in enumerate(nodes):
        for value in (x for x in node.results if x not in bases):
            changes[position] += _nbytes(value)
            changes[last[value]] -= _nbytes(value)
    alive = list(itertools.accumulate(changes))  # after each node
    ends = sorted((max(last[x] for x in nodes[k].results), k) for k in gathers)
    releases: dict[int, list[Node]] = {}
    for (first, k), (limit, _) in zip(ends, [*ends[1:], (len(nodes) - 1, 0)]):
        later = itertools.takewhile(lambda j: not communicates(nodes[j]), range(first + 1, limit))
        best = min([first, *later], key=alive.__getitem__)
        release = Node(ops.Release(), nodes[k].results, (), nodes[k].location)
        releases.setdefault(best, []).append(release)
    together = (x for k, node in enumerate(nodes) for x in (node, *releases.get(k, ())))
    return replace(graph, nodes=tuple(together))
