"""The host program: the steps of one call, and the memory that they use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.layout import Layout
from refcomp.ir.ops.effects import noted
from refcomp.ir.types import Array
from refcomp.schedule.loops import Buffer, Kernel


@dataclass(frozen=True)
class Place:
    """Where an array lies."""

    buffer: Buffer
    layout: Layout


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[tuple[Buffer, int], ...]  # each with an offset in elements
    location: Location


@dataclass(frozen=True)
class Product:
    """`c = a @ b`. All three have the same batch axes, and no size is 0. Rows of c are dense."""

    a: Place
    b: Place
    c: Place
    location: Location


@dataclass(frozen=True)
class Stop:
    """End the call with an exception, unless the bool in `holds` is true. Earlier stores stand."""

    cause: ops.Check | ops.Raise
    location: Location
    holds: Buffer | None = None  # None: always stop
    detail: Buffer | None = None  # an int64 for the message

    def exception(self, detail: int) -> BaseException:
        return noted(self.cause.exception(detail), self.location)


Step: TypeAlias = Launch | Product | Stop


@dataclass(frozen=True)
class Program:
    """The caller supplies the inputs, new arrays for the outputs, and one block of scratch."""

    name: str
    inputs: tuple[Place, ...]  # as the graph's
    outputs: tuple[Place, ...]
    constants: dict[Buffer, Array]
    temporaries: dict[Buffer, int]  # the offset of each in the scratch block, in bytes
    scratch_bytes: int
    kernels: tuple[Kernel, ...]  # each distinct one
    steps: tuple[Step, ...]
    written: frozenset[Buffer]  # the inputs that are stored to

    def __str__(self) -> str:
        from refcomp.schedule.printer import print_program

        return print_program(self)


def buffers_of(step: Step) -> list[Buffer]:
    match step:
        case Launch():
            return [buffer for buffer, _ in step.arguments]
        case Product():
            return [step.a.buffer, step.b.buffer, step.c.buffer]
    return [buffer for buffer in (step.holds, step.detail) if buffer]
