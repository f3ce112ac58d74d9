"""Reduces a selection without making it: `x[mask].sum()` is `np.where(mask, x, 0).sum()`."""

from __future__ import annotations

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, rewrite
from refcomp.ir.ops.reductions import identity
from refcomp.ir.terms import Term
from refcomp.shapes.affine import bounds, product

# Rows that are not selected are read too. Up to this length they share cache lines with the others.
_MAX_ROW = 16


def reduce_under_masks(graph: Graph) -> Graph:
    """Afterwards no reduction runs along what a mask selects, or pointwise ops of that."""
    if not any(isinstance(node.op, ops.Nonzero) for node in graph.nodes):
        return graph
    masks: dict[Value, Value] = {}  # for each result of Nonzero
    # For each value whose first axis is a selection: the mask, and the same with nothing left out.
    wholes: dict[Value, tuple[Value, Value]] = {}

    def rule(builder: Builder, node: Node) -> Value | None:
        match node.op, node.operands:
            case ops.Nonzero(), [mask]:
                masks[node.result] = mask
            case ops.Gather(), [array, positions] if positions in masks:
                is_short = bounds(product(array.shape[1:]))[1] <= _MAX_ROW
                if is_short and array.shape[0] == masks[positions].shape[0]:
                    wholes[node.result] = (masks[positions], array)
            case ops.Pointwise(), operands if (common := _common_mask(node, wholes)) is not None:
                given = (wholes[x][1] if x in wholes else x for x in operands)
                wholes[node.result] = (common, builder.add(node.op, *given))
            case ops.Reduce(combine, axes), [selected] if selected in wholes and 0 in axes:
                keeps, whole = (Term(builder, value) for value in wholes[selected])
                keeps = keeps.unsqueeze(range(1, len(whole.shape)))
                return (
                    keeps.select(whole, identity(combine, whole.dtype)).reduce(combine, axes).value
                )
        return None

    return rewrite(graph, rule)


def _common_mask(node: Node, wholes: dict[Value, tuple[Value, Value]]) -> Value | None:
    """The one mask by which the operands are selected, if the others do not vary along it."""
    rank = len(node.result.shape)
    along = [x for x in node.operands if len(x.shape) == rank and x.shape[:1] != (1,)]
    if not along or set(along) != wholes.keys() & set(node.operands):
        return None
    first, *others = {wholes[x][0] for x in along}
    return None if others else first
