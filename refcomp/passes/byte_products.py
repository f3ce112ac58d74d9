"""Lets a matrix product read int8 weights as they are, and widen them as it goes."""

from __future__ import annotations

from collections import Counter

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import (
    Builder,
    Graph,
    Node,
    Value,
    all_nodes,
    map_subgraphs,
    rewrite,
    sizes_in,
)
from refcomp.ir.steps import Broadcast, Steps, apply_steps
from refcomp.ir.terms import Term
from refcomp.ir.types import INT8, Array, is_float, is_half
from refcomp.passes.dead_code import remove_dead_nodes
from refcomp.shapes.affine import is_static, static

# A scale moves to after the sum only if that cannot bring ordinary numbers near an overflow.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-30, 2.0**30


def narrow_products(graph: Graph, widest: int) -> Graph:
    """Afterwards no int8 matrix is widened only to be multiplied: it is the right operand itself.

    That is for floats of up to `widest` bytes. A constant scale for each output channel is applied
    to the product instead.
    """
    casts = (node for node in all_nodes(graph.nodes) if isinstance(node.op, ops.Cast))
    if not any(node.operands[0].dtype == INT8 for node in casts):
        return graph
    graph = map_subgraphs(graph, lambda inner: narrow_products(inner, widest))
    made: dict[Value, Node] = {}
    uses = Counter(x for node in graph.nodes for x in node.operands)

    def rule(builder: Builder, node: Node) -> Value | None:
        made.update(dict.fromkeys(node.results, node))
        if not (isinstance(node.op, ops.Matmul) and is_float(node.operands[0].dtype)):
            return None
        a, b = (Term(builder, operand) for operand in node.operands)
        if a.dtype.itemsize > widest:
            return None
        if found := _weights(b, made, -2):
            return _scaled(product(node.op, a, found[0]), found[1]).value
        if found := _weights(a, made, -1):
            return _scaled(_turned(product(node.op, _turned(b), _turned(found[0]))), found[1]).value
        return None

    def product(op: ops.Matmul, a: Term, b: Term) -> Term:
        """A vector goes along lines of constant weights 1.4 times as fast as across them."""
        made.update(
            {node.result: node for node in a.builder.nodes[-3:] if isinstance(node.op, ops.View)}
        )
        source, steps = _behind(b.value, made)
        if source and isinstance(source.op, ops.Constant) and uses[source.result] == 1:
            if set(a.shape[:-1]) == {1} and is_static(*sizes_in(steps)):
                lines = apply_steps(source.op.array, steps).swapaxes(-1, -2)
                if lines.strides[-1] != 1 and lines.size == source.result.size:
                    b = _turned(a.constant(lines, INT8))
        return a.emit(op, a, b)

    return remove_dead_nodes(rewrite(graph, rule))


def _turned(x: Term) -> Term:
    rank = len(x.shape)
    return x.transpose([*range(rank - 2), rank - 1, rank - 2])


def _scaled(product: Term, scale: Array | None) -> Term:
    return product if scale is None else product * product.constant(scale)


def _behind(value: Value, made: dict[Value, Node]) -> tuple[Node | None, Steps]:
    """The node that computes what this is a view of."""
    steps: Steps = ()
    while (node := made.get(value)) and isinstance(node.op, ops.View):
        value, steps = node.operands[0], (*node.op.steps, *steps)
    return node, steps


def _weights(x: Term, made: dict[Value, Node], inner: int) -> tuple[Term, Array | None] | None:
    """The int8s that `x` is made of, and their scale, which is the same along the axis `inner`."""
    node, steps = _behind(x.value, made)
    if node and isinstance(node.op, ops.Cast) and node.operands[0].dtype == INT8:
        return Term(x.builder, node.operands[0]).view(*steps), None
    if not node or node.op != ops.Ufunc(np.multiply) or is_half(x.dtype):
        return None
    for wide, factor in (node.operands, node.operands[::-1]):
        (cast, cast_steps), (constant, own) = _behind(wide, made), _behind(factor, made)
        if not (cast and isinstance(cast.op, ops.Cast) and cast.operands[0].dtype == INT8):
            continue
        whole = Broadcast(node.result.shape)
        is_fixed = is_static(*sizes_in((*own, whole, *steps)))
        if constant and isinstance(constant.op, ops.Constant) and is_fixed:
            spread = np.broadcast_to(apply_steps(constant.op.array, own), static(whole.shape))
            if (scale := _by_channel(apply_steps(spread, steps), inner)) is not None:
                return Term(x.builder, cast.operands[0]).view(*cast_steps, whole, *steps), scale
    return None


def _by_channel(scale: Array, inner: int) -> Array | None:
    if scale.strides[inner] or not scale.size:
        return None
    first = scale[(..., slice(1)) if inner == -1 else (..., slice(1), slice(None))]
    is_moderate = (np.abs(first) >= _LEAST_SCALE) & (np.abs(first) <= _GREATEST_SCALE)
    return first if is_moderate.all() else None
