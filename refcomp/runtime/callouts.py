"""Carries out a `Callout`: makes NumPy arrays of the program's memory, and calls Python on them."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refcomp.ir.graph import map_sizes
from refcomp.ir.layout import Layout
from refcomp.ir.types import Array
from refcomp.schedule.program import Callout
from refcomp.shapes.affine import evaluate, static

Copy = Callable[[int, int, int], Any]  # to, from, bytes

Serve = Callable[[Sequence[int], list[Any], Any], None]

FIRST_ADDRESS = 64


class AddressSpace(ctypes.c_char * (sys.maxsize - FIRST_ADDRESS)):  # type: ignore[misc]
    """The base of arrays that are made from addresses. It keeps alive what `owners` holds.

    The frames of an exception, or a careless op, can keep such an array after the call.
    """

    __slots__ = ("owners",)


class Server:
    """One step. Memory that is not in a `space`, or that may be freed sooner, is copied."""

    def __init__(
        self, step: Callout, copy_out: Copy = ctypes.memmove, copy_in: Copy = ctypes.memmove
    ) -> None:
        self._step, self._copy_out, self._copy_in = step, copy_out, copy_in
        self._variables, self._count = step.variables, len(step.arguments)
        self._changed = [k for k, _ in step.op.written] if step.op else []
        self._changed += range(self._count, len(step.places))
        self._fixed = None if self._variables else self._numbers({})

    def _numbers(self, known: dict[Any, int]) -> tuple[Any, list[tuple[Any, ...]]]:
        def number(size: Any) -> int:
            return evaluate(size, known)

        step, arrays = self._step, []
        for place in step.places:
            layout: Layout = map_sizes(place.layout, number)
            dtype = place.buffer.dtype
            low, high, first = (n * dtype.itemsize for n in static((*layout.span, layout.offset)))
            strides = layout.byte_strides(dtype.itemsize)
            arrays.append((layout.shape, dtype, strides, first, low, high, place.buffer.grows))
        return map_sizes(step.op, number), arrays

    def __call__(
        self, numbers: Sequence[int], pending: list[Any], space: AddressSpace | None = None
    ) -> None:
        """`numbers` are the places' addresses, and then the variables. `pending` is the call's."""
        given = numbers[len(self._step.places) :]
        op, specs = self._fixed or self._numbers(dict(zip(self._variables, given)))
        arrays: list[Array] = []
        copies: dict[int, tuple[int, Array]] = {}
        for address, (shape, dtype, strides, first, low, high, grows) in zip(numbers, specs):
            if space is not None and low < high and not grows:
                arrays.append(
                    np.ndarray(shape, dtype, space, address + first - FIRST_ADDRESS, strides)
                )
                continue
            raw = np.empty(high - low, np.uint8)
            if low < high:
                copies[len(arrays)] = address + low, raw
                if len(arrays) < self._count:
                    self._copy_out(raw.ctypes.data, address + low, raw.nbytes)
            arrays.append(np.ndarray(shape, dtype, raw, first - low, strides if raw.size else None))
        if op:
            pending[:] = op.run(arrays)
        for array in arrays[self._count :]:
            if (result := pending.pop(0)) is not None:
                array[...] = result
        for k in self._changed if copies else ():
            if k in copies:
                address, raw = copies[k]
                self._copy_in(address, raw.ctypes.data, raw.nbytes)
