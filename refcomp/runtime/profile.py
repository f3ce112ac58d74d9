"""`f.profile(*args)`: where the time of a call goes."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.errors import Location, RefcompError
from refcomp.ir.ops.calls import effects_in
from refcomp.ir.ops.collectives import communicates
from refcomp.runtime.clocks import Clocks, on_the_host
from refcomp.runtime.devices import synchronize
from refcomp.runtime.pipeline import Lowered
from refcomp.schedule.program import Program
from refcomp.schedule.traffic import bytes_moved, lines_of, title_of

_MOST_RUNS, _ENOUGH_SECONDS = 9, 1.0
_MOST_LINES = 6  # in a row of the table


@dataclass(frozen=True)
class KernelProfile:
    """Of all the launches of one kernel in a call."""

    name: str
    calls: int
    seconds: float
    nbytes: int | None  # read and written. None if that depends on the data.
    lines: Sequence[Location]

    @property
    def bandwidth(self) -> float | None:
        """In bytes a second."""
        return self.nbytes / self.seconds if self.nbytes is not None and self.seconds else None


@dataclass(frozen=True, repr=False)
class Profile:
    name: str
    kernels: Sequence[KernelProfile]  # the slowest first
    seconds: float  # of the whole call, with the clocks and any scalar code between kernels

    def __repr__(self) -> str:
        total = sum(x.seconds for x in self.kernels)
        width = max(len(x) for x in ["kernel", *(x.name for x in self.kernels)])
        rows = [
            f"{self.name}: {1e3 * total:.3f} ms in kernels, of {1e3 * self.seconds:.3f} ms",
            f"{'kernel':<{width}}  calls         ms  share     GB/s  lines",
        ]
        for x in self.kernels:
            rate = "" if x.bandwidth is None else f"{x.bandwidth / 1e9:.1f}"
            lines = [*map(str, x.lines[:_MOST_LINES]), *["..."] * (len(x.lines) > _MOST_LINES)]
            rows.append(
                f"{x.name:<{width}} {x.calls:6} {1e3 * x.seconds:10.4f} "
                f"{x.seconds / (total or 1):6.0%} {rate:>8}  {' '.join(lines)}"
            )
        return "\n".join(rows)


def profile(
    lowered: Lowered, inputs: Sequence[Any], compile: Callable[..., Callable[..., Any]]
) -> Profile:
    """The median of several runs, after each of which the written inputs are put back."""
    program = lowered.stages.get("scheduled")
    if not (lowered.module.load_timed and isinstance(program, Program)):
        raise RefcompError("This back end has no kernels to time.", "Use backend='auto'.")
    clocks = Clocks(program)
    run = functools.partial(lowered.module.load_timed(clocks).run, *inputs)
    written = [x for x, place in zip(inputs, program.inputs) if place.buffer in program.written]
    saved = (_copies if _are_on_host(written) else compile(_copies))(written)
    put_back = _put_back if _are_on_host(written) else compile(_put_back)
    is_once = effects_in(lowered.graph.nodes) or any(map(communicates, lowered.graph.nodes))
    samples, count = [], 1 if is_once else _MOST_RUNS + 1
    start = time.perf_counter()
    for _ in range(count):
        clocks.readings[...] = 0
        try:
            samples.append((on_the_host(run, synchronize), clocks.readings.copy()))
        finally:
            put_back(written, saved)
        if len(samples) > 1 and time.perf_counter() - start > _ENOUGH_SECONDS:
            break
    samples = samples[1:] or samples  # the first pays for loading, and for page faults
    readings = np.median([each for _, each in samples], axis=0)
    seconds = float(np.median([total for total, _ in samples]))
    return Profile(lowered.graph.name, _by_kernel(clocks, readings), seconds)


def _are_on_host(arrays: Sequence[Any]) -> bool:
    return all(isinstance(x, np.ndarray) for x in arrays)


def _copies(arrays: Sequence[Any]) -> list[Any]:
    return [x.copy() for x in arrays]


def _put_back(arrays: Sequence[Any], saved: Sequence[Any]) -> None:
    for x, old in zip(arrays, saved):
        x[...] = old


def _by_kernel(clocks: Clocks, readings: Any) -> list[KernelProfile]:
    groups = defaultdict(list)
    for step, (calls, nanoseconds) in zip(clocks.steps, readings):
        if calls:
            groups[title_of(step)].append((step, int(calls), float(nanoseconds) / 1e9))
    found = []
    for name, group in groups.items():
        steps, calls, seconds = zip(*group)
        moved: list[Any] = list(map(bytes_moved, steps))
        nbytes = None if None in moved else sum(n * each for n, each in zip(calls, moved))
        lines = list(dict.fromkeys(line for step in steps for line in lines_of(step)))
        found.append(KernelProfile(name, sum(calls), sum(seconds), nbytes, lines))
    return sorted(found, key=lambda x: -x.seconds)
