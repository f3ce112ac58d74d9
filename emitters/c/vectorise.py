"""Chooses which loops run in SIMD lanes, by estimating the instructions that each choice takes.

On every path from the grid to a statement, at most one axis is vectorised. It need not be the
innermost: with a short inner loop it is better to give each lane its own turn of an outer one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from emitters.c.headers import is_vectorised
from emitters.c.sizes import most_turns
from refcomp.ir import ops
from refcomp.schedule.estimates import operation_cost
from refcomp.schedule.fusion import trips
from refcomp.schedule.loops import (
    Apply,
    ArgFold,
    Const,
    Expr,
    Indexed,
    Kernel,
    Loop,
    Recurrence,
    Running,
    Statement,
    Store,
    statements,
    symbols,
    walk,
)
from refcomp.shapes.affine import Affine, Size, Symbol, is_static, product, terms
from refcomp.shapes.guesses import typical

_HOT = 1 / 8  # a statement this much rarer than the commonest has no say in the lane count
_LATENCY = 6  # instructions that could have run while one waits for the one before it


@dataclass(frozen=True)
class Lanes:
    axis: Symbol
    count: int
    bits: int  # of the widest element in the hot statements, and so of a mask's lanes


@dataclass
class Choice:
    cost: float
    grid: Lanes | None = None
    loops: dict[int, Lanes] = field(default_factory=dict)  # by the loop's id


def stride(index: Size, axis: Symbol) -> int | None:
    """How far `index` moves for one step of `axis`; None if that is not a constant."""
    step = dict(terms(index)).get(axis, 0)
    return None if axis in symbols(index - Affine.of(axis) * step) else step


def choose(kernel: Kernel, vector_bytes: int) -> Choice:
    points = trips(kernel.grid)
    best = _without_lanes(kernel.body, vector_bytes)
    best.cost *= points
    for axis in kernel.grid[-1:] if kernel.is_epilogue else reversed(kernel.grid):
        lanes = _lanes(axis, kernel.body, (), vector_bytes)
        cost = points // typical(axis.extent) * _turns(lanes) * _cost(kernel.body, lanes)
        if cost < best.cost:
            best = Choice(cost, lanes)
    return best


def work(kernel: Kernel, choice: Choice) -> Size:
    """The estimated instructions of the whole kernel, in terms of its variables."""
    loops = [item.axis for item in statements(kernel.body) if isinstance(item, Loop)]
    if is_static(*(axis.extent for axis in (*kernel.grid, *loops))):
        return math.ceil(choice.cost)

    def turns(axis: Symbol, lanes: Lanes | None) -> Size:
        return axis.extent // lanes.count + 1 if lanes and lanes.axis == axis else axis.extent

    def of(body: Sequence[Statement], lanes: Lanes | None) -> Size:
        total: Size = math.ceil(_cost([x for x in body if not isinstance(x, Loop)], lanes))
        for loop in (item for item in body if isinstance(item, Loop)):
            inner = choice.loops.get(id(loop), lanes)
            total += turns(loop.axis, inner) * (of(loop.body, inner) + len(loop.folds))
        return total

    return product(turns(axis, choice.grid) for axis in kernel.grid) * of(kernel.body, choice.grid)


def _without_lanes(body: Iterable[Statement], vector_bytes: int) -> Choice:
    """The best for a body whose enclosing loops are all scalar."""
    choice = Choice(0)
    for item in body:
        if not isinstance(item, Loop):
            choice.cost += _cost([item], None)
            continue
        inner = _without_lanes(item.body, vector_bytes)
        inner.cost = (inner.cost + len(item.folds)) * typical(item.axis.extent)
        is_sequential = any(
            isinstance(s, Running) and s.axis == item.axis for s in statements(item.body)
        )
        if not item.ordered and not is_sequential:
            lanes = _lanes(item.axis, item.body, item.folds, vector_bytes)
            across = sum(
                3 * lanes.count if isinstance(f, ArgFold) else lanes.count for f in item.folds
            )
            cost = _turns(lanes) * (_cost(item.body, lanes) + len(item.folds)) + across
            if cost < inner.cost:
                inner = Choice(cost, loops={id(item): lanes})
        choice.cost += inner.cost
        choice.loops |= inner.loops
    return choice


def _turns(lanes: Lanes) -> float:
    full, rest = divmod(typical(lanes.axis.extent), lanes.count)
    return full + 2 * bool(rest)  # partial loads and stores are slow


def _lanes(
    axis: Symbol, body: Iterable[Statement], folds: Iterable[Expr], vector_bytes: int
) -> Lanes:
    widths = [*_widths(body, axis, 1), *((1, _state_width(fold)) for fold in folds)]
    commonest = max((count for count, _ in widths), default=1)
    widest = max((width for count, width in widths if count >= _HOT * commonest), default=4)
    enough = 1 << (most_turns(axis) - 1).bit_length()
    return Lanes(axis, max(min(vector_bytes // widest, enough), 2), 8 * widest)


def _widths(body: Iterable[Statement], axis: Symbol, count: int) -> Iterator[tuple[int, int]]:
    """How often each vector is computed, and the bytes of its elements."""
    for item in body:
        if isinstance(item, Loop):
            inside = count * typical(item.axis.extent)
            yield from _widths(item.body, axis, inside)
            yield from ((inside, _state_width(fold)) for fold in item.folds if axis in fold.free)
        elif isinstance(item, Store):
            yield count, item.buffer.dtype.itemsize
        elif axis in item.free:
            yield count, item.dtype.itemsize


def _state_width(fold: Expr) -> int:
    if isinstance(fold, ArgFold):
        return max(fold.operand.dtype.itemsize, 4 if most_turns(fold.axes[0]) < 2**31 else 8)
    return fold.dtype.itemsize


def _cost(body: Iterable[Statement], lanes: Lanes | None) -> float:
    total = 0.0
    for item in body:
        if isinstance(item, Loop):
            total += typical(item.axis.extent) * (_cost(item.body, lanes) + len(item.folds))
        elif isinstance(item, Indexed | Store):
            is_spread = lanes and stride(item.index, lanes.axis) not in (0, 1)
            total += 1.5 * lanes.count if lanes and is_spread else 1
        elif isinstance(item, Apply):
            by_lane = lanes and lanes.axis in item.free and _is_lane_by_lane(item)
            total += operation_cost(item.op) * (lanes.count if lanes and by_lane else 1)
        elif isinstance(item, Running):
            total += _LATENCY if item.dtype.kind == "f" else 1
        elif isinstance(item, Recurrence):
            total += _recurrence_cost(item, lanes)
        elif not isinstance(item, Const):
            total += 1
    return total


def _recurrence_cost(expr: Recurrence, lanes: Lanes | None) -> float:
    steps = [step for step in walk(expr.steps) if isinstance(step, Apply)]
    vector = lanes.count if lanes and lanes.axis in expr.free else 1
    once = sum(operation_cost(x.op) * (vector if _is_lane_by_lane(x) else 1) for x in steps)
    levels = lanes.count.bit_length() - 1 if lanes and lanes.axis == expr.axis else 0
    return once * _LATENCY + levels * (once + 2 * len(expr.operands))


def _is_lane_by_lane(expr: Apply) -> bool:
    return isinstance(expr.op, ops.Ufunc) and not is_vectorised(expr.op.name)
