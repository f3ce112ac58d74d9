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
