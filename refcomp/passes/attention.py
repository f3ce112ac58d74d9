"""Fits each attention op to what a back end's kernels take, or else writes it out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.dense_attention import attend, dense
from refcomp.ir.graph import Builder, Graph, all_nodes, map_subgraphs
from refcomp.ir.terms import Term
from refcomp.ir.types import FLOAT64, DType, widened
from refcomp.passes.decompose import decompose
from refcomp.passes.find_attention import find_attention
from refcomp.passes.markers import remove_markers
from refcomp.passes.simplify import simplify
from refcomp.shapes.affine import Size, is_static
from refcomp.shapes.guesses import typical

Rule = Callable[[ops.Attention, list[Term]], Sequence[Term] | None]

_LEAST_KEYS_TO_FIND, _LEAST_KEYS_IN_A_SHARE = 32, 128
_SYMBOLIC_BATCH = 2  # a guess on the low side, since too many shares cost less than too few


@dataclass(frozen=True)
class AttentionKernels:
    """What a back end's kernels can do."""

    dtypes: Callable[[DType], bool]
    widest_head: int
    most_decoded: int  # up to so many queries, the keys are shared out
    pieces: int  # until there are so many pieces of work
    gives_wide: bool = False  # results of at least 32 bits, and sums for captures of 64

    def takes(self, dtype: DType, *widths: Size) -> bool:
        fits = is_static(*widths) and max(map(typical, widths)) <= self.widest_head
        return fits and self.dtypes(dtype)


def _rewritten(graph: Graph, rule: Rule) -> Graph:
    if not any(isinstance(node.op, ops.Attention) for node in all_nodes(graph.nodes)):
        return graph
    builder = Builder(graph.location)
    for node in map_subgraphs(graph, lambda inner: _rewritten(inner, rule)).nodes:
        builder.location, operands = node.location, [Term(builder, x) for x in node.operands]
        if not isinstance(node.op, ops.Attention) or (found := rule(node.op, operands)) is None:
            builder.nodes.append(node)
            continue
        for new, old in zip(found, node.results):
            builder.add_node(ops.Copy(), [new.value], [old])
    return replace(graph, nodes=tuple(builder.nodes))


def write_out(graph: Graph, chooses: Callable[[ops.Attention], bool] = lambda op: True) -> Graph:
    """Afterwards the chosen ops are ordinary ones, on all the scores at once."""
    return _rewritten(graph, lambda op, operands: dense(op, operands) if chooses(op) else None)


def fit_attention(graph: Graph, kernels: AttentionKernels | None) -> Graph:
    """Afterwards each op that is left is one that the kernels take, with a mod of core ops."""

    def rule(op: ops.Attention, operands: list[Term]) -> Sequence[Term]:
        op = replace(op, mod=replace(op.mod, graph=simplify(remove_markers(op.mod.graph))))
        q, k, v = operands[:3]
        if not (kernels and kernels.takes(q.dtype, q.shape[3], v.shape[3])) or _is_empty(q, k, v):
            return dense(op, operands)
        core = simplify(decompose(op.mod.graph, lambda *_: False))
        types, wide = op.result_types([x.value for x in operands]), widened(q.dtype)
        op = replace(op, mod=replace(op.mod, graph=core))
        op = replace(op, dtype=wide) if kernels.gives_wide else op
        if not isinstance(op, ops.AttentionGradient):
            if op.block:  # so that the table by columns need not be made
                operands[4] = operands[3]
            found = _shared_out(op, operands, kernels)
        elif kernels.gives_wide:
            found = attend(
                replace(op, sum_dtype=FLOAT64), [*operands[:-1], operands[-1].astype(wide)]
            )
        else:
            found = attend(op, operands)
        return [x.astype(each.dtype) for x, each in zip(found, types)]

    if kernels:
        graph = find_attention(graph, _LEAST_KEYS_TO_FIND, kernels.takes)
    return _rewritten(graph, rule)


def _is_empty(*arrays: Term) -> bool:
    return any(0 in x.shape for x in arrays)


def _shared_out(op: ops.Attention, operands: list[Term], kernels: AttentionKernels) -> list[Term]:
    """A few queries would leave most of the machine idle, so the keys are split among it."""
    shapes = op.parts([x.shape for x in operands])
    (batch, heads, queries, _), keys = shapes.q, op.key_count(shapes)
    pieces = (batch if isinstance(batch, int) else _SYMBOLIC_BATCH) * typical(heads)
    splits = min(kernels.pieces // pieces, typical(keys) // _LEAST_KEYS_IN_A_SHARE)
    if splits < 2 or not isinstance(queries, int) or queries > kernels.most_decoded:
        return attend(op, operands)
    shares = replace(op, splits=splits, dtype=widened(op.dtype), keeps_nan=False)
    outs, lses, lost = attend(shares, operands)
    peak = lses.reduce(np.maximum, [3])
    is_empty = peak.equals(-np.inf)
    weights = (lses - is_empty.select(0, peak).unsqueeze([3]) + lost).call(np.exp)
    total = weights.reduce(np.add, [3])
    weights = weights / (total if op.keeps_nan else is_empty.select(1, total)).unsqueeze([3])
    out = (outs * weights.unsqueeze([4])).reduce(np.add, [3])
    lse = peak + (rest := total.call(np.log))
    return [out, is_empty.select(-np.inf, lse), is_empty.select(0, peak - lse + rest)]
