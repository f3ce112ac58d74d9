"""The GPU back end: Triton kernels, launched by the shared executor.

Writing the kernels needs neither a GPU nor Triton. Loading them needs Triton, and a GPU unless
TRITON_INTERPRET=1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from emitters.triton import machines
from emitters.triton.launches import Grid, write_launches
from emitters.triton.source import interpreter_is_chosen, prelude_text
from emitters.triton.target import TARGET
from refcomp.emitter import Executable, KernelText, Module, Options
from refcomp.errors import RefcompError
from refcomp.ir.graph import Graph
from refcomp.runtime.executor import Executor, Routine
from refcomp.schedule.program import Program
from refcomp.schedule.schedule import prepare, schedule

DEVICES = ("cpu", "cuda")


def emit(graph: Graph, options: Options) -> Module:
    prepared = prepare(graph, TARGET)
    program = schedule(prepared, TARGET)

    @functools.cache
    def grids(inputs_aligned: bool) -> list[Grid]:
        return write_launches(program, options, inputs_aligned, interpreter_is_chosen())

    kernels = list(dict.fromkeys(KernelText(each.name, each.text) for each, _ in grids(True)))
    devices = [value.type.device for value in graph.inputs]
    return Module(
        load=functools.partial(_load, program, devices, grids),
        source="\n\n".join([prelude_text(), *(kernel.source for kernel in kernels)]),
        kernels=kernels,
        peak_bytes=program.scratch_bytes,
        stages={"prepared": prepared, "scheduled": program},
    )


def _load(
    program: Program, devices: Sequence[str], grids: Callable[[bool], list[Grid]]
) -> Executable:
    machine = machines.current()
    if machine.interpreted and "cuda" in devices:
        raise RefcompError(
            "Triton's interpreter cannot read arrays that are on the GPU.",
            "Unset TRITON_INTERPRET, or move the arrays with rc.to_numpy.",
        )
    launchers: dict[machines.KernelSource, machines.Launcher] = {}

    def routines(inputs_aligned: bool) -> list[Routine]:
        wanted = grids(inputs_aligned)
        new = list(dict.fromkeys(kernel for kernel, _ in wanted if kernel not in launchers))
        launchers.update(zip(new, machine.load(new)))
        return [functools.partial(launchers[kernel], programs) for kernel, programs in wanted]

    executor = Executor(program, devices, machine, routines)
    was_cached = bool(launchers) and all(each.was_cached for each in launchers.values())
    return Executable(executor.run, was_cached)
