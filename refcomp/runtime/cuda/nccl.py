"""Collectives on GPU memory: NCCL through ctypes, on a stream of its own. The host does not wait.

MPI hands round NCCL's address, and checks that the ranks agree before anything is queued.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import replace
from typing import Any

from refcomp.errors import RefcompError
from refcomp.events import log
from refcomp.runtime.cuda.driver import gpu
from refcomp.world import Finish, world
from refcomp.world.exchange import Exchange, Pattern

# The values of ncclDataType_t and ncclRedOp_t.
_TYPES = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
_TYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_SUM = 0

Call = tuple[Any, ...]  # a function's name, two addresses, a count, and the ints that follow it


class _UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def start(exchange: Exchange, sources: Sequence[int], targets: Sequence[int]) -> Finish | None:
    """None, on all the ranks, if NCCL cannot serve them."""
    on_a_gpu, group = _prepared(exchange, tuple(sources), tuple(targets))
    world().agree(on_a_gpu)
    return communicator.queue(group) if (communicator := _communicator()) else None


@functools.lru_cache(4096)
def _prepared(exchange: Exchange, *addresses: tuple[int, ...]) -> tuple[Exchange, list[Call]]:
    group = list(calls(exchange, addresses[0], addresses[1], world().size))
    return replace(exchange, label=f"{exchange.label} on a GPU"), group


def calls(
    exchange: Exchange, sources: Sequence[int], targets: Sequence[int], ranks: int
) -> Iterator[Call]:
    """NCCL's gather and scatter need equal shares. Others take one call for each rank."""
    pattern = exchange.pattern
    for part, source, target in zip(exchange.parts, sources, targets):
        size, total = part.dtype.itemsize, math.prod(part.shape)
        if not total:
            continue
        if pattern is Pattern.BROADCAST:
            yield "ncclBroadcast", source, target, total * size, _TYPES["uint8"], exchange.root
        elif pattern is Pattern.ALL_REDUCE:
            yield "ncclAllReduce", source, target, total, _TYPES[part.dtype.name], _SUM
        elif part.shape[0] % ranks:
            yield from share_by_share(pattern, part, source, target, ranks)
        elif pattern is Pattern.ALL_GATHER:
            yield "ncclAllGather", source, target, total // ranks * size, _TYPES["uint8"]
        else:
            yield "ncclReduceScatter", source, target, total // ranks, _TYPES[part.dtype.name], _SUM


def share_by_share(pattern: Pattern, part: Any, source: int, target: int, ranks: int) -> list[Call]:
    size, shares = part.dtype.itemsize, enumerate(zip(*part.shares(ranks)))
    return [
        ("ncclBroadcast", source, target + at * size, count * size, _TYPES["uint8"], rank)
        if pattern is Pattern.ALL_GATHER
        else ("ncclReduce", source + at * size, target, count, _TYPES[part.dtype.name], _SUM, rank)
        for rank, (count, at) in shares
        if count
    ]


@functools.cache
def library() -> Any:
    """From the nvidia-nccl wheel or the system, or the one that the process has loaded."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        found = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)
    except (ImportError, OSError, RuntimeError):
        return None
    found.ncclGetErrorString.restype = ctypes.c_char_p
    return found


@functools.cache
def _communicator() -> Communicator | None:
    device, address = gpu(), _UniqueId()
    if library() and not world().rank:
        _call("ncclGetUniqueId", byref(address))
    card = bytes(device.call("cuDeviceGetUuid", device.device).bytes)
    have_it, cards, addresses = zip(*world().collect((bool(library()), card, bytes(address))))
    if all(have_it) and len(set(cards)) == len(cards):
        return Communicator(_UniqueId.from_buffer_copy(addresses[0]))
    why = (
        "two ranks share a GPU"
        if all(have_it)
        else f"rank {have_it.index(False)} lacks NCCL, which the nccl extra installs"
    )
    warnings.warn(f"Collectives copy device arrays to the host and back: {why}.", stacklevel=2)
    return None


class Communicator:
    def __init__(self, address: _UniqueId) -> None:
        device, self._handle, self._queueing = gpu(), c_void_p(), threading.Lock()
        _call("ncclCommInitRank", byref(self._handle), world().size, address, world().rank)
        flags = int(device.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = device.call("cuStreamCreate", flags)
        log("collectives", "NCCL serves rank %s of %s", world().rank, world().size)

    def queue(self, group: list[Call]) -> Finish:
        """After the kernels so far. The result makes later kernels wait for the group."""
        device, stream, state = gpu(), c_void_p(int(self._stream)), c_int()
        with self._queueing:
            _call("ncclCommGetAsyncError", self._handle, byref(state))
            _require_success(state.value, "an earlier collective")
            device.hold_back(int(self._stream))
            _call("ncclGroupStart")
            try:
                for name, source, target, count, *rest in group:
                    first = c_void_p(source), c_void_p(target), c_size_t(count)
                    _call(name, *first, *rest, self._handle, stream)
            finally:
                _call("ncclGroupEnd")
            return _Pending(device.record_event(self._stream))


class _Pending:
    """If an exception skips the wait, it still comes before the program's memory is used again."""

    def __init__(self, event: Any) -> None:
        self._event = event

    def __call__(self) -> None:
        if (event := self._event) is not None:
            device, self._event = gpu(), None
            device.call("cuStreamWaitEvent", device.stream, event, 0)
            device.call("cuEventDestroy", event)

    __del__ = __call__


def _call(name: str, *arguments: Any) -> None:
    _require_success(getattr(library(), name)(*arguments), name)


def _require_success(status: int, action: str) -> None:
    if status:
        raise RefcompError(
            f"On rank {world().rank}, NCCL reported in {action}: "
            f"{library().ncclGetErrorString(status).decode()}.",
            "Run with NCCL_DEBUG=WARN for its reasons.",
        )
