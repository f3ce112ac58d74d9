/* What attention and its gradient share: the walk over the keys, and the scores of one chunk.

   Scores are kept transposed, with the queries along the lanes. So a softmax needs no sum across
   lanes, and k and v are read as they lie. */

#define TILE 64  /* queries; a multiple of PANEL */
#define CHUNK 96 /* keys; a multiple of ROWS and of L */
/* About 10 us of one core, as for products. */
#define MULTIPLY_ADDS_PER_CHUNK (6e4 * L)

#define FOR_A(name) RC_JOIN(name##_, A)
#define FOR_T(name) RC_JOIN(name##_, T)
#define CEILING(a, b) (((a) + (b) - 1) / (b))
#define IN_VECTORS(count) (CEILING(count, L) * L)
#define ROW(type, x, b, h, position) \
    ((const type *)(x).data + (b) * (x).batch + (h) * (x).head + (position) * (x).row)

typedef struct {
    const rc_runtime *runtime;
    const rc_attention *p;
    i64 span, tiles_in_span, tiles; /* no tile of queries crosses the edge of a span */
    _Atomic int lacks_memory, is_locked;
} job;

static job plan(const rc_runtime *runtime, const rc_attention *p) {
    const i64 span = p->block ? rc_min(p->block, p->queries) : p->queries;
    return (job){runtime, p, span, CEILING(span, TILE), CEILING(p->queries, span) * CEILING(span, TILE)};
}

/* Some queries of one head, and how far they have come through their keys. */
typedef struct {
    i64 b, h, query, queries, split;
    i64 is_partial, run, stop; /* the list, the next place in it, and the end of this run */
    i64 key, keys;             /* the chunk */
} walk;

static walk start_tile(const job *j, i64 b, i64 h, i64 number) {
    const i64 first = number / j->tiles_in_span * j->span;
    const i64 query = first + number % j->tiles_in_span * TILE;
    return (walk){b, h, query, rc_min(rc_min(first + j->span, j->p->queries) - query, TILE)};
}

/* Each split takes its share of every run. */
static int next_run(const rc_attention *p, walk *w) {
    i64 start = 0, stop = p->keys;
    if (p->block) {
        const i32 *lists = ROW(i32, p->runs, w->b, w->h, w->query / p->block);
        if (!w->is_partial && w->run >= lists[0]) w->is_partial = 1, w->run = 0;
        const i32 *list = lists + w->is_partial * p->list_length;
        if (w->run >= list[0]) return 0;
        start = list[w->run + 1] * p->block, stop = rc_min(list[w->run + 2] * p->block, stop);
    } else if (w->run) {
        return 0;
    }
    const i64 share = IN_VECTORS(CEILING(stop - start, p->splits));
    w->run += 2, w->key = start + w->split * share, w->stop = rc_min(w->key + share, stop);
    return 1;
}

RC_OUTLINED int next_chunk(const rc_attention *p, walk *w) {
    for (w->key += w->keys; w->key >= w->stop;)
        if (!next_run(p, w)) return 0;
    w->keys = rc_min(w->stop - w->key, CHUNK);
    if (p->pages) w->keys = rc_min(w->keys, p->block - w->key % p->block);
    return 1;
}

/* The chunk's first row in k or v. */
static const A *key_row(const rc_attention *p, rc_heads x, const walk *w) {
    const i64 h = w->h / (p->heads / p->key_heads);
    if (!p->pages) return ROW(A, x, w->b, h, w->key);
    return ROW(A, x, p->pages[w->b * p->pages_stride + w->key / p->block], h, w->key % p->block);
}

typedef struct {
    const T *data;
    i64 row, column; /* strides */
} matrix;

static matrix chunk_of(const rc_attention *p, rc_heads x, i64 width, const walk *w, T *room) {
    if (sizeof(A) == sizeof(T)) return (matrix){(const T *)key_row(p, x, w), x.row, 1};
    FOR_A(pack)(room, key_row(p, x, w), x.row, w->keys, width, IN_VECTORS(width));
    return (matrix){room, IN_VECTORS(width), 1};
}

