"""Which of MPI's calls send the arrays of a collective."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refcomp.world.exchange import Exchange, Part, Pattern

# Arrays up to this size are copied into one message. On one host a message costs 6 µs.
_PACKED_BYTES = 8192

# Starts a request. It may add to the list what is to be called once that is complete, which must
# also hold any array that it has made: mpi4py's requests do not.
Send = Callable[[Any, Any, list[Callable[[], None]]], Any]
Counts = list[int] | None  # of each rank's elements, for a gather or a scatter


def senders(exchange: Exchange, mpi: Any, ranks: Any) -> list[Send]:
    """Each is given all the sources and all the targets. `ranks` is the communicator."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for k, part in enumerate(exchange.parts):
        is_small = math.prod(part.shape) * part.dtype.itemsize <= _PACKED_BYTES
        groups[str(part.dtype) if is_small else k].append(k)
    is_split = exchange.pattern in (Pattern.ALL_GATHER, Pattern.REDUCE_SCATTER)
    found = []
    for group in groups.values():
        parts = [exchange.parts[k] for k in group]
        shares = [part.shares(ranks.size)[0] for part in parts if is_split]
        counts = list(map(sum, zip(*shares))) if is_split else None
        send = _of_dtype(exchange, mpi, ranks, parts[0].dtype, counts)
        found.append(
            _packed(send, exchange.pattern, group, parts, shares, ranks.rank)
            if len(group) > 1
            else _single(send, group[0])
        )
    return found


def _single(send: Send, k: int) -> Send:
    return lambda sources, targets, later: send(sources[k], targets[k], later)


def _packed(
    send: Send,
    pattern: Pattern,
    group: list[int],
    parts: Sequence[Part],
    shares: list[list[int]],
    rank: int,
) -> Send:
    """In a gather's or a scatter's message, each rank's shares lie together."""
    owners = np.concatenate([np.repeat(range(len(x)), x) for x in shares or [[0]]])
    by_rank = np.argsort(owners, kind="stable")
    by_array = np.argsort(by_rank)
    is_scatter = pattern is Pattern.REDUCE_SCATTER
    sizes = [x[rank] for x in shares] if is_scatter else [math.prod(x.shape) for x in parts]
    ends = [0, *itertools.accumulate(sizes)]
    places = list(zip(group, map(slice, ends, ends[1:])))

    def packed(sources: Any, targets: Any, later: list[Callable[[], None]]) -> Any:
        source = np.concatenate([sources[k] for k in group])
        target = np.empty(ends[-1], source.dtype)
        source = source[by_rank] if is_scatter else source
        request = send(source, target, later)

        def unpack(held: Any = source) -> None:
            received = target[by_array] if pattern is Pattern.ALL_GATHER else target
            for k, place in places:
                targets[k][...] = received[place]

        later.append(unpack)
        return request

    return packed


def _of_dtype(exchange: Exchange, mpi: Any, ranks: Any, dtype: Any, counts: Counts) -> Send:
    """MPI has no floats of 16 bits."""

    def plain(code: str) -> Send:
        return _call(exchange, ranks, mpi.Datatype.fromcode(code), counts)

    if dtype.itemsize != 2 or dtype.kind in "iu":
        return plain(dtype.char)
    bits, floats = plain("H"), plain("f")
    if exchange.pattern in (Pattern.ALL_GATHER, Pattern.BROADCAST):
        return lambda source, target, later: bits(source.view("H"), target.view("H"), later)

    def widened(source: Any, target: Any, later: list[Callable[[], None]]) -> Any:
        source, wide = source.astype("f"), np.empty(target.size, "f")

        def narrow(held: Any = source) -> None:
            target[...] = wide

        later.append(narrow)
        return floats(source, wide, later)

    return widened


def _call(exchange: Exchange, ranks: Any, kind: Any, counts: Counts) -> Send:
    """The forms for equal shares take half the time of the others."""

    def broadcast(source: Any, target: Any, _: Any) -> Any:
        if ranks.rank == exchange.root:
            target[...] = source
        return ranks.Ibcast([target, kind], exchange.root)

    if exchange.pattern is Pattern.BROADCAST:
        return broadcast
    if counts is None:
        return lambda x, y, _: ranks.Iallreduce([x, kind], [y, kind])
    if exchange.pattern is Pattern.ALL_GATHER:
        if len(set(counts)) == 1:
            return lambda x, y, _: ranks.Iallgather([x, kind], [y, kind])
        starts = [0, *itertools.accumulate(counts[:-1])]
        return lambda x, y, _: ranks.Iallgatherv([x, kind], [y, counts, starts, kind])
    if len(set(counts)) == 1:
        return lambda x, y, _: ranks.Ireduce_scatter_block([x, kind], [y, kind])
    return lambda x, y, _: ranks.Ireduce_scatter([x, kind], [y, kind], counts)
