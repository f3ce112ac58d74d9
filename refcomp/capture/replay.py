"""The statements that give outside state the program's changes, after a run or after an error.

An error leaves no outputs. So the tracer notes the changes so far before each place that can raise,
and on the way to the error a call hands Python the arrays among them.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refcomp.capture.objects import Perhaps
from refcomp.capture.results import Results
from refcomp.capture.sources import Source, listed
from refcomp.capture.targets import DELETED, Appended, Holder, Mirror, Target
from refcomp.ir import ops
from refcomp.ir.graph import Node, Value, all_nodes, subgraph
from refcomp.ir.ops.calls import Callee
from refcomp.ir.types import BOOL, Array, Type

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_kept = threading.local()


def statements(tracer: Tracer, results: Results) -> tuple[Source, ...]:
    """The parts of all of them are to be evaluated before the first is run."""
    changes = tracer.changes
    found = [
        _assignment(results, changes.written[target.holder], target, value)
        for target, value in changes.assigned.items()
        if value is not changes.assigned.below.get(target, changes)
    ]
    return *found, *(_refilling(results, x) for x in changes.mirrors.values() if x.has_changed)


def _assignment(results: Results, holder: Holder, target: Target, value: Any) -> Source:
    if isinstance(value, Perhaps):
        always = _assignment(results, holder, target, value.value)
        return Source("if {}: " + always.code, (results.integer(value.flag), *always.parts))
    where = holder.source, target.identity
    is_item = isinstance(holder.real, dict | list)
    if value is DELETED:
        return (
            Source("{}.pop({}, None)", where) if is_item else Source("{}({}, {})", (_unset, *where))
        )
    built = results.stored(value, target.name)
    if isinstance(target.key, Appended):
        return Source("{}.append({})", (holder.source, built))
    if is_item:
        return Source("{}[{}] = {}", (*where, built))
    assign = type.__setattr__ if isinstance(holder.real, type) else object.__setattr__
    return Source("{}({}, {}, {})", (assign, *where, built))


def _unset(holder: Any, name: str) -> None:
    object.__setattr__(holder, name, None)  # it may have got its value in this call
    object.__delattr__(holder, name)


def _refilling(results: Results, mirror: Mirror) -> Source:
    items = mirror.now.items() if isinstance(mirror.now, dict) else mirror.now
    built = results.stored(list(items), str(mirror.holder.source))
    return listed("{}(*)", [_refill, mirror.holder.source, built])


def _refill(real: Any, items: list[Any]) -> None:
    if isinstance(real, list):
        real[:] = items
    elif isinstance(real, dict):
        if list(real) != [key for key, _ in items]:
            real.clear()
        for key, value in items:
            real[key] = value
    else:
        real.clear()
        (real.extend if isinstance(real, collections.deque) else real.update)(items)


class Keep(Callee):
    """Leaves its arguments, which are the outputs that `statements` need, for `take_kept`."""

    name, is_effectful, is_checked = "keep_changes", True, False

    def __init__(self, statements: tuple[Source, ...]) -> None:
        self.statements = statements

    def __call__(self, arrays: list[Array]) -> Sequence[Any]:
        _kept.changes = self.statements, [x.copy("K") for x in arrays]
        return ()


def take_kept() -> tuple[tuple[Source, ...], list[Array]]:
    """For the error that this thread has just met."""
    found: tuple[tuple[Source, ...], list[Array]] = vars(_kept).pop("changes", ((), []))
    return found


def note_changes(tracer: Tracer) -> None:
    """Record the changes so far. Inside a transform, those from before it hold."""
    recorder = tracer.recorder
    if any(region.is_inlined for region in recorder.regions):
        return
    found = statements(tracer, results := Results(tracer, on_device=False))
    if found or tracer.has_notes:
        tracer.has_notes = True
        orders = (layout.order if layout.shape else None for layout in results.layouts)
        arguments = tuple((k, (), order, False) for k, order in enumerate(orders))
        call = ops.Call(Keep(found), arguments, (), (), ())
        recorder.add_node(call, results.outputs, [Value(Type(BOOL, ()))])


def on_error_paths(nodes: Sequence[Node], note: Node | None = None) -> Iterator[Node]:
    """The nodes with each note moved into the failure of the checks that follow it."""
    for node in nodes:
        if isinstance(node.op, ops.Call) and isinstance(node.op.callee, Keep):
            note = node if node.op.callee.statements else None
            continue
        if note and isinstance(node.op, ops.Check | ops.Raise):
            yield _before_error(node, replace(note, results=(Value(Type(BOOL, ())),)))
        if isinstance(node.op, ops.Control) and node.op.subgraphs:
            node = _inside(node, note)
        yield node


def _before_error(stop: Node, note: Node) -> Node:
    if isinstance(stop.op, ops.Raise):
        return note
    given = list(dict.fromkeys(note.operands))
    sides = (
        subgraph(x, given, y, [], stop.location) for x, y in (("holds", []), ("fails", [note]))
    )
    return Node(ops.Cond(*sides), (stop.operands[0], *given), (), stop.location)  # type: ignore[arg-type]


def _inside(node: Node, note: Node | None) -> Node:
    if not any(isinstance(x.op, ops.Check | ops.Raise) for x in all_nodes([node])):
        note = None
    graphs = node.op.subgraphs
    more = [x for x in dict.fromkeys(note.operands if note else ()) if x not in graphs[0].inputs]
    blocks = (
        replace(x, inputs=(*x.inputs, *more), nodes=tuple(on_error_paths(x.nodes, note)))
        for x in graphs
    )
    return replace(node, op=node.op.with_subgraphs(*blocks), operands=(*node.operands, *more))
