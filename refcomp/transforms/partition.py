"""Splits a joint graph into a forward and a backward graph, and decides what is saved between them.

The fastest partition is a minimum cut. Every forward value is an edge whose capacity is the memory
traffic of saving it. What cannot be computed again for free is tied to the source, and what the
backward pass reads is tied to the sink. Under a smaller budget, a solver picks among that cut.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value, all_nodes
from refcomp.ir.ops.calls import calls_in, effects_in
from refcomp.ir.ops.collectives import communicates
from refcomp.names import Namer
from refcomp.passes.dead_code import remove_dead_nodes
from refcomp.passes.gathers import remove_releases
from refcomp.passes.simplify import base_values
from refcomp.schedule.estimates import STORE_COST, must_be_stored, operation_cost, why_never_fused
from refcomp.shapes.affine import Size, substitute
from refcomp.shapes.guesses import typical
from refcomp.transforms.building import producers
from refcomp.transforms.collectives import Gathered
from refcomp.transforms.maxflow import INFINITE, Network
from refcomp.transforms.recompute import backward_graph
from refcomp.transforms.solvers import Budget, Candidate

_MULTIPLY_ADDS = 4  # of a matrix product, in the time of one addition of a pointwise kernel
_TYPICAL_TURNS = 100


@dataclass(frozen=True)
class Partition:
    forward: Graph  # gives the outputs, and then what is saved: sizes first
    backward: Graph  # takes what is saved, and then the cotangents
    report: str


def partition(joint: Graph, primal: Graph, budget: Budget) -> Partition:
    """The joint graph's first inputs, outputs and effects are those of `primal`."""
    inputs, outputs = len(primal.inputs), len(primal.outputs)
    planner = _Planner(joint, primal)
    reasons = planner.fastest()
    again = planner.gathered.again
    fastest = [x for x in reasons if x in planner.producers and x not in again]
    total = sum(map(nbytes, fastest))
    if budget.fraction < 1:
        planner.fit(reasons, fastest, int(total * budget.fraction), budget)
    backward = backward_graph(
        planner.rest,
        planner.forward,
        [x for x in reasons if x not in again],
        {x: nbytes(x) for x in fastest},
        budget.fraction,
    )
    saved = backward.inputs[: len(backward.inputs) - len(joint.inputs) + inputs]
    forward = remove_dead_nodes(
        replace(planner.forward, outputs=(*joint.outputs[:outputs], *saved))
    )
    return Partition(
        remove_releases(forward),
        remove_releases(backward),
        planner.report(
            {x: reasons.get(x) or planner.why_not_recomputed(x) or "" for x in saved}, fastest
        ),
    )


def _number(size: Size) -> int:
    """Sizes are those of the traced call. A wrong guess costs time, or misses the budget."""
    known = substitute(size, lambda atom: getattr(atom, "hint", None))
    return known if isinstance(known, int) else typical(known)


def nbytes(value: Value) -> int:
    return 0 if value.variable else _number(value.size) * value.dtype.itemsize


def _cost(node: Node) -> float:
    """In additions, roughly."""
    elements = max((_number(x.size) for x in (*node.operands, *node.results)), default=0)
    match node.op:
        case ops.View() | ops.Constant() | ops.Empty():
            return 0
        case ops.Pointwise():
            return operation_cost(node.op) * elements
        case ops.Matmul():
            work = _number(node.result.size * node.operands[0].shape[-1])
            return work / _MULTIPLY_ADDS + STORE_COST * _number(node.result.size)
        case ops.Attention():
            q, k, v = (x.shape for x in node.operands[:3])
            return _number(q[0] * q[1] * q[2] * k[2] * (q[3] + v[3])) / _MULTIPLY_ADDS
        case ops.Control():
            turns = 1
            if isinstance(node.op, ops.Loop):
                turns = (
                    _TYPICAL_TURNS
                    if node.op.stop is None
                    else _number(node.op.stop - node.op.start)
                )
            return turns * sum(_cost(inner) for graph in node.op.subgraphs for inner in graph.nodes)
    return (
        STORE_COST * _number(node.operands[1].size)
        if isinstance(node.op, ops.Update | ops.Scatter)
        else elements
    )


