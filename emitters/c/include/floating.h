/* Template: the floating-point functions that are exact, or a few instructions long. */

#define X86(name, suffix) RC_JOIN(RC_JOIN(__builtin_ia32_##name, BY_WIDTH(ps, pd)), suffix)
#define CURRENT_ROUNDING 4
#if BYTES == 64
#define X86_CALL(name, a, ...) X86(name, 512_mask)(a, ##__VA_ARGS__, a, -1, CURRENT_ROUNDING)
#define X86_FMA(a, b, c) X86(vfmadd, 512_mask)(a, b, c, -1, CURRENT_ROUNDING)
#define X86_ROUND(x, mode) X86(rndscale, _mask)(x, mode, x, -1, CURRENT_ROUNDING)
#elif BYTES == 32
#define X86_CALL(name, ...) X86(name, 256)(__VA_ARGS__)
#define X86_FMA(a, b, c) X86(vfmadd, 256)(a, b, c)
#define X86_ROUND(x, mode) X86(round, 256)(x, mode)
#else
#define X86_CALL(name, ...) X86(name, )(__VA_ARGS__)
#define X86_FMA(a, b, c) X86(vfmadd, )(a, b, c)
#define X86_ROUND(x, mode) X86(round, )(x, mode)
#endif

/* Unrolled, so that the compiler can put the lanes together again. */
#define EACH_LANE_UNROLLED _Pragma("GCC unroll 16") EACH_LANE

/* Rounded once if the CPU can do that, and twice otherwise. */
RC_INLINE V F(multiply_add)(V a, V b, V c) {
#if IN_X86_REGISTER && defined(__FMA__)
    return X86_FMA(a, b, c);
#elif RC_HAS_FMA && defined(__clang__)
#pragma STDC FP_CONTRACT ON
    return a * b + c;
#elif RC_HAS_FMA
    EACH_LANE_UNROLLED LANE(a) = LIBM(fma)(LANE(a), LANE(b), LANE(c));
    return a;
#else
    return a * b + c;
#endif
}

/* `larger` and `smaller` give b if either is NaN. */
#if IN_X86_REGISTER
RC_INLINE V F(larger)(V a, V b) { return X86_CALL(max, a, b); }
RC_INLINE V F(smaller)(V a, V b) { return X86_CALL(min, a, b); }
RC_INLINE V F(sqrt)(V x) { return X86_CALL(sqrt, x); }
#else
RC_INLINE V F(larger)(V a, V b) { return SELECT(a > b, a, b); }
RC_INLINE V F(smaller)(V a, V b) { return SELECT(a < b, a, b); }
RC_INLINE V F(sqrt)(V x) {
    EACH_LANE_UNROLLED LANE(x) = LIBM(sqrt)(LANE(x));
    return x;
}
#endif

RC_INLINE V F(maximum)(V a, V b) { return SELECT(a != a, a, F(larger)(a, b)); }

RC_INLINE V F(minimum)(V a, V b) { return SELECT(a != a, a, F(smaller)(a, b)); }

/* Keeps NaN. */
RC_INLINE V F(clamp)(V x, T low, T high) {
    return F(smaller)(SPLAT(high), F(larger)(SPLAT(low), x));
}

RC_INLINE V F(absolute)(V x) { return FROM_BITS(TO_BITS(x) & ~SIGN_BIT); }

/* x, negated wherever `sign` has its sign bit set. */
RC_INLINE V F(flip_sign)(V x, V sign) {
    return FROM_BITS(TO_BITS(x) ^ (TO_BITS(sign) & SIGN_BIT));
}

RC_INLINE V F(copysign)(V x, V sign) { return F(flip_sign)(F(absolute)(x), sign); }

#if IN_X86_REGISTER && defined(__SSE4_1__)
#define ROUNDING(name, function, mode) \
    RC_INLINE V name(V x) { return X86_ROUND(x, mode); }
#else
#define ROUNDING(name, function, mode)                  \
    RC_INLINE V name(V x) {                             \
        EACH_LANE_UNROLLED LANE(x) = function(LANE(x)); \
        return x;                                       \
    }
#endif
ROUNDING(F(rint), LIBM(rint), 8)
ROUNDING(F(floor), LIBM(floor), 9)
ROUNDING(F(ceil), LIBM(ceil), 10)
ROUNDING(F(trunc), LIBM(trunc), 11)

RC_INLINE V F(fmod)(V x, V y) {
    EACH_LANE LANE(x) = LIBM(fmod)(LANE(x), LANE(y));
    return x;
}

RC_INLINE V F(hypot)(V x, V y) {
    /* Scaling by a power of two is exact, and keeps the larger square in range. */
    const T limit = BY_WIDTH(0x1p50, 0x1p500), step = BY_WIDTH(0x1p90, 0x1p600);
    V a = F(absolute)(x), b = F(absolute)(y), peak = F(larger)(a, b);
    V scale = SELECT(peak > limit, SPLAT(1 / step), SPLAT(1));
    scale = SELECT(peak < 1 / limit, SPLAT(step), scale);
    V c = a * scale, d = b * scale;
    V length = F(sqrt)(F(multiply_add)(c, c, d * d)) / scale;
    return SELECT((a == INFINITE) | (b == INFINITE), SPLAT(INFINITE), length);
}

/* Horner's rule, with the lowest power first. The polynomials for f64 are long, so they take two
   terms a step, which halves the chain of dependent instructions. */
RC_INLINE V F(polynomial)(V x, const T *coefficients, int terms) {
    V sum = SPLAT(coefficients[--terms]);
#if BITS == 32
    _Pragma("GCC unroll 16") while (terms > 0)
        sum = F(multiply_add)(sum, x, SPLAT(coefficients[--terms]));
#else
    if (terms % 2) sum = F(multiply_add)(sum, x, SPLAT(coefficients[--terms]));
    _Pragma("GCC unroll 16") for (; terms > 0; terms -= 2) {
        V pair = F(multiply_add)(SPLAT(coefficients[terms - 1]), x, SPLAT(coefficients[terms - 2]));
        sum = F(multiply_add)(sum, x * x, pair);
    }
#endif
    return sum;
}

#undef X86
#undef CURRENT_ROUNDING
#undef X86_CALL
#undef X86_FMA
#undef X86_ROUND
#undef EACH_LANE_UNROLLED
#undef ROUNDING
