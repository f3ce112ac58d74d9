"""Turns a scheduled kernel into a function: reductions and scans become variables and loops."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from refcomp.errors import Location
from refcomp.ir.ops.reductions import identity
from refcomp.ir.terms import Term
from refcomp.ir.types import INT64, DType, is_float
from refcomp.kit import code
from refcomp.kit.rules import RULES
from refcomp.kit.writer import Writer
from refcomp.runtime.routines import Routine
from refcomp.schedule import loops
from refcomp.schedule.loops import Buffer, Expr, Kernel, Role, walk
from refcomp.shapes import affine
from refcomp.shapes.affine import Atom, Size, Symbol


class Flattened:
    """`function` does what the kernel does, in the declared dtypes and functions alone.

    A scalar argument of another dtype, such as a Python float where there is no float64, stays on
    the host. The function is passed what is computed from it.
    """

    def __init__(
        self,
        kernel: Kernel,
        dtypes: Collection[DType],
        functions: Collection[np.ufunc],
        at: Location,
    ) -> None:
        self._kernel, self._dtypes = kernel, dtypes
        self._writer = Writer(dtypes, functions, RULES, at)
        self._passed: dict[Buffer | Expr, code.Variable] = {}
        self._known: dict[Expr | Atom, Term] = {}
        self._uniform: set[Expr] = set()  # those that follow from the scalar arguments
        self._states: dict[Expr, list[Term]] = {}  # of each reduction and scan
        for buffer in kernel.parameters:
            if buffer.variable:
                self._known[buffer.variable] = self._writer.term(self._parameter(buffer), INT64)
        self._grid(kernel.grid)
        self.function = code.Function(
            kernel.name, tuple(self._passed.values()), tuple(self._writer.body)
        )

    def routine(self, loaded: Routine) -> Routine:
        """What takes the kernel's arguments, given what takes the function's."""
        parameters, passed = self._kernel.parameters, self._passed
        on_host = walk(x for x in passed if isinstance(x, Expr))

        def call(*arguments: Any) -> None:
            known: dict[Buffer | Expr, Any] = dict(zip(parameters, arguments))
            for expr in on_host:
                known[expr] = _evaluate(expr, known)
            loaded(
                *(
                    known[x].view(variable.dtype).item() if isinstance(x, Expr) else known[x]
                    for x, variable in passed.items()
                )
            )

        return np.errstate(all="ignore")(call) if on_host else call

    def _parameter(self, source: Buffer | Expr) -> code.Variable:
        if source not in self._passed:
            is_pointer = isinstance(source, Buffer) and source.role is not Role.SCALAR
            self._passed[source] = self._writer.variable(source.name, source.dtype, is_pointer)
        return self._passed[source]

    def _term(self, expr: Expr) -> Term:
        if expr in self._known:
            return self._known[expr]
        if isinstance(expr, loops.Const):
            return self._writer.number(expr.value)
        return self._writer.term(self._parameter(expr), expr.dtype)  # the host computes it

    def _grid(self, axes: Sequence[Symbol]) -> None:
        if not axes:
            return self._block(self._kernel.body)
        with self._writer.loop(self._size(axes[0].extent), is_parallel=True) as index:
            self._known[axes[0]] = index
            self._grid(axes[1:])

    def _block(self, body: Iterable[loops.Statement]) -> None:
        for statement in body:
            if isinstance(statement, loops.Loop):
                self._loop(statement)
                continue
            self._writer.location = statement.location or self._writer.location
            if isinstance(statement, loops.Store):
                self._store(statement)
            elif not (self._stays_on_host(statement) or isinstance(statement, loops.Const)):
                self._known[statement] = self._value(statement)

    def _stays_on_host(self, expr: Expr) -> bool:
        is_scalar = isinstance(expr, loops.Const | loops.Argument | loops.Apply)
        if not (is_scalar and self._uniform.issuperset(expr.inputs)):
            return False
        self._uniform.add(expr)
        return any(x.dtype not in self._dtypes for x in (expr, *expr.inputs))

    def _value(self, expr: Expr) -> Term:
        match expr:
            case loops.Argument(buffer):
                return self._writer.term(self._parameter(buffer), expr.dtype)
            case loops.Position(index):
                return self._writer.copy(self._size(index), expr.name).astype(expr.dtype)
            case loops.Load(index, buffer):
                return self._load(buffer, self._size(index), expr.name)
            case loops.Apply(op, operands):
                return self._writer.apply(op, [self._term(x) for x in operands], expr.name)
        assert isinstance(expr, loops.Running | loops.Recurrence)
        return self._scan(expr)

    def _load(self, buffer: Buffer, index: Term, name: str = "") -> Term:
        pointer = self._parameter(buffer)
        load = code.Load(pointer, self._writer[index], pointer.dtype)
        return self._writer.let(load, buffer.dtype, name)

    def _store(self, store: loops.Store) -> None:
        assert not store.mask  # only a target with atomics gets one
        writer, index, value = self._writer, self._size(store.index), self._term(store.value)
        if store.combine:
            value = value.call(store.combine, self._load(store.buffer, index), value)
        writer.append(code.Store(self._parameter(store.buffer), writer[index], writer[value]))

    def _loop(self, loop: loops.Loop) -> None:
        writer = self._writer
        scans = [x for x in loop.body if isinstance(x, loops.Running | loops.Recurrence)]
        for each in (*scans, *loop.folds):
            writer.location = each.location or writer.location
            self._states[each] = [writer.copy(writer.number(x), each.name) for x in _start(each)]
        with writer.loop(self._size(loop.axis.extent)) as index:
            self._known[loop.axis] = index
            self._block(loop.body)
            for fold in loop.folds:
                writer.location, state = fold.location or writer.location, self._states[fold]
                writer.assign(state, _turn(fold, state, self._term(fold.operand), index))
        for fold in loop.folds:
            self._known[fold] = _result(fold, self._states[fold])

    def _scan(self, scan: loops.Running | loops.Recurrence) -> Term:
        """The first turn takes its element as it is."""
        state, element = self._states[scan], [self._term(x) for x in scan.inputs]
        if isinstance(scan, loops.Running):
            output, combined = 0, [state[0].call(scan.combine, state[0], element[0])]
        else:
            for x in walk(scan.steps):
                if isinstance(x, loops.Leaf):
                    self._known[x] = (element if x.is_later else state)[x.position]
                elif isinstance(x, loops.Apply):
                    self._known[x] = self._value(x)
            output, combined = scan.output, [self._term(x) for x in scan.steps]
        is_first = self._known[scan.axis].equals(0)
        self._writer.assign(state, [is_first.select(*pair) for pair in zip(element, combined)])
        return state[output]

    def _size(self, size: Size) -> Term:
        """A sum of products is one expression, which is easier to read than many variables."""
        writer = self._writer

        def joined(function: str, parts: Iterable[code.Expression]) -> code.Expression:
            return functools.reduce(lambda a, b: code.Call(function, (a, b), INT64), parts)

        def number(n: int, neutral: int) -> list[code.Expression]:
            return [] if n == neutral else [code.Number(n, INT64)]

        products = [
            joined("multiply", [*(writer[self._atom(x)] for x in affine.factors(a)), *number(c, 1)])
            for a, c in affine.terms(size)
        ]
        parts = products + number(affine.constant_part(size), 0)
        return writer.term(joined("add", parts or [code.Number(0, INT64)]), INT64)

    def _atom(self, atom: Atom) -> Term:
        if not atom.parts:
            return self._term(atom.expr) if isinstance(atom, loops.Indirect) else self._known[atom]
        a, b = map(self._size, atom.parts)
        if isinstance(atom, affine.Extremum):
            return (a > b if atom.function is max else a < b).select(a, b)
        assert isinstance(atom, affine.Division)
        if atom.truncates:
            quotient = a.call(np.floor_divide, a, b)
        else:  # for a negative a, `a // b` is `~(~a // b)`
            sign, b = a >> 63, (b > 0).select(b, 1)
            quotient = a.call(np.floor_divide, a ^ sign, b) ^ sign
        return quotient if isinstance(atom, affine.Quotient) else a - quotient * b


def _is_float_sum(fold: loops.Fold) -> bool:
    return fold.combine is np.add and is_float(fold.dtype)


def _start(expr: Expr) -> list[Any]:
    """A reduction's total, and then the best position or what the sum has rounded away."""
    if not isinstance(expr, loops.Fold):
        return [x.dtype.type(0) for x in expr.inputs]
    has_second = isinstance(expr, loops.ArgFold) or _is_float_sum(expr)
    return [identity(expr.combine, expr.operand.dtype), *[expr.dtype.type(0)] * has_second]


def _turn(fold: loops.Fold, state: list[Term], x: Term, index: Term) -> list[Term]:
    old = state[0]
    total = x.call(fold.combine, old, x)
    if isinstance(fold, loops.ArgFold):
        beats = x > old if fold.combine is np.maximum else x < old
        return [total, ((beats | x.differs(x)) & old.equals(old)).select(index, state[1])]
    if _is_float_sum(fold):  # Knuth's two-sum: a plain running sum is far worse than NumPy's
        taken = total - old
        return [total, state[1] + ((old - (total - taken)) + (x - taken))]
    return [total]


def _result(fold: loops.Fold, state: list[Term]) -> Term:
    if not _is_float_sum(fold):
        return state[-1]
    total, lost = state
    return total + (lost - lost).equals(0).select(lost, 0)  # an infinite sum has lost NaN


def _evaluate(expr: Expr, known: dict[Buffer | Expr, Any]) -> Any:
    if isinstance(expr, loops.Apply):
        return np.asarray(expr.op.evaluate(*(known[x] for x in expr.operands)))
    assert isinstance(expr, loops.Const | loops.Argument)
    return np.asarray(
        expr.value if isinstance(expr, loops.Const) else known[expr.buffer], expr.dtype
    )
