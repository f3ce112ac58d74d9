"""The oracle: walks a graph of any stage, and lets NumPy evaluate each node.

It shares nothing with the schedule, so that it can judge the emitters that use it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import count
from typing import Any, TypeVar

import numpy as np

from refcomp.emitter import Executable, Module, Options
from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value, map_sizes
from refcomp.ir.ops.effects import noted
from refcomp.runtime.arrays import host_allocator
from refcomp.shapes.affine import Variable, evaluate

T = TypeVar("T")

DEVICES = ("cpu",)
DYNAMIC = COMPLEX = True


def emit(graph: Graph, options: Options) -> Module:
    return Module(lambda: Executable(functools.partial(run, graph)), str(graph))


def run(graph: Graph, *inputs: Any) -> list[Any]:
    known: dict[Variable, int] = {}
    with np.errstate(all="ignore"):
        arrays = _walk(graph, [np.asarray(x, v.dtype) for v, x in zip(graph.inputs, inputs)], known)
    results = []
    for array, layout in zip(arrays, graph.output_layouts):
        results.append(host_allocator(array.dtype, _with_numbers(layout, known))())
        results[-1][...] = array
    return results


def _with_numbers(x: T, known: dict[Variable, int]) -> T:
    return map_sizes(x, lambda size: evaluate(size, known)) if known else x


def _walk(graph: Graph, inputs: Sequence[Any], known: dict[Variable, int]) -> list[Any]:
    """The outputs. `known` takes in the variables as they are defined."""
    arrays: dict[Value, Any] = {}

    def define(values: Sequence[Value], given: Sequence[Any]) -> None:
        arrays.update(zip(values, map(np.asarray, given)))
        known.update({value.variable: int(arrays[value]) for value in values if value.variable})

    define(graph.inputs, inputs)
    last_use = {value: node for node in graph.nodes for value in node.operands}
    for output in graph.outputs:
        last_use.pop(output, None)
    for node in graph.nodes:
        define(node.results, _evaluate(node, [arrays[x] for x in node.operands], known))
        for operand in set(node.operands).difference(graph.inputs):
            if last_use.get(operand) is node:
                del arrays[operand]
    return [arrays[output] for output in graph.outputs]


def _evaluate(node: Node, operands: list[Any], known: dict[Variable, int]) -> list[Any]:
    op = _with_numbers(node.op, known)
    # What crosses is copied, since the memory that it shows may be written later.
    if isinstance(op, ops.Cond):
        branch = op.if_true if operands[0] else op.if_false
        return list(map(np.array, _walk(branch, operands[1:], known)))
    if isinstance(op, ops.Checkpoint):
        return list(map(np.array, _walk(op.body, operands, known)))
    if isinstance(op, ops.Opaque):
        return list(op.evaluate(*operands))
    if isinstance(op, ops.Loop):
        carries, others = list(map(np.array, operands[: op.carries])), operands[op.carries :]
        start = evaluate(op.start, known)
        for index in count(start) if op.stop is None else range(start, evaluate(op.stop, known)):
            given = [np.int64(index), *carries, *others]
            goes_on, *carries = map(np.array, _walk(op.body, given, known))
            if not goes_on:
                break
        return carries
    try:
        return [op.evaluate(*operands)]
    except Exception as error:
        noted(error, node.location)
        raise
