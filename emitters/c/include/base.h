/* The scalar types, and what the rest of the headers need to know about the machine.

   No system header is included anywhere: math.h costs 10 ms a module, and immintrin.h 370.
   Macros that outlive the preamble start with RC_, so that kernels may use any other name. */
#pragma once

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef _Bool bool;
typedef float f32;
typedef double f64;
typedef u16 f16;  /* a bit pattern */
typedef u16 bf16; /* a bit pattern */

#define RC_INLINE static inline __attribute__((always_inline, unused))
#define RC_PASTE(a, b) a##b
#define RC_JOIN(a, b) RC_PASTE(a, b)
#define RC_VECTOR(type, lanes) RC_JOIN(RC_JOIN(type, x), lanes)

/* The same bytes as another type. If that type is the smaller one, the first of them. */
#define RC_REINTERPRET(type, value)                                         \
    ({                                                                      \
        __auto_type rc_value = (value);                                     \
        union { __typeof__(rc_value) from; type to; } rc_both = {rc_value}; \
        rc_both.to;                                                         \
    })

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define RC_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define RC_VECTOR_BYTES 32
#else
#define RC_VECTOR_BYTES 16
#endif

#if defined(__FMA__) || defined(__FP_FAST_FMA) || defined(__ARM_FEATURE_FMA)
#define RC_HAS_FMA 1
#else
#define RC_HAS_FMA 0
#endif

/* Clang turns the portable code into the right instructions, and renames its builtins from one
   release to the next. GCC needs the builtins, and keeps them. */
#if defined(__x86_64__) && !defined(__clang__)
#define RC_X86_BUILTINS 1
#else
#define RC_X86_BUILTINS 0
#endif

#define RC_VECTOR_TYPE(type, lanes) \
    typedef type type##x##lanes __attribute__((vector_size(sizeof(type) * lanes)));

/* Declares i8x8, f32x8 and the rest. A repeated typedef is harmless. */
#define RC_VECTOR_TYPES(lanes)                             \
    RC_VECTOR_TYPE(i8, lanes) RC_VECTOR_TYPE(u8, lanes)    \
    RC_VECTOR_TYPE(i16, lanes) RC_VECTOR_TYPE(u16, lanes)  \
    RC_VECTOR_TYPE(i32, lanes) RC_VECTOR_TYPE(u32, lanes)  \
    RC_VECTOR_TYPE(i64, lanes) RC_VECTOR_TYPE(u64, lanes)  \
    RC_VECTOR_TYPE(f32, lanes) RC_VECTOR_TYPE(f64, lanes)  \
    RC_VECTOR_TYPE(f16, lanes) RC_VECTOR_TYPE(bf16, lanes)

/* Define a function of vectors wider than a register by the same function of `native` lanes.
   Left to itself, GCC would compare such vectors one lane at a time. */
#define RC_UNARY_IN_PIECES(op, type, lanes, native)                               \
    RC_INLINE type##x##lanes op##_##type##x##lanes(type##x##lanes x) {            \
        union { type##x##lanes whole; type##x##native piece[lanes / native]; }    \
            a = {x};                                                              \
        _Pragma("GCC unroll 2") for (int i = 0; i < lanes / native; i++)          \
            a.piece[i] = op##_##type##x##native(a.piece[i]);                      \
        return a.whole;                                                           \
    }

#define RC_BINARY_IN_PIECES(op, type, lanes, native)                                     \
    RC_INLINE type##x##lanes op##_##type##x##lanes(type##x##lanes x, type##x##lanes y) { \
        union { type##x##lanes whole; type##x##native piece[lanes / native]; }           \
            a = {x}, b = {y};                                                            \
        _Pragma("GCC unroll 2") for (int i = 0; i < lanes / native; i++)                 \
            a.piece[i] = op##_##type##x##native(a.piece[i], b.piece[i]);                 \
        return a.whole;                                                                  \
    }
