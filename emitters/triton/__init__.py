"""The GPU back end: Triton kernels, launched by the shared executor.

Writing the kernels needs neither a GPU nor Triton. Loading them needs Triton, and a GPU unless
TRITON_INTERPRET=1. Where there is a CUDA GPU, some choices are made by timing on it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from emitters.triton import machines, padding
from emitters.triton.account import account_of, can_be_node
from emitters.triton.launches import LibraryProduct, Setting, write_launches
from emitters.triton.loading import Loader
from emitters.triton.source import prelude_text
from emitters.triton.starvation import REMEDY, starvation_test
from emitters.triton.target import TARGET
from emitters.triton.tuning import settled
from emitters.triton.variants import Family, Grid, typical_variant
from emitters.triton.xpu import target as xpu
from refcomp.emitter import Executable, KernelText, Module, Options
from refcomp.errors import RefcompError
from refcomp.ir.graph import Graph
from refcomp.runtime.cuda.graphs import Replay
from refcomp.runtime.executor import Executor, Routine, callers_memory, routine_steps
from refcomp.runtime.routines import invocations
from refcomp.schedule.loops import Buffer
from refcomp.schedule.program import Attend, Program, UserLaunch
from refcomp.schedule.schedule import prepare, schedule
from refcomp.schedule.series import with_series
from refcomp.shapes.affine import GREATEST

DEVICES = ("cpu", "cuda", "xpu")
DYNAMIC = True

# A graph takes about as long to launch as one kernel, and then its arguments must be compared.
_SHORTEST_GRAPH = 2


def emit(graph: Graph, options: Options) -> Module:
    devices = [value.type.device for value in graph.inputs]
    module = _emit(graph, options, devices)
    program: Any = module.stages["scheduled"]
    if not (is_starved := starvation_test(program)):
        return module

    @functools.cache
    def splitting() -> Executable:
        return _emit(graph, options, devices, splits_every_row=True).load()

    def load() -> Executable:
        usual = module.load()
        return replace(usual, run=lambda *x: (splitting() if is_starved(*x) else usual).run(*x))

    return replace(module, load=load, stages={**module.stages, "long rows": REMEDY})


def _emit(
    graph: Graph,
    options: Options,
    devices: Sequence[str],
    may_pad: bool = True,
    splits_every_row: bool = False,
) -> Module:
    where, timings = machines.name_for(devices), list[str]()
    cuda = _cuda_if_present() if where == "cuda" else None
    # The interpreter has no graphs, but it is to check the kernels that they would run.
    has_graphs = options.cuda_graphs is not False and where != "xpu"
    target, hardware = (xpu.TARGET, xpu.PRODUCTS) if where == "xpu" else (TARGET, None)
    target = replace(target, steers_itself=has_graphs)
    if splits_every_row:
        target = replace(target, parallel_pieces=GREATEST)
    setting = Setting(graph.name, options.allow_tf32, where == "interpreter", hardware)
    if cuda and may_pad:
        plain = Options(options.allow_tf32, cuda_graphs=False)
        trial = functools.partial(_emit, options=plain, devices=["cuda"] * 2, may_pad=False)
        pays = functools.partial(
            padding.pays, allow_tf32=options.allow_tf32, emit=trial, reports=timings
        )
        target = replace(target, pays_to_pad=pays)
    prepared = prepare(graph, target)
    program, contests = settled(schedule(prepared, target), setting, options.autotune, cuda)
    if has_graphs:
        program = with_series(program, can_be_node, 1 if options.cuda_graphs else _SHORTEST_GRAPH)

    steps = routine_steps(program)
    written = write_launches(steps, setting)
    own = dict.fromkeys(
        x for x, step in zip(written, steps) if not isinstance(step, LibraryProduct)
    )
    written += _attention(program, setting)
    own |= dict.fromkeys(written[len(steps) :])
    shown = (x if isinstance(x, Grid) else typical_variant(x) for x in own)
    kernels = list(dict.fromkeys(KernelText(x.kernel.name, x.kernel.text) for x in shown))
    stages = {
        "prepared": prepared,
        "scheduled": program,
        "launches": _Later(account_of, program, has_graphs),
    }
    if timings or contests:
        stages["timings"] = "\n".join(dict.fromkeys([*timings, *contests]))
    return Module(
        load=functools.partial(_load, program, setting, devices, written),
        source="\n\n".join([prelude_text(), *(kernel.source for kernel in kernels)]),
        kernels=kernels,
        peak_bytes=program.peak_bytes,
        stages=stages,
    )


def _attention(
    program: Program, setting: Setting, unaligned: Collection[Buffer] = ()
) -> list[Grid | Family]:
    if not (steps := [step for step in invocations(program) if isinstance(step, Attend)]):
        return []
    from emitters.triton.attention.writer import write_attention

    return write_attention(steps, setting, unaligned)


class _Later(functools.partial[str]):
    """Text that is made only if it is printed."""

    def __str__(self) -> str:
        return self()


def _cuda_if_present() -> machines.Machine | None:
    try:
        return machines.current(["cuda"])
    except RefcompError:  # loading will say what is missing
        return None


def _load(
    program: Program, setting: Setting, devices: Sequence[str], written: Sequence[Grid | Family]
) -> Executable:
    machine, join = (
        machines.current(devices),
        Replay if machines.name_for(devices) == "cuda" else None,
    )
    loader, steps = Loader(machine, setting), routine_steps(program)
    unaligned, invoked, users = callers_memory(program), invocations(program), dict[int, Routine]()
    if launches := [step for step in invoked if isinstance(step, UserLaunch)]:
        from emitters.triton.users import routine_for

        users = {id(step): routine_for(step, machines.name_for(devices)) for step in launches}
    ours = [*steps, *(step for step in invoked if isinstance(step, Attend))]

    def routines(inputs_aligned: bool) -> list[Routine]:
        if inputs_aligned:
            found = iter(loader.routines(ours, written))
        else:
            again = write_launches(steps, setting, unaligned)
            again += _attention(program, setting, unaligned)
            found = iter(loader.routines(ours, again, unaligned))
        return [users.get(id(step)) or next(found) for step in (*steps, *invoked)]

    executor = Executor(program, devices, machine, routines, join)
    return Executable(executor.run, loader.was_cached)
