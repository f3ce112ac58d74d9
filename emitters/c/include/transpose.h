/* Template: transposes a square of L vectors, in registers. */

#ifdef __clang__
#define MIXED(a, b, source, distance) \
    __builtin_shufflevector(a, b, RC_JOIN(SOURCES_, L)(source, distance, 0))
#else
#define MIXED(a, b, source, distance) \
    __builtin_shuffle(a, b, (MASK){RC_JOIN(SOURCES_, L)(source, distance, 0)})
#endif
#define SOURCES_2(f, d, lane) f(d, (lane)), f(d, (lane + 1))
#define SOURCES_4(f, d, lane) SOURCES_2(f, d, lane), SOURCES_2(f, d, lane + 2)
#define SOURCES_8(f, d, lane) SOURCES_4(f, d, lane), SOURCES_4(f, d, lane + 4)
#define SOURCES_16(f, d, lane) SOURCES_8(f, d, lane), SOURCES_8(f, d, lane + 8)
#define FOR_UPPER(distance, lane) (lane & distance ? L + lane - distance : lane)
#define FOR_LOWER(distance, lane) (lane & distance ? L + lane : lane + distance)

/* In each square of twice this side, the two quarters off the diagonal change places. */
#define EXCHANGE(side)                                                \
    _Pragma("GCC unroll 16") for (int row = 0; row < L; row++) {      \
        if (row & side) continue;                                     \
        const V upper = rows[row], lower = rows[row + side];          \
        rows[row] = MIXED(upper, lower, FOR_UPPER, side);             \
        rows[row + side] = MIXED(upper, lower, FOR_LOWER, side);      \
    }

RC_INLINE void F(transpose)(V *rows) {
    EXCHANGE(1)
#if L > 2
    EXCHANGE(2)
#endif
#if L > 4
    EXCHANGE(4)
#endif
#if L > 8
    EXCHANGE(8)
#endif
}

#undef MIXED
#undef SOURCES_2
#undef SOURCES_4
#undef SOURCES_8
#undef SOURCES_16
#undef FOR_UPPER
#undef FOR_LOWER
#undef EXCHANGE
