"""Settles how each step runs, by timing the ways that are open. Verdicts go in the disk cache."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from emitters.triton.candidates import Way, ways_to_run
from emitters.triton.compiler import triton_version
from emitters.triton.launches import LibraryProduct, Setting, problem_of, write_launches
from emitters.triton.loading import Loader
from emitters.triton.machines import Machine
from emitters.triton.sizes import indexed
from emitters.triton.variants import Grid
from refcomp.errors import Location
from refcomp.runtime import cache
from refcomp.runtime.cuda import cublas
from refcomp.runtime.cuda.driver import gpu
from refcomp.runtime.cuda.memory import Block, OutOfMemory
from refcomp.runtime.cuda.timing import seconds_of
from refcomp.runtime.executor import Routine, operands
from refcomp.schedule.loops import Buffer, Load, Role, Store
from refcomp.schedule.program import Launch, Product, Program, Series, Step, all_steps, map_blocks
from refcomp.shapes.affine import bounds, constant_part, static

# The default stays unless another way takes less than this share of its time.
_CLEAR_GAIN = 0.98
# As any float type, a run of these bytes is an ordinary number. Zeros would draw less power.
_FILLING = 0x3C


def settled(
    program: Program, setting: Setting, autotunes: bool, machine: Machine | None
) -> tuple[Program, list[str]]:
    """The program with the best way for each step, and what was measured.

    Without a CUDA machine to time them on, each step gets its default.
    """
    steered = {
        id(x) for s in all_steps(program.steps) if isinstance(s, Series) for x in all_steps([s])
    }
    ways = {
        id(step): ways_to_run(
            step, setting, autotunes and bool(machine), bool(machine), id(step) in steered
        )
        for step in all_steps(program.steps)
        if isinstance(step, Launch | Product)
    }
    contests = {key: _Contest(each, setting) for key, each in ways.items() if len(each) > 1}
    best = {key: each[0] for key, each in ways.items()}
    if contests and machine:
        loader = Loader(machine, setting)
        undecided = [x for x in contests.values() if len(x.ways) > 1 and not cache.holds(x.name)]
        entries = [pair for x in undecided for way in x.ways for pair in zip(way, x.written(way))]
        loader.routines([step for step, _ in entries], [work for _, work in entries])  # in parallel
        best |= {key: contest.winner(loader) for key, contest in contests.items()}

    def chosen(block: Iterable[Step]) -> Iterator[Step]:
        for step in block:
            yield from best[id(step)] if id(step) in best else [map_blocks(step, chosen)]

    reports = dict.fromkeys(filter(None, (contest.report for contest in contests.values())))
    return replace(program, steps=tuple(chosen(program.steps))), list(reports)


def cached_seconds(
    name: str, make: Callable[[], Sequence[Callable[[], object]]]
) -> list[float] | None:
    """The time of each run that `make` gives. None if there is no memory to try them in."""
    try:
        entry = cache.fetch(name, lambda: json.dumps(seconds_of(make())).encode())
    except OutOfMemory:
        return None
    return list(json.loads(entry.content))


def report(at: Location, seconds: Sequence[float], labels: Sequence[str], chosen: int) -> str:
    lines = (
        f"    {1e6 * time:8.1f} µs  {label}{'  (chosen)' * (k == chosen)}"
        for k, (time, label) in enumerate(zip(seconds, labels))
    )
    return "\n".join([f"{at}:", *lines])


def verdict_name(*parts: str) -> str:
    has_cublas = repr(cublas.is_wanted())
    return cache.key(gpu().name, triton_version(), has_cublas, *parts) + ".times"


def made_up(nbytes: int) -> Block:
    block, device = Block(nbytes), gpu()
    if nbytes:
        device.call("cuMemsetD8Async", block.pointer, _FILLING, nbytes, device.stream)
    return block


class _Contest:
    def __init__(self, ways: Sequence[Way], setting: Setting) -> None:
        self._setting, self.report = setting, ""
        self.written = functools.cache(functools.partial(write_launches, setting=setting))
        distinct: dict[str, Way] = {}
        for way in ways:
            distinct.setdefault(self._text(way), way)
        self.ways, self.name = list(distinct.values()), verdict_name(*distinct)

    def winner(self, loader: Loader) -> Way:
        if len(self.ways) == 1:
            return self.ways[0]
        if not (seconds := cached_seconds(self.name, functools.partial(self._runs, loader))):
            return self.ways[0]
        best = seconds.index(min(seconds)) if min(seconds) < _CLEAR_GAIN * seconds[0] else 0
        labels = [self._label(way) for way in self.ways]
        self.report = report(self.ways[0][0].location, seconds, labels, best)
        return self.ways[best]

    def _text(self, way: Way) -> str:
        return "".join(
            repr(problem_of(step, self._setting) if isinstance(step, LibraryProduct) else work)
            for step, work in zip(way, self.written(way))
        )

    def _label(self, way: Way) -> str:
        return ", then ".join(
            "cuBLAS" if isinstance(step, LibraryProduct) else _launch_label(work)
            for step, work in zip(way, self.written(way))
        )

    def _runs(self, loader: Loader) -> list[Callable[[], object]]:
        spans: dict[Buffer, list[int]] = {}
        for buffer, ends in _reaches(self.ways[0]):
            spans.setdefault(buffer, [0]).extend(end * buffer.dtype.itemsize for end in ends)
        # Whole lines before the start, so that each address is aligned as the real one will be.
        before = {buffer: -min(ends) + min(ends) % 256 for buffer, ends in spans.items()}
        blocks = {buffer: made_up(before[buffer] + max(ends)) for buffer, ends in spans.items()}

        def run(calls: Sequence[tuple[Routine, list[int]]], keeps_alive: object = blocks) -> None:
            for routine, arguments in calls:
                routine(*arguments)

        def arguments(step: Launch | Product) -> list[int]:
            return [
                1
                if x.role is Role.SCALAR
                else blocks[x].pointer + before[x] + constant_part(at) * x.dtype.itemsize
                for x, at in operands(step)
            ]

        each = (
            zip(loader.routines(way, self.written(way)), map(arguments, way)) for way in self.ways
        )
        return [functools.partial(run, list(calls)) for calls in each]


def _launch_label(work: object) -> str:
    assert isinstance(work, Grid)
    kernel = work.kernel
    stages = f", {kernel.num_stages} stages" * (kernel.num_stages > 1)
    return f"{kernel.name} on {work.programs} programs of {kernel.num_warps} warps{stages}"


def _reaches(steps: Iterable[Launch | Product]) -> Iterator[tuple[Buffer, Sequence[int]]]:
    """The first element that an access can touch, and one past the last."""
    for step in steps:
        if isinstance(step, Product):
            for place in (step.a, step.b, step.c):
                offset = place.layout.offset
                yield (
                    place.buffer,
                    static(end - offset + constant_part(offset) for end in place.layout.span),
                )
            yield from _reaches([step.epilogue] if step.epilogue else [])
            continue
        behind = dict(zip(step.kernel.parameters, step.arguments))
        for access in (x for x in indexed(step.kernel) if isinstance(x, Load | Store)):
            buffer, offset = behind[access.buffer]
            low, high = bounds(access.index + constant_part(offset))
            yield buffer, (low, high + 1)
