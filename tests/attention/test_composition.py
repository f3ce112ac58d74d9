"""Attention among the other features, what its kernels leave out, and what it refuses."""

import numpy as np
import pytest
from attending import MASKS, SCORES, arrays, assert_close, causal, written_out

import refcomp as rc


def flex(q, k, v):
    mask = rc.create_block_mask(causal, None, None, q.shape[2], k.shape[2], 16)
    return rc.flex_attention(q, k, v, SCORES["soft cap"], mask)


def plain(q, k, v):
    return written_out(q, k, v, SCORES["soft cap"], causal)[0].astype(q.dtype)


def in_a_loop(attend):
    def repeated(q, k, v):
        for _ in range(int(abs(q[0, 0, 0, 0]) < 99) * 3):
            q = attend(q, k, v) if q.sum() < 1e9 else q
        return q

    return repeated


def squared(attend):
    return lambda q, k, v: (attend(q, k, v) ** 2).sum()


USES = {
    "loop": in_a_loop,
    "gradient of a loop": lambda f: rc.grad(squared(in_a_loop(f)), 1),
    "vmap": lambda f: lambda q, k, v: rc.vmap(f, (0, None, None))(np.stack([q, -q]), k, v),
    "jvp": lambda f: lambda *x: rc.jvp(f, x, x[::-1])[1],
    "checkpoint": lambda f: rc.grad(squared(rc.checkpoint(f)), 2),
    "second order": lambda f: rc.grad(squared(rc.grad(squared(f))), 1),
    "written afterwards": lambda f: lambda q, k, v: np.add(f(q, q, q), k, out=q),
    "turned": lambda f: lambda *x: np.ascontiguousarray(f(*x).swapaxes(1, 2)),
}


@pytest.mark.parametrize("use", USES)
def test_it_composes(backend, use):
    found, wanted = (
        rc.compile(USES[use](f), backend=name)(*arrays((1, 2, 20, 8)))
        for f, name in ((flex, backend), (plain, "numpy"))
    )
    assert_close(found, wanted)


def test_outside_a_compiled_function():
    mask = rc.create_block_mask(MASKS["prefix"], 2, None, 150, 150)
    given = arrays()
    found = rc.flex_attention(*given, SCORES["alibi"], mask)
    assert_close(found, written_out(*given, SCORES["alibi"], MASKS["prefix"])[0])


def test_a_mod_is_ordinary_python(backend):
    given, weights = arrays((1, 2, 30, 8)), np.array([[1.0, 2.0], [3.0, 0.5]])

    def attend(q, k, v, limit, scale):
        def branching(score, b, h, q, kv):
            if q - kv > limit or kv % 5 == 0:
                return 0
            return score * weights[h].sum() + min(q, 3) * kv / 64

        return rc.flex_attention(q, k, v, branching, scale=scale)

    def vectorised(score, b, h, q, kv):
        scaled = score * weights.sum(1)[h] + np.minimum(q, 3) * kv / 64
        return np.where((q - kv > limit) | (kv % 5 == 0), 0, scaled)

    compiled = rc.compile(attend, backend=backend)
    for limit, scale in [(4, 0.5), (9, -0.25), (2, 0.0)]:
        weights += 1
        wanted = written_out(*given, vectorised, scale=scale)[0]
        assert_close(compiled(*given, limit, scale), wanted)
    assert compiled.stats.compiles <= 2


@pytest.fixture(params=["c", "triton"])
def emitter(request):
    pytest.importorskip({"c": "cffi", "triton": "triton"}[request.param])
    return request.param


def test_the_scores_and_the_mask_are_never_stored(emitter):
    given = [np.zeros((1, 2, 8192, 8), np.float32)] * 3

    def attend(q, k, v):
        mask = rc.create_block_mask(MASKS["sliding window"], None, None, 8192, 8192)
        return rc.flex_attention(q, k, v, SCORES["alibi"], mask)

    for function in (attend, rc.grad(squared(attend), (0, 1, 2))):
        assert rc.compile(function, backend=emitter).explain(*given).peak_bytes < 8192**2 / 16


def test_empty_blocks_are_skipped_and_full_ones_are_not_masked(emitter):
    """Seen through a mask whose array changes after the blocks were worked out."""
    is_seen = np.arange(384) < 130
    mask = rc.create_block_mask(lambda b, h, q, kv: is_seen[kv], None, None, 20, 384)
    q, k, v = arrays((1, 1, 20, 8), keys=384)
    is_seen[5], is_seen[129], is_seen[300] = False, False, True
    wanted = written_out(q, k[:, :, :129], v[:, :, :129])[0]
    v[:, :, 256:] = np.nan
    assert_close(rc.compile(rc.flex_attention, backend=emitter)(q, k, v, None, mask), wanted)


