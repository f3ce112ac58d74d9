"""Runs a host program from Python, so that an emitter need only supply kernels and a product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from refcomp.ir.types import BOOL, INT64, Array, DType
from refcomp.runtime.arrays import host_allocator
from refcomp.runtime.cuda.array import DeviceArray
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Launch, Place, Product, Program, Stop

# In bytes: the widest load that a GPU has.
ALIGNMENT = 16

# Queues a step, given an address for each of its `operands`, or the number itself for a scalar.
Routine: TypeAlias = Callable[..., None]

# Gives a routine for each launch and product, in order. Its argument says whether the first
# element of every input is aligned. That of any other buffer always is.
Loader: TypeAlias = Callable[[bool], Sequence[Routine]]


class Block(Protocol):
    """Aligned memory. It may be dropped once the last step that uses it has been queued."""

    pointer: int


class Machine(Protocol):
    """The memory that the routines work on. Addresses are ints."""

    def allocate(self, nbytes: int) -> Block: ...

    def copy_in(self, pointer: int, host_address: int, nbytes: int) -> None:
        """Copy from the host, after the steps so far, and wait for the copy."""

    def copy_out(self, host_address: int, pointer: int, nbytes: int) -> None:
        """Copy to the host, after the steps so far, and wait for the copy."""


def operands(step: Launch | Product) -> tuple[tuple[Buffer, int], ...]:
    """What the step's routine is called with: buffers, each with an offset in elements."""
    if isinstance(step, Launch):
        return step.arguments
    return tuple((place.buffer, place.layout.offset) for place in (step.a, step.b, step.c))


# Which of a call's values, and how many bytes to add to it.
_Address: TypeAlias = tuple[int, int]


@dataclass(frozen=True, slots=True)
class _Output:
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int
    new_host_array: Callable[[], Array]

    @staticmethod
    def at(place: Place) -> _Output:
        dtype, layout = place.buffer.dtype, place.layout
        nbytes, allocator = layout.size * dtype.itemsize, host_allocator(dtype, layout)
        return _Output(dtype, layout.shape, layout.byte_strides(dtype.itemsize), nbytes, allocator)


