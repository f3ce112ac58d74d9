"""Products that go to cuBLAS."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from refcomp.runtime.cuda import cublas

pytestmark = pytest.mark.gpu

PRODUCTS = {
    "plain": (lambda a, b: a @ b, (130, 150), (150, 70)),
    "left transposed": (lambda a, b: a.T @ b, (150, 130), (150, 70)),
    "right transposed": (lambda a, b: a @ b.T, (130, 150), (70, 150)),
    "both transposed": (lambda a, b: a.T @ b.T, (150, 130), (70, 150)),
    "slices": (lambda a, b: a[1:, 3:] @ b[:, 1:-2], (130, 153), (150, 73)),
    "batch": (lambda a, b: a @ b, (5, 60, 70), (5, 70, 80)),
    "broadcast": (lambda a, b: a @ b, (60, 70), (5, 70, 80)),
    "two batch axes": (lambda a, b: a @ b, (2, 3, 60, 70), (2, 3, 70, 80)),
    "heads": (
        lambda a, b: a.swapaxes(1, 2) @ b.transpose(0, 2, 3, 1),
        (4, 64, 3, 32),
        (4, 48, 3, 32),
    ),
}


def whole(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


@pytest.fixture
def queued(monkeypatch):
    if cublas.library() is None:
        pytest.skip("needs cuBLAS")
    found, original = [], cublas.Gemm.queue
    monkeypatch.setattr(cublas.Gemm, "queue", lambda *x: found.append(original(*x)))
    return found


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact(queued, name, dtype):
    function, *shapes = PRODUCTS[name]
    compiled = rc.compile(function, cuda_graphs=True)
    calls = [[whole(shape, dtype, 2 * k + j) for j, shape in enumerate(shapes)] for k in range(7)]
    results = [compiled(*placed) for placed in rc.to_device(calls, "cuda")]
    for result, call in zip(results, calls):
        assert_array_equal(rc.to_numpy(result), function(*call), strict=True)
    assert queued


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_tf32_is_used_only_when_allowed(queued, allow_tf32):
    a, b = np.full((512, 512), 1 + 2.0**-20, np.float32), np.eye(512, dtype=np.float32)
    found = rc.compile(lambda a, b: a @ b, allow_tf32=allow_tf32)(*rc.to_device((a, b), "cuda"))
    assert queued and np.array_equal(rc.to_numpy(found), a @ b) != allow_tf32


@pytest.mark.parametrize("cause", ["missing", "turned off"])
def test_triton_serves_without_cublas(queued, monkeypatch, cause):
    if cause == "missing":
        monkeypatch.setattr(cublas, "library", lambda: None)
    else:
        monkeypatch.setenv("REFCOMP_CUBLAS", "0")
    a = whole((128, 128), np.float32, 0)
    found = rc.compile(lambda a: a @ a.T)(rc.to_device(a, "cuda"))
    assert_array_equal(rc.to_numpy(found), a @ a.T)
    assert not queued


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_symbolic_sizes_go_to_cublas_once_they_are_large(queued, dtype):
    compiled = rc.compile(lambda a, b: a @ b + 1, dynamic=True)
    for m, n, k in [(9, 10, 11), (130, 70, 150), (2, 500, 3000)]:
        a, b = whole((m, k), dtype, 0), whole((k, n), dtype, 1)
        queued.clear()
        assert_array_equal(rc.to_numpy(compiled(*rc.to_device((a, b), "cuda"))), a @ b + 1)
        assert bool(queued) == (m != 9)
