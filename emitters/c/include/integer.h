/* Template: NumPy's integer functions. */

RC_INLINE V F(maximum)(V a, V b) { return SELECT(a > b, a, b); }

RC_INLINE V F(minimum)(V a, V b) { return SELECT(a < b, a, b); }

/* Unsigned, so that the most negative number has one too. */
RC_INLINE UNSIGNED F(magnitude)(V x) { return (UNSIGNED)SELECT(x < 0, (V)(-(UNSIGNED)x), x); }

/* Wraps round. The caller has checked that the exponent is not negative. */
RC_INLINE V F(power)(V base, V exponent) {
    V result = SPLAT(1);
    for (UNSIGNED rest = (UNSIGNED)exponent; ANY(rest != 0); rest >>= 1) {
        result = SELECT((rest & 1) != 0, result * base, result);
        base *= base;
    }
    return result;
}

RC_INLINE V F(gcd)(V x, V y) {
    UNSIGNED first = F(magnitude)(x), second = F(magnitude)(y);
    EACH_LANE {
        RC_JOIN(u, BITS) a = LANE(first), b = LANE(second);
        while (b != 0) {
            RC_JOIN(u, BITS) remainder = a % b;
            a = b;
            b = remainder;
        }
        LANE(first) = a;
    }
    return (V)first;
}

/* NumPy counts the bits of the magnitude. */
RC_INLINE V F(bitwise_count)(V x) {
    UNSIGNED count = F(magnitude)(x);
#if L == 1
    return __builtin_popcountll(count);
#else
    /* Sum within fields of 2, 4 and 8 bits, and then sum the bytes. */
    const RC_JOIN(u, BITS) ones = -1, pairs = ones / 3, nibbles = ones / 5, bytes = ones / 17;
    count -= count >> 1 & pairs;
    count = (count & nibbles) + (count >> 2 & nibbles);
    count = (count + (count >> 4)) & bytes;
    _Pragma("GCC unroll 3") for (int shift = 8; shift < BITS; shift *= 2) count += count >> shift;
    return (V)(count & 127);
#endif
}
