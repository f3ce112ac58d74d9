/* Attention by an online softmax: each chunk of keys rescales what the earlier ones have given. */

/* Turns a panel's scores into weights, and brings its sums to the new peaks. */
RC_OUTLINED void soften(const rc_scores *at, T *scores, T *peaks, T *totals, T *sums, i64 width) {
    for (i64 lane = 0; lane < at->lanes; lane += L) {
        T *const first = scores + lane, *const end = first + at->rows * PANEL;
        const V before = F(load)(peaks + lane);
        V peak = before, other = F(load)(first), total = {0};
        for (const T *x = first + at->rows % 2 * PANEL; x < end; x += 2 * PANEL)
            peak = F(larger)(F(load)(x), peak), other = F(larger)(F(load)(x + PANEL), other);
        peak = F(larger)(other, peak); /* a NaN may be passed over here, but not in the weights */
        const V shift = shift_for(peak), factor = weight(before - shift);
        _Pragma("GCC unroll 2") for (T *x = first; x < end; x += PANEL) {
            const V each = weight(F(load)(x) - shift);
            F(store)(x, each), total += each;
        }
        F(store)(peaks + lane, peak);
        F(store)(totals + lane, F(multiply_add)(F(load)(totals + lane), factor, total));
        if (ANY(peak != before))
            for (T *x = sums + lane; x < sums + width * PANEL; x += PANEL) F(store)(x, F(load)(x) * factor);
    }
}

RC_INLINE V normalised(const rc_attention *p, V sum, V total) {
    return p->keeps_nan ? sum / total : SELECT(total == 0, SPLAT(0), sum / total);
}

/* Stores the lse of the walk's queries, and gives the place of their rows in `out`. */
static T *finish(const rc_attention *p, const walk *w, const T *peaks, const T *totals) {
    const i64 row = ((w->b * p->heads + w->h) * p->queries + w->query) * p->splits + w->split;
    for (i64 i = 0; i < w->queries; i += L) {
        const V shift = shift_for(F(load)(peaks + i)), total = F(load)(totals + i);
        const V rest = F(log)(total), lse = shift + rest;
        const V lost = SELECT(total == 0, SPLAT(0), shift - lse + rest);
        F(store_part)((T *)p->results[1] + row + i, lse, rc_min(w->queries - i, L));
        F(store_part)((T *)p->results[2] + row + i, lost, rc_min(w->queries - i, L));
    }
    return (T *)p->results[0] + row * p->value_width;
}

RC_OUTLINED void attend_tile(const rc_attention *p, walk w, T *room) {
    const i64 width = p->width, value_width = p->value_width, lanes = IN_VECTORS(w.queries);
    T *const q = take(&room, TILE * width), *const sums = take(&room, TILE * value_width);
    T *const scores = take(&room, CHUNK * PANEL), *const mask = take(&room, CHUNK * PANEL);
    T *const peaks = take(&room, TILE), *const totals = take(&room, TILE);
    T *const k_room = take(&room, CHUNK * IN_VECTORS(width));
    __builtin_memset(q, 0, TILE * (width + value_width) * sizeof(T)); /* and the sums */
    FOR_A(pack_transposed)(q, ROW(A, p->q, w.b, w.h, w.query), p->q.row, width, w.queries);
    scale_all(q, TILE * width, p->scale);
    for (i64 i = 0; i < TILE; i++) peaks[i] = -INFINITE, totals[i] = 0;

    while (next_chunk(p, &w)) {
        const matrix k = chunk_of(p, p->k, width, &w, k_room), v = chunk_of(p, p->v, value_width, &w, room);
        for (i64 i = 0; i < lanes; i += PANEL) {
            rc_scores at = {w.b, w.h, w.key, w.keys, PANEL, w.query + i, rc_min(lanes - i, PANEL),
                            w.query + w.queries - 1};
            const T *keep = w.is_partial ? trim(p, &at, mask) : 0;
            const i64 skipped = at.first_row - w.key;
            if (!at.rows) continue;
            multiply(scores, PANEL, from_row(k, skipped), q + i * width, PANEL, at.rows, at.lanes, width, 0);
            apply_mods(p, &at, scores, keep);
            soften(&at, scores, peaks + i, totals + i, sums + i * value_width, value_width);
            multiply(sums + i * value_width, PANEL, turned(from_row(v, skipped)), scores, PANEL,
                     value_width, at.lanes, at.rows, 1);
        }
    }
    for (i64 i = 0; i < lanes; i += L)
        for (i64 column = 0; column < value_width; column++) {
            T *x = sums + i / PANEL * PANEL * value_width + column * PANEL + i % PANEL;
            F(store)(x, normalised(p, F(load)(x), F(load)(totals + i)));
        }
    unpack(finish(p, &w, peaks, totals), sums, w.queries, value_width);
}

/* Decoding has one query, so there the lanes run along the keys. */

