"""Chooses which loops run in SIMD lanes, by estimating the instructions that each choice takes.

On every path from the grid to a statement, at most one axis is vectorised. It need not be the
innermost: with a short inner loop it is better to give each lane its own turn of an outer one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from emitters.c.headers import is_vectorised
from refcomp.ir import ops
from refcomp.ir.types import short_name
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
    Running,
    Statement,
    Store,
    statements,
    symbols,
)
from refcomp.shapes.affine import Affine, Size, Symbol, terms

_HOT = 1 / 8  # a statement this much rarer than the commonest has no say in the lane count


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
    for axis in reversed(kernel.grid):
        lanes = _lanes(axis, kernel.body, (), vector_bytes)
        cost = points // axis.extent * _turns(lanes) * _cost(kernel.body, lanes)
        if cost < best.cost:
            best = Choice(cost, lanes)
    return best


def _without_lanes(body: Iterable[Statement], vector_bytes: int) -> Choice:
    """The best for a body whose enclosing loops are all scalar."""
    choice = Choice(0)
    for item in body:
        if not isinstance(item, Loop):
            choice.cost += _cost([item], None)
            continue
        inner = _without_lanes(item.body, vector_bytes)
        inner.cost = (inner.cost + len(item.folds)) * item.axis.extent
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
    full, rest = divmod(lanes.axis.extent, lanes.count)
    return full + 2 * bool(rest)  # partial loads and stores are slow


def _lanes(
    axis: Symbol, body: Iterable[Statement], folds: Iterable[Expr], vector_bytes: int
) -> Lanes:
    widths = [*_widths(body, axis, 1), *((1, _state_width(fold)) for fold in folds)]
    commonest = max((count for count, _ in widths), default=1)
    widest = max((width for count, width in widths if count >= _HOT * commonest), default=4)
    enough = 1 << (axis.extent - 1).bit_length()
    return Lanes(axis, max(min(vector_bytes // widest, enough), 2), 8 * widest)


def _widths(body: Iterable[Statement], axis: Symbol, count: int) -> Iterator[tuple[int, int]]:
    """How often each vector is computed, and the bytes of its elements."""
    for item in body:
        if isinstance(item, Loop):
            inside = count * item.axis.extent
            yield from _widths(item.body, axis, inside)
            yield from ((inside, _state_width(fold)) for fold in item.folds if axis in fold.free)
        elif isinstance(item, Store):
            yield count, item.buffer.dtype.itemsize
        elif axis in item.free:
            yield count, item.dtype.itemsize


def _state_width(fold: Expr) -> int:
    if isinstance(fold, ArgFold):
        return max(fold.operand.dtype.itemsize, 4 if fold.axes[0].extent < 2**31 else 8)
    return fold.dtype.itemsize


def _cost(body: Iterable[Statement], lanes: Lanes | None) -> float:
    total = 0.0
    for item in body:
        if isinstance(item, Loop):
            total += item.axis.extent * (_cost(item.body, lanes) + len(item.folds))
        elif isinstance(item, Indexed | Store):
            is_spread = lanes and stride(item.index, lanes.axis) not in (0, 1)
            total += 1.5 * lanes.count if lanes and is_spread else 1
        elif isinstance(item, Apply):
            by_lane = lanes and lanes.axis in item.free and _is_lane_by_lane(item)
            total += operation_cost(item.op) * (lanes.count if lanes and by_lane else 1)
        elif not isinstance(item, Const):
            total += 1
    return total


def _is_lane_by_lane(expr: Apply) -> bool:
    return isinstance(expr.op, ops.Ufunc) and not is_vectorised(
        expr.op.name, short_name(expr.dtype)
    )
