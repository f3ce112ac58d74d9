"""Traces a function into a graph of its own, and puts a transformed graph back into the trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.escapes import Escapes, arrays_in
from refcomp.capture.parts import besides_arrays, flatten
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Value, all_nodes
from refcomp.ir.layout import Layout
from refcomp.ir.ops.calls import targets
from refcomp.ir.terms import Term
from refcomp.ir.types import Kind, Type, is_inexact
from refcomp.ir.verifier import verify_block
from refcomp.numpy_api.recorder import Recorder, Region, Unreachable
from refcomp.numpy_api.traced import (
    HostScalar,
    RunTimeInt,
    Storage,
    Traced,
    integer,
    may_be_same,
    new,
)
from refcomp.passes.agreements import check_agreements
from refcomp.passes.functionalize import functionalize_block
from refcomp.passes.gathers import place_gathers
from refcomp.passes.simplify import simplify
from refcomp.shapes.affine import minimum

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


@dataclass(eq=False, kw_only=True)
class Formal(Storage):
    """An argument as a transformed function has it. What is written to it is copied back."""

    original: Traced

    def is_writeable(self) -> bool:
        return self.original.is_writeable()

    def before_write(self, view: Traced, write: Callable[[Traced], None]) -> set[Storage]:
        return self.aliases


def formal(original: Traced, layout: Layout | None = None, kind: Kind | None = None) -> Traced:
    """A stand-in of its own, so that the same array passed twice has two gradients."""
    layout, kind = layout or original.layout, kind or original.kind
    dense = Layout.dense(layout.shape, layout.order)
    root = original.recorder.adopt(Value(Type(original.dtype, dense.shape, kind)), dense)
    is_array = original.kind is Kind.ARRAY
    is_sure = not is_array or (layout.is_dense(layout.order) and original.storage.has_sure_layout)
    storage = Formal(root, dense, original=original, has_sure_layout=is_sure)
    if is_array:
        root.name = original.storage.root.name
        may_be_same(original.recorder, storage, {original.storage, *original.storage.aliases})
    return Traced(original.recorder, storage)


@dataclass
class Isolated:
    """`graph` takes the formals and then `closed_over`. It gives leaves, escapes and writes."""

    tracer: Tracer
    graph: Graph
    originals: Sequence[Traced]  # of the formals
    closed_over: list[Value]
    result: Any
    leaves: list[Traced]  # of the result: those that the graph computes
    escapes: Escapes
    written: list[Value]  # among its inputs

    @property
    def operands(self) -> list[Value]:
        return [*(x.term.value for x in self.originals), *self.closed_over]

    def outside(self, outputs: Sequence[Value]) -> list[Any]:
        """Stand-ins for the leaves, of a graph that has been put back. The writes happen now."""
        made = [as_stand_in(self.tracer, value, like) for value, like in zip(outputs, self.leaves)]
        end = len(self.leaves) + len(self.escapes.outputs)
        self.write_back(outputs[end : len(self.graph.outputs)])
        self.escapes.redirect(Term(self.tracer.recorder, x) for x in outputs[len(made) : end])
        return made

    def write_back(self, values: Sequence[Value]) -> None:
        recorder = self.tracer.recorder
        homes = dict(zip(self.graph.inputs, self.originals))
        copies = [recorder.emit(ops.Copy(), Term(recorder, value)) for value in values]
        for root, copy in zip(self.written, copies):
            if root in homes:
                homes[root].write(copy)
            else:
                recorder.add_effect(ops.Write(), root, copy.value)
                recorder.writes += 1
                recorder.storages[root].writes += 1

    def rebuilt(self, tree: Any, made: Sequence[Any]) -> Any:
        """A part of the result, with `made` in place of the leaves."""
        known, (parts, rebuild) = dict(zip(map(id, self.leaves), made)), flatten(self.tracer, tree)
        return rebuild([known.get(id(part), part) for part in parts])


def as_stand_in(tracer: Tracer, value: Value, like: Traced) -> Any:
    term = Term(tracer.recorder, value)
    if isinstance(like, RunTimeInt):
        return integer(tracer.recorder, new(term, kind=Kind.SCALAR).as_size())
    return new(term.emit(ops.Copy(), term), kind=like.kind, order=like.layout.order)


def isolate(
    tracer: Tracer,
    name: str,
    formals: Sequence[Traced],
    run: Callable[[], Any],
    is_differentiated: bool = False,
    holders: Sequence[Any] = (),
    is_checkpoint: bool = False,
) -> Isolated:
    """With `holders`, the arrays that it leaves in those, or in objects of the result, escape."""
    recorder, region = tracer.recorder, Region(is_inlined=True, is_checkpoint=is_checkpoint)
    inputs, stale = [x.storage.root for x in formals], set(recorder.stale)
    originals = [getattr(x.storage, "original", x) for x in formals]
    failure: BaseException | None = None
    recorder.before_error()
    region.define(*inputs)
    tracer.differentiating += [region] * is_differentiated
    try:
        with recorder.inside(region):
            result = run()
            parts = {id(x): x for x in flatten(tracer, result)[0] if isinstance(x, Traced)}
            if any(
                isinstance(x, Traced) and id(x) not in parts for x in flatten(tracer, result)[0]
            ):
                raise RefcompError(
                    "This returns a tree whose registered flatten function computes new arrays.",
                    "Let that function give the arrays that the object holds.",
                )
            leaves = [x for x in parts.values() if not isinstance(x, HostScalar)]
            outputs = [x.term.value for x in leaves]
            others = besides_arrays(tracer, result)
            escapes = Escapes(
                recorder, region, arrays_in(*holders, *others, tracer.changes) if holders else ()
            )
    except (Exception, Unreachable) as error:
        failure = error
    finally:
        del tracer.differentiating[len(tracer.differentiating) - is_differentiated :]
        recorder.stale = stale | (recorder.stale - _aliases_of(formals))
    if failure is not None:
        if not isinstance(failure, RefcompError):
            _untransformed(recorder, region, inputs, originals)
        raise failure
    written = written_outside(recorder, region, inputs)
    graph = recorder.close_over_bases(region, name, inputs, [*outputs, *escapes.outputs, *written])
    for x in formals:
        for alias in x.storage.aliases:
            alias.aliases.discard(x.storage)
    closed_over = list(graph.inputs[len(inputs) :])
    graph = functionalize_block(graph)
    if is_differentiated:
        graph = check_agreements(place_gathers(graph, with_releases=True))
    graph = simplify(graph, speculates=False)
    return Isolated(tracer, graph, originals, closed_over, result, leaves, escapes, written)


def _untransformed(
    recorder: Recorder, region: Region, inputs: Sequence[Value], originals: Sequence[Traced]
) -> None:
    """The function raises, so it runs as it is up to there: under vmap, on the first example."""
    for root, original in zip(inputs, originals):
        term = original.term
        if len(term.shape) > len(root.shape):
            first = term.slice(0, 0, minimum(term.shape[0], 1))
            term = first.reduce(np.add if is_inexact(term.dtype) else np.bitwise_or, [0])
        recorder.add_node(ops.Copy(), [term.value], [root])
    recorder.absorb(region)
    for root, original in zip(inputs, originals):
        if root in recorder.written:
            is_mapped = original.ndim > len(root.shape)
            (original[:1] if is_mapped else original).write(Term(recorder, root))


def written_outside(
    recorder: Recorder, region: Region, inputs: Sequence[Value] = ()
) -> list[Value]:
    """The memory from before the region, or among these inputs of it, that it writes to."""
    written = (x for node in all_nodes(region.nodes) for x in targets(node))
    roots = dict.fromkeys(map(recorder.root, written))
    return [x for x in roots if x in inputs or not (x in region.defined or x in recorder.ended)]


def _aliases_of(formals: Sequence[Traced]) -> set[Value]:
    return {alias.root for x in formals for alias in x.storage.aliases}


def put_back(
    tracer: Tracer, graph: Graph, operands: Sequence[Value], cloner: Cloner | None = None
) -> list[Value]:
    """Inline a functional graph, and give its outputs."""
    verify_block(graph)
    recorder, builder = tracer.recorder, Builder(graph.location)
    outputs = (cloner or Cloner()).inline(builder, graph, operands)
    if any(isinstance(n.op, ops.Cond | ops.Loop | ops.AssociativeScan) for n in builder.nodes):
        recorder.require_dynamic()
    recorder.add_nodes(_with_hooks_run(tracer, builder.nodes))
    return list(outputs)


def _with_hooks_run(tracer: Tracer, nodes: Sequence[Node]) -> list[Node]:
    """Out here a hook can write, like any other part of the program."""
    builder = Builder(tracer.line)
    for node in nodes:
        if isinstance(op := node.op, ops.RunHook):
            (result,) = Cloner().inline(builder, op.graph, [*node.operands, *op.named])
            builder.nodes.append(Node(ops.Copy(), (result,), node.results, node.location))
            for root in op.named:
                tracer.recorder.note_write(root)
        elif isinstance(op, ops.Control) and op.subgraphs and op.has_effect:
            graphs = [
                replace(g, nodes=tuple(_with_hooks_run(tracer, g.nodes))) for g in op.subgraphs
            ]
            named = [
                x for n in all_nodes([node]) if isinstance(n.op, ops.RunHook) for x in n.op.named
            ]
            graphs = [replace(g, inputs=(*g.inputs, *dict.fromkeys(named))) for g in graphs]
            operands = (*node.operands, *dict.fromkeys(named))
            builder.nodes.append(
                Node(op.with_subgraphs(*graphs), operands, node.results, node.location)
            )
        else:
            builder.nodes.append(node)
    return builder.nodes
