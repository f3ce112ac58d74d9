"""Copies that NumPy makes only if an array is not contiguous, where that is not plain to see.

Where no guard settles it, the result is a copy that is known to alias its source perhaps. A write
that would tell the difference is then refused, and traced again with the sizes as numbers.
"""

from __future__ import annotations

from collections.abc import Sequence

from refcomp.errors import RefcompError
from refcomp.ir.layout import Layout, reshape_groups
from refcomp.numpy_api.traced import Traced, may_be_same, new
from refcomp.shapes.affine import Shape, Size, is_static
from refcomp.shapes.environment import Relation


def reshapeable(a: Traced, shape: Shape) -> Traced:
    """`a` if it has a view of that shape, or else a copy."""
    groups = list(reshape_groups(a.sizes, shape)) if a.count else []
    is_sure = a.storage.has_sure_layout or all(len(old) < 2 for old, _ in groups)
    if is_sure and a.layout.reshaped(shape):
        return a
    strides, sizes = a.layout.strides, a.sizes
    joints = [
        (outer, inner)
        for old, new_axes in groups
        # Otherwise, for some sizes, a gap falls between two of the new axes.
        if len(new_axes) < 2 or is_static(*(sizes[axis] for axis in old))
        for outer, inner in zip(old, old[1:])
    ]
    return _copy(a, None, [(k, strides[j] * sizes[j], sizes[j]) for k, j in joints])


def contiguous(a: Traced, order: Sequence[int] | None = None) -> Traced:
    """`a` if it has no gaps and its axes lie in this order, or else such a copy."""
    if a.layout.is_dense(order) and (a.storage.has_sure_layout or a.count in (0, 1)):
        return a
    if a.storage.has_gaps and a.recorder.shapes.decide(Relation(a.count, ">", 1)):
        return new(a.term, order=order)
    wanted = Layout.dense(a.sizes, order).strides
    return _copy(a, order, [(axis, stride, 2) for axis, stride in enumerate(wanted)])


def _copy(a: Traced, order: Sequence[int] | None, needs: list[tuple[int, Size, Size]]) -> Traced:
    """A view would need each of these axes to have that stride, if the size beside it exceeds 1."""
    result, decide = new(a.term, order=order), a.recorder.shapes.decide

    def is_gap(axis: int, stride: Size, other: Size) -> bool:
        differs = Relation(a.layout.strides[axis], "!=", stride)
        needed = [differs, Relation(a.sizes[axis], ">", 1), Relation(other, ">", 1)]
        return all(each.held is not False for each in needed) and all(map(decide, needed))

    if not (a.storage.has_sure_layout and (a.layout.is_static or any(is_gap(*n) for n in needs))):
        may_be_same(a.recorder, result.storage, {a.storage, *a.storage.aliases})
    return result


def require_sure(a: Traced) -> None:
    """For `copy=False`, where a copy seems to be needed."""
    if not (a.storage.has_sure_layout and a.layout.is_static):
        raise RefcompError(
            "Whether this needs a copy depends on sizes or strides that differ from run to run.",
            "Leave out copy=False.",
        )
