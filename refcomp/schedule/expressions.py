"""Builds and rebuilds expressions, so that equal ones are the same object."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refcomp.ir import ops
from refcomp.ir.ops.elementwise import COMPARISONS
from refcomp.ir.types import INT32, INT64
from refcomp.schedule.loops import (
    Apply,
    Buffer,
    Const,
    Expr,
    Fold,
    Indirect,
    Load,
    Position,
    Recurrence,
    Running,
    Store,
    needed_by,
)
from refcomp.shapes.affine import Affine, Atom, Size, Symbol, bounds, substitute

E = TypeVar("E", bound=Expr)
_NOT_MEANING = {"name", "location", "free", "serial"}


class Expressions:
    def __init__(self) -> None:
        self._table: dict[tuple[Any, ...], Any] = {}
        self._fields: dict[type, list[str]] = {}

    def unique(self, expr: E) -> E:
        cls = type(expr)
        if cls not in self._fields:
            self._fields[cls] = [
                f.name for f in dataclasses.fields(cls) if f.name not in _NOT_MEANING
            ]
        if isinstance(expr, Const):
            key: tuple[Any, ...] = (expr.dtype, expr.value.tobytes())
        else:
            key = (cls, *(getattr(expr, name) for name in self._fields[cls]))
        found: E = self._table.setdefault(key, expr)
        return found

    def const(self, value: Any) -> Expr:
        return self.unique(Const(value, dtype=value.dtype))

    def position(self, index: Size) -> Expr:
        if isinstance(index, int):
            return self.const(np.int64(index))
        return self.unique(Position(index, dtype=INT64))

    def apply(self, op: ops.Pointwise, *operands: Expr) -> Expr:
        if isinstance(op, ops.Copy):
            return operands[0]
        if any(isinstance(operand, Position) for operand in operands):
            if (folded := self._index_arithmetic(op, operands)) is not None:
                return self.position(folded)
            operands = self._narrowed(op, operands)
        dtype = op.result_dtype(*(operand.dtype for operand in operands))
        return (
            operands[0]
            if op == ops.Cast(operands[0].dtype)
            else self.unique(Apply(op, operands, dtype=dtype))
        )

    def _index_arithmetic(self, op: ops.Pointwise, operands: Sequence[Expr]) -> Size | None:
        """Sums and multiples of positions are positions, so `a[np.arange(n) + 1]` stays affine."""
        if not isinstance(op, ops.Ufunc) or len(indices := _as_indices(operands, 2**62)) != 2:
            return None
        a, b = indices
        if op.ufunc in (np.add, np.subtract):
            return a + b * (1 if op.ufunc is np.add else -1)
        if op.ufunc is np.multiply and (isinstance(a, int) or isinstance(b, int)):
            return a * b if max(map(abs, bounds(a * b))) < 2**62 else None
        return None

    def _narrowed(self, op: ops.Pointwise, operands: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """Compare and convert positions in 32 bits, where vectors have twice the lanes."""
        can_narrow = isinstance(op, ops.Cast) or (
            isinstance(op, ops.Ufunc) and op.ufunc in COMPARISONS
        )
        if not can_narrow or not (indices := _as_indices(operands, 2**31)):
            return operands
        return tuple(
            self.const(np.int32(i)) if isinstance(i, int) else self.unique(Position(i, dtype=INT32))
            for i in indices
        )

    def rebuild(
        self,
        stores: Sequence[Store],
        replaced: Mapping[Expr, Expr] | None = None,
        relocate: Callable[[Buffer, Size], tuple[Buffer, Size]] = lambda *same: same,
        indices: Mapping[Atom, Size] | None = None,
        axes: Callable[[tuple[Symbol, ...]], tuple[Symbol, ...]] = lambda axes: axes,
        nested: bool = False,
    ) -> list[Store]:
        """The stores with some expressions replaced, or with other buffers, indices or axes.

        With `nested`, a fold over several axes becomes folds within folds.
        """
        new: dict[Expr, Expr] = {}

        def atom(old: Atom) -> Size | None:
            if isinstance(old, Indirect):
                return Affine.of(replace(old, expr=new[old.expr]))
            return indices.get(old) if indices else None

        for expr in needed_by(stores):
            rebuilt = expr
            match expr:
                case _ if replaced and expr in replaced:
                    rebuilt = replaced[expr]
                case Load(index, buffer):
                    buffer, index = relocate(buffer, substitute(index, atom))
                    rebuilt = replace(expr, index=index, buffer=buffer)
                case Position(index):
                    rebuilt = replace(expr, index=substitute(index, atom))
                case Apply(_, operands):
                    rebuilt = replace(expr, operands=tuple(new[operand] for operand in operands))
                case Fold():
                    *outer, last = axes(expr.axes)
                    rebuilt = replace(expr, operand=new[expr.operand], axes=(*outer, last))
                    if nested:
                        rebuilt = replace(rebuilt, axes=(last,))
                        for axis in reversed(outer):
                            rebuilt = replace(rebuilt, operand=self.unique(rebuilt), axes=(axis,))
                case Running():
                    rebuilt = replace(expr, operand=new[expr.operand], axis=axes((expr.axis,))[0])
                case Recurrence(operands):
                    operands = tuple(new[operand] for operand in operands)
                    rebuilt = replace(expr, operands=operands, axis=axes((expr.axis,))[0])
            new[expr] = self.unique(rebuilt)
        places = [relocate(store.buffer, substitute(store.index, atom)) for store in stores]
        return [
            replace(
                store,
                buffer=buffer,
                index=index,
                value=new[store.value],
                mask=store.mask and new[store.mask],
                axes=axes(store.axes),
                ordered=axes(store.ordered),
            )
            for store, (buffer, index) in zip(stores, places)
        ]


def _as_indices(operands: Sequence[Expr], limit: int) -> list[Size]:
    """The operands as indices, if all are int64 positions or constants within the limit."""
    indices: list[Size] = []
    for operand in operands:
        if operand.dtype != INT64 or not isinstance(operand, Position | Const):
            return []
        indices.append(operand.index if isinstance(operand, Position) else int(operand.value))
    return indices if all(abs(end) < limit for index in indices for end in bounds(index)) else []
