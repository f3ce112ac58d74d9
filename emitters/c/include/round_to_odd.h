/* Template, for T = f64: narrow to f32 so that a second narrowing does not round twice.

   An inexact result is truncated and gets its last bit set, so it can never look like a tie. */

RC_INLINE LANES_OF(f32) F(narrow_odd)(V x) {
    LANES_OF(f32) nearest = CONVERT(LANES_OF(f32), x);
    /* Magnitudes order as their bits do, and the top bit of a difference is the comparison. */
    UNSIGNED exact = TO_BITS(x) & ~SIGN_BIT, rounded = TO_BITS(CONVERT(V, nearest)) & ~SIGN_BIT;
    LANES_OF(u32) went_up = CONVERT(LANES_OF(u32), (exact - rounded) >> 63);
    LANES_OF(u32) went_down = CONVERT(LANES_OF(u32), (rounded - exact) >> 63);
    /* Quietening a NaN also counts as going up, and must not borrow from its quiet bit. */
    went_up &= CONVERT(LANES_OF(u32), (exact - TO_BITS(SPLAT(INFINITE))) >> 63);
    LANES_OF(u32) bits = (BIT_CAST(LANES_OF(u32), nearest) - went_up) | went_up | went_down;
    return BIT_CAST(LANES_OF(f32), bits);
}
