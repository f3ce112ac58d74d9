"""The GPU back end: Triton kernels, launched by the shared executor.

Writing the kernels needs neither a GPU nor Triton. Loading them needs Triton, and a GPU unless
TRITON_INTERPRET=1. Where there is a CUDA GPU, some choices are made by timing on it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from emitters.triton import machines, padding
from emitters.triton.account import account_of, can_be_node
from emitters.triton.launches import LibraryProduct, Setting, write_launches
from emitters.triton.loading import Loader
from emitters.triton.source import prelude_text
from emitters.triton.starvation import REMEDY, starvation_test
from emitters.triton.target import TARGET
from emitters.triton.tuning import settled, verdict_name
from emitters.triton.variants import Family, Grid, typical_variant
from emitters.triton.xpu import target as xpu
from refcomp.emitter import Executable, KernelText, Module, Options
from refcomp.errors import RefcompError
from refcomp.ir.graph import Graph
from refcomp.runtime.clocks import Clocks, on_the_host
from refcomp.runtime.cuda import cublas, driver
from refcomp.runtime.cuda.graphs import Replay
from refcomp.runtime.cuda.timing import seconds_once
from refcomp.runtime.devices import synchronize
from refcomp.runtime.executor import Executor, Routine, callers_memory, routine_steps
from refcomp.runtime.routines import invocations
from refcomp.runtime.xpu.queue import xpu as xpu_device
from refcomp.schedule.loops import Buffer
from refcomp.schedule.program import Attend, Program, UserLaunch
from refcomp.schedule.schedule import prepare, schedule
from refcomp.schedule.series import with_series
from refcomp.shapes.affine import GREATEST

DEVICES = ("cpu", "cuda", "xpu")
DYNAMIC = True

# A graph takes about as long to launch as one kernel, and then its arguments must be compared.
_SHORTEST_GRAPH = 2


@dataclass(frozen=True)
class Recipe:
    """All that loading needs."""

    program: Program
    setting: Setting
    devices: Sequence[str]
    written: Sequence[Grid | Family] | None  # None: to be written again
    starved: tuple[Graph, Options] | None = None  # what a second program would be made from
    is_stored: bool = False

    def stored(self) -> Recipe:
        """A family is code and not data."""
        is_data = all(isinstance(each, Grid) for each in self.written or ())
        return replace(self, written=self.written if is_data else None, is_stored=True)


def emit(graph: Graph, options: Options) -> Module:
    module, recipe = _emit(graph, options, [value.type.device for value in graph.inputs])
    if starvation_test(recipe.program):
        recipe = replace(recipe, starved=(graph, options))
        module = replace(module, stages={**module.stages, "long rows": REMEDY})
    return replace(module, load=functools.partial(restore, recipe), recipe=recipe.stored)


def identity(devices: Collection[str]) -> str:
    """Timing has a say in a program only on a CUDA GPU. Kernels have keys of their own."""
    where = machines.name_for(devices)
    return verdict_name() if where == "cuda" and _cuda_if_present() else where


def restore(recipe: Recipe) -> Executable:
    usual = _load(recipe)
    if not (recipe.starved and (is_starved := starvation_test(recipe.program))):
        return usual
    graph, options, devices = *recipe.starved, recipe.devices

    @functools.cache
    def splitting() -> Executable:
        return _emit(graph, options, devices, splits_every_row=True)[0].load()

    return replace(usual, run=lambda *x: (splitting() if is_starved(*x) else usual).run(*x))


def _emit(
    graph: Graph,
    options: Options,
    devices: Sequence[str],
    may_pad: bool = True,
    splits_every_row: bool = False,
) -> tuple[Module, Recipe]:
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

        def trial(graph: Graph) -> Module:
            return _emit(graph, plain, ["cuda"] * 2, may_pad=False)[0]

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
    recipe = Recipe(program, setting, devices, written)
    module = Module(
        load=functools.partial(_load, recipe),
        source="\n\n".join([prelude_text(), *(kernel.source for kernel in kernels)]),
        kernels=kernels,
        peak_bytes=program.peak_bytes,
        stages=stages,
        load_timed=functools.partial(_load, recipe),
    )
    return module, recipe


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


def _load(recipe: Recipe, clocks: Clocks | None = None) -> Executable:
    program, setting, devices = recipe.program, recipe.setting, recipe.devices
    machine, is_cuda = machines.current(devices), machines.name_for(devices) == "cuda"
    measure = seconds_once if is_cuda else functools.partial(on_the_host, wait=synchronize)
    loader, steps = Loader(machine, setting), routine_steps(program)
    unaligned, invoked, users = callers_memory(program), invocations(program), dict[int, Routine]()
    if launches := [step for step in invoked if isinstance(step, UserLaunch)]:
        from emitters.triton.users import routine_for

        users = {id(step): routine_for(step, machines.name_for(devices)) for step in launches}
    ours = [*steps, *(step for step in invoked if isinstance(step, Attend))]

    def routines(inputs_aligned: bool) -> list[Routine]:
        loose = () if inputs_aligned else unaligned
        if not (inputs_aligned and (written := recipe.written)):
            written = write_launches(steps, setting, loose) + _attention(program, setting, loose)
        found = iter(loader.routines(ours, written, loose))
        every = [users.get(id(step)) or next(found) for step in (*steps, *invoked)]
        return clocks.around(every, measure) if clocks else every

    join = Replay if is_cuda and not clocks else None
    executor = Executor(program, devices, machine, routines, join)
    builds_nothing = setting.interpreted or not loader.has_loaded
    return Executable(executor.run, recipe.is_stored if builds_nothing else loader.was_cached)


def describe() -> dict[str, str]:
    """For `python -m refcomp doctor`."""
    from importlib import metadata

    machines.current()
    where = machines.name_for(())
    found = {"Triton": metadata.version("triton-xpu" if where == "xpu" else "triton")}
    if where == "cuda":
        found["cuBLAS"] = "in use" if cublas.is_wanted() and cublas.library() else "not in use"
        return {"GPU": f"{driver.gpu().name}, sm_{driver.gpu().capability}", **found}
    return {"GPU": str(xpu_device()) if where == "xpu" else "Triton's interpreter", **found}
