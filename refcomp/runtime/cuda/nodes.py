"""The two kinds of work in a CUDA graph, and how each takes new arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from refcomp.runtime.cuda.driver import failure, gpu
from refcomp.runtime.cuda.kernels import Kernel, built_in

Arguments: TypeAlias = tuple[Any, ...]
# From a routine's arguments to the kernel that it launches, its grid, and its own arguments.
Resolver: TypeAlias = Callable[..., tuple[Kernel, Any, Arguments]]


class Node(Protocol):
    def add(self, graph: Any, after: Sequence[Any], arguments: Arguments) -> Any:
        """Join the graph, and give the driver's handle."""

    def patch(self, executable: Any, arguments: Arguments) -> None:
        """Launches that are queued already keep the old arguments."""


class KernelNode:
    """A patch may change the grid and the kernel too, so one graph serves all sizes."""

    def __init__(self, resolve: Resolver) -> None:
        self._resolve, self._api = resolve, gpu().api
        self._launch: tuple[Kernel, Any] | None = None

    def add(self, graph: Any, after: Sequence[Any], arguments: Arguments) -> Any:
        described = self._described(arguments)
        self._handle = gpu().call("cuGraphAddKernelNode", graph, list(after), len(after), described)
        return self._handle

    def patch(self, executable: Any, arguments: Arguments) -> None:
        described = self._described(arguments)
        (status,) = self._api.cuGraphExecKernelNodeSetParams(executable, self._handle, described)
        if status:
            raise failure("cuGraphExecKernelNodeSetParams", status)

    def _described(self, arguments: Arguments) -> Any:
        kernel, programs, arguments = self._resolve(*arguments)
        if not programs:  # a grid cannot be empty
            kernel, programs, arguments = built_in("idle", 1), 1, (0,)
        if (kernel, programs) != self._launch:
            self._describe, self._launch = kernel.describer(programs), (kernel, programs)
        return self._describe(arguments)


class LibraryNode:
    """A graph within the graph, captured from a library's call, and again for each patch.

    `bind(lane, *arguments)` gives the call, as a function of the stream. Calls in one lane share a
    workspace, so they must not overlap.
    """

    def __init__(self, bind: Callable[..., Callable[[Any], None]]) -> None:
        self._bind, self.lane = bind, 0

    def add(self, graph: Any, after: Sequence[Any], arguments: Arguments) -> Any:
        add = functools.partial(
            gpu().call, "cuGraphAddChildGraphNode", graph, list(after), len(after)
        )
        self._handle = self._with_capture(add, arguments)
        return self._handle

    def patch(self, executable: Any, arguments: Arguments) -> None:
        name = "cuGraphExecChildGraphNodeSetParams"
        self._with_capture(functools.partial(gpu().call, name, executable, self._handle), arguments)

    def _with_capture(self, use: Callable[[Any], Any], arguments: Arguments) -> Any:
        device = gpu()
        self._call = self._bind(self.lane, *arguments)  # kept, for the memory that it holds
        # Relaxed, since a finaliser may free memory at any time.
        mode = device.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        captured = None
        try:
            with device.capturing:
                device.call("cuStreamBeginCapture", device.capture_stream, mode)
                try:
                    self._call(device.capture_stream)
                finally:
                    captured = device.call("cuStreamEndCapture", device.capture_stream)
            return use(captured)
        finally:
            if captured is not None:
                device.api.cuGraphDestroy(captured)


class Recordable(functools.partial[None]):
    """A routine that can be a node. As a partial, it adds no Python frame to a direct launch."""

    new_node: Callable[[], Node]

    def with_node(self, new_node: Callable[[], Node]) -> Recordable:
        self.new_node = new_node
        return self
