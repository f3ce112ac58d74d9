"""Ufuncs of integers and booleans in terms of the core ones.

C and Triton leave division by zero and long shifts undefined, and round quotients towards zero.
NumPy defines them all, so they are settled here, once for every emitter.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from refcomp.ir import ops
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, integer_like

Rule = Callable[..., Term | tuple[Term, Term]]


def _unsigned(x: Term) -> Term:
    return x.astype(integer_like(x.dtype, signed=False))


def _absolute(x: Term) -> Term:
    return (x < 0).select(-x, x) if x.dtype.kind == "i" else _same(x)


def _same(x: Term) -> Term:
    return x.emit(ops.Copy(), x)


def _magnitude_quotient(a: Term, b: Term) -> Term:
    """`|a| // |b|`, unsigned so that the least integer has a magnitude. A zero `b` counts as 1."""
    divisor = _unsigned(_absolute(b.equals(0).select(1, b)))
    return divisor.call(np.floor_divide, _unsigned(_absolute(a)), divisor).astype(a.dtype)


def _truncated(a: Term, b: Term) -> tuple[Term, Term]:
    quotient = _magnitude_quotient(a, b)
    if a.dtype.kind == "i":
        quotient = ((a ^ b) < 0).select(-quotient, quotient)
    return b.equals(0).select(0, quotient), b.equals(0).select(0, a - quotient * b)


def _divmod(a: Term, b: Term) -> tuple[Term, Term]:
    quotient, left = _truncated(a, b)
    if a.dtype.kind == "u":
        return quotient, left
    crosses = left.differs(0) & ((a ^ b) < 0)
    return crosses.select(quotient - 1, quotient), crosses.select(left + b, left)


def _shift(ufunc: np.ufunc) -> Rule:
    def rule(x: Term, count: Term) -> Term:
        last = 8 * x.dtype.itemsize - 1
        is_within = _unsigned(count) <= last
        shifted = x.call(ufunc, x, is_within.select(count, last))
        fills_with_sign = ufunc is np.right_shift and x.dtype.kind == "i"
        return shifted if fills_with_sign else is_within.select(shifted, 0)

    return rule


def _gcd(a: Term, b: Term) -> Term:
    return a.call(np.gcd, _unsigned(_absolute(a)), _unsigned(_absolute(b))).astype(a.dtype)


def _lcm(a: Term, b: Term) -> Term:
    return _magnitude_quotient(a, _gcd(a, b)) * _absolute(b)


def _bitwise_count(x: Term) -> Term:
    """Add neighbouring fields of 1, 2, 4, ... bits."""
    count, bits, width = _unsigned(_absolute(x)), 8 * x.dtype.itemsize, 1
    while width < bits:
        fields = (2**bits - 1) // (2**width + 1)
        count = (count & fields) + (count.call(np.right_shift, count, width) & fields)
        width *= 2
    return count.astype(np.dtype(np.uint8))


def _reciprocal(x: Term) -> Term:
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(np.zeros(1, x.dtype))[0]
    return x.equals(0).select(of_zero, _absolute(x).equals(1).select(x, 0))


def _always(answer: bool) -> Rule:
    return lambda x: x.constant(answer, BOOL)


def compare_signed_with_unsigned(ufunc: np.ufunc, a: Term, b: Term) -> Term:
    signed, if_negative = (a, ufunc(-1, 0)) if a.dtype.kind == "i" else (b, ufunc(0, -1))
    return (signed < 0).select(if_negative, a.call(ufunc, _unsigned(a), _unsigned(b)))


_WHOLE_NUMBERS: dict[np.ufunc, Rule] = {
    **dict.fromkeys([np.floor, np.ceil, np.trunc], _same),
    np.absolute: _absolute,
    np.isnan: _always(False),
    np.isinf: _always(False),
    np.isfinite: _always(True),
}

RULES: dict[np.ufunc, Rule] = {
    **_WHOLE_NUMBERS,
    np.square: lambda x: x * x,
    np.sign: lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    np.reciprocal: _reciprocal,
    np.fmax: lambda a, b: a.call(np.maximum, a, b),
    np.fmin: lambda a, b: a.call(np.minimum, a, b),
    np.floor_divide: lambda a, b: _divmod(a, b)[0],
    np.remainder: lambda a, b: _divmod(a, b)[1],
    np.divmod: _divmod,
    np.fmod: lambda a, b: _truncated(a, b)[1],
    np.left_shift: _shift(np.left_shift),
    np.right_shift: _shift(np.right_shift),
    np.gcd: _gcd,
    np.lcm: _lcm,
    np.bitwise_count: _bitwise_count,
}

BOOLEAN_RULES: dict[np.ufunc, Rule] = {
    **_WHOLE_NUMBERS,
    **dict.fromkeys([np.add, np.maximum, np.fmax], lambda a, b: a | b),
    **dict.fromkeys([np.multiply, np.minimum, np.fmin], lambda a, b: a & b),
    np.equal: lambda a, b: ~(a ^ b),
    np.not_equal: lambda a, b: a ^ b,
    np.less: lambda a, b: ~a & b,
    np.less_equal: lambda a, b: ~a | b,
    np.greater: lambda a, b: a & ~b,
    np.greater_equal: lambda a, b: a | ~b,
}

# Applied once the operands are booleans, whatever they were.
LOGICAL: dict[np.ufunc, Callable[..., Term]] = {
    np.logical_and: lambda a, b: a & b,
    np.logical_or: lambda a, b: a | b,
    np.logical_xor: lambda a, b: a ^ b,
    np.logical_not: lambda x: ~x,
}
