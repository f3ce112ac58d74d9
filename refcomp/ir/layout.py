"""Where the elements of an array lie in memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from refcomp.shapes.affine import Shape, Size, is_static, maximum, minimum, product
from refcomp.shapes.guesses import magnitude
from refcomp.shapes.proofs import is_nonnegative


@dataclass(frozen=True, slots=True)
class Layout:
    """Element `index` is at `offset + dot(index, strides)`, counted in elements."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def dense(shape: Shape, order: Sequence[int] | None = None) -> Layout:
        """A layout without gaps. `order` lists the axes from slowest to fastest; C by default."""
        strides: list[Size] = [0] * len(shape)
        step: Size = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= shape[axis] or 1
        return Layout(shape, tuple(strides))

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return is_static(*self.shape, *self.strides, self.offset)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from slowest to fastest. One that does not move through memory stays put."""
        return _order(self.shape, self.strides)

    @property
    def span(self) -> tuple[Size, Size]:
        """The lowest address, and one past the highest. A symbolic size is taken not to be 0."""
        if self.size == 0:
            return self.offset, self.offset
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides)]
        low, high = (sum(end(reach, 0) for reach in reaches) for end in (minimum, maximum))
        return self.offset + low, self.offset + high + 1

    def byte_strides(self, itemsize: int) -> Shape:
        return tuple(stride * itemsize for stride in self.strides)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        return self.has_strides_of(Layout.dense(self.shape, order))

    def has_strides_of(self, other: Layout) -> bool:
        same = all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, other.strides))
        return same or self.size == 0

    @property
    def is_fortran(self) -> bool:
        return self.is_dense(range(len(self.shape))[::-1])

    @property
    def may_overlap_itself(self) -> bool:
        reach: Size = 1
        moving = [(stride, n) for stride, n in zip(self.strides, self.shape) if n != 1]
        for stride, n in sorted(moving, key=lambda pair: magnitude(pair[0])):
            if not is_nonnegative((distance := maximum(stride, -stride)) - reach):
                return self.size != 0
            reach += (n - 1) * distance
        return False

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same elements in C order with another shape, or None if that takes a copy."""
        strides = list(Layout.dense(shape).strides)
        for old, new in reshape_groups(self.shape, shape) if self.size else ():
            if any(
                self.strides[a] != self.strides[b] * self.shape[b] for a, b in zip(old, old[1:])
            ):
                return None
            step = self.strides[old[-1]] if old else 1
            for axis in reversed(new):
                strides[axis] = step
                step *= shape[axis]
        return Layout(shape, tuple(strides), self.offset)


def reshape_groups(old_shape: Shape, new_shape: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements, sizes of 1 aside.

    Symbolic sizes that are equal only by a guard or a check all fall in the last pair.
    """
    old = [axis for axis, n in enumerate(old_shape) if n != 1]
    new = [axis for axis, n in enumerate(new_shape) if n != 1]
    while old or new:
        ends = {product(new_shape[i] for i in new[:k]): k for k in range(len(new), 0, -1)}
        runs = ((k, product(old_shape[i] for i in old[:k])) for k in range(1, len(old) + 1))
        a, b = next(((k, ends[n]) for k, n in runs if n in ends), (len(old), len(new)))
        yield old[:a], new[:b]
        old, new = old[a:], new[b:]


@functools.lru_cache(maxsize=256)  # the tracer asks several times for each operation
def _order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    moving = [a for a, n in enumerate(shape) if n not in (0, 1) and strides[a]]
    by_stride = iter(sorted(moving, key=lambda axis: -magnitude(strides[axis])))
    return tuple(next(by_stride) if a in moving else a for a in range(len(shape)))
