"""Turns scalar `Term`s into statements. What the back end lacks is rewritten on the way."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from refcomp.errors import Location, UnsupportedError
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Op, Value
from refcomp.ir.terms import Term
from refcomp.ir.types import FLOAT32, INT64, DType, Kind, Type, integer_like, is_float, is_half
from refcomp.kit import code, halves
from refcomp.names import comment, identifier

Rules: TypeAlias = Mapping[np.ufunc, Callable[..., Term]]


class Writer(Builder):
    """A builder whose values are expressions. `rules` make what `functions` leaves out."""

    def __init__(
        self,
        dtypes: Collection[DType],
        functions: Collection[np.ufunc],
        rules: Rules,
        location: Location,
    ) -> None:
        super().__init__(location)
        self.body: list[code.Statement] = []
        self._dtypes, self._functions, self._rules = dtypes, functions, rules
        self._expressions: dict[Value, code.Expression] = {}
        self._serials = itertools.count()
        self._making: list[str] = []  # the functions that are being rewritten, outermost first
        self._commented: Location | None = None

    def stored(self, dtype: DType) -> DType:
        """What the back end sees: a 16-bit float that it lacks is its bits."""
        if dtype not in self._dtypes and is_half(dtype) and halves.BITS in self._dtypes:
            return halves.BITS
        if dtype not in self._dtypes:
            raise self._lack(dtype.name)
        return dtype

    def _lack(self, what: str) -> UnsupportedError:
        purpose = f", which np.{self._making[0]} is made from" if self._making else ""
        return UnsupportedError(f"It lacks {what}{purpose}.", "Use backend='auto'.", self.location)

    def variable(self, hint: str, dtype: DType, is_pointer: bool = False) -> code.Variable:
        name = f"v{next(self._serials)}" + f"_{identifier(hint)}" * bool(hint)
        return code.Variable(name, self.stored(dtype), is_pointer)

    def term(self, expression: code.Expression, dtype: DType) -> Term:
        self._expressions[value := Value(Type(dtype, ()))] = expression
        return Term(self, value)

    def __getitem__(self, term: Term) -> code.Expression:
        return self._expressions[term.value]

    def append(self, statement: code.Statement) -> None:
        if self.location != self._commented:
            self._commented = self.location
            self.body.append(code.Comment(comment(f"{self.location}  {self.location.text}")))
        self.body.append(statement)

    def let(self, value: code.Expression, dtype: DType, hint: str = "") -> Term:
        self.append(code.Let(variable := self.variable(hint, dtype), value))
        return self.term(variable, dtype)

    def copy(self, term: Term, hint: str = "") -> Term:
        """A variable of its own, which `assign` can change."""
        return self.let(self[term], term.dtype, hint)

    def assign(self, targets: Sequence[Term], values: Sequence[Term]) -> None:
        """One after the other, so no value may be one of the targets."""
        for target, value in zip(targets, values):
            assert isinstance(variable := self[target], code.Variable)
            self.append(code.Set(variable, self[value]))

    def number(self, value: Any) -> Term:
        """A NumPy scalar. NaN, infinity and 16-bit floats are hard to spell, so they are bits."""
        dtype = value.dtype
        if is_half(dtype) or not np.isfinite(value):
            bits = value.view(halves.BITS if is_half(dtype) else integer_like(dtype, signed=True))
            return self.number(bits).bitcast(dtype)
        plain = float(value) if is_float(dtype) else int(value)
        return self.term(code.Number(plain, self.stored(dtype)), dtype)

    @contextlib.contextmanager
    def loop(self, count: Term, is_parallel: bool = False) -> Iterator[Term]:
        outer, self.body, index = self.body, [], self.variable("i", INT64)
        yield self.term(index, INT64)
        outer.append(code.For(index, self[count], tuple(self.body), is_parallel))
        self.body = outer

    def add(self, op: Op, *operands: Value, kind: Kind = Kind.ARRAY) -> Value:
        if isinstance(op, ops.Constant):
            return self.number(op.array[()]).value
        assert isinstance(op, ops.Pointwise)
        return self.apply(op, [Term(self, operand) for operand in operands]).value

    def apply(self, op: ops.Pointwise, terms: Sequence[Term], hint: str = "") -> Term:
        x, dtype = terms[0], op.result_dtype(*(term.dtype for term in terms))
        given, stored = tuple(self[term] for term in terms), self.stored(dtype)
        match op:
            case ops.Select():
                return self.let(code.Select(given[0], given[1], given[2], stored), dtype, hint)
            case ops.Bitcast() if stored == given[0].dtype:
                return self.term(given[0], dtype)
            case ops.Bitcast():
                return self.let(code.Bitcast(given[0], stored), dtype, hint)
            case ops.Cast() if given[0].dtype != x.dtype:
                return halves.widen(x).astype(dtype)
            case ops.Cast() if stored != dtype:
                return halves.narrow(x.astype(FLOAT32), dtype)
            case ops.Cast():
                return self.let(code.Cast(given[0], dtype), dtype, hint)
        assert isinstance(op, ops.Ufunc)
        if is_half(x.dtype):
            return self.apply(op, [term.astype(FLOAT32) for term in terms]).astype(dtype)
        if op.ufunc in code.OPERATORS or (is_float(x.dtype) and op.ufunc in self._functions):
            return self.let(code.Call(op.name, given, dtype), dtype, hint)
        if op.ufunc not in self._rules or (op.ufunc is np.power and is_float(dtype)):
            raise self._lack(f"np.{op.name}")
        self._making.append(op.name)
        result = self._rules[op.ufunc](*terms)
        self._making.pop()
        return result


def repeat(count: Term, step: Callable[..., Sequence[Term]], *first: Term) -> list[Term]:
    """For a rule: the state after `count` times `state = step(*state)`."""
    assert isinstance(writer := count.builder, Writer)
    state = [writer.copy(term) for term in first]
    with writer.loop(count.astype(INT64)):
        writer.assign(state, step(*state))
    return state
