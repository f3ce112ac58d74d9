"""A complex array as it lies in memory: a real one with a last axis of 2, here called packed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.layout import Layout
from refcomp.ir.ops.calls import Callee, Order, disagreement
from refcomp.ir.steps import Reshape, Skew, Slice, Step, Steps, Strided, Transpose
from refcomp.ir.types import Array, DType, complex_of, is_complex, part_of
from refcomp.shapes.affine import Shape


def packed_array(z: Array) -> Array:
    return z[..., None].view(part_of(z.dtype))


def complex_array(packed: Array) -> Array:
    """A view, if each pair of parts lies together."""
    if packed.strides[-1] != packed.itemsize:
        packed = np.ascontiguousarray(packed)
    return packed.view(complex_of(packed.dtype))[..., 0]


def packed_layout(layout: Layout) -> Layout:
    return Layout((*layout.shape, 2), (*(n * 2 for n in layout.strides), 1), layout.offset * 2)


def packed_steps(base: Shape, steps: Steps) -> Steps:
    found: list[Step] = []
    for parent, step in zip([base, *(step.shape for step in steps)], steps):
        shape = (*step.shape, 2)
        match step:
            case Slice(_, starts, strides):
                found.append(Slice(shape, (*starts, 0), (*strides, 1)))
            case Transpose(_, axes):
                found.append(Transpose(shape, (*axes, len(axes))))
            case Skew(_, moves):
                found.append(Skew(shape, (*moves, (len(parent),))))
            case Strided(_, strides, offset):
                doubled = (*(n * 2 for n in strides), 1)
                found += [Reshape((parent[0] * 2,)), Strided(shape, doubled, offset * 2)]
            case _:
                found.append(replace(step, shape=shape))
    return tuple(found)


def _packed_order(order: Any) -> Any:
    return packed_layout(order) if isinstance(order, Layout) else order and (*order, len(order))


@dataclass(frozen=True, eq=False)
class OnPacked(Callee):
    """Gives `inner` complex views of its packed arguments, and packs its complex results."""

    inner: Callee
    arguments: tuple[bool, ...]  # whether each is packed
    results: tuple[DType, ...]

    def __post_init__(self) -> None:
        for name in ("name", "is_effectful", "is_checked", "kinds"):
            object.__setattr__(self, name, getattr(self.inner, name))

    def __call__(self, arrays: list[Array]) -> Sequence[Any]:
        given = [complex_array(x) if flag else x for x, flag in zip(arrays, self.arguments)]
        for x, z in zip(arrays, given):
            z.setflags(write=x.flags.writeable)
        try:
            found = self.inner([*given, *arrays[len(given) :]])
        finally:
            for x, z in zip(arrays, given):
                if x.flags.writeable and not np.may_share_memory(x, z):
                    x[...] = packed_array(z) if x is not z else x
        for x, dtype in zip(found, self.results):
            if x.dtype != dtype:
                raise disagreement(self.name, str(x.dtype), str(dtype))
        return [packed_array(x) if is_complex(x.dtype) else x for x in found]


def packed_call(op: ops.Call, shapes: Sequence[Shape | None]) -> ops.Call:
    """`shapes` are those of the complex operands."""
    arguments = tuple(
        (k, steps, order, is_written)
        if (shape := shapes[k]) is None
        else (k, packed_steps(shape, steps), _packed_order(order), is_written)
        for k, steps, order, is_written in op.arguments
    )
    written: tuple[tuple[int, Order], ...] = tuple(
        (k, order if shapes[k] is None else _packed_order(order)) for k, order in op.written
    )
    outputs = tuple(
        (part_of(dtype), (*shape, 2)) if is_complex(dtype) else (dtype, shape)
        for dtype, shape in op.outputs
    )
    flags = tuple(shapes[k] is not None for k, *_ in op.arguments)
    callee = OnPacked(op.callee, flags, tuple(dtype for dtype, _ in op.outputs))
    return replace(op, callee=callee, arguments=arguments, written=written, outputs=outputs)
