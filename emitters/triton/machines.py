"""Where kernels run: on a CUDA GPU, or in Triton's interpreter. Addresses are ints in both."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from emitters.triton.source import KernelSource, find_triton, interpreter_is_chosen
from refcomp.runtime import executor

__all__ = ["KernelSource", "Launcher", "Machine", "current"]


class Launcher(Protocol):
    was_cached: bool

    def __call__(self, programs: int, /, *arguments: float) -> None:
        """Queue a grid of `programs`, which may be 0. Any thread may call this."""

    def on_grid(self, programs: int) -> executor.Routine:
        """The launcher with its first argument given."""


class Machine(executor.Machine, Protocol):
    interpreted: bool

    def load(self, kernels: Sequence[KernelSource]) -> list[Launcher]: ...


def current() -> Machine:
    """The interpreter if TRITON_INTERPRET=1, and otherwise the GPU."""
    return _machine(interpreter_is_chosen())


@functools.cache
def _machine(interpreted: bool) -> Machine:
    find_triton()
    if interpreted:
        from emitters.triton.interpreter import Interpreter

        return Interpreter()
    from emitters.triton.gpu import Cuda

    return Cuda()
