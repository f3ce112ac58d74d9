/* Template: the cube root. */

RC_INLINE V F(cbrt)(V x) {
    /* The guess is off by up to a few hundred ulp, and one Newton step squares that error. */
    V a = F(absolute)(x), guess = F(exp2)(F(log2)(a) * (T)(1.0 / 3));
    V root = F(multiply_add)(a / (guess * guess) - guess, SPLAT(1.0 / 3), guess);
    return SELECT((a > 0) & (a < INFINITE), F(flip_sign)(root, x), x);
}
