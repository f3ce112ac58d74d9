"""A clock for each step of a program. A back end winds them when `profile` asks it to."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from refcomp.runtime.routines import Routine, invocations, routine_steps
from refcomp.schedule.program import Program

Measure = Callable[[Callable[[], object]], float]  # calls it, and gives the seconds that it took


def on_the_host(run: Callable[[], object], wait: Callable[[], object] = lambda: None) -> float:
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


class Clocks:
    def __init__(self, program: Program) -> None:
        self.steps = [*routine_steps(program), *invocations(program)]
        self.readings = np.zeros((len(self.steps), 2), np.int64)  # calls, and nanoseconds

    def around(self, routines: Sequence[Routine], measure: Measure = on_the_host) -> list[Routine]:
        def timed(k: int, *arguments: float) -> None:
            seconds = measure(functools.partial(routines[k], *arguments))
            self.readings[k] += 1, round(1e9 * seconds)

        return [functools.partial(timed, k) for k in range(len(routines))]
