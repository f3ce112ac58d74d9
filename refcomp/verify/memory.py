"""Reading, writing and copying the caller's arrays, on the host or on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refcomp.capture.overlap import address, spanning
from refcomp.ir.types import Array
from refcomp.runtime import devices


def span(array: Any) -> tuple[int, int]:
    """The lowest address, and one past the highest."""
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
    low = address(array) + sum(reach for reach in reaches if reach < 0)
    return (low, low + sum(map(abs, reaches)) + array.itemsize) if array.size else (0, 0)


def overlapping(arrays: Sequence[Any]) -> list[tuple[int, int, list[int]]]:
    """The stretches of memory that the arrays lie in, each with the positions of its arrays."""
    groups: list[tuple[int, int, list[int]]] = []
    for (low, high), k in sorted((span(array), k) for k, array in enumerate(arrays)):
        start, end, members = groups.pop() if groups and low < groups[-1][1] else (low, high, [])
        groups.append((start, max(end, high), [*members, k]))
    return groups


def bytes_under(array: Any, low: int, high: int) -> Array:
    """A copy on the host of a stretch of the memory that the array is in."""
    if isinstance(array, np.ndarray):
        marker = np.lib.stride_tricks.as_strided(array, (1,), (array.itemsize,)).view(np.uint8)
        return np.array(spanning(marker, address(array) - low, high - low))
    copy = np.empty(high - low, np.uint8)
    array.copy_out(address(copy), low, copy.nbytes)
    return copy


def mirrored(arrays: Sequence[Any]) -> list[Array]:
    """Copies on the host, with the same strides, that overlap as the arrays do."""
    copies = {}
    for low, high, members in overlapping(arrays):
        memory = bytes_under(arrays[members[0]], low, high) if high else np.empty(0, np.uint8)
        for k, x in ((k, arrays[k]) for k in members):
            start = address(x) - low if high else 0
            copies[k] = np.ndarray(x.shape, x.dtype, memory, start, x.strides)
            copies[k].flags.writeable = is_writeable(x)
    return [copies[k] for k in range(len(arrays))]


def is_writeable(array: Any) -> bool:
    return bool(array.flags.writeable if isinstance(array, np.ndarray) else array.writeable)


def read(array: Any) -> Array:
    return devices.download(array) if isinstance(array, devices.DeviceArray) else np.array(array)


def write(array: Any, contents: Array) -> None:
    """An array that holds these contents already is not touched."""
    if not is_writeable(array) or read(array).tobytes() == contents.tobytes():
        return
    if isinstance(array, np.ndarray):
        array[...] = contents
        return
    (copy,), (low, high) = mirrored([array]), span(array)
    copy[...] = contents
    array.copy_in(low, span(copy)[0], high - low)


def through_host(function: Callable[..., Any], *given: Any) -> Any:
    """`function(*given)`, on copies of the device arrays among them, which take its writes."""
    arrays = {id(x): x for x in given if isinstance(x, devices.DeviceArray)}
    copies = dict(zip(arrays, mirrored(list(arrays.values()))))
    try:
        return function(*(copies.get(id(x), x) for x in given))
    finally:
        for key, array in arrays.items():
            write(array, copies[key])
