"""The ufuncs of complex numbers, in terms of their real and imaginary parts.

Arithmetic follows NumPy's formulas. The other functions have C99's branch cuts and special values,
and those that cancel near a branch point take the forms of Kahan's "Branch cuts for complex
elementary functions".
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refcomp.ir.terms import Term

_LARGEST_WHOLE_POWER = 99  # up to here NumPy multiplies


class Parts(NamedTuple):
    re: Term
    im: Term

    def swapped(self) -> Parts:
        return Parts(self.im, self.re)

    def constant(self, re: float, im: float = 0) -> Parts:
        return Parts(self.re.constant(re), self.re.constant(im))

    def scaled(self, factor: Term | float) -> Parts:
        return Parts(self.re * factor, self.im * factor)

    def either(self, test: np.ufunc) -> Term:
        return self.re.call(test) | self.im.call(test)

    @property
    def is_nonzero(self) -> Term:
        return self.re.differs(0) | self.im.differs(0)

    @property
    def larger(self) -> Term:
        return _call(np.fmax, abs(self.re), abs(self.im))

    @property
    def limits(self) -> Any:
        return np.finfo(self.re.dtype)


def _call(ufunc: np.ufunc, *operands: Any) -> Term:
    return next(x for x in operands if isinstance(x, Term)).call(ufunc, *operands)


def select(condition: Term, a: tuple[Any, Any], b: tuple[Any, Any]) -> Parts:
    return Parts(condition.select(a[0], b[0]), condition.select(a[1], b[1]))


def multiply(a: Parts, b: Parts) -> Parts:
    return Parts(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def divide(a: Parts, b: Parts) -> Parts:
    """By Smith's method, which squares nothing."""
    is_wide = abs(b.re) >= abs(b.im)
    (big, small), (x, y) = (select(is_wide, z, z.swapped()) for z in (b, a))
    ratio = b.is_nonzero.select(small / big, 0)
    scale = 1 / b.is_nonzero.select(big + small * ratio, 0)
    sums = x + y * ratio, is_wide.select(y - x * ratio, x * ratio - y)
    return select(b.is_nonzero, sums, a).scaled(scale)


def reciprocal(z: Parts) -> Parts:
    is_wide = abs(z.im) <= abs(z.re)
    big, small = select(is_wide, z, z.swapped())
    ratio = small / big
    divisor = big + small * ratio
    w = is_wide.select(1, ratio) / divisor, -is_wide.select(ratio, 1) / divisor
    with np.errstate(all="ignore"):
        of_zero = complex(np.reciprocal(0j))  # which depends on NumPy's version
    return select(z.is_nonzero, w, (of_zero.real, of_zero.imag))


def absolute(z: Parts) -> Term:
    return _call(np.hypot, *z)


def sign(z: Parts) -> Parts:
    length, (is_re, is_im) = absolute(z), (x.call(np.isinf) for x in z)
    re, im = (_call(np.copysign, 1, x) for x in z)
    infinite = select(is_re & is_im, (np.nan, np.nan), select(is_re, (re, 0), (0, im)))
    finite = select(length.equals(0), (0, 0), Parts(z.re / length, z.im / length))
    return select(length.call(np.isinf), infinite, finite)


def _times(factor: Term, wave: Term, again: Term) -> Term:
    """`factor * again` may overflow where the product does not. A zero stays one."""
    is_zero = factor.equals(0) | wave.equals(0)
    zero = _call(np.copysign, 0, factor) * _call(np.copysign, 1, wave)
    return is_zero.select(zero, factor * wave * again)


def _near_overflow(x: Term) -> Term:
    return x > math.log(np.finfo(x.dtype).max) - 1


def _unless_lost(size: Term, z: Parts, w: Parts) -> Parts:
    """An infinite result of no known direction still has an infinite real part."""
    return Parts((size.call(np.isinf) & ~z.im.call(np.isfinite)).select(size, w.re), w.im)


