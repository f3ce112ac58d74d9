"""Traces a custom op's rules for gradients and batching, when a transform meets the op.

Not sooner, since a rule may call the op itself, or another whose rule calls this one.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refcomp.capture.callee import Python
from refcomp.capture.callouts import blaming
from refcomp.capture.isolation import isolate
from refcomp.capture.parts import lifted, opened
from refcomp.capture.patterns import Inner, filled_for, slots
from refcomp.capture.strategy import Retrace
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.ops.calls import Slot
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import Kind, Type, is_inexact
from refcomp.numpy_api.broadcasting import are_equal
from refcomp.numpy_api.traced import Storage, Traced, as_array, concrete, new, operand
from refcomp.shapes.affine import Affine, Atom, Size, is_backed, variables

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_tracer: contextvars.ContextVar[Tracer] = contextvars.ContextVar("tracer")
_asked: contextvars.ContextVar[list[str]] = contextvars.ContextVar("asked")


@contextlib.contextmanager
def rules_traced_by(tracer: Tracer) -> Iterator[list[str]]:
    """It gives the names of the ops whose gradient rules are asked for."""
    token, line, outer = _tracer.set(tracer), tracer.line, _asked.set([])
    try:
        yield _asked.get()
    finally:
        _asked.reset(outer)
        _tracer.reset(token)
    tracer.line = line


def pullback(callee: Python, node: Node, types: Sequence[Type]) -> Graph:
    assert isinstance(node.op, ops.Call)
    if node.op.written or not callee.definition.vjp:
        why = "writes to an argument, so it has no" if node.op.written else "has no rule for its"
        why = "has no" if callee.definition.signature is None else why
        raise RefcompError(
            f"The op {callee.name} {why} gradient.",
            "Use a custom op that returns its result and has a def_vjp, or rc.stop_gradient.",
            node.location,
        )
    _asked.get().append(callee.name)
    count, end = len(node.operands), len(node.operands) + len(node.op.outputs)
    kinds = [*callee.kinds, *(Kind.ARRAY if x.shape else Kind.SCALAR for x in types[count:])]

    def run(tracer: Tracer, given: list[Traced]) -> list[Term]:
        rest = iter(given[end:])
        cotangents = [next(rest) if is_inexact(x.dtype) else None for x in given[count:end]]
        results = (
            filled_for(tracer, callee.results, each) for each in (given[count:end], cotangents)
        )
        rule = lifted(tracer, callee.definition.vjp)
        found = tracer.call(rule, (_arguments(tracer, callee, given), *results), {})
        if len(callee.arguments) == 1 and not isinstance(found, tuple | list):
            found = (found,)
        gradients = _by_slot(tracer, _as_tuple(callee), tuple(found), "each input")
        return [
            x.term.constant(0).broadcast_to(x.sizes)
            if g is None or not is_inexact(x.dtype)
            else _fitted(operand(tracer.recorder, g).converted(x.dtype), x, "a gradient")
            for x, g in zip(given, gradients + [None] * len(callee.unseen))
        ]

    return _traced(callee, node, "gradient", types, kinds, run)


def batched(callee: Python, node: Node, length: Size, is_batched: Sequence[bool]) -> Graph | None:
    assert isinstance(op := node.op, ops.Call)
    is_plain_copy = callee.is_marker and not _tracer.get().differentiating
    has_rule = callee.definition.vmap and not (op.written or op.limits or callee.is_marker)
    if not (has_rule or is_plain_copy):
        return None
    pairs = list(zip(node.operands, is_batched))
    types = [Type(x.dtype, (length, *x.shape) if flag else x.shape) for x, flag in pairs]
    kinds = [Kind.ARRAY if flag else kind for kind, flag in zip(callee.kinds, is_batched)]
    # These are never read. They only bring the shapes that the results must have.
    types += [Type(x.dtype, (length, *x.shape)) for x in op.outputs_among(node.results)]
    kinds += [Kind.ARRAY] * len(op.outputs)

    def run(tracer: Tracer, given: list[Traced]) -> list[Term]:
        if is_plain_copy:
            own = zip(given[: len(pairs)][::-1], given[len(pairs) :][::-1])
            return [x.term.broadcast_to(like.sizes) for x, like in own][::-1]
        axes = filled_for(
            tracer,
            _as_tuple(callee),
            given,
            lambda x: 0 if type(x) is Slot and is_batched[x.number] else None,
        )
        rule = lifted(tracer, callee.definition.vmap)
        found = tracer.call(rule, (axes, *_arguments(tracer, callee, given)), {})
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise TypeError("it must return (output, out_axis)")
        outputs, axes = (_by_slot(tracer, callee.results, x, "each result") for x in found)
        return [
            _fitted(_batch_first(as_array(tracer.recorder, x).term, axis, like), like, "a result")
            for x, axis, like in zip(outputs, concrete(axes), given[len(pairs) :])
        ]

    graph = _traced(callee, node, "batching", types, kinds, run)
    return replace(graph, inputs=graph.inputs[: len(pairs)])


def _batch_first(x: Term, axis: int | None, like: Traced) -> Term:
    if axis is None:
        return x.broadcast_to((like.sizes[0], *x.shape))
    order = list(range(len(x.shape)))
    return x.transpose([order.pop(axis), *order])


def _as_tuple(callee: Python) -> Inner:
    return Inner(tuple, dict(enumerate(callee.arguments)), None)


def _arguments(tracer: Tracer, callee: Python, given: list[Traced]) -> Any:
    return filled_for(tracer, _as_tuple(callee), given)


def _by_slot(tracer: Tracer, pattern: Any, tree: Any, what: str) -> list[Any]:
    """What `tree` has in the place of each slot. A None or an int stands for all below it."""
    if tree is None or type(pattern) is not Inner or (what == "each result" and type(tree) is int):
        return [tree] * len(slots(pattern))
    found = opened(tracer, tree)
    if not found or found[1].keys() - pattern.children.keys():
        raise TypeError(f"it must give one value for {what}")
    given = found[1] | (found[2] if type(found[2]) is dict else {})  # a wrapper's field may be None
    if pattern.children.keys() - given.keys():
        raise TypeError(f"it must give one value for {what}")
    parts = (_by_slot(tracer, x, given[key], what) for key, x in pattern.children.items())
    return [*(x for part in parts for x in part), *[None] * len(slots(pattern.static))]


def _fitted(x: Term, like: Traced, what: str) -> Term:
    problem = f"{what} of a rule has the wrong shape"
    if x.dtype != like.dtype or not are_equal(
        like.recorder, x.shape, like.sizes, ValueError, problem
    ):
        raise ValueError(f"{what} is {x.dtype}{list(x.shape)}, not {like.dtype}{list(like.sizes)}")
    return retyped(x, like.sizes)


def _traced(
    callee: Python,
    node: Node,
    rule: str,
    types: Sequence[Type],
    kinds: Sequence[Kind],
    run: Callable[[Tracer, list[Traced]], list[Term]],
) -> Graph:
    tracer = _tracer.get()
    tracer.line = node.location
    # For the tracer, the block that defined these has ended.
    used = variables(*(size for each in types for size in each.shape))
    twins = {x: x.twin(*x.bounds) for x in used if not is_backed(Affine.of(x))}
    there = Cloner(sizes={x: Affine.of(twin) for x, twin in twins.items()})
    formals = []
    for each, kind in zip(types, kinds):
        layout = Layout.dense(tuple(map(there.size, each.shape)))
        root = tracer.recorder.adopt(Value(Type(each.dtype, layout.shape, kind)), layout)
        formals.append(Traced(tracer.recorder, Storage(root, layout)))

    def call() -> list[Traced]:
        with blaming(rule, callee.name), tracer.changes.barring(f"A rule of {callee.name}"):
            return [new(x.emit(ops.Copy(), x)) for x in run(tracer, formals)]

    # A gradient may be differentiated in turn, by `rc.jvp` or through a pullback. The inline ops
    # in it must keep their own rules for that.
    inner = isolate(tracer, f"{callee.name}_{rule}", formals, call, rule == "gradient")
    graph = replace(inner.graph, outputs=inner.graph.outputs[: len(inner.leaves)])
    if inner.closed_over:
        graph = _without_closure(tracer, callee, graph, len(formals), len(node.operands))
    back: dict[Atom, Size] = {twin: Affine.of(x) for x, twin in twins.items()}
    return Cloner(sizes=back).graph(graph)


def _without_closure(tracer: Tracer, callee: Python, graph: Graph, count: int, end: int) -> Graph:
    """An outside number becomes a constant, and an outside array one more operand of the op."""
    known = dict(zip(callee.unseen, graph.inputs[end - len(callee.unseen) :]))
    inputs = {x.value: x for x in tracer.outside.inputs.values()}
    read = tracer.strategy.read_by_rules.setdefault(callee.definition, [])
    builder, missing = Builder(graph.location), []
    for value in (x for x in graph.inputs[count:] if x not in known):
        if not (given := inputs.get(value)) or any(given.example is x for x, _ in read):
            raise RefcompError(
                f"A rule of the op {callee.name} uses an array that the function has computed.",
                "Make that an argument of the op.",
            )
        if value.type.kind is Kind.ARRAY:
            missing.append((given.example, given.source))
        else:
            tracer.outside.guard_value(given.source, given.example)
            known[value] = builder.add(ops.Constant.of(given.example, value.dtype))
    if missing:
        read += missing
        raise Retrace
    own = graph.inputs[:count]
    outputs = Cloner().inline(builder, graph, [*own, *(known[x] for x in graph.inputs[count:])])
    return replace(graph, inputs=own, nodes=tuple(builder.nodes), outputs=outputs)
