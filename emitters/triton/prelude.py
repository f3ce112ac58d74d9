"""What the text of every kernel can name: these imports, and the `@triton.jit` helpers below.

This file is executed, not imported, so that the interpreter can be given its own `libdevice`.
The helpers have no annotations because Triton would read them as types.
"""

# mypy: ignore-errors

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def bitwise_and(a, b):
    return a & b


@triton.jit
def bitwise_or(a, b):
    return a | b


@triton.jit
def bitwise_xor(a, b):
    return a ^ b


@triton.jit
def first_maximum(a, a_position, b, b_position):
    """The NaN or else the greater, and its position. Of two that tie, the earlier."""
    is_earlier = a_position < b_position
    wins = (a > b) | ((a == b) & is_earlier) | ((a != a) & ((b == b) | is_earlier))
    return tl.where(wins, a, b), tl.where(wins, a_position, b_position)


@triton.jit
def first_minimum(a, a_position, b, b_position):
    is_earlier = a_position < b_position
    wins = (a < b) | ((a == b) & is_earlier) | ((a != a) & ((b == b) | is_earlier))
    return tl.where(wins, a, b), tl.where(wins, a_position, b_position)


@triton.jit
def add_keeping_error(total, error, x):
    """`total + x`, and `error` plus what that rounded away."""
    rounded = total + x
    return rounded, error + ((total - rounded) + x)


@triton.jit
def corrected(total, error):
    # The error means nothing once the total has been infinite.
    return tl.where(tl.abs(error) < float("inf"), total + error, total)


@triton.jit
def bits_of(x):
    # Intel's Triton can compare these two only in this order.
    return x.to(tl.int64 if 64 == x.dtype.primitive_bitwidth else tl.int32, bitcast=True)


@triton.jit
def flip_sign(x):
    """Triton 3.6 computes `-x` as `0 - x`, which is wrong at zero."""
    return (bits_of(x) ^ (-(2**63) if x.dtype.is_fp64() else -(2**31))).to(x.dtype, bitcast=True)


@triton.jit
def hypot(a, b):
    """libdevice's can be an ulp too high, which turns the greatest float into infinity."""
    long, short = maximum(tl.abs(a), tl.abs(b)), minimum(tl.abs(a), tl.abs(b))
    return tl.where(short < long * 2.0**-27, long, libdevice.hypot(a, b))


@triton.jit
def divide_sparse(a, b):
    """In float32, where `a` is often zero, which sends the GPU's exact division on a long way.

    The stand-in's quotient has the sign that is needed, and is infinite only if `b` is zero.
    """
    is_zero = a == 0
    return tl.div_rn(tl.where(is_zero, 2.0**-30, a), b) * tl.where(is_zero, a, 1.0)


@triton.jit
def any_lane(holds):
    if len(holds.shape) > 0:
        holds = tl.max(holds.to(tl.int32)) != 0
    return holds


@triton.jit
def integer_power(base, exponent):
    # A padding lane may hold a negative exponent, which shifting would never bring to zero.
    base, exponent = tl.broadcast(base, exponent)
    result = tl.full(base.shape, 1, base.dtype)
    while any_lane(exponent > 0):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base = base * base
        exponent = exponent >> 1
    return result


@triton.jit
def gcd(a, b):
    """Of unsigned integers."""
    a, b = tl.broadcast(a, b)
    while any_lane(b != 0):
        is_done = b == 0
        remainder = a % (b | is_done.to(b.dtype))
        a = tl.where(is_done, a, b)
        b = remainder
    return a


@triton.jit
def atomic_combine(pointer, x, mask, combine: tl.constexpr, neutral):
    """An atomic update that the hardware lacks, for elements of 4 or 8 bytes.

    A lane takes the element out, leaving `neutral`, and puts the result back. If it then finds
    that another lane has put something there meanwhile, it goes round again with that. A lane
    that would change nothing drops out, so a crowded maximum takes few rounds.
    """
    empty = tl.full(x.shape, 0, bits_of(x).dtype) + bits_of(neutral)
    cell = pointer.to(tl.pointer_type(empty.dtype), bitcast=True)
    while any_lane(mask):
        now = tl.load(cell, mask=mask, other=0, volatile=True)
        mask = mask & (bits_of(combine(now.to(x.dtype, bitcast=True), x)) != now)
        taken = tl.atomic_xchg(cell, empty, mask=mask, sem="relaxed")
        result = combine(taken.to(x.dtype, bitcast=True), x)
        found = tl.atomic_xchg(cell, bits_of(result), mask=mask, sem="relaxed")
        x = found.to(x.dtype, bitcast=True)
        mask = mask & (found != empty)


@triton.jit
def atomic_add_float32(pointer, x, mask):
    """The hardware's flushes subnormals, which only an `x` below 2**-100 can notice."""
    is_tiny = tl.abs(x) < 2.0**-100
    if any_lane(mask & is_tiny):
        tl.atomic_add(pointer, x, mask=mask & ~is_tiny, sem="relaxed")
        # Zeros are common, and change nothing but a -0.0.
        negative_zero = flip_sign(tl.full([], 0, tl.float32))
        old = tl.load(pointer, mask=mask & (x == 0), other=0.0)
        matters = (x != 0) | (bits_of(old) == bits_of(negative_zero))
        atomic_combine(pointer, x, mask & is_tiny & matters, add, negative_zero)
    else:
        tl.atomic_add(pointer, x, mask=mask, sem="relaxed")  # with this mask, four at a time


@triton.jit
def floor_quotient(a, b):
    """Python's `a // b` for a positive `b`. Triton's rounds towards zero."""
    return tl.where(a % b < 0, a // b - 1, a // b)


@triton.jit
def floor_remainder(a, b):
    return tl.where(a % b < 0, a % b + b, a % b)
