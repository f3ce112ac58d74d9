/* Template: sine, cosine and tangent. All write |x| as n * pi/2 + r, where |r| <= pi/4. */
#include "coefficients.h"

/* Up to the limit, n times any part of pi/2 but the last needs no rounding of its own. */
#if RC_HAS_FMA
#define PARTS CONSTANT(half_pi_parts)
#define LIMIT BY_WIDTH(0x1p17f, 0x1p40)
#else
#define PARTS CONSTANT(half_pi_short_parts)
#define LIMIT BY_WIDTH(0x1p10f, 0x1p20)
#endif

/* Returns r, and leaves n in the low bits of `quadrant`. Short parts take more subtractions, so
   what those round away is added back. */
RC_INLINE V F(reduce_angle)(V a, UNSIGNED *quadrant) {
    V rounded = F(multiply_add)(a, SPLAT(CONSTANT(two_over_pi)), SPLAT(ROUNDER));
    V n = rounded - ROUNDER, lost = SPLAT(0);
    V r = F(multiply_add)(n, SPLAT(-PARTS[0]), a);
    _Pragma("GCC unroll 4") for (int i = 1; i < (int)(sizeof PARTS / sizeof(T)); i++) {
        V next = F(multiply_add)(n, SPLAT(-PARTS[i]), r);
        lost += F(multiply_add)(n, SPLAT(-PARTS[i]), r - next);
        r = next;
    }
    *quadrant = TO_BITS(rounded);
    return RC_HAS_FMA ? r : r + lost;
}

RC_INLINE V F(reduced_sin)(V r) { return F(multiply_add)(r * (r * r), POLYNOMIAL(sin, r * r), r); }

RC_INLINE V F(reduced_cos)(V r) {
    V square = r * r;
    V slope = F(multiply_add)(square, POLYNOMIAL(cos, square), SPLAT(-0.5));
    return F(multiply_add)(square, slope, SPLAT(1));
}

/* sin(a + quarter_turns * pi/2) */
RC_INLINE V F(turned_sin)(V a, int quarter_turns) {
    UNSIGNED quadrant;
    V r = F(reduce_angle)(a, &quadrant);
    quadrant += quarter_turns;
    V result = SELECT((quadrant & 1) == 0, F(reduced_sin)(r), F(reduced_cos)(r));
    return F(flip_sign)(result, FROM_BITS(quadrant << (BITS - 2)));
}

/* Out of line, so that a hot loop keeps its registers. */
static __attribute__((noinline, cold, unused)) V F(mend_huge_angles)(V x, V result, f64 libm(f64)) {
    EACH_LANE if (LANE(x) > LIMIT || LANE(x) < -LIMIT) LANE(result) = libm(LANE(x));
    return result;
}

RC_INLINE V F(unless_huge)(V x, V result, f64 libm(f64)) {
    if (__builtin_expect(ANY(F(absolute)(x) > LIMIT), 0))
        return F(mend_huge_angles)(x, result, libm);
    return result;
}

RC_INLINE V F(sin)(V x) {
    extern f64 sin(f64);
    return F(unless_huge)(x, F(flip_sign)(F(turned_sin)(F(absolute)(x), 0), x), sin);
}

RC_INLINE V F(cos)(V x) {
    extern f64 cos(f64);
    return F(unless_huge)(x, F(turned_sin)(F(absolute)(x), 1), cos);
}

RC_INLINE V F(tan)(V x) {
    extern f64 tan(f64);
    UNSIGNED quadrant;
    V r = F(reduce_angle)(F(absolute)(x), &quadrant);
    V sine = F(reduced_sin)(r), cosine = F(reduced_cos)(r);
    MASK is_even = (quadrant & 1) == 0;
    V result = SELECT(is_even, sine, -cosine) / SELECT(is_even, cosine, sine);
    return F(unless_huge)(x, F(flip_sign)(result, x), tan);
}

#undef PARTS
#undef LIMIT
