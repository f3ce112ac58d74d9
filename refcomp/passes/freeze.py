"""Makes constants of some inputs, and computes now what follows from them alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.types import Array
from refcomp.passes.constant_folding import fold_constants
from refcomp.shapes.affine import is_static, static


def freeze(graph: Graph, frozen: Mapping[Value, Array]) -> Graph:
    """Afterwards `frozen` are not inputs. Nothing is folded into more bytes than it came from."""
    if not frozen:
        return graph
    graph, known = fold_constants(graph), dict(frozen)
    nodes = [Node(ops.Constant.of(x), (), (value,), graph.location) for value, x in frozen.items()]
    stored = {value: array.nbytes for value, array in frozen.items()}  # of what each is a view of
    for node in graph.nodes:
        if isinstance(node.op, ops.Constant):
            known[node.result], stored[node.result] = node.op.array, len(node.op.data)
        elif _is_foldable(node) and all(operand in known for operand in node.operands):
            most, result = max(stored[operand] for operand in node.operands), node.result
            is_view = isinstance(node.op, ops.View)
            if is_view or static([result.size])[0] * result.dtype.itemsize <= most:
                with np.errstate(all="ignore"):
                    known[result] = node.op.evaluate(*(known[x] for x in node.operands))
                stored[result] = most
                if not is_view:
                    node = replace(node, op=ops.Constant.of(known[result]), operands=())
        nodes.append(node)
    kept = {x: layout for x, layout in zip(graph.inputs, graph.input_layouts) if x not in frozen}
    layouts = tuple(kept.values())
    return replace(graph, inputs=tuple(kept), input_layouts=layouts, nodes=tuple(nodes))


def _is_foldable(node: Node) -> bool:
    """A gather is not, as the check on its indices may be going to fail."""
    is_plain = isinstance(node.op, ops.View | ops.Pointwise | ops.Reduce | ops.Matmul)
    return is_plain and not node.variables and is_static(node.result.size)
