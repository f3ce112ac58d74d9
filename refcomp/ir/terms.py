"""Values with operators, so that a rewrite or a lowering reads like the formula it builds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Op, Value
from refcomp.ir.steps import Broadcast, Reshape, Slice, Step, Transpose, extend
from refcomp.ir.types import DType
from refcomp.shapes.affine import (
    Affine,
    Atom,
    Extremum,
    Product,
    Quotient,
    Shape,
    Size,
    constant_part,
    terms,
    variables,
)


def _operator(ufunc: np.ufunc) -> Callable[..., Term]:
    return lambda *operands: operands[0].call(ufunc, *operands)


def _reflected(ufunc: np.ufunc) -> Callable[..., Term]:
    return lambda self, other: self.call(ufunc, other, self)


class Term:
    """A value and its builder. Nothing is promoted: a Python number takes the term's dtype."""

    __slots__ = ("builder", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def emit(self, op: Op, *operands: Term) -> Term:
        """Add a node to the same graph."""
        return Term(self.builder, self.builder.add(op, *(operand.value for operand in operands)))

    def constant(self, number: Any, dtype: DType | None = None) -> Term:
        if isinstance(number, Term):
            return number
        if isinstance(number, Affine):
            return self.emit(ops.SizeOf(number)).astype(self.dtype if dtype is None else dtype)
        return self.emit(ops.Constant.of(number, self.dtype if dtype is None else dtype))

    def call(self, ufunc: np.ufunc, *operands: Any) -> Term:
        """`ufunc(*operands)`, or `ufunc(self)` if none are given."""
        return self.emit(ops.Ufunc(ufunc), *map(self.constant, operands or [self]))

    __add__, __radd__ = _operator(np.add), _reflected(np.add)
    __sub__, __rsub__ = _operator(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide), _reflected(np.divide)
    __and__, __or__ = _operator(np.bitwise_and), _operator(np.bitwise_or)
    __xor__, __invert__ = _operator(np.bitwise_xor), _operator(np.invert)
    __lshift__, __rshift__ = _operator(np.left_shift), _operator(np.right_shift)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    equals, differs = _operator(np.equal), _operator(np.not_equal)
    __neg__, __abs__ = _operator(np.negative), _operator(np.absolute)

    def select(self, if_true: Any, if_false: Any) -> Term:
        typed = if_true if isinstance(if_true, Term) else if_false
        return self.emit(ops.Select(), self, typed.constant(if_true), typed.constant(if_false))

    def astype(self, dtype: DType) -> Term:
        return self if dtype == self.dtype else self.emit(ops.Cast(dtype), self)

    def bitcast(self, dtype: DType) -> Term:
        return self if dtype == self.dtype else self.emit(ops.Bitcast(dtype), self)

    def reduce(self, combine: np.ufunc, axes: Sequence[int] | None = None) -> Term:
        chosen = range(len(self.shape)) if axes is None else sorted(axes)
        return self.emit(ops.Reduce(combine, tuple(chosen)), self)

    def view(self, *steps: Step) -> Term:
        chain = extend(self.shape, (), steps)
        return self.emit(ops.View(chain), self) if chain else self

    def reshape(self, shape: Sequence[Size]) -> Term:
        return self.view(Reshape(tuple(shape)))

    def broadcast_to(self, shape: Sequence[Size]) -> Term:
        return self.view(Broadcast(tuple(shape)))

    def transpose(self, axes: Sequence[int]) -> Term:
        return self.view(Transpose.of(self.shape, axes))

    def slice(self, axis: int, start: Size, stop: Size) -> Term:
        return self.view(Slice.along(self.shape, axis, start, stop))

    def unsqueeze(self, axes: Sequence[int]) -> Term:
        """Put back, with size 1, the axes that a reduction took away."""
        sizes = iter(self.shape)
        rank = len(self.shape) + len(axes)
        return self.reshape([1 if axis in axes else next(sizes) for axis in range(rank)])


def retyped(term: Term, shape: Sequence[Size]) -> Term:
    """The term with sizes that are known to equal its own."""
    return term.view(Slice(tuple(shape), (0,) * len(shape), (1,) * len(shape)))


def size_as_term(size: Size, atoms: Mapping[Atom, Term], fixed: Callable[[Size], Term]) -> Term:
    """A size computed from the terms of its variables. `fixed` gives any part that has none."""
    if atoms.keys().isdisjoint(variables(size)):
        return fixed(size)

    def of_atom(atom: Atom) -> Term:
        if atom in atoms or atoms.keys().isdisjoint(variables(Affine.of(atom))):
            return atoms[atom] if atom in atoms else fixed(Affine.of(atom))
        ufunc: np.ufunc = np.floor_divide if isinstance(atom, Quotient) else np.remainder
        if isinstance(atom, Product):
            ufunc = np.multiply
        elif isinstance(atom, Extremum):
            ufunc = np.minimum if atom.function is min else np.maximum
        parts = (size_as_term(part, atoms, fixed) for part in atom.parts)
        return functools.reduce(lambda a, b: a.call(ufunc, a, b), parts)

    products = (of_atom(atom) if n == 1 else of_atom(atom) * n for atom, n in terms(size))
    total = functools.reduce(operator.add, products)
    return total + constant_part(size) if constant_part(size) else total
