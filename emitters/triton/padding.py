"""Whether padding a product pays on this GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable

from emitters.triton.target import BYTES_A_SECOND, LAUNCH_SECONDS, multiplications_a_second
from emitters.triton.tuning import cached_seconds, made_up, report, verdict_name
from refcomp.emitter import Module
from refcomp.ir.graph import Graph
from refcomp.runtime.cuda.array import DeviceArray
from refcomp.schedule.pad_products import Trial
from refcomp.shapes.affine import static

# Padding takes memory, and may leave gaps in a result, so it must cut the time to this share.
_CLEAR_GAIN = 0.9


def is_compute_bound(trial: Trial, allow_tf32: bool) -> bool:
    """Or nearly: unaligned, a product runs at a fraction of the rate that is taken here."""
    seconds = trial.multiplications / multiplications_a_second(trial.dtype, allow_tf32)
    moving = trial.elements * trial.dtype.itemsize / BYTES_A_SECOND
    return seconds > max(moving / 2, LAUNCH_SECONDS)


def pays(
    trial: Trial, allow_tf32: bool, emit: Callable[[Graph], Module], reports: list[str]
) -> bool:
    if not is_compute_bound(trial, allow_tf32):
        return False
    graphs = trial.plain, trial.padded
    forms = [([x.op.name for x in g.nodes], g.input_layouts, g.output_layouts) for g in graphs]
    name = verdict_name(repr((forms, trial.dtype, trial.plain.outputs[0].dtype, allow_tf32)))
    if not (seconds := cached_seconds(name, lambda: [_run(graph, emit) for graph in graphs])):
        return False
    plain, padded = seconds
    is_chosen = padded < _CLEAR_GAIN * plain
    reports.append(report(trial.plain.location, seconds, ["as it is", "padded"], is_chosen))
    return is_chosen


def _run(graph: Graph, emit: Callable[[Graph], Module]) -> Callable[[], object]:
    arrays = []
    for value, layout in zip(graph.inputs, graph.input_layouts):
        size = value.dtype.itemsize
        block = made_up(*static([layout.size * size]))
        shape, strides = static(layout.shape), static(layout.byte_strides(size))
        arrays.append(DeviceArray(block, block.pointer, shape, value.dtype, strides))
    return functools.partial(emit(graph).load().run, *arrays)
