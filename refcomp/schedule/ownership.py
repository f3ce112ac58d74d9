"""Reinplacing: adds the few copies after which every update can be a store into its base."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Op, Value
from refcomp.ir.ops.control import values_used
from refcomp.ir.types import Kind
from refcomp.passes.simplify import base_values


def give_ownership(graph: Graph) -> Graph:
    """Afterwards:

    - What a node overwrites is not read after it, so the result can take over its memory: the base
      of an update, a loop's carries, what an op writes to, and what is donated to a branch. That is
      an input only if it leads to that input's commit.
    - Each output, and each scalar that the host program reads, has memory of its own.
    - What a gather, a product or a subgraph reads can be held in memory.

    A program as captured needs no copy for an update. It takes a pass that shares values, as
    merging two `np.zeros(n)` does.
    """
    return _Owner(graph, None).rewritten()


class _Owner:
    def __init__(self, graph: Graph, owned: Collection[Value] | None) -> None:
        """`owned` are the inputs that a subgraph may overwrite."""
        self.graph, self.owned, self.is_top = graph, owned or (), owned is None
        self.bases, self.builder = base_values(graph), Builder(graph.location)
        self.producers: dict[Value, Op] = {x: node.op for node in graph.nodes for x in node.results}
        self.last_read = {self.base(x): node for node in graph.nodes for x in values_read(node)}
        for output in graph.outputs:
            self.last_read.pop(self.base(output), None)
        self.committed = _leading_to_commits(graph)
        self.origins: dict[Value, Value] = {}  # where each overwritten value's memory began

    def base(self, value: Value) -> Value:
        return self.bases.get(value, value)

    def origin(self, value: Value) -> Value:
        return self.origins.get(value, value)

    def copy(self, value: Value) -> Value:
        result = self.builder.add(ops.Copy(), value)
        result.name, self.producers[result] = value.name, ops.Copy()
        return result

    def is_ours(self, value: Value) -> bool:
        if (origin := self.origin(value)).variable:
            return False
        if origin not in self.producers:
            return origin in self.owned
        return not isinstance(self.producers[origin], ops.View | ops.Constant)

    def is_by_value(self, value: Value) -> bool:
        if (base := self.base(value)).shape:
            return False
        if base in self.producers:
            return isinstance(self.producers[base], ops.Constant) or base.variable is not None
        return base.type.kind is not Kind.ARRAY or not self.is_top

    def may_overwrite(self, node: Node, value: Value, result: Value) -> bool:
        may_write = self.is_ours(value) or self.committed.get(result) is self.origin(value)
        if (
            isinstance(node.op, ops.Control)
            and Counter(map(self.base, values_read(node)))[value] > 1
        ):
            return False
        return may_write and self.last_read.get(value) is node

    def overwritable(self, node: Node, value: Value, result: Value) -> Value:
        value = value if self.may_overwrite(node, value, result) else self.copy(value)
        self.origins[result] = self.origin(value)
        return value

    def in_memory(self, value: Value) -> Value:
        is_constant = isinstance(self.producers.get(value), ops.Constant) and not value.shape
        return self.copy(value) if value in self.bases or is_constant else value

    def rewritten(self) -> Graph:
        for node in self.graph.nodes:
            self.builder.location = node.location
            op, operands = self.settled(node)
            self.builder.nodes.append(Node(op, tuple(operands), node.results, node.location))
        outputs: list[Value] = []
        for output in self.graph.outputs:
            outputs.append(output if self.can_leave(output, outputs) else self.copy(output))
        return replace(self.graph, nodes=tuple(self.builder.nodes), outputs=tuple(outputs))

    def can_leave(self, output: Value, others: list[Value]) -> bool:
        if self.is_top and output.variable:  # it is returned from its register
            return output in self.producers and output not in others
        # A scalar that is handed on must not be a carry, which may be assigned first.
        is_carry = not output.shape and self.origin(output) in self.owned
        return self.is_ours(output) and output not in others and not is_carry

    def settled(self, node: Node) -> tuple[Op, Sequence[Value]]:
        op, operands = node.op, list(node.operands)
        match op:
            case ops.Update() | ops.Scatter():
                operands[0] = self.overwritable(node, operands[0], node.result)
            case ops.Rethrow():  # what it reads is in memory, and is read only by the host
                pass
            case ops.Check() | ops.Raise() | ops.Bind():
                operands = list(map(self.copy, operands))
            case ops.Call():
                for (k, _), pair in zip(op.written, op.updates(node)):
                    operands[k] = self.overwritable(node, *pair)
            case ops.Gather() if self.is_by_value(operands[0]):
                operands[0] = self.copy(operands[0])
            case ops.Matmul():
                operands = [self.copy(x) if self.is_by_value(x) else x for x in operands]
            case ops.Loop(body):
                carries = [self.overwritable(node, *pair) for pair in zip(operands, node.results)]
                operands = [*carries, *map(self.in_memory, operands[op.carries :])]
                op = op.with_subgraphs(_Owner(body, body.inputs[1 : 1 + op.carries]).rewritten())
            case ops.Cond():
                op = self.with_donations(node, op)
                operands = [self.copy(operands[0]), *map(self.in_memory, operands[1:])]
        return op, operands

    def with_donations(self, node: Node, op: ops.Cond) -> ops.Cond:
        donated: dict[int, int] = {}
        for place, (result, positions) in enumerate(zip(node.results, _passed_through(op))):
            for k in positions if result.shape else ():
                if k not in donated and self.may_overwrite(node, x := node.operands[1 + k], result):
                    donated[k] = place
                    if not self.is_ours(x) or result not in self.origins:
                        self.origins[result] = self.origin(x)
        true, false = (_Owner(g, [g.inputs[k] for k in donated]).rewritten() for g in op.subgraphs)
        return ops.Cond(true, false, tuple(donated.items()))


def values_read(node: Node) -> Sequence[Value]:
    """A view reads nothing by itself."""
    return () if isinstance(node.op, ops.View) else values_used(node)


def values_overwritten(node: Node) -> Sequence[Value]:
    match node.op:
        case ops.Update() | ops.Scatter() | ops.Commit():
            return node.operands[:1]
        case ops.Call():
            return [operand for operand, _ in node.op.updates(node)]
        case ops.Loop():
            return node.operands[: node.op.carries]
        case ops.Cond():
            return [node.operands[1 + k] for k, _ in node.op.donated]
    return ()


def _earlier_versions(node: Node) -> dict[Value, list[Value]]:
    """For each result, the operands that it may be an updated form of."""
    match node.op:
        case ops.Update() | ops.Scatter() | ops.Loop():
            return {result: [operand] for result, operand in zip(node.results, node.operands)}
        case ops.Call():
            return {later: [operand] for operand, later in node.op.updates(node)}
        case ops.Cond():
            pairs = zip(node.results, _passed_through(node.op))
            return {result: [node.operands[1 + k] for k in found] for result, found in pairs}
    return {}


def _passed_through(op: ops.Cond) -> list[list[int]]:
    """For each result, the positions of the inputs that a branch hands on, updated or not."""
    found: list[set[int]] = [set() for _ in op.if_true.outputs]
    for branch in op.subgraphs:
        sources = {value: {k} for k, value in enumerate(branch.inputs)}
        for node in branch.nodes:
            for result, operands in _earlier_versions(node).items():
                sources[result] = set().union(*(sources.get(x, ()) for x in operands))
        for positions, output in zip(found, branch.outputs):
            positions.update(sources.get(output, ()))
    return [sorted(positions) for positions in found]


def _leading_to_commits(graph: Graph) -> dict[Value, Value]:
    """For each value that is updated into an input's last commit: the input.

    An input is left out if another commit would overwrite those values on the way.
    """
    targets: dict[Value, Value] = {}
    last: dict[Value, Node] = {}
    replaced: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Commit):
            home, latest = node.operands
            if last.setdefault(home, node) is node:
                targets[latest] = home
            elif targets.get(latest) is not home:
                replaced.add(home)
        for result, operands in _earlier_versions(node).items():
            if result in targets:
                targets.update(dict.fromkeys(operands, targets[result]))
    return {value: home for value, home in targets.items() if home not in replaced}
