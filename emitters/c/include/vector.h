/* Template: what every vector type has. Loads and stores need no alignment. */

typedef V F(unaligned) __attribute__((aligned(1), may_alias));

RC_INLINE V F(load)(const T *source) { return *(const F(unaligned) *)source; }

RC_INLINE void F(store)(T *target, V x) { *(F(unaligned) *)target = x; }

/* Subtracting zero keeps -0.0, where adding it would not. */
RC_INLINE V F(splat)(T x) { return x - (V){0}; }

RC_INLINE V F(select)(MASK mask, V a, V b) { return (V)((mask & (MASK)a) | (~mask & (MASK)b)); }

#define COUNT_2(first) first, first + 1
#define COUNT_4(first) COUNT_2(first), COUNT_2(first + 2)
#define COUNT_8(first) COUNT_4(first), COUNT_4(first + 4)
#define COUNT_16(first) COUNT_8(first), COUNT_8(first + 8)
#define COUNT_32(first) COUNT_16(first), COUNT_16(first + 16)
#define COUNT_64(first) COUNT_32(first), COUNT_32(first + 32)
RC_INLINE V F(iota)(void) { return (V){RC_JOIN(COUNT_, L)(0)}; }
#undef COUNT_2
#undef COUNT_4
#undef COUNT_8
#undef COUNT_16
#undef COUNT_32
#undef COUNT_64

#if IN_X86_REGISTER
/* The builtins insist on these element types. */
typedef char F(as_bytes) __attribute__((vector_size(BYTES)));
typedef int F(as_ints) __attribute__((vector_size(BYTES)));
#endif

RC_INLINE int F(any)(MASK mask) {
#if IN_X86_REGISTER && BYTES == 64
    return __builtin_ia32_cvtb2mask512((F(as_bytes))mask) != 0;
#elif IN_X86_REGISTER && BYTES == 32
    return __builtin_ia32_pmovmskb256((F(as_bytes))mask) != 0;
#elif IN_X86_REGISTER
    return __builtin_ia32_pmovmskb128((F(as_bytes))mask) != 0;
#else
    int found = 0;
    EACH_LANE found |= mask[lane];
    return found != 0;
#endif
}

/* load_part and store_part touch only the first `count` elements, where 0 <= count <= L.
   AddressSanitizer does not check masked accesses, so it gets the portable form. */
#if IN_X86_REGISTER && RC_VECTOR_BYTES == 64 && !defined(__SANITIZE_ADDRESS__)

#if BYTES == 64
#define MASKED(name) __builtin_ia32_##name##512_mask
#elif BYTES == 32
#define MASKED(name) __builtin_ia32_##name##256_mask
#else
#define MASKED(name) __builtin_ia32_##name##128_mask
#endif

RC_INLINE u64 F(first_bytes)(int count) {
    return count >= L ? ~(u64)0 : ((u64)1 << count * sizeof(T)) - 1;
}

RC_INLINE V F(load_part)(const T *source, int count) {
    return (V)MASKED(loaddquqi)((const void *)source, (F(as_bytes)){0}, F(first_bytes)(count));
}

RC_INLINE void F(store_part)(T *target, V x, int count) {
    MASKED(storedquqi)((void *)target, (F(as_bytes))x, F(first_bytes)(count));
}
#undef MASKED

#elif IN_X86_REGISTER && RC_VECTOR_BYTES == 32 && BITS >= 32 && !defined(__SANITIZE_ADDRESS__)

#if BYTES == 32
#define MASKED(name) __builtin_ia32_##name##256
#else
#define MASKED(name) __builtin_ia32_##name
#endif

RC_INLINE F(as_ints) F(first_lanes)(int count) { return (F(as_ints))(F(iota)() < (T)count); }

RC_INLINE V F(load_part)(const T *source, int count) {
    return (V)MASKED(maskloadd)((const void *)source, F(first_lanes)(count));
}

RC_INLINE void F(store_part)(T *target, V x, int count) {
    MASKED(maskstored)((void *)target, F(first_lanes)(count), (F(as_ints))x);
}
#undef MASKED

#else

RC_INLINE V F(load_part)(const T *source, int count) {
    V x = {0};
    __builtin_memcpy(&x, source, (count < L ? count : L) * sizeof(T));
    return x;
}

RC_INLINE void F(store_part)(T *target, V x, int count) {
    __builtin_memcpy(target, &x, (count < L ? count : L) * sizeof(T));
}

#endif
