"""What attention means, in ordinary ops on all the scores at once.

This is the oracle's definition. It also serves a back end without the kernels, and derivatives for
which there is no kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Value
from refcomp.ir.ops.attention import KEEP, SCORE, SCORE_GRADIENT, Mod, Parts
from refcomp.ir.ops.elementwise import broadcast
from refcomp.ir.terms import Term
from refcomp.ir.types import INT64, DType, Type, widened
from refcomp.shapes.affine import Shape, Size


def attend(op: ops.Attention, operands: Sequence[Term]) -> list[Term]:
    """Adds the node itself."""
    builder, values = operands[0].builder, [x.value for x in operands]
    results = [Value(each) for each in op.result_types(values)]
    builder.add_node(op, values, results)
    return [Term(builder, x) for x in results]


def spread(
    mod: Mod,
    inputs: Sequence[Term],
    outputs: Sequence[Value],
    captures: Sequence[Term],
    numbers: Sequence[Size],
) -> list[Term]:
    """These values of the mod, for inputs that are arrays. Each has only the axes that it needs."""
    known, like = dict(zip(mod.graph.inputs, inputs)), inputs[-1]
    for node in mod.nodes_for(outputs):
        operands = [known[x] for x in node.operands]
        if isinstance(op := node.op, ops.Lookup):
            source = captures[op.number]
            known[node.result] = like.emit(ops.Gather(), source, *operands) if operands else source
        elif isinstance(op, ops.Number):
            known[node.result] = like.constant(numbers[op.number], INT64)
        else:
            known[node.result] = like.emit(op, *operands)
    return [known[x] for x in outputs]


def positions(like: Term, shape: Shape) -> list[Term]:
    """For each axis, its indices along that axis."""
    axes = range(len(shape))
    return [like.emit(ops.Iota(shape[k])).unsqueeze([a for a in axes if a != k]) for k in axes]


def dense(op: ops.Attention, operands: Sequence[Term]) -> list[Term]:
    problem = _Dense(op, op.parts(operands))
    results = problem.gradients(op) if isinstance(op, ops.AttentionGradient) else problem.forward()
    types = op.result_types([x.value for x in operands])
    return [x.astype(each.dtype).broadcast_to(each.shape) for x, each in zip(results, types)]


class _Dense:
    def __init__(self, op: ops.Attention, parts: Parts[Term]) -> None:
        self.op, self.parts, self.dtype = op, parts, widened(parts.q.dtype)
        self.q = parts.q.astype(self.dtype)
        self.k, self.v = (self._in_order(x).astype(self.dtype) for x in (parts.k, parts.v))
        self.shape = (*self.q.shape[:3], self.k.shape[2])
        self.inputs = [self._times(self.q, _turned(self.k)) * op.scale]
        self.inputs += positions(self.q, self.shape)
        score, self.keep = self._spread([op.mod.graph.outputs[k] for k in (SCORE, KEEP)])
        self.score = self.keep.select(score, -np.inf).broadcast_to(self.shape)

    def _in_order(self, x: Term) -> Term:
        if (pages := self.parts.pages) is None:
            return x
        x = x.emit(ops.Gather(), x, pages.astype(INT64)).transpose([0, 2, 1, 3, 4])
        return x.reshape((*x.shape[:2], x.shape[2] * x.shape[3], x.shape[4]))

    def _spread(self, outputs: Sequence[Value]) -> list[Term]:
        return spread(self.op.mod, self.inputs, outputs, self.parts.captures, self.op.numbers)

    def _grouped(self, x: Term) -> Term:
        """The rows of all the heads that share keys, one after another."""
        (batch, heads, rows, width), shared = x.shape, self.k.shape[1]
        group = 1 if heads == shared else heads // shared
        return x.reshape((batch, shared, group * rows, width))

    def _times(self, x: Term, by: Term) -> Term:
        product = x.emit(ops.Matmul(self.dtype), self._grouped(x), by)
        return product.reshape((*x.shape[:3], by.shape[3]))

    def forward(self) -> list[Term]:
        peak = self.score.reduce(np.maximum, [3])
        is_empty = peak.equals(-np.inf)
        shift = is_empty.select(0, peak)
        weights = (self.score - shift.unsqueeze([3])).call(np.exp)
        total = weights.reduce(np.add, [3])
        total = total if self.op.keeps_nan else is_empty.select(1, total)
        out = self._times(weights / total.unsqueeze([3]), self.v)
        # The shares are weighed by their lse, so each may be the whole.
        rest = (total / self.op.splits if self.op.splits > 1 else total).call(np.log)
        lse = shift + rest
        found = [out, is_empty.select(-np.inf, lse), is_empty.select(0, shift - lse + rest)]
        return [x.unsqueeze([3]) for x in found] if self.op.splits > 1 else found

    def gradients(self, op: ops.AttentionGradient) -> list[Term]:
        lse, delta, g = (x.astype(self.dtype) for x in self.parts.rest)
        shift = lse if op.keeps_nan else lse.equals(-np.inf).select(0, lse)
        weights = (self.score - shift.unsqueeze([3])).call(np.exp)
        self.inputs.append(weights * (self._times(g, _turned(self.v)) - delta.unsqueeze([3])))
        (of_score,) = self._spread([op.mod.graph.outputs[SCORE_GRADIENT]])
        of_score = self.keep.select(of_score, 0).broadcast_to(self.shape) * op.scale
        product = ops.Matmul(self.dtype)
        found = [self._times(of_score, self.k)]
        for x, y in ((of_score, self.q), (weights, g)):
            found.append(x.emit(product, _turned(self._grouped(x)), self._grouped(y)))
        assert op.sum_dtype
        return found + [self._of_capture(op, number, op.sum_dtype) for number in op.wanted]

    def _of_capture(self, op: ops.Attention, number: int, dtype: DType) -> Term:
        captures = self.parts.captures
        total = self.q.constant(0, dtype).broadcast_to(captures[number].shape)
        for tap, value, at in op.mod.tapped([len(x.shape) for x in captures]):
            if tap != number:
                continue
            part, *indices = self._spread([value, *at])
            part = self.keep.select(part.astype(dtype), 0).broadcast_to(self.shape)
            shape = broadcast((1,) * 4, *(index.shape for index in indices))
            same = [axis for axis, n in enumerate(shape) if n == 1]
            part = part.reduce(np.add, same).unsqueeze(same) if same else part
            if indices:
                indices = [index.broadcast_to(shape) for index in indices]
                total = part.emit(ops.Scatter((), np.add), total, part, *indices)
            else:
                total = total + part.reshape(())
        return total


def _turned(x: Term) -> Term:
    return x.transpose([0, 1, 3, 2])


def evaluate(op: ops.Attention, operands: Sequence[Any]) -> list[Any]:
    builder = Builder(op.mod.graph.location)
    arrays = {Value(Type(x.dtype, x.shape)): x for x in operands}
    results = dense(op, [Term(builder, value) for value in arrays])
    for node in builder.nodes:
        arrays[node.result] = np.asarray(node.op.evaluate(*(arrays[x] for x in node.operands)))
    return [np.array(arrays[x.value]) for x in results]
