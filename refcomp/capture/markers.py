"""`rc.stop_gradient`, `on_grad` and `checkpoint` while tracing, which say how to differentiate."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refcomp.capture.chosen import Chosen, links_of
from refcomp.capture.collectives import map_sharded
from refcomp.capture.gradients import fitted
from refcomp.capture.isolation import isolate, written_outside
from refcomp.capture.parts import flatten, name_of, require_tree
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Op, Value
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term
from refcomp.ir.types import Kind, Type, is_inexact
from refcomp.numpy_api.recorder import Region
from refcomp.numpy_api.traced import HostScalar, Traced, may_be_same, new
from refcomp.passes.functionalize import functionalize_block
from refcomp.passes.simplify import simplify
from refcomp.shapes.affine import variables

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def _marked(x: Traced, op: Op, *others: Value) -> Traced:
    """The marker's result. It stands for `x`, so a write to it is a write to that."""
    result = new(
        Term(x.recorder, x.recorder.add(op, x.term.value, *others)),
        kind=x.kind,
        order=x.layout.order,
    )
    if x.kind is not Kind.ARRAY:
        return result
    links, is_loose = links_of(x)
    storage = Chosen(result.storage.root, result.layout, links=links, is_loose=is_loose)
    storage.has_sure_layout = x.storage.has_sure_layout and x.layout.is_dense(x.layout.order)
    may_be_same(x.recorder, storage, {x.storage, *x.storage.aliases})
    return Traced(x.recorder, storage)


def _each_float(tracer: Tracer, tree: Any, function: Any) -> Any:
    if not tracer.differentiating:
        return tree
    require_tree(tracer, tree, "This")
    leaves, rebuild = flatten(tracer, tree)
    is_wanted = [
        isinstance(x, Traced) and not isinstance(x, HostScalar) and is_inexact(x.dtype)
        for x in leaves
    ]
    if not any(is_wanted):
        return tree
    return rebuild([function(x) if wanted else x for x, wanted in zip(leaves, is_wanted)])


def stop_gradient(tracer: Tracer, x: Any) -> Any:
    return _each_float(tracer, x, lambda leaf: _marked(leaf, ops.StopGradient()))


def on_grad(tracer: Tracer, x: Any, hook: Any) -> Any:
    def hooked(tree: Any) -> Any:
        return _each_float(tracer, tree, lambda leaf: _hooked(tracer, leaf, hook))

    if not tracer.differentiating:
        return x
    return map_sharded(tracer, x, lambda y: tracer.call_special(y, "_hooked", hook), hooked)


def _hooked(tracer: Tracer, x: Traced, hook: Any) -> Traced:
    recorder, region = tracer.recorder, Region(is_inlined=True)
    layout = Layout.dense(x.sizes, x.layout.order)
    g = Value(Type(x.dtype, x.sizes, Kind.ARRAY if x.kind is Kind.ARRAY else Kind.SCALAR), "g")
    region.define(recorder.adopt(g, layout))
    with recorder.inside(region), tracer.changes.barring("The hook"):
        own = new(Term(recorder, g), kind=g.type.kind, order=layout.order)
        result = tracer.call(hook, (own,), {})
        output = fitted(
            tracer,
            own if result is None else result,
            g,
            Cloner(),
            "The hook's result",
            "the gradient",
        )
    named = written_outside(recorder, region)
    inside = recorder.regions[recorder.regions.index(tracer.differentiating[-1]) :]
    if any(root in each.defined for root in named for each in inside):
        raise RefcompError(
            "This hook writes to an array that the differentiated function makes or is passed.",
            "Write to an array from outside, which the hook closes over.",
        )
    graph = recorder.close_over_bases(region, "hook", [g], [output.value])
    others = [value for value in graph.inputs[1:] if value not in named]
    graph = replace(graph, inputs=(g, *others, *named))
    graph = graph if named else simplify(functionalize_block(graph), speculates=False)
    # The forward pass may read these too, and what is done to its values must not reach them.
    proxies = {Value(root.type, root.name): recorder.storages[root] for root in named}
    recorder.storages |= proxies
    return _marked(x, ops.OnGrad(Cloner().graph(graph), tuple(proxies)), *others)


def checkpoint(tracer: Tracer, fn: Any, settings: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tracer.differentiating:
        return tracer.call(fn, args, kwargs)
    returned: list[Any] = []  # it escapes, so that it shares memory just as it would have
    inner = isolate(
        tracer,
        name_of(fn),
        [],
        lambda: returned.append(tracer.call(fn, args, kwargs)),
        holders=(returned, fn, args, kwargs),
        is_checkpoint=True,
    )
    graph = inner.graph
    if not variables(*(size for x in graph.outputs for size in x.shape)) <= graph.free_variables:
        raise RefcompError(
            "The function of rc.checkpoint returns an array whose size depends on its data.",
            "Make that selection outside the checkpoint.",
        )
    results = [Value(Type(x.dtype, x.shape), x.name) for x in graph.outputs]
    tracer.recorder.add_node(ops.Checkpoint(Cloner().graph(graph)), inner.operands, results)
    inner.outside(results)
    return returned[0]
