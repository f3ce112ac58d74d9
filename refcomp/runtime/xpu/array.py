"""A device array in an XPU's memory."""

from __future__ import annotations

from typing import Any

from refcomp.runtime.cuda.array import DeviceArray
from refcomp.runtime.xpu import memory
from refcomp.runtime.xpu.queue import xpu

# DLPack's number for this type of device.
_ONE_API = 14


class XpuArray(DeviceArray):
    """A class of its own, so that the guard on an argument's type tells the devices apart."""

    __slots__ = ()

    device = "xpu"
    allocate = staticmethod(memory.Block)
    copy_in = copy_out = staticmethod(memory.copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        raise AttributeError("An array on an XPU has no __cuda_array_interface__")

    def __dlpack_device__(self) -> tuple[int, int]:
        return _ONE_API, xpu().device.get_device_id()

    def _lend(self, stream: Any) -> object:
        # DLPack does not say what a stream is on these devices, so we wait whatever it is.
        memory.synchronize()
        return self
