"""Attention that is written out in NumPy gets the same kernels, and keeps NumPy's meaning."""

import numpy as np
import pytest
from attending import arrays, assert_close

import refcomp as rc


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def below(q, k):
    return np.arange(q.shape[-2])[:, None] >= np.arange(k.shape[-2])


def added_mask(q, k, v):
    return softmax(q @ k.mT * 0.25 + np.where(below(q, k), 0, -np.inf).astype(q.dtype)) @ v


def promoted(q, k, v):
    return softmax(q @ k.mT / np.sqrt(q.shape[-1]) + (1 - np.tri(q.shape[-2])) * -1e10) @ v


def selected(q, k, v):
    return softmax(np.where(below(q, k), np.tanh(q @ k.mT / 4), -1e30)) @ v


def divided_last(q, k, v):
    scores = q @ k.mT
    e = np.exp(scores - scores.max(-1)[..., None])
    return e @ v / e.sum(-1)[..., None]


def grouped(q, k, v):
    bias = k[0, :, None, None, :, 0] * q[:, :1, None, :, :1]
    q = q.reshape(q.shape[0], 2, 2, *q.shape[2:])
    return softmax(q @ k[:, :, None].mT * 0.3 + bias) @ v[:, :, None]


def is_found(compiled, *given):
    return "attention(" in compiled.explain(*given).graphs["prepared"]


def check(function, given, backend, dtype=np.float32, finds=True, **options):
    compiled = rc.compile(function, backend=backend, **options)
    with np.errstate(invalid="ignore"):
        found, wanted = compiled(*given), function(*given)
    assert found.dtype == wanted.dtype
    assert_close(found, wanted, dtype)
    if backend == "c" or (backend == "triton" and wanted.dtype != np.float64):
        assert is_found(compiled, *given) == finds


@pytest.mark.parametrize("function", [added_mask, promoted, selected, divided_last])
@pytest.mark.parametrize("axes", [(0, 0), (0,), ()])
def test_forms(backend, function, axes):
    check(function, [x[axes] for x in arrays((2, 3, 70, 16))], backend)


def test_grouped_heads(backend):
    check(grouped, arrays((3, 4, 40, 8), shared=2), backend)


def test_symbolic_sizes(backend):
    def by_heads(*given):
        return added_mask(*(x.reshape(*x.shape[:2], -1, 16).swapaxes(1, 2) for x in given))

    given = [x[0] for x in arrays((1, 3, 70, 32))]
    check(
        lambda *x: by_heads(*(y[..., :32] @ np.eye(32, dtype="f") for y in x)),
        given,
        backend,
        dynamic=True,
    )


def test_in_16_bits(backend):
    def attend(q, k, v):
        return softmax((q @ k.mT).astype(np.float32) / 4).astype(v.dtype) @ v

    check(attend, arrays((1, 2, 40, 16), dtype=np.float16), backend, np.float16)


@pytest.mark.parametrize("queries", [40, 1])
def test_a_masked_row_is_nan(backend, queries):
    mask = np.zeros((2, 1, 1, 300), np.float32)
    mask[0], mask[1, ..., :200] = -np.inf, -np.inf
    check(lambda q, k, v: softmax(q @ k.mT + mask) @ v, arrays((2, 2, queries, 8), 300), backend)


def test_a_masked_nan_spreads_as_in_numpy(backend):
    q, k, v = arrays((1, 2, 40, 8))
    v[0, 0, -1, 2], k[0, 1, 30, 0] = np.nan, np.inf
    check(added_mask, (q, k, v), backend)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (p := softmax(q @ k.mT)) @ v + p[..., :8],
        lambda q, k, v: softmax((q @ k.mT).mT) @ v,
        lambda q, k, v: softmax(q @ k.mT).mT @ v,
        lambda q, k, v: (e := np.exp(q @ k.mT - 9)) / e.sum(-2, keepdims=True) @ v,
        lambda q, k, v: softmax((s := q @ k.mT) + s.mT) @ v,
    ],
)
def test_what_only_looks_like_it(backend, function):
    check(function, arrays((1, 2, 40, 8)), backend, finds=False)


def test_a_long_gradient_stores_no_scores(backend):
    def loss(q, k, v, bias):
        return (softmax(q @ k.mT / 3 + bias) @ v * q).sum()

    def in_pieces(q, k, v, bias):  # the weights have a second reader
        p = softmax(q @ k.mT / 3 + bias)
        return (p @ v * q).sum() + 0 * p[0, 0, 0, 0]

    given = *arrays((1, 2, 512, 8)), np.linspace(0, 3, 512, dtype=np.float32)
    compiled = rc.compile(rc.grad(loss, (0, 1, 2, 3)), backend=backend)
    wanted = rc.compile(rc.grad(in_pieces, (0, 1, 2, 3)), backend="numpy")(*given)
    for pair in zip(compiled(*given), wanted):
        assert_close(*pair)
    if backend != "numpy":
        assert compiled.explain(*given).peak_bytes < 512 * 512
