"""The C emitter: vectorised, threaded kernels and their host program, as one shared library."""

from __future__ import annotations

import functools
from collections.abc import Collection

from emitters.c import headers, runtime, toolchain
from emitters.c.cores import thread_count
from emitters.c.host import write_host
from emitters.c.interface import outline
from emitters.c.kernels import KernelWriter
from emitters.c.launches import has_no_loop
from emitters.c.loader import load
from emitters.c.products import with_packed_constants
from emitters.c.spelling import Needs
from emitters.c.target import CPU
from refcomp.emitter import Executable, KernelText, Module, Options
from refcomp.ir.graph import Graph
from refcomp.runtime.clocks import Clocks
from refcomp.schedule.program import Program, blocks_of
from refcomp.schedule.schedule import prepare, schedule

DEVICES = ("cpu",)
DYNAMIC = True
TARGET = CPU
warm_up = runtime.warm_up

# About 0.15 s of GCC's time. Starting it once more and linking take 0.04 s.
_UNIT_CHARACTERS = 16_000


def emit(graph: Graph, options: Options) -> Module:
    prepared = prepare(graph, CPU)
    program = with_packed_constants(schedule(prepared, CPU))
    source, kernels = _written(program)
    return Module(
        functools.partial(load, program, source),
        source,
        kernels,
        program.peak_bytes,
        {"prepared": prepared, "scheduled": program},
        recipe=lambda: (outline(program), source),
        load_timed=lambda clocks: load(program, _written(program, clocks)[0], clocks),
    )


def _written(program: Program, clocks: Clocks | None = None) -> tuple[str, list[KernelText]]:
    needs = Needs()
    inlines = any(map(blocks_of, program.steps))
    called = [kernel for kernel in program.kernels if not (inlines and has_no_loop(kernel))]
    written = {k: KernelWriter(k, needs, toolchain.vector_bytes()).write() for k in called}
    host = write_host(program, written, needs, clocks.steps if clocks else None)
    kernels = [KernelText(kernel.name, each.source) for kernel, each in written.items()]
    preamble = headers.preamble(needs.functions, needs.lanes)
    return "\n".join([preamble, *needs.wrappers.values(), *_in_units(kernels, host)]), kernels


def identity(devices: Collection[str]) -> str:
    return toolchain.identity()


def restore(recipe: tuple[Program, str]) -> Executable:
    return load(*recipe)


def _in_units(kernels: list[KernelText], host: str) -> list[str]:
    """The functions. Many are marked off into units, which several cores can compile."""
    texts = [kernel.source for kernel in kernels]
    if sum(map(len, texts)) < 2 * _UNIT_CHARACTERS:
        return [*texts, host]
    declarations = [text.partition(" {")[0] + ";" for text in texts]
    parts, length = [], _UNIT_CHARACTERS
    for text in texts:
        if length >= _UNIT_CHARACTERS:
            parts.append(toolchain.NEW_UNIT)
            length = 0
        parts.append(text)
        length += len(text)
    return [*parts, toolchain.NEW_UNIT, *declarations, host]


def describe() -> dict[str, str]:
    """For `python -m refcomp doctor`."""
    return {**toolchain.describe(), "threads": str(thread_count())}
