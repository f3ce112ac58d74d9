/* Matrix products, cut up for the pool and for the caches.

   A block of b is packed, and stays in the second-level cache while the rows of a pass by. Each
   element is summed in an order that depends only on the sizes, so the threads have no say in its bits. */

/* The most terms that are summed in registers before they are added to c. */
#define TERMS_AT_ONCE 512
/* With no more rows than this, the time goes on reading b. Its blocks are then short and wide,
   since memory gives long lines faster. */
#define FEW_ROWS 24
#define TERMS_FOR_FEW_ROWS 56
/* A product of a matrix and its transpose that has this many rows is half computed, half copied. */
#define SYMMETRIC_ROWS 96
/* Half of a small second-level cache. More gained nothing with a large one. */
#define BLOCK_BYTES (256 << 10)
/* Where a has to be packed too, this many rows of it are. A multiple of ROWS and of L. */
#define GROUP 48
/* Below this, b is in the first-level cache as it lies, and packing can use the stack. */
#define SMALL_BYTES (16 << 10)
/* About 10 us of one core. A worker that is awake gains on that, and one asleep costs little. */
#define MULTIPLY_ADDS_PER_CHUNK (6e4 * L)
/* Thin products wait for memory: an element takes about as long to move as this many of those. */
#define MULTIPLY_ADDS_PER_ELEMENT L
/* With this many parts for each thread, an odd one out costs less than cutting them further. */
#define PARTS_PER_THREAD 4

#define FOR_A(name) RC_JOIN(name##_, A)
#define FOR_B(name) RC_JOIN(name##_, B)
#define CEILING(a, b) (((a) + (b) - 1) / (b))

typedef struct {
    const rc_runtime *runtime;
    const rc_product *whole;
    i64 row_parts, column_parts; /* of each product in the batch */
    i64 terms;                   /* in a block of b */
    int packs_a, packs_b, is_symmetric;
    i64 a_room, b_room; /* in elements */
    _Atomic int lacks_memory;
} job;

/* Rows [begin, end) and columns [first, last) of one product. */
typedef struct {
    const A *a;
    const B *b;
    T *c;
    i64 earlier_rows, begin, end, first, last;
} part;

static i64 cut(i64 extent, i64 unit, i64 number, i64 parts) {
    return rc_min(CEILING(extent, unit) * number / parts * unit, extent);
}

RC_OUTLINED part locate(const job *j, i64 item) {
    const rc_product *p = j->whole;
    i64 across = item % j->column_parts;
    if (j->is_symmetric) /* long and short parts in turn */
        across = across % 2 ? across / 2 : j->column_parts - 1 - across / 2;
    const i64 down = item / j->column_parts % j->row_parts;
    i64 index = item / j->column_parts / j->row_parts;
    part found = {p->a.data, p->b.data, (T *)p->c.data, index * p->m,
                  cut(p->m, ROWS, down, j->row_parts), cut(p->m, ROWS, down + 1, j->row_parts),
                  cut(p->n, PANEL, across, j->column_parts),
                  cut(p->n, PANEL, across + 1, j->column_parts)};
    for (i64 axis = p->batch_rank - 1; axis >= 0; axis--) {
        const i64 *row = p->batch + 4 * axis, position = index % row[0];
        found.a += position * row[1];
        found.b += position * row[2];
        found.c += position * row[3];
        index /= row[0];
    }
    if (j->is_symmetric) found.end = rc_min(found.end, found.last);
    return found;
}

/* These two point the tile at an operand's terms from `term` on, packing them if need be. */

