"""The gradient of attention. Some programs each take ROWS keys, and the others ROWS queries.

So each result is summed in one place, at the price of computing the weights twice.
"""

# mypy: ignore-errors
# ruff: noqa: F821


@triton.jit
def shift_of(lse):
    if not KEEPS_NAN:
        lse = tl.where(lse == MINUS_INFINITY, 0.0, lse)
    return lse * (LOG2_E if IS_FUSED else 1.0 / UNIT)


@triton.jit
def through_softmax(products, of_weights, shift, delta, where, context, FLAGS: tl.constexpr):
    """The weights, and the gradient of the scaled products. Either axis may be that of the keys."""
    IS_PARTIAL: tl.constexpr = FLAGS % 2 == 1
    heads, q, kv, is_inside = where
    scores = modified(products, heads, q, kv, context)
    keep = kept(scores, heads, q, kv, is_inside, context, IS_PARTIAL)
    weights = weights_of(tl.where(keep, scores, MINUS_INFINITY), shift)
    g = weights * (of_weights - delta)
    if MODIFIES:
        g = derive(products * SCALE, heads[0], heads[1], q, kv, g, keep, context, FLAGS >= 2)
        g = tl.where(keep, g, 0.0)
    return weights, g


@triton.jit
def over_keys(of_q, tile, k, v, table, keys, context, IS_PARTIAL: tl.constexpr):
    q, g, shift, delta, heads, first, queries, is_used = tile
    IS_BOUNDED: tl.constexpr = not (EVEN_KEYS if IS_PARTIAL else BLOCK % STEP == 0)
    runs, count = list_of(table, heads, first, IS_PARTIAL)
    for run in range(0, count, 2):
        start, stop = run_of(runs, run, keys, STEP, IS_PARTIAL)
        for key in range(start, stop, STEP):
            lanes = lanes_from(key, stop, STEP, IS_BOUNDED)
            k_rows = read(rows_at(k, key, lanes), WIDTH, PADDED)
            v_rows = read(rows_at(v, key, lanes), VALUE_WIDTH, VALUE_PADDED)
            is_inside = is_used if HAS_TAPS else tl.full([1, 1], 1, tl.int1)
            if IS_BOUNDED:
                is_inside = is_inside & (tl.arange(0, STEP)[None, :] < stop - key)
            where = heads, queries, (key + lanes).to(tl.int64)[None, :], is_inside
            products, of_weights = dot_rows(q, k_rows), dot_rows(g, v_rows)
            _, of_scores = through_softmax(
                products, of_weights, shift, delta, where, context, 2 + IS_PARTIAL
            )
            of_q = dot(of_scores, k_rows, of_q)
    return of_q


@triton.jit
def over_queries(sums, tile, q, given, table, queries, context, IS_PARTIAL: tl.constexpr):
    of_k, of_v = sums
    k, v, heads, first, keys = tile
    g, lse, delta = given
    IS_BOUNDED: tl.constexpr = not (EVEN_QUERIES if IS_PARTIAL else BLOCK % STEP == 0)
    runs, count = list_of(table, heads, first, IS_PARTIAL)
    for run in range(0, count, 2):
        start, stop = run_of(runs, run, queries, STEP, IS_PARTIAL)
        for query in range(start, stop, STEP):
            lanes = lanes_from(query, stop, STEP, IS_BOUNDED)
            q_rows = read(rows_at(q, query, lanes), WIDTH, PADDED)
            g_rows = read(rows_at(g, query, lanes), VALUE_WIDTH, VALUE_PADDED)
            shift = shift_of(tl.load(lse + query + lanes))[None, :]
            deltas = tl.load(delta + query + lanes)[None, :]
            is_inside = tl.full([1, 1], 1, tl.int1)
            if IS_BOUNDED:
                is_inside = tl.arange(0, STEP)[None, :] < stop - query
            where = heads, (query + lanes).to(tl.int64)[None, :], keys, is_inside
            products, of_weights = dot_rows(k, q_rows), dot_rows(v, g_rows)
            weights, of_scores = through_softmax(
                products, of_weights, shift, deltas, where, context, 0 + IS_PARTIAL
            )
            of_v = dot(weights, g_rows, of_v)
            of_k = dot(of_scores, q_rows, of_k)
    return of_k, of_v


