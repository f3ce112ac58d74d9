/* The inner loops of a matrix product: packing, and one tile of c in registers.

   products.py defines T and L as for a template, S for the operands' type, WIDEN, and VECTORS. */
#include "product.h"
#include "transpose.h"

/* A tile is ROWS by VECTORS sums. With the operands, that fills 16 or 32 registers. */
#define ROWS 6
#define PANEL (VECTORS * L)
/* Short lines, far apart, are more than the CPU's own prefetcher can follow. */
#define LINES_AHEAD 8
#define UNROLLED _Pragma("GCC unroll 16")

RC_INLINE V fetch(const S *from) { return WIDEN(F_OF(load, S)(from)); }

/* Lanes past `count` are 0. */
RC_INLINE V fetch_part(const S *from, i64 count) {
    return WIDEN(F_OF(load_part, S)(from, RC_MAX(RC_MIN(count, L), 0)));
}

/* Cuts `lines` of `length` adjacent elements into panels, each stored as [lines][width]. */
RC_OUTLINED void pack(T *to, const S *from, i64 stride, i64 lines, i64 length, i64 width) {
    for (i64 line = 0; line < lines; line++, from += stride)
        for (i64 start = 0; start < length; start += width) {
            T *place = to + start * lines + line * width;
            i64 at = 0, count = RC_MIN(width, length - start);
            for (; at + L <= count; at += L) {
                __builtin_prefetch(from + LINES_AHEAD * stride + start + at);
                F(store)(place + at, fetch(from + start + at));
            }
            if (at < count) F(store)(place + at, fetch_part(from + start + at, count - at));
        }
}

/* The same, for a PANEL's width, where it is the lines that are adjacent. */
RC_OUTLINED void pack_transposed(T *to, const S *from, i64 stride, i64 lines, i64 length) {
    for (i64 start = 0; start < length; start += L)
        for (i64 line = 0; line < lines; line += L) {
            T *place = to + start / PANEL * PANEL * lines + line * PANEL + start % PANEL;
            const S *corner = from + start * stride + line;
            V square[L];
            if (start + L <= length && line + L <= lines) {
                UNROLLED for (int i = 0; i < L; i++) square[i] = fetch(corner + i * stride);
            } else {
                V padded[L];
                for (int i = 0; i < L; i++)
                    padded[i] = start + i < length ? fetch_part(corner + i * stride, lines - line)
                                                   : (V){0};
                UNROLLED for (int i = 0; i < L; i++) square[i] = padded[i];
            }
            F(transpose)(square);
            UNROLLED for (int i = 0; i < L; i++)
                if (line + i < lines) F(store)(place + i * PANEL, square[i]);
        }
}

/* Up to ROWS rows of a, against one panel of b. */
typedef struct {
    const T *a, *b;
    T *c;
    i64 a_row_stride, a_column_stride, b_row_stride, c_row_stride;
    i64 rows, columns, terms;
    int adds_to_c;
} tile;

RC_OUTLINED void store_edge(const tile *t, const V *sums) {
    for (i64 row = 0; row < t->rows; row++)
        for (i64 column = 0; column < t->columns; column += L) {
            T *place = t->c + row * t->c_row_stride + column;
            const int count = RC_MIN(t->columns - column, L);
            V sum = sums[row * VECTORS + column / L];
            F(store_part)(place, t->adds_to_c ? F(load_part)(place, count) + sum : sum, count);
        }
}

/* Clang unrolls before it inlines, so each bound has to be a constant here. */
#define EACH_SUM UNROLLED for (int row = 0; row < ROWS; row++) \
                     UNROLLED for (int v = 0; v < VECTORS; v++) if (v < vectors)

RC_INLINE void multiply_vectors(const tile *t, const int vectors) {
    V sums[ROWS][VECTORS];
    i64 offsets[ROWS]; /* a row that is missing repeats the last */
    T *const c = t->c;
    const i64 c_row_stride = t->c_row_stride;
    UNROLLED for (int row = 0; row < ROWS; row++)
        offsets[row] = RC_MIN(row, t->rows - 1) * t->a_row_stride;
    EACH_SUM sums[row][v] = (V){0};
    if (vectors == VECTORS) EACH_SUM __builtin_prefetch(c + row * c_row_stride + v * L, 1);

    const T *a = t->a, *b = t->b;
    for (i64 left = t->terms; left > 0; left--, a += t->a_column_stride, b += t->b_row_stride)
        EACH_SUM sums[row][v] =
            F(multiply_add)(SPLAT(a[offsets[row]]), F(load)(b + v * L), sums[row][v]);

    if (vectors == VECTORS && t->rows == ROWS && t->columns == PANEL) {
        if (t->adds_to_c) EACH_SUM sums[row][v] += F(load)(c + row * c_row_stride + v * L);
        EACH_SUM F(store)(c + row * c_row_stride + v * L, sums[row][v]);
    } else {
        V spilled[ROWS * VECTORS];
        EACH_SUM spilled[row * VECTORS + v] = sums[row][v];
        store_edge(t, spilled);
    }
}

RC_OUTLINED void multiply_tile(const tile *t) {
    if (t->columns > PANEL - L) multiply_vectors(t, VECTORS);
    else if (t->columns <= L) multiply_vectors(t, 1);
#if VECTORS == 4
    else if (t->columns <= 2 * L) multiply_vectors(t, 2);
    else multiply_vectors(t, 3);
#endif
}
