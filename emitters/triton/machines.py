"""Where kernels run: on a CUDA GPU, an XPU or Triton's interpreter. Addresses are ints in all."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Protocol

from emitters.triton.source import (
    KernelSource,
    find_triton,
    interpreter_is_chosen,
    triton_is_intels,
)
from refcomp.errors import RefcompError
from refcomp.runtime import executor
from refcomp.runtime.xpu.queue import INSTALL_THE_EXTRA

__all__ = ["KernelSource", "Launcher", "Machine", "current", "name_for"]


class Launcher(Protocol):
    was_cached: bool

    def __call__(self, programs: int, /, *arguments: float) -> None:
        """Queue a grid of `programs`, which may be 0. Any thread may call this."""

    def on_grid(self, programs: int) -> executor.Routine:
        """The launcher with its first argument given."""


class Machine(executor.Machine, Protocol):
    interpreted: bool

    def load(self, kernels: Sequence[KernelSource]) -> list[Launcher]: ...


def name_for(devices: Collection[str]) -> str:
    """Where a call runs whose arrays are on these devices: "cuda", "xpu" or "interpreter".

    Host arrays go to the interpreter if TRITON_INTERPRET=1, and otherwise to the device that the
    installed Triton is made for.
    """
    if on_device := set(devices) - {"cpu"}:
        return min(on_device)
    if interpreter_is_chosen():
        return "interpreter"
    return "xpu" if triton_is_intels() else "cuda"


def current(devices: Collection[str] = ()) -> Machine:
    """The machine for a call whose arrays are on these devices."""
    name = name_for(devices)
    if name != "interpreter" and interpreter_is_chosen():
        raise RefcompError(
            "Triton's interpreter cannot read arrays that are on the GPU.",
            "Unset TRITON_INTERPRET, or move the arrays with rc.to_numpy.",
        )
    return _machine(name)


@functools.cache
def _machine(name: str) -> Machine:
    _require_the_triton_for(name)
    if name == "interpreter":
        from emitters.triton.interpreter import Interpreter

        return Interpreter()
    if name == "xpu":
        from emitters.triton.xpu.machine import XpuMachine

        return XpuMachine()
    from emitters.triton.gpu import Cuda

    return Cuda()


def _require_the_triton_for(name: str) -> None:
    if name == "xpu" and not triton_is_intels():
        raise RefcompError(
            "Kernels for an XPU need Intel's build of Triton, the package triton-xpu, and it is "
            "not the one that is installed.",
            INSTALL_THE_EXTRA,
        )
    find_triton()
    if name != "xpu" and triton_is_intels():
        wanted = "run on CUDA" if name == "cuda" else "be interpreted"
        raise RefcompError(
            f"The installed Triton is Intel's build, triton-xpu, whose kernels cannot {wanted}.",
            'Use the device "xpu" without TRITON_INTERPRET, or install the cuda extra in an '
            "environment of its own.",
        )
