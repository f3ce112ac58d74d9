"""Where kernels run: on a CUDA GPU, or in Triton's interpreter. Addresses are ints in both."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from emitters.triton.source import KernelSource, find_triton, interpreter_is_chosen

__all__ = ["Block", "KernelSource", "Launcher", "Machine", "current"]


class Block(Protocol):
    """Memory aligned to 256 bytes. It may be dropped once the last launch on it has been made."""

    pointer: int


class Launcher(Protocol):
    was_cached: bool

    def __call__(self, programs: int, /, *arguments: float) -> None:
        """Queue a grid of `programs`, which may be 0. Any thread may call this."""


class Machine(Protocol):
    interpreted: bool

    def load(self, kernels: Sequence[KernelSource]) -> list[Launcher]: ...

    def allocate(self, nbytes: int) -> Block: ...

    def copy_in(self, pointer: int, host_address: int, nbytes: int) -> None:
        """Copy from the host, after the launches so far, and wait for the copy."""

    def copy_out(self, host_address: int, pointer: int, nbytes: int) -> None:
        """Copy to the host, after the launches so far, and wait for the copy."""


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
