"""The oracle: walks a graph of any stage, and lets NumPy evaluate each node.

It shares nothing with the schedule, so that it can judge the emitters that use it.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from refcomp.emitter import Executable, Module, Options
from refcomp.ir.graph import Graph, Value
from refcomp.ir.ops.effects import noted
from refcomp.runtime.arrays import host_allocator

DEVICES = ("cpu",)


def emit(graph: Graph, options: Options) -> Module:
    return Module(lambda: Executable(functools.partial(run, graph)), str(graph))


def run(graph: Graph, *inputs: Any) -> list[Any]:
    arrays = {value: np.asarray(x, value.dtype) for value, x in zip(graph.inputs, inputs)}
    last_use = {value: node for node in graph.nodes for value in node.operands}
    for output in graph.outputs:
        last_use.pop(output, None)

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            operands = [arrays[operand] for operand in node.operands]
            try:
                result = node.op.evaluate(*operands)
            except Exception as error:
                noted(error, node.location)
                raise
            if node.results:
                arrays[node.result] = np.asarray(result)
            for operand in set(node.operands):
                if last_use.get(operand) is node:
                    del arrays[operand]

    def laid_out(output: Value, layout: Any) -> Any:
        result = host_allocator(output.dtype, layout)()
        result[...] = arrays[output]
        return result

    return list(map(laid_out, graph.outputs, graph.output_layouts))
