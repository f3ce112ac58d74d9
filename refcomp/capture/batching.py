"""`rc.vmap` while tracing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.collectives import with_wholes
from refcomp.capture.isolation import formal, isolate, put_back
from refcomp.capture.op_rules import rules_traced_by
from refcomp.capture.parts import closed, flatten, name_of, opened, require_tree, unchanged
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term
from refcomp.ir.types import Kind
from refcomp.numpy_api.broadcasting import are_equal
from refcomp.numpy_api.traced import Traced, as_array, concrete, new
from refcomp.numpy_api.views import resized, transposed
from refcomp.passes.simplify import simplify
from refcomp.transforms.vmap import vmap as batched_graph

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def _axes_of_leaves(tracer: Tracer, axes: Any, tree: Any, name: str) -> list[int | None]:
    """`axes` has the tree's structure down to where it holds an int or None for all below."""
    if axes is None or issubclass(tracer.type_of(axes), int | np.integer):
        return [concrete(axes)] * len(flatten(tracer, tree)[0])
    mine, theirs = opened(tracer, axes), opened(tracer, tree)
    if not (mine and theirs and mine[1].keys() == theirs[1].keys()):
        raise RefcompError(
            f"{name} does not have the structure of what it describes.",
            "Give an int or None, or a tuple with one such entry for each of them.",
        )
    return [
        axis
        for key, x in theirs[1].items()
        for axis in _axes_of_leaves(tracer, mine[1][key], x, name)
    ]


def _gathered_if_mapped(tracer: Tracer, axes: Any, tree: Any) -> Any:
    mine, theirs = opened(tracer, axes), opened(tracer, tree)
    if axes is None or not (mine and theirs and mine[1].keys() == theirs[1].keys()):
        return tree if axes is None else with_wholes(tracer, tree)
    parts = {key: _gathered_if_mapped(tracer, mine[1][key], x) for key, x in theirs[1].items()}
    is_same = all(parts[key] is x for key, x in theirs[1].items())
    return tree if is_same else closed(tracer, theirs[0], parts, theirs[2])


def _require_axis(axis: int, rank: int, name: str) -> None:
    if not -rank <= axis < rank:
        raise RefcompError(
            f"{name} is {axis} for an array with {rank} axes.",
            "Use None for what has no batch axis.",
        )


def _with_batch_first(
    tracer: Tracer, leaves: list[Any], axes: list[int | None]
) -> dict[int, Traced]:
    arrays = {k: as_array(tracer.recorder, x) for k, x in enumerate(leaves) if axes[k] is not None}
    if not arrays:
        raise RefcompError(
            "rc.vmap has no argument to map over.", "Give at least one an axis in in_axes."
        )
    for k, x in arrays.items():
        _require_axis(axes[k] or 0, x.ndim, "in_axes")
        arrays[k] = transposed(x, sorted(range(x.ndim), key=((axes[k] or 0) % x.ndim).__ne__))
    lengths, what = (
        [x.sizes[0] for x in arrays.values()],
        "The arguments of rc.vmap have different batch sizes",
    )
    if not all(
        are_equal(tracer.recorder, (lengths[0],), (n,), RefcompError, what) for n in lengths
    ):
        numbers = ", ".join(str(tracer.recorder.shapes.specialise(n)) for n in lengths)
        raise RefcompError(
            f"{what}: {numbers}.", "Use None in in_axes for one that is shared by all examples."
        )
    return {k: resized(x, (lengths[0], *x.sizes[1:])) for k, x in arrays.items()}


def vmap(tracer: Tracer, fn: Any, settings: Any, /, *args: Any, **kwargs: Any) -> Any:
    in_axes, out_axes = settings
    args, kwargs = _gathered_if_mapped(tracer, in_axes, args), with_wholes(tracer, kwargs)
    leaves, rebuild = flatten(tracer, (args, kwargs))
    axes = _axes_of_leaves(tracer, in_axes, args, "in_axes") + _axes_of_leaves(
        tracer, 0, kwargs, "in_axes"
    )
    mapped = _with_batch_first(tracer, leaves, axes)
    formals = {
        k: formal(
            x, Layout(x.sizes[1:], x.layout.strides[1:]), Kind.ARRAY if x.ndim > 1 else Kind.SCALAR
        )
        for k, x in mapped.items()
    }
    line, places = tracer.line, iter(axes)
    # What is not mapped is passed as it is, and need not be a tree of arrays.
    counts = [len(flatten(tracer, x)[0]) for x in args]
    is_mapped = [{next(places) for _ in range(n)} - {None} for n in counts]

    def call() -> list[Any]:
        given = rebuild([formals.get(k, x) for k, x in enumerate(leaves)])
        positional = [mine if flag else x for mine, x, flag in zip(given[0], args, is_mapped)]
        with unchanged(positional, args), tracer.changes.barring("The function of rc.vmap"):
            result = with_wholes(tracer, tracer.call(fn, tuple(positional), given[1]))
            tracer.line = line
        require_tree(tracer, result, "The result of rc.vmap")
        results, remake = flatten(tracer, result)
        outline[:] = remake, _axes_of_leaves(tracer, out_axes, result, "out_axes")
        return [
            x if axis is None else as_array(tracer.recorder, x)
            for x, axis in zip(results, outline[1])
        ]

    outline: list[Any] = []
    inner = isolate(tracer, name_of(fn), list(formals.values()), call)
    if not set(inner.written) <= set(inner.graph.inputs[: len(formals)]):
        raise RefcompError(
            "The function of rc.vmap writes to an array that all the examples share.",
            "Return the values, or map over that array too.",
        )
    is_differentiated, length = bool(tracer.differentiating), next(iter(mapped.values())).sizes[0]
    flags = [True] * len(formals) + [False] * len(inner.closed_over)
    shared = {
        k
        for k, x in enumerate(inner.leaves)
        if all(axis is None for y, axis in zip(inner.result, outline[1]) if y is x)
    }
    with rules_traced_by(tracer):
        graph = simplify(inner.graph, not is_differentiated)
        graph = batched_graph(graph, flags, length, is_differentiated, shared)
    values = put_back(tracer, graph, inner.operands)
    found = {id(x): Term(tracer.recorder, value) for x, value in zip(inner.leaves, values)}
    results = [_placed(x, found.get(id(x)), axis) for x, axis in zip(inner.result, outline[1])]
    inner.write_back(values[len(inner.leaves) :])
    return outline[0](results)


def _placed(like: Any, term: Term | None, axis: int | None) -> Any:
    if term is None:
        return like
    if axis is None:
        return new(term.emit(ops.Copy(), term), kind=like.kind)
    _require_axis(axis, len(term.shape), "out_axes")
    order = list(range(1, len(term.shape)))
    order.insert(axis % len(term.shape), 0)
    return new(term.emit(ops.Copy(), term.transpose(order)))
