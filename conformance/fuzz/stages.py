"""The stages of the compiler as engines, so that a failure can name the first one at fault."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import refcomp as rc
from emitters import numpy as oracle
from refcomp.capture.capture import Capture
from refcomp.emitter import Options, find_emitter
from refcomp.ir.graph import Graph
from refcomp.passes.dead_code import remove_dead_nodes
from refcomp.passes.functionalize import functionalize
from refcomp.passes.markers import remove_markers
from refcomp.passes.simplify import Pass, clean_up_passes, run_passes, simplify
from refcomp.runtime.compiled import Compiled
from refcomp.runtime.pipeline import Built
from refcomp.schedule.schedule import preparations
from refcomp.transforms.solvers import Budget

ORACLE = "numpy"


@dataclass(frozen=True)
class Stage:
    """`compile` is like `rc.compile`. `backend` is the nearest that a user could ask for."""

    name: str
    backend: str
    compile: Callable[..., Any]


def emitted(emitter: str) -> Stage:
    name = "the oracle" if emitter == ORACLE else f"the schedule or the {emitter} emitter"
    return Stage(name, emitter, functools.partial(rc.compile, backend=emitter))


def passes_before(emitter: str) -> list[Stage]:
    """The oracle on the graph as each pass leaves it, in order."""
    stages = [_after("capture, a transform or the oracle", ORACLE, None)]
    stages.append(_after("functionalize", ORACLE, []))
    done: list[Pass] = [remove_markers]
    stages.append(_after("remove_markers", ORACLE, done))
    clean_ups = [remove_dead_nodes, *clean_up_passes()]
    for count, last in enumerate(clean_ups):
        so_far = functools.partial(run_passes, passes=clean_ups[1 : count + 1])
        stages.append(_after(last.__name__, ORACLE, [*done, remove_dead_nodes, so_far]))
    done = [*done, simplify]
    if target := getattr(find_emitter(emitter), "TARGET", None):
        for name, each in preparations(target).items():
            done = [*done, each]
            stages.append(_after(name, emitter, done))
    return stages


def _after(name: str, backend: str, passes: Sequence[Pass] | None) -> Stage:
    """With None for the passes, the graph is not even made functional."""

    class Stopped(Compiled[..., Any]):
        def _build(self, captured: Capture) -> Built:
            graph: Graph = captured.graph
            if passes is not None:
                graph = functionalize(graph, captured.shared)
            for each in passes or ():
                graph = each(graph)
            return graph.inputs, oracle.emit(graph, self._options).load()

    def compile(
        function: Any,
        dynamic: bool | None = None,
        freeze: bool = False,
        activation_memory_budget: float = 1.0,
        activation_memory_budget_solver: str = "dp",
    ) -> Any:
        """Nothing is frozen here, so a fault of that pass is laid to the emitter."""
        budget = Budget(activation_memory_budget, activation_memory_budget_solver)
        return Stopped(function, ORACLE, Options(), dynamic, budget)

    return Stage(name, backend, compile)
