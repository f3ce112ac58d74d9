"""The gradient of attention: one more op, whose mod is the gradient of the forward one's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.dense_attention import attend
from refcomp.ir.graph import Builder, Graph, Value, subgraph
from refcomp.ir.ops.attention import SCORE, Mod
from refcomp.ir.terms import Term
from refcomp.ir.types import widened

Joint = Callable[[Graph, Sequence[int], Sequence[int]], Graph]


def attention_gradients(
    op: ops.Attention,
    operands: Sequence[Term],
    results: Sequence[Term],
    cotangents: Sequence[Term],
    varied: Collection[int],
    joint: Joint,
) -> dict[int, Term]:
    """By the position of the operand."""
    (out, lse, lost), (g, g_lse, _), first = results, cotangents, len(operands) - op.captures
    # The op's weights are too large by this for each row, and all that it gives is linear in these.
    factor, wide = (-lost).call(np.exp), g.astype(lse.dtype)
    delta = ((out.astype(lse.dtype) * wide).reduce(np.add, [3]) - g_lse) * factor
    g = (wide * factor.unsqueeze([3])).astype(g.dtype)
    settings = {each.name: getattr(op, each.name) for each in fields(op)}
    settings["mod"] = _derived(op.mod, {k - first for k in varied}, joint)
    backward = ops.AttentionGradient(**settings, sum_dtype=widened(op.dtype))
    found = attend(backward, [*operands, lse, delta, g])
    places = [0, 1, 2, *(first + number for number in backward.wanted)]
    return {k: x.astype(operands[k].dtype) for k, x in zip(places, found)}


def _derived(mod: Mod, wanted: Collection[int], joint: Joint) -> Mod:
    """A zero is added to each element that is looked up, and the gradient of that is its own."""
    graph, builder = mod.graph, Builder(mod.graph.location)
    taps, zeros = [], []
    for node in graph.nodes:
        if isinstance(node.op, ops.Lookup) and node.op.number in wanted:
            zeros.append(Value(node.result.type))
            taps.append((node.op.number, node.operands))
            operands = [builder.add(node.op, *node.operands), zeros[-1]]
            builder.add_node(ops.Ufunc(np.add), operands, node.results)
        else:
            builder.nodes.append(node)
    indices = [index for _, own in taps for index in own]
    inputs, outputs = [*graph.inputs, *zeros], [*graph.outputs, *indices]
    nudged = subgraph(graph.name, inputs, builder.nodes, outputs, graph.location)
    both = joint(nudged, [0, *range(len(graph.inputs), len(inputs))], [SCORE])

    builder, g = Builder(graph.location), Value(graph.inputs[0].type, "g")
    nothing = [builder.add(ops.Constant.of(-0.0, zero.dtype)) for zero in zeros]
    score, keep, *rest = Cloner().inline(builder, both, [*graph.inputs, *nothing, g])
    places, (of_score, *of_taps) = iter(rest), rest[len(indices) :]
    of_taps = [Term(builder, x).astype(widened(x.dtype)).value for x in of_taps]
    tapped = [x for (_, own), y in zip(taps, of_taps) for x in (y, *(next(places) for _ in own))]
    inputs, outputs = [*graph.inputs, g], [score, keep, of_score, *tapped]
    derived = replace(
        graph, inputs=tuple(inputs), nodes=tuple(builder.nodes), outputs=tuple(outputs)
    )
    return Mod(derived, tuple(number for number, _ in taps))
