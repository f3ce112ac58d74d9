/* Template, for T = f32: to and from the 16-bit floats. Narrowing rounds to nearest even. */

#define HALVES LANES_OF(u16)

RC_INLINE V F_OF(widen, bf16)(HALVES half) {
#if L > 1 && BYTES <= RC_VECTOR_BYTES /* GCC would convert each half of the vector in turn */
    const UNSIGNED bits = {RC_JOIN(RC_LANES_, L)(0, half[lane])};
    return FROM_BITS(bits << 16);
#else
    return FROM_BITS(CONVERT(UNSIGNED, half) << 16);
#endif
}

/* Rounds away the low `count` bits. */
RC_INLINE UNSIGNED F(round_off)(UNSIGNED bits, int count) {
    return (bits + ((1u << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

RC_INLINE UNSIGNED F(select_bits)(MASK mask, UNSIGNED a, UNSIGNED b) {
    return TO_BITS(SELECT(mask, FROM_BITS(a), FROM_BITS(b)));
}

RC_INLINE HALVES F_OF(narrow, bf16)(V x) {
    /* Rounding could carry a NaN into infinity or zero. */
    UNSIGNED quiet = TO_BITS(x) >> 16 | 0x40;
    return CONVERT(HALVES, F(select_bits)(x != x, quiet, F(round_off)(TO_BITS(x), 16)));
}

#if defined(__F16C__) && defined(__clang__) && L > 1

typedef __fp16 F(as_halves) __attribute__((vector_size(2 * L)));

RC_INLINE V F_OF(widen, f16)(HALVES half) { return CONVERT(V, (F(as_halves))half); }

RC_INLINE HALVES F_OF(narrow, f16)(V x) { return (HALVES)CONVERT(F(as_halves), x); }

#elif defined(__F16C__) && RC_X86_BUILTINS && (L <= 8 || IN_X86_REGISTER)

RC_INLINE V F_OF(widen, f16)(HALVES half) {
#if L == 16
    return __builtin_ia32_vcvtph2ps512_mask((i16x16)half, (V){0}, -1, 4);
#elif L == 8
    return __builtin_ia32_vcvtph2ps256((i16x8)half);
#else
    typedef i16 eight_halves __attribute__((vector_size(16)));
    eight_halves padded = {0};
    __builtin_memcpy(&padded, &half, sizeof half);
    return RC_REINTERPRET(V, __builtin_ia32_vcvtph2ps(padded));
#endif
}

RC_INLINE HALVES F_OF(narrow, f16)(V x) {
#if L == 16
    return (HALVES)__builtin_ia32_vcvtps2ph512_mask(x, 0, (i16x16){0}, -1);
#elif L == 8
    return (HALVES)__builtin_ia32_vcvtps2ph256(x, 0);
#else
    typedef f32 four_floats __attribute__((vector_size(16)));
    four_floats padded = {0};
    __builtin_memcpy(&padded, &x, sizeof x);
    return RC_REINTERPRET(HALVES, __builtin_ia32_vcvtps2ph(padded, 0));
#endif
}

#else

/* An f16 has 13 fewer bits of mantissa than an f32, and a bias that is 112 less. */

RC_INLINE V F_OF(widen, f16)(HALVES half) {
    UNSIGNED bits = CONVERT(UNSIGNED, half), magnitude = (bits & 0x7fff) << 13;
    V subnormal = FROM_BITS(magnitude + (113u << 23)) - 0x1p-14f;
    V result = FROM_BITS(magnitude + (112u << 23));
    result = SELECT(result < 0x1p-14f, subnormal, result);
    result = SELECT(result >= 0x1p16f, FROM_BITS(magnitude | 0x7f800000), result);
    return FROM_BITS(TO_BITS(result) | (bits & 0x8000) << 16);
}

RC_INLINE HALVES F_OF(narrow, f16)(V x) {
    UNSIGNED magnitude = TO_BITS(x) & 0x7fffffff;
    V a = SELECT(FROM_BITS(magnitude) > 0x1p16f, SPLAT(0x1p16f), FROM_BITS(magnitude));
    /* The last place of 0.5 is worth the smallest f16, so this sum does the rounding. */
    UNSIGNED subnormal = TO_BITS(a + 0.5f) - TO_BITS(SPLAT(0.5f));
    UNSIGNED bits = F(round_off)(TO_BITS(a) - (112u << 23), 13);
    bits = F(select_bits)(a < 0x1p-14f, subnormal, bits);
    bits = F(select_bits)(x != x, (magnitude >> 13 & 0x3ff) | 0x7e00, bits);
    return CONVERT(HALVES, bits | (TO_BITS(x) >> 16 & 0x8000));
}

#endif
#undef HALVES
