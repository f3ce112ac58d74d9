"""What the transforms build with: zeros, sums over broadcast axes, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, subgraph
from refcomp.ir.steps import Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import INT64, DType, Kind, Type, widened
from refcomp.shapes.affine import GREATEST, Affine, Shape, Size, Variable

Values = Sequence[Value]


def filled(builder: Builder, number: float, dtype: DType, shape: Shape = ()) -> Term:
    return Term(builder, builder.add(ops.Constant.of(number, dtype))).broadcast_to(shape)


def size_value(builder: Builder, size: Size) -> Value:
    return builder.add(ops.Constant.of(size, INT64) if isinstance(size, int) else ops.SizeOf(size))


def bound(builder: Builder, value: Value, variable: Variable) -> Affine:
    result = Value(Type(INT64, (), Kind.PYTHON), variable=variable)
    builder.nodes.append(Node(ops.Bind(), (value,), (result,), builder.location))
    return Affine.of(variable)


def summed_to(x: Term, shape: Shape) -> Term:
    """The transpose of broadcasting `shape` to that of `x`."""
    extra = len(x.shape) - len(shape)
    axes = [k for k, n in enumerate(x.shape) if k < extra or n != shape[k - extra]]
    if axes:
        x = x.astype(widened(x.dtype)).reduce(np.add, axes).astype(x.dtype)
    return x.reshape(shape)


def flipped(x: Term, axis: int) -> Term:
    starts = tuple(n - 1 if k == axis else 0 for k, n in enumerate(x.shape))
    return x.view(Slice(x.shape, starts, tuple(-1 if k == axis else 1 for k in range(len(starts)))))


def taken_by(builder: Builder, own: Values, outputs: Values) -> list[Value]:
    """What the builder's nodes and these outputs use from outside."""
    defined = {*own, *(result for node in builder.nodes for result in node.results)}
    used = [*(operand for node in builder.nodes for operand in node.operands), *outputs]
    return [value for value in dict.fromkeys(used) if value not in defined]


def branch(builder: Builder, condition: Value, *sides: Callable[[Builder], Values]) -> list[Value]:
    """A `Cond` of two sides, which may use any value in scope, and give values of equal types."""
    inner = [Builder(builder.location) for _ in sides]
    outputs = [list(side(each)) for side, each in zip(sides, inner)]
    taken = list(
        dict.fromkeys(x for pair in zip(inner, outputs) for x in taken_by(pair[0], (), pair[1]))
    )
    true, false = (
        subgraph(name, taken, each.nodes, given, builder.location)
        for name, each, given in zip(("if_true", "if_false"), inner, outputs)
    )
    results = [Value(Type(x.dtype, x.shape), x.name) for x in outputs[0]]
    builder.nodes.append(
        Node(ops.Cond(true, false), (condition, *taken), tuple(results), builder.location)
    )
    return results


def repeat(
    builder: Builder,
    count: Size,
    carries: Values,
    turn: Callable[[Builder, Affine, Values], Values],
    varying: Collection[tuple[int, int]] = (),
) -> list[Value]:
    """A `Loop` of `count` turns. `varying` lists the (carry, axis) whose size may change."""

    def like_carries() -> tuple[list[Value], list[Value]]:
        sizes = {place: Variable("size", 0, GREATEST) for place in varying}
        shapes = (
            tuple(
                Affine.of(sizes[k, axis]) if (k, axis) in sizes else n
                for axis, n in enumerate(x.shape)
            )
            for k, x in enumerate(carries)
        )
        arrays = [Value(Type(x.dtype, shape), x.name) for x, shape in zip(carries, shapes)]
        return [Value(Type(INT64, ()), variable=variable) for variable in sizes.values()], arrays

    def with_sizes(where: Builder, values: Values) -> list[Value]:
        return [*(size_value(where, values[k].shape[axis]) for k, axis in varying), *values]

    inner, index = Builder(builder.location), Variable("turn", 0, count - 1)
    sizes, arrays = like_carries()
    own = [Value(Type(INT64, (), Kind.PYTHON), variable=index), *sizes, *arrays]
    given = with_sizes(inner, turn(inner, Affine.of(index), arrays))
    outputs = [inner.add(ops.Constant.of(True)), *given]
    taken = taken_by(inner, own, outputs)
    body = subgraph("body", [*own, *taken], inner.nodes, outputs, builder.location)
    sizes, results = like_carries()
    operands = (*with_sizes(builder, carries), *taken)
    builder.nodes.append(
        Node(ops.Loop(body, 0, count), operands, (*sizes, *results), builder.location)
    )
    return results


def producers(graph: Graph) -> dict[Value, Node]:
    return {result: node for node in graph.nodes for result in node.results}
