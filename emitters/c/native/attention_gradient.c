/* The gradient of attention. The weights are computed again from the lse, a chunk at a time.

   One thread takes all the queries that share a head of keys, so the sums have a fixed order. */

/* Afterwards `scores` holds the weights, and `g` the gradient of the scores. */
RC_OUTLINED void through_softmax(const rc_scores *at, T *scores, T *g, const T *lse, const T *delta) {
    for (i64 lane = 0; lane < at->lanes; lane += L)
        for (i64 i = lane; i < at->rows * TILE; i += TILE) {
            const V each = weight(F(load)(scores + i) - F(load)(lse + lane));
            F(store)(scores + i, each), F(store)(g + i, each * (F(load)(g + i) - F(load)(delta + lane)));
        }
}

RC_OUTLINED void through_mods(job *j, const rc_scores *at, T *raw, T *keep, T *g) {
    const rc_attention *p = j->p;
    while (p->has_taps && __atomic_exchange_n((int *)&j->is_locked, 1, __ATOMIC_ACQUIRE)) {}
    if (p->derive) p->derive(p->context, at, raw, keep, g);
    if (p->has_taps) j->is_locked = 0;
    for (i64 row = 0; keep && row < at->rows; row++)
        for (i64 i = row * TILE; i < row * TILE + at->lanes; i += L)
            F(store)(g + i, SELECT(kept(keep + i), F(load)(g + i), SPLAT(0)));
}

/* to[keys, width] += by[keys, queries] @ rows[queries, width] */
static void add_to_keys(T *to, const T *by, const T *rows, i64 keys, i64 queries, i64 width) {
    for (i64 at = 0; at < width; at += PANEL)
        multiply(to + at, width, (matrix){by, TILE, 1}, rows + at, IN_VECTORS(width), keys, width - at, queries, 1);
}

RC_OUTLINED void derive_tile(job *j, walk w, T *of_k, T *of_v, T *room) {
    const rc_attention *p = j->p;
    const i64 width = p->width, value_width = p->value_width, lanes = IN_VECTORS(w.queries);
    const i64 first = (w.b * p->heads + w.h) * p->queries + w.query;
    T *const q = take(&room, TILE * width), *const q_rows = take(&room, TILE * IN_VECTORS(width));
    T *const of_q = take(&room, TILE * width), *const lse = take(&room, TILE), *const delta = take(&room, TILE);
    __builtin_memset(q, 0, (room - q) * sizeof(T));
    T *const g = take(&room, TILE * value_width), *const g_rows = take(&room, TILE * IN_VECTORS(value_width));
    T *const scores = take(&room, CHUNK * TILE), *const raw = take(&room, CHUNK * TILE);
    T *const of_scores = take(&room, CHUNK * TILE), *const mask = take(&room, CHUNK * TILE);
    T *const k_room = take(&room, CHUNK * IN_VECTORS(width));

    FOR_A(pack_transposed)(q, ROW(A, p->q, w.b, w.h, w.query), p->q.row, width, w.queries);
    FOR_A(pack)(q_rows, ROW(A, p->q, w.b, w.h, w.query), p->q.row, w.queries, width, IN_VECTORS(width));
    scale_all(q, of_q - q, p->scale);
    FOR_T(pack_transposed)(g, ROW(T, p->g, w.b, w.h, w.query), p->g.row, value_width, w.queries);
    FOR_T(pack)(g_rows, ROW(T, p->g, w.b, w.h, w.query), p->g.row, w.queries, value_width, IN_VECTORS(value_width));
    for (i64 i = 0; i < w.queries; i++) {
        const T each = ((const T *)p->lse)[first + i];
        lse[i] = each == -INFINITE && !p->keeps_nan ? 0 : each, delta[i] = ((const T *)p->delta)[first + i];
    }

    while (next_chunk(p, &w)) {
        rc_scores at = {w.b, w.h, w.key, w.keys, TILE, w.query, lanes, w.query + w.queries - 1};
        T *keep = w.is_partial ? trim(p, &at, mask) : 0;
        if (!at.rows) continue;
        const matrix k = from_row(chunk_of(p, p->k, width, &w, k_room), at.first_row - w.key);
        const matrix v = from_row(chunk_of(p, p->v, value_width, &w, room), at.first_row - w.key);
        for (i64 i = 0; i < lanes; i += PANEL) {
            multiply(scores + i, TILE, k, q + i * width, PANEL, at.rows, lanes - i, width, 0);
            multiply(of_scores + i, TILE, v, g + i * value_width, PANEL, at.rows, lanes - i, value_width, 0);
        }
        if (p->derive) __builtin_memcpy(raw, scores, at.rows * TILE * sizeof(T));
        apply_mods(p, &at, scores, keep);
        through_softmax(&at, scores, of_scores, lse, delta);
        through_mods(j, &at, raw, keep, of_scores);
        for (i64 i = 0; i < lanes; i += PANEL)
            multiply(of_q + i * width, PANEL, turned(k), of_scores + i, TILE, width, lanes - i, at.rows, 1);
        add_to_keys(of_k + at.first_row * width, of_scores, q_rows, at.rows, w.queries, width);
        add_to_keys(of_v + at.first_row * value_width, scores, g_rows, at.rows, w.queries, value_width);
    }
    scale_all(of_q, TILE * width, p->scale);
    unpack((T *)p->results[0] + first * width, of_q, w.queries, width);
}

static void derive_items(const void *context, i64 begin, i64 end) {
    job *j = (job *)context;
    const rc_attention *p = j->p;
    const i64 group = p->heads / p->key_heads;
    T *room = allocate_room(j);
    for (i64 item = begin; room && item < end; item++) {
        T *of_k = (T *)p->results[1] + item * p->keys * p->width;
        T *of_v = (T *)p->results[2] + item * p->keys * p->value_width;
        __builtin_memset(of_k, 0, p->keys * p->width * sizeof(T));
        __builtin_memset(of_v, 0, p->keys * p->value_width * sizeof(T));
        for (i64 n = 0; n < group * j->tiles; n++) {
            const walk w = start_tile(j, item / p->key_heads, item % p->key_heads * group + n / j->tiles, n % j->tiles);
            if (w.queries > 0) derive_tile(j, w, of_k, of_v, room);
        }
    }
    j->runtime->release(room);
}

int rc_entry(const rc_runtime *runtime, const rc_attention *p) {
    job j = p->queries > 0 ? plan(runtime, p) : (job){runtime, p};
    runtime->parallel(derive_items, &j, p->batch * p->key_heads,
                      grain_for(3.0 * p->queries * p->keys * (p->width + p->value_width)));
    return j.lacks_memory;
}
