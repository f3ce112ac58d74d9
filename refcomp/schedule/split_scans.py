"""Splits a long scan into pieces that run side by side, and one short scan of their totals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, map_subgraphs, rewrite
from refcomp.ir.ops.reductions import must_keep_order
from refcomp.ir.steps import Slice
from refcomp.ir.terms import Term
from refcomp.schedule.target import Target
from refcomp.shapes.affine import is_static
from refcomp.shapes.guesses import largest_count, typical_count

Scan = ops.Accumulate | ops.AssociativeScan

# So many neighbouring columns make one piece of work.
_COLUMNS_TOGETHER = 32


def split_scans(graph: Graph, target: Target) -> Graph:
    """Afterwards a scan is short, or has many lines, or has to keep its order."""

    def rule(builder: Builder, node: Node) -> Value | None:
        op, parts = node.op, [Term(builder, operand) for operand in node.operands]
        if not isinstance(op, Scan) or not _piece_length(op, parts[0], target):
            return None
        if isinstance(op, ops.Accumulate):
            return _scanned(op, parts, target)[0].value
        if not op.reverse:
            return _scanned(op, parts, target)[op.output].value
        flipped = [_flipped(part, op.axis) for part in parts]
        return _flipped(
            _scanned(replace(op, reverse=False), flipped, target)[op.output], op.axis
        ).value

    return rewrite(map_subgraphs(graph, lambda inner: split_scans(inner, target)), rule)


def _piece_length(op: Scan, x: Term, target: Target) -> int | None:
    """A symbolic length is taken to be as long as it can be."""
    if isinstance(op, ops.Accumulate) and must_keep_order(op.combine, x.dtype):
        return None
    columns = typical_count(x.shape[op.axis + 1 :])
    together = min(columns, _COLUMNS_TOGETHER)
    pieces = typical_count(x.shape[: op.axis]) * -(-columns // max(together, 1))
    if not pieces or 2 * pieces >= target.parallel_pieces:
        return None
    is_long = largest_count([x.shape[op.axis]]) * together > 4 * target.serial_elements
    return 1 << (target.row_piece // together).bit_length() - 1 if is_long else None


def _scanned(op: Scan, parts: Sequence[Term], target: Target) -> list[Term]:
    x, axis = parts[0], op.axis
    if not (length := _piece_length(op, x, target)):
        return _plain(op, parts, axis)
    n, (before, after) = x.shape[axis], (x.shape[:axis], x.shape[axis + 1 :])
    count = (n + length - 1) // length
    if count * length != n:  # the last piece is filled up with its last element
        places = x.emit(ops.Iota(count * length))
        parts = [_taken(part, axis, places.call(np.minimum, places, n - 1)) for part in parts]
    local = _plain(op, [part.reshape((*before, count, length, *after)) for part in parts], axis + 1)
    totals = [
        y.slice(axis + 1, length - 1, length).reshape((*before, count, *after)) for y in local
    ]
    # A symbolic length is split once, or there would be no end.
    ends = _scanned(op, totals, target) if is_static(count) else _plain(op, totals, axis)
    joined = _combined(op, [_shifted(end, axis).unsqueeze([axis + 1]) for end in ends], local)
    is_first = x.emit(ops.Iota(count)).equals(0).reshape((count, 1, *[1] * len(after)))
    results = (is_first.select(own, both) for own, both in zip(local, joined))
    return [y.reshape((*before, count * length, *after)).slice(axis, 0, n) for y in results]


def _plain(op: Scan, parts: Sequence[Term], axis: int) -> list[Term]:
    if isinstance(op, ops.Accumulate):
        return [parts[0].emit(replace(op, axis=axis), *parts)]
    return [parts[0].emit(replace(op, axis=axis, output=k), *parts) for k in range(len(parts))]


def _combined(op: Scan, earlier: Sequence[Term], later: Sequence[Term]) -> list[Term]:
    if isinstance(op, ops.Accumulate):
        return [later[0].call(op.combine, *earlier, *later)]
    known = dict(zip(op.combine.inputs, [*earlier, *later]))
    for node in op.combine.nodes:
        known[node.result] = later[0].emit(node.op, *(known[x] for x in node.operands))
    return [known[output] for output in op.combine.outputs]


def _shifted(x: Term, axis: int) -> Term:
    """One place later, after any value. It has memory even if `x` is empty."""
    n = x.shape[axis]
    longer = (*x.shape[:axis], n + 1, *x.shape[axis + 1 :])
    update = ops.Update((Slice.along(longer, axis, 1, n + 1),))
    return x.emit(update, x.emit(ops.Empty(x.dtype, longer)), x).slice(axis, 0, n)


def _taken(x: Term, axis: int, places: Term) -> Term:
    order = [axis, *(a for a in range(len(x.shape)) if a != axis)]
    return x.emit(ops.Gather(), x.transpose(order), places).transpose(np.argsort(order).tolist())


def _flipped(x: Term, axis: int) -> Term:
    starts = tuple(n - 1 if a == axis else 0 for a, n in enumerate(x.shape))
    return x.view(Slice(x.shape, starts, tuple(-1 if a == axis else 1 for a in range(len(starts)))))