static matrix from_row(matrix x, i64 row) { return (matrix){x.data + row * x.row, x.row, 1}; }
static matrix turned(matrix x) { return (matrix){x.data, x.column, x.row}; }

/* c[rows, columns] = a[rows, terms] @ b[terms, columns], for one panel. */
RC_OUTLINED void multiply(T *c, i64 c_stride, matrix a, const T *b, i64 b_stride, i64 rows,
                          i64 columns, i64 terms, int adds) {
    tile t = {a.data, b, c, a.row, a.column, b_stride, c_stride, 0, rc_min(columns, PANEL), terms, adds};
    for (i64 left = rows; left > 0; left -= ROWS, t.a += ROWS * a.row, t.c += ROWS * c_stride)
        t.rows = rc_min(left, ROWS), multiply_tile(&t);
}

static void scale_all(T *x, i64 count, T factor) {
    for (i64 i = 0; i < count; i += L) F(store)(x + i, F(load)(x + i) * factor);
}

/* Dense rows, from panels as `pack_transposed` makes them. */
RC_OUTLINED void unpack(T *to, const T *panels, i64 rows, i64 width) {
    for (i64 row = 0; row < rows; row += L)
        for (i64 column = 0; column < width; column += L) {
            const T *corner = panels + row / PANEL * PANEL * width + column * PANEL + row % PANEL;
            const int count = rc_min(width - column, L);
            V square[L];
            UNROLLED for (int i = 0; i < L; i++) square[i] = F(load)(corner + RC_MIN(i, count - 1) * PANEL);
            F(transpose)(square);
            UNROLLED for (int i = 0; i < L; i++)
                if (row + i < rows) F(store_part)(to + (row + i) * width + column, square[i], count);
        }
}

/* e^x for x <= 0. It gives 0 a little early, since subnormal weights slow some CPUs a hundredfold. */
RC_INLINE V weight(V x) {
    const T least = BY_WIDTH(-80, -690);
    return SELECT(x < least, SPLAT(0), F(shifted_exp)(F(larger)(SPLAT(least), x), 0, 0));
}

RC_INLINE V shift_for(V peak) { return SELECT(peak == -INFINITE, SPLAT(0), peak); }

RC_INLINE MASK kept(const T *keep) { return (MASK)F(load)(keep); }

static int keeps_any(const T *keep, i64 lanes) {
    MASK found = {0};
    for (i64 lane = 0; lane < lanes; lane += L) found |= kept(keep + lane);
    return ANY(found);
}

/* Runs the mask, drops the keys at both ends that no query sees, and gives what is left of `keep`. */
RC_OUTLINED T *trim(const rc_attention *p, rc_scores *at, T *keep) {
    p->mask(p->context, at, 0, keep, 0);
    while (at->rows && !keeps_any(keep + (at->rows - 1) * at->stride, at->lanes)) at->rows--;
    while (at->rows && !keeps_any(keep, at->lanes)) at->rows--, at->first_row++, keep += at->stride;
    return keep;
}

/* `keep` is NULL in a full block. */
RC_OUTLINED void apply_mods(const rc_attention *p, const rc_scores *at, T *scores, const T *keep) {
    if (p->modify) p->modify(p->context, at, scores, 0, 0);
    for (i64 row = 0; keep && row < at->rows; row++)
        for (i64 i = row * at->stride; i < row * at->stride + at->lanes; i += L)
            F(store)(scores + i, SELECT(kept(keep + i), F(load)(scores + i), SPLAT(-INFINITE)));
}

/* Hands out parts of one block of memory. */
static T *take(T **room, i64 count) { return (*room += IN_VECTORS(count)) - IN_VECTORS(count); }

/* Enough for any of the kernels. */
static T *allocate_room(job *j) {
    const i64 widths = IN_VECTORS(j->p->width) + IN_VECTORS(j->p->value_width);
    T *room = j->runtime->allocate(((3 * TILE + CHUNK) * widths + 4 * TILE * (CHUNK + 1)) * sizeof(T));
    if (!room) j->lacks_memory = 1;
    return room;
}

static i64 grain_for(f64 multiply_adds) { return MULTIPLY_ADDS_PER_CHUNK / (multiply_adds + 1) + 1; }
