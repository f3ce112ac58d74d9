"""Turns writes to memory into new values, so that later passes need not think about aliasing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Broadcast, Steps, Strided, extend
from refcomp.ir.terms import Term


@dataclass(frozen=True)
class SharedMemory:
    """Inputs that overlap, as views of one 1-D input that takes their place."""

    base: Value
    members: tuple[tuple[Value, Strided], ...]

    @staticmethod
    def of(members: Sequence[tuple[Value, Layout, int]]) -> SharedMemory:
        """From each input with its layout and the position of its first element."""
        length = max(offset + layout.span[1] for _, layout, offset in members)
        name = "_and_".join(value.name for value, _, _ in members)
        base = Value(replace(members[0][0].type, shape=(length,)), name)
        steps = [(value, Strided(each.shape, each.strides, at)) for value, each, at in members]
        return SharedMemory(base, tuple(steps))


def functionalize(graph: Graph, shared: Sequence[SharedMemory] = ()) -> Graph:
    """Afterwards no value ever changes.

    A write gives the base of its view a new value, and each view is taken afresh from the base's
    latest. Written inputs are committed at the end, and before anything that can raise, so the
    caller sees the writes that came first.
    """
    members = {value: (group.base, (step,)) for group in shared for value, step in group.members}
    kept = [pair for pair in zip(graph.inputs, graph.input_layouts) if pair[0] not in members]
    kept += [(group.base, Layout.dense(group.base.shape)) for group in shared]
    inputs = tuple(value for value, _ in kept)

    memory = _Memory(Builder(graph.location), set(inputs), dict(members))
    for node in graph.nodes:
        memory.run(node)
    memory.commit()
    outputs = tuple(map(memory.read, graph.outputs))
    layouts = tuple(layout for _, layout in kept)
    return replace(
        graph,
        inputs=inputs,
        nodes=tuple(memory.builder.nodes),
        outputs=outputs,
        input_layouts=layouts,
    )


class _Memory:
    def __init__(
        self, builder: Builder, inputs: set[Value], views: dict[Value, tuple[Value, Steps]]
    ) -> None:
        self.builder, self.inputs = builder, inputs
        self.views = views  # for each view, its base and the steps from there
        self.latest: dict[Value, Value] = {}  # for each base that has been written
        self.uncommitted: dict[Value, None] = {}

    def place(self, value: Value) -> tuple[Value, Steps]:
        return self.views.get(value, (value, ()))

    def read(self, value: Value) -> Value:
        base, steps = self.place(value)
        current = self.latest.get(base, base)
        if not steps:
            return current
        view = self.builder.add(ops.View(steps), current)
        view.name = value.name
        return view

    def run(self, node: Node) -> None:
        self.builder.location = node.location
        match node.op:
            case ops.View(more):
                base, steps = self.place(node.operands[0])
                self.views[node.result] = (base, extend(base.shape, steps, more))
            case ops.Write() | ops.WriteAt():
                self.write(node)
            case op:
                operands = tuple(map(self.read, node.operands))
                if op.has_effect:
                    self.commit()
                self.builder.nodes.append(Node(op, operands, node.results, node.location))

    def write(self, node: Node) -> None:
        base, steps = self.place(node.operands[0])
        old, operands = self.latest.get(base, base), [self.read(x) for x in node.operands[1:]]
        if isinstance(node.op, ops.WriteAt):
            new = self.builder.add(ops.Scatter(steps, node.op.combine), old, *operands)
        elif steps or base in self.inputs:
            new = self.builder.add(ops.Update(steps), old, *operands)
        else:  # nothing is left of the old value, and nobody outside has seen its memory
            whole = Term(self.builder, operands[0]).view(Broadcast(base.shape))
            new = self.builder.add(ops.Copy(), whole.value)
        new.name, self.latest[base] = base.name, new
        if base in self.inputs:
            self.uncommitted[base] = None

    def commit(self) -> None:
        for base in self.uncommitted:
            self.builder.add_effect(ops.Commit(), base, self.latest[base])
        self.uncommitted.clear()
