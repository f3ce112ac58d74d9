/* Template: x to the power y. The logarithm needs more bits than the result has. f32 finds them
   in f64, and f64 in pairs of numbers, whose products need a fused multiply-add. */

#if BITS == 32

RC_INLINE V F(positive_power)(V x, V y) {
    LANES_OF(f64) exponent = CONVERT(LANES_OF(f64), y) * F_OF(log2, f64)(CONVERT(LANES_OF(f64), x));
    return CONVERT(V, F_OF(exp2, f64)(exponent));
}

#elif RC_HAS_FMA

/* a + b and a * b. What rounding takes from them is added to `low`. a is 0, or the larger. */
RC_INLINE V F(long_sum)(V a, V b, V *low) {
    V sum = a + b;
    *low += a - sum + b;
    return sum;
}

RC_INLINE V F(long_product)(V a, V b, V *low) {
    V product = a * b;
    *low += F(multiply_add)(a, b, -product);
    return product;
}

/* ln(x), as the result plus `low`, to 64 bits. It follows split_log. */
RC_INLINE V F(long_log)(V x, V *low) {
    V n, m = F(split_exponent)(x, &n);
    V f = m - 1, divisor = m + 1, inverse = 1 / divisor, s = f * inverse;
    V s_low = (F(multiply_add)(-s, divisor, f) - s * (1 - divisor + m)) * inverse;

    const T two_thirds = 2.0 / 3, two_thirds_low = 0x1p-53 / 3;
    V square_low = SPLAT(0), square = F(long_product)(s, s, &square_low);
    V cube_low = square_low * s, cube = F(long_product)(square, s, &cube_low);
    V rest = F(multiply_add)(square, POLYNOMIAL(long_log, square), SPLAT(two_thirds_low));
    V slope = F(multiply_add)(square + square, 1 + square, SPLAT(2));
    *low = F(multiply_add)(s_low, slope, cube_low * two_thirds);
    *low = F(multiply_add)(n, SPLAT(CONSTANT(ln_2_low)), *low);

    V sum = F(long_sum)(n * CONSTANT(ln_2_high), s + s, low);
    sum = F(long_sum)(sum, F(long_product)(cube, SPLAT(two_thirds), low), low);
    return F(long_sum)(sum, cube * rest, low);
}

/* The error is so near to half an ulp that a result which can be exact, like 10^15, is. */
RC_INLINE V F(positive_power)(V x, V y) {
    V low, high = F(log_or_special)(x, F(long_log)(x, &low));
    low *= y;
    high = F(long_product)(high, y, &low);
    low = SELECT(F(absolute)(high) < 746, low, SPLAT(0));
    high = F(clamp)(high, -746, 710);

    V rounded = F(multiply_add)(high, SPLAT(CONSTANT(log2_e)), SPLAT(ROUNDER + 2 * BIAS));
    V n = rounded - (ROUNDER + 2 * BIAS), r_low = SPLAT(0);
    high = F(multiply_add)(n, SPLAT(-CONSTANT(ln_2_high)), high);
    V r = F(long_sum)(high, F(multiply_add)(n, SPLAT(-CONSTANT(ln_2_low)), low), &r_low);
    V tail = F(multiply_add)(r * r, POLYNOMIAL(exp, r), F(multiply_add)(r_low, r, r_low));
    V head = F(long_sum)(SPLAT(1), r, &tail);
    return F(scale_exp)(head + tail - 1, TO_BITS(rounded));
}

#else

RC_INLINE V F(positive_power)(V x, V y) {
    EACH_LANE LANE(x) = LIBM(pow)(LANE(x), LANE(y));
    return x;
}

#endif

RC_INLINE V F(power)(V x, V y) {
    V a = F(absolute)(x), result = F(positive_power)(a, y);
    V whole = F(trunc)(y), half = whole * (T)0.5;
    result = SELECT((whole == y) & (F(trunc)(half) != half), F(flip_sign)(result, x), result);
    result = SELECT((x < 0) & (a < INFINITE) & (whole != y), SPLAT(NOT_A_NUMBER), result);
    MASK is_one = (y == 0) | (x == 1) | ((a == 1) & (F(absolute)(y) == INFINITE));
    return SELECT(is_one, SPLAT(1), result);
}
