"""The C emitter: vectorised, threaded kernels and their host program, as one shared library."""

from __future__ import annotations

import functools

from emitters.c import headers, toolchain
from emitters.c.host import write_host
from emitters.c.kernels import KernelWriter
from emitters.c.launches import has_no_loop
from emitters.c.loader import load
from emitters.c.products import with_packed_constants
from emitters.c.spelling import Needs
from emitters.c.target import CPU
from refcomp.emitter import KernelText, Module, Options
from refcomp.ir.graph import Graph
from refcomp.schedule.program import blocks_of
from refcomp.schedule.schedule import prepare, schedule

DEVICES = ("cpu",)
DYNAMIC = True
TARGET = CPU


def emit(graph: Graph, options: Options) -> Module:
    prepared = prepare(graph, CPU)
    program = with_packed_constants(schedule(prepared, CPU))
    needs = Needs()
    inlines = any(map(blocks_of, program.steps))
    called = [kernel for kernel in program.kernels if not (inlines and has_no_loop(kernel))]
    written = {k: KernelWriter(k, needs, toolchain.vector_bytes()).write() for k in called}
    host = write_host(program, written, needs)
    kernels = [KernelText(kernel.name, each.source) for kernel, each in written.items()]
    preamble = headers.preamble(needs.functions, needs.lanes)
    source = "\n".join(
        [preamble, *needs.wrappers.values(), *(kernel.source for kernel in kernels), host]
    )
    stages = {"prepared": prepared, "scheduled": program}
    return Module(
        functools.partial(load, program, source), source, kernels, program.peak_bytes, stages
    )
