"""Runs a series as one CUDA graph, with its branches and loops as conditional nodes.

A graph owns no arrays. It works on the addresses of the present call, as the routines would: the
nodes whose arguments have changed are patched first. So it never touches an earlier result.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from refcomp.errors import RefcompError
from refcomp.runtime.cuda.cublas import LANES
from refcomp.runtime.cuda.driver import failure, gpu, gpu_in_use
from refcomp.runtime.cuda.kernels import built_in
from refcomp.runtime.cuda.memory import Block, copy_to_host
from refcomp.runtime.cuda.nodes import Arguments, KernelNode, LibraryNode, Node, Recordable
from refcomp.runtime.routines import Task

# A graph is recorded again only if the driver refuses a patch, or another thread spoils a capture.
_MOST_RECORDINGS = 4
# The host spins while it waits for a loop, and after so many seconds naps for a share of the wait.
_SPIN, _NAP_SHARE, _LONGEST_NAP = 0.05, 0.01, 0.05


class Replay:
    """Unless there is something to decide, the first call launches directly, and records nothing.

    A call with a loop in it waits for the end of that, so that an interrupt can stop it.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks, self._lock = tasks, threading.Lock()
        self._graph: Graph | None = None
        self._is_wanted = any(task.blocks for task in tasks)
        self._recordings = 0

    def __call__(self, *calls: Arguments) -> None:
        with self._lock:
            try:
                if self._graph:
                    self._graph.patch(calls)
            except RefcompError:
                self._graph = None
            if not self._graph and self._is_wanted and self._recordings < _MOST_RECORDINGS:
                self._recordings += 1
                try:
                    self._graph = Graph(self._tasks, calls)
                except RefcompError:
                    pass  # a real fault shows in the direct launch
            self._is_wanted = True
            if self._graph:
                self._graph.launch()
            else:
                _launch_directly(self._tasks, calls)


def _launch_directly(tasks: Sequence[Task], calls: Sequence[Arguments]) -> None:
    for task in tasks:
        if task.routine:
            task.routine(*calls[task.call])
        elif task.is_loop:
            _launch_directly(task.blocks[0], calls)
            while _is_true(*calls[task.call]):
                _launch_directly(task.blocks[0], calls)
        else:
            _launch_directly(task.blocks[not _is_true(*calls[task.call])], calls)


def _is_true(address: int) -> bool:
    flag = ctypes.c_bool()
    copy_to_host(ctypes.addressof(flag), address, 1)
    return flag.value