/* With L rows of k, of which the last is repeated if there are fewer. */
RC_INLINE V dots(const T *q, const A *k, i64 stride, i64 count, i64 width) {
    V square[L] = {0}, total = {0};
    i64 at = 0;
    for (; at + L <= width; at += L)
        UNROLLED for (int i = 0; i < L; i++)
            square[i] = F(multiply_add)(F(load)(q + at), FOR_A(fetch)(k + RC_MIN(i, count - 1) * stride + at), square[i]);
    for (int i = 0; at < width && i < rc_min(count, L); i++)
        square[i] += F(load)(q + at) * FOR_A(fetch_part)(k + i * stride + at, width - at);
    F(transpose)(square);
    UNROLLED for (int i = 0; i < L; i++) total += square[i];
    return total;
}

RC_OUTLINED void add_rows(T *sums, T factor, const T *weights, const A *v, i64 stride, i64 count, i64 width) {
    i64 at = 0;
    for (; at + 4 * L <= width; at += 4 * L) {
        V sum[4] = {0};
        for (i64 row = 0; row < count; row++)
            UNROLLED for (int i = 0; i < 4; i++)
                sum[i] = F(multiply_add)(SPLAT(weights[row]), FOR_A(fetch)(v + row * stride + at + i * L), sum[i]);
        UNROLLED for (int i = 0; i < 4; i++) F(store)(sums + at + i * L, F(load)(sums + at + i * L) * factor + sum[i]);
    }
    for (; at < width; at += L) {
        V sum = {0};
        for (i64 row = 0; row < count; row++) sum += weights[row] * FOR_A(fetch_part)(v + row * stride + at, width - at);
        F(store)(sums + at, F(load)(sums + at) * factor + sum);
    }
}

RC_OUTLINED void decode(const rc_attention *p, walk w, T *room) {
    const i64 width = IN_VECTORS(p->width), value_width = p->value_width;
    T *const q = take(&room, width), *const sums = take(&room, value_width);
    T *const scores = take(&room, CHUNK), *const keep = take(&room, CHUNK);
    V peak = SPLAT(-INFINITE), total = {0};
    FOR_A(pack)(q, ROW(A, p->q, w.b, w.h, w.query), 0, 1, p->width, width);
    scale_all(q, width, p->scale);
    __builtin_memset(sums, 0, IN_VECTORS(value_width) * sizeof(T));

    while (next_chunk(p, &w)) {
        i64 count = w.keys;
        rc_scores at = {w.b, w.h, w.query, 1, 0, w.key, IN_VECTORS(count), w.key + count - 1};
        if (w.is_partial) p->mask(p->context, &at, 0, keep, 0);
        while (w.is_partial && count && keep[count - 1] == 0) count--;
        if (!count) continue;
        at.lanes = IN_VECTORS(count);
        const A *k = key_row(p, p->k, &w);
        for (i64 i = 0; i < count; i += L)
            F(store)(scores + i, dots(q, k + i * p->k.row, p->k.row, count - i, p->width));
        apply_mods(p, &at, scores, w.is_partial ? keep : 0);
        for (i64 i = count; i < at.lanes; i++) scores[i] = -INFINITE;

        const V before = peak;
        for (i64 i = 0; i < count; i += L) peak = F(larger)(F(load)(scores + i), peak);
        T highest = peak[0];
        EACH_LANE highest = RC_MAX(highest, peak[lane]);
        const V shift = shift_for(peak = SPLAT(highest)), factor = weight(before - shift);
        total *= factor;
        for (i64 i = 0; i < count; i += L) {
            const V each = weight(F(load)(scores + i) - shift);
            F(store)(scores + i, each), total += each;
        }
        add_rows(sums, factor[0], scores, key_row(p, p->v, &w), p->v.row, count, value_width);
    }
    T sum = 0;
    EACH_LANE sum += total[lane];
    F(store)(scores, peak), F(store)(keep, SPLAT(sum));
    T *out = finish(p, &w, scores, keep);
    for (i64 at = 0; at < value_width; at += L)
        F(store_part)(out + at, normalised(p, F(load)(sums + at), SPLAT(sum)), rc_min(value_width - at, L));
}

static void attend_items(const void *context, i64 begin, i64 end) {
    job *j = (job *)context;
    const rc_attention *p = j->p;
    T *room = allocate_room(j);
    for (i64 item = begin; room && item < end; item++) {
        const i64 number = item % j->tiles, h = item / j->tiles % p->heads, rest = item / j->tiles / p->heads;
        if (p->is_decoding) {
            decode(p, (walk){rest / p->splits, h, number, 1, rest % p->splits}, room);
            continue;
        }
        /* Early and late tiles take turns, so that a causal mask leaves all threads equal work. */
        const walk w = start_tile(j, rest, h, number % 2 ? number / 2 : j->tiles - 1 - number / 2);
        if (w.queries > 0) attend_tile(p, w, room);
    }
    j->runtime->release(room);
}

int rc_entry(const rc_runtime *runtime, const rc_attention *p) {
    if (p->batch <= 0 || p->queries <= 0) return 0;
    job j = plan(runtime, p);
    f64 pairs = (f64)rc_min(j.span, TILE) * p->keys;
    if (p->is_decoding) { /* which waits for memory, and whose mask is apt to leave out most keys */
        j.tiles = p->queries, pairs = 0;
        for (walk w = {0}; next_chunk(p, &w);) pairs += w.keys * L;
    }
    runtime->parallel(attend_items, &j, p->batch * p->splits * p->heads * j.tiles,
                      grain_for(pairs * (p->width + p->value_width)));
    return j.lacks_memory;
}
