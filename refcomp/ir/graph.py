"""Graphs, their nodes and values, and the builder that makes them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

from refcomp.errors import Location
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Step
from refcomp.ir.types import DType, Kind, Type
from refcomp.shapes.affine import Affine, Shape, Size, Variable, product, variables

T = TypeVar("T")


class Op:
    """A primitive with its static parameters. Equal ops on equal operands give equal results."""

    may_hold_sizes: ClassVar[bool] = True  # among its parameters

    @property
    def has_effect(self) -> bool:
        return False

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return ()

    def with_subgraphs(self, *subgraphs: Graph) -> Self:
        raise NotImplementedError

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
    # For an int64 scalar: the variable that it defines, from here to the end of its graph.
    variable: Variable | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def size(self) -> Size:
        return product(self.shape)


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

    @property
    def variables(self) -> set[Variable]:
        """Those that must be defined before it. A size can be the only use of another node."""
        shapes = [n for result in self.results for n in result.type.shape if type(n) is not int]
        if not (shapes or self.op.may_hold_sizes):
            return set()
        used = variables(*sizes_in(tuple(vars(self.op).values())), *shapes)
        used.update(*(graph.free_variables for graph in self.op.subgraphs))
        return used.difference(result.variable for result in self.results)


@dataclass(frozen=True)
class Graph:
    """A program in SSA form, closed over its inputs. Nodes with effects run in the order given.

    Values inside have no layout. Inputs come with one, and each output is asked for in one: the
    layout that NumPy would give it. A subgraph needs no layouts, and its sizes may use the
    variables of the graphs around it.
    """

    name: str
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    input_layouts: tuple[Layout, ...]
    output_layouts: tuple[Layout, ...]
    location: Location  # of the function
    # The outputs, by position, that a pass may pad: the caller takes only this shape's worth.
    paddable: tuple[tuple[int, Shape], ...] = ()

    @functools.cached_property
    def has_effect(self) -> bool:
        return any(node.op.has_effect for node in self.nodes)

    @functools.cached_property
    def free_variables(self) -> frozenset[Variable]:
        used = variables(*(size for value in self.inputs for size in value.shape))
        used.update(*(node.variables for node in self.nodes))
        values = [*self.inputs, *(result for node in self.nodes for result in node.results)]
        return frozenset(used.difference(value.variable for value in values))

    def __str__(self) -> str:
        from refcomp.ir.printer import print_graph

        return print_graph(self)

    __repr__ = __str__


def subgraph(
    name: str, inputs: list[Value], nodes: list[Node], outputs: list[Value], location: Location
) -> Graph:
    return Graph(name, tuple(inputs), tuple(nodes), tuple(outputs), (), (), location)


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

    def add_node(self, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
        self.nodes.append(Node(op, tuple(operands), tuple(results), self.location))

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


def map_subgraphs(graph: Graph, function: Callable[[Graph], Graph]) -> Graph:
    """Apply `function` to the subgraphs of the graph's own nodes."""

    def mapped(node: Node) -> Node:
        return replace(node, op=node.op.with_subgraphs(*map(function, node.op.subgraphs)))

    if not any(node.op.subgraphs for node in graph.nodes):
        return graph
    return replace(graph, nodes=tuple(mapped(n) if n.op.subgraphs else n for n in graph.nodes))


def all_nodes(nodes: tuple[Node, ...] | list[Node]) -> Iterator[Node]:
    """The nodes, each followed by those of its subgraphs."""
    for node in nodes:
        yield node
        for graph in node.op.subgraphs:
            yield from all_nodes(graph.nodes)


def sizes_in(x: Any) -> Iterator[Affine]:
    """The symbolic sizes in a step, a layout, or tuples of these and of anything else."""
    if isinstance(x, Affine):
        yield x
    elif isinstance(x, tuple):
        for item in x:
            yield from () if type(item) is int else sizes_in(item)
    elif isinstance(x, Step | Layout):
        yield from sizes_in(tuple(getattr(x, name) for name in x.__match_args__))


def map_sizes(x: T, function: Callable[[Affine], Size]) -> T:
    """An op, or what `sizes_in` takes, with `function` applied to each symbolic size."""
    given: Any = x
    if isinstance(x, Affine):
        given = function(x)
    elif isinstance(x, tuple):
        given = tuple(item if type(item) is int else map_sizes(item, function) for item in x)
    elif isinstance(x, Op | Step | Layout):
        fields = dataclasses.fields(given)
        given = type(given)(*(map_sizes(getattr(x, each.name), function) for each in fields))
    return given  # type: ignore[no-any-return]
