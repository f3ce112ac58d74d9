/* Template: arcsine, arccosine and arctangent. */
#include "coefficients.h"

/* quarter_turns * pi/2 - angle, with the bits of pi/2 that do not fit in one number. */
RC_INLINE V F(turn_minus)(T quarter_turns, V angle) {
    const T *parts = CONSTANT(half_pi_parts);
    return quarter_turns * parts[0] - (angle - quarter_turns * parts[1]);
}

/* arcsin(a) up to 1/2. Beyond that arccos(a), which is 2 arcsin(sqrt((1 - a) / 2)). */
RC_INLINE V F(reduced_arcsin)(V a) {
    MASK is_large = a > (T)0.5;
    V square = SELECT(is_large, F(multiply_add)(a, SPLAT(-0.5), SPLAT(0.5)), a * a);
    V s = SELECT(is_large, 2 * F(sqrt)(square), a);
    return F(multiply_add)(s * square, POLYNOMIAL(arcsin, square), s);
}

RC_INLINE V F(arcsin)(V x) {
    V a = F(absolute)(x), angle = F(reduced_arcsin)(a);
    return F(flip_sign)(SELECT(a > (T)0.5, F(turn_minus)(1, angle), angle), x);
}

RC_INLINE V F(arccos)(V x) {
    V a = F(absolute)(x), angle = F(reduced_arcsin)(a);
    V outer = SELECT(x < 0, F(turn_minus)(2, angle), angle);
    return SELECT(a > (T)0.5, outer, F(turn_minus)(1, F(flip_sign)(angle, x)));
}

/* The angle of a point in the first quadrant, other than the origin. */
RC_INLINE V F(first_quadrant_angle)(V rise, V run) {
    MASK is_steep = rise > run;
    V t = SELECT(is_steep, run, rise) / SELECT(is_steep, rise, run);
    V angle = F(multiply_add)(t * (t * t), POLYNOMIAL(arctan, t * t), t);
    angle = SELECT(is_steep, F(turn_minus)(1, angle), angle);
    return SELECT(rise == run, SPLAT(CONSTANT(half_pi_parts)[0] / 2), angle);
}

RC_INLINE V F(arctan)(V x) {
    return F(flip_sign)(F(first_quadrant_angle)(F(absolute)(x), SPLAT(1)), x);
}

RC_INLINE V F(arctan2)(V y, V x) {
    V angle = F(first_quadrant_angle)(F(absolute)(y), F(absolute)(x));
    angle = SELECT((x == 0) & (y == 0), SPLAT(0), angle);
    return F(flip_sign)(SELECT(BIT_CAST(MASK, x) < 0, F(turn_minus)(2, angle), angle), y);
}
