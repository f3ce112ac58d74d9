/* Template: packs an operand of type S for tiles.c. WIDEN makes a V of a vector of those. */
#define OF_S(name) RC_JOIN(name##_, S)

RC_INLINE V OF_S(fetch)(const S *from) {
    const LANES_OF(S) stored = F_OF(load, S)(from);
    return WIDEN(stored);
}

/* Lanes past `count` are 0. */
RC_INLINE V OF_S(fetch_part)(const S *from, i64 count) {
    const LANES_OF(S) stored = F_OF(load_part, S)(from, RC_MAX(RC_MIN(count, L), 0));
    return WIDEN(stored);
}

/* Cuts `lines` of `length` adjacent elements into panels, each stored as [lines][width]. */
RC_OUTLINED void OF_S(pack)(T *to, const S *from, i64 stride, i64 lines, i64 length, i64 width) {
    for (i64 top = 0; top < lines; top += LINES_AHEAD)
        for (i64 start = 0; start < length; start += width)
            for (i64 line = top; line < RC_MIN(top + LINES_AHEAD, lines); line++) {
                const S *source = from + line * stride + start;
                T *place = to + start * lines + line * width;
                i64 at = 0, count = RC_MIN(width, length - start);
                for (; at + L <= count; at += L) {
                    __builtin_prefetch(source + LINES_AHEAD * stride + at);
                    F(store)(place + at, OF_S(fetch)(source + at));
                }
                if (at < count) F(store)(place + at, OF_S(fetch_part)(source + at, count - at));
            }
}

/* The same, for a PANEL's width, where it is the lines that are adjacent. */
RC_OUTLINED void OF_S(pack_transposed)(T *to, const S *from, i64 stride, i64 lines, i64 length) {
    for (i64 start = 0; start < length; start += L)
        for (i64 line = 0; line < lines; line += L) {
            T *place = to + start / PANEL * PANEL * lines + line * PANEL + start % PANEL;
            const S *corner = from + start * stride + line;
            V square[L];
            if (start + L <= length && line + L <= lines) {
                UNROLLED for (int i = 0; i < L; i++)
                    square[i] = OF_S(fetch)(corner + i * stride);
            } else {
                V padded[L];
                for (int i = 0; i < L; i++)
                    padded[i] = start + i >= length
                                    ? (V){0}
                                    : OF_S(fetch_part)(corner + i * stride, lines - line);
                UNROLLED for (int i = 0; i < L; i++) square[i] = padded[i];
            }
            F(transpose)(square);
            UNROLLED for (int i = 0; i < L; i++)
                if (line + i < lines) F(store)(place + i * PANEL, square[i]);
        }
}

#undef S
#undef WIDEN
