"""Pads the sizes of a matrix product, so that every line of every matrix starts at a whole vector.

Only the inner size is padded with zeros. What lies in the padding of the other two reaches no
element of the result. A padded operand is a store like any other, so its producer fuses into it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, rewrite
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Reshape, Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import Array, DType, Type
from refcomp.passes.simplify import base_values
from refcomp.schedule.memory_order import memory_order
from refcomp.shapes.affine import Shape, Size, is_static
from refcomp.shapes.guesses import typical, typical_count

_VECTOR_BYTES, _LINE_BYTES = 16, 128
# A size goes on to a whole cache line if that adds no more than this share.
_MOST_FOR_A_LINE = 0.03
# An operand of pointwise work that is so many times smaller than its result is cheap to pad too.
_SMALL = 8


@dataclass(frozen=True)
class Trial:
    """One product as two graphs. The padded one makes just the copies that nothing would absorb."""

    dtype: DType
    multiplications: int
    elements: int  # of all three matrices
    plain: Graph
    padded: Graph


def pad_products(graph: Graph, pays: Callable[[Trial], bool]) -> Graph:
    """Afterwards a product has lines that start unaligned only if padding it does not pay."""
    orders = memory_order(graph)

    def inside(node: Node) -> Node:
        if not isinstance(node.op, ops.Control):
            return node
        inner = (orders.with_input_layouts(node, each) for each in node.op.subgraphs)
        done = (replace(pad_products(each, pays), input_layouts=()) for each in inner)
        return replace(node, op=node.op.with_subgraphs(*done))

    graph = replace(graph, nodes=tuple(map(inside, graph.nodes)))
    products = [node for node in graph.nodes if isinstance(node.op, ops.Matmul)]
    layouts = {node: [orders[x].layout for x in node.operands] for node in products}
    plans = {node: plan for node in products if (plan := _plan(node, layouts[node]))}
    if not plans:
        return graph
    costs = _Costs(graph)
    chosen = {
        node.result: plan
        for node, plan in plans.items()
        if pays(_trial(node, plan, layouts[node], costs))
    }
    views = (node.result for node in graph.nodes if isinstance(node.op, ops.View))
    repeated = {x for x in views if orders[x].layout.strides[-1:] == (0,)}
    padder = _Padder(chosen, costs.constants, repeated)
    graph = rewrite(graph, padder.rule)
    outputs, asked = list(graph.outputs), list(graph.output_layouts)
    for k, _ in graph.paddable:
        if outputs[k] in padder.wider and asked[k].is_dense():
            outputs[k] = padder.wider[outputs[k]]
            asked[k] = Layout.dense(outputs[k].shape)
    return replace(graph, outputs=tuple(outputs), output_layouts=tuple(asked))


@dataclass(frozen=True)
class _Plan:
    m: Size
    n: Size
    k: Size
    is_transposed: tuple[bool, ...]  # whether each operand's columns are what lies in lines

    def shapes(self, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        return (*a[:-2], self.m, self.k), (*b[:-2], self.k, self.n)


def _plan(node: Node, layouts: Sequence[Layout]) -> _Plan | None:
    (a, b), itemsize = node.operands, node.operands[0].dtype.itemsize
    is_transposed = tuple(x.order[-1] == len(x.shape) - 2 for x in layouts)
    (m, k), n = a.shape[-2:], b.shape[-1]
    plan = _Plan(
        _aligned(m, itemsize) if is_transposed[0] else m,
        _aligned(n, itemsize),
        k if is_transposed == (True, False) else _aligned(k, itemsize),
        is_transposed,
    )
    return plan if (plan.m, plan.n, plan.k) != (m, n, k) and a.dtype == b.dtype else None


def _aligned(size: Size, itemsize: int) -> Size:
    if not isinstance(size, int) or size * itemsize % _VECTOR_BYTES == 0:
        return size
    line, vector = (-size % (nbytes // itemsize) for nbytes in (_LINE_BYTES, _VECTOR_BYTES))
    return size + (line if line <= _MOST_FOR_A_LINE * size else vector)


class _Costs:
    """Which copies the padding would add to the graph."""

    def __init__(self, graph: Graph) -> None:
        self._bases = base_values(graph)
        self._makers = {x: node.op for node in graph.nodes for x in node.results}
        readers = (node for node in graph.nodes if not isinstance(node.op, ops.View))
        self._reads = Counter(self._bases.get(x, x) for node in readers for x in node.operands)
        self._reads.update(self._bases.get(x, x) for x in graph.outputs)
        paddable = dict(graph.paddable)
        whole = [x for k, x in enumerate(graph.outputs) if k not in paddable]
        self._wanted_dense = {self._bases.get(x, x) for x in whole}
        self.constants: dict[Value, Array] = {}
        for node in graph.nodes:
            is_view = isinstance(node.op, ops.View) and node.operands[0] in self.constants
            if isinstance(node.op, ops.Constant) and node.op.shape:
                self.constants[node.result] = node.op.array
            elif is_view and not node.variables:
                self.constants[node.result] = node.op.evaluate(self.constants[node.operands[0]])

    def copies_operand(self, operand: Value) -> bool:
        base = self._bases.get(operand, operand)
        is_fused = isinstance(self._makers.get(base), ops.Pointwise) and self._reads[base] == 1
        return not is_fused and operand not in self.constants

    def copies_result(self, result: Value) -> bool:
        return result in self._wanted_dense


def _trial(node: Node, plan: _Plan, layouts: Sequence[Layout], costs: _Costs) -> Trial:
    """With a number in place of each symbolic size."""
    plan = _Plan(typical(plan.m), typical(plan.n), typical(plan.k), plan.is_transposed)
    a, b, c = (tuple(map(typical, x.shape)) for x in (*node.operands, node.result))
    dtype = node.operands[0].dtype

    def graph(shapes: Sequence[Shape], compute: Callable[..., Term]) -> Graph:
        builder, inputs = Builder(node.location), tuple(Value(Type(dtype, x)) for x in shapes)
        result = compute(*(Term(builder, x) for x in inputs)).value
        given = tuple(Layout.dense(x, layout.order) for x, layout in zip(shapes, layouts))
        asked = (Layout.dense(result.shape),)
        return Graph("trial", inputs, tuple(builder.nodes), (result,), given, asked, node.location)

    def padded(*operands: Term) -> Term:
        wide = operands[0].emit(node.op, *_padded_operands(operands, plan))
        return _leading(wide, c) if costs.copies_result(node.result) else wide

    choices = zip(node.operands, (a, b), plan.shapes(a, b))
    return Trial(
        dtype,
        multiplications=typical_count(c) * a[-1],
        elements=sum(map(typical_count, (a, b, c))),
        plain=graph((a, b), lambda *operands: operands[0].emit(node.op, *operands)),
        padded=graph(
            [own if costs.copies_operand(x) else wide for x, own, wide in choices], padded
        ),
    )


class _Padder:
    """Pointwise work on a padded product is done on the padding too, and so stays aligned."""

    def __init__(
        self, plans: dict[Value, _Plan], constants: dict[Value, Array], repeated: set[Value]
    ) -> None:
        """The elements in a row of one of the `repeated` are all the same."""
        self._plans, self._constants, self._repeated = plans, constants, repeated
        self.wider: dict[Value, Value] = {}  # for each value, one with longer rows that it starts

    def rule(self, builder: Builder, node: Node) -> Value | None:
        operands = [Term(builder, x) for x in node.operands]
        wider = [Term(builder, self.wider[x]) for x in node.operands if x in self.wider]
        match node.op:
            case ops.Matmul() if plan := self._plans.get(node.result):
                wide = operands[0].emit(node.op, *self._operands(operands, plan))
                wide = wide.slice(len(wide.shape) - 2, 0, node.result.shape[-2])
            case ops.View((Reshape(shape),)) if wider and shape[-1:] == operands[0].shape[-1:]:
                wide = wider[0].reshape((*shape[:-1], wider[0].shape[-1]))
            case ops.Pointwise() if wider and all(
                self._can_widen(x, node.result, wider[0]) for x in node.operands
            ):
                width = wider[0].shape[-1]
                wide = wider[0].emit(node.op, *(self._widened(x, width) for x in operands))
            case _:
                return None
        result = _leading(wide, node.result.shape).value
        if result is not wide.value:
            self.wider[result] = wide.value
        return result

    def _operands(self, operands: Sequence[Term], plan: _Plan) -> list[Term]:
        a, b = operands
        if a.value in self.wider and self.wider[a.value].shape[-2:] == (plan.m, plan.k):
            is_real = a.emit(ops.Iota(plan.k)) < a.shape[-1]
            a = is_real.select(Term(a.builder, self.wider[a.value]), 0)
        shapes = plan.shapes(a.shape, b.shape)
        return _padded_operands([self._folded(*pair) for pair in zip((a, b), shapes)], plan)

    def _folded(self, x: Term, shape: Shape) -> Term:
        """A constant is padded now."""
        if x.value not in self._constants or x.shape == shape or not is_static(*shape):
            return x
        array = np.zeros(shape, x.dtype)  # type: ignore[type-var]
        array[tuple(map(slice, x.shape))] = self._constants[x.value]
        return x.emit(ops.Constant.of(array))

    def _can_widen(self, operand: Value, result: Value, like: Term) -> bool:
        if operand in self.wider:
            return self.wider[operand].shape[-1] == like.shape[-1]
        is_small = _SMALL * typical_count(operand.shape) <= typical_count(result.shape)
        return is_small or operand in self._repeated or operand.shape[-1:] in ((), (1,))

    def _widened(self, x: Term, width: Size) -> Term:
        if x.value in self.wider:
            return Term(x.builder, self.wider[x.value])
        if x.shape[-1:] in ((), (1,)):
            return x
        if x.value in self._repeated:
            return x.slice(len(x.shape) - 1, 0, 1)
        shape = (*x.shape[:-1], width)
        return _padded(self._folded(x, shape), shape, None)


def _padded_operands(operands: Sequence[Term], plan: _Plan) -> list[Term]:
    found = []
    shapes = plan.shapes(*(x.shape for x in operands))
    for x, shape, is_transposed, inner in zip(operands, shapes, plan.is_transposed, (-1, -2)):
        if is_transposed:  # the copy keeps its order in memory
            axes = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
            turned = _padded(x.transpose(axes), tuple(shape[a] for a in axes), -3 - inner)
            found.append(turned.transpose(axes))
        else:
            found.append(_padded(x, shape, inner))
    return found


def _padded(x: Term, shape: Shape, zeroed_axis: int | None) -> Term:
    if x.shape == shape:
        return x
    start = Slice(x.shape, (0,) * len(shape), (1,) * len(shape))
    padded = x.emit(ops.Update((start,)), x.emit(ops.Empty(x.dtype, shape)), x)
    if zeroed_axis is None or x.shape[zeroed_axis] == shape[zeroed_axis]:
        return padded
    rest = Slice.along(shape, zeroed_axis % len(shape), x.shape[zeroed_axis], shape[zeroed_axis])
    return x.emit(ops.Update((rest,)), padded, x.constant(0))


def _leading(x: Term, shape: Shape) -> Term:
    return x.view(Slice(shape, (0,) * len(shape), (1,) * len(shape)))
