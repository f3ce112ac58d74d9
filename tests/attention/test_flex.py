"""`rc.flex_attention` gives what the scores, written out, would give."""

import numpy as np
import pytest
from attending import BFLOAT16, MASKS, SCORES, arrays, assert_close, causal, written_out

import refcomp as rc


def check(backend, given, score_mod=None, mask_mod=None, block=128, scale=None, **options):
    def attend(q, k, v):
        mask = mask_mod and rc.create_block_mask(mask_mod, *q.shape[:3], k.shape[2], block)
        return rc.flex_attention(q, k, v, score_mod, mask, scale, True, True)

    compiled = rc.compile(attend, backend=backend, **options)
    (out, lse), wanted = compiled(*given), written_out(*given, score_mod, mask_mod, scale)
    dtype = given[0].dtype.type
    assert out.dtype == dtype
    assert_close(out, wanted[0], dtype)
    assert_close(lse, wanted[1], np.float64 if dtype == np.float64 else np.float32)
    return compiled


@pytest.mark.parametrize("queries", [150, 2])
@pytest.mark.parametrize("name", MASKS)
def test_masks(backend, name, queries):
    check(backend, arrays((2, 2, queries, 16), keys=300), mask_mod=MASKS[name], block=32)


@pytest.mark.parametrize("queries", [150, 1])
@pytest.mark.parametrize("name", SCORES)
def test_scores(backend, name, queries):
    check(backend, arrays((1, 3, queries, 16), keys=270), SCORES[name])


@pytest.mark.parametrize("block", [7, 48, 128, 300])
def test_block_sizes(backend, block):
    check(backend, arrays((1, 1, 200, 8)), SCORES["alibi"], MASKS["documents"], block)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize("queries", [256, 3])
def test_dtypes(backend, dtype, queries):
    check(backend, arrays((1, 2, queries, 64), keys=256, dtype=dtype), mask_mod=causal)


@pytest.mark.parametrize("width", [1, 5, 64, 96, 128, 256, 300])
@pytest.mark.parametrize("queries", [70, 1])
def test_head_sizes(backend, width, queries):
    dtype = BFLOAT16 if width % 32 == 0 else np.float32
    check(backend, arrays((1, 1, queries, width), keys=133, dtype=dtype))


@pytest.mark.parametrize("queries", [40, 1])
def test_grouped_heads_and_values_of_another_size(backend, queries):
    given = arrays((2, 6, queries, 24), keys=280, shared=2, value_width=40)
    check(backend, given, SCORES["alibi"], scale=0.3)


def test_views(backend):
    q, k, v = arrays((2, 50, 3, 17))
    given = q.swapaxes(1, 2)[..., 1:], k.swapaxes(1, 2)[:, :, ::-1, :16], v.swapaxes(1, 2)[..., ::2]
    check(backend, given)


def test_symbolic_lengths(backend):
    compiled = check(
        backend, arrays((2, 3, 20, 16), keys=37), mask_mod=causal, block=16, dynamic=True
    )
    for batch, queries, keys in [(4, 70, 45), (2, 5, 200), (5, 64, 128)]:
        given = arrays((batch, 3, queries, 16), keys=keys)
        assert_close(compiled(*given)[0], written_out(*given, mask_mod=causal)[0])
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize("shape, keys", [((1, 2, 5, 8), 0), ((1, 2, 0, 8), 4), ((0, 2, 5, 8), 4)])
def test_empty_arrays(backend, shape, keys):
    out = rc.compile(rc.flex_attention, backend=backend)(*arrays(shape, keys))
    assert out.shape == shape and not out.any()


def gradients(attend, given, backend, **options):
    def loss(*given):
        out, lse = attend(*given)
        wave = np.cos(np.arange(out.shape[2])[:, None] + np.arange(out.shape[3]))
        return (out * wave).sum() + np.where(lse == -np.inf, 0, lse).sum()

    gradient = rc.grad(loss, tuple(range(len(given))))
    return rc.compile(gradient, backend=backend, **options)(*given)


def check_gradients(backend, given, scoring=lambda: None, mask_mod=None, block=32, **options):
    def attend(q, k, v, *rest):
        mask = mask_mod and rc.create_block_mask(mask_mod, *q.shape[:3], k.shape[2], block)
        return rc.flex_attention(q, k, v, scoring(*rest), mask, None, True, True)

    def plain(q, k, v, *rest):
        return written_out(q, k, v, scoring(*rest), mask_mod)

    wanted = gradients(plain, [x.astype(np.float64) for x in given], "numpy")
    for found, each, x in zip(gradients(attend, given, backend, **options), wanted, given):
        assert found.dtype == x.dtype
        assert_close(found, each, x.dtype.type)


@pytest.mark.parametrize("name", MASKS)
def test_gradients_under_masks(backend, name):
    check_gradients(backend, arrays((2, 2, 150, 8), keys=90), mask_mod=MASKS[name])


@pytest.mark.parametrize("name", SCORES)
def test_gradients_of_scores(backend, name):
    given = arrays((1, 4, 70, 20), keys=100, shared=2, value_width=12)
    check_gradients(backend, given, lambda: SCORES[name])


@pytest.mark.parametrize(
    "dtype, width", [(np.float64, 16), (np.float16, 64), (BFLOAT16, 128), (BFLOAT16, 256)]
)
def test_gradients_in_each_dtype(backend, dtype, width):
    check_gradients(backend, arrays((1, 1, 256, width), dtype=dtype), mask_mod=causal, block=128)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_captured_arrays(backend, dynamic):
    def scoring(bias, relative, slopes, cap):
        def mod(score, b, h, q, kv):
            score = score * slopes[h] + bias[q, kv] + relative[np.minimum(abs(q - kv), 8)]
            return cap * np.tanh(score / cap) + bias[0, kv]

        return mod

    rng = np.random.default_rng(1)
    rest = [rng.uniform(1, 2, shape).astype(np.float32) for shape in [(45, 70), 9, 3, ()]]
    given = [*arrays((2, 3, 45, 8), keys=70), *rest]
    check_gradients(backend, given, scoring, causal, block=20, dynamic=dynamic)
