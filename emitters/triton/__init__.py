"""The GPU back end: Triton kernels, launched by the shared executor.

Writing the kernels needs neither a GPU nor Triton. Loading them needs Triton, and a GPU unless
TRITON_INTERPRET=1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from emitters.triton import machines
from emitters.triton.launches import library_routines, write_launches
from emitters.triton.source import interpreter_is_chosen, prelude_text
from emitters.triton.target import TARGET
from emitters.triton.variants import Family, Grid, dispatcher, typical_variant
from refcomp.emitter import Executable, KernelText, Module, Options
from refcomp.errors import RefcompError
from refcomp.ir.graph import Graph
from refcomp.runtime.cuda.graphs import Replay
from refcomp.runtime.executor import Executor, Routine
from refcomp.schedule.program import Program
from refcomp.schedule.schedule import prepare, schedule
from refcomp.shapes.affine import static

DEVICES = ("cpu", "cuda")
DYNAMIC = True

# A graph takes about as long to launch as one kernel, and then its arguments must be compared.
_SHORTEST_GRAPH = 4


def emit(graph: Graph, options: Options) -> Module:
    prepared = prepare(graph, TARGET)
    program = schedule(prepared, TARGET)

    @functools.cache
    def grids(inputs_aligned: bool) -> list[Grid | Family]:
        return write_launches(program, options, inputs_aligned, interpreter_is_chosen())

    shown = (x if isinstance(x, Grid) else typical_variant(x) for x in dict.fromkeys(grids(True)))
    kernels = list(dict.fromkeys(KernelText(x.kernel.name, x.kernel.text) for x in shown))
    devices = [value.type.device for value in graph.inputs]
    return Module(
        load=functools.partial(_load, program, options, devices, grids),
        source="\n\n".join([prelude_text(), *(kernel.source for kernel in kernels)]),
        kernels=kernels,
        peak_bytes=program.peak_bytes,
        stages={"prepared": prepared, "scheduled": program},
    )


def _load(
    program: Program,
    options: Options,
    devices: Sequence[str],
    grids: Callable[[bool], list[Grid | Family]],
) -> Executable:
    machine = machines.current()
    if machine.interpreted and "cuda" in devices:
        raise RefcompError(
            "Triton's interpreter cannot read arrays that are on the GPU.",
            "Unset TRITON_INTERPRET, or move the arrays with rc.to_numpy.",
        )
    launchers: dict[machines.KernelSource, machines.Launcher] = {}

    def load_all(kernels: Iterable[machines.KernelSource]) -> None:
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in launchers]
        launchers.update(zip(new, machine.load(new)))

    def load(kernel: machines.KernelSource) -> machines.Launcher:
        load_all([kernel])
        return launchers[kernel]

    @functools.cache
    def routine(work: Grid | Family) -> Routine:
        if isinstance(work, Grid):
            return launchers[work.kernel].on_grid(*static([work.programs]))
        return dispatcher(work, load)

    def routines(inputs_aligned: bool) -> list[Routine]:
        wanted = grids(inputs_aligned)
        taken = {} if machine.interpreted else library_routines(program, options, inputs_aligned)
        load_all(x.kernel for k, x in enumerate(wanted) if isinstance(x, Grid) and k not in taken)
        return [taken.get(k) or routine(work) for k, work in enumerate(wanted)]

    shortest = 1 if options.cuda_graphs else _SHORTEST_GRAPH
    # Kernels with symbolic sizes are not recorded, so for them a series would only cost time.
    recordable = sum(isinstance(work, Grid) for work in grids(True))
    replays = options.cuda_graphs is not False and recordable >= shortest
    series = functools.partial(Replay, least_length=shortest) if replays else None
    executor = Executor(
        program, devices, machine, routines, None if machine.interpreted else series, shortest
    )
    was_cached = bool(launchers) and all(each.was_cached for each in launchers.values())
    return Executable(executor.run, was_cached)
