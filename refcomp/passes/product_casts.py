"""Lets a matrix product round its own result, or keeps it from that."""

from __future__ import annotations

from collections import Counter

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, map_subgraphs, rewrite
from refcomp.ir.types import FLOAT32, is_half


def fuse_product_casts(graph: Graph) -> Graph:
    """Afterwards no float32 product is stored only to be cast to a 16-bit float."""
    graph = map_subgraphs(graph, fuse_product_casts)
    uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.operands)])
    casts = {
        node.operands[0]: node.result.dtype
        for node in graph.nodes
        if isinstance(node.op, ops.Cast) and is_half(node.result.dtype)
    }

    def rule(builder: Builder, node: Node) -> Value | None:
        if isinstance(node.op, ops.Matmul) and node.op.dtype == FLOAT32:
            if node.result in casts and uses[node.result] == 1:
                return builder.add(ops.Matmul(casts[node.result]), *node.operands)
        is_done = isinstance(node.op, ops.Cast) and node.operands[0].dtype == node.op.dtype
        return node.operands[0] if is_done else None

    return rewrite(graph, rule)


def split_product_casts(graph: Graph) -> Graph:
    """Afterwards no product gives a 16-bit float."""

    def rule(builder: Builder, node: Node) -> Value | None:
        if isinstance(node.op, ops.Matmul) and is_half(node.op.dtype):
            wide = builder.add(ops.Matmul(FLOAT32), *node.operands)
            return builder.add(ops.Cast(node.op.dtype), wide)
        return None

    return rewrite(map_subgraphs(graph, split_product_casts), rule)
