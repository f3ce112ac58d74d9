"""Collectives through mpi4py.

MPI hangs, or mixes up bytes, if the ranks disagree. So each collective first gathers a digest of
itself from every rank, and sends its arrays once those are equal. Neither part blocks. MPI moves
data only during its calls, so between hosts a thread keeps calling it while the program computes.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from refcomp.errors import RefcompError
from refcomp.world import Arrays, Finish, World, faults, no_rank
from refcomp.world.exchange import DIGEST_BYTES, LEAVING, Exchange, disagreement
from refcomp.world.launcher import launch
from refcomp.world.sending import Send, senders

_POLL_SECONDS = 0.001  # of the thread, each of whose turns interrupts the program
# A rank that has waited this long for the others to arrive sleeps between looks.
_SPIN_SECONDS, _NAP_SECONDS = 0.005, 0.0002

_MOST_PLANS = 1024


def join() -> World:
    expected = launch().size
    with faults.joining():
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise RefcompError(
                f"This is one of {expected} processes, but mpi4py cannot be loaded: {error}",
                'Install the mpi extra: pip install ".[mpi]" in refcomp\'s folder. Without an MPI '
                "on the system, pip install mpich too.",
            ) from None
        if not MPI.Is_initialized():
            MPI.Init_thread()
    if expected not in (1, size := MPI.COMM_WORLD.size):
        raise RefcompError(
            f"The launcher has started {expected} processes, but MPI sees {size}.",
            "Use the mpiexec of the MPI that mpi4py loads, or srun with --mpi.",
        )
    if size == 1:
        return World()
    faults.end_the_job_on_errors(MPI.COMM_WORLD.rank, lambda: MPI.COMM_WORLD.Abort(1))
    return Ranks(MPI)


@dataclass(eq=False)
class _Transfer:
    """It holds the arrays, so that an exception in the program cannot free what MPI writes to."""

    exchange: Exchange
    sources: Arrays
    targets: Arrays
    keeper: object
    digests: bytearray
    requests: list[Any] = field(default_factory=list)
    later: list[Callable[[], None]] = field(default_factory=list)
    is_sent: bool = False
    is_done: bool = False


class Ranks(World):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        # The ranks call each of these in one order, but not both: digests may be running ahead.
        self._digests, self._data = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._data.rank, self._data.size
        host = self._data.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank, spans_hosts = host.rank, host.size < self.size
        host.Free()
        self._plans: dict[bytes, list[Send]] = {}
        self._lock, self._has_work = threading.Lock(), threading.Event()
        self._has_thread = False
        self._transfers: deque[_Transfer] = deque()
        self._failure: RefcompError | None = None  # after which the ranks are out of step
        if spans_hosts and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            self.move_data_meanwhile()
        atexit.register(self._leave)

    def move_data_meanwhile(self) -> None:
        """On one host a transfer is a copy, which takes a core either way. There this thread made
        a step of training 7% slower."""
        threading.Thread(target=self._keep_going, name="refcomp-mpi", daemon=True).start()
        self._has_thread = True

    def start(
        self, exchange: Exchange, sources: Arrays, targets: Arrays, keeper: object = None
    ) -> Finish:
        if os.getpid() != self._process or self._mpi.Is_finalized():
            raise no_rank(exchange)
        transfer = _Transfer(
            exchange, sources, targets, keeper, bytearray(DIGEST_BYTES * self.size)
        )
        with self._lock:
            self._require_health()
            transfer.requests.append(self._digests.Iallgather(exchange.digest, transfer.digests))
            self._transfers.append(transfer)
            self._advance()
        if self._has_thread and not transfer.is_done:
            self._has_work.set()
        return functools.partial(self._wait, transfer)

    def collect(self, thing: Any) -> list[Any]:
        with self._lock:
            return list(self._data.allgather(thing))

    def _wait(self, transfer: _Transfer) -> None:
        patience = time.perf_counter() + _SPIN_SECONDS
        while not transfer.is_done:
            with self._lock:
                self._advance()
                self._require_health()
            if not transfer.is_sent and time.perf_counter() > patience:
                time.sleep(_NAP_SECONDS)
            elif not transfer.is_done:
                os.sched_yield()  # there may be more ranks than cores

    def _keep_going(self) -> None:
        while self._has_work.wait():
            time.sleep(_POLL_SECONDS)
            self._has_work.clear()
            with self._lock:
                self._advance()
                if self._transfers and not self._failure:
                    self._has_work.set()

    def _require_health(self) -> None:
        if failure := self._failure:
            raise RefcompError(failure.cause, failure.advice, failure.location)

    def _advance(self) -> None:
        """Arrays are sent in the order in which their collectives were started."""
        are_complete = self._mpi.Request.Testall
        for transfer in () if self._failure else list(self._transfers):
            try:
                if not transfer.is_sent:
                    if not are_complete(transfer.requests):
                        return
                    self._send(transfer)
                if are_complete(transfer.requests):
                    for finish in transfer.later:
                        finish()
                    self._transfers.remove(transfer)
                    transfer.is_done = True
            except RefcompError as error:
                self._failure = error
                return
            except BaseException as error:
                cause = f"On rank {self.rank}, {transfer.exchange.label} was cut short: {error!r}"
                self._failure = RefcompError(cause, "", transfer.exchange.location)
                if not isinstance(error, Exception):
                    raise
                return

    def _send(self, transfer: _Transfer) -> None:
        exchange = transfer.exchange
        if transfer.digests != exchange.digest * self.size:
            line = f", at {exchange.location}" if exchange.location else ""
            raise disagreement(self._data.allgather((exchange.terms, line)), exchange.location)
        if (plan := self._plans.get(exchange.digest)) is None:
            plan = senders(exchange, self._mpi, self._data)
            self._plans = {} if len(self._plans) > _MOST_PLANS else self._plans
            self._plans[exchange.digest] = plan
        given = transfer.sources, transfer.targets, transfer.later
        # With no arrays, the ranks were only to agree.
        transfer.requests = [send(*given) for send in plan] if transfer.sources else []
        transfer.is_sent = True

    def _leave(self) -> None:
        if os.getpid() == self._process and not self._mpi.Is_finalized():
            try:
                self.agree(LEAVING)
            except RefcompError as error:
                print(error, file=sys.stderr)
                faults.end_the_job(f"rank {self.rank} has ended out of step with the others")
