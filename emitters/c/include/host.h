/* What host programs with run-time sizes and loops are written with. The macros use the locals
   `given`, `runtime`, `scratch`, `status`, `fuel` and `deadline`, and the label `done`. */
#pragma once
#include "attention.h"
#include "kernel.h"
#include "product.h"

/* Any other status is 0, or the number of the check that failed. interface.py has these too. */
enum { RC_OUT_OF_MEMORY = -1, RC_PYTHON_RAISED = -2 };

/* For a long host program that computes nothing itself, and so has nothing to gain. */
#ifdef __clang__
#define RC_UNOPTIMISED __attribute__((optnone, noinline))
#else
#define RC_UNOPTIMISED __attribute__((optimize("O0", "wrapv")))
#endif

/* For one with scalar loops. At -O2, GCC vectorises none that needs a remainder or a test for
   overlap. Before version 12, this attribute would also reset the command line's options. */
#if __GNUC__ >= 12 && !defined(__clang__)
#define RC_VECTORISED __attribute__((optimize("vect-cost-model=dynamic")))
#else
#define RC_VECTORISED
#endif

#define RC_FAIL(reason) do { status = (reason); goto done; } while (0)

/* Each clock counts calls and nanoseconds. */
#define RC_START_CLOCK(k) (given->rc_clocks[k][0]++, given->rc_clocks[k][1] -= runtime->now())
#define RC_STOP_CLOCK(k) (given->rc_clocks[k][1] += runtime->now())

#define RC_SWAP(a, b) do { __auto_type rc_held = a; a = b; b = rc_held; } while (0)

/* Declares a temporary. For AddressSanitizer it has memory of its own, so that an overrun shows. */
#ifdef __SANITIZE_ADDRESS__
RC_INLINE void rc_free(void **memory) { __builtin_free(*memory); }
#define RC_TEMPORARY(type, name, offset, count)                        \
    type *name = __builtin_malloc(rc_max(count, 0) * sizeof(type));    \
    __attribute__((cleanup(rc_free))) void *rc_memory_of_##name = name
#else
#define RC_TEMPORARY(type, name, offset, count) type *name = (type *)(scratch + (offset))
#endif

/* A number of bytes, given also its value in floating point, which cannot wrap round. */
#define RC_CHECKED(exact, roughly) ((roughly) < 0x1p62 ? (exact) : (i64)1 << 62)

/* As RC_RUN or as RC_RUN_PARALLEL, according to the estimated instructions in `work`. */
#define RC_RUN_SIZED(kernel, items, work, ...)                                           \
    do {                                                                                 \
        const void *arguments[] = {__VA_ARGS__};                                         \
        const i64 rc_items = (items), rc_work = (work);                                  \
        if (rc_work < RC_PARALLEL_COST)                                                  \
            kernel(arguments, 0, rc_items);                                              \
        else                                                                             \
            runtime->parallel(kernel, arguments, rc_items,                               \
                              1 + (i64)((f64)RC_CHUNK_COST * rc_items / (rc_work + 1))); \
    } while (0)

/* The last arguments are the fields of an rc_product. */
#define RC_MULTIPLY(function, ...) \
    do { if (function(runtime, &(rc_product){__VA_ARGS__})) RC_FAIL(RC_OUT_OF_MEMORY); } while (0)

/* And here of an rc_attention. */
#define RC_ATTEND(function, ...) \
    do { if (function(runtime, &(rc_attention){__VA_ARGS__})) RC_FAIL(RC_OUT_OF_MEMORY); } while (0)

/* Room for `bytes` in a buffer that has `room`. It doubles, unless memory is too short for that. */
#define RC_RESERVE(buffer, room, bytes)                                    \
    do {                                                                   \
        const i64 rc_bytes = (bytes);                                      \
        if (RC_UNLIKELY(rc_bytes > room)) {                                \
            runtime->release(buffer);                                      \
            buffer = runtime->allocate(room = rc_max(rc_bytes, 2 * room)); \
            if (!buffer) buffer = runtime->allocate(room = rc_bytes);      \
            if (!buffer) RC_FAIL(RC_OUT_OF_MEMORY);                        \
        }                                                                  \
    } while (0)

/* A loop counts down estimated instructions. So many take 0.3 ms, or 30 if all miss the cache,
   against 25 ns to read the clock. */
#define RC_FUEL 1000000

#define RC_POLL(work)                                                                           \
    do {                                                                                        \
        if (RC_UNLIKELY((fuel -= (work)) < 0)) {                                                \
            fuel = RC_FUEL;                                                                     \
            if (runtime->is_interrupted(given->callback, &deadline)) RC_FAIL(RC_PYTHON_RAISED); \
        }                                                                                       \
    } while (0)

/* Where a chunk of at most `turns` ends, given that first < stop. */
RC_INLINE i64 rc_chunk_end(i64 first, i64 stop, i64 turns) {
    return (u64)stop - (u64)first > (u64)turns ? first + turns : stop;
}
