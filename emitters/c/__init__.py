"""The C emitter: vectorised, threaded kernels and their host program, as one shared library."""

from __future__ import annotations

import functools

from emitters.c import headers, toolchain
from emitters.c.host import write_host
from emitters.c.kernels import KernelWriter
from emitters.c.loader import load
from emitters.c.spelling import Needs
from emitters.c.target import CPU
from refcomp.emitter import KernelText, Module, Options
from refcomp.ir.graph import Graph
from refcomp.schedule.schedule import prepare, schedule

DEVICES = ("cpu",)


def emit(graph: Graph, options: Options) -> Module:
    prepared = prepare(graph, CPU)
    program = schedule(prepared, CPU)
    needs = Needs()
    written = {k: KernelWriter(k, needs, toolchain.vector_bytes()).write() for k in program.kernels}
    kernels = [KernelText(kernel.name, each.source) for kernel, each in written.items()]
    preamble = headers.preamble(needs.functions, needs.lanes)
    source = "\n".join(
        [
            preamble,
            *needs.wrappers.values(),
            *(kernel.source for kernel in kernels),
            write_host(program, written),
        ]
    )
    stages = {"prepared": prepared, "scheduled": program}
    return Module(
        functools.partial(load, program, source), source, kernels, program.scratch_bytes, stages
    )