def exp(z: Parts) -> Parts:
    is_large = _near_overflow(z.re)
    size = is_large.select(z.re * 0.5, z.re).call(np.exp)
    waves = z.im.call(np.cos), z.im.call(np.sin)
    w = Parts(*(_times(size, wave, is_large.select(size, 1)) for wave in waves))
    is_lost = ~z.im.call(np.isfinite)
    w = select(is_lost & z.re.call(np.isfinite), (np.nan, np.nan), w)
    return _unless_lost(z.re.equals(np.inf).select(z.re, 0), z, w)


def expm1(z: Parts) -> Parts:
    half = (z.im * 0.5).call(np.sin)
    re = z.re.call(np.expm1) * z.im.call(np.cos) - 2 * half * half
    return Parts(re, z.re.call(np.exp) * z.im.call(np.sin))


def _hyperbolic(z: Parts, is_sine: bool) -> Parts:
    is_large = _near_overflow(abs(z.re))
    root = (abs(z.re) * 0.5).call(np.exp)
    even = is_large.select(root * 0.5, z.re.call(np.cosh))
    odd = is_large.select(_call(np.copysign, even, z.re), z.re.call(np.sinh))
    sizes, waves = (odd, even) if is_sine else (even, odd), (z.im.call(np.cos), z.im.call(np.sin))
    w = Parts(*(_times(a, b, is_large.select(root, 1)) for a, b in zip(sizes, waves)))
    return _unless_lost(abs(z.re), z, w)


def tanh(z: Parts) -> Parts:
    t, s = z.im.call(np.tan), z.re.call(np.sinh)
    beta = 1 + t * t
    divisor = 1 + beta * s * s
    near = beta * (1 + s * s).call(np.sqrt) * s / divisor, t / divisor
    far = _call(np.copysign, 1, z.re), t / beta * 4 * (abs(z.re) * -2).call(np.exp)
    w = select(abs(z.re) > -math.log(z.limits.eps), far, near)
    w = select(~z.im.call(np.isfinite), (np.nan, np.nan), w)
    w = select(z.re.call(np.isinf), (far[0], far[1].call(np.isnan).select(0, far[1])), w)
    return Parts(*(given.equals(0).select(given, found) for given, found in zip(z, w)))


def _turned(function: Callable[[Parts], Parts]) -> Callable[[Parts], Parts]:
    """From an odd function to its kin: sinh to sin, or arcsin to arcsinh."""
    return lambda z: function(z.swapped()).swapped()


def _in_range(z: Parts) -> tuple[Parts, Term]:
    """`z / 4**n` and n, so that the length neither overflows nor is subnormal."""
    digits = z.limits.nmant // 2 + 1
    is_large, is_small = z.larger > z.limits.max / 4, z.larger < z.limits.tiny * 4
    one = z.re.constant(1)
    scale = is_large.select(0.25, is_small.select(4.0**digits, one))
    return z.scaled(scale), is_large.select(one, is_small.select(-digits, one * 0))


def _log_length(z: Parts) -> Term:
    scaled, n = _in_range(z)
    big, small = z.larger, _call(np.minimum, abs(z.re), abs(z.im))
    near_one = ((big - 1) * (big + 1) + small * small).call(np.log1p) * 0.5
    return ((big > 0.5) & (big < 2)).select(
        near_one, absolute(scaled).call(np.log) + n * math.log(4)
    )


def log(z: Parts) -> Parts:
    return Parts(_log_length(z), _call(np.arctan2, z.im, z.re))


def log1p(z: Parts) -> Parts:
    w = log(Parts(z.re + 1, z.im))
    small = (z.re * (z.re + 2) + z.im * z.im).call(np.log1p) * 0.5
    return Parts((z.larger < 0.25).select(small, w.re), w.im)


