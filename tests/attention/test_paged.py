"""`rc.PagedKVCache` attends as a dense cache of each sequence would."""

import numpy as np
import pytest
from attending import BFLOAT16, MASKS, SCORES, arrays, assert_close, causal, written_out

import refcomp as rc


def shifted(mod, row, start):
    """The mod as the dense reference is to see it, for one sequence's last queries."""
    return mod and (lambda *x: mod(*x[:-4], row + x[-4], x[-3], x[-2] + start, x[-1]))


def run(backend, cache, lengths, dtype=np.float32, score_mod=None, mask_mod=None, steps=3):
    """A prompt for each sequence, and then some steps of them all, in the reverse order."""

    @rc.compile(backend=backend)
    def step(q, k, v, starts, rows):
        cache.write(k, v, starts, rows, layer=1)
        return cache.attend(q, starts, rows, 1, score_mod, mask_mod)

    whole = [arrays((1, 4, n + steps, 16), shared=2, dtype=dtype, seed=n) for n in lengths]

    def check(rows, starts, count):
        for row, start in zip(rows, starts):
            cache.reserve(row, start + count)
        parts = ([x[:, :, n : n + count] for x in whole[row]] for row, n in zip(rows, starts))
        found = step(*map(np.concatenate, zip(*parts)), np.array(starts), np.array(rows))
        for out, row, n in zip(found, rows, starts):
            q, k, v = (x[:, :, : n + count] for x in whole[row])
            mods = (shifted(mod, row, n) for mod in (score_mod, mask_mod or causal))
            assert_close(out, written_out(q[:, :, n:], k, v, *mods)[0][0], dtype)

    for row, n in enumerate(lengths):
        check([row], [0], n)
    compiles = set()
    for k in range(steps):
        check(list(range(len(lengths)))[::-1], [n + k for n in lengths[::-1]], 1)
        compiles.add(step.stats.compiles)
    assert len(compiles) == 1


@pytest.mark.parametrize("page_size, dtype", [(16, np.float32), (5, np.float32), (128, BFLOAT16)])
def test_sequences_of_different_lengths(backend, page_size, dtype):
    cache = rc.PagedKVCache(
        400 // page_size + 3, page_size, 2, 16, sequences=3, layers=2, dtype=dtype
    )
    run(backend, cache, [15, 280, 2], dtype)


@pytest.mark.parametrize("mask", ["sliding window", "prefix"])
def test_mods_see_logical_positions(backend, mask):
    cache = rc.PagedKVCache(12, 16, 2, 16, sequences=2, layers=2)
    run(backend, cache, [31, 79], score_mod=SCORES["alibi"], mask_mod=MASKS[mask])


def test_freed_pages_serve_again_and_hold_nothing():
    cache = rc.PagedKVCache(5, 8, 2, 16, sequences=2, layers=2)
    cache.reserve(1, 40)
    spoiled = np.full((1, 2, 40, 16), np.nan, np.float32)
    cache.write(spoiled, spoiled, 0, [1], layer=1)
    cache.free(1)
    assert cache.free_pages == 5
    run("c", cache, [9, 17])
    assert cache.free_pages == 0


@pytest.mark.parametrize("name", ["c", "triton"])
def test_keys_are_not_gathered(name):
    pytest.importorskip({"c": "cffi", "triton": "triton"}[name])
    cache = rc.PagedKVCache(64, 64, 4, 64, sequences=2)
    q, k, v = arrays((2, 4, 1, 64))

    def step(q, k, v, starts):
        cache.write(k, v, starts)
        return cache.attend(q, starts)

    explained = rc.compile(step, backend=name).explain(q, k, v, np.array([5, 9]))
    assert explained.peak_bytes < cache.keys[0].nbytes / 32


