"""Stand-ins for the functions that would not give NumPy's numbers with Intel's Triton.

Only the process that compiles imports this. As in the prelude, there are no annotations.
"""

# mypy: ignore-errors

import types

import triton
import triton.language as tl
from triton.language.extra.intel import libdevice

# Triton lets a function name only modules, constants and other functions of its own.
theirs = types.ModuleType("theirs")


@triton.jit
def div_rn(a, b):
    """Theirs gives NaN for any division by zero."""
    return tl.where(b == 0, a / b, theirs.div_rn(a, b))


@triton.jit
def sqrt_rn(x):
    """Theirs loses the sign of a zero."""
    return tl.where(x == 0, x, theirs.sqrt_rn(x))


@triton.jit
def pow(base, exponent):
    """Theirs loses the sign of a zero under a positive odd exponent."""
    is_odd = libdevice.fmod(exponent, tl.full([], 2, exponent.dtype)) == 1
    return tl.where((base == 0) & is_odd, base, theirs.pow(base, exponent))


@triton.jit
def expm1(x):
    """Theirs loses the sign of a zero in float64, as does their log1p."""
    return tl.where(x == 0, x, theirs.expm1(x))


@triton.jit
def log1p(x):
    return tl.where(x == 0, x, theirs.log1p(x))


@triton.jit
def log(x):
    """Theirs takes a subnormal float64 for a normal one, as does their log10."""
    y = theirs.log(tl.where(is_subnormal_float64(x), x * 2.0**64, x))
    return tl.where(is_subnormal_float64(x), y - tl.full([], 44.3614195558365, x.dtype), y)


@triton.jit
def log10(x):
    y = theirs.log10(tl.where(is_subnormal_float64(x), x * 2.0**64, x))
    return tl.where(is_subnormal_float64(x), y - tl.full([], 19.265919722494797, x.dtype), y)


@triton.jit
def is_subnormal_float64(x):
    # In float32 the bound is 0, and the test false.
    return tl.abs(x) < tl.full([], 2.0**-1022, x.dtype)


@triton.jit
def atomic_add_float32(pointer, x, mask):
    """The prelude's makes up for NVIDIA's hardware, with a loop that might never end here."""
    tl.atomic_add(pointer, x, mask=mask, sem="relaxed")


IN_THE_PRELUDE = (("atomic_add_float32", atomic_add_float32),)


def install() -> None:
    for module, functions in (
        (tl, [div_rn, sqrt_rn]),
        (libdevice, [pow, expm1, log1p, log, log10]),
    ):
        for function in functions:
            setattr(theirs, function.__name__, getattr(module, function.__name__))
            setattr(module, function.__name__, function)
