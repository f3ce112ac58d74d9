"""The XPU machine: SPIR-V loaded and launched through dpctl, without Triton's runtime."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from emitters.triton.machines import Launcher
from emitters.triton.source import KernelSource, parameter_format
from emitters.triton.xpu.compiler import Binary, Features, build
from refcomp.errors import RefcompError
from refcomp.runtime.executor import Routine
from refcomp.runtime.xpu import memory
from refcomp.runtime.xpu.queue import xpu

# dpctl's numbers for the types of arguments. Those of scalars go by the format's character.
_SCALAR_TYPES = {"?": 1, **{code: number for number, code in enumerate("bBhHiIqQfd")}}
_POINTER, _SHARED_MEMORY = 10, 11

# OpenCL's extension for each of the `Features` that dpctl does not report.
_EXTENSIONS = {
    "has_subgroup_matrix_multiply_accumulate": "cl_intel_subgroup_matrix_multiply_accumulate",
    "has_subgroup_2d_block_io": "cl_intel_subgroup_2d_block_io",
    "has_bfloat16_conversions": "cl_intel_bfloat16_conversions",
}


class XpuMachine:
    interpreted = False
    allocate = staticmethod(memory.Block)
    copy_in = copy_out = staticmethod(memory.copy)

    def __init__(self) -> None:
        device = xpu().device
        offered = extensions_of(device, list(_EXTENSIONS.values())) if device.is_gpu else set()
        self.features = Features(
            # The narrowest is taken for the width of the matrix hardware, which is 8 or 16.
            tuple(size for size in device.sub_group_sizes if size >= 8),
            **{feature: name in offered for feature, name in _EXTENSIONS.items()},
            is_cpu=device.is_cpu,
        )

    def load(self, kernels: Sequence[KernelSource]) -> list[Launcher]:
        return [_XpuLauncher(kernel, build(kernel, self.features)) for kernel in kernels]


def extensions_of(device: Any, names: Sequence[str]) -> set[str]:
    """The names that OpenCL's compiler defines for the device, if OpenCL has that device."""
    dpctl = xpu().dpctl
    twins = [each for each in dpctl.get_devices(backend="opencl") if each.name == device.name]
    if not twins:
        return set()
    probes = (f"#ifdef {name}\nkernel void has_{name}() {{}}\n#endif\n" for name in names)
    source = "".join(["kernel void nothing() {}\n", *probes])
    program = dpctl.program.create_program_from_source(dpctl.SyclQueue(twins[0]), source)
    return {name for name in names if program.has_sycl_kernel(f"has_{name}")}


class _XpuLauncher:
    def __init__(self, kernel: KernelSource, binary: Binary) -> None:
        self._name, self._threads, self.was_cached = kernel.name, binary.threads, binary.was_cached
        self._kernel = _load(binary)
        self._formats = [parameter_format(kind) for kind in kernel.signature]
        types = [
            _POINTER if kind.startswith("*") else _SCALAR_TYPES[code]
            for kind, code in zip(kernel.signature, self._formats)
        ]
        self._scalars = [k for k, each in enumerate(types) if each != _POINTER]
        # Shared memory is one more parameter. dpctl takes its rank, element type and three sizes.
        self._shared = (ctypes.c_size_t * 5)(1, _SCALAR_TYPES["B"], binary.shared_bytes or 1, 1, 1)
        self._last = [ctypes.addressof(self._shared)] * (self._kernel.num_args > len(types))
        types += [_SHARED_MEMORY] * len(self._last)
        self._types = (ctypes.c_int * len(types))(*types)

    def __call__(self, programs: int, /, *arguments: float) -> None:
        if not programs:
            return
        device, count = xpu(), len(self._types)
        # A pointer is given as it is, and a scalar by its address.
        with np.errstate(over="ignore"):
            cells = [np.array(arguments[k], self._formats[k]) for k in self._scalars]
        table = [*arguments, *self._last]
        for k, cell in zip(self._scalars, cells):
            table[k] = cell.ctypes.data
        event = device.api.DPCTLQueue_SubmitNDRange(
            self._kernel.addressof_ref(), device.handle,
            struct.pack(f"{count}q", *table), self._types, count,
            _range(programs * self._threads), _range(self._threads), 1, None, 0,
        )  # fmt: skip
        device.accept(event, f"the launch of {self._name}")

    def on_grid(self, programs: int) -> Routine:
        return functools.partial(self, programs)


def _range(threads: int) -> bytes:
    return struct.pack("3N", threads, 1, 1)


def _load(binary: Binary) -> Any:
    device, programs = xpu().device, xpu().dpctl.program
    advice = 'Please report it. backend="c" with NumPy arrays avoids it.'
    if binary.shared_bytes > device.local_mem_size or binary.threads > device.max_work_group_size:
        raise RefcompError(
            f"The kernel {binary.name} needs {binary.threads} threads and {binary.shared_bytes} "
            f"bytes of shared memory, and {device.name} has {device.max_work_group_size} and "
            f"{device.local_mem_size}.",
            advice,
        )
    # On a CPU the optimiser takes 3.5 s over a floor division, which loads in 0.03 s without it.
    flags = "-cl-opt-disable" if device.is_cpu and not binary.uses_sub_groups else ""
    try:
        program = programs.create_program_from_spirv(xpu().queue, binary.spirv, flags)
    except programs.SyclProgramCompilationError as error:
        lack = "" if device.has_aspect_fp64 else " That device has no float64."
        raise RefcompError(
            f"The driver of {device.name} could not build the kernel {binary.name}.{lack}",
            f"DPCTL_VERBOSITY=error shows its reason. {advice}",
        ) from error
    return program.get_sycl_kernel(binary.name)
