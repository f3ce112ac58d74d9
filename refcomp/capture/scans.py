"""`rc.scan` and `rc.associative_scan` while tracing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.lib.array_utils import normalize_axis_index

from refcomp import control_flow
from refcomp.capture.branches import VALUE, trace_block
from refcomp.capture.collectives import with_wholes
from refcomp.capture.forms import Clash
from refcomp.capture.higher_order import Carry
from refcomp.capture.parts import Rebuild, flatten, in_order_of
from refcomp.capture.state import State
from refcomp.capture.widening import Widening
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Value, subgraph
from refcomp.ir.layout import Layout
from refcomp.ir.ops.elementwise import broadcast
from refcomp.ir.steps import Broadcast, Reshape, Slice
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import Kind, Type
from refcomp.numpy_api.broadcasting import are_equal
from refcomp.numpy_api.recorder import Region
from refcomp.numpy_api.traced import Disagreement, Storage, Traced, as_array, concrete, new, operand
from refcomp.numpy_api.views import resized
from refcomp.passes.simplify import simplify
from refcomp.shapes.affine import Shape, Size

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def _scanned(tracer: Tracer, xs: Any, axis: int, name: str) -> tuple[list[Traced], Rebuild, Size]:
    """The arrays, how to make a tree like theirs, and their common length."""
    leaves, rebuild = flatten(tracer, with_wholes(tracer, xs))
    arrays = [as_array(tracer.recorder, leaf) for leaf in leaves]
    if not arrays or not all(x.sizes for x in arrays):
        raise control_flow.nothing_to_scan(name)
    lengths = [x.sizes[normalize_axis_index(axis, x.ndim)] for x in arrays]
    what = control_flow.UNEQUAL_LENGTHS
    if not all(are_equal(tracer.recorder, (lengths[0],), (n,), ValueError, what) for n in lengths):
        raise ValueError(f"{what}, but they have {lengths}")
    return [resized(x, _with(x.sizes, axis, lengths[0])) for x in arrays], rebuild, lengths[0]


def _with(shape: Shape, axis: int, *size: Size) -> Shape:
    """The shape with `size`, or with nothing, in place of that axis."""
    axis %= len(shape)
    return (*shape[:axis], *size, *shape[axis + 1 :])


def _view_at(x: Traced, axis: int, position: Size) -> Traced:
    place = Slice.along(x.sizes, axis % x.ndim, position, position + 1)
    return x.through(place, Reshape(_with(x.sizes, axis)))


def _element(x: Traced, axis: int, position: Size) -> Traced:
    view = _view_at(x, axis, position)
    return view if view.sizes else new(view.term, kind=Kind.SCALAR)


def scan(tracer: Tracer, fn: Any, init: Any, xs: Any) -> Any:
    recorder, state = tracer.recorder, Carry(tracer, init, fn)
    arrays, as_xs, length = _scanned(tracer, xs, 0, "rc.scan")
    stacked: list[Any] = [None]

    def turn(t: Size) -> bool:
        x = as_xs([_element(array, 0, t) for array in arrays])
        carry, y = control_flow.as_pair(tracer.call(fn, (state.value, x), {}))
        leaves, as_ys = flatten(tracer, with_wholes(tracer, y))
        rows = [as_array(recorder, leaf) for leaf in leaves]
        if recorder.regions[-1].defines(*(size for row in rows for size in row.sizes)):
            raise RefcompError(
                "The y that the function of rc.scan returns has a size that can differ each turn.",
                "Pad it to a fixed size.",
            )
        with recorder.before_region():
            ys = [new(recorder.emit(ops.Empty(row.dtype, (length, *row.sizes)))) for row in rows]
        for whole, row in zip(ys, rows):
            _view_at(whole, 0, t).write(row.term)
        stacked[0] = as_ys(ys)
        state.assign(carry)
        return True

    return state.repeat(0, length, turn, "t"), stacked[0]


def associative_scan(
    tracer: Tracer,
    fn: Any,
    xs: Any,
    axis: Any = 0,
    reverse: Any = False,
    combine_mode: Any = "pointwise",
) -> Any:
    control_flow.require_combine_mode(combine_mode)
    axis, reverse = concrete(axis), bool(reverse)
    arrays, rebuild, length = _scanned(tracer, xs, axis, "rc.associative_scan")
    location = tracer.line

    def combine(earlier: list[Traced], later: list[Traced]) -> list[Term]:
        pair = rebuild(earlier), rebuild([new(x.term, kind=x.kind) for x in later])
        leaves, remake = flatten(tracer, in_order_of(tracer, tracer.call(fn, pair, {}), pair[1]))
        if len(leaves) == len(later):
            widening = Widening(tracer)
            trees = (widening.outside.expanded(make(later)) for make in (rebuild, remake))
            if isinstance(form := widening.of(*trees), Clash):
                raise Disagreement(
                    f"An element{form.path} of the scan is {form.first} ({location}), but its "
                    f"function returns {form.second} ({tracer.line}).",
                    "It must return the structure that it is given.",
                    location,
                )
        results = [operand(tracer.recorder, leaf) for leaf in leaves]
        what = "the function changes the shape"
        if len(results) != len(later) or not all(
            x.dtype == y.dtype and are_equal(tracer.recorder, x.sizes, y.sizes, ValueError, what)
            for x, y in zip(later, results)
        ):
            given, made = (
                ", ".join(f"{x.dtype}{list(x.sizes)}" for x in each) for each in (later, results)
            )
            raise Disagreement(
                f"The elements of the scan are {given} ({location}), but its function returns "
                f"{made} ({tracer.line}).",
                "It must return the structure, dtypes and shapes that it is given.",
                location,
            )
        return [retyped(y.term, x.sizes) for x, y in zip(later, results)]

    graph = _traced_alone(tracer, fn, combine, [(x.dtype, _with(x.sizes, axis)) for x in arrays])
    if graph is None and combine_mode == "pointwise":
        raise RefcompError(
            "The function of rc.associative_scan does not work element by element.",
            'Pass combine_mode="generic".',
            location,
        )
    if graph and (results := _in_one_kernel(graph, arrays, axis, reverse)):
        return rebuild(results)
    results = [new(x.term) for x in arrays]

    def turn(t: Size) -> bool:
        here, before = (length - 1 - t, length - t) if reverse else (t, t - 1)
        earlier = [_element(x, axis, before) for x in results]
        for x, term in zip(results, combine(earlier, [_element(x, axis, here) for x in arrays])):
            _view_at(x, axis, here).write(term)
        return True

    Carry(tracer, (), fn).repeat(1, length, turn, "t")
    return rebuild(results)


def _traced_alone(
    tracer: Tracer, fn: Any, combine: Callable[..., list[Term]], elements: list[tuple[Any, Shape]]
) -> Graph | None:
    """The function as a graph of two elements and of what it closes over, if it is pointwise."""
    recorder, region, count = tracer.recorder, Region(), len(elements)
    inputs = [
        Value(Type(dtype, shape, Kind.ARRAY if shape else Kind.SCALAR))
        for dtype, shape in elements * 2
    ]
    region.define(*(recorder.adopt(value, Layout.dense(value.shape)) for value in inputs))
    given = [Traced(recorder, Storage(value, Layout.dense(value.shape))) for value in inputs]
    block = trace_block(
        tracer, State(tracer, [fn]), region, lambda: combine(given[:count], given[count:])
    )
    outputs = [term.value for term in block.changes.pop(VALUE, [])]
    graph = recorder.close(region, "combine", [*inputs, *region.taken(outputs)], outputs)
    if block.has_raised:
        return None
    if block.changes or graph.has_effect:
        return None
    graph = simplify(graph)
    varying = set(graph.inputs[: 2 * count])
    for node in graph.nodes:
        if isinstance(node.op, ops.Control | ops.Bind):
            return None
        if not varying.isdisjoint(node.operands):
            varying.add(node.result)
            is_stretch = isinstance(node.op, ops.View) and all(
                isinstance(s, Broadcast) for s in node.op.steps
            )
            if not (is_stretch or isinstance(node.op, ops.Pointwise)):
                return None
    return graph


def _in_one_kernel(
    graph: Graph, arrays: list[Traced], axis: int, reverse: bool
) -> list[Traced] | None:
    """What the function closes over is scanned along, as leaves that keep the later element."""
    recorder, scalar, count = arrays[0].recorder, Builder(graph.location), len(arrays)
    if len({x.ndim for x in arrays}) > 1:
        return None
    axis, rank = axis % arrays[0].ndim, arrays[0].ndim
    inside = {value: Value(Type(value.dtype, ())) for value in graph.inputs[: 2 * count]}
    outside = {value: Term(recorder, value) for value in graph.inputs[2 * count :]}
    constants = {
        n.result: n.op for n in graph.nodes if isinstance(n.op, ops.Constant) and not n.op.shape
    }
    earlier, later = list(inside.values())[:count], list(inside.values())[count:]
    leaves = [x.term for x in arrays]

    def as_scalar(value: Value) -> Value:
        if value not in inside and value in constants:
            inside[value] = scalar.add(constants[value])
        elif value not in inside:
            padded = outside[value].reshape((1,) * (rank - 1 - len(value.shape)) + value.shape)
            leaves.append(padded.unsqueeze([axis]))
            earlier.append(Value(Type(value.dtype, ())))
            later.append(inside.setdefault(value, Value(Type(value.dtype, ()))))
        return inside[value]

    for node in graph.nodes:
        scalar.location = node.location
        if all(x in outside for x in node.operands):
            outside[node.result] = recorder.emit(node.op, *(outside[x] for x in node.operands))
        elif isinstance(node.op, ops.View):
            inside[node.result] = inside[node.operands[0]]
        else:
            inside[node.result] = scalar.add(node.op, *map(as_scalar, node.operands))
    outputs = [*map(as_scalar, graph.outputs)]
    combine = subgraph(
        "combine", earlier + later, scalar.nodes, outputs + later[count:], graph.location
    )
    if any(len({n for n in sizes if n != 1}) > 1 for sizes in zip(*(x.shape for x in leaves))):
        return None
    shape = broadcast(*(x.shape for x in leaves))
    operands = [leaf.broadcast_to(shape) for leaf in leaves]
    scans = (
        recorder.emit(ops.AssociativeScan(combine, axis, reverse, k), *operands)
        for k in range(count)
    )
    return [new(retyped(term, x.sizes)) for term, x in zip(scans, arrays)]
