"""Arithmetic on Python ints that are not known while tracing.

It stays symbolic wherever it can, so that `a[i - 1]` is known to be in range. A result that might
not fit in 64 bits is checked at run time.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir.terms import Term
from refcomp.ir.types import FLOAT64, Kind
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import Condition, HostScalar, Traced, integer
from refcomp.shapes import algebra
from refcomp.shapes.affine import (
    GREATEST,
    LEAST,
    Affine,
    Size,
    atoms,
    bounds,
    hint,
    is_backed,
    maximum,
    terms,
    variables,
)
from refcomp.shapes.environment import Relation

SIGNS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
TOO_LARGE = "Python int too large: one that is computed at run time must fit in 64 bits"

_MAX_TERMS = 8  # beyond this, a polynomial becomes a variable of its own
_MAX_ATOMS = 24  # and so does a nest of quotients or of `abs`, which would grow without end
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def is_integer(x: Any) -> bool:
    if isinstance(x, Traced):
        return x.kind is Kind.PYTHON and x.dtype.kind in "bi"
    return type(x) in (int, bool)


def operate(recorder: Recorder, name: str, *operands: Any) -> Any:
    """`operator.name(*operands)` for Python ints, or NotImplemented if the result is not one."""
    on_host = not any(isinstance(x, Traced) and not isinstance(x, HostScalar) for x in operands)
    if len(operands) > 2 and not on_host:
        raise RefcompError(
            "pow() with a modulus is not supported on ints that are computed at run time.",
            "Multiply and take the remainder in a loop.",
        )
    if name in ("truediv", "matmul") or (on_host and not recorder.takes_variables):
        return NotImplemented
    if name in _BITWISE and all(
        type(getattr(x, "miniature", lambda x=x: x)()) is bool for x in operands
    ):
        return NotImplemented
    if on_host and name in (*_BITWISE, "lshift", "rshift", "pow", "divmod", "abs"):
        return NotImplemented
    sizes = [x.as_size() if isinstance(x, Traced) else int(x) for x in operands]
    if name in SIGNS:
        return compare(recorder, Relation(sizes[0], SIGNS[name], sizes[1]))
    if on_host and name in ("floordiv", "mod") and bounds(sizes[1])[0] <= 0:
        return NotImplemented
    if name == "divmod":
        return tuple(operate(recorder, each, *operands) for each in ("floordiv", "mod"))
    if name == "pow" and not recorder.shapes.ensure(Relation(sizes[1], ">=", 0)):
        if not recorder.is_from_data(sizes[1]) or recorder.shapes.proves(
            Relation(sizes[1], "<=", 0)
        ):
            return NotImplemented  # a float in some turns, and so in all
    result = _Arithmetic(recorder).apply(name, *sizes)
    if on_host and abs(hint(result) or 0) > GREATEST:
        return NotImplemented
    if not is_backed(result) and len(list(atoms(result))) > _MAX_ATOMS:
        result = recorder.bind(recorder.size_term(result), *recorder.shapes.range_of(result))
    return integer(recorder, result)


def compare(recorder: Recorder, relation: Relation) -> bool | Condition:
    if (answer := recorder.shapes.decide(relation)) is not None:
        return answer
    term = recorder.relation_term(relation)
    return Condition(term, (relation,), (~relation,))


class _Arithmetic:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.shapes = recorder, recorder.shapes

    def apply(self, name: str, a: Size, b: Size = 0) -> Size:
        match name:
            case "add" | "sub" | "mul":
                return self.checked(name, a, b)
            case "neg":
                return self.checked("sub", 0, a)
            case "pos":
                return a
            case "invert":
                return -a - 1
            case "abs":
                return maximum(a, self.checked("sub", 0, a))
            case "floordiv" | "mod":
                return self.divided(name, a, b)
            case "pow":
                return self.power(a, b)
            case "lshift" | "rshift":
                return self.shifted(name, a, b)
        result = self.call(_BITWISE[name], a, b)
        (a_low, a_high), (b_low, b_high) = self.shapes.range_of(a), self.shapes.range_of(b)
        if name == "and" and max(a_low, b_low) >= 0:
            return self.recorder.bind(result, 0, a_high if a_low >= 0 else b_high)
        if min(a_low, b_low) >= 0:
            return self.recorder.bind(result, 0, (1 << max(a_high, b_high).bit_length()) - 1)
        return self.recorder.bind(result)

    def term(self, size: Size) -> Term:
        if is_backed(size) and not self.fits(size):
            raise RefcompError(TOO_LARGE + ".", "Use a NumPy integer, which wraps, or a float.")
        return self.recorder.size_term(size)

    def call(self, ufunc: np.ufunc, *sizes: Size) -> Term:
        operands = list(map(self.term, sizes))
        return operands[0].call(ufunc, *operands)

    def fits(self, size: Size) -> bool:
        limits = [Relation(size, "<=", GREATEST), Relation(size, ">=", LEAST)]
        return all(map(self.shapes.ensure, limits))

    def may_outgrow(self, *operands: Size) -> None:
        self.recorder.has_large_integers |= not self.recorder.is_from_data(*operands)

    def checked(self, name: str, a: Size, b: Size) -> Size:
        result: Size = getattr(operator, name)(a, b)
        if is_backed(result) or (len(terms(result)) <= _MAX_TERMS and self.fits(result)):
            return result
        x, y = self.term(a), self.term(b)
        wrapped: Term = getattr(operator, name)(x, y)
        if name == "mul":  # a wrapped product is 2**64 away from the true one
            error = x.astype(FLOAT64) * y.astype(FLOAT64) - wrapped.astype(FLOAT64)
            holds = abs(error) < 2.0**62
        else:
            holds = (x ^ wrapped) & (y ^ wrapped if name == "add" else x ^ y) >= 0
        self.recorder.check(holds, OverflowError, TOO_LARGE)
        if name == "mul" or min(max(map(abs, bounds(size))) for size in (a, b)) > 2**50:
            self.may_outgrow(a, b)
        if algebra.is_linear(result) and len(terms(result)) <= _MAX_TERMS and _is_modest(result):
            for limit in (Relation(result, "<=", GREATEST), Relation(result, ">=", LEAST)):
                self.shapes.assume(limit)
            return result
        return self.recorder.bind(wrapped, *self.shapes.range_of(result))

    def divided(self, name: str, a: Size, b: Size) -> Size:
        message = "integer " + ("modulo by zero" if name == "mod" else "division or modulo by zero")
        self.recorder.require([Relation(b, "!=", 0)], ZeroDivisionError, message)
        if isinstance(b, int) and b < 0:
            flipped = self.divided(name, self.checked("sub", 0, a), -b)
            return -flipped if name == "mod" else flipped
        is_positive = self.shapes.proves(Relation(b, ">", 0))
        # Division sees through no wrapping, so no partial sum may wrap.
        is_safe = (
            is_backed(a)
            or sum(max(map(abs, bounds(Affine.of(t) * c))) for t, c in terms(a)) <= 2**63
        )
        if is_positive and is_safe and len(variables(a, b)) <= _MAX_TERMS:
            return a % b if name == "mod" else a // b
        if name == "mod":
            limits = (0, b - 1) if is_positive else ()
            return self.recorder.bind(self.call(np.remainder, a, b), *limits)
        if not is_positive:
            is_fine = self.term(a).differs(LEAST) | self.term(b).differs(-1)
            self.recorder.check(is_fine, OverflowError, TOO_LARGE)
        low = 0 if is_positive and self.shapes.proves(Relation(a, ">=", 0)) else LEAST
        return self.recorder.bind(self.call(np.floor_divide, a, b), low)

    def power(self, base: Size, exponent: Size) -> Size:
        if isinstance(exponent, int) and exponent <= 4:
            return 1 if not exponent else self.checked("mul", self.power(base, exponent - 1), base)
        message = "A Python int to a negative power is a float. Write the base as a float."
        self.recorder.require([Relation(exponent, ">=", 0)], RefcompError, message)
        x, n = self.term(base).astype(FLOAT64), self.term(exponent).astype(FLOAT64)
        self.recorder.check(abs(x.call(np.power, x, n)) < 2.0**63, OverflowError, TOO_LARGE)
        self.may_outgrow(base, exponent)
        low = 0 if self.shapes.proves(Relation(base, ">=", 0)) else LEAST
        return self.recorder.bind(self.call(np.power, base, exponent), low)

    def shifted(self, name: str, a: Size, count: Size) -> Size:
        self.recorder.require([Relation(count, ">=", 0)], ValueError, "negative shift count")
        if isinstance(count, int) and count < 63:
            step = 2**count
            return (
                self.checked("mul", a, step)
                if name == "lshift"
                else self.divided("floordiv", a, step)
            )
        result = self.call(np.left_shift if name == "lshift" else np.right_shift, a, count)
        if name == "lshift":
            back = result.call(np.right_shift, result, self.term(count))
            self.recorder.check(back.equals(self.term(a)), OverflowError, TOO_LARGE)
            self.may_outgrow(a, count)
        return self.recorder.bind(result, 0 if self.shapes.proves(Relation(a, ">=", 0)) else LEAST)


def _is_modest(size: Size) -> bool:
    """Whether its numbers can be written as 64-bit literals, with room to spare."""
    return all(
        abs(number) < 2**62
        for number in (*(c for _, c in terms(size)), getattr(size, "constant", 0))
    )
