"""Constant folding."""

from __future__ import annotations

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, rewrite
from refcomp.ir.terms import Term
from refcomp.ir.types import Array
from refcomp.shapes.affine import is_static, static

MAX_FOLDED_SIZE = 4096  # a larger constant costs as much to load as to compute


def fold_constants(graph: Graph) -> Graph:
    """Afterwards no small value is computed at run time from constants alone.

    An array of equal elements stays a broadcast scalar, whatever its size.
    """
    known: dict[Value, Array] = {}  # a 0-d entry stands for every element of its value

    def rule(builder: Builder, node: Node) -> Value | None:
        if isinstance(node.op, ops.Constant):
            known[node.result] = node.op.array
        if node.op.has_effect or isinstance(node.op, ops.Control | ops.Bind | ops.Hook):
            return None
        if not node.operands or not all(x in known for x in node.operands):
            return None
        arrays = [known[operand] for operand in node.operands]
        is_uniform = not any(array.shape for array in arrays)
        if is_uniform and isinstance(node.op, ops.View):
            folded = arrays[0]
        elif is_uniform and isinstance(node.op, ops.Pointwise):
            folded = np.asarray(node.op.evaluate(*arrays))
        elif not is_uniform and _is_small(node):
            arrays = [np.broadcast_to(a, static(x.shape)) for a, x in zip(arrays, node.operands)]
            folded = np.asarray(node.op.evaluate(*arrays))
        else:
            return None
        constant = Term(builder, builder.add(ops.Constant.of(folded)))
        result = constant.broadcast_to(node.result.shape).value
        known[result] = folded
        return result

    with np.errstate(all="ignore"):
        return rewrite(graph, rule)


def _is_small(node: Node) -> bool:
    sizes = [value.size for value in (node.result, *node.operands)]
    return not node.variables and is_static(*sizes) and max(static(sizes)) <= MAX_FOLDED_SIZE
