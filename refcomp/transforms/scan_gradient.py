"""The gradient of an associative scan, as one scan in the other direction.

With `y[t] = f(y[t - 1], x[t])`, the gradient `h[t]` of `y[t]` is `g[t] + M[t] h[t + 1]`, where
`M[t]` is the transposed Jacobian of `f` by its earlier element. Maps of that form compose
associatively. `M` has an entry for each pair of leaves, so the memory is linear in the length.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import replace

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Value, subgraph
from refcomp.ir.terms import Term
from refcomp.ir.types import Type, is_inexact
from refcomp.transforms.building import filled
from refcomp.transforms.derivatives import ends

PullBack = Callable[..., dict[Value, Value]]
Matrix = dict[tuple[int, int], Term]  # without the entries that are always zero


def scan_gradients(
    op: ops.AssociativeScan, leaves: list[Term], varied: list[int], g: Term, pull_back: PullBack
) -> list[Term | None]:
    builder, count = g.builder, len(leaves)
    before, after = ends(g, op.axis)[:: -1 if op.reverse else 1]
    results = [g.emit(replace(op, output=k), *leaves) for k in range(count)]
    elements = [*(y.view(before) for y in results), *(x.view(after) for x in leaves)]

    def through_combine(wanted: list[int], cotangents: dict[int, Term]) -> dict[int, Term]:
        inner, inputs = Builder(builder.location), [g.emit(ops.Copy(), x).value for x in elements]
        known = dict(zip(op.combine.inputs, inputs))
        for node in op.combine.nodes:
            inner.location = node.location
            known[node.result] = inner.add(node.op, *(known[x] for x in node.operands))
        outputs = [known[output] for output in op.combine.outputs]
        graph = subgraph("combine", inputs, inner.nodes, outputs, builder.location)
        given = [(outputs[k], term.value) for k, term in cotangents.items()]
        found = pull_back(builder, graph, [inputs[k] for k in wanted], given)
        return {k: Term(builder, found[inputs[k]]) for k in wanted if inputs[k] in found}

    floats = [k for k, leaf in enumerate(leaves) if is_inexact(leaf.dtype)]
    matrix: Matrix = {}
    reached = [op.output]
    for j in reached:  # grows, to the leaves that the output depends on through any number of steps
        ones = filled(builder, 1, leaves[j].dtype, before.shape)
        for i, entry in through_combine(floats, {j: ones}).items():
            zeros = filled(builder, 0, entry.dtype, g.shape)
            matrix[i, j] = g.emit(ops.Update((before,)), zeros, entry).astype(g.dtype)
            reached += [i] * (i not in reached)
    vector = {k: g if k == op.output else filled(builder, 0, g.dtype, g.shape) for k in reached}
    whole = {k: h.astype(leaves[k].dtype) for k, h in _solved(op, matrix, vector).items()}
    later = through_combine(
        [count + k for k in varied], {k: h.view(after) for k, h in whole.items()}
    )
    gradients: list[Term | None] = [None] * count
    for k in varied:  # the first element is its own result
        first = whole.get(k) or filled(builder, 0, leaves[k].dtype, g.shape)
        gradients[k] = g.emit(
            ops.Update((after,)), first, later.get(count + k) or first.constant(0)
        )
    return gradients


def _solved(op: ops.AssociativeScan, matrix: Matrix, vector: dict[int, Term]) -> dict[int, Term]:
    """`h[t] = vector[t] + matrix[t] h[t + 1]`, in the direction opposite to the op's."""
    like = next(iter(vector.values()))
    for k, i, j in itertools.product(vector, repeat=3):  # the entries that a product can have
        if (i, k) in matrix and (k, j) in matrix and (i, j) not in matrix:
            matrix[i, j] = filled(like.builder, 0, like.dtype, like.shape)
    keys: list[object] = [*vector, *matrix]
    scalar = Builder(like.builder.location)
    old, new = ({key: Term(scalar, Value(Type(like.dtype, ()))) for key in keys} for _ in range(2))

    def times(i: int, column: Callable[[int], object]) -> list[Term]:
        return [new[i, k] * old[column(k)] for k in vector if (i, k) in new and column(k) in old]

    sums = [[new[i], *times(i, lambda k: k)] for i in vector]
    sums += [times(i, lambda k, j=j: (k, j)) or [new[i, j].constant(0)] for i, j in matrix]  # type: ignore[misc]
    outputs = [functools.reduce(operator.add, terms).value for terms in sums]
    inputs = [term.value for side in (old, new) for term in side.values()]
    combine = subgraph("combine", inputs, scalar.nodes, outputs, scalar.location)
    leaves = [*vector.values(), *matrix.values()]
    scans = (ops.AssociativeScan(combine, op.axis, not op.reverse, k) for k in range(len(vector)))
    return {k: like.emit(scan, *leaves) for k, scan in zip(vector, scans)}
