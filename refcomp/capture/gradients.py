"""`rc.grad`, `vjp` and `jvp` while tracing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.deriving import partitioned, with_tangents
from refcomp.capture.isolation import Isolated, as_stand_in, formal, isolate, put_back
from refcomp.capture.objects import Method, Wrapper
from refcomp.capture.parts import (
    flatten,
    from_outline,
    in_outline_order,
    name_of,
    opened,
    outline,
    require_tree,
    unchanged,
)
from refcomp.capture.pullbacks import Backward, TracedPullback
from refcomp.control_flow import as_tuple
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Graph, Node, Value, all_nodes
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import Kind, is_float, is_inexact
from refcomp.numpy_api.broadcasting import are_equal
from refcomp.numpy_api.traced import Traced, concrete, integer, new, operand, size_of
from refcomp.schedule.memory_order import memory_order
from refcomp.shapes.affine import Affine
from refcomp.transforms.solvers import Budget

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def _floats(tracer: Tracer, tree: Any, name: str) -> list[Traced]:
    if (found := opened(tracer, tree, floats=True)) is not None:
        parts = found[1].items()
        return [x for key, part in parts for x in _floats(tracer, part, f"{name}[{key!r}]")]
    if not is_inexact((leaf := operand(tracer.recorder, tree)).dtype):
        raise RefcompError(
            f"{name} has dtype {leaf.dtype}, and only floats have derivatives.",
            "Convert it to a float, or leave it out of what is differentiated.",
        )
    return [leaf]


def _differentiated(
    tracer: Tracer, fn: Any, args: Sequence[Any], numbers: Sequence[int], call: Any, *others: Any
) -> Isolated:
    """`call(args)`, with a formal for each leaf of those that have these numbers."""
    formals = [formal(x) for k in numbers for x in _floats(tracer, args[k], f"Argument {k}")]
    rebuild, line = flatten(tracer, [args[k] for k in numbers], floats=True)[1], tracer.line

    def run() -> Any:
        chosen = dict(zip(numbers, rebuild(formals)))  # in here: a class may compute as it is made
        given = tuple(chosen.get(k, x) for k, x in enumerate(args))
        with unchanged(given, args):
            result = call(given)
            tracer.line = line
        return result

    return isolate(tracer, name_of(fn), formals, run, True, (fn, args, *others))


def _differentiated_by_all(tracer: Tracer, fn: Any, primals: Sequence[Any]) -> Isolated:
    def call(given: tuple[Any, ...]) -> Any:
        require_tree(tracer, result := tracer.call(fn, given, {}), "The function's result")
        return result

    return _differentiated(tracer, fn, primals, range(len(primals)), call)


def _budget_for(tracer: Tracer, fn: Any) -> Budget:
    """That of a compiled function, if it has set one, or else that of the one around it."""
    while isinstance(fn, Method) and not isinstance(fn, Wrapper):
        fn = fn.__func__
    if isinstance(fn, Wrapper):
        budget: Budget = fn._real._budget
        tracer.outside.guard("{}._budget == {}", fn._source, budget)
        if budget.fraction < 1:
            return budget
    return tracer.strategy.budget


def _pulled(
    tracer: Tracer, fn: Any, inner: Isolated, primals: Any, result: Any
) -> tuple[list[Any], TracedPullback]:
    """Run the forward pass. `result` is the part of its result that is given a cotangent."""
    recorder, graph = tracer.recorder, inner.graph
    places = {id(x): k for k, x in enumerate(inner.leaves) if is_inexact(x.dtype)}
    outputs = [places[id(x)] for x in flatten(tracer, result)[0] if id(x) in places]
    parts = partitioned(tracer, graph, len(inner.originals), outputs, _budget_for(tracer, fn))
    tracer.partitions.append(parts.report)
    cloner, operands = Cloner(), inner.operands
    values = put_back(tracer, parts.forward, operands, cloner)
    # An argument that a hook also closes over is two inputs so far, and is saved as one.
    first: dict[Value, Value] = {}
    pairs = zip(parts.backward.inputs, values[len(graph.outputs) :])
    same = {x: first.setdefault(value, x) for x, value in pairs if not x.variable}
    taken = [(x, value) for value, x in first.items()]
    backward = _with_sizes_free(parts.backward, {x: y for x, y in same.items() if x is not y})
    free = sorted(backward.free_variables, key=lambda variable: variable.serial)
    named = list(
        dict.fromkeys(
            x for n in all_nodes(backward.nodes) if isinstance(n.op, ops.Hook) for x in n.op.named
        )
    )
    given = dict(zip(graph.inputs, inner.originals))
    given |= {
        x: Traced(recorder, recorder.storages[x])
        for x in inner.closed_over
        if x in recorder.storages
    }
    hooked = {recorder.storages[x] for x in named}  # an input among these is held as a copy
    numbers, statics = iter(range(len(outputs))), list[Any]()

    def number(static: Any) -> int:
        statics.append(static)
        return len(statics) - 1

    program = Backward(
        backward,
        free,
        named,
        [x in graph.inputs for x, _ in taken] + [True] * len(named),
        outline(tracer, result, lambda x: next(numbers) if id(x) in places else -1).with_statics(
            lambda _: None
        ),
        outline(tracer, primals, lambda _: 0, floats=True).with_statics(number),
        [
            (Kind.ARRAY if x.kind is Kind.ARRAY else Kind.SCALAR, x.layout.order)
            for x in inner.originals
        ],
    )
    layouts = [
        *(Layout.dense(x.sizes, x.layout.order) for x in inner.originals),
        *(given[x].layout if x in given else Layout.dense(x.shape) for x in inner.closed_over),
    ]
    orders = memory_order(replace(parts.forward, input_layouts=tuple(layouts)))
    saved = [
        new(recorder.emit(ops.Copy(), Term(recorder, value)), order=orders[x].layout.order)
        for x, value in taken
    ]
    pullback = TracedPullback(
        tracer,
        program,
        [integer(recorder, cloner.size(Affine.of(variable))) for variable in free],
        statics,
        [*saved, *(Traced(recorder, recorder.storages[root]) for root in named)],
        {
            k: (given[x], given[x].storage.writes)
            for k, (x, _) in enumerate(taken)
            if x in given and given[x].kind is Kind.ARRAY and given[x].storage not in hooked
        },
    )
    return inner.outside(values), pullback


def _with_sizes_free(graph: Graph, repeats: dict[Value, Value]) -> Graph:
    """The graph without the inputs that define variables, or repeat another."""
    sizes = [x for x in graph.inputs if x.variable]
    nodes = [
        Node(ops.SizeOf(Affine.of(x.variable)), (), (Value(x.type),), graph.location)
        for x in sizes
        if x.variable
    ]
    cloner = Cloner({x: node.result for x, node in zip(sizes, nodes)} | repeats)
    inputs = tuple(x for x in graph.inputs if not x.variable and x not in repeats)
    rest = cloner.nodes(graph.nodes)
    return replace(graph, inputs=inputs, nodes=(*nodes, *rest), outputs=cloner.get(graph.outputs))


def call_pullback(pullback: TracedPullback, cotangent: Any) -> Any:
    tracer, program = pullback.tracer, pullback.program
    recorder, count = tracer.recorder, len(pullback.saved) - len(program.named)
    recorder.before_error()
    cloner = Cloner(sizes=dict(zip(program.variables, map(size_of, pullback.sizes))))
    pairs = in_outline_order(tracer, cotangent, program.result, "The cotangent", "the result")
    given = [*pullback.saved[:count], *(x for x, number in pairs if number >= 0)]
    operands = [
        fitted(tracer, x, value, cloner, "The cotangent", "the result").value
        for x, value in zip(given, program.graph.inputs)
    ]
    if program.named:  # one of them may be what a hook writes to
        operands = [recorder.add(ops.Copy(), x) for x in operands]
    for root, x in zip(program.named, pullback.saved[count:]):
        if not x.is_writeable():
            raise ValueError("assignment destination is read-only")
        cloner.values[root] = retyped(x.term, list(map(cloner.size, root.shape))).value
        recorder.note_write(x.storage.root)
        x.storage.writes += 1
    gradients = [Term(recorder, x) for x in put_back(tracer, program.graph, operands, cloner)]
    made = [
        new(g.emit(ops.Copy(), g), kind=kind, order=order)
        for g, (kind, order) in zip(gradients, program.gradients)
    ]
    return from_outline(
        tracer, program.primals.with_statics(pullback.statics.__getitem__), iter(made)
    )


def fitted(tracer: Tracer, given: Any, like: Value, cloner: Cloner, what: str, whose: str) -> Term:
    x, shape = operand(tracer.recorder, given), tuple(map(cloner.size, like.shape))
    if not are_equal(tracer.recorder, x.sizes, shape, ValueError, f"{what} does not fit {whose}"):
        raise RefcompError(
            f"{what} has shape {x.sizes}, but {whose} has shape {shape}.", "Give it the same shape."
        )
    return retyped(x.converted(like.dtype), shape)


def vjp(tracer: Tracer, fn: Any, settings: Any, /, *primals: Any) -> Any:
    inner = _differentiated_by_all(tracer, fn, primals)
    made, pullback = _pulled(tracer, fn, inner, primals, inner.result)
    return inner.rebuilt(inner.result, made), pullback


def gradient(tracer: Tracer, fn: Any, settings: Any, /, *args: Any, **kwargs: Any) -> Any:
    argnums, has_aux, with_value = concrete(settings)
    numbers = list(argnums) if isinstance(argnums, tuple) else [argnums]
    if not all(-len(args) <= k < len(args) for k in numbers) or len(
        {k % len(args) for k in numbers}
    ) < len(numbers):
        raise RefcompError(
            f"argnums={argnums} does not fit a call with {len(args)} positional arguments.",
            "Name each argument once, and pass it by position.",
        )

    def call(given: tuple[Any, ...]) -> Any:
        result = tracer.call(fn, given, kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise RefcompError(
                "With has_aux=True the function must return a pair.", "Return (value, aux)."
            )
        return (_scalar(tracer, result[0]), result[1]) if has_aux else _scalar(tracer, result)

    primals = tuple(args[k] for k in numbers)
    inner = _differentiated(tracer, fn, args, [k % len(args) for k in numbers], call, kwargs)
    made, pullback = _pulled(
        tracer, fn, inner, primals, inner.result[0] if has_aux else inner.result
    )
    gradients = pullback(1.0)
    gradients, result = (
        gradients if isinstance(argnums, tuple) else gradients[0],
        inner.rebuilt(inner.result, made),
    )
    return (result, gradients) if with_value else (gradients, result[1]) if has_aux else gradients


def _scalar(tracer: Tracer, result: Any) -> Any:
    is_number = isinstance(result, Traced | int | float | complex | np.generic)
    x = operand(tracer.recorder, result) if is_number else None
    if x is None or x.sizes or not is_float(x.dtype):
        what = f"a {tracer.type_of(result).__name__}" if x is None else f"{x.dtype}{list(x.sizes)}"
        raise RefcompError(
            f"The function of rc.grad must return a float scalar, but it returns {what}.",
            "Sum it, return the rest with has_aux=True, or use rc.vjp.",
        )
    return result


def jvp(tracer: Tracer, fn: Any, settings: Any, /, primals: Any, tangents: Any) -> Any:
    primals, tangents = as_tuple(primals, "primals"), as_tuple(tangents, "tangents")
    inner = _differentiated_by_all(tracer, fn, primals)
    graph = inner.graph
    pairs = in_outline_order(
        tracer, tangents, outline(tracer, primals, lambda _: 0, True), "The tangents", "the primals"
    )
    given = [
        fitted(tracer, x, like, Cloner(), "A tangent", "its primal").value
        for (x, _), like in zip(pairs, graph.inputs)
    ]
    floats = [k for k, x in enumerate(inner.leaves) if is_inexact(x.dtype)]
    extended = with_tangents(tracer, graph, len(given), floats)
    values = put_back(tracer, extended, [*inner.operands, *given])
    found = {
        id(inner.leaves[k]): as_stand_in(tracer, x, inner.leaves[k])
        for k, x in zip(floats, values[len(graph.outputs) :])
    }
    result = inner.rebuilt(inner.result, inner.outside(values))
    (old, rebuild), now = flatten(tracer, inner.result), flatten(tracer, result)[0]
    return result, rebuild(
        [found[id(x)] if id(x) in found else _zero_like(tracer, y) for x, y in zip(old, now)]
    )


def _zero_like(tracer: Tracer, x: Any) -> Any:
    if not isinstance(x, Traced | int | float | complex | np.generic):
        return None
    like = operand(tracer.recorder, x)
    return new(like.term.constant(0).broadcast_to(like.sizes), kind=like.kind)
