/* How a module asks for a matrix product. native/matmul.c is built once for each type. */
#pragma once
#include "runtime.h"

/* Strides count elements, and one of them is 1. The stride along an extent of 1 is ignored. */
typedef struct {
    const void *data;
    i64 row_stride, column_stride;
} rc_matrix;

/* Runs on rows [begin, end) and columns [first, last) of c, as soon as they are complete. Rows
   are counted through the whole batch. */
typedef void (*rc_epilogue)(const void *context, i64 begin, i64 end, i64 first, i64 last);

/* c[m, n] = a[m, k] @ b[k, n], where any size may be 0. Rows of c are dense. */
typedef struct {
    i64 m, n, k;
    rc_matrix a, b, c;
    /* Rows of: extent, stride of a, stride of b, stride of c. */
    i64 batch_rank;
    const i64 *batch;
    /* If so, b is int8 or of c's type, is in panels as packing.c makes them, and has no strides. */
    i64 is_b_packed;
    rc_epilogue epilogue; /* or NULL */
    const void *context;
} rc_product;

/* Gives 0, or else there was no memory to pack in. */
typedef int (*rc_multiply)(const rc_runtime *runtime, const rc_product *product);
