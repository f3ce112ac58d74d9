"""Device memory: allocated, copied and released in the order of our stream."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from refcomp.errors import RefcompError
from refcomp.runtime.cuda.driver import Gpu, failure, gpu, gpu_in_use

# How often memory has come back from a stream that is not ordered with ours, and how many of
# those times have been waited for.
_returns = _returns_awaited = 0

# What keeps other libraries' memory alive, each with the event after which we are done with it.
_borrowed: deque[tuple[Any, object]] = deque()
_returning = threading.Lock()


# Small blocks that have been dropped, by size. Taking one saves two calls of the driver, which are
# a quarter of a small call's time, and a graph need not be patched for an address that it knows.
_spare: dict[int, list[int]] = {}
_LARGEST_SPARE, _SPARES_OF_A_SIZE, _SPARE_SIZES = 2**18, 8, 64


class OutOfMemory(RefcompError):
    pass


class Block:
    """An allocation, aligned to 256 bytes. It may be dropped while kernels still use it."""

    __slots__ = ("_nbytes", "pointer")

    def __init__(self, nbytes: int) -> None:
        self.pointer, self._nbytes = 0, nbytes
        if _returns != _returns_awaited:
            _wait_for_other_streams(gpu())
        if _borrowed:
            _return_borrowed(gpu())
        if spares := _spare.get(nbytes):
            try:
                self.pointer = spares.pop()
                return
            except IndexError:  # another thread was first
                pass
        device = gpu()
        if spares is None and 0 < nbytes <= _LARGEST_SPARE:
            if len(_spare) >= _SPARE_SIZES:
                _free_spares(device)
            _spare.setdefault(nbytes, [])
        if nbytes:
            self.pointer = _allocate(device, nbytes)

    # The default argument outlives this module's globals when Python shuts down.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.pointer or is_finalizing():
            return
        if (spares := _spare.get(self._nbytes)) is not None and len(spares) < _SPARES_OF_A_SIZE:
            spares.append(self.pointer)
        elif device := gpu_in_use():
            device.api.cuMemFreeAsync(self.pointer, device.stream)


class Borrowed:
    """Keeps another library's memory alive until the work queued on it has finished."""

    __slots__ = ("keeper",)

    def __init__(self, keeper: object) -> None:
        self.keeper = keeper

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and (device := gpu_in_use()):
            # After a fault every call fails, and the next call by the user will say so.
            with contextlib.suppress(RefcompError):
                _borrowed.append((device.record_event(), self.keeper))
                _return_borrowed(device)


class Lent:
    """Keeps our memory alive for a library that uses it on a stream of its own.

    That library may let go with work still queued, so the next allocation waits for it.
    """

    __slots__ = ("keeper",)

    def __init__(self, keeper: object) -> None:
        self.keeper = keeper

    def __del__(self) -> None:
        global _returns
        _returns += 1


def copy_to_device(pointer: int, host_address: int, nbytes: int) -> None:
    """Copy bytes to the GPU, after all queued work, and wait for the copy."""
    if nbytes:
        device = gpu()
        device.call("cuMemcpyHtoDAsync", pointer, host_address, nbytes, device.stream)
        synchronize()


def copy_to_host(host_address: int, pointer: int, nbytes: int) -> None:
    """Copy bytes from the GPU, after all queued work, and wait for the copy."""
    if nbytes:
        device = gpu()
        device.call("cuMemcpyDtoHAsync", host_address, pointer, nbytes, device.stream)
        synchronize()


def synchronize() -> None:
    """Wait for all the work that refcomp has queued on the GPU, if it has used one."""
    if device := gpu_in_use():
        device.synchronize()
        _return_borrowed(device)


def _free_spares(device: Gpu) -> None:
    for nbytes in list(_spare):
        spares = _spare.pop(nbytes, [])
        with contextlib.suppress(IndexError):  # other threads may be taking them too
            while True:
                device.api.cuMemFreeAsync(spares.pop(), device.stream)


def _allocate(device: Gpu, nbytes: int) -> int:
    api = device.api
    status, pointer = api.cuMemAllocFromPoolAsync(nbytes, device.pool, device.stream)
    if not status:
        return int(pointer)
    if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        # Arrays in reference cycles, and a fragmented pool, may hold what is missing.
        gc.collect()
        _free_spares(device)
        synchronize()
        device.call("cuMemPoolTrimTo", device.pool, 0)
        free, total = device.call("cuMemGetInfo")
        status, pointer = api.cuMemAllocFromPoolAsync(nbytes, device.pool, device.stream)
        if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            # A failed request can leave the pool holding all that it managed to reserve.
            device.call("cuMemPoolTrimTo", device.pool, 0)
            raise OutOfMemory(
                f"The GPU is out of memory: {nbytes / 2**20:,.0f} MiB were asked for, and "
                f"{free / 2**20:,.0f} of {total / 2**20:,.0f} MiB are free.",
                "Drop device arrays that are no longer needed, or work on smaller pieces.",
            )
    if status:
        raise failure("cuMemAllocFromPoolAsync", status)
    return int(pointer)


def _wait_for_other_streams(device: Gpu) -> None:
    global _returns_awaited
    so_far = _returns
    with device.capturing:
        device.call("cuCtxSynchronize")
    _returns_awaited = so_far


def _return_borrowed(device: Gpu) -> None:
    # Finalisers call this, perhaps from within itself, so it must never wait for the lock.
    if _borrowed and _returning.acquire(blocking=False):
        try:
            while _borrowed and not device.api.cuEventQuery(_borrowed[0][0])[0]:
                device.api.cuEventDestroy(_borrowed.popleft()[0])
        finally:
            _returning.release()