@triton.jit
def for_queries(number, head, q, k, v, table, given, result, lengths, context):
    queries, keys = lengths
    b, h = head // HEADS, head % HEADS
    first, stop = bounds_of_tile(number, queries, ROWS)
    lanes, own = lanes_from(first, stop, ROWS, not EVEN_QUERIES), first + tl.arange(0, ROWS)
    tile = (
        read(rows_at(head_of(q, b, h), first, lanes), WIDTH, PADDED),
        read(rows_at(head_of(given[0], b, h), first, lanes), VALUE_WIDTH, VALUE_PADDED),
        shift_of(tl.load(given[1] + head * queries + first + lanes))[:, None],
        tl.load(given[2] + head * queries + first + lanes)[:, None],
        (b, h),
        tl.minimum(first, stop - 1),
        (first + lanes).to(tl.int64)[:, None],
        (own < stop)[:, None],
    )
    k_rows, v_rows = head_of(k, b, h // GROUP), head_of(v, b, h // GROUP)
    of_q = tl.zeros([ROWS, PADDED], tl.float32)
    of_q = over_keys(of_q, tile, k_rows, v_rows, table, keys, context, False)
    if BLOCK > 0 or not EVEN_KEYS:
        of_q = over_keys(of_q, tile, k_rows, v_rows, table, keys, context, True)
    write(result, head * queries + own, own < stop, of_q * SCALE, WIDTH)


@triton.jit
def for_keys(number, head, q, k, v, table, given, results, lengths, context):
    queries, keys = lengths
    b, shared = head // (HEADS // GROUP), head % (HEADS // GROUP)
    first, stop = bounds_of_tile(number, keys, ROWS)
    lanes, own = lanes_from(first, stop, ROWS, not EVEN_KEYS), first + tl.arange(0, ROWS)
    k_rows = read(rows_at(head_of(k, b, shared), first, lanes), WIDTH, PADDED)
    v_rows = read(rows_at(head_of(v, b, shared), first, lanes), VALUE_WIDTH, VALUE_PADDED)
    positions = (first + lanes).to(tl.int64)[:, None]
    of_k, of_v = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS, VALUE_PADDED], tl.float32)
    for member in range(GROUP):
        h = shared * GROUP + member
        tile = k_rows, v_rows, (b, h), tl.minimum(first, stop - 1), positions
        row = (b * HEADS + h) * queries
        q_rows, rest = head_of(q, b, h), (head_of(given[0], b, h), given[1] + row, given[2] + row)
        of_k, of_v = over_queries((of_k, of_v), tile, q_rows, rest, table, queries, context, False)
        if BLOCK > 0 or not EVEN_QUERIES:
            sums = over_queries((of_k, of_v), tile, q_rows, rest, table, queries, context, True)
            of_k, of_v = sums
    write(results[1], head * keys + own, own < stop, of_k * SCALE, WIDTH)
    write(results[2], head * keys + own, own < stop, of_v, VALUE_WIDTH)


@triton.jit
def derive_all(q, k, v, tables, given, results, sizes, context):
    queries, keys, query_tiles, key_tiles = sizes
    number, head = turn_and_head(key_tiles + GROUP * query_tiles)
    if number < key_tiles:
        for_keys(number, head, q, k, v, tables[1], given, results, (queries, keys), context)
    else:
        own = head * GROUP + (number - key_tiles) % GROUP
        tile = query_tiles - 1 - (number - key_tiles) // GROUP
        for_queries(tile, own, q, k, v, tables[0], given, results[0], (queries, keys), context)
