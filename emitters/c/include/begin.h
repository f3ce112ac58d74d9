/* Opens an instance of the template headers, which end.h closes:

       #define T f32
       #define L 8
       #include "begin.h"
       #include "memory.h"
       #include "end.h"

   A template is written once, in the words defined here, for every element type T and every lane
   count L. With L = 1 it is scalar code, so scalars and vectors give the same bits. A comparison
   gives 1 in a scalar and -1 in a vector, so masks are only combined with & and |, and SELECTed. */

#define BITS_i8 8
#define BITS_u8 8
#define BITS_i16 16
#define BITS_u16 16
#define BITS_f16 16
#define BITS_bf16 16
#define BITS_i32 32
#define BITS_u32 32
#define BITS_f32 32
#define BITS_i64 64
#define BITS_u64 64
#define BITS_f64 64
#define BITS RC_JOIN(BITS_, T)
#define BYTES (BITS / 8 * L)

#define V LANES_OF(T)
#define MASK LANES_OF(RC_JOIN(i, BITS))
#define UNSIGNED LANES_OF(RC_JOIN(u, BITS))
#define F(name) RC_JOIN(name##_, V)
#define F_OF(name, type) RC_JOIN(name##_, LANES_OF(type))
#define EACH_LANE for (int lane = 0; lane < L; lane++)
#define TO_BITS(x) BIT_CAST(UNSIGNED, x)
#define FROM_BITS(bits) BIT_CAST(V, bits)

/* Whether V is exactly an x86 register, which the builtins need. */
#define IN_X86_REGISTER (RC_X86_BUILTINS && BYTES >= 16 && BYTES <= RC_VECTOR_BYTES)

#if L == 1
#define LANES_OF(type) type
#define LANE(x) (x)
#define BIT_CAST(type, x) RC_REINTERPRET(type, x)
#define CONVERT(type, x) ((type)(x))
#define SPLAT(x) ((T)(x))
#define SELECT(mask, a, b) ((mask) ? (a) : (b))
#define ANY(mask) (mask)
#else
#define LANES_OF(type) RC_VECTOR(type, L)
#define LANE(x) (x)[lane]
#define BIT_CAST(type, x) ((type)(x))
#define CONVERT(type, x) __builtin_convertvector(x, type)
#define SPLAT(x) F(splat)(x)
#define SELECT(mask, a, b) F(select)((MASK)(mask), a, b)
#define ANY(mask) F(any)((MASK)(mask))
#endif

/* For the floating-point templates. */
#if BITS == 32
#define BY_WIDTH(for_f32, for_f64) for_f32
#else
#define BY_WIDTH(for_f32, for_f64) for_f64
#endif
#define MANTISSA_BITS BY_WIDTH(23, 52)
#define BIAS BY_WIDTH(127, 1023)
#define SIGN_BIT BY_WIDTH(0x80000000u, ((u64)1 << 63))
#define SMALLEST_NORMAL BY_WIDTH(0x1p-126f, 0x1p-1022)
#define INFINITE ((T)__builtin_inf())
#define NOT_A_NUMBER ((T)__builtin_nan(""))
#define LIBM(name) BY_WIDTH(__builtin_##name##f, __builtin_##name)
#define CONSTANT(name) RC_JOIN(rc_##name##_, T)
#define TERMS(name) (int)(sizeof CONSTANT(name) / sizeof(T))
#define POLYNOMIAL(name, x) F(polynomial)(x, CONSTANT(name), TERMS(name))

/* Adding this rounds a small number to an integer, and leaves that in the low bits of the sum. */
#define ROUNDER BY_WIDTH(0x1.8p23f, 0x1.8p52)
