"""The process's connection to its GPU: one context, one stream and one memory pool."""

from __future__ import annotations

import os
import threading
from typing import Any

from refcomp.errors import RefcompError
from refcomp.world import joined

WITHOUT_A_GPU = (
    'To check kernels without a GPU, pass NumPy arrays with backend="triton" and set '
    "TRITON_INTERPRET=1."
)
INSTALL_THE_EXTRA = 'Install the cuda extra: pip install ".[cuda]" in refcomp\'s folder.'


class Gpu:
    """`api` is cuda-bindings' driver module. All of our work is queued on `stream`."""

    def __init__(self) -> None:
        self.api = api = _start_driver()
        # Of those that CUDA_VISIBLE_DEVICES leaves: the first, or the ranks of a host take turns.
        self.ordinal: int = (
            ranks.local_rank % self.call("cuDeviceGetCount") if (ranks := joined()) else 0
        )
        self.device = self.call("cuDeviceGet", self.ordinal)
        # The primary context is the one that torch, CuPy and JAX use, so pointers are shared.
        self.context = self.call("cuDevicePrimaryCtxRetain", self.device)
        self.call("cuCtxSetCurrent", self.context)
        # A blocking stream is ordered with the legacy default stream, where torch and CuPy work
        # unless told otherwise. They therefore see our writes to their arrays.
        self.stream = self.call("cuStreamCreate", int(api.CUstream_flags.CU_STREAM_DEFAULT))
        # No kernel runs on this one. While it captures, waiting for the whole context is an error.
        self.capture_stream = self.call(
            "cuStreamCreate", int(api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        )
        self.capturing = threading.RLock()
        self.name = self.call("cuDeviceGetName", 256, self.device).partition(b"\0")[0].decode()
        self.pool = self._create_pool()
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        self.capability = 10 * major + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.shared_bytes_limit = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")

    def call(self, name: str, *arguments: Any) -> Any:
        """What the driver's function `name` returns, apart from its status."""
        status, *results = getattr(self.api, name)(*arguments)
        if status:
            raise failure(name, status)
        return results[0] if len(results) == 1 else results

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def record_event(self, stream: Any = None) -> Any:
        """An event that completes with the work queued so far. The caller destroys it."""
        event = self.call("cuEventCreate", int(self.api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.call("cuEventRecord", event, self.stream if stream is None else stream)
        return event

    def hold_back(self, other_stream: int) -> None:
        """Make later work on another stream wait for what is queued on ours."""
        event = self.record_event()
        try:
            self.call("cuStreamWaitEvent", self.api.CUstream(other_stream), event, 0)
        finally:
            self.call("cuEventDestroy", event)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.device))

    def _create_pool(self) -> Any:
        api = self.api
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = self.call("cuMemPoolCreate", properties)
        # By default a pool gives its free memory back at each synchronisation, after which
        # allocating 256 MB takes 600 µs on an H100, and not 1.
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self.call("cuMemPoolSetAttribute", pool, threshold, api.cuuint64_t(2**64 - 1))
        return pool


def failure(action: str, status: Any) -> RefcompError:
    return RefcompError(
        f"The CUDA driver reported {status.name} in {action}.",
        "Kernels run asynchronously, so an earlier one may be the cause: set "
        "CUDA_LAUNCH_BLOCKING=1 to find it. After a fault in a kernel, restart the process.",
    )


def _start_driver() -> Any:
    try:
        from cuda.bindings import driver as api
    except ImportError as error:
        raise RefcompError(
            "Running on a GPU needs the package cuda-bindings, which is not installed.",
            f"{INSTALL_THE_EXTRA} {WITHOUT_A_GPU}",
        ) from error
    try:
        (status,) = api.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise RefcompError(
            "There is no GPU to run on: NVIDIA's driver (libcuda) could not be loaded.",
            f"Install the driver, and check it with nvidia-smi. {WITHOUT_A_GPU}",
        ) from error
    if status == api.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        # The driver's answer where a library of the parent process started it.
        raise _forked()
    if status:
        raise RefcompError(
            f"There is no GPU to run on: the CUDA driver reported {status.name}.",
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {WITHOUT_A_GPU}",
        )
    return api


def _forked() -> RefcompError:
    return RefcompError(
        "This process was forked from one that had used the GPU, and CUDA does not survive a fork.",
        'Start workers with multiprocessing.get_context("spawn"), or fork before using the GPU.',
    )


_gpu: Gpu | None = None
_lost_in_fork = False
_connecting = threading.Lock()


def gpu() -> Gpu:
    """The GPU, connected on first use, with its context current in this thread."""
    return gpu_in_use() or _connect()


def gpu_in_use() -> Gpu | None:
    """Like `gpu`, but None unless this very process has connected already."""
    if _gpu is not None:
        # Every time, since another library may have changed the thread's context.
        _gpu.api.cuCtxSetCurrent(_gpu.context)
    return _gpu


def ordinal() -> int:
    """The number of this process's GPU."""
    return _gpu.ordinal if _gpu else 0


def _connect() -> Gpu:
    global _gpu
    if _lost_in_fork:
        raise _forked()
    with _connecting:
        if _gpu is None:
            _gpu = Gpu()
    return gpu()


def _forget_in_child() -> None:
    global _gpu, _lost_in_fork, _connecting
    _lost_in_fork = _lost_in_fork or _gpu is not None
    _gpu, _connecting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
