"""Replays a series of routines as CUDA graphs, which costs the host one launch for each graph.

A graph owns no arrays. It works on the addresses of the present call, as the routines would: the
nodes whose arguments have changed are patched first. So it never touches an earlier result.
"""

from __future__ import annotations

import itertools
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from refcomp.errors import RefcompError
from refcomp.runtime.cuda.driver import failure, gpu, gpu_in_use
from refcomp.runtime.routines import Routine

Arguments: TypeAlias = tuple[Any, ...]
# Gives the driver's description of a kernel node with these arguments, valid until its next call.
Describer: TypeAlias = Callable[[Arguments], Any]


class Recordable(ABC):
    """A routine that can be part of a graph."""

    @abstractmethod
    def record(self, stream: Any, arguments: Arguments) -> object:
        """Queue the work on `stream`. The graph keeps what this returns alive."""

    def prepare(self, stream: Any) -> None:  # noqa: B027
        """Called before the stream starts to capture."""

    def describer(self) -> Describer | None:
        """None unless the work is one kernel whose parameters are known."""
        return None


class Replay:
    """A `Series`. Its first call launches directly, so what is called once records nothing.

    A routine that cannot be patched is launched directly from the first time that its arguments
    change. That bounds how often graphs are recorded.
    """

    def __init__(self, routines: Sequence[Routine], least_length: int) -> None:
        self._routines, self._least_length = routines, least_length
        self._direct = {k for k, each in enumerate(routines) if not isinstance(each, Recordable)}
        self._parts: list[tuple[slice, _Graph | None]] = [(slice(None), None)]
        self._calls = 0
        self._lock = threading.Lock()

    def __call__(self, *calls: Arguments) -> None:
        with self._lock:
            self._calls += 1
            stale = [k for _, graph in self._parts if graph for k in graph.stale(calls)]
            if stale or self._calls == 2:
                self._direct.update(stale)
                self._parts = self._record(calls)
            for part, graph in self._parts:
                if graph:
                    graph.launch(calls[part])
                    continue
                for routine, arguments in zip(self._routines[part], calls[part]):
                    routine(*arguments)

    def _record(self, calls: Sequence[Arguments]) -> list[tuple[slice, _Graph | None]]:
        parts: list[tuple[slice, _Graph | None]] = []
        for is_direct, group in itertools.groupby(range(len(calls)), self._direct.__contains__):
            positions, graph = list(group), None
            part = slice(positions[0], positions[-1] + 1)
            if not is_direct and len(positions) >= self._least_length:
                try:
                    graph = _Graph(self._routines[part], calls[part], part.start)
                except RefcompError:
                    # Other threads can spoil a capture. A real fault shows in the direct launch.
                    self._direct.update(positions)
            parts.append((part, graph))
        return parts


class _Graph:
    def __init__(self, routines: Sequence[Any], calls: Sequence[Arguments], start: int) -> None:
        self._graph = self._executable = None
        self._routines = routines  # they keep their kernels loaded
        self._describers = [routine.describer() for routine in routines]
        self._fixed = [(start + k, calls[k]) for k, x in enumerate(self._describers) if x is None]
        self._held = list(map(_comparable, calls))
        self._nodes: list[Any] = []
        self._kept: list[object] = []
        device = gpu()
        api, stream = device.api, device.capture_stream
        with device.capturing:
            for routine in routines:
                routine.prepare(stream)
            # Relaxed, since a finaliser may free memory at any time.
            mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            try:
                device.call("cuStreamBeginCapture", stream, mode)
                for routine, arguments in zip(routines, calls):
                    self._kept.append(routine.record(stream, arguments))
                    self._nodes += device.call("cuStreamGetCaptureInfo", stream)[3][:1]
            finally:
                self._graph = device.call("cuStreamEndCapture", stream)
        self._executable = device.call("cuGraphInstantiate", self._graph, 0)

    def stale(self, all_calls: Sequence[Arguments]) -> list[int]:
        """The positions in the series of the routines that need a patch and cannot take one."""
        return [k for k, arguments in self._fixed if all_calls[k] != arguments]

    def launch(self, calls: Sequence[Arguments]) -> None:
        device, held = gpu(), self._held
        patch = device.api.cuGraphExecKernelNodeSetParams
        for k, arguments in enumerate(calls):
            if arguments != held[k]:
                # An interrupt must not leave us wrong about what the node holds.
                held[k] = None
                # Launches that are queued already keep the old values.
                (status,) = patch(self._executable, self._nodes[k], self._describers[k](arguments))
                if status:
                    raise failure("cuGraphExecKernelNodeSetParams", status)
                held[k] = _comparable(arguments)
        device.call("cuGraphLaunch", self._executable, device.stream)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and (device := gpu_in_use()):
            if self._executable is not None:
                device.api.cuGraphExecDestroy(self._executable)
            if self._graph is not None:
                device.api.cuGraphDestroy(self._graph)


def _comparable(arguments: Arguments) -> Arguments | None:
    """None where equal arguments might yet differ, as 0.0 and -0.0 do."""
    has_zero = 0 in arguments and any(x == 0 and not isinstance(x, int) for x in arguments)
    return None if has_zero else arguments
