"""The CUDA machine: cubins loaded and launched through the driver, without Triton's runtime."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from emitters.triton.compiler import Binary, build, build_all
from emitters.triton.machines import Launcher
from emitters.triton.source import KernelSource, parameter_format
from refcomp.errors import RefcompError
from refcomp.runtime.cuda import nccl
from refcomp.runtime.cuda.driver import gpu
from refcomp.runtime.cuda.kernels import Kernel
from refcomp.runtime.cuda.memory import Block, copy_to_device, copy_to_host
from refcomp.runtime.cuda.nodes import KernelNode, Recordable
from refcomp.runtime.executor import Routine


class Cuda:
    interpreted = False
    allocate = staticmethod(Block)
    copy_in = staticmethod(copy_to_device)
    copy_out = staticmethod(copy_to_host)
    start_collective = staticmethod(nccl.start)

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


class _GpuLauncher(Kernel):
    __slots__ = ("was_cached",)

    def __init__(self, kernel: KernelSource, binary: Binary) -> None:
        formats = [parameter_format(kind) for kind in kernel.signature]
        needs = binary.threads, binary.shared_bytes, binary.scratch_bytes
        super().__init__(binary.cubin, binary.name, formats, *needs)
        self.was_cached = binary.was_cached

    def on_grid(self, programs: int) -> Routine:
        node = functools.partial(KernelNode, lambda *arguments: (self, programs, arguments))
        return Recordable(self.__call__, programs).with_node(node)
