/* Matrix products: cut up for the pool, and then into pieces that BLAS's 32-bit ints can hold. */
#include <limits.h>
#include <string.h>

#include "runtime.h"

/* About 25 us of one core, which is more than it takes to wake a worker. */
#define MULTIPLY_ADDS_PER_CHUNK 1e6
/* Thin products wait for memory: an element takes about as long to move as this many of those. */
#define MULTIPLY_ADDS_PER_ELEMENT 8
/* What a call of BLAS costs before it does anything, about 50 ns. */
#define MULTIPLY_ADDS_PER_CALL 2000
/* Cuts fall on multiples of this, to keep BLAS's register tiles and cache lines whole. */
#define CUT_ALIGNMENT 16
/* With this many products for each thread, an odd one out costs less than repacking cut ones. */
#define PRODUCTS_PER_THREAD 4

typedef struct {
    i64 itemsize, m, n, k;
    rc_matrix a, b;
    char *c;
    i64 c_row_stride;
    int adds_to_c;
} product;

typedef struct {
    product first;
    int batch_rank;
    const i64 *batch;
    i64 parts; /* of each product */
} product_job;

static product moved(product p, i64 a_offset, i64 b_offset, i64 c_offset) {
    p.a.data = (const char *)p.a.data + a_offset * p.itemsize;
    p.b.data = (const char *)p.b.data + b_offset * p.itemsize;
    p.c += c_offset * p.itemsize;
    return p;
}

static product rows_of(product p, i64 begin, i64 end) {
    p.m = end - begin;
    return moved(p, begin * p.a.row_stride, 0, begin * p.c_row_stride);
}

static product columns_of(product p, i64 begin, i64 end) {
    p.n = end - begin;
    return moved(p, 0, begin * p.b.column_stride, begin);
}

static product terms_of(product p, i64 begin, i64 end) {
    p.k = end - begin;
    p.adds_to_c |= begin > 0;
    return moved(p, begin * p.a.column_stride, begin * p.b.row_stride, 0);
}

typedef struct {
    int order, leading;
} layout;

static layout layout_of(rc_matrix matrix, i64 rows, i64 columns) {
    if ((columns == 1 || matrix.column_stride == 1) && (rows == 1 || matrix.row_stride >= columns))
        return (layout){AS_STORED, rows == 1 ? columns : matrix.row_stride};
    return (layout){TRANSPOSED, columns == 1 ? rows : matrix.column_stride};
}

/* c = matrix @ vector, which gemm would take twice as long over. */
static void call_gemv(product p, rc_matrix matrix, i64 rows, const void *vector, i64 vector_stride,
                      i64 c_stride) {
    layout stored = layout_of(matrix, rows, p.k);
    int height = stored.order == AS_STORED ? rows : p.k;
    int width = stored.order == AS_STORED ? p.k : rows;
    int step = p.k == 1 ? 1 : vector_stride, c_step = rows == 1 ? 1 : c_stride;
    if (p.itemsize == 4)
        blas.sgemv(ROW_MAJOR, stored.order, height, width, 1, matrix.data, stored.leading, vector,
                   step, p.adds_to_c, p.c, c_step);
    else
        blas.dgemv(ROW_MAJOR, stored.order, height, width, 1, matrix.data, stored.leading, vector,
                   step, p.adds_to_c, p.c, c_step);
}

static void call_gemm(product p) {
    layout a = layout_of(p.a, p.m, p.k), b = layout_of(p.b, p.k, p.n);
    if (p.itemsize == 4)
        blas.sgemm(ROW_MAJOR, a.order, b.order, p.m, p.n, p.k, 1, p.a.data, a.leading, p.b.data,
                   b.leading, p.adds_to_c, p.c, p.c_row_stride);
    else
        blas.dgemm(ROW_MAJOR, a.order, b.order, p.m, p.n, p.k, 1, p.a.data, a.leading, p.b.data,
                   b.leading, p.adds_to_c, p.c, p.c_row_stride);
}

/* Halving an axis cures a long stride too, since the stride of a single row is never used. */
static int is_too_large(i64 extent, i64 stride, i64 other_stride) {
    return extent > INT_MAX || (extent > 1 && (stride > INT_MAX || other_stride > INT_MAX));
}

