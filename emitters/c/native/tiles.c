/* The inner loops of a matrix product: one tile of c in registers.

   products.py defines T and L as for a template, VECTORS, and A and B for the operands' types. */
#include "product.h"
#include "transpose.h"

/* A tile is ROWS by VECTORS sums. With the operands, that fills 16 or 32 registers. */
#define ROWS 6
#define PANEL (VECTORS * L)
/* Short lines, far apart, are more than the CPU's own prefetcher can follow. */
#define LINES_AHEAD 8
#define UNROLLED _Pragma("GCC unroll 16")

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
                     UNROLLED for (int v = 0; v < VECTORS; v++) if (row < rows && v < vectors)

RC_INLINE void multiply_vectors(const tile *t, const int rows, const int vectors) {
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

    if (vectors == VECTORS && t->rows == rows && t->columns == PANEL) {
        if (t->adds_to_c) EACH_SUM sums[row][v] += F(load)(c + row * c_row_stride + v * L);
        EACH_SUM F(store)(c + row * c_row_stride + v * L, sums[row][v]);
    } else {
        V spilled[ROWS * VECTORS];
        EACH_SUM spilled[row * VECTORS + v] = sums[row][v];
        store_edge(t, spilled);
    }
}

RC_OUTLINED void multiply_tile(const tile *t) {
    if (t->columns == PANEL && t->rows <= 2) multiply_vectors(t, 2, VECTORS);
    else if (t->columns == PANEL && t->rows <= 4) multiply_vectors(t, 4, VECTORS);
    else if (t->columns > PANEL - L) multiply_vectors(t, ROWS, VECTORS);
    else if (t->columns <= L) multiply_vectors(t, ROWS, 1);
#if VECTORS == 4
    else if (t->columns <= 2 * L) multiply_vectors(t, ROWS, 2);
    else multiply_vectors(t, ROWS, 3);
#endif
}
