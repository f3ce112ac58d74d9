"""Attention in plain NumPy and float64, and the examples that the tests share."""

import ml_dtypes
import numpy as np

BFLOAT16 = ml_dtypes.bfloat16
# Of the largest element. In 16 bits, the weights and the result are each rounded once.
TOLERANCE = {np.float64: 1e-13, np.float32: 1e-5, np.float16: 2e-3, BFLOAT16: 1.6e-2}

SLOPES = np.exp2(-np.arange(1, 9, dtype=np.float32))
DOCUMENTS = np.repeat(np.arange(5), [7, 130, 1, 62, 1000])
PREFIXES = np.array([5, 140, 33])


def causal(b, h, q, kv):
    return q >= kv


MASKS = {
    "causal": causal,
    "sliding window": lambda b, h, q, kv: (q >= kv) & (q - kv < 40),
    "prefix": lambda b, h, q, kv: (kv < PREFIXES[b]) | (q >= kv),
    "documents": lambda b, h, q, kv: DOCUMENTS[q] == DOCUMENTS[kv],
    "empty rows": lambda b, h, q, kv: (q % 7 != 0) & (q < 140) & (kv // 16 % 3 != h),
}
SCORES = {
    "alibi": lambda score, b, h, q, kv: score - SLOPES[h] * abs(q - kv),
    "soft cap": lambda score, b, h, q, kv: 2 * np.tanh(score / 2),
    "masking": lambda score, b, h, q, kv: np.where(q > kv, score, -np.inf),
}


def arrays(
    shape=(2, 2, 150, 16), keys=None, shared=None, value_width=None, dtype=np.float32, seed=0
):
    batch, heads, queries, width = shape
    own = batch, shared or heads, queries if keys is None else keys
    shapes = shape, (*own, width), (*own, value_width or width)
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(each).astype(dtype) for each in shapes]


def written_out(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """Gives the lse too. It can be differentiated."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    k, v = (x[:, np.arange(q.shape[1]) // (q.shape[1] // x.shape[1])] for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    at = [np.arange(n).reshape((-1,) + (1,) * (3 - axis)) for axis, n in enumerate(scores.shape)]
    if score_mod:
        scores = score_mod(scores, *at) + np.zeros(scores.shape)
    if mask_mod:
        scores = np.where(mask_mod(*at), scores, -np.inf)
    is_empty = (scores == -np.inf).all(axis=3, keepdims=True)
    scores = np.where(is_empty, 0, scores)
    peak = scores.max(axis=3, keepdims=True)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=3, keepdims=True)
    lse = np.where(is_empty, -np.inf, peak + np.log(total))
    return np.where(is_empty, 0, weights / total @ v), lse[..., 0]


def assert_close(found, wanted, dtype=np.float32):
    found, wanted = (np.asarray(x).astype(np.float64) for x in (found, wanted))
    assert found.shape == wanted.shape
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=TOLERANCE[dtype] * largest)
