"""What attention and its gradient share. This file is text for a kernel, and is not imported.

`writer.py` defines the names in capitals, and `mods.py` defines `keeps`, `modify` and `derive`.
An array is a pointer and its strides. `heads` is the pair of b and h.
"""

# mypy: ignore-errors
# ruff: noqa: F821

LOG2_E = tl.constexpr(1.4426950408889634)
SIDE_BY_SIDE = tl.constexpr(8)
MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def head_of(x, b, h):
    """The rows of one head."""
    return x[0] + b * x[1] + h * x[2], x[3]


@triton.jit
def read(pointers, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """The rows that start at these pointers, with zeros after each."""
    columns = tl.arange(0, PADDED)[None, :]
    if WIDTH == PADDED:
        found = tl.load(pointers[:, None] + columns)
    else:
        found = tl.load(pointers[:, None] + columns, mask=columns < WIDTH, other=0.0)
    return found


@triton.jit
def write(array, rows, is_used, x, WIDTH: tl.constexpr):
    columns = tl.arange(0, x.shape[1])[None, :]
    pointers = array + rows[:, None] * WIDTH + columns
    tl.store(pointers, x.to(array.dtype.element_ty), mask=is_used[:, None] & (columns < WIDTH))


@triton.jit
def lanes_from(first, stop, COUNT: tl.constexpr, IS_BOUNDED: tl.constexpr):
    """Their distances from `first`. Those from `stop` on repeat the last, so nothing strays."""
    lanes = tl.arange(0, COUNT)
    if IS_BOUNDED:
        lanes = tl.minimum(lanes, stop - 1 - first)
    return lanes


@triton.jit
def rows_at(rows, first, lanes):
    if HAS_LONG_ROWS:
        lanes = lanes.to(tl.int64)
    return rows[0] + tl.cast(first, tl.int64) * rows[1] + lanes * rows[1]


@triton.jit
def turn_and_head(turns):
    """Each head has so many programs, the longest first under a causal mask.

    A few heads take theirs side by side. So the launch ends with short ones, and the keys in use
    fit in the cache.
    """
    heads = tl.num_programs(0) // turns
    first = tl.program_id(0) // (SIDE_BY_SIDE * turns) * SIDE_BY_SIDE
    count, place = tl.minimum(heads - first, SIDE_BY_SIDE), tl.program_id(0) - first * turns
    return place // count, (first + place % count).to(tl.int64)


@triton.jit
def bounds_of_tile(number, length, COUNT: tl.constexpr):
    """No tile crosses the edge of a block. One that is empty repeats the last row."""
    if BLOCK == 0:
        first = number * COUNT
        stop = length
    else:
        in_block: tl.constexpr = (BLOCK + COUNT - 1) // COUNT
        first = number // in_block * BLOCK + number % in_block * COUNT
        stop = tl.minimum(length, number // in_block * BLOCK + BLOCK)
    return first, stop


@triton.jit
def list_of(table, heads, position, IS_PARTIAL: tl.constexpr):
    """A list of runs, and twice their number. Without a block mask, the odd end is partial."""
    if BLOCK == 0:
        found = table[0]
        count = 2
    else:
        found = table[0] + heads[0] * table[1] + heads[1] * table[2]
        found += position // BLOCK * table[3] + IS_PARTIAL * table[4]
        count = tl.load(found)
    return found, count


@triton.jit
def run_of(runs, k, length, STEP: tl.constexpr, IS_PARTIAL: tl.constexpr):
    if BLOCK == 0:
        start = length // STEP * STEP * IS_PARTIAL
        stop = length if IS_PARTIAL else length // STEP * STEP
    else:
        start = tl.load(runs + k + 1) * BLOCK
        stop = tl.minimum(tl.load(runs + k + 2) * BLOCK, length)
    return start, stop


@triton.jit
def dot_rows(a, b):
    return tl.dot(a.to(b.dtype), tl.trans(b), input_precision=PRECISION)


@triton.jit
def dot(a, b, total):
    return tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION)


@triton.jit
def kept(like, heads, q, kv, is_inside, context, IS_PARTIAL: tl.constexpr):
    keep = is_inside
    if IS_PARTIAL and BLOCK > 0:
        keep = keep & keeps(heads[0], heads[1], q, kv, context)
    return tl.broadcast(keep, like)[0]


@triton.jit
def modified(products, heads, q, kv, context):
    """The scores, in units of UNIT."""
    if MODIFIES:
        scores = modify(products * SCALE, heads[0], heads[1], q, kv, context)
        products = tl.broadcast(scores, products)[0]
    return products


@triton.jit
def weights_of(scores, shift):
    """If IS_FUSED, the shift is an exponent of 2, and else it is in the units of the scores."""
    if IS_FUSED:
        exponents = tl.fma(scores, UNIT * LOG2_E, -shift)
    else:
        exponents = (scores - shift) * (UNIT * LOG2_E)
    return tl.exp2(exponents)
