"""A view is a base and a chain of steps. Each step says what it does to shape, index and layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from refcomp.ir.layout import Layout, reshape_groups
from refcomp.ir.types import Array
from refcomp.shapes.affine import Shape, Size, dot, static

Index: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True, slots=True)
class Step:
    shape: Shape  # of the view

    has_inverse: ClassVar[bool] = True  # nothing is written through one that has none

    def apply(self, parent: Array) -> Array:
        """The view, taken by NumPy."""
        raise NotImplementedError

    def parent_index(self, index: Index, parent_shape: Shape) -> Index:
        """Which element of the parent the view shows at `index`."""
        raise NotImplementedError

    def layout(self, parent: Layout) -> Layout | None:
        """The view's place in the parent's memory; None if strides cannot describe it."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Slice(Step):
    starts: Index
    steps: tuple[Size, ...]

    @staticmethod
    def along(shape: Shape, axis: int, start: Size, stop: Size) -> Slice:
        sizes = (*shape[:axis], stop - start, *shape[axis + 1 :])
        starts = tuple(start if a == axis else 0 for a in range(len(shape)))
        return Slice(sizes, starts, (1,) * len(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        parts = zip(*map(static, (self.starts, self.shape, self.steps)))
        return tuple(
            slice(a, a + n * step if a + n * step >= 0 else None, step) if n else slice(0, 0, 1)
            for a, n, step in parts
        )

    def apply(self, parent: Array) -> Array:
        return parent[self.slices] if self.shape else parent[...]

    def parent_index(self, index: Index, parent_shape: Shape) -> Index:
        return tuple(i * step + start for i, start, step in zip(index, self.starts, self.steps))

    def layout(self, parent: Layout) -> Layout:
        strides = tuple(stride * step for stride, step in zip(parent.strides, self.steps))
        offset = parent.offset + dot(self.starts, parent.strides)
        return Layout(self.shape, strides, offset)

    def __str__(self) -> str:
        def show(start: Size, n: Size, step: Size) -> str:
            stop = start + n * step
            is_open = isinstance(stop, int) and stop < 0
            return f"{start}:{'' if is_open else stop}{'' if step == 1 else f':{step}'}"

        return f"[{', '.join(map(show, self.starts, self.shape, self.steps))}]"


@dataclass(frozen=True, slots=True)
class Transpose(Step):
    axes: tuple[int, ...]

    @staticmethod
    def of(shape: Shape, axes: Sequence[int]) -> Transpose:
        return Transpose(tuple(shape[axis] for axis in axes), tuple(axes))

    def apply(self, parent: Array) -> Array:
        return parent.transpose(self.axes)

    def parent_index(self, index: Index, parent_shape: Shape) -> Index:
        return tuple(index[self.axes.index(axis)] for axis in range(len(index)))

    def layout(self, parent: Layout) -> Layout:
        return Layout(self.shape, tuple(parent.strides[a] for a in self.axes), parent.offset)

    def __str__(self) -> str:
        return f".transpose({', '.join(map(str, self.axes))})"


@dataclass(frozen=True, slots=True)
class Reshape(Step):
    def apply(self, parent: Array) -> Array:
        return parent.reshape(static(self.shape))

    def parent_index(self, index: Index, parent_shape: Shape) -> Index:
        result: list[Size] = [0] * len(parent_shape)
        for old, new in reshape_groups(parent_shape, self.shape):
            strides = Layout.dense(tuple(self.shape[axis] for axis in new)).strides
            flat = dot([index[axis] for axis in new], strides)
            for axis in reversed(old[1:]):
                flat, result[axis] = flat // parent_shape[axis], flat % parent_shape[axis]
            if old:
                result[old[0]] = flat
        return tuple(result)

    def layout(self, parent: Layout) -> Layout | None:
        return parent.reshaped(self.shape)

    def __str__(self) -> str:
        return f".reshape({', '.join(map(str, self.shape))})"


@dataclass(frozen=True, slots=True)
class Broadcast(Step):
    has_inverse = False

    def apply(self, parent: Array) -> Array:
        return np.broadcast_to(parent, static(self.shape))

    def parent_index(self, index: Index, parent_shape: Shape) -> Index:
        own = index[len(index) - len(parent_shape) :]
        return tuple(0 if n == 1 else i for i, n in zip(own, parent_shape))

    def layout(self, parent: Layout) -> Layout:
        strides = [0 if n == 1 else stride for n, stride in zip(parent.shape, parent.strides)]
        return Layout(
            self.shape, (*[0] * (len(self.shape) - len(strides)), *strides), parent.offset
        )

    def __str__(self) -> str:
        return f".broadcast({', '.join(map(str, self.shape))})"


@dataclass(frozen=True, slots=True)
class Skew(Step):
    """Each axis moves along some axes of the parent: two for a diagonal, and for a sliding window,
    one along which another moves too."""

    moves: tuple[tuple[int, ...], ...]

    has_inverse = False

    def apply(self, parent: Array) -> Array:
        strides = [sum(parent.strides[axis] for axis in axes) for axes in self.moves]
        cells = parent.view(f"V{parent.itemsize}")  # as for `Strided`
        raw = np.lib.stride_tricks.as_strided(cells, static(self.shape), strides, writeable=False)
        return raw.view(parent.dtype)

    def parent_index(self, index: Sequence[Any], parent_shape: Shape) -> tuple[Any, ...]:
        parts = [
            [i for i, axes in zip(index, self.moves) if k in axes] for k in range(len(parent_shape))
        ]
        return tuple(sum(rest, first) for first, *rest in parts)

    def layout(self, parent: Layout) -> Layout:
        strides = (sum(parent.strides[axis] for axis in axes) for axes in self.moves)
        return Layout(self.shape, tuple(strides), parent.offset)

    def __str__(self) -> str:
        return f".skew({self.shape}, {self.moves})"


@dataclass(frozen=True, slots=True)
class Strided(Step):
    """Any layout over a 1-D parent. It places overlapping arguments in the memory they share."""

    strides: tuple[int, ...]
    offset: int

    def apply(self, parent: Array) -> Array:
        strides = [stride * parent.strides[0] for stride in self.strides]
        start = parent[self.offset :]
        # Bytes in place of the dtype, which the array interface loses for bfloat16.
        cells = start.view(f"V{start.itemsize}")
        raw = np.lib.stride_tricks.as_strided(cells, static(self.shape), strides)
        return raw.view(parent.dtype)

    def parent_index(self, index: Index, parent_shape: Shape) -> Index:
        return (dot(index, self.strides) + self.offset,)

    def layout(self, parent: Layout) -> Layout:
        (unit,) = parent.strides
        strides = tuple(stride * unit for stride in self.strides)
        return Layout(self.shape, strides, parent.offset + self.offset * unit)

    def __str__(self) -> str:
        return f".strided({self.shape}, {self.strides}, {self.offset})"


Steps: TypeAlias = tuple[Step, ...]


def is_invertible(steps: Steps) -> bool:
    return all(step.has_inverse for step in steps)


def apply_steps(base: Array, steps: Steps) -> Array:
    return functools.reduce(lambda array, step: step.apply(array), steps, base)


def base_index(index: Index, base_shape: Shape, steps: Steps) -> Index:
    parents = [base_shape, *(step.shape for step in steps[:-1])]
    for step, parent_shape in zip(reversed(steps), reversed(parents)):
        index = step.parent_index(index, parent_shape)
    return index


def view_layout(base: Layout, steps: Steps) -> Layout | None:
    layout: Layout | None = base
    for step in steps:
        layout = step.layout(layout) if layout else None
    return layout


def extend(base_shape: Shape, steps: Steps, more: Steps) -> Steps:
    """The chain `steps + more`, with like neighbours joined and idle steps left out."""
    chain = list(steps)
    for step in more:
        match chain[-1] if chain else None, step:
            case Transpose(_, first), Transpose(shape, second):
                step = Transpose(shape, tuple(first[axis] for axis in second))
                chain.pop()
            case Slice(_, starts, strides), Slice(shape, inner, factors) if 0 not in shape:
                starts = tuple(a + i * stride for a, i, stride in zip(starts, inner, strides))
                step = Slice(shape, starts, tuple(a * b for a, b in zip(strides, factors)))
                chain.pop()
            case (Reshape(), Reshape()) | (Broadcast(), Broadcast()):
                chain.pop()
        if not _is_idle(step, chain[-1].shape if chain else base_shape):
            chain.append(step)
    return tuple(chain)


def _is_idle(step: Step, parent_shape: Shape) -> bool:
    match step:
        case Slice(shape, _, strides):
            is_forward = all(s == 1 or n in (0, 1) for s, n in zip(strides, shape))
            return shape == parent_shape and is_forward
        case Transpose(_, axes):
            return list(axes) == sorted(axes)
        case Strided() | Skew():
            return False
    return step.shape == parent_shape
