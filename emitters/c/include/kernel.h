/* What generated kernels and host programs are written with. */
#pragma once
#include "base.h"

/* Inlining a kernel into each of its launches would only cost compile time. GCC must not look
   inside one at all: GCC 12 takes some strength-reduced addresses for null pointers, concludes
   that the kernel has no effect, and drops the call. */
#ifdef __clang__
#define RC_KERNEL __attribute__((noinline, visibility("hidden"))) void
#else
#define RC_KERNEL __attribute__((noipa, visibility("hidden"))) void
#endif

#define RC_OUTLINED static __attribute__((noinline))

/* A scalar product. GCC 12 vectorises `a * b - c` beside `d * e + f` as one fused instruction,
   in spite of -ffp-contract=off. */
#if __GNUC__ >= 12 && !defined(__clang__)
#define RC_ROUNDED(product) __builtin_assoc_barrier(product)
#else
#define RC_ROUNDED(product) (product)
#endif

#define RC_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define RC_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#define RC_MIN(a, b) ((a) < (b) ? (a) : (b))
#define RC_MAX(a, b) ((a) > (b) ? (a) : (b))

RC_INLINE i64 rc_min(i64 a, i64 b) { return RC_MIN(a, b); }
RC_INLINE i64 rc_max(i64 a, i64 b) { return RC_MAX(a, b); }

/* Python's // and % on sizes. A divisor is positive wherever the result is used. */
RC_INLINE i64 rc_quotient(i64 a, i64 b) {
    const u64 flip = a >> 63;
    return ((a ^ flip) / rc_max(b, 1)) ^ flip;
}
RC_INLINE i64 rc_remainder(i64 a, i64 b) { return a - rc_quotient(a, b) * rc_max(b, 1); }

/* The elements of a vector's initialiser: `value` for each `lane`, counting from `first`. */
#define RC_LANES_1(first, value) ({ const int lane = first; value; })
#define RC_LANES_2(first, value) RC_LANES_1(first, value), RC_LANES_1(first + 1, value)
#define RC_LANES_4(first, value) RC_LANES_2(first, value), RC_LANES_2(first + 2, value)
#define RC_LANES_8(first, value) RC_LANES_4(first, value), RC_LANES_4(first + 4, value)
#define RC_LANES_16(first, value) RC_LANES_8(first, value), RC_LANES_8(first + 8, value)
#define RC_LANES_32(first, value) RC_LANES_16(first, value), RC_LANES_16(first + 16, value)
#define RC_LANES_64(first, value) RC_LANES_32(first, value), RC_LANES_32(first + 32, value)

#define RC_EACH_LANE(count) _Pragma("GCC unroll 16") for (int lane = 0; lane < (count); lane++)

/* The data of a NumPy array, from the address of its object. NumPy's ABI puts the pointer
   right after Python's object header. */
#define RC_DATA(object, header_bytes) (*(void **)((char *)(object) + (header_bytes)))

#define RC_RUN(kernel, items, ...) \
    do { const void *arguments[] = {__VA_ARGS__}; kernel(arguments, 0, items); } while (0)

#define RC_RUN_PARALLEL(runtime, kernel, items, grain, ...) \
    do {                                                    \
        const void *arguments[] = {__VA_ARGS__};            \
        (runtime)->parallel(kernel, arguments, items, grain); \
    } while (0)
