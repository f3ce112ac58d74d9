"""Copies of nodes with new values and variables, so that a graph can be inlined more than once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, map_sizes
from refcomp.shapes.affine import Affine, Atom, Size, substitute


@dataclass
class Cloner:
    """A value or a variable that is in neither table is from further out, and stays as it is."""

    values: dict[Value, Value] = field(default_factory=dict)
    sizes: dict[Atom, Size] = field(default_factory=dict)
    keeps_checks: bool = True  # not needed where the same has been computed before
    keeps_effects: bool = True  # a print is not to be repeated

    def size(self, size: Size) -> Size:
        return substitute(size, self.sizes.get) if self.sizes else size

    def get(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(self.values.get(value, value) for value in values)

    def define(self, values: Sequence[Value]) -> tuple[Value, ...]:
        fresh = {}
        for old in filter(None, (value.variable for value in values)):
            fresh[old] = old.twin(self.size(old.low), self.size(old.high))
            self.sizes[old] = Affine.of(fresh[old])
        for value in values:
            shape = tuple(map(self.size, value.shape))
            variable = value.variable and fresh[value.variable]
            self.values[value] = Value(replace(value.type, shape=shape), value.name, variable)
        return self.get(values)

    def node(self, node: Node) -> Node:
        op, operands = map_sizes(node.op, self.size), self.get(node.operands)
        if isinstance(op, ops.Hook):  # whose effects have not happened yet
            inner = replace(self._inner(), keeps_effects=True)
            op = replace(op, graph=inner.graph(op.graph), named=self.get(op.named))
        elif op.subgraphs:
            op = op.with_subgraphs(*(self._inner().graph(each) for each in op.subgraphs))
        return Node(op, operands, self.define(node.results), node.location)

    def _inner(self) -> Cloner:
        return Cloner(dict(self.values), dict(self.sizes), self.keeps_checks, self.keeps_effects)

    def nodes(self, nodes: Iterable[Node]) -> list[Node]:
        return [self.node(node) for node in nodes if self._keeps(node)]

    def _keeps(self, node: Node) -> bool:
        if isinstance(op := node.op, ops.Rethrow):
            return self.keeps_effects or not op.is_of_an_effect
        if isinstance(op, ops.Call) and op.callee.is_effectful and not self.keeps_effects:
            if len(node.results) > 1:
                raise RefcompError(
                    f"The op {op.name} has an effect, and the gradient would run it a second time.",
                    "Call it outside rc.checkpoint, and outside a loop whose length depends on "
                    "the data.",
                    node.location,
                )
            return False
        return self.keeps_checks or not isinstance(op, ops.Check | ops.Raise)

    def graph(self, graph: Graph) -> Graph:
        inputs, nodes = self.define(graph.inputs), self.nodes(graph.nodes)
        return replace(graph, inputs=inputs, nodes=tuple(nodes), outputs=self.get(graph.outputs))

    def inline(
        self, builder: Builder, graph: Graph, operands: Sequence[Value]
    ) -> tuple[Value, ...]:
        self.values.update(zip(graph.inputs, operands, strict=True))
        builder.nodes += self.nodes(graph.nodes)
        return self.get(graph.outputs)
