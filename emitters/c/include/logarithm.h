/* Template: logarithms and the inverse hyperbolic functions. */
#include "coefficients.h"

/* Writes a positive, finite x as 2^n * m, where sqrt(1/2) <= m < sqrt(2), and returns m. */
RC_INLINE V F(split_exponent)(V x, V *n) {
    const T boost = BY_WIDTH(0x1p23, 0x1p52);
    MASK is_subnormal = x < SMALLEST_NORMAL;
    x = SELECT(is_subnormal, x * boost, x);

    /* The shift makes the exponent field step up at sqrt(2), not at 2. */
    UNSIGNED one = TO_BITS(SPLAT(1));
    UNSIGNED exponent = (TO_BITS(x) + (one - TO_BITS(SPLAT(CONSTANT(sqrt_half))))) >> MANTISSA_BITS;
    V m = FROM_BITS(TO_BITS(x) - (exponent << MANTISSA_BITS) + one);
    V offset = SELECT(is_subnormal, SPLAT(ROUNDER + BIAS + MANTISSA_BITS), SPLAT(ROUNDER + BIAS));
    *n = FROM_BITS(exponent | TO_BITS(SPLAT(ROUNDER))) - offset;
    return m;
}

/* The same, but returns ln(m). */
RC_INLINE V F(split_log)(V x, V *n) {
    /* ln(1 + f) = 2 arctanh(s), and 2s = f - sf, which leaves the exact f as the leading term. */
    V m = F(split_exponent)(x, n), f = m - 1, s = f / (m + 1), square = s * s;
    return F(multiply_add)(s, F(multiply_add)(square, POLYNOMIAL(log, square), -f), f);
}

/* The result, or what any logarithm gives if x is not positive and finite. */
RC_INLINE V F(log_or_special)(V x, V result) {
    V special = SELECT(x == 0, SPLAT(-INFINITE), SELECT(x < 0, SPLAT(NOT_A_NUMBER), x));
    return SELECT((x > 0) & (x < INFINITE), result, special);
}

/* n * (high + low) + rest, where n * high is exact. */
RC_INLINE V F(join_log)(V n, T high, T low, V rest) {
    return F(multiply_add)(n, SPLAT(high), F(multiply_add)(n, SPLAT(low), rest));
}

RC_INLINE V F(log)(V x) {
    V n, rest = F(split_log)(x, &n);
    return F(log_or_special)(x, F(join_log)(n, CONSTANT(ln_2_high), CONSTANT(ln_2_low), rest));
}

RC_INLINE V F(log2)(V x) {
    V n, rest = F(split_log)(x, &n);
    return F(log_or_special)(x, F(multiply_add)(rest, SPLAT(CONSTANT(log2_e)), n));
}

RC_INLINE V F(log10)(V x) {
    V n, rest = F(split_log)(x, &n) * CONSTANT(log10_e);
    V result = F(join_log)(n, CONSTANT(log10_2_high), CONSTANT(log10_2_low), rest);
    return F(log_or_special)(x, result);
}

RC_INLINE V F(log1p)(V x) {
    V sum = 1 + x, lost = x - (sum - 1);
    V n, rest = F(split_log)(sum, &n) + lost / sum;
    V result = F(join_log)(n, CONSTANT(ln_2_high), CONSTANT(ln_2_low), rest);
    return SELECT(x == 0, x, F(log_or_special)(sum, result));
}

/* ln(1 + excess), or ln(2x) where x is so large that the two agree and its square may overflow. */
RC_INLINE V F(log1p_or_log_double)(V excess, V x) {
    MASK is_large = x > (T)0x1p28;
    V result = F(log1p)(SELECT(is_large, x - 1, excess));
    return SELECT(is_large, result + CONSTANT(ln_2), result);
}

RC_INLINE V F(arcsinh)(V x) {
    V a = F(absolute)(x);
    V excess = a + a * a / (1 + F(sqrt)(F(multiply_add)(a, a, SPLAT(1))));
    return F(flip_sign)(F(log1p_or_log_double)(excess, a), x);
}

RC_INLINE V F(arccosh)(V x) {
    V t = x - 1, excess = t + F(sqrt)(F(multiply_add)(t, t, t + t));
    return SELECT(x < 1, SPLAT(NOT_A_NUMBER), F(log1p_or_log_double)(excess, x));
}

RC_INLINE V F(arctanh)(V x) {
    V a = F(absolute)(x);
    return F(flip_sign)((T)0.5 * F(log1p)((a + a) / (1 - a)), x);
}
