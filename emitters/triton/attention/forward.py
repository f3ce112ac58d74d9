"""Attention by an online softmax. A program takes ROWS queries through STEP keys at a time."""

# mypy: ignore-errors
# ruff: noqa: F821


@triton.jit
def key_rows(x, pages, heads, key, lanes):
    if IS_PAGED:
        page = tl.load(pages[0] + heads[0] * pages[1] + (key + lanes) // BLOCK).to(tl.int64)
        found = x[0] + page * x[1] + heads[1] // GROUP * x[2]
        found += ((key + lanes) % BLOCK).to(tl.int64) * x[3]
    else:
        found = rows_at(head_of(x, heads[0], heads[1] // GROUP), key, lanes)
    return found


@triton.jit
def attend_to_runs(state, tile, k, v, table, pages, keys, context, IS_PARTIAL: tl.constexpr):
    peak, total, sums = state
    q, heads, first, queries, split = tile
    IS_BOUNDED: tl.constexpr = not (EVEN_KEYS if IS_PARTIAL else BLOCK % STEP == 0)
    runs, count = list_of(table, heads, first, IS_PARTIAL)
    for run in range(0, count, 2):
        start, stop = run_of(runs, run, keys, STEP, IS_PARTIAL)
        if SPLITS > 1:
            # The last ones get the least of a full run, and so the most of a partial one.
            share = tl.cdiv(tl.cdiv(stop - start, STEP), SPLITS) * STEP
            start += (SPLITS - 1 - split if IS_PARTIAL else split) * share
            stop = tl.minimum(stop, start + share)
        for key in range(start, stop, STEP):
            lanes = lanes_from(key, stop, STEP, IS_BOUNDED)
            kv = (key + lanes).to(tl.int64)[None, :]
            rows = read(key_rows(k, pages, heads, key, lanes), WIDTH, PADDED)
            scores = modified(dot_rows(q, rows), heads, queries, kv, context)
            if IS_PARTIAL or IS_BOUNDED:
                is_inside = tl.arange(0, STEP)[None, :] < (stop - key if IS_BOUNDED else STEP)
                keep = kept(scores, heads, queries, kv, is_inside, context, IS_PARTIAL)
                scores = tl.where(keep, scores, MINUS_INFINITY)
            higher = tl.maximum(peak, tl.max(scores, 1) * (UNIT * LOG2_E if IS_FUSED else 1.0))
            shift = tl.where(higher == MINUS_INFINITY, 0.0, higher)
            weights = weights_of(scores, shift[:, None])
            factor = tl.exp2((peak - shift) * (1.0 if IS_FUSED else UNIT * LOG2_E))
            total = tl.fma(total, factor, tl.sum(weights, 1))
            rows = read(key_rows(v, pages, heads, key, lanes), VALUE_WIDTH, VALUE_PADDED)
            sums = dot(weights, rows, sums * factor[:, None])
            peak = higher
    return peak, total, sums


@triton.jit
def attend(q, k, v, table, pages, results, sizes, context):
    query_count, keys, tiles = sizes
    turn, head = turn_and_head(tiles * SPLITS)
    number, split = tiles - 1 - turn // SPLITS, turn % SPLITS
    heads = head // HEADS, head % HEADS
    first, stop = bounds_of_tile(number, query_count, ROWS)
    lanes = lanes_from(first, stop, ROWS, not EVEN_QUERIES)
    rows = read(rows_at(head_of(q, heads[0], heads[1]), first, lanes), WIDTH, PADDED)
    tile = rows, heads, tl.minimum(first, stop - 1), (first + lanes).to(tl.int64)[:, None], split

    state = (
        tl.full([ROWS], MINUS_INFINITY, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, VALUE_PADDED], tl.float32),
    )
    state = attend_to_runs(state, tile, k, v, table, pages, keys, context, False)
    if BLOCK > 0 or not EVEN_KEYS:
        state = attend_to_runs(state, tile, k, v, table, pages, keys, context, True)
    peak, total, sums = state

    out = sums * (1.0 / total)[:, None]
    if not KEEPS_NAN:
        out = tl.where((total == 0.0)[:, None], 0.0, out)
    shift = tl.where(peak == MINUS_INFINITY, 0.0, peak) * (1.0 / LOG2_E if IS_FUSED else UNIT)
    rest = libdevice.log(total)
    lse = shift + rest
    own = first + tl.arange(0, ROWS)
    places = (head * query_count + own) * SPLITS + split
    write(results[0], places, own < stop, out, VALUE_WIDTH)
    tl.store(results[1] + places, lse, mask=own < stop)
    tl.store(results[2] + places, tl.where(total == 0.0, 0.0, shift - lse + rest), mask=own < stop)
