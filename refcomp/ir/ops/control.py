"""Branches and loops, and the op that turns a value into a size.

A subgraph is closed: what it takes from outside is an operand of its node. Where a size differs
between branches, or from turn to turn, it is one more result, whose variable the others use.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from refcomp.ir.graph import Graph, Node, Op, Value
from refcomp.ir.ops.creation import Constant
from refcomp.ir.ops.effects import Commit
from refcomp.ir.ops.elementwise import Copy
from refcomp.ir.types import BOOL, INT64, Type
from refcomp.shapes.affine import Affine, Size, substitute


@dataclass(frozen=True, eq=False)
class Bind(Op):
    """Its operand, as a result that defines a variable. No two are equal."""

    def infer(self, *operands: Type) -> Type:
        assert (operands[0].dtype, operands[0].shape) == (INT64, ())
        return Type(INT64, ())

    def evaluate(self, *operands: Any) -> Any:
        return operands[0].copy()


class Control(Op):
    """An op that runs subgraphs, Python or a kernel of its own, and has any number of results."""

    @property
    def has_effect(self) -> bool:
        return any(graph.has_effect for graph in self.subgraphs)

    @property
    def own_operands(self) -> int:
        """How many operands come before those that are only passed on."""
        return self.carries if isinstance(self, Loop) else int(isinstance(self, Cond))

    def passed(self, operands: Sequence[Value], graph: Graph) -> list[tuple[Value, Value]]:
        """Each operand that `graph` is given, with the input that it becomes."""
        raise NotImplementedError

    def yielded(self, graph: Graph) -> tuple[Value, ...]:
        """The outputs of `graph` that become the results."""
        raise NotImplementedError

    def assert_fits(self, operands: Sequence[Value], results: Sequence[Value]) -> None:
        for graph in self.subgraphs:
            _assert_alike(self.passed(operands, graph))
            _assert_alike(list(zip(self.yielded(graph), results, strict=True)))


class Opaque(Control):
    """One with no subgraph, into which nothing fuses. `evaluate` gives a list."""

    def with_subgraphs(self, *subgraphs: Graph) -> Self:
        return self

    def updates(self, node: Node) -> list[tuple[Value, Value]]:
        """Each written operand, with the result that it becomes."""
        return []


def _assert_alike(pairs: list[tuple[Value, Value]]) -> None:
    """A size may differ only where it becomes a variable that is defined alongside."""
    fresh: dict[Any, Size] = {to.variable: 0 for _, to in pairs if to.variable}
    for given, to in pairs:
        assert given.dtype == to.dtype and len(given.shape) == len(to.shape)
        assert all(m == n or substitute(n, fresh.get) != n for m, n in zip(given.shape, to.shape))


@dataclass(frozen=True, eq=False)
class Cond(Control):
    """`cond(predicate, *operands)`: the outputs of one branch, which is given the operands."""

    if_true: Graph
    if_false: Graph
    # Set by the schedule: for each input whose memory a branch may write to, its position, and
    # that of the result which is to have that memory.
    donated: tuple[tuple[int, int], ...] = ()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.if_true, self.if_false

    def with_subgraphs(self, *subgraphs: Graph) -> Cond:
        return replace(self, if_true=subgraphs[0], if_false=subgraphs[1])

    def passed(self, operands: Sequence[Value], graph: Graph) -> list[tuple[Value, Value]]:
        assert (operands[0].dtype, operands[0].shape) == (BOOL, ())
        return list(zip(operands[1:], graph.inputs, strict=True))

    def yielded(self, graph: Graph) -> tuple[Value, ...]:
        return graph.outputs

    def spell(self, *operands: str) -> str:
        return f"cond({', '.join(operands)})"


@dataclass(frozen=True, eq=False)
class Loop(Control):
    """`loop(*carries, *others)`: the carries after the last turn of the body.

    The body takes `(index, *carries, *others)` and gives `(goes_on, *carries)`. The index defines a
    variable that counts from `start`. The loop ends at `stop`, or after a turn that does not go on.
    """

    body: Graph
    start: Size
    stop: Size | None

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_subgraphs(self, *subgraphs: Graph) -> Loop:
        return replace(self, body=subgraphs[0])

    @property
    def has_effect(self) -> bool:
        """What follows a loop that never ends must not run."""
        return super().has_effect or (self.stop is None and always_goes_on(self.body))

    @property
    def carries(self) -> int:
        return len(self.body.outputs) - 1

    @property
    def index(self) -> Affine:
        assert self.body.inputs[0].variable
        return Affine.of(self.body.inputs[0].variable)

    def passed(self, operands: Sequence[Value], graph: Graph) -> list[tuple[Value, Value]]:
        return list(zip(operands, graph.inputs[1:], strict=True))

    def yielded(self, graph: Graph) -> tuple[Value, ...]:
        assert (graph.outputs[0].dtype, graph.outputs[0].shape) == (BOOL, ())
        return graph.outputs[1:]

    def spell(self, *operands: str) -> str:
        stop = "" if self.stop is None else f" to {self.stop}"
        return f"loop({', '.join(operands)}) from {self.start}{stop}"


def values_used(node: Node) -> Sequence[Value]:
    """The operands whose contents matter. A commit, at any depth, only names its input."""
    if isinstance(node.op, Commit):
        return node.operands[1:]
    if not (isinstance(node.op, Control) and node.op.has_effect):
        return node.operands
    positions = set(range(node.op.own_operands))
    for graph in node.op.subgraphs:
        inside = {*graph.outputs, *(x for inner in graph.nodes for x in values_used(inner))}
        passed = node.op.passed(node.operands, graph)
        first = len(node.operands) - len(passed)
        positions.update(k for k, (_, to) in enumerate(passed, first) if to in inside)
    return [node.operands[k] for k in sorted(positions)]


def always_goes_on(body: Graph) -> bool:
    producers = {result: node for node in body.nodes for result in node.results}
    node = producers.get(body.outputs[0])
    while node and type(node.op) is Copy:
        node = producers.get(node.operands[0])
    return node is not None and node.op == Constant.of(True)
