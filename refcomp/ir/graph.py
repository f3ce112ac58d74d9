"""Graphs, their nodes and values, and the builder that makes them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from refcomp.errors import Location
from refcomp.ir.layout import Layout
from refcomp.ir.types import DType, Kind, Type
from refcomp.shapes.affine import static


class Op:
    """A primitive with its static parameters. Equal ops on equal operands give equal results."""

    has_effect: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def infer(self, *operands: Type) -> Type | None:
        """The result's dtype and shape, or None for no result. Asserts that the operands fit."""
        raise NotImplementedError

    def evaluate(self, *operands: Any) -> Any:
        """The oracle: what the op means, in plain NumPy."""
        raise NotImplementedError

    def spell(self, *operands: str) -> str:
        parameters = [f"{name}={value}" for name, value in vars(self).items()]
        return f"{self.name}({', '.join([*operands, *parameters])})"


@dataclass(eq=False, slots=True)
class Value:
    type: Type
    name: str = ""  # the user's variable, if there is one: only for reading

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes as numbers, for code that cannot work on symbols."""
        return static(self.type.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    op: Op
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    location: Location

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only


@dataclass(frozen=True)
class Graph:
    """A program in SSA form, closed over its inputs. Nodes with effects run in the order given.

    Values inside have no layout. Inputs come with one, and each output is asked for in one: the
    layout that NumPy would give it.
    """

    name: str
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    input_layouts: tuple[Layout, ...]
    output_layouts: tuple[Layout, ...]
    location: Location  # of the function

    def __str__(self) -> str:
        from refcomp.ir.printer import print_graph

        return print_graph(self)

    __repr__ = __str__


class Builder:
    """Collects nodes, giving each the current location."""

    def __init__(self, location: Location) -> None:
        self.nodes: list[Node] = []
        self.location = location

    def add(self, op: Op, *operands: Value, kind: Kind = Kind.ARRAY) -> Value:
        inferred = op.infer(*(operand.type for operand in operands))
        assert inferred is not None
        device = next((v.type.device for v in operands if v.type.device != "cpu"), "cpu")
        result = Value(Type(inferred.dtype, inferred.shape, kind, device))
        self.nodes.append(Node(op, operands, (result,), self.location))
        return result

    def add_effect(self, op: Op, *operands: Value) -> None:
        self.nodes.append(Node(op, operands, (), self.location))


def rewrite(graph: Graph, rule: Callable[[Builder, Node], Value | None]) -> Graph:
    """Offer each node to `rule`, which builds a replacement for its result or returns None."""
    builder = Builder(graph.location)
    replaced: dict[Value, Value] = {}
    for node in graph.nodes:
        if not replaced.keys().isdisjoint(node.operands):
            operands = tuple(replaced.get(operand, operand) for operand in node.operands)
            node = Node(node.op, operands, node.results, node.location)
        builder.location = node.location
        if (new := rule(builder, node)) is None:
            builder.nodes.append(node)
        else:
            new.name = new.name or node.result.name
            replaced[node.result] = new
    outputs = tuple(replaced.get(output, output) for output in graph.outputs)
    return replace(graph, nodes=tuple(builder.nodes), outputs=outputs)