static void multiply(product p) {
    if (is_too_large(p.m, p.a.row_stride, p.c_row_stride)) {
        multiply(rows_of(p, 0, p.m / 2));
        multiply(rows_of(p, p.m / 2, p.m));
    } else if (is_too_large(p.n, p.b.column_stride, 1)) {
        multiply(columns_of(p, 0, p.n / 2));
        multiply(columns_of(p, p.n / 2, p.n));
    } else if (is_too_large(p.k, p.a.column_stride, p.b.row_stride)) {
        multiply(terms_of(p, 0, p.k / 2));
        multiply(terms_of(p, p.k / 2, p.k));
    } else if (p.n == 1) {
        call_gemv(p, p.a, p.m, p.b.data, p.b.row_stride, p.c_row_stride);
    } else if (p.m == 1) {
        rc_matrix transposed = {p.b.data, p.b.column_stride, p.b.row_stride};
        call_gemv(p, transposed, p.n, p.a.data, p.a.column_stride, 1);
    } else {
        call_gemm(p);
    }
}

static product product_in_batch(const product_job *job, i64 index) {
    product p = job->first;
    for (int axis = job->batch_rank - 1; axis >= 0; axis--) {
        const i64 *row = job->batch + 4 * axis;
        i64 position = index % row[0];
        p = moved(p, position * row[1], position * row[2], position * row[3]);
        index /= row[0];
    }
    return p;
}

static i64 cut(i64 extent, i64 part, i64 parts) {
    return part == parts ? extent : extent * part / parts / CUT_ALIGNMENT * CUT_ALIGNMENT;
}

static void multiply_parts(const void *context, i64 begin, i64 end) {
    const product_job *job = context;
    enter_blas();
    for (i64 item = begin; item < end; item++) {
        product p = product_in_batch(job, item / job->parts);
        /* Every part packs the whole of the operand that is not cut, so cut the larger one. */
        i64 part = item % job->parts, extent = p.m >= p.n ? p.m : p.n;
        i64 from = cut(extent, part, job->parts), to = cut(extent, part + 1, job->parts);
        if (from < to) multiply(p.m >= p.n ? rows_of(p, from, to) : columns_of(p, from, to));
    }
    leave_blas();
}

/* The fewest parts that give every thread the same share, if each is worth handing out. */
static i64 count_parts(i64 products, f64 work) {
    if (products >= PRODUCTS_PER_THREAD * thread_count) return 1;
    i64 parts = 1;
    while (products * parts % thread_count && work >= (parts + 1) * MULTIPLY_ADDS_PER_CHUNK)
        parts++;
    return parts;
}

static void fill_with_zeros(const product_job *job, i64 products) {
    for (i64 index = 0; index < products; index++) {
        product p = product_in_batch(job, index);
        for (i64 row = 0; row < p.m; row++) memset(rows_of(p, row, row + 1).c, 0, p.n * p.itemsize);
    }
}

static void matmul(int itemsize, i64 m, i64 n, i64 k, rc_matrix a, rc_matrix b, void *c,
                   i64 c_row_stride, int batch_rank, const i64 *batch) {
    product_job job = {{itemsize, m, n, k, a, b, c, c_row_stride, 0}, batch_rank, batch, 1};
    i64 products = 1;
    for (int axis = 0; axis < batch_rank; axis++) products *= batch[4 * axis];
    if (products <= 0 || m <= 0 || n <= 0) return;
    if (k <= 0) {
        fill_with_zeros(&job, products);
        return;
    }
    /* Someone else has given this OpenBLAS threads, and ours would only compete with them. */
    if (blas.count_threads() > 1) {
        multiply_parts(&job, 0, products);
        return;
    }
    f64 elements = (f64)m * k + (f64)k * n + (f64)m * n;
    f64 work = (f64)m * n * k + elements * MULTIPLY_ADDS_PER_ELEMENT + MULTIPLY_ADDS_PER_CALL;
    job.parts = count_parts(products, work);
    i64 grain = MULTIPLY_ADDS_PER_CHUNK * job.parts / work;
    parallel(multiply_parts, &job, products * job.parts, grain);
}
