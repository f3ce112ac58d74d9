"""Splits a long reduction into one over pieces and one over their results.

That gives threads work when there are few results. Down the columns of a large array, it also
turns a walk through every row into a stream through a few rows at a time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Op, Value, rewrite
from refcomp.ir.ops.reductions import must_keep_order
from refcomp.ir.steps import Reshape
from refcomp.ir.terms import Term
from refcomp.ir.types import FLOAT64, INT64
from refcomp.schedule.memory_order import Footing, MemoryOrder, reduced_axes
from refcomp.schedule.target import Target
from refcomp.shapes.affine import GREATEST, Size, is_static, maximum, product
from refcomp.shapes.guesses import largest_count, typical_count

# Narrower rows share cache lines, so walking down a column already streams.
_STREAMED_COLUMNS = 8


def split_reductions(graph: Graph, target: Target) -> Graph:
    """Afterwards each reduction is short or has many results, and none is `SquaredDeviations`."""
    usual = _Splitter(MemoryOrder(graph), target)
    eager = _Splitter(usual.orders, replace(target, parallel_pieces=GREATEST))
    split: dict[Op, Op] = {}
    softmax_sums = _softmax_sums(graph) if target.has_online_softmax else {}
    differences: dict[Value, tuple[Value, ...]] = {}
    read_twice = _read_twice(graph, softmax_sums) if target.splits_long_rows else set()

    def rule(builder: Builder, node: Node) -> Value | None:
        splitter = eager if read_twice.intersection(node.results) else usual
        if node.op == ops.Ufunc(np.subtract):
            differences[node.result] = node.operands
        if isinstance(node.op, ops.Control):
            splitter.catch_up(builder)
            inner = (splitter.orders.with_input_layouts(node, each) for each in node.op.subgraphs)
            # Only the top graph keeps its layouts, since a later pass may drop a block's inputs.
            done = (replace(split_reductions(each, target), input_layouts=()) for each in inner)
            split[node.op] = node.op.with_subgraphs(*done)
        if not isinstance(node.op, ops.Reduce | ops.ArgReduce | ops.SquaredDeviations):
            return None
        x, axes = Term(builder, node.operands[0]), reduced_axes(node)
        result = reduced(node, x, axes, splitter)
        # Fused into what follows, it would keep that from being spread over the pieces too.
        is_held = splitter is eager and splitter.piece_length(x, axes) == target.row_piece
        return (x.emit(ops.Hold(), result) if is_held else result).value

    def reduced(node: Node, x: Term, axes: tuple[int, ...], splitter: _Splitter) -> Term:
        if node.result in softmax_sums and splitter.piece_length(x, axes) == target.row_piece:
            scores, peak = (Term(x.builder, v) for v in differences[softmax_sums[node.result]])
            if total := splitter.sum_of_exponentials(scores, peak, axes):
                return total
        if isinstance(node.op, ops.Reduce):
            return splitter.reduce(x, node.op.combine, axes)
        if isinstance(node.op, ops.ArgReduce):
            return splitter.position(x, node.op)
        return splitter.squared_deviations(x, axes)

    graph = rewrite(graph, rule)
    nodes = (
        replace(n, op=split[n.op]) if isinstance(n.op, ops.Control) else n for n in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _read_twice(graph: Graph, softmax_sums: dict[Value, Value]) -> set[Value]:
    """The reductions of known length that take part in a softmax or a variance."""
    makers = {node.result: node for node in graph.nodes if len(node.results) == 1}
    rows = {makers[difference].operands[0] for difference in softmax_sums.values()}
    rows.update(x.operands[0] for x in makers.values() if isinstance(x.op, ops.SquaredDeviations))
    return {
        result
        for result, node in makers.items()
        if isinstance(node.op, ops.Reduce | ops.SquaredDeviations)
        and (node.operands[0] in rows or result in softmax_sums)
        and is_static(*(node.operands[0].shape[axis] for axis in node.op.axes))
    }


def _softmax_sums(graph: Graph) -> dict[Value, Value]:
    """For each `sum(exp(x - max(x)))` over the same axes, the difference."""
    makers = {node.result: node for node in graph.nodes if len(node.results) == 1}

    def operands(value: Value, op: Op) -> tuple[Value, ...]:
        return makers[value].operands if value in makers and makers[value].op == op else ()

    def is_peak(peak: Value, x: Value, axes: tuple[int, ...]) -> bool:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        if (1,) * (len(kept) - len(peak.shape)) + peak.shape != kept:
            return False
        while peak in makers and isinstance(view := makers[peak].op, ops.View):
            if not all(isinstance(step, Reshape) for step in view.steps):
                return False
            (peak,) = makers[peak].operands
        return operands(peak, ops.Reduce(np.maximum, axes)) == (x,)

    found = {}
    for node in makers.values():
        if isinstance(node.op, ops.Reduce) and node.op.combine is np.add:
            for difference in operands(node.operands[0], ops.Ufunc(np.exp)):
                pair = operands(difference, ops.Ufunc(np.subtract))
                if pair and is_peak(pair[1], pair[0], node.op.axes):
                    found[node.result] = difference
    return found


@dataclass(frozen=True)
class _Part:
    """A stretch of the array with one axis cut into `[pieces, length]`."""

    x: Term
    inner: tuple[int, ...]  # the axes within a piece
    outer: tuple[int, ...]  # the axes that are left to reduce, once those are gone
    start: Size

    def reduce(self, x: Term, combine: np.ufunc) -> Term:
        return x.emit(ops.Hold(), x.reduce(combine, self.inner))


@dataclass
class _Splitter:
    orders: MemoryOrder
    target: Target
    visited: int = 0

    def catch_up(self, builder: Builder) -> None:
        for node in builder.nodes[self.visited :]:
            self.orders.visit(node)
        self.visited = len(builder.nodes)

    def footing(self, x: Term) -> Footing:
        self.catch_up(x.builder)
        return self.orders[x.value]

    def parts(self, x: Term, axes: tuple[int, ...], has_totals: bool = True) -> list[_Part]:
        """The whole pieces and the remainder; nothing if the reduction is fine as it is."""
        if not (length := self.piece_length(x, axes, has_totals)):
            return []
        # From the fastest axis outwards: those that fit in a piece whole, and the one to cut.
        inner, *rest = [a for a in reversed(self.footing(x).layout.order) if a in axes]
        whole = []
        while isinstance(n := x.shape[inner], int) and length >= n:
            length //= n
            whole.append(inner)
            inner = rest.pop(0)
        if not is_static(n) and not is_static(*(x.shape[a] for a in rest)):
            whole.append(inner)  # the other symbolic axis gives the pieces
            outer = tuple(a - sum(w < a for w in whole) for a in sorted(rest))
            return [_Part(x, tuple(sorted(whole)), outer, 0)]
        within = tuple(sorted([inner + 1, *(a + (a > inner) for a in whole)]))
        outer = tuple(a - sum(w < a for w in whole) for a in sorted([inner, *rest]))
        parts = []
        # Were the start a plain multiple, an index into a repeated array could lose its loop. It
        # would then be loaded even where the remainder is empty, from beyond the end.
        for start, pieces, size in ((0, n // length, length), (n - n % length, 1, n % length)):
            if size:
                shape = (*x.shape[:inner], pieces, size, *x.shape[inner + 1 :])
                stretch = x.slice(inner, start, start + pieces * size)
                parts.append(_Part(stretch.reshape(shape), within, outer, start))
        return parts

    def piece_length(self, x: Term, axes: tuple[int, ...], has_totals: bool = True) -> int | None:
        """A symbolic length is taken to be as long as it can be."""
        target, footing, size = self.target, self.footing(x), largest_count(x.shape)
        length, row = largest_count(x.shape[axis] for axis in axes), list[Size]()
        for axis in reversed(footing.layout.order):
            if axis in axes and x.shape[axis] != 1:
                break
            row.append(x.shape[axis])
        columns = typical_count(row)
        is_streamed = (
            2 * footing.footprint > typical_count(x.shape) and size > target.serial_elements
        )
        if is_streamed and columns >= _STREAMED_COLUMNS and length >= 2 * target.column_piece:
            if has_totals and is_static(*row) and target.is_wide(columns * x.dtype.itemsize):
                return target.wide_piece if length >= 4 * target.wide_piece else None
            return target.column_piece
        results = typical_count(n for axis, n in enumerate(x.shape) if axis not in axes)
        if length >= 2 * target.row_piece and not target.is_parallel_enough(results, size):
            return target.row_piece
        return None

    def reduce(self, x: Term, combine: np.ufunc, axes: tuple[int, ...]) -> Term:
        if must_keep_order(combine, x.dtype):
            order = self.footing(x).layout.order
            kept = [axis for axis in range(len(x.shape)) if axis not in axes]
            in_line = x.transpose([*kept, *(axis for axis in order if axis in axes)])
            shape = [*in_line.shape[: len(kept)], _count(x, axes)]
            return in_line.reshape(shape).reduce(combine, [len(kept)])
        if not (parts := self.parts(x, axes)):
            return x.reduce(combine, axes)
        return self.across(parts, combine, [part.reduce(part.x, combine) for part in parts])

    def across(self, parts: list[_Part], combine: np.ufunc, partials: list[Term]) -> Term:
        outer = parts[0].outer
        first, *rest = (  # a symbolic length is split once, or there would be no end
            self.reduce(x, combine, outer)
            if is_static(_count(x, outer))
            else x.reduce(combine, outer)
            for x in partials
        )
        return first.call(combine, first, *rest) if rest else first

    def position(self, x: Term, op: ops.ArgReduce) -> Term:
        if not (parts := self.parts(x, (op.axis,), has_totals=False)):
            return x.emit(op, x)
        extremes = [part.reduce(part.x, op.combine) for part in parts]
        best = self.across(parts, op.combine, extremes).unsqueeze([op.axis])
        candidates = []
        for part, extreme in zip(parts, extremes):
            pieces, length = part.x.shape[op.axis : op.axis + 2]
            starts = x.emit(ops.Iota(pieces)) * length + part.start
            within = x.emit(ops.Hold(), x.emit(ops.ArgReduce(op.combine, op.axis + 1), part.x))
            found = within + starts.reshape((pieces, *[1] * (len(x.shape) - op.axis - 1)))
            wins = extreme.equals(best) | extreme.differs(extreme)
            candidates.append(wins.select(found, np.iinfo(INT64).max))
        return self.across(parts, np.minimum, candidates)

    def sum_of_exponentials(self, x: Term, peak: Term, axes: tuple[int, ...]) -> Term | None:
        """Each piece is shifted by its own maximum, so it need not wait for that of the whole."""
        if not (parts := self.parts(x, axes)):
            return None
        peak = peak.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])
        totals = []
        for part in parts:
            own = part.reduce(part.x, np.maximum)
            shift = own.equals(-np.inf).select(0, own)  # a masked piece adds 0, and not NaN
            total = part.reduce((part.x - shift.unsqueeze(part.inner)).call(np.exp), np.add)
            # An error in this factor is one in the whole piece, and would not average out.
            gap = own.astype(FLOAT64) - peak.astype(FLOAT64).unsqueeze(part.outer)
            totals.append(total.astype(FLOAT64) * gap.call(np.exp))
        return self.across(parts, np.add, totals).astype(x.dtype)

    def squared_deviations(self, x: Term, axes: tuple[int, ...]) -> Term:
        """With `d = x - c` and `e = c - m`, `sum((x - m)**2)` is `sum(d*d) + e*(2*sum(d) + n*e)`.

        Each piece takes its own mean as `c`, so it is read from memory once and nothing cancels.
        """
        if not (parts := self.parts(x, axes)):
            deviations = x - _mean(x, axes).unsqueeze(axes)
            return (deviations * deviations).reduce(np.add, axes)
        moments: list[tuple[Size, Term, Term, Term]] = []
        for part in parts:
            centre = x.emit(ops.Hold(), _mean(part.x, part.inner))
            deviations = part.x - centre.unsqueeze(part.inner)
            first, second = (part.reduce(t, np.add) for t in (deviations, deviations * deviations))
            centre, first, second = (t.astype(FLOAT64) for t in (centre, first, second))
            moments.append((_count(part.x, part.inner), centre, first, second))
        # Where a piece overflows, the answer is infinity, which must not meet its negative.
        moments = [(n, c, (abs(d) < np.inf).select(d, 0), dd) for n, c, d, dd in moments]
        totals = [centre * count + first for count, centre, first, _ in moments]
        mean = (self.across(parts, np.add, totals) / _count(x, axes)).unsqueeze(parts[0].outer)
        squares = [
            second.equals(np.inf).select(
                second, second + (centre - mean) * (2 * first + (centre - mean) * count)
            )
            for count, centre, first, second in moments
        ]
        result = self.across(parts, np.add, squares)
        return result.call(np.maximum, result, 0).astype(x.dtype)


def _count(x: Term, axes: tuple[int, ...]) -> Size:
    return product(x.shape[axis] for axis in axes)


def _mean(x: Term, axes: tuple[int, ...]) -> Term:
    return x.reduce(np.add, axes) / maximum(_count(x, axes), 1)  # a remainder may be empty