class _Planner:
    def __init__(self, joint: Graph, primal: Graph) -> None:
        inputs, outputs = len(primal.inputs), len(primal.outputs)
        early, late = _split(joint, primal)
        self.forward = replace(
            joint, inputs=joint.inputs[:inputs], nodes=early, outputs=joint.outputs[:outputs]
        )
        self.rest = replace(
            joint, inputs=joint.inputs[inputs:], nodes=late, outputs=joint.outputs[outputs:]
        )
        self.producers = producers(self.forward)
        self.bases = base_values(joint)
        read = [*(x for node in late for x in node.operands), *self.rest.outputs]
        self.needed = [
            x for x in dict.fromkeys(read) if x in self.producers or x in self.forward.inputs
        ]
        self.stored_anyway = must_be_stored(remove_dead_nodes(self.forward))
        self.stored_later = must_be_stored(
            replace(self.rest, nodes=(*(n for n in early if isinstance(n.op, ops.View)), *late))
        )
        self.long_lived = _read_across_products(remove_dead_nodes(self.forward))
        self.hooked = self._hooked_region_outputs()
        self.called = {x for node in early if calls_in([node]) for x in node.results}
        self.received = {x for node in early if communicates(node) for x in node.results}
        self.gathered = Gathered.of(self.forward, self.rest)

    def _hooked_region_outputs(self) -> set[Value]:
        """Computing one again would run its region, which may need what the hook is to bring."""
        found = set()
        for node in self.forward.nodes:
            if isinstance(node.op, ops.OnGrad):
                source = self.producers.get(self.bases.get(node.operands[0], node.operands[0]))
                if source and isinstance(source.op, ops.Checkpoint):
                    found.add(node.result)
            elif isinstance(node.op, ops.Checkpoint):
                body, bases = node.op.body, base_values(node.op.body)
                marked = {n.result for n in body.nodes if isinstance(n.op, ops.OnGrad)}
                found.update(
                    x for x, y in zip(node.results, body.outputs) if bases.get(y, y) in marked
                )
        return found

    def why_not_recomputed(self, value: Value) -> str | None:
        if (node := self.producers.get(value)) is None:
            return "it is an input"
        if value.variable:
            return "it is a size"
        if value in self.hooked:
            return "it is a checkpoint's output with a hook"
        if value in self.called:
            return "it comes from a call of Python, which is not repeated"
        if value in self.received:
            return "it comes from the other ranks"
        if value in self.gathered.stranded:
            return "it is needed before the parameters that it comes from are gathered again"
        if isinstance(node.op, ops.View) or not node.operands or value in self.gathered.derived:
            return None
        if reason := why_never_fused(node):
            return reason
        if value in self.stored_later and value in self.stored_anyway:
            return "the backward pass needs it in memory too"
        return None

    def fastest(self) -> dict[Value, str]:
        """What to save, with the reason for each."""
        network, values = Network(), [*self.forward.inputs, *self.producers]
        bans = {value: self.why_not_recomputed(value) for value in values}
        for value in values:
            network.connect(("in", value), ("out", value), self._traffic(value))
            if bans[value]:
                network.connect("source", ("in", value))
            for operand in () if bans[value] else self.producers[value].operands:
                network.connect(("out", operand), ("in", value))
        for value in self.needed:
            network.connect(("out", value), "sink")
        late = network.sink_side("source", "sink")
        cut = (x for x in values if ("out", x) in late and ("in", x) not in late)
        return {
            x: bans[x] or "that is less traffic than saving what it is computed from" for x in cut
        }

    def _traffic(self, value: Value) -> int:
        if value not in self.producers or value in self.gathered.again:
            return 0
        if isinstance(self.producers[value].op, ops.View) or value in self.gathered.derived:
            return INFINITE
        is_stored = value in self.stored_anyway or value in self.long_lived
        return (nbytes(value) + 1) * (1 if is_stored else 2)

    def behind(self, values: Iterable[Value], saved: Collection[Value]) -> dict[Node, None]:
        """The nodes that have to run to get these from what is saved."""
        nodes: dict[Node, None] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            node = None if value in self.gathered.again else self.producers.get(value)
            if node and node not in nodes:
                nodes[node] = None
                pending += [x for x in node.operands if x not in saved and not x.variable]
        return nodes

    def fit(
        self, reasons: dict[Value, str], fastest: list[Value], room: int, budget: Budget
    ) -> None:
        """Drop from `reasons` what the solver does not choose."""
        once = (self.called | self.received | self.gathered.stranded) - self.gathered.again
        namer, forced = Namer(), once.intersection(self.needed)
        behind = self.behind((x for x in self.needed if x not in forced), once)
        forced |= once & {x for node in behind for x in node.operands}
        forced |= self.hooked & {x for node in behind for x in node.results}
        candidates = {
            Candidate(
                namer.fresh(x.name or self.producers[x].op.name),
                self.producers[x].op.name,
                nbytes(x),
                sum(map(_cost, self.behind([x], reasons))) + STORE_COST * _number(x.size),
            ): x
            for x in fastest
            if x not in forced and not x.variable
        }
        chosen = budget.choose(list(candidates), max(room - sum(map(nbytes, forced)), 0))
        for candidate, value in candidates.items():
            if candidate not in chosen:
                del reasons[value]
        reasons.update({x: self.why_not_recomputed(x) or "" for x in self.producers if x in forced})

    def report(self, saved: dict[Value, str], fastest: list[Value]) -> str:
        def line(verb: str, value: Value, why: str) -> str:
            node = self.producers.get(value)
            what = f"{value.name or (node.op.name if node else 'input')}: {value.type}"
            return f"{verb:<10} {what:<40} because {why}" + (f"  # {node.location}" if node else "")

        kept, most = (
            sum(nbytes(x) for x in each if x in self.producers) for each in (saved, fastest)
        )
        lines = [
            f"{self.forward.name}: {kept:,} bytes are saved, of the fastest partition's {most:,}"
        ]
        lines += [line("save", value, why) for value, why in saved.items()]
        again = self.behind((x for x in self.needed if x not in saved and not x.variable), saved)
        for node in (
            n
            for n in self.forward.nodes
            if n in again and n.operands and not isinstance(n.op, ops.View)
        ):
            is_free = not any(x in fastest or self.why_not_recomputed(x) for x in node.results)
            why = "it fuses into the backward pass" if is_free else "the budget has no room for it"
            lines.append(line("recompute", node.results[-1], why))
        regions = (n for n in all_nodes(self.forward.nodes) if isinstance(n.op, ops.Checkpoint))
        lines += [
            f"recompute  all of {n.op.subgraphs[0].name} because it is a checkpoint  # {n.location}"
            for n in regions
        ]
        return "\n".join(lines)


