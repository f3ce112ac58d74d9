/* Template: x to the power y. The logarithm needs more bits than the result has. f32 finds them
   in f64, and f64 leaves the job to libm. */

#if BITS == 32

RC_INLINE V F(power)(V x, V y) {
    V a = F(absolute)(x);
    LANES_OF(f64) exponent = CONVERT(LANES_OF(f64), y) * F_OF(log2, f64)(CONVERT(LANES_OF(f64), a));
    V result = CONVERT(V, F_OF(exp2, f64)(exponent));

    V whole = F(trunc)(y), half = whole * (T)0.5;
    result = SELECT((whole == y) & (F(trunc)(half) != half), F(flip_sign)(result, x), result);
    result = SELECT((x < 0) & (a < INFINITE) & (whole != y), SPLAT(NOT_A_NUMBER), result);
    MASK is_one = (y == 0) | (x == 1) | ((a == 1) & (F(absolute)(y) == INFINITE));
    return SELECT(is_one, SPLAT(1), result);
}

#else

RC_INLINE V F(power)(V x, V y) {
    EACH_LANE LANE(x) = LIBM(pow)(LANE(x), LANE(y));
    return x;
}

#endif