class Graph:
    def __init__(self, tasks: Sequence[Task], calls: Sequence[Arguments]) -> None:
        self._graph = self._executable = None
        self._nodes: dict[int, Node] = {}  # by the position of their arguments
        self._constant_nodes: list[Node] = []
        self._held = list(map(_comparable, calls))
        self._has_loop = any(task.is_loop for task in _within(tasks))
        device = gpu()
        if any(task.blocks for task in tasks):
            # The first byte is always true, and the second until an interrupt.
            self._flags = Block(2)
            device.call("cuMemsetD8Async", self._flags.pointer, 1, 2, device.stream)
        self._graph = device.call("cuGraphCreate", 0)
        self._add_block(self._graph, tasks, calls, LANES)
        self._executable = device.call("cuGraphInstantiate", self._graph, 0)

    def _add_block(
        self, graph: Any, tasks: Sequence[Task], calls: Sequence[Arguments], lanes: int
    ) -> list[Any]:
        """The nodes that no other waits for."""
        handles: list[Any] = []
        in_lane: dict[int | None, int] = {}  # the last task in each
        awaited, library_calls = set[int](), 0
        for position, task in enumerate(tasks):
            node = task.routine.new_node() if isinstance(task.routine, Recordable) else None
            earlier, lane = set(task.after), None
            if isinstance(node, LibraryNode):
                lane = node.lane = library_calls % lanes
                library_calls += 1
            elif task.blocks:
                lane = 0  # as for all the library's calls inside it
            if lane in in_lane:
                earlier.add(in_lane[lane])
            if lane is not None:
                in_lane[lane] = position
            after = [handles[k] for k in sorted(earlier)]
            if node:
                self._nodes[task.call] = node
                handles.append(node.add(graph, after, calls[task.call]))
            else:
                handles.append(self._add_conditional(graph, after, task, calls))
            awaited |= earlier
        return [handle for k, handle in enumerate(handles) if k not in awaited]

    def _add_conditional(
        self, graph: Any, after: Sequence[Any], task: Task, calls: Sequence[Arguments]
    ) -> Any:
        device, true = gpu(), self._flags.pointer
        api, decide = device.api, built_in("decide", 3)
        handle = device.call("cuGraphConditionalHandleCreate", graph, device.context, 0, 0)
        is_uninterrupted = true + 1
        words = int(handle), is_uninterrupted if task.is_loop else true
        deciding = self._nodes[task.call] = KernelNode(lambda flag: (decide, 1, (*words, flag)))
        if task.is_loop:  # its first turn is unconditional
            self._constant_nodes.append(KernelNode(lambda: (decide, 1, (*words, true))))
            decided = self._constant_nodes[-1].add(graph, after, ())
        else:
            decided = deciding.add(graph, after, calls[task.call])
        blocks = task.blocks if task.blocks[-1] else task.blocks[:1]
        kinds, described = api.CUgraphConditionalNodeType, api.CUgraphNodeParams()
        described.type = api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = described.conditional
        conditional.type = (
            kinds.CU_GRAPH_COND_TYPE_WHILE if task.is_loop else kinds.CU_GRAPH_COND_TYPE_IF
        )
        conditional.handle, conditional.size, conditional.ctx = handle, len(blocks), device.context
        node = device.call("cuGraphAddNode", graph, [decided], None, 1, described)
        for block, body in zip(blocks, described.conditional.phGraph_out):
            last = self._add_block(body, block, calls, 1)
            if task.is_loop:
                deciding.add(body, last, calls[task.call])
            elif not last:
                device.call("cuGraphAddEmptyNode", body, [], 0)
        return node

    def patch(self, calls: Sequence[Arguments]) -> None:
        held = self._held
        gpu()
        for k, arguments in enumerate(calls):
            if arguments != held[k]:
                held[k] = None  # an interrupt must not leave us wrong about what the node holds
                self._nodes[k].patch(self._executable, arguments)
                held[k] = _comparable(arguments)

    def launch(self) -> None:
        device = gpu()
        try:
            device.call("cuGraphLaunch", self._executable, device.stream)
            if self._has_loop:
                _wait_interruptibly()
        except BaseException as error:
            if self._has_loop and not isinstance(error, RefcompError):
                self._end_loops()
            raise

    def _end_loops(self) -> None:
        device, may_go_on = gpu(), self._flags.pointer + 1
        with device.capturing:  # our own stream is behind the loop
            device.call("cuMemsetD8Async", may_go_on, 0, 1, device.capture_stream)
            device.call("cuStreamSynchronize", device.capture_stream)
        device.call("cuMemsetD8Async", may_go_on, 1, 1, device.stream)
        device.synchronize()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and (device := gpu_in_use()):
            if self._executable is not None:
                device.api.cuGraphExecDestroy(self._executable)
            if self._graph is not None:
                device.api.cuGraphDestroy(self._graph)


def _wait_interruptibly() -> None:
    device, start = gpu(), time.perf_counter()
    query, not_ready = device.api.cuStreamQuery, device.api.CUresult.CUDA_ERROR_NOT_READY
    while (status := query(device.stream)[0]) == not_ready:
        if (waited := time.perf_counter() - start) > _SPIN:
            time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))
    if status:
        raise failure("a loop on the GPU", status)


def _within(tasks: Sequence[Task]) -> Iterator[Task]:
    for task in tasks:
        yield task
        for block in task.blocks:
            yield from _within(block)


def _comparable(arguments: Arguments) -> Arguments | None:
    """None where equal arguments might yet differ, as 0.0 and -0.0 do."""
    has_zero = 0 in arguments and any(x == 0 and not isinstance(x, int) for x in arguments)
    return None if has_zero else arguments