class Executor:
    """`run` is an `Executable`'s. A call keeps its state to itself, so threads need no lock.

    A call's values are its inputs, its outputs, its scratch block and the constants, in that order.
    `devices` says where each input is.
    """

    def __init__(
        self, program: Program, devices: Sequence[str], machine: Machine, load: Loader
    ) -> None:
        self._program, self._machine, self._load = program, machine, load
        roles = [place.buffer.role for place in program.inputs]
        arrays = [k for k, role in enumerate(roles) if role is Role.INPUT]
        self._scalars = [k for k, role in enumerate(roles) if role is Role.SCALAR]
        self._on_host = [k for k in arrays if devices[k] == "cpu"]
        self._on_device = [k for k in arrays if devices[k] != "cpu"]
        self._outputs = [_Output.at(place) for place in program.outputs]
        self._constants = [self._upload(array) for array in program.constants.values()]

        ends = [place.buffer for place in (*program.inputs, *program.outputs)]
        self._addresses = {buffer: (k, 0) for k, buffer in enumerate(ends)}
        self._addresses |= {buffer: (len(ends), at) for buffer, at in program.temporaries.items()}
        self._addresses |= {b: (k, 0) for k, b in enumerate(program.constants, len(ends) + 1)}
        self._constant_pointers = [block.pointer for block in self._constants]
        self._steps = {True: self._bind(True)}

    def run(self, *inputs: Any) -> list[Any]:
        values, low_bits = list(inputs), 0
        for k in self._on_device:
            values[k] = pointer = inputs[k].pointer
            low_bits |= pointer
        for k in self._scalars:
            if isinstance(inputs[k], np.generic):
                values[k] = inputs[k].item()
        is_aligned = not low_bits % ALIGNMENT
        if is_aligned not in self._steps:
            self._steps[is_aligned] = self._bind(is_aligned)
        if not self._on_host:
            return self._execute(self._steps[is_aligned], values)

        written = []
        copies = [_Copy(self._machine, inputs[k], self._program.inputs[k]) for k in self._on_host]
        for k, copy in zip(self._on_host, copies):
            values[k] = copy.pointer
            if self._program.inputs[k].buffer in self._program.written:
                written.append(copy)
        try:
            return self._execute(self._steps[is_aligned], values)
        finally:
            _write_back(written)

    def _execute(
        self, steps: Sequence[tuple[Routine, Sequence[_Address]]], values: list[Any]
    ) -> list[Any]:
        allocate, scratch_bytes = self._machine.allocate, self._program.scratch_bytes
        blocks = [allocate(output.nbytes) for output in self._outputs]
        scratch = allocate(scratch_bytes) if scratch_bytes else None
        values += [block.pointer for block in blocks]
        values += (scratch and scratch.pointer, *self._constant_pointers)
        for routine, addresses in steps:
            # Adding 0 to a scalar would turn -0.0 into 0.0.
            routine(*[values[k] + offset if offset else values[k] for k, offset in addresses])
        if self._on_device:
            return [
                DeviceArray(block, block.pointer, output.shape, output.dtype, output.strides)
                for block, output in zip(blocks, self._outputs)
            ]
        return [self._download(block, output) for block, output in zip(blocks, self._outputs)]

    def _bind(self, is_aligned: bool) -> list[tuple[Routine, Sequence[_Address]]]:
        routines = iter(self._load(is_aligned))
        bound: list[tuple[Routine, Sequence[_Address]]] = []
        for step in self._program.steps:
            if isinstance(step, Stop):
                read = [self._address(buffer, 0) for buffer in (step.holds, step.detail) if buffer]
                bound.append((functools.partial(_stop, self._machine, step), read))
            else:
                bound.append((next(routines), [self._address(*each) for each in operands(step)]))
        return bound

    def _address(self, buffer: Buffer, offset: int) -> _Address:
        value, start = self._addresses[buffer]
        return value, start + offset * buffer.dtype.itemsize

    def _upload(self, constant: Array) -> Block:
        dense = np.ascontiguousarray(constant)
        block = self._machine.allocate(dense.nbytes)
        self._machine.copy_in(block.pointer, dense.ctypes.data, dense.nbytes)
        return block

    def _download(self, block: Block, output: _Output) -> Array:
        array = output.new_host_array()
        self._machine.copy_out(array.ctypes.data, block.pointer, output.nbytes)
        return array


def _stop(machine: Machine, step: Stop, *arguments: int) -> None:
    def read(buffer: Buffer, argument: int, dtype: DType) -> int:
        if buffer.role is Role.SCALAR:
            return argument
        cell = np.empty((), dtype)
        machine.copy_out(cell.ctypes.data, argument, cell.nbytes)
        return int(cell)

    if not (step.holds and read(step.holds, arguments[0], BOOL)):
        raise step.exception(read(step.detail, arguments[-1], INT64) if step.detail else 0)


class _Copy:
    """All the memory that a host array spans, on the machine, with its first element aligned."""

    def __init__(self, machine: Machine, array: Array, place: Place) -> None:
        self.array, self._machine, self._layout = array, machine, place.layout
        low, high = (end * array.itemsize for end in place.layout.span)
        self._before, self._nbytes, padding = -low, high - low, low % ALIGNMENT
        self._block = machine.allocate(padding + self._nbytes)
        self.pointer = self._block.pointer + padding - low
        machine.copy_in(self.pointer + low, array.ctypes.data + low, self._nbytes)

    def download(self, dtype: DType) -> Array:
        span = np.empty(self._nbytes, np.uint8)
        self._machine.copy_out(span.ctypes.data, self.pointer - self._before, self._nbytes)
        strides = self._layout.byte_strides(dtype.itemsize)
        return np.ndarray(self._layout.shape, dtype, span, self._before, strides)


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
