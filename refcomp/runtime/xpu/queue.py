"""The process's connection to its XPU: one device, and one queue that runs in order.

The device is an Intel GPU if there is one, and otherwise Intel's OpenCL runtime for CPUs.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from refcomp.errors import RefcompError

INSTALL_THE_EXTRA = (
    'Install the xpu extra, in an environment without the cuda extra: pip install ".[xpu]" in '
    "refcomp's folder."
)
# dpctl's names for a backend and a type of device, the best first.
_PREFERENCE = (("level_zero", "gpu"), ("opencl", "gpu"), ("opencl", "cpu"))
_DRIVERS = "OCL_ICD_FILENAMES"


class Xpu:
    """`api` is the C interface under dpctl, which takes addresses where dpctl wants objects."""

    def __init__(self) -> None:
        with _offering_the_cpu_runtime():
            self.dpctl = dpctl = _import_dpctl()
            self.device = best_of(dpctl.get_devices())
        self.queue = dpctl.SyclQueue(self.device, property="in_order")
        self.handle: int = self.queue.addressof_ref()
        self.api = api = ctypes.CDLL(str(Path(dpctl.__file__).with_name(_INTERFACE)))
        for name, (result, parameters) in _PROTOTYPES.items():
            function = getattr(api, name)
            function.restype, function.argtypes = result, parameters

    def __str__(self) -> str:
        return f"{self.device.name} ({self.device.filter_string})"

    def queue_copy(self, destination: int, source: int, nbytes: int) -> None:
        event = self.api.DPCTLQueue_Memcpy(self.handle, destination, source, nbytes)
        self.accept(event, f"a copy of {nbytes:,} bytes")

    def accept(self, event: int | None, action: str) -> None:
        """The interface answers a submission with an event, or with null if it failed."""
        if not event:
            raise RefcompError(
                f"The device {self.device.name} refused {action}.",
                "Set DPCTL_VERBOSITY=error to see the driver's reason.",
            )
        self.api.DPCTLEvent_Delete(event)

    def synchronize(self) -> None:
        self.api.DPCTLQueue_Wait(self.handle)


_INTERFACE = "libDPCTLSyclInterface.so"
_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_size_t
_PROTOTYPES = {
    "DPCTLQueue_Memcpy": (_ADDRESS, [_ADDRESS, _ADDRESS, _ADDRESS, _COUNT]),
    "DPCTLQueue_SubmitNDRange": (
        _ADDRESS,
        [*[_ADDRESS] * 4, _COUNT, _ADDRESS, _ADDRESS, _COUNT, _ADDRESS, _COUNT],
    ),
    "DPCTLQueue_Wait": (None, [_ADDRESS]),
    "DPCTLEvent_Delete": (None, [_ADDRESS]),
}


def best_of(devices: Sequence[Any]) -> Any:
    """Of dpctl's devices. Other makers' OpenCL drivers lack the extensions that Triton uses."""
    intels = [device for device in devices if "Intel" in device.vendor]
    for kind in _PREFERENCE:
        for device in intels:
            if (device.backend.name, device.device_type.name) == kind:
                return device
    raise RefcompError(
        "There is no XPU to run on: dpctl sees neither an Intel GPU nor Intel's OpenCL runtime "
        "for CPUs.",
        "Install the GPU's driver or the package intel-opencl-rt, and check "
        "ONEAPI_DEVICE_SELECTOR. If other code here uses dpctl, call rc.to_device before it does.",
    )


def _import_dpctl() -> Any:
    try:
        import dpctl
        import dpctl.memory
        import dpctl.program
    except ImportError as error:
        raise RefcompError(
            f'The device "xpu" needs the package dpctl, which could not be imported: {error}.',
            INSTALL_THE_EXTRA,
        ) from error
    return dpctl


@contextlib.contextmanager
def _offering_the_cpu_runtime() -> Iterator[None]:
    """Its wheel does not register it with OpenCL's loader, which looks for drivers only once."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    found = [str(file.locate()) for file in files if file.name == "libintelocl.so"]
    if not found or _DRIVERS in os.environ:
        yield
        return
    os.environ[_DRIVERS] = found[0]
    try:
        yield
    finally:
        del os.environ[_DRIVERS]


_xpu: Xpu | None = None
_owner = 0  # the process that connected
_connecting = threading.Lock()


def xpu() -> Xpu:
    """The device, connected on first use."""
    global _xpu, _owner
    if device := xpu_in_use():
        return device
    with _connecting:
        if _xpu is None:
            _owner = os.getpid()
            _xpu = Xpu()
    if _owner != os.getpid():
        raise RefcompError(
            "This process was forked from one that had used the XPU, whose driver does not "
            "survive a fork.",
            'Start workers with multiprocessing.get_context("spawn"), or fork before using it.',
        )
    return _xpu


def xpu_in_use() -> Xpu | None:
    """Like `xpu`, but None unless this very process has connected already."""
    return _xpu if _xpu is not None and _owner == os.getpid() else None