def test_decoding_splits_the_keys(emitter):
    compiled = rc.compile(rc.flex_attention, backend=emitter)
    assert "splits=16" in compiled.explain(*arrays((1, 2, 1, 8), keys=2048)).graphs["prepared"]


def test_an_index_out_of_range_raises_only_where_it_is_kept(backend):
    def attend(q, k, v, table, mask):
        return rc.flex_attention(q, k, v, lambda s, b, h, q, kv: s + table[q - kv], mask)

    given, table = arrays((1, 1, 50, 8)), np.linspace(0, 1, 40, dtype=np.float32)
    mask = rc.create_block_mask(MASKS["sliding window"], None, None, 50, 50)
    compiled = rc.compile(attend, backend=backend)
    clipped = lambda s, b, h, q, kv: s + table[np.clip(q - kv, 0, 39)]  # noqa: E731
    assert_close(compiled(*given, table, mask), written_out(*given, clipped, mask.mask_mod)[0])
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(*given, table, None)


def masked(*sizes):
    return lambda *x: rc.flex_attention(*x, block_mask=rc.create_block_mask(causal, *sizes))


@pytest.mark.parametrize(
    "use, words",
    [
        (lambda q, k, v: rc.flex_attention(q, k[:, :2], v[:, :2]), "4 heads, but k and v have 2"),
        (lambda q, k, v: rc.flex_attention(q, k[:, :3], v[:, :3], enable_gqa=True), "4 heads"),
        (lambda q, k, v: rc.flex_attention(q, k, v[:, :2]), "different numbers of heads"),
        (lambda q, k, v: rc.flex_attention(q, k, v[:, :, 1:]), "different lengths"),
        (lambda q, k, v: rc.flex_attention(q[..., 1:], k, v), "different head sizes"),
        (lambda q, k, v: rc.flex_attention(q[0], k[0], v[0]), "3 axes"),
        (lambda q, k, v: rc.flex_attention(q, k.astype(float), v), "one float dtype"),
        (lambda q, k, v: rc.flex_attention(q, k, v, block_mask=causal), "create_block_mask"),
        (lambda q, k, v: rc.flex_attention(q, k, v, lambda s, *_: s * q[0, 0]), "not a number"),
        (lambda q, k, v: rc.flex_attention(q, k, v, lambda s: s), "score_mod raised TypeError"),
        (lambda *x: rc.flex_attention(*x, lambda s, b, *_: x[0][:0, 0, 0, 0][b]), "every position"),
        (lambda *_: rc.create_block_mask(lambda b, h, q, kv: q - kv, 1, 1, 4, 4), "not a bool"),
        (masked(None, None, 10, 9), "another number of keys than these arrays have: 9 and 10"),
        (masked(None, None, 128, 10), "another number of queries"),
        (masked(2, 4, None, 10), "Q_LEN or KV_LEN"),
        (masked(3, None, 10, 10), "another batch size"),
        (masked(None, 2, 10, 10), "another number of heads"),
        (masked(None, None, 10, 10, 0), "block_size is 0"),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_bad_input(use, words, dynamic):
    with pytest.raises(rc.RefcompError, match=words) as caught:
        rc.compile(use, backend="numpy", dynamic=dynamic)(*arrays((2, 4, 10, 8)))
    assert caught.value.location.file == __file__


@pytest.mark.parametrize("blocked", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("queries", [1, 8])
def test_a_row_that_is_masked_by_a_number_is_a_mean(backend, blocked, queries):
    def attend(q, k, v):
        return rc.flex_attention(q, k, v, lambda s, b, h, q, kv: np.where(q > 0, s, blocked))

    q, k, v = arrays((1, 1, queries, 8), keys=300)
    assert_close(rc.compile(attend, backend=backend)(q, k, v)[0, 0, 0], v[0, 0].mean(0))
    of_v = rc.compile(rc.grad(lambda v: attend(q, k, v)[0, 0, 0].sum()), backend=backend)(v)
    assert_close(of_v, np.full(v.shape, 1 / 300))


@pytest.mark.parametrize("name, sizes", [("prefix", (None, 2)), ("empty rows", (2, 1))])
def test_a_mask_for_any_batch_or_head_that_tells_them_apart(backend, name, sizes):
    mask, given = rc.create_block_mask(MASKS[name], *sizes, 50, 50, 16), arrays((2, 2, 50, 8))
    found = rc.compile(rc.flex_attention, backend=backend)(*given, None, mask)
    assert_close(found, written_out(*given, None, MASKS[name])[0])


def test_a_rounding_of_the_weights_is_kept():
    def attend(q, k, v):
        e = np.exp((s := q @ k.mT) - s.max(-1, keepdims=True))
        return (e / e.sum(-1, keepdims=True)).astype(np.float16).astype(np.float32) @ v

    assert "attention(" not in rc.compile(attend).explain(*arrays()).graphs["prepared"]
