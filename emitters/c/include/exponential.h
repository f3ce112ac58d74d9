/* Template: exponentials and the hyperbolic functions.

   All write e^x as 2^n * e^r, where n is an integer and |r| <= ln(2) / 2. */
#include "coefficients.h"

/* e^r - 1 */
RC_INLINE V F(reduced_expm1)(V r) { return F(multiply_add)(r * r, POLYNOMIAL(exp, r), r); }

/* Returns e^r - 1, and leaves n + offset in the low bits of `exponent`. */
RC_INLINE V F(split_exp)(V x, T offset, UNSIGNED *exponent) {
    V rounded = F(multiply_add)(x, SPLAT(CONSTANT(log2_e)), SPLAT(ROUNDER + offset));
    V n = rounded - (ROUNDER + offset);
    V r = F(multiply_add)(n, SPLAT(-CONSTANT(ln_2_high)), x);
    *exponent = TO_BITS(rounded);
    return F(reduced_expm1)(F(multiply_add)(n, SPLAT(-CONSTANT(ln_2_low)), r));
}

/* (1 + excess) * 2^n, given n + 2 * BIAS. Two factors reach the subnormals and infinity. */
RC_INLINE V F(scale_exp)(V excess, UNSIGNED exponent) {
    UNSIGNED half = exponent >> 1;
    V first = FROM_BITS(half << MANTISSA_BITS);
    V second = FROM_BITS((exponent - half) << MANTISSA_BITS);
    return F(multiply_add)(excess, first, first) * second;
}

/* Each clamp below is to just beyond where the result stops changing. */

RC_INLINE V F(exp)(V x) {
    UNSIGNED exponent;
    x = F(clamp)(x, BY_WIDTH(-105, -746), BY_WIDTH(89, 710));
    V excess = F(split_exp)(x, 2 * BIAS, &exponent);
    return F(scale_exp)(excess, exponent);
}

RC_INLINE V F(exp2)(V x) {
    x = F(clamp)(x, BY_WIDTH(-151, -1076), BIAS + 2);
    V rounded = x + (ROUNDER + 2 * BIAS);
    V r = (x - (rounded - (ROUNDER + 2 * BIAS))) * CONSTANT(ln_2);
    return F(scale_exp)(F(reduced_expm1)(r), TO_BITS(rounded));
}

/* (e^x - subtrahend) / 2^shift. The shift keeps 2^n finite for as long as the result is. */
RC_INLINE V F(shifted_exp)(V x, T subtrahend, int shift) {
    UNSIGNED exponent;
    V excess = F(split_exp)(x, BIAS - shift, &exponent);
    V scale = FROM_BITS(exponent << MANTISSA_BITS);
    return F(multiply_add)(excess, scale, scale - subtrahend / (1 << shift));
}

/* For a function that is x near zero, where a shift would lose the last bits of a subnormal. */
RC_INLINE V F(unless_tiny)(V x, V result) {
    return SELECT(F(absolute)(x) < (T)0x1p-60, x, result);
}

RC_INLINE V F(expm1)(V x) {
    return F(unless_tiny)(x, 2 * F(shifted_exp)(F(clamp)(x, -40, BY_WIDTH(89, 710)), 1, 1));
}

RC_INLINE V F(tanh)(V x) {
    V a = F(smaller)(SPLAT(20), F(absolute)(x));
    V grown = F(shifted_exp)(a + a, 1, 0);
    return F(flip_sign)(grown / (grown + 2), x);
}

RC_INLINE V F(sinh)(V x) {
    V a = F(smaller)(SPLAT(BY_WIDTH(89.5, 710.5)), F(absolute)(x));
    V quarter = F(shifted_exp)(a, 1, 2);
    V result = 2 * quarter + (T)0.5 * quarter / (quarter + (T)0.25);
    return F(unless_tiny)(x, F(flip_sign)(result, x));
}

RC_INLINE V F(cosh)(V x) {
    V a = F(smaller)(SPLAT(BY_WIDTH(89.5, 710.5)), F(absolute)(x));
    V quarter = F(shifted_exp)(a, 0, 2);
    return 2 * quarter + (T)0.125 / quarter;
}
