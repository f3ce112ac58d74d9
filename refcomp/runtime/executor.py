"""Runs a host program from Python, so that an emitter need only supply kernels and a product.

Branches, loops, registers and allocation all happen here. To take symbolic sizes, a back end's
routines have only to accept the scalars among their `operands`, and extents of 0.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from refcomp.ir.layout import Layout
from refcomp.ir.types import Array, DType
from refcomp.runtime.arrays import host_allocator
from refcomp.runtime.constants import shared_copy
from refcomp.runtime.devices import ARRAY_CLASSES
from refcomp.runtime.host_code import HostCode
from refcomp.runtime.routines import (
    ALIGNMENT,
    Joiner,
    Loader,
    Routine,
    callers_memory,
    operands,
    routine_steps,
)
from refcomp.schedule.loops import Role
from refcomp.schedule.program import Program

__all__ = [
    "ALIGNMENT",
    "Block",
    "Executor",
    "HostMemory",
    "Joiner",
    "Loader",
    "Machine",
    "Routine",
    "callers_memory",
    "operands",
    "routine_steps",
]


class Block(Protocol):
    """Aligned memory. It may be dropped once the last step that uses it has been queued."""

    pointer: int


class Machine(Protocol):
    """The memory that the routines work on. Addresses are ints.

    With `start_collective`, a `transfers.Engine`, it serves collectives without the host's memory.
    """

    def allocate(self, nbytes: int) -> Block: ...

    def copy_in(self, pointer: int, host_address: int, nbytes: int) -> None:
        """Copy from the host, after the steps so far, and wait for the copy."""

    def copy_out(self, host_address: int, pointer: int, nbytes: int) -> None:
        """Copy to the host, after the steps so far, and wait for the copy."""


class _HostBlock:
    def __init__(self, nbytes: int) -> None:
        self._bytes = np.empty(nbytes + ALIGNMENT, np.uint8)
        address: int = self._bytes.ctypes.data
        self.pointer = address + -address % ALIGNMENT


class HostMemory:
    """The machine of routines that run on the host. They get the arguments where they lie."""

    def allocate(self, nbytes: int) -> Block:
        return _HostBlock(nbytes)

    def copy_in(self, pointer: int, host_address: int, nbytes: int) -> None:
        ctypes.memmove(pointer, host_address, nbytes)

    def copy_out(self, host_address: int, pointer: int, nbytes: int) -> None:
        ctypes.memmove(host_address, pointer, nbytes)


class Executor:
    """`run` is an `Executable`'s. A call keeps its state to itself, so threads need no lock.

    `devices` says where each input is. Without `join`, the steps of a series run one by one.
    """

    def __init__(
        self,
        program: Program,
        devices: Sequence[str],
        machine: Machine,
        load: Loader,
        join: Joiner | None = None,
    ) -> None:
        self._machine, self._load, self._join = machine, load, join
        roles = [place.buffer.role for place in program.inputs]
        arrays = [k for k, role in enumerate(roles) if role is Role.INPUT]
        self._scalars = [k for k, role in enumerate(roles) if role is Role.SCALAR]
        self._in_place = arrays if isinstance(machine, HostMemory) else []
        self._on_host = [] if self._in_place else [k for k in arrays if devices[k] == "cpu"]
        self._on_device = [k for k in arrays if devices[k] != "cpu"]
        self._written = [k for k in self._on_host if program.inputs[k].buffer in program.written]
        self._constants = {
            b: shared_copy(x, _Uploaded, machine) for b, x in program.constants.items()
        }
        kind = ARRAY_CLASSES[devices[self._on_device[0]]] if self._on_device else None
        self._code = HostCode(
            program.without_constants(),
            {buffer: x.block.pointer for buffer, x in self._constants.items()},
            allocate=machine.allocate,
            read=functools.partial(_read, machine),
            result=kind or functools.partial(_download, machine),
            has_series=join is not None,
            copies=(machine.copy_out, machine.copy_in),
            engine=getattr(machine, "start_collective", None),
        )
        self._execute = {True: self._code.bind(load(True), join)}

    def run(self, *inputs: Any) -> list[Any]:
        values, low_bits = list(inputs), 0
        for k in self._on_device:
            values[k] = pointer = inputs[k].pointer
            low_bits |= pointer
        for k in self._in_place:
            values[k] = pointer = inputs[k].ctypes.data
            low_bits |= pointer
        for k in self._scalars:
            if isinstance(inputs[k], np.generic):
                values[k] = inputs[k].item()
        is_aligned = not low_bits % ALIGNMENT
        if is_aligned not in self._execute:
            self._execute[is_aligned] = self._code.bind(self._load(is_aligned), self._join)
        if not self._on_host:
            return self._execute[is_aligned](*values)

        copies = {k: _Copy(self._machine, inputs[k]) for k in self._on_host}
        for k, copy in copies.items():
            values[k] = copy.pointer
        try:
            return self._execute[is_aligned](*values)
        finally:
            _write_back([copies[k] for k in self._written])


class _Uploaded:
    def __init__(self, machine: Machine, constant: Array) -> None:
        dense = np.ascontiguousarray(constant)
        self.block = machine.allocate(dense.nbytes)
        machine.copy_in(self.block.pointer, dense.ctypes.data, dense.nbytes)


def _read(machine: Machine, pointer: int, dtype: DType) -> Any:
    cell = np.empty((), dtype)
    machine.copy_out(cell.ctypes.data, pointer, cell.nbytes)
    return cell[()]


def _download(
    machine: Machine,
    block: Block,
    pointer: int,
    shape: tuple[int, ...],
    dtype: DType,
    byte_strides: tuple[int, ...],
) -> Array:
    strides = tuple(stride // dtype.itemsize for stride in byte_strides)
    array = host_allocator(dtype, Layout(shape, strides))()
    machine.copy_out(array.ctypes.data, pointer, array.nbytes)
    return array


class _Copy:
    """All the memory that a host array spans, on the machine, with its first element aligned."""

    def __init__(self, machine: Machine, array: Array) -> None:
        self.array, self._machine = array, machine
        first = array.ctypes.data
        low, high = (end - first for end in byte_bounds(array)) if array.size else (0, 0)
        self._before, self._nbytes, padding = -low, high - low, low % ALIGNMENT
        self._block = machine.allocate(padding + self._nbytes)
        self.pointer = self._block.pointer + padding - low
        machine.copy_in(self.pointer + low, first + low, self._nbytes)

    def download(self, dtype: DType) -> Array:
        span = np.empty(self._nbytes, np.uint8)
        self._machine.copy_out(span.ctypes.data, self.pointer - self._before, self._nbytes)
        return np.ndarray(self.array.shape, dtype, span, self._before, self.array.strides)


def _write_back(copies: Sequence[_Copy]) -> None:
    """Store only the elements that changed.

    Arguments that overlap arrive as one array that covers their gaps too. Another argument, or
    another thread, may be writing there.
    """
    changes = []
    for copy in copies:
        old = copy.array.view(f"u{copy.array.itemsize}")
        new = copy.download(old.dtype)
        changes.append((old, new, old != new))
    for old, new, has_changed in changes:
        np.copyto(old, new, where=has_changed)