def sqrt(z: Parts) -> Parts:
    scaled, n = _in_range(z)
    big = ((abs(scaled.re) + absolute(scaled)) * 0.5).call(np.sqrt) * n.call(np.exp2)
    small = big.equals(0).select(0, abs(z.im) / (big * 2))
    w = select(z.re < 0, (small, big), (big, small))
    w = select(z.im.call(np.isinf), (np.inf, np.inf), w)
    return Parts(w.re, _call(np.copysign, w.im, z.im))


def _sine_and_cosine(z: Parts) -> tuple[Parts, Parts]:
    """arcsin and arccos. Far from the origin both are a logarithm and an angle."""
    a, b = sqrt(Parts(1 - z.re, -z.im)), sqrt(Parts(1 + z.re, z.im))
    is_far = z.larger > 1 / z.limits.eps
    near = abs(a.re * b.im - a.im * b.re).call(np.arcsinh)
    height = _call(np.copysign, is_far.select(_log_length(z) + math.log(2), near), z.im)
    sine = _call(np.arctan2, z.re, is_far.select(abs(z.im), a.re * b.re - a.im * b.im))
    cosine = is_far.select(_call(np.arctan2, abs(z.im), z.re), _call(np.arctan2, a.re, b.re) * 2)
    sine, cosine = select(z.re.equals(0), (z.re, math.pi / 2), (sine, cosine))
    return Parts(sine, height), Parts(cosine, -height)


def arccosh(z: Parts) -> Parts:
    w = _sine_and_cosine(z)[1]
    return Parts(abs(w.im), _call(np.copysign, w.re, z.im))


def arctanh(z: Parts) -> Parts:
    x, y = abs(z.re), z.im
    size = (4 * x / ((1 - x) * (1 - x) + y * y)).call(np.log1p) * 0.25
    at_pole = (_call(np.hypot, 2, y).call(np.log) - abs(y).call(np.log)) * 0.5
    size = (x.equals(1) & (abs(y) < 0.5)).select(at_pole, size)
    angle = _call(np.arctan2, y * 2, (1 - x) * (1 + x) - y * y) * 0.5
    far = z.either(np.isinf).select(0, abs(reciprocal(z).re)), _call(np.copysign, math.pi / 2, y)
    w = select(z.larger > 1 / z.limits.eps, far, (size, angle))
    is_lost = y.call(np.isnan) | z.re.call(np.isnan) & ~y.call(np.isinf)
    return Parts(
        x.equals(0).select(z.re, _call(np.copysign, w.re, z.re)), is_lost.select(np.nan, w.im)
    )


def _special_powers(a: Parts, b: Parts, otherwise: Parts) -> Parts:
    of_zero = select(b.re > 0, (0, 0), a.constant(np.nan, np.nan))
    return select(b.is_nonzero, select(a.is_nonzero, otherwise, of_zero), (1, 0))


def _by_squaring(a: Parts, n: Term, digits: int) -> Parts:
    result, square = a.constant(1), a
    for digit in range(digits):
        half = (abs(n) * 0.5 ** (digit + 1)).call(np.floor)
        is_set = abs(n) >= (half * 2 + 1) * 2**digit
        result, square = select(is_set, multiply(result, square), result), multiply(square, square)
    result = select(n < 0, divide(a.constant(1), result), result)
    short = [a, twice := multiply(a, a), multiply(a, twice)]  # which are never multiplied by 1
    for k, direct in enumerate(short, 1):
        result = select(n.equals(k), direct, result)
    return result


def _is_whole(b: Parts) -> Term:
    return b.im.equals(0) & b.re.equals(b.re.call(np.trunc)) & (abs(b.re) <= _LARGEST_WHOLE_POWER)


def _general_power(a: Parts, b: Parts) -> Parts:
    return exp(multiply(b, log(a)))


def power(a: Parts, b: Parts, exponent: complex | None = None) -> Parts:
    """`exponent` is `b`, if that is a constant."""
    if exponent is None:
        whole = _by_squaring(a, b.re, _LARGEST_WHOLE_POWER.bit_length())
        found = select(_is_whole(b), whole, _general_power(a, b))
    elif exponent in range(-_LARGEST_WHOLE_POWER, _LARGEST_WHOLE_POWER + 1):
        found = _by_squaring(a, b.re, int(exponent.real).bit_length())
    else:
        found = _general_power(a, b)
    return _special_powers(a, b, found)


