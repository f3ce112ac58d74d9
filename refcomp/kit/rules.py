"""The core functions in terms of the operators, and of seven that have no rule.

The seven are sqrt, exp, log, sin, cos, arctan and the power of floats. A rule that uses them is
within 4 ulp if they are within about half of one. The other rules are exact.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from refcomp.ir.terms import Term
from refcomp.ir.types import INT32, INT64, integer_like, is_float
from refcomp.kit.writer import Rules, repeat
from refcomp.passes.decompose_floats import binary_exponent

_LN2 = math.log(2)
# From here on, 1 is lost beside x * x, and exp(-x) beside exp(x), in float64 too.
_HUGE, _HUGE_EXPONENT = 2.0**28, 20


def _bits(x: Term) -> Term:
    return x.bitcast(integer_like(x.dtype, signed=True))


def _sign_bit(x: Term) -> int:
    return -(1 << 8 * x.dtype.itemsize - 1)


def _signed(size: Term, like: Term) -> Term:
    return size.call(np.copysign, size, like)


def _negative(x: Term) -> Term:
    return (_bits(x) ^ _sign_bit(x)).bitcast(x.dtype) if is_float(x.dtype) else 0 - x


def _absolute(x: Term) -> Term:
    return (_bits(x) & ~_sign_bit(x)).bitcast(x.dtype)


def _copysign(x: Term, y: Term) -> Term:
    return (_bits(x) & ~_sign_bit(x) | _bits(y) & _sign_bit(y)).bitcast(x.dtype)


def _clipped(x: Term, low: float, high: float) -> Term:
    return (x > high).select(high, (x > low).select(x, low))  # NaN becomes `low`


def _rint(x: Term) -> Term:
    whole = 2.0 ** np.finfo(x.dtype).nmant  # from here on there are no fractions
    size = abs(x)
    return (size < whole).select(_signed(size + whole - whole, x), x)


def _floor(x: Term) -> Term:
    nearest = x.call(np.rint)
    return (nearest > x).select(nearest - 1, nearest)


def _ldexp(x: Term, exponent: Term) -> Term:
    """In three factors. Going down, they are so chosen that only the last one can round."""
    info = np.finfo(x.dtype)
    low, high = info.minexp, info.maxexp - 1

    def two_to(n: Term) -> Term:
        return ((n + high).astype(integer_like(x.dtype, True)) << info.nmant).bitcast(x.dtype)

    for _ in range(2):
        down = (exponent < low).select(low + info.nmant + 1, exponent.constant(0))
        part = (exponent > high).select(high, down)
        x, exponent = x * two_to(part), exponent - part
    return x * two_to(_clipped(exponent, low, high))


def _fmod(x: Term, y: Term) -> Term:
    """Long division in base 2, in which each subtraction is exact."""
    is_defined = (abs(x) < np.inf) & (abs(y) > 0)
    places = binary_exponent(x) - binary_exponent(y)
    left, _ = repeat(
        (is_defined & (abs(x) >= abs(y))).select(places + 1, 0),
        lambda left, part: ((left >= part).select(left - part, left), part * 0.5),
        abs(x),
        x.call(np.ldexp, abs(y), places),
    )
    return is_defined.select(_signed(left, x), np.nan)


def _gcd(a: Term, b: Term) -> Term:
    def step(a: Term, b: Term) -> tuple[Term, Term]:
        is_done = b.equals(0)
        left = a - a.call(np.floor_divide, a, is_done.select(1, b)) * b
        return is_done.select(a, b), is_done.select(b, left)

    # Euclid is slowest on Fibonacci numbers, where he takes 1.44 steps for each bit.
    return repeat(a.constant(12 * a.dtype.itemsize + 1, INT64), step, a, b)[0]


def _integer_power(base: Term, exponent: Term) -> Term:
    def step(result: Term, square: Term, bits: Term) -> tuple[Term, Term, Term]:
        return (bits & 1).equals(1).select(result * square, result), square * square, bits >> 1

    count = base.constant(8 * base.dtype.itemsize, INT64)
    return repeat(count, step, base.constant(1), base, exponent)[0]


def _exp2(x: Term) -> Term:
    whole = _clipped(x, -2200, 2200).call(np.rint)  # beyond any format's range
    return x.call(np.ldexp, ((x - whole) * _LN2).call(np.exp), whole.astype(INT32))


def _expm1(x: Term) -> Term:
    """Near 0 the subtraction cancels, and Taylor's series is short."""
    terms = [1 / math.factorial(n) for n in range(19 if x.dtype.itemsize == 8 else 11, 1, -1)]
    series = functools.reduce(lambda total, c: total * x + c, terms[1:], x.constant(terms[0]))
    return (abs(x) < 1).select(_signed(x + x * x * series, x), x.call(np.exp) - 1)


