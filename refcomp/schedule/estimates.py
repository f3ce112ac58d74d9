"""What fusion needs to know of each value before it decides anything."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.passes.simplify import base_values
from refcomp.schedule.memory_order import reduced_axes
from refcomp.schedule.ownership import values_overwritten, values_read
from refcomp.schedule.target import Target
from refcomp.shapes.affine import Size, product
from refcomp.shapes.guesses import typical, typical_count

# Costs for one element, where an addition is 1. Storing a value and loading it back is a trip
# to memory, which on both targets takes about as long as ten additions.
STORE_COST, RELOAD_COST = 8, 3
_DIVISION_COST, FUNCTION_COST = 4, 16
_CHEAP = {np.add, np.subtract, np.multiply, np.negative, np.absolute, np.maximum, np.minimum}
_CHEAP |= {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift}
_CHEAP |= {np.floor, np.ceil, np.trunc, np.rint, np.copysign}
# Compile time grows faster than kernel size, and registers run out.
MAX_OPERATIONS = 300
# Coordinates, colours and the like: an axis this short is written out rather than looped over.
TINY_AXIS = 4
# Holding on to a bias costs less than storing what it is added to.
_SMALL_PARAMETER = 8192


def operation_cost(op: ops.Pointwise) -> int:
    if isinstance(op, ops.Erf):
        return FUNCTION_COST
    if not isinstance(op, ops.Ufunc):
        return 0 if isinstance(op, ops.Copy) else 1
    if op.ufunc in _CHEAP or op.ufunc.types[0].endswith("?"):
        return 1
    return _DIVISION_COST if op.ufunc in (np.divide, np.sqrt) else FUNCTION_COST


def elements(value: Value) -> int:
    return typical_count(value.shape)


class Estimates:
    """Each estimate supposes that the value, and all that it reads, is fused."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.required = must_be_stored(graph)  # with the reason for each
        self.cost: dict[Value, float] = {}  # of one element
        self.deadline: dict[Value, float] = {}  # the last position at which its memory is intact
        self.reduces: set[Value] = set()  # those with a reduction's loop in them
        self.unrolled: set[Node] = set()  # reductions that are better without a loop
        self._target = target
        self._overwritten: dict[Value, float] = {}
        for position, node in enumerate(graph.nodes):
            for value in values_overwritten(node):
                self._overwritten.setdefault(value, position)
        self._overwritten |= _given_up(graph)
        for node in graph.nodes:
            if node.results and not isinstance(node.op, ops.Control | ops.Bind):
                self._estimate(node)

    def _estimate(self, node: Node) -> None:
        result, cost, deadlines = node.result, 0.0, [math.inf]
        for operand in node.operands:
            if operand in self.required or operand not in self.cost:  # it is in memory
                cost += 1
                deadlines.append(self._overwritten.get(operand, math.inf))
                continue
            deadlines.append(self.deadline[operand])
            if elements(operand) < elements(result):  # reused, so hoisted or stored itself
                cost += min(self.cost[operand], 1)
                continue
            cost += self.cost[operand]
            if operand in self.reduces:
                self.reduces.add(result)
        match node.op:
            case ops.Pointwise():
                cost += operation_cost(node.op)
            case ops.Constant():
                cost = bool(result.shape)
            case ops.Reduce() | ops.ArgReduce():
                cost = self._reduction_cost(node, cost)
        self.cost[result], self.deadline[result] = min(cost, 1e9), min(deadlines)

    def _reduction_cost(self, node: Node, cost_of_operand: float) -> float:
        length: Size = product(node.operands[0].shape[axis] for axis in reduced_axes(node))
        cost = (cost_of_operand + 1) * typical(length)
        limit = self._target.unrolled_length if elements(node.result) > TINY_AXIS else TINY_AXIS
        is_short = isinstance(length, int) and length <= limit and cost <= MAX_OPERATIONS // 2
        if length == 1 or (is_short and isinstance(node.op, ops.Reduce)):
            self.unrolled.add(node)
        else:
            self.reduces.add(node.result)
        return cost


def _given_up(graph: Graph) -> dict[Value, int]:
    """For a gathered parameter, the first gather after its last use. Fused past that, a sum over
    the layers would hold all of them."""
    found: dict[Value, int] = {}
    gathers = [
        x for x in graph.nodes if isinstance(x.op, ops.Collective) and x.op.gathers_parameters
    ]
    if gathers:
        bases, later, is_gather = base_values(graph), len(graph.nodes), set(gathers)
        large = {x for node in gathers for x in node.results if elements(x) > _SMALL_PARAMETER}
        for position, node in reversed(list(enumerate(graph.nodes))):
            for value in large.intersection(bases.get(x, x) for x in values_read(node)):
                found.setdefault(value, later)
            later = position if node in is_gather else later
    return found


def must_be_stored(graph: Graph) -> dict[Value, str]:
    bases, reasons = base_values(graph), dict.fromkeys(graph.outputs, "it is a result")
    for node in graph.nodes:
        held: Sequence[Value] = ()
        match node.op:
            case ops.Update() | ops.Scatter():
                held, why = [node.operands[0], node.result], "it is written to"
            case ops.Matmul():
                held, why = [*node.operands, node.result], "a matrix product reads or gives it"
            case ops.Gather():
                held, why = node.operands[:1], "it is indexed by an array"
            case ops.Check() | ops.Raise() | ops.Commit() | ops.Bind():
                held, why = values_read(node), "the host program reads it"
            case ops.Call():
                held, why = node.operands, "Python is given it"
            case ops.Collective():
                held, why = node.operands, "it is sent"
            case ops.Attention():
                held, why = node.operands, "attention reads it"
            case ops.Control():
                held, why = node.operands, "a branch or a loop takes it"
            case ops.Hold():
                held, why = node.results, "it holds the pieces of a long reduction"
            case ops.Accumulate() | ops.AssociativeScan() | ops.Empty():
                held, why = node.results, f"it comes from {node.op.name}"
        for value in held:
            reasons.setdefault(bases.get(value, value), why)
    return reasons


def why_never_fused(node: Node) -> str | None:
    """For the partitioner: the reason why computing it again would take a kernel of its own."""
    if isinstance(node.op, ops.Pointwise | ops.View | ops.Gather | ops.Hook):
        return None
    if isinstance(node.op, ops.Reduce) and elements(node.operands[0]) <= TINY_AXIS * elements(
        node.result
    ):
        return None
    return f"it comes from {node.op.name}, which is not fused"
