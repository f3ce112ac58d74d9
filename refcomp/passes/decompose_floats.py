"""Ufuncs of floats in terms of the core ones, special values included."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refcomp.ir.terms import Term
from refcomp.ir.types import INT32, integer_like, is_bfloat16, widened

Rule = Callable[..., Term | tuple[Term, Term]]


def _wide(x: Term) -> Term:
    return x.astype(widened(x.dtype))


def _with_sign_of(magnitude: Any, x: Term) -> Term:
    return x.call(np.copysign, magnitude, x)


def _divmod(a: Term, b: Term) -> tuple[Term, Term]:
    """The remainder has the sign of the divisor. The quotient is snapped to a whole number."""
    left = a.call(np.fmod, a, b)
    crosses = left.differs(0) & ((b < 0) ^ (left < 0))
    remainder = left.equals(0).select(_with_sign_of(0, b), crosses.select(left + b, left))
    rough = (a - left) / b - crosses.astype(a.dtype)
    whole = rough.call(np.floor)
    whole = (rough - whole > 0.5).select(whole + 1, whole)
    quotient = rough.equals(0).select(_with_sign_of(0, a / b), whole)
    return b.equals(0).select(a / b, quotient), remainder


def _log_of_sum(power: np.ufunc, scale: float) -> Rule:
    def rule(a: Term, b: Term) -> Term:
        gap = a.equals(b).select(0, abs(a - b))  # equal infinities have no difference
        return a.call(np.maximum, a, b) + (-gap).call(power).call(np.log1p) * scale

    return rule


def _modf(x: Term) -> tuple[Term, Term]:
    whole = x.call(np.trunc)
    return _with_sign_of(whole.equals(x).select(0, x - whole), x), whole


def binary_exponent(x: Term) -> Term:
    """The second result of `np.frexp`."""
    info = np.finfo(x.dtype)
    is_subnormal = abs(x) < info.tiny
    normal = is_subnormal.select(x * 2.0**64, x)
    bits = abs(normal).bitcast(integer_like(x.dtype, signed=True))
    biased = bits.call(np.right_shift, bits, info.nmant).astype(INT32)
    exponent = biased + info.minexp - is_subnormal.astype(INT32) * 64
    return (x.differs(0) & (abs(x) < np.inf)).select(exponent, 0)


def _frexp(x: Term) -> tuple[Term, Term]:
    exponent = binary_exponent(x)
    return x.call(np.ldexp, x, -exponent), exponent


def _ldexp(x: Term, exponent: Term) -> Term:
    far = 100_000  # beyond any format's range
    limited = exponent.call(np.minimum, exponent.call(np.maximum, exponent, -far), far)
    return x.call(np.ldexp, x, limited.astype(INT32))


def _power(x: Term, y: Term) -> Term:
    general = x.call(np.power, x, y)
    if y.value.size != 1:
        return general
    # With a single exponent, NumPy's loop takes these shortcuts.
    return y.equals(0.5).select(x.call(np.sqrt), y.equals(2).select(x * x, general))


def _scaled(numerator: float, denominator: float) -> Rule:
    return lambda x: x * (x.dtype.type(numerator) / x.dtype.type(denominator))


RULES: dict[np.ufunc, Rule] = {
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.fabs: abs,
    np.float_power: lambda x, y: x.call(np.power, x, y),
    np.isnan: lambda x: x.differs(x),
    np.isinf: lambda x: abs(x).equals(np.inf),
    np.isfinite: lambda x: abs(x) < np.inf,
    np.signbit: lambda x: x.bitcast(integer_like(x.dtype, signed=True)) < 0,
    np.fmax: lambda a, b: ((a >= b) | b.differs(b)).select(a, b),
    np.fmin: lambda a, b: ((a <= b) | b.differs(b)).select(a, b),
    np.heaviside: lambda x, at_zero: x.equals(0).select(
        at_zero, x.differs(x).select(x, (x > 0).astype(x.dtype))
    ),
    np.deg2rad: _scaled(np.pi, 180),
    np.radians: _scaled(np.pi, 180),
    np.rad2deg: _scaled(180, np.pi),
    np.degrees: _scaled(180, np.pi),
    np.logaddexp: _log_of_sum(np.exp, 1.0),
    np.logaddexp2: _log_of_sum(np.exp2, 1 / np.log(2)),
    np.floor_divide: lambda a, b: _divmod(a, b)[0],
    np.remainder: lambda a, b: _divmod(a, b)[1],
    np.divmod: _divmod,
    np.modf: _modf,
    np.frexp: _frexp,
    np.ldexp: _ldexp,
}


def _sign(x: Term) -> Term:
    wide = _wide(x)
    keeps_zero = np.signbit(np.sign(x.dtype.type(-0.0)))
    rest = wide if keeps_zero else wide.equals(0).select(0, wide)
    return (abs(wide) > 0).select(_with_sign_of(1, wide), rest).astype(x.dtype)


def _nextafter(x: Term, towards: Term) -> Term:
    a, b = _wide(x), _wide(towards)
    bits = x.bitcast(integer_like(x.dtype, signed=True))
    stepped = ((a < b) ^ (a < 0)).select(bits + 1, bits - 1)
    from_zero = towards.bitcast(bits.dtype) & np.iinfo(bits.dtype).min | 1
    moved = a.equals(0).select(from_zero, stepped).bitcast(x.dtype)
    keeps_first = np.signbit(np.nextafter(x.dtype.type(-0.0), x.dtype.type(0.0)))
    unmoved = a.equals(b).select(x if keeps_first else towards, (a + b).astype(x.dtype))
    return ((a < b) | (a > b)).select(moved, unmoved)


def _spacing(x: Term) -> Term:
    """NumPy steps away from zero, but upwards for float16; ml_dtypes goes by the sign bit."""
    wide, up = _wide(x), _wide(x).constant(np.inf)
    away = _with_sign_of(up, wide) if is_bfloat16(x.dtype) else (wide < 0).select(-up, up)
    gap = _wide(_nextafter(x, (up if x.dtype == np.float16 else away).astype(x.dtype))) - wide
    return (abs(wide) < np.inf).select(gap, np.nan).astype(x.dtype)


def _power_by_format(x: Term, y: Term) -> Term:
    wide = _wide(x)
    return _power(x, y) if wide is x else wide.call(np.power, wide, _wide(y)).astype(x.dtype)


# These depend on the format, so 16-bit floats cannot simply borrow float32's.
BY_FORMAT: dict[np.ufunc, Callable[..., Term]] = {
    np.sign: _sign,
    np.nextafter: _nextafter,
    np.spacing: _spacing,
    np.power: _power_by_format,
}
