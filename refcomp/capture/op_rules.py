"""Traces a custom op's rules for gradients and batching, when a transform meets the op.

Not sooner, since a rule may call the op itself, or another whose rule calls this one.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refcomp.capture.callouts import Python, Slot, blaming, filled, leaves, mapped
from refcomp.capture.isolation import isolate
from refcomp.capture.outside import is_fixed
from refcomp.capture.parts import lifted
from refcomp.capture.strategy import Retrace
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import Kind, Type, is_float
from refcomp.numpy_api.broadcasting import are_equal
from refcomp.numpy_api.traced import Storage, Traced, as_array, concrete, new, operand
from refcomp.shapes.affine import Affine, Atom, Size, is_backed, variables

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_tracer: contextvars.ContextVar[Tracer] = contextvars.ContextVar("tracer")


@contextlib.contextmanager
def rules_traced_by(tracer: Tracer) -> Iterator[None]:
    token, line = _tracer.set(tracer), tracer.line
    try:
        yield
    finally:
        _tracer.reset(token)
    tracer.line = line


def pullback(callee: Python, node: Node, types: Sequence[Type]) -> Graph:
    assert isinstance(node.op, ops.Call)
    if node.op.written or not callee.definition.vjp:
        why = "writes to an argument, so it has no" if node.op.written else "has no rule for its"
        raise RefcompError(
            f"The op {callee.name} {why} gradient.",
            "Return the result and give it a rule with def_vjp, or use rc.stop_gradient.",
            node.location,
        )
    count, end = len(node.operands), len(node.operands) + len(node.op.outputs)
    kinds = [*callee.kinds, *(Kind.ARRAY if x.shape else Kind.SCALAR for x in types[count:])]

    def run(tracer: Tracer, given: list[Traced]) -> list[Term]:
        rest = iter(given[end:])
        cotangents = [next(rest) if is_float(x.dtype) else None for x in given[count:end]]
        results = (filled(callee.results, each) for each in (given[count:end], cotangents))
        rule = lifted(tracer, callee.definition.vjp)
        found = tracer.call(rule, (_arguments(tracer, callee, given), *results), {})
        if len(callee.arguments) == 1 and not isinstance(found, tuple | list):
            found = (found,)
        return [
            x.term.constant(0).broadcast_to(x.sizes)
            if g is None or not is_float(x.dtype)
            else _fitted(operand(tracer.recorder, g).converted(x.dtype), x, "a gradient")
            for x, g in zip(given, _by_slot(callee.arguments, tuple(found), "each input"))
        ]

    return _traced(callee, node, "gradient", types, kinds, run)


def batched(callee: Python, node: Node, length: Size, is_batched: Sequence[bool]) -> Graph | None:
    assert isinstance(op := node.op, ops.Call)
    if not callee.definition.vmap or op.written or op.limits:
        return None
    pairs = list(zip(node.operands, is_batched))
    types = [Type(x.dtype, (length, *x.shape) if flag else x.shape) for x, flag in pairs]
    kinds = [Kind.ARRAY if flag else kind for kind, flag in zip(callee.kinds, is_batched)]
    # These are never read. They only bring the shapes that the results must have.
    types += [Type(x.dtype, (length, *x.shape)) for x in op.outputs_among(node.results)]
    kinds += [Kind.ARRAY] * len(op.outputs)

    def run(tracer: Tracer, given: list[Traced]) -> list[Term]:
        axes = mapped(
            lambda x: 0 if type(x) is Slot and is_batched[x.number] else None, callee.arguments
        )
        rule = lifted(tracer, callee.definition.vmap)
        found = tracer.call(rule, (axes, *_arguments(tracer, callee, given)), {})
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise TypeError("it must return (output, out_axis)")
        outputs, axes = _by_slot(callee.results, found[0], "each result"), concrete(found[1])
        if not isinstance(axes, tuple | list | dict):
            axes = mapped(lambda _: axes, callee.results)
        return [
            _fitted(_batch_first(as_array(tracer.recorder, x).term, axis, like), like, "a result")
            for x, axis, like in zip(
                outputs, _by_slot(callee.results, axes, "each result"), given[len(pairs) :]
            )
        ]

    graph = _traced(callee, node, "batching", types, kinds, run)
    return replace(graph, inputs=graph.inputs[: len(pairs)])


def _batch_first(x: Term, axis: int | None, like: Traced) -> Term:
    if axis is None:
        return x.broadcast_to((like.sizes[0], *x.shape))
    order = list(range(len(x.shape)))
    return x.transpose([order.pop(axis), *order])


def _arguments(tracer: Tracer, callee: Python, given: list[Traced]) -> Any:
    def stand_in(x: Any) -> Any:
        return given[x.number] if type(x) is Slot else tracer.handle(x) if is_fixed(x) else x

    return mapped(stand_in, callee.arguments)


def _by_slot(pattern: Any, tree: Any, what: str) -> list[Any]:
    """What `tree` has in the place of each slot. A None stands for all below it."""
    if tree is None or not isinstance(pattern, tuple | list | dict):
        return [tree for x in leaves(pattern) if type(x) is Slot]
    if not isinstance(tree, tuple | list | dict) or len(tree) != len(pattern):
        raise TypeError(f"it must give one value for {what}")
    keys = pattern if isinstance(pattern, dict) else range(len(pattern))
    return [x for key in keys for x in _by_slot(pattern[key], tree[key], what)]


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
        with blaming(rule, callee.name):
            return [new(x.emit(ops.Copy(), x)) for x in run(tracer, formals)]

    inner = isolate(tracer, f"{callee.name}_{rule}", formals, call)
    if inner.closed_over:
        error = RefcompError(
            f"The {rule} rule of the op {callee.name} uses an array or a float from outside.",
            "Make that an argument of the op.",
            node.location,
        )
        if tracer.outside.symbols.sources and tracer.strategy.dynamic is not False:
            tracer.strategy.specialise(error)  # it may be a number that follows from a size
            raise Retrace
        raise error
    back: dict[Atom, Size] = {twin: Affine.of(x) for x, twin in twins.items()}
    graph = replace(inner.graph, outputs=inner.graph.outputs[: len(inner.leaves)])
    return Cloner(sizes=back).graph(graph)
