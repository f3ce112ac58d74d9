"""Which arrays of a call share memory with one that is written."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from refcomp.ir.layout import Layout
from refcomp.shapes.affine import static

# Groups of (position among the arrays, bytes from the lowest address of the group).
Sharing: TypeAlias = tuple[tuple[tuple[int, int], ...], ...]

_MAX_WORK = 1_000  # for np.shares_memory, whose exact answer can take exponential time
_read_pointer = ctypes.c_size_t.from_address


def address(array: Any) -> int:
    if isinstance(array, np.ndarray):
        # NumPy's ABI puts the data pointer right after the object header: 7 times as fast as
        # array.ctypes.data.
        return _read_pointer(id(array) + object.__basicsize__).value
    pointer: int = array.pointer
    return pointer


@dataclass(frozen=True)
class SharingTest:
    """The guard on overlap."""

    # In bytes from each array's first element; None where a size is symbolic.
    spans: Sequence[tuple[int, ...] | None]
    written: frozenset[int]
    __name__ = "shared_memory"

    @staticmethod
    def of(
        layouts: Sequence[Layout], itemsizes: Sequence[int], written: frozenset[int]
    ) -> SharingTest:
        spans = [
            static(end * size for end in each.span) if each.is_static else None
            for each, size in zip(layouts, itemsizes)
        ]
        return SharingTest(spans, written)

    def __call__(self, *arrays: Any) -> Sharing:
        if len({id(array) for array in arrays if array.base is None}) == len(arrays):
            return ()  # each owns its memory
        starts = list(map(address, arrays))
        spans = [span or _span(array) for span, array in zip(self.spans, arrays)]
        ranges = sorted(
            (a + low, a + high, k)
            for k, (a, (low, high)) in enumerate(zip(starts, spans))
            if low < high
        )
        groups: dict[int, set[int]] = {}
        for place, (_, end, first) in enumerate(ranges):
            for start, _, second in ranges[place + 1 :]:
                if start >= end:
                    break
                if self.written & {first, second} and _share(arrays[first], arrays[second]):
                    joined = groups.get(first, {first}) | groups.get(second, {second})
                    groups.update(dict.fromkeys(joined, joined))
        result = set()
        for group in groups.values():
            lowest = min(starts[k] + spans[k][0] for k in group)
            result.add(tuple((k, starts[k] - lowest) for k in sorted(group)))
        return tuple(sorted(result))


def _span(array: Any) -> tuple[int, ...]:
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
    low = sum(reach for reach in reaches if reach < 0)
    return (0, 0) if 0 in array.shape else (low, sum(reaches) - low + array.itemsize)


def _share(a: Any, b: Any) -> bool:
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return type(a) is type(b)
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def spanning(array: Any, offset: int, length: int) -> Any:
    """A 1-D array over the memory that starts `offset` elements before `array`."""
    size = array.itemsize
    if not isinstance(array, np.ndarray):
        return array.restride(-offset * size, (length,), (size,))
    memory = (ctypes.c_char * (length * size)).from_address(address(array) - offset * size)
    return np.frombuffer(memory, np.uint8).view(array.dtype)