def test_a_full_pool_loses_nothing():
    cache = rc.PagedKVCache(4, 8, 1, 8, sequences=2)
    cache.reserve(0, 17)
    with pytest.raises(rc.RefcompError, match="pool is full: sequence 1 needs 2 more pages, and 1"):
        cache.reserve(1, 9)
    cache.reserve(1, 8)
    assert cache.room.tolist() == [24, 8]


@pytest.mark.parametrize("starts, rows", [(7, [0]), (-1, [0]), (0, [1]), (0, [2]), (0, [-1])])
def test_a_position_without_a_page(backend, starts, rows):
    cache = rc.PagedKVCache(4, 8, 1, 8, sequences=2)
    cache.reserve(0, 8)
    q, k, v = arrays((1, 1, 2, 8))
    for use in (lambda *at: cache.write(k, v, *at), lambda *at: cache.attend(q, *at)):
        with pytest.raises(IndexError, match="reserve room"):
            rc.compile(use, backend=backend)(np.array([starts]), np.array(rows))
    assert not cache.keys[0].any()


@pytest.mark.parametrize(
    "use, words",
    [
        (lambda cache: cache.reserve(2, 1), "no sequence 2"),
        (lambda cache: cache.reserve(0, 33), "longer than the cache's max_length"),
        (lambda cache: rc.compile(lambda: cache.free(0))(), "cannot be reserved or freed"),
        (lambda cache: rc.PagedKVCache(0, 8, 1, 8, sequences=1), "not positive"),
        (lambda cache: cache.attend(arrays((1, 1, 1, 4))[0], 0), "different head sizes"),
        (lambda cache: cache.write(*arrays((1, 1, 1, 8))[1:], 0), "has 2 heads of 8"),
    ],
)
def test_misuse(use, words):
    cache = rc.PagedKVCache(4, 8, 2, 8, sequences=2)
    cache.reserve(0, 8)
    with pytest.raises(rc.RefcompError, match=words):
        use(cache)


def test_starts_that_change_between_two_uses(backend):
    cache = rc.PagedKVCache(4, 4, 1, 8, sequences=1)
    cache.reserve(0, 9)

    def twice(q, k, v, starts):
        found = []
        for i in range(3):
            cache.write(k[:, :, i : i + 1], v[:, :, i : i + 1], starts)
            found.append(cache.attend(q[:, :, i : i + 1], starts))
            starts += 1
        return np.concatenate(found, axis=2)

    given = arrays((1, 1, 3, 8))
    found = rc.compile(twice, backend=backend)(*given, np.zeros(1, int))
    assert_close(found, written_out(*given, mask_mod=lambda b, h, q, kv: q >= kv)[0])


@pytest.mark.parametrize(
    "starts, rows, words",
    [(0, [1], "shape"), (0, [0, 1, 1], "shape"), ([0.5, 1], None, "not"), (0, [True] * 2, "not")],
)
def test_bad_starts_and_rows(starts, rows, words):
    cache, x = rc.PagedKVCache(4, 4, 1, 8, sequences=2), np.ones((2, 1, 1, 8), np.float32)
    cache.reserve(0, 4), cache.reserve(1, 4)
    for call in (lambda: cache.write(x, x, starts, rows), lambda: cache.attend(x, starts, rows)):
        with pytest.raises(rc.RefcompError, match=words):
            call()
    assert not cache.keys[0].any()


@pytest.mark.parametrize("dtype", [np.int8, np.uint64])
def test_starts_of_any_integer_dtype(dtype):
    cache, (q, k, v) = rc.PagedKVCache(4, 64, 1, 8, sequences=1), arrays((1, 1, 150, 8))
    cache.reserve(0, 150)
    cache.write(k, v, np.zeros(1, dtype), 0)
    found = cache.attend(q[:, :, 120:], np.array([120], dtype), mask_mod=lambda b, h, q, kv: kv < q)
    assert_close(found, written_out(q, k, v, None, lambda b, h, q, kv: kv < q)[0][:, :, 120:])