/* Gives the distance from one panel to the next. */
static i64 take_b(const job *j, const part *at, i64 term, T *room, tile *t) {
    const rc_product *p = j->whole;
    const rc_matrix b = p->b;
    t->b_row_stride = PANEL;
    if (p->is_b_packed && j->packs_b) { /* int8s, which have only to be widened */
        for (i64 column = at->first; column < at->last; column += PANEL)
            FOR_B(pack)(room + (column - at->first) * t->terms,
                        at->b + column * p->k + term * PANEL, PANEL, t->terms, PANEL, PANEL);
        t->b = room;
        return t->terms * PANEL;
    }
    if (p->is_b_packed) {
        t->b = (const T *)at->b + at->first * p->k + term * PANEL;
        return p->k * PANEL;
    }
    const B *corner = at->b + term * b.row_stride + at->first * b.column_stride;
    if (!j->packs_b) {
        t->b = (const T *)corner, t->b_row_stride = b.row_stride;
        return PANEL;
    }
    if (b.column_stride == 1 || p->n == 1)
        FOR_B(pack)(room, corner, b.row_stride, t->terms, at->last - at->first, PANEL);
    else
        FOR_B(pack_transposed)(room, corner, b.column_stride, t->terms, at->last - at->first);
    t->b = room;
    return t->terms * PANEL;
}

static void take_a(const job *j, const part *at, i64 term, i64 row, i64 rows, T *room, tile *t) {
    const rc_matrix a = j->whole->a;
    const A *corner = at->a + row * a.row_stride + term * a.column_stride;
    t->a = room;
    if (!j->packs_a) {
        t->a = (const T *)corner;
        t->a_row_stride = a.row_stride, t->a_column_stride = a.column_stride;
    } else if (a.column_stride == 1 || j->whole->k == 1) {
        t->a_row_stride = CEILING(j->terms, L) * L, t->a_column_stride = 1;
        FOR_A(pack)(room, corner, a.row_stride, rows, t->terms, t->a_row_stride);
    } else {
        t->a_row_stride = 1, t->a_column_stride = GROUP;
        FOR_A(pack)(room, corner, a.column_stride, t->terms, rows, GROUP);
    }
}

RC_OUTLINED void multiply_part(const job *j, const part *at, T *room) {
    const rc_product *p = j->whole;
    i64 term = 0;
    do {
        tile t = {.c_row_stride = p->c.row_stride, .adds_to_c = term > 0};
        t.terms = rc_min(j->terms, p->k - term);
        const i64 panel_stride = take_b(j, at, term, room, &t);
        const T *const b = t.b;
        for (i64 group = at->begin; group < at->end; group += GROUP) {
            const i64 end = rc_min(group + GROUP, at->end);
            take_a(j, at, term, group, end - group, room + j->b_room, &t);
            for (i64 row = group; row < end; row += ROWS, t.a += ROWS * t.a_row_stride) {
                t.rows = rc_min(end - row, ROWS), t.b = b;
                for (i64 column = at->first; column < at->last; column += PANEL) {
                    t.columns = rc_min(at->last - column, PANEL);
                    t.c = at->c + row * t.c_row_stride + column;
                    if (!j->is_symmetric || column + PANEL > row) multiply_tile(&t);
                    t.b += panel_stride;
                }
            }
            if (p->epilogue && !j->is_symmetric && term + t.terms == p->k)
                p->epilogue(p->context, at->earlier_rows + group, at->earlier_rows + end,
                            at->first, at->last);
        }
        term += t.terms;
    } while (term < p->k);
}

static void multiply_parts(const void *context, i64 begin, i64 end) {
    job *j = (job *)context;
    _Alignas(64) T stack[SMALL_BYTES / sizeof(T)];
    const i64 bytes = (j->a_room + j->b_room) * sizeof(T);
    T *room = bytes <= SMALL_BYTES ? stack : j->runtime->allocate(bytes);
    if (!room) j->lacks_memory = 1;
    for (i64 item = begin; room && item < end; item++) {
        const part at = locate(j, item);
        if (at.begin < at.end && at.first < at.last) multiply_part(j, &at, room);
    }
    if (room != stack) j->runtime->release(room);
}

/* These two take groups of rows. */
static void mirror(const void *context, i64 begin, i64 end) {
    const rc_product *p = context;
    T *const c = (T *)p->c.data;
    for (i64 top = begin * GROUP; top < rc_min(end * GROUP, p->m); top += L)
        for (i64 column = 0; column < top + L; column++)
            for (i64 row = rc_max(top, column + 1); row < rc_min(top + L, p->m); row++)
                c[row * p->c.row_stride + column] = c[column * p->c.row_stride + row];
}

