"""How long the GPU takes over some work, the host's share aside."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from refcomp.runtime.cuda.driver import gpu
from refcomp.runtime.cuda.kernels import built_in

# Each sample is of about this many seconds. Events resolve half a microsecond.
_SAMPLE, _MOST_RUNS, _ROUNDS = 1e-3, 20, 3
_LAUNCH = 100e-6  # seconds, which the host needs at most to queue one


def seconds_of(runs: Sequence[Callable[[], object]]) -> list[float]:
    """For each function that queues work. They take turns, so that they share any drift."""
    plans = []
    for run in runs:
        for _ in range(2):  # the first loads kernels, and the second records graphs
            run()
        gpu().synchronize()
        start = time.perf_counter()
        run()
        on_host = time.perf_counter() - start
        count = min(max(int(_SAMPLE / _sample(run, 1, on_host)), 1), _MOST_RUNS)
        plans.append((run, count, on_host))
    rounds = [[_sample(*plan) for plan in plans] for _ in range(_ROUNDS)]
    return [min(samples) for samples in zip(*rounds)]


def seconds_once(run: Callable[[], object]) -> float:
    """For a single launch, which must not be repeated."""
    return _sample(run, 1, _LAUNCH)


def _sample(run: Callable[[], object], count: int, on_host: float) -> float:
    device = gpu()
    start, end = events = [device.call("cuEventCreate", 0) for _ in range(2)]
    try:
        # The GPU is held up until all the runs are queued.
        built_in("idle", 1)(1, int(2e9 * on_host * count))
        device.call("cuEventRecord", start, device.stream)
        for _ in range(count):
            run()
        device.call("cuEventRecord", end, device.stream)
        device.synchronize()
        return max(float(device.call("cuEventElapsedTime", start, end)) / 1e3 / count, 1e-9)
    finally:
        for event in events:
            device.api.cuEventDestroy(event)
