"""Loaded kernels: launched on our stream, or described for a node of a graph."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.runtime.cuda.driver import failure, gpu, gpu_in_use
from refcomp.runtime.cuda.memory import Block

_SLOT_BYTES = 8
# CUDA allows a kernel 32,764 bytes of parameters.
_MOST_PARAMETERS = 4096


def _slots(count: int) -> tuple[memoryview, Any]:
    """Room for arguments, and the table of their addresses that the driver reads."""
    slots = ctypes.create_string_buffer(count * _SLOT_BYTES)
    return memoryview(slots), ctypes.addressof(slots) + _SLOT_BYTES * np.arange(count)


class _Parameters(threading.local):
    def __init__(self) -> None:
        slots, self.table = _slots(_MOST_PARAMETERS)
        self.slots_and_table_address = slots, self.table.ctypes.data


_parameters = _Parameters()


class Kernel:
    """`formats` has the `struct` code of each parameter.

    Two pointers follow those, as Triton's kernels expect: to `scratch_bytes` of global memory for
    each program, and a null one for the profiler.
    """

    __slots__ = ("_formats", "_function", "_module", "_name", "_pack", "_scratch_bytes",
                 "_shared_bytes", "_threads")  # fmt: skip

    def __init__(
        self,
        image: bytes,
        name: str,
        formats: Sequence[str],
        threads: int = 1,
        shared_bytes: int = 0,
        scratch_bytes: int = 0,
    ) -> None:
        self._module = None
        self._name, self._formats, self._threads = name, formats, threads
        self._shared_bytes, self._scratch_bytes = shared_bytes, scratch_bytes
        slots = [f"{code}{_SLOT_BYTES - struct.calcsize(code)}x" for code in formats]
        self._pack = struct.Struct(f"<{''.join(slots)}QQ").pack_into
        device = gpu()
        status, module = device.api.cuModuleLoadData(image)
        if status:
            raise RefcompError(
                f"The CUDA driver could not load the kernel {name}: {status.name}.",
                "If the driver is older than Triton's CUDA, update it, or point "
                "TRITON_PTXAS_PATH to the ptxas of a CUDA toolkit that it supports.",
            )
        self._module = module
        self._function = device.call("cuModuleGetFunction", module, name.encode())
        # Without this, a launch with more than 48 KB is refused.
        limit = device.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device.call("cuFuncSetAttribute", self._function, limit, shared_bytes)

    def __call__(self, programs: int, /, *arguments: float) -> None:
        if programs:
            self.on_axes((programs, 1, 1), arguments)

    def on_axes(self, grid: tuple[int, int, int], arguments: Sequence[float]) -> None:
        device, (x, y, z) = gpu(), grid
        scratch = Block(self._scratch_bytes * x * y * z) if self._scratch_bytes else None
        scratch_pointer = scratch.pointer if scratch else 0
        slots, table = _parameters.slots_and_table_address
        try:
            self._pack(slots, 0, *arguments, scratch_pointer, 0)
        except OverflowError:
            self._pack(slots, 0, *self._round(arguments), scratch_pointer, 0)
        (status,) = device.api.cuLaunchKernel(
            self._function, x, y, z, self._threads, 1, 1,
            self._shared_bytes, device.stream, table, 0,
        )  # fmt: skip
        if status:
            raise failure(f"the launch of {self._name}", status)

    def describer(self, programs: int | tuple[int, int, int]) -> Callable[[Sequence[float]], Any]:
        """From arguments to the parameters of a node, which hold until its next call.

        The node has its scratch memory for as long as this function lives.
        """
        slots, table = _slots(len(self._formats) + 2)
        x, y, z = (programs, 1, 1) if isinstance(programs, int) else programs
        scratch, node = Block(self._scratch_bytes * x * y * z), gpu().api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.sharedMemBytes = self._function, self._shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = x, y, z
        node.blockDimX, node.blockDimY, node.blockDimZ = self._threads, 1, 1
        node.kernelParams = table.ctypes.data

        def describe(arguments: Sequence[float], keeps_alive: object = table) -> Any:
            try:
                self._pack(slots, 0, *arguments, scratch.pointer, 0)
            except OverflowError:
                self._pack(slots, 0, *self._round(arguments), scratch.pointer, 0)
            return node

        return describe

    def _round(self, arguments: Sequence[float]) -> list[float]:
        """`struct` refuses a float that is too large for its type, where NumPy gives infinity."""
        with np.errstate(over="ignore"):
            return [np.array(value, code).item() for value, code in zip(arguments, self._formats)]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._module is not None and not is_finalizing() and (device := gpu_in_use()):
            # A launch may still be queued.
            device.api.cuStreamSynchronize(device.stream)
            device.api.cuModuleUnload(self._module)


@functools.cache
def built_in(name: str, parameters: int) -> Kernel:
    """The kernel in `name`.ptx, which takes so many unsigned 64-bit words."""
    text = Path(__file__).with_name(f"{name}.ptx").read_bytes()
    return Kernel(text + b"\0", name, "Q" * parameters)
