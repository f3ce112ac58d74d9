"""Device memory. SYCL frees at once, not in the queue's order, so freeing waits for the queue."""

from __future__ import annotations

import atexit
import contextlib
import gc
from collections import deque
from typing import Any

from refcomp.errors import RefcompError
from refcomp.runtime.xpu.queue import Xpu, xpu, xpu_in_use

_ALIGNMENT = 256
# A loop that never reads a result waits for the queue once it has allocated this much.
_MOST_BYTES_BETWEEN_WAITS = 256 * 2**20
# So that small allocations count too: a driver may give each a page of this size.
_LEAST_BYTES = 2**16

# Allocations that were dropped, and that queued work may still use.
_dropped: deque[Any] = deque()
_bytes_since_wait = 0


class Block:
    """An allocation, aligned to 256 bytes. It may be dropped while kernels still use it."""

    __slots__ = ("_memory", "pointer")

    def __init__(self, nbytes: int) -> None:
        global _bytes_since_wait
        self._memory, self.pointer = None, 0
        device = xpu()
        if nbytes:
            _bytes_since_wait += max(nbytes, _LEAST_BYTES)
            if _dropped and _bytes_since_wait > _MOST_BYTES_BETWEEN_WAITS:
                synchronize()
            self._memory = memory = _allocate(device, nbytes)
            self.pointer = memory.__sycl_usm_array_interface__["data"][0]

    # The default argument outlives this module's globals when Python shuts down.
    def __del__(self, dropped: deque[Any] = _dropped) -> None:
        if self._memory is not None:
            dropped.append(self._memory)


def copy(destination: int, source: int, nbytes: int) -> None:
    """Copy bytes to or from the device, after all queued work, and wait for the copy."""
    if nbytes:
        try:
            xpu().queue_copy(destination, source, nbytes)
        finally:  # after an interrupt too, which is about to free the host's side
            synchronize()


# At exit too, since the driver must not be unloaded under a running kernel.
@atexit.register
def synchronize() -> None:
    """Wait for all the work that refcomp has queued on the XPU, if it has used one."""
    global _bytes_since_wait
    if device := xpu_in_use():
        # Only these: another thread may drop more meanwhile, after queuing more.
        freed = []
        with contextlib.suppress(IndexError):
            while True:
                freed.append(_dropped.popleft())
        device.synchronize()
        _bytes_since_wait = 0


def _allocate(device: Xpu, nbytes: int) -> Any:
    memory = device.dpctl.memory
    with contextlib.suppress(memory.USMAllocationError):
        return memory.MemoryUSMDevice(nbytes, alignment=_ALIGNMENT, queue=device.queue)
    # Arrays in reference cycles, and those that wait to be freed, may hold what is missing.
    gc.collect()
    synchronize()
    with contextlib.suppress(memory.USMAllocationError):
        return memory.MemoryUSMDevice(nbytes, alignment=_ALIGNMENT, queue=device.queue)
    raise RefcompError(
        f"The XPU is out of memory: {nbytes / 2**20:,.0f} MiB were asked for. It has "
        f"{device.device.global_mem_size / 2**20:,.0f} MiB in all, and allows "
        f"{device.device.max_mem_alloc_size / 2**20:,.0f} in one piece.",
        "Drop device arrays that are no longer needed, or work on smaller pieces.",
    )