def _ordered(strictly: np.ufunc, at_tie: np.ufunc, a: Parts, b: Parts) -> Term:
    """By the real parts first."""
    is_number = ~(a.im.call(np.isnan) | b.im.call(np.isnan))
    return _call(strictly, a.re, b.re) & is_number | a.re.equals(b.re) & _call(at_tie, a.im, b.im)


def _extremum(comparison: np.ufunc, nan_wins: bool, a: Parts, b: Parts) -> Parts:
    return select((a if nan_wins else b).either(np.isnan) | RULES[comparison](a, b), a, b)


def _each_part(ufunc: np.ufunc, *operands: Parts) -> Parts:
    return Parts(*(_call(ufunc, *parts) for parts in zip(*operands)))


def _logical(ufunc: np.ufunc, *operands: Parts) -> Term:
    return _call(ufunc, *(z.is_nonzero for z in operands))


_LOGICAL = np.logical_and, np.logical_or, np.logical_xor, np.logical_not
RULES: dict[np.ufunc, Callable[..., Any]] = {
    **{u: functools.partial(_each_part, u) for u in (np.add, np.subtract, np.negative, np.rint)},
    **{u: functools.partial(_logical, u) for u in _LOGICAL},
    np.positive: lambda z: z,
    np.conjugate: lambda z: Parts(z.re, -z.im),
    np.multiply: multiply,
    np.square: lambda z: multiply(z, z),
    np.divide: divide,
    np.reciprocal: reciprocal,
    np.absolute: absolute,
    np.sign: sign,
    np.power: power,
    np.float_power: power,
    np.sqrt: sqrt,
    np.exp: exp,
    np.exp2: lambda z: exp(z.scaled(math.log(2))),
    np.expm1: expm1,
    np.log: log,
    np.log2: lambda z: log(z).scaled(1 / math.log(2)),
    np.log10: lambda z: log(z).scaled(1 / math.log(10)),
    np.log1p: log1p,
    np.sinh: lambda z: _hyperbolic(z, True),
    np.cosh: lambda z: _hyperbolic(z, False),
    np.tanh: tanh,
    np.sin: _turned(lambda z: _hyperbolic(z, True)),
    np.cos: lambda z: _hyperbolic(Parts(-z.im, z.re), False),
    np.tan: _turned(tanh),
    np.arcsin: lambda z: _sine_and_cosine(z)[0],
    np.arccos: lambda z: _sine_and_cosine(z)[1],
    np.arctan: _turned(arctanh),
    np.arcsinh: _turned(lambda z: _sine_and_cosine(z)[0]),
    np.arccosh: arccosh,
    np.arctanh: arctanh,
    np.isnan: lambda z: z.either(np.isnan),
    np.isinf: lambda z: z.either(np.isinf),
    np.isfinite: lambda z: z.re.call(np.isfinite) & z.im.call(np.isfinite),
    np.equal: lambda a, b: a.re.equals(b.re) & a.im.equals(b.im),
    np.not_equal: lambda a, b: a.re.differs(b.re) | a.im.differs(b.im),
    np.less: functools.partial(_ordered, np.less, np.less),
    np.less_equal: functools.partial(_ordered, np.less, np.less_equal),
    np.greater: functools.partial(_ordered, np.greater, np.greater),
    np.greater_equal: functools.partial(_ordered, np.greater, np.greater_equal),
    np.maximum: functools.partial(_extremum, np.greater_equal, True),
    np.minimum: functools.partial(_extremum, np.less_equal, True),
    np.fmax: functools.partial(_extremum, np.greater_equal, False),
    np.fmin: functools.partial(_extremum, np.less_equal, False),
}
