"""The native matrix product, against NumPy's."""

import functools
import mmap
import multiprocessing
import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from emitters.c import runtime, toolchain
from refcomp.errors import RefcompError

PATIENCE_SECONDS = 60

SOURCE = """
#include "runtime.h"
typedef struct {
    const rc_runtime *runtime;
    i64 itemsize, m, n, k;
    rc_matrix a, b;
    void *c;
    i64 c_row_stride, rank, batch[];
} arguments;

int multiply(const arguments *p) {
    p->runtime->matmul(
        p->itemsize, p->m, p->n, p->k, p->a, p->b, p->c, p->c_row_stride, p->rank, p->batch);
    return 0;
}
"""

SHAPES = [(1, 1, 1), (1, 700, 900), (900, 700, 1), (1, 50, 1), (40, 1, 30), (3, 5, 2)]
SHAPES += [(301, 130, 77), (77, 130, 301), (5, 40_000, 7)]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc or mmap")


@functools.cache
def function():
    return toolchain.load(toolchain.build(SOURCE), "multiply")


def strides(x):
    return [stride // x.itemsize for stride in x.strides]


def pack(a, b, c):
    a, b = (np.broadcast_to(x, c.shape[:-2] + x.shape[-2:]) for x in (a, b))
    words = [runtime.address(True), c.itemsize, *c.shape[-2:], a.shape[-1]]
    words += [a.ctypes.data, *strides(a)[-2:], b.ctypes.data, *strides(b)[-2:]]
    words += [c.ctypes.data, strides(c)[-2], c.ndim - 2]
    words += [word for row in zip(c.shape[:-2], *map(strides, (a, b, c))) for word in row]
    return struct.pack(f"{len(words)}q", *words)


def check(a, b):
    """Into the left of a wider array, which starts as NaN to show that c is never read."""
    expected = np.ascontiguousarray(a) @ np.ascontiguousarray(b)
    padded = np.full((*expected.shape[:-1], expected.shape[-1] + 3), np.nan, a.dtype)
    function()(pack(a, b, padded[..., :-3]))
    np.testing.assert_array_equal(padded[..., :-3], expected)
    assert np.isnan(padded[..., -3:]).all()


def matrix(*shape, dtype=np.float32, transposed=False):
    """Small whole numbers, so that sums are exact in any order. Rows are padded."""
    *batch, rows, columns = shape
    stored = (columns, rows + 2) if transposed else (rows, columns + 2)
    x = np.random.default_rng(shape).integers(-4, 5, (*batch, *stored)).astype(dtype)[..., :-2]
    return x.swapaxes(-1, -2) if transposed else x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_every_layout_equals_numpy(m, k, n, dtype):
    for flip_a, flip_b in np.ndindex(2, 2):
        check(
            matrix(m, k, dtype=dtype, transposed=flip_a),
            matrix(k, n, dtype=dtype, transposed=flip_b),
        )


def test_batches_may_broadcast_and_run_backwards():
    check(matrix(12, 128, 64), matrix(12, 64, 128, transposed=True))
    check(matrix(3, 1, 200, 90)[::-1], matrix(1, 90, 210))
    check(matrix(3, 1, 9, 8), matrix(5, 8, 7)[::-1])
    check(matrix(5000, 3, 3), matrix(3, 3))
    check(matrix(0, 4, 4), matrix(4, 4))


@linux_only
@pytest.mark.parametrize("stride", [2**31 - 1, 2**31 + 5])
def test_strides_may_exceed_32_bits(stride):
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    try:
        sparse = mmap.mmap(-1, 4 * (2 * stride + 4), flags=mmap.MAP_PRIVATE | no_reserve)
    except OSError:
        pytest.skip("the address space is limited")
    far = np.ndarray((3, 4), np.float32, sparse, strides=(4 * stride, 4))
    far[:] = matrix(3, 4)
    for x in (far, far.T):
        check(x, matrix(x.shape[1], 5))
        check(matrix(5, x.shape[0]), x)
    a, b = matrix(3, 6), matrix(6, 4)
    function()(pack(a, b, far))
    np.testing.assert_array_equal(far, a @ b)


def multiply_many(rounds=5):
    for _ in range(rounds):
        check(matrix(301, 130), matrix(130, 177))
        check(matrix(2, 77, 130), matrix(130, 301))


def share_among_threads():
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(multiply_many, [5] * 8))


def fork_while_busy():
    a, c, done = matrix(300, 300), np.empty((300, 300), np.float32), threading.Event()
    multiply, arguments = function(), pack(a, a, c)

    def keep_busy():
        while not done.is_set():
            multiply(arguments)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(keep_busy)
        try:
            for _ in range(5):
                child = multiprocessing.get_context("fork").Process(target=multiply_many, args=[1])
                child.start()
                child.join(PATIENCE_SECONDS / 2)
                child.kill()
                assert child.exitcode == 0
        finally:
            done.set()
    np.testing.assert_array_equal(c, a @ a)


def load_quietly():
    def state():
        return os.listdir("/proc/self/task"), os.sched_getaffinity(0), dict(os.environ)

    before = state()
    runtime.address(False)
    with open("/proc/self/maps") as maps:
        assert "scipy_openblas32" not in maps.read()
    runtime.address(True)
    assert state() == before
    assert "scipy_openblas32" not in sys.modules


def share_a_loaded_blas():
    import scipy_openblas32

    scipy_openblas32.dll.scipy_openblas_set_num_threads(2)
    multiply_many(1)
    assert scipy_openblas32.dll.scipy_openblas_get_num_threads() == 2


def in_new_process(scenario):
    subprocess.run(
        [sys.executable, __file__, scenario.__name__],
        env={**os.environ, "REFCOMP_NUM_THREADS": "3", "PYTHONPATH": os.pathsep.join(sys.path)},
        timeout=PATIENCE_SECONDS,
        check=True,
    )


def test_python_threads_may_multiply_at_once():
    in_new_process(share_among_threads)


def test_a_child_forked_during_a_product_can_multiply():
    in_new_process(fork_while_busy)


@linux_only
def test_blas_loads_late_and_starts_no_threads():
    in_new_process(load_quietly)


def test_a_blas_that_the_program_loaded_keeps_its_threads():
    in_new_process(share_a_loaded_blas)


def test_missing_blas_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy_openblas32", None)
    with pytest.raises(RefcompError, match="pip install scipy-openblas32"):
        runtime._find_blas()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