def _read_across_products(graph: Graph) -> set[Value]:
    """Values that are read both before and after a matrix product, and so by several kernels.

    The schedule stores those. To rebuild a residual stream from every earlier layer is quadratic.
    """
    first: dict[Value, int] = {}
    found, products, bases = set(), 0, base_values(graph)
    for node in graph.nodes:
        for operand in (bases.get(x, x) for x in node.operands):
            if first.setdefault(operand, products) < products:
                found.add(operand)
        products += isinstance(node.op, ops.Matmul)
    return found


def _split(joint: Graph, primal: Graph) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The nodes that the forward pass could run, and those that must wait for the backward pass."""
    own = {node.op for node in primal.nodes if isinstance(node.op, ops.Again)}
    effects = len(effects_in(primal.nodes))
    waiting: set[object] = set(joint.inputs[len(primal.inputs) :])
    early, late, has_turned = [], [], False
    for node in joint.nodes:
        has_turned |= isinstance(node.op, ops.Reacquire)
        is_repeat = isinstance(node.op, ops.Again) and node.op not in own
        effects -= (count := len(effects_in([node])))
        is_shared = isinstance(node.op, ops.Residence) or communicates(node)
        is_backward_effect = (count and effects < 0) or (has_turned and is_shared)
        if (
            is_repeat
            or is_backward_effect
            or not waiting.isdisjoint([*node.operands, *node.variables])
        ):
            waiting.update(node.results, (x.variable for x in node.results if x.variable))
            late.append(node)
        else:
            early.append(node)
    return tuple(early), tuple(late)
