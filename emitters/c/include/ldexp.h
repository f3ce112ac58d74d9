/* Template: x * 2^n, rounded once. */

/* Takes as much out of n as a normal number can hold, and returns 2 to that power. */
RC_INLINE V F(take_factor)(LANES_OF(i32) *n) {
    LANES_OF(i32) zero = {0};
    LANES_OF(i32) part = F_OF(minimum, i32)(F_OF(maximum, i32)(*n, zero + 1 - BIAS), zero + BIAS);
    *n -= part;
    return FROM_BITS(CONVERT(UNSIGNED, part + BIAS) << MANTISSA_BITS);
}

RC_INLINE V F(ldexp)(V x, LANES_OF(i32) n) {
    /* The most extreme factor comes last, so an earlier product rounds only on its way to zero. */
    V last = F(take_factor)(&n), middle = F(take_factor)(&n), first = F(take_factor)(&n);
    return x * first * middle * last;
}
