"""Records collectives, and the uses of sharded arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refcomp.capture.objects import Instance
from refcomp.capture.parts import closed, opened
from refcomp.ir import ops
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term, retyped
from refcomp.numpy_api.traced import Storage, Traced, specialised
from refcomp.shapes.affine import Shape
from refcomp.transforms.collectives import added

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def record(
    tracer: Tracer, op: ops.Opaque, given: Sequence[Term], shapes: Sequence[Shape]
) -> list[Term]:
    results = added(tracer.recorder, op, [x.value for x in given], shapes)
    tracer.sharded_uses += not isinstance(op, ops.Collective)
    return [Term(tracer.recorder, x) for x in results]


class _Gathered(Storage):
    """A write to this would be lost."""

    def is_writeable(self) -> bool:
        return False


def gathered(tracer: Tracer, op: ops.Unshard, shard: Traced, shape: Shape) -> Traced:
    recorder = tracer.recorder
    own = retyped(shard.term, [specialised(recorder, shard.count)])
    (flat,) = record(tracer, op, [own], [(op.size,)])
    flat.value.name = shard.storage.root.name.removesuffix("_shard")
    root = recorder.claim(flat.reshape(shape), layout := Layout.dense(shape))
    return Traced(recorder, _Gathered(root, layout))


def map_sharded(
    tracer: Tracer,
    tree: Any,
    function: Callable[[Instance], Any],
    otherwise: Callable[[Any], Any] = lambda x: x,
) -> Any:
    """The tree with `function` of each sharded array, and `otherwise` of the parts without one."""

    def mapped(x: Any) -> tuple[Any, bool]:
        if isinstance(x, Instance) and x._is_spread():
            return function(x), True
        cls, children, static = opened(tracer, x) or (object, {}, None)
        parts = {key: mapped(child) for key, child in children.items()}
        if not any(is_new for _, is_new in parts.values()):
            return x, False
        made = {key: y if is_new else otherwise(y) for key, (y, is_new) in parts.items()}
        return closed(tracer, cls, made, static), True

    found, is_new = mapped(tree)
    return found if is_new else otherwise(found)


def with_wholes(tracer: Tracer, tree: Any) -> Any:
    """For what takes the leaves of a tree as arrays, and would take a shard for the whole."""
    return map_sharded(tracer, tree, lambda x: x._gathered())