def _log1p(x: Term) -> Term:
    """The second term puts back what the sum has rounded away."""
    total = 1 + x
    lost = ((total > 0) & (total < np.inf)).select((x - (total - 1)) / total, 0)
    return total.equals(1).select(x, total.call(np.log) + lost)


def _log2(x: Term) -> Term:
    """With the nearest power of two taken out, so that its logarithm is exact."""
    whole = _clipped(x.call(np.log) / _LN2, -2200, 2200).call(np.rint)
    return whole + x.call(np.ldexp, x, -whole.astype(INT32)).call(np.log) / _LN2


def _cbrt(x: Term) -> Term:
    size = abs(x)
    rough = (size.call(np.log) / 3).call(np.exp)
    root = rough - (rough - size / (rough * rough)) / 3  # one step of Newton's
    return ((size > 0) & (size < np.inf)).select(_signed(root, x), x)


def _hypot(x: Term, y: Term) -> Term:
    long, short = (x.call(extreme, abs(x), abs(y)) for extreme in (np.maximum, np.minimum))
    ratio = long.equals(0).select(0, short / long)
    is_infinite = abs(x).equals(np.inf) | abs(y).equals(np.inf)
    return is_infinite.select(np.inf, long * (1 + ratio * ratio).call(np.sqrt))


def _arctan2(y: Term, x: Term) -> Term:
    level = y.equals(0).select(0, x.constant(1))  # the slope for two zeros, or two infinities
    angle = abs(y).equals(abs(x)).select(level, abs(y / x)).call(np.arctan)
    return _signed((_bits(x) < 0).select(np.pi - angle, angle), y)


def _half_exp(x: Term) -> Term:
    """`exp(x) / 2`, which overflows later than `exp(x)`."""
    root = (x * 0.5).call(np.exp)
    whole = x.call(np.exp)
    return (whole < np.inf).select(whole * 0.5, root * 0.5 * root)


def _sinh(x: Term) -> Term:
    size = abs(x)
    grown = size.call(np.expm1)
    near = (grown + grown / (grown + 1)) * 0.5
    return _signed((size < _HUGE_EXPONENT).select(near, _half_exp(size)), x)


def _cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _tanh(x: Term) -> Term:
    shrunk = (abs(x) * -2).call(np.expm1)
    return _signed(shrunk / (shrunk + 2), x)


def _arcsinh(x: Term) -> Term:
    size, square = abs(x), x * x
    near = (size + square / (1 + (1 + square).call(np.sqrt))).call(np.log1p)
    return _signed((size < _HUGE).select(near, size.call(np.log) + _LN2), x)


def _arccosh(x: Term) -> Term:
    over = x - 1
    near = (over + (2 * over + over * over).call(np.sqrt)).call(np.log1p)
    return (x < 1).select(np.nan, (x < _HUGE).select(near, x.call(np.log) + _LN2))


def _arctanh(x: Term) -> Term:
    size = abs(x)
    return _signed((2 * size / (1 - size)).call(np.log1p) * 0.5, x)


RULES: Rules = {
    np.negative: _negative,
    np.invert: lambda x: x ^ ~x.dtype.type(0),
    np.absolute: _absolute,
    np.copysign: _copysign,
    np.maximum: lambda a, b: ((a > b) | a.differs(a)).select(a, b),
    np.minimum: lambda a, b: ((a < b) | a.differs(a)).select(a, b),
    np.rint: _rint,
    np.floor: _floor,
    np.ceil: lambda x: -(-x).call(np.floor),
    np.trunc: lambda x: _signed(abs(x).call(np.floor), x),
    np.ldexp: _ldexp,
    np.fmod: _fmod,
    np.gcd: _gcd,
    np.power: _integer_power,
    np.exp2: _exp2,
    np.expm1: _expm1,
    np.log1p: _log1p,
    np.log2: _log2,
    np.log10: lambda x: x.call(np.log) / math.log(10),
    np.cbrt: _cbrt,
    np.hypot: _hypot,
    np.tan: lambda x: x.call(np.sin) / x.call(np.cos),
    np.arcsin: lambda x: (x / ((1 - x) * (1 + x)).call(np.sqrt)).call(np.arctan),
    np.arccos: lambda x: 2 * ((1 - x) / (1 + x)).call(np.sqrt).call(np.arctan),
    np.arctan2: _arctan2,
    np.sinh: _sinh,
    np.cosh: _cosh,
    np.tanh: _tanh,
    np.arcsinh: _arcsinh,
    np.arccosh: _arccosh,
    np.arctanh: _arctanh,
}
