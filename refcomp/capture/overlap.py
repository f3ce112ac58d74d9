"""Which arrays of a call share memory with one that is written."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from refcomp.ir.layout import Layout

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
    """The guard on overlap, for arrays whose shapes and strides are already guarded."""

    spans: Sequence[tuple[int, int]]  # in bytes from each array's first element
    written: frozenset[int]
    __name__ = "shared_memory"

    @staticmethod
    def of(
        layouts: Sequence[Layout], itemsizes: Sequence[int], written: frozenset[int]
    ) -> SharingTest:
        spans = [
            (each.span[0] * size, each.span[1] * size) for each, size in zip(layouts, itemsizes)
        ]
        return SharingTest(spans, written)

    def __call__(self, *arrays: Any) -> Sharing:
        if len({id(array) for array in arrays if array.base is None}) == len(arrays):
            return ()  # each owns its memory
        starts = list(map(address, arrays))
        ranges = sorted(
            (a + low, a + high, k)
            for k, (a, (low, high)) in enumerate(zip(starts, self.spans))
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
            lowest = min(starts[k] + self.spans[k][0] for k in group)
            result.add(tuple((k, starts[k] - lowest) for k in sorted(group)))
        return tuple(sorted(result))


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
