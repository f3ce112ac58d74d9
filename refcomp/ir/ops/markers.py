"""Ops that change no value, and say how to differentiate. `passes.markers` takes them out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from refcomp.ir.graph import Graph, Op, Value
from refcomp.ir.ops.control import Control
from refcomp.ir.ops.elementwise import Copy
from refcomp.ir.types import Type


@dataclass(frozen=True)
class StopGradient(Copy):
    pass


@dataclass(frozen=True, eq=False)
class Again(Copy):
    """No two are equal, so what is computed again from one is not merged with the first time."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def evaluate(self, *operands: Any) -> Any:
        """In the same order: a sum must round as it did, to equal a maximum that was saved."""
        return operands[0].copy("K")

    def spell(self, *operands: str) -> str:
        return f"again({operands[0]})"


@dataclass(frozen=True, eq=False)
class Hook(Op):
    """A function of the user's for the backward pass. Its graph takes the operands.

    It may also write to the arrays `named`, which lie outside the differentiated function.
    """

    graph: Graph
    named: tuple[Value, ...] = ()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return () if self.named else (self.graph,)  # no pass may touch a graph with writes in it

    def with_subgraphs(self, *subgraphs: Graph) -> Any:
        return replace(self, graph=subgraphs[0])

    def infer(self, *operands: Type) -> Type:
        return Type(operands[0].dtype, operands[0].shape)

    def evaluate(self, *operands: Any) -> Any:
        return operands[0].copy()

    def spell(self, *operands: str) -> str:
        return f"{self.name}({', '.join(operands)})"


@dataclass(frozen=True, eq=False)
class OnGrad(Hook):
    """`on_grad(x, *others)` is `x`. Its gradient goes through the hook."""


@dataclass(frozen=True, eq=False)
class RunHook(Hook):
    """`run_hook(gradient, *others)`, for a hook that has an effect."""

    @property
    def has_effect(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Checkpoint(Control):
    """A call of `body`, of which the backward pass is given only the operands."""

    body: Graph

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_subgraphs(self, *subgraphs: Graph) -> Checkpoint:
        return Checkpoint(subgraphs[0])

    def passed(self, operands: Sequence[Value], graph: Graph) -> list[tuple[Value, Value]]:
        return list(zip(operands, graph.inputs, strict=True))

    def yielded(self, graph: Graph) -> tuple[Value, ...]:
        return graph.outputs

    def spell(self, *operands: str) -> str:
        return f"checkpoint({', '.join(operands)})"
