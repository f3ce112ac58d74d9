"""The 16-bit floats to and from float32, in integer arithmetic.

A bfloat16 is the top half of a float32. A float16 has 13 fewer bits of mantissa than a float32,
and a bias that is 112 less.
"""

from __future__ import annotations

import numpy as np

from refcomp.ir.terms import Term
from refcomp.ir.types import FLOAT32, INT32, DType, is_bfloat16

BITS: DType = np.dtype(np.uint16)


def widen(x: Term) -> Term:
    bits = x.bitcast(BITS).astype(INT32)
    if is_bfloat16(x.dtype):
        return (bits << 16).bitcast(FLOAT32)
    size = bits & 0x7FFF
    normal = (size >= 0x7C00).select(size << 13 | 0x7F800000, (size << 13) + (112 << 23))
    subnormal = (size.astype(FLOAT32) * 2.0**-24).bitcast(INT32)
    return ((size < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).bitcast(FLOAT32)


def narrow(x: Term, half: DType) -> Term:
    """To the nearest, and from a tie to the even one."""
    bits = x.bitcast(INT32)
    if is_bfloat16(half):  # rounding could carry a NaN into infinity or zero
        return x.differs(x).select(bits >> 16 | 0x40, _rounded(bits, 16)).astype(BITS).bitcast(half)
    size = abs(x)
    normal = (size < 2.0**16).select(_rounded(size.bitcast(INT32) - (112 << 23), 13), 0x7C00)
    # The last place of 0.5 is worth the smallest float16, so this sum does the rounding.
    subnormal = (size + 0.5).bitcast(INT32) - (126 << 23)
    result = x.differs(x).select(0x7E00, (size < 2.0**-14).select(subnormal, normal))
    return (result | bits >> 16 & 0x8000).astype(BITS).bitcast(half)


def _rounded(bits: Term, dropped: int) -> Term:
    under_half = (1 << dropped - 1) - 1
    return (bits + under_half + (bits >> dropped & 1)) >> dropped
