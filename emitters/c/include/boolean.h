/* Template: between NumPy's one-byte booleans and masks of the signed type T.

   GCC 12 converts most of these vectors one lane at a time unless it is told the instruction. */

#if IN_X86_REGISTER && defined(__SSE4_1__) && BITS > 8 && L <= 16
#if BITS == 16
#define EXTEND __builtin_ia32_pmovzxbw
#elif BITS == 32
#define EXTEND __builtin_ia32_pmovzxbd
#else
#define EXTEND __builtin_ia32_pmovzxbq
#endif

RC_INLINE V F(from_bool)(LANES_OF(u8) bytes) {
    typedef char sixteen_bytes __attribute__((vector_size(16)));
    typedef u64 two_words __attribute__((vector_size(16), unused));
#if L == 16
    sixteen_bytes padded = (sixteen_bytes)bytes;
#elif L == 8
    sixteen_bytes padded = (sixteen_bytes)(two_words){(u64)bytes};
#elif L == 4
    sixteen_bytes padded = (sixteen_bytes)(two_words){(u32)bytes};
#else
    sixteen_bytes padded = (sixteen_bytes)(two_words){(u16)bytes};
#endif
#if BYTES == 64 && BITS == 64
    typedef long long extended __attribute__((vector_size(64)));
    return (V)RC_JOIN(EXTEND, 512_mask)(padded, (extended){0}, -1) > 0;
#elif BYTES == 64
    return (V)RC_JOIN(EXTEND, 512_mask)(padded, (V){0}, -1) > 0;
#elif BYTES == 32
    return (V)RC_JOIN(EXTEND, 256)(padded) > 0;
#else
    return (V)RC_JOIN(EXTEND, 128)(padded) > 0;
#endif
}
#undef EXTEND

#else

/* GCC does keep to vectors when each conversion only doubles the width. */
RC_INLINE V F(from_bool)(LANES_OF(u8) bytes) {
    LANES_OF(i8) mask = (LANES_OF(i8))(bytes != 0);
#if BITS <= 16
    return CONVERT(V, mask);
#elif BITS == 32
    return CONVERT(V, CONVERT(LANES_OF(i16), mask));
#else
    return CONVERT(V, CONVERT(LANES_OF(i32), CONVERT(LANES_OF(i16), mask)));
#endif
}

#endif

RC_INLINE LANES_OF(u8) F(to_bool)(V mask) {
#if BITS == 8
    return (LANES_OF(u8))mask & 1;
#elif IN_X86_REGISTER && RC_VECTOR_BYTES == 64
    return CONVERT(LANES_OF(u8), mask & 1);
#elif IN_X86_REGISTER && defined(__SSSE3__)
    /* Byte i of the result is the first byte of lane i. Indices wrap round. */
    F(as_bytes) sources = {
        0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
#if BYTES == 32
        16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
#endif
    };
    F(as_bytes) packed = __builtin_shuffle((F(as_bytes))(mask & 1), sources * (BITS / 8));
    return RC_REINTERPRET(LANES_OF(u8), packed);
#elif BITS == 16
    return CONVERT(LANES_OF(u8), mask & 1);
#elif BITS == 32
    return CONVERT(LANES_OF(u8), CONVERT(LANES_OF(u16), mask & 1));
#else
    return CONVERT(LANES_OF(u8), CONVERT(LANES_OF(u16), CONVERT(LANES_OF(u32), mask & 1)));
#endif
}
