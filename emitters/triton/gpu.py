"""The CUDA machine: cubins loaded and launched through the driver, without Triton's runtime."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emitters.triton.compiler import Binary, build, build_all
from emitters.triton.machines import Launcher
from emitters.triton.source import KernelSource, parameter_format
from refcomp.errors import RefcompError
from refcomp.runtime.cuda.driver import failure, gpu, gpu_in_use
from refcomp.runtime.cuda.graphs import Arguments, Describer, Recordable
from refcomp.runtime.cuda.memory import Block, copy_to_device, copy_to_host
from refcomp.runtime.executor import Routine

_SLOT_BYTES = 8
# CUDA allows a kernel 32,764 bytes of parameters.
_MOST_PARAMETERS = 4096


class Cuda:
    interpreted = False
    allocate = staticmethod(Block)
    copy_in = staticmethod(copy_to_device)
    copy_out = staticmethod(copy_to_host)

    def __init__(self) -> None:
        gpu()

    def load(self, kernels: Sequence[KernelSource]) -> list[Launcher]:
        binaries = build_all(kernels, gpu().capability)
        return [
            _GpuLauncher(kernel, _fit_shared_memory(kernel, binary))
            for kernel, binary in zip(kernels, binaries)
        ]


def _fit_shared_memory(kernel: KernelSource, binary: Binary) -> Binary:
    """Shorten the pipeline until its buffers fit, since GPUs differ in shared memory."""
    device = gpu()
    while binary.shared_bytes > device.shared_bytes_limit:
        if kernel.num_stages <= 1:
            raise RefcompError(
                f"The kernel {kernel.name} needs {binary.shared_bytes} bytes of shared memory, "
                f"and this GPU has {device.shared_bytes_limit}.",
                'Please report it. backend="c" with NumPy arrays avoids it.',
            )
        kernel = replace(kernel, num_stages=kernel.num_stages - 1)
        binary = build(kernel, device.capability)
    return binary


class _Parameters(threading.local):
    """A thread's slots for arguments, and the table of their addresses that the driver reads."""

    def __init__(self) -> None:
        slots = ctypes.create_string_buffer(_MOST_PARAMETERS * _SLOT_BYTES)
        self.table = ctypes.addressof(slots) + _SLOT_BYTES * np.arange(_MOST_PARAMETERS)
        self.slots_and_table_address = memoryview(slots), self.table.ctypes.data


_parameters = _Parameters()


class _GpuLauncher:
    __slots__ = ("_binary", "_formats", "_function", "_module", "_pack", "was_cached")

    def __init__(self, kernel: KernelSource, binary: Binary) -> None:
        self._module = None
        self._binary, self.was_cached = binary, binary.was_cached
        self._formats = [parameter_format(kind) for kind in kernel.signature]
        slots = [f"{code}{_SLOT_BYTES - struct.calcsize(code)}x" for code in self._formats]
        # Triton appends two pointers: global scratch memory, and the profiler's.
        self._pack = struct.Struct(f"<{''.join(slots)}QQ").pack_into
        device = gpu()
        status, module = device.api.cuModuleLoadData(binary.cubin)
        if status:
            raise RefcompError(
                f"The CUDA driver could not load the kernel {kernel.name}: {status.name}.",
                "If the driver is older than Triton's CUDA, update it, or point "
                "TRITON_PTXAS_PATH to the ptxas of a CUDA toolkit that it supports.",
            )
        self._module = module
        self._function = device.call("cuModuleGetFunction", module, binary.name.encode())
        # Without this, a launch with more than 48 KB is refused.
        limit = device.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device.call("cuFuncSetAttribute", self._function, limit, binary.shared_bytes)

    def __call__(self, programs: int, /, *arguments: float) -> None:
        if not programs:
            return
        device, binary = gpu(), self._binary
        scratch = Block(binary.scratch_bytes * programs) if binary.scratch_bytes else None
        scratch_pointer = scratch.pointer if scratch else 0
        slots, table = _parameters.slots_and_table_address
        try:
            self._pack(slots, 0, *arguments, scratch_pointer, 0)
        except OverflowError:
            self._pack(slots, 0, *self._round(arguments), scratch_pointer, 0)
        (status,) = device.api.cuLaunchKernel(
            self._function, programs, 1, 1, binary.threads, 1, 1,
            binary.shared_bytes, device.stream, table, 0,
        )  # fmt: skip
        if status:
            raise failure(f"the launch of {binary.name}", status)

    def on_grid(self, programs: int) -> Routine:
        # Scratch memory is allocated for each launch, which a graph would not do.
        can_record = programs and not self._binary.scratch_bytes
        return (_GridLaunch if can_record else functools.partial)(self, programs)

    def describer(self, programs: int) -> Describer:
        slots = ctypes.create_string_buffer((len(self._formats) + 2) * _SLOT_BYTES)
        table = ctypes.addressof(slots) + np.arange(0, len(slots), _SLOT_BYTES)
        node = gpu().api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.sharedMemBytes = self._function, self._binary.shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = programs, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = self._binary.threads, 1, 1
        node.kernelParams = table.ctypes.data

        def describe(arguments: Arguments, keeps_alive: object = table) -> Any:
            try:
                self._pack(slots, 0, *arguments, 0, 0)
            except OverflowError:
                self._pack(slots, 0, *self._round(arguments), 0, 0)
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


class _GridLaunch(functools.partial[None], Recordable):
    """A launcher with its number of programs. As a partial, it adds no Python frame to a launch."""

    func: _GpuLauncher

    def describer(self) -> Describer:
        return self.func.describer(*self.args)

    def record(self, stream: Any, arguments: Arguments) -> None:
        describe = self.describer()
        node = describe(arguments)
        gpu().call(
            "cuLaunchKernel", node.func, node.gridDimX, 1, 1, node.blockDimX, 1, 1,
            node.sharedMemBytes, stream, node.kernelParams, 0,
        )  # fmt: skip
