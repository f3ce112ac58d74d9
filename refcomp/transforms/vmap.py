"""Batching: a value that differs between the examples gets a new first axis.

Where the examples go different ways, both ways are computed under a mask. What cannot be batched,
because the examples' sizes differ or an op has no rule, becomes a loop over the examples.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Value, subgraph
from refcomp.ir.steps import Reshape, Slice, Steps
from refcomp.ir.terms import Term
from refcomp.shapes.affine import Affine, Shape, Size, variables
from refcomp.transforms.building import Values, repeat
from refcomp.transforms.vmap_control import batch_control
from refcomp.transforms.vmap_rules import Batch, Ragged, stacked


def vmap(
    graph: Graph,
    is_mapped: Sequence[bool],
    length: Size,
    is_differentiated: bool,
    shared: Collection[int] = (),
) -> Graph:
    """Its mapped inputs, and its outputs other than `shared`, get a first axis of `length`."""
    inputs = [stacked(x, length) if mapped else x for x, mapped in zip(graph.inputs, is_mapped)]
    batch = _Whole(Builder(graph.location), length, is_differentiated)
    batch.receive(graph.inputs, inputs, is_mapped)
    try:
        batch.run(graph)
        batch.require_even(*(size for output in graph.outputs for size in output.shape))
        is_shared = batch.batched.isdisjoint(graph.outputs[k] for k in shared)
        outputs = [
            (batch.term if k in shared else batch.whole)(x).value
            for k, x in enumerate(graph.outputs)
        ]
    except Ragged:
        is_shared = not shared
        batch.builder = Builder(graph.location)
        outputs = _one_by_one(batch.builder, graph, inputs, is_mapped, length)
    if not is_shared:
        raise RefcompError(
            "out_axes is None for a result that may differ between the examples.",
            "Give it an axis.",
        )
    return subgraph(graph.name, inputs, batch.builder.nodes, outputs, graph.location)


class _Whole(Batch):
    def with_subgraphs(self, node: Node) -> None:
        if not isinstance(op := node.op, ops.Hook):
            return batch_control(self, node)
        if op.named:
            raise Ragged
        flags = [True, *(operand in self.batched for operand in node.operands[1:])]
        op = replace(op, graph=vmap(op.graph, flags, self.length, self.is_differentiated))
        x = self.whole(node.operands[0])
        result = x.emit(op, x, *map(self.term, node.operands[1:]))
        return self.receive(node.results, [result.value], [True])


def _one_by_one(
    builder: Builder, graph: Graph, inputs: Values, is_mapped: Sequence[bool], length: Size
) -> list[Value]:
    if not variables(*(n for x in graph.outputs for n in x.shape)) <= graph.free_variables:
        raise RefcompError(
            "The function of rc.vmap returns an array whose size depends on the data, so the "
            "results cannot be stacked.",
            "Return an array of fixed size, with a mask.",
            graph.location,
        )

    def example(shape: Shape, k: Size) -> Steps:
        return Slice.along(shape, 0, k, k + 1), Reshape(shape[1:])

    def turn(inner: Builder, k: Affine, results: Values) -> Values:
        given = [
            Term(inner, x).view(*example(x.shape, k)).value if mapped else x
            for x, mapped in zip(inputs, is_mapped)
        ]
        pairs = zip(results, Cloner().inline(inner, graph, given))
        return [inner.add(ops.Update(example(whole.shape, k)), whole, one) for whole, one in pairs]

    blanks = [builder.add(ops.Empty(x.dtype, (length, *x.shape))) for x in graph.outputs]
    return repeat(builder, length, blanks, turn)
