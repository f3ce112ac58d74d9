"""Makes routines of steps: builds and loads their kernels, or hands them to cuBLAS."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from emitters.triton.launches import (
    LibraryProduct,
    RoutineStep,
    Setting,
    aligned_operands,
    problem_of,
    variables_of,
)
from emitters.triton.library import library_product, symbolic_product
from emitters.triton.machines import KernelSource, Launcher, Machine
from emitters.triton.variants import Family, Grid, dispatcher
from refcomp.runtime.cuda.nodes import KernelNode, Recordable
from refcomp.runtime.executor import Routine
from refcomp.schedule.loops import Buffer
from refcomp.schedule.program import Attend
from refcomp.shapes.affine import static


class Loader:
    def __init__(self, machine: Machine, setting: Setting) -> None:
        self._machine, self._setting = machine, setting
        self._launchers: dict[KernelSource, Launcher] = {}
        self._routines: dict[Grid | Family, Routine] = {}

    @property
    def has_loaded(self) -> bool:
        return bool(self._launchers)

    @property
    def was_cached(self) -> bool:
        return all(each.was_cached for each in self._launchers.values())

    def routines(
        self,
        steps: Sequence[RoutineStep | Attend],
        written: Sequence[Grid | Family],
        unaligned: Collection[Buffer] = (),
    ) -> list[Routine]:
        taken = [self._by_library(step, work, unaligned) for step, work in zip(steps, written)]
        self._load(
            x.kernel for x, other in zip(written, taken) if isinstance(x, Grid) and not other
        )
        return [other or self._routine(work) for work, other in zip(written, taken)]

    def _by_library(
        self, step: RoutineStep | Attend, work: Grid | Family, unaligned: Collection[Buffer]
    ) -> Routine | None:
        if not isinstance(step, LibraryProduct):
            return None
        problem = problem_of(step, self._setting)
        if variables := variables_of(step):
            return symbolic_product(problem, list(variables), self._routine(work))
        return library_product(problem, len(aligned_operands(step, unaligned)) == 3)

    def _routine(self, work: Grid | Family) -> Routine:
        if work not in self._routines:
            if isinstance(work, Grid):
                routine = self._launchers[work.kernel].on_grid(*static([work.programs]))
            else:
                launch, resolve = dispatcher(work, self._load_one)
                routine = Recordable(launch).with_node(functools.partial(KernelNode, resolve))
            self._routines[work] = routine
        return self._routines[work]

    def _load(self, kernels: Iterable[KernelSource]) -> None:
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._launchers]
        self._launchers.update(zip(new, self._machine.load(new)))

    def _load_one(self, kernel: KernelSource) -> Launcher:
        self._load([kernel])
        return self._launchers[kernel]