static void finish(const void *context, i64 begin, i64 end) {
    const rc_product *p = context;
    p->epilogue(p->context, begin * GROUP, rc_min(end * GROUP, p->m), 0, p->n);
}

static int is_symmetric(const rc_product *p) {
    return p->a.data == p->b.data && sizeof(A) == sizeof(B) && !p->is_b_packed && p->m == p->n &&
           p->a.row_stride == p->b.column_stride && p->a.column_stride == p->b.row_stride;
}

/* Cuts further until every thread gets the same share, while each part is worth handing out.
   Each part reads all of the operand that was not cut, so the larger one is. */
static void share_out(job *j, i64 products, f64 work) {
    const i64 threads = j->runtime->threads;
    for (;;) {
        const i64 parts = j->row_parts * j->column_parts;
        if (products * parts % threads == 0 || products * parts >= PARTS_PER_THREAD * threads) return;
        if (work < (parts + 1) * MULTIPLY_ADDS_PER_CHUNK) return;
        const i64 rows = j->whole->m / j->row_parts, columns = j->whole->n / j->column_parts;
        if (columns >= rows && columns >= 2 * PANEL) j->column_parts++;
        else if (rows >= 2 * ROWS) j->row_parts++;
        else return;
    }
}

int rc_multiply_matrices(const rc_runtime *runtime, const rc_product *p) {
    const i64 m = p->m, n = p->n, k = p->k;
    i64 products = 1;
    for (i64 axis = 0; axis < p->batch_rank; axis++) products *= p->batch[4 * axis];
    if (products <= 0 || m <= 0 || n <= 0) return 0;

    const int streams_b = m <= FEW_ROWS && p->b.column_stride == 1 && !p->is_b_packed &&
                          n * TERMS_AT_ONCE * sizeof(T) > 2 * BLOCK_BYTES;
    const i64 blocks = CEILING(k, streams_b ? TERMS_FOR_FEW_ROWS : TERMS_AT_ONCE);
    job j = {runtime, p, .row_parts = 1, .terms = k > 0 ? CEILING(k, blocks) : 0};
    j.is_symmetric = products == 1 && rc_min(m, k) >= SYMMETRIC_ROWS && is_symmetric(p);
    const i64 panels = CEILING(n, PANEL), panel_bytes = rc_max(j.terms, 1) * PANEL * sizeof(T);
    j.column_parts = CEILING(panels, rc_max(BLOCK_BYTES / panel_bytes, 1));
    const f64 work = (f64)m * n * k + ((f64)m * k + (f64)k * n + (f64)m * n) * MULTIPLY_ADDS_PER_ELEMENT;
    share_out(&j, products, work);

    const int is_b_ready = p->b.column_stride == 1 && n % L == 0 && k * n * sizeof(T) <= SMALL_BYTES;
    j.packs_b = sizeof(B) == 1 || (!p->is_b_packed && (sizeof(B) < sizeof(T) || !is_b_ready));
    j.packs_a = sizeof(A) < sizeof(T) || (p->a.column_stride != 1 && m * k * sizeof(T) > SMALL_BYTES);
    j.b_room = j.packs_b * CEILING(panels, j.column_parts) * PANEL * j.terms;
    j.a_room = j.packs_a * GROUP * CEILING(j.terms, L) * L;
    const i64 parts = j.row_parts * j.column_parts;
    runtime->parallel(multiply_parts, &j, products * parts, MULTIPLY_ADDS_PER_CHUNK * parts / work);
    if (j.is_symmetric && !j.lacks_memory) {
        const f64 groups_per_chunk = MULTIPLY_ADDS_PER_CHUNK / (GROUP * n * MULTIPLY_ADDS_PER_ELEMENT);
        runtime->parallel(mirror, p, CEILING(m, GROUP), groups_per_chunk);
        if (p->epilogue) runtime->parallel(finish, p, CEILING(m, GROUP), groups_per_chunk);
    }
    return j.lacks_memory;
}
