"""The oracle again, as a walk that can be watched, and whose roundings can be disturbed."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value, map_sizes
from refcomp.ir.types import Array
from refcomp.runtime.arrays import host_allocator
from refcomp.shapes.affine import Variable, evaluate


class Walk:
    """One run of a graph. A subclass overrides `evaluate` or `enter`."""

    def __init__(self) -> None:
        self.known: dict[Variable, int] = {}
        self.turns: Counter[Node] = Counter()

    def run(self, graph: Graph, *inputs: Any) -> list[Array]:
        with np.errstate(all="ignore"):
            given = [np.asarray(x, value.dtype) for value, x in zip(graph.inputs, inputs)]
            outputs = self.walk(graph, given)
        layouts = map(self._with_numbers, graph.output_layouts)
        results = [host_allocator(x.dtype, layout)() for x, layout in zip(outputs, layouts)]
        for result, x in zip(results, outputs):
            result[...] = x
        return results

    def _with_numbers(self, x: Any) -> Any:
        return map_sizes(x, lambda size: evaluate(size, self.known)) if self.known else x

    def walk(self, graph: Graph, inputs: Sequence[Any]) -> list[Array]:
        arrays: dict[Value, Array] = {}

        def define(values: Sequence[Value], given: Sequence[Any]) -> None:
            arrays.update(zip(values, map(np.asarray, given)))
            self.known.update({x.variable: int(arrays[x]) for x in values if x.variable})

        define(graph.inputs, inputs)
        last_use = {x: node for node in graph.nodes for x in node.operands}
        for node in graph.nodes:
            op = self._with_numbers(node.op)
            define(node.results, self.evaluate(node, op, [arrays[x] for x in node.operands]))
            for x in set(node.operands).difference(graph.outputs):
                if last_use[x] is node:
                    del arrays[x]
        return [np.array(arrays[output]) for output in graph.outputs]

    def evaluate(self, node: Node, op: Any, operands: list[Array]) -> list[Any]:
        if isinstance(op, ops.Cond):
            return self.enter(node, op.if_true if operands[0] else op.if_false, operands[1:])
        if isinstance(op, ops.Checkpoint):
            return self.enter(node, op.body, operands)
        if isinstance(op, ops.Opaque):
            return list(op.evaluate(*operands))
        if not isinstance(op, ops.Loop):
            return [op.evaluate(*operands)]
        carries, others = list(map(np.array, operands[: op.carries])), operands[op.carries :]
        start, stop = (None if n is None else evaluate(n, self.known) for n in (op.start, op.stop))
        for index in itertools.count(start or 0) if stop is None else range(start or 0, stop):
            goes_on, *carries = self.enter(node, op.body, [np.int64(index), *carries, *others])
            if not goes_on:
                break
        return carries

    def enter(self, node: Node, graph: Graph, inputs: list[Any]) -> list[Array]:
        self.turns[node] += 1
        return self.walk(graph, inputs)
