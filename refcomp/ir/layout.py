"""Where the elements of an array lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Layout:
    """Element `index` is at `offset + dot(index, strides)`, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: tuple[int, ...], order: Sequence[int] | None = None) -> Layout:
        """A layout without gaps. `order` lists the axes from slowest to fastest; C by default."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return Layout(shape, tuple(strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest. One that does not move through memory stays put."""
        moving = [a for a, n in enumerate(self.shape) if n > 1 and self.strides[a]]
        by_stride = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(by_stride) if a in moving else a for a in range(len(self.shape)))

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address, and one past the highest."""
        if self.size == 0:
            return self.offset, self.offset
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides)]
        low = sum(reach for reach in reaches if reach < 0)
        return self.offset + low, self.offset + sum(reaches) - low + 1

    def byte_strides(self, itemsize: int) -> tuple[int, ...]:
        return tuple(stride * itemsize for stride in self.strides)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = Layout.dense(self.shape, order).strides
        same = all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted))
        return same or self.size == 0

    @property
    def is_fortran(self) -> bool:
        return self.is_dense(range(len(self.shape))[::-1])

    @property
    def may_overlap_itself(self) -> bool:
        reach = 1
        for stride, n in sorted((abs(s), n) for s, n in zip(self.strides, self.shape) if n > 1):
            if stride < reach:
                return self.size > 0
            reach += (n - 1) * stride
        return False

    def reshaped(self, shape: tuple[int, ...]) -> Layout | None:
        """The same elements in C order with another shape, or None if that takes a copy."""
        strides = list(Layout.dense(shape).strides)
        for old, new in reshape_groups(self.shape, shape) if self.size else ():
            if any(
                self.strides[a] != self.strides[b] * self.shape[b] for a, b in zip(old, old[1:])
            ):
                return None
            step = self.strides[old[-1]]
            for axis in reversed(new):
                strides[axis] = step
                step *= shape[axis]
        return Layout(shape, tuple(strides), self.offset)


def reshape_groups(
    old_shape: Sequence[int], new_shape: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements, sizes of 1 aside."""
    old = [axis for axis, n in enumerate(old_shape) if n != 1]
    new = [axis for axis, n in enumerate(new_shape) if n != 1]
    while old:
        old_run, new_run = [old.pop(0)], [new.pop(0)]
        while (a := math.prod(old_shape[i] for i in old_run)) != (
            b := math.prod(new_shape[i] for i in new_run)
        ):
            old_run.append(old.pop(0)) if a < b else new_run.append(new.pop(0))
        yield old_run, new_run
