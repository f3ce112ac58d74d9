"""Judges programs of every kind in other processes, so that a crash or a hang is a finding too."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection, wait
from random import Random
from typing import NamedTuple

from conformance.fuzz import campaign, strategies
from conformance.fuzz.control.reduction import reduce
from conformance.fuzz.custom import extended
from conformance.fuzz.program import Finding, Program
from conformance.judge import Outcome, Verdict

KINDS = ("straight", "control", "transformed")
# A process then starts afresh, since Python and the cache keep something of every program.
PROGRAMS_PER_PROCESS = 500
# The slowest programs take a minute to compile on Triton.
HANG_SECONDS = 600


@dataclass(frozen=True)
class Settings:
    emitter: str
    mix: Mapping[str, float]  # how often each kind is drawn
    max_elements: int
    max_lines: int
    every_pass: bool = False
    shrink: bool = True
    extends: bool = False  # whether the programs get ops, state and the like


class Result(NamedTuple):
    kind: str
    program: Program
    finding: Finding | None  # None while it is being judged


def results(settings: Settings, seed: int, jobs: int) -> Generator[Result, None, None]:
    """Results without end. Closing the generator stops the processes."""
    seeds = (f"{seed}.{number}" for number in count())
    workers = [_Worker(settings, next(seeds)) for _ in range(jobs)]
    try:
        while True:
            wait([worker.pipe for worker in workers], timeout=1)
            for position, worker in enumerate(workers):
                if result := worker.poll():
                    yield result
                if worker.pipe.closed:
                    workers[position] = _Worker(settings, next(seeds))
    finally:
        for worker in workers:  # all at once, since one that holds a GPU takes seconds to die
            worker.process.kill()
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, settings: Settings, seed: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._emitter = settings.emitter
        self._cache = tempfile.TemporaryDirectory(
            prefix="refcomp-fuzz-", ignore_cleanup_errors=True
        )
        self.pipe, end = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(end, settings, seed, self._cache.name))
        self.process.start()
        end.close()
        self._running: Result | None = None
        self._heard = time.monotonic()

    def poll(self) -> Result | None:
        if not self.pipe.poll():
            is_hung = time.monotonic() - self._heard > HANG_SECONDS
            return self._lost(f"no answer in {HANG_SECONDS} s") if is_hung else None
        try:
            result: Result = self.pipe.recv()
        except EOFError:
            self.process.join()
            status = self.process.exitcode
            if status:
                return self._lost(f"the process ended with status {status}")
            self.stop()
            return None
        self._heard, self._running = time.monotonic(), None if result.finding else result
        return result if result.finding else None

    def _lost(self, why: str) -> Result:
        self.stop()
        if self._running is None:
            raise ChildProcessError(f"the fuzzer failed between programs: {why}")
        return self._running._replace(finding=Finding(self._emitter, Verdict(Outcome.CRASHED, why)))

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
        self._cache.cleanup()


def _work(pipe: Connection, settings: Settings, seed: str, cache: str) -> None:
    os.environ["REFCOMP_CACHE_DIR"] = cache
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which sums up

    def stream(kind: str) -> Iterator[tuple[Program, Finding]]:
        def final(program: Program) -> Program:
            return extended(program, kind, settings.emitter) if settings.extends else program

        def check(drawn: Program) -> Finding:
            pipe.send(Result(kind, program := final(drawn), None))
            return program.check(settings.emitter, settings.every_pass)

        return ((final(x), finding) for x, finding in _findings(kind, check, settings, seed))

    streams = {kind: stream(kind) for kind in settings.mix}
    for kind in Random(seed).choices([*streams], [*settings.mix.values()], k=PROGRAMS_PER_PROCESS):
        pipe.send(Result(kind, *next(streams[kind])))


def _findings(
    kind: str, check: Callable[[Program], Finding], settings: Settings, seed: str
) -> Iterator[tuple[Program, Finding]]:
    if kind == "straight":
        yield from campaign.fuzz(check, sys.maxsize, seed, settings.max_elements, settings.shrink)
    if kind == "control":
        strategy = strategies.control_programs(settings.max_elements, settings.max_lines)
    else:
        strategy = strategies.transformed_programs(settings.max_lines)
    for _, program in campaign.distinct(strategy, seed):
        finding = check(program)
        if settings.shrink and not finding.verdict.is_allowed:
            program, finding = reduce(check, program, finding, settings.max_lines)
        yield program, finding
