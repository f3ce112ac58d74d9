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

import ml_dtypes
import numpy as np
import pytest

import refcomp as rc
from emitters.c import products, runtime, toolchain
from refcomp.ir.types import widened

PATIENCE_SECONDS = 60

SOURCE = """
#include "product.h"
typedef struct {
    const rc_runtime *runtime;
    rc_multiply function;
    i64 m, n, k;
    rc_matrix a, b, c;
    i64 is_b_packed, rank, batch[];
} arguments;

int multiply(const arguments *p) {
    rc_product whole = {p->m, p->n, p->k, p->a, p->b, p->c, p->rank, p->batch, p->is_b_packed};
    return p->function(p->runtime, &whole);
}
"""

SHAPES = [(1, 1, 1), (1, 700, 900), (900, 700, 1), (1, 50, 1), (40, 1, 30), (3, 5, 2)]
SHAPES += [(301, 130, 77), (77, 130, 301), (5, 40_000, 7), (9, 0, 20), (50, 1100, 520)]
SHAPES += [(8, 130, 1300), (3, 57, 300)]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc or mmap")


@functools.cache
def function():
    return toolchain.load(toolchain.build(SOURCE), "multiply")


def strides(x):
    return [stride // x.itemsize for stride in x.strides]


def pack(a, b, c, panels=None):
    a, b = (np.broadcast_to(x, c.shape[:-2] + x.shape[-2:]) for x in (a, b))
    words = [runtime.address(), products.address(a.dtype), *c.shape[-2:], a.shape[-1]]
    for x in (a, b if panels is None else panels, c):
        words += [x.ctypes.data, *strides(x)[-2:]]
    words += [panels is not None, c.ndim - 2]
    words += [word for row in zip(c.shape[:-2], *map(strides, (a, b, c))) for word in row]
    return struct.pack(f"{len(words)}q", *words)


def check(a, b, panels=None):
    """Into the left of a wider array, which starts as NaN to show that c is never read."""
    expected = a.astype(np.float64) @ b.astype(np.float64)
    padded = np.full((*expected.shape[:-1], expected.shape[-1] + 3), np.nan, widened(a.dtype))
    assert function()(pack(a, b, padded[..., :-3], panels)) == 0
    np.testing.assert_array_equal(padded[..., :-3], expected)
    assert np.isnan(padded[..., -3:]).all()


def matrix(*shape, dtype=np.float32, transposed=False):
    """Small whole numbers, so that sums are exact in any order. Rows are padded."""
    *batch, rows, columns = shape
    stored = (columns, rows + 2) if transposed else (rows, columns + 2)
    x = np.random.default_rng(shape).integers(-4, 5, (*batch, *stored)).astype(dtype)[..., :-2]
    return x.swapaxes(-1, -2) if transposed else x


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_every_layout_equals_numpy(m, k, n, dtype):
    for flip_a, flip_b in np.ndindex(2, 2):
        check(
            matrix(m, k, dtype=dtype, transposed=flip_a),
            matrix(k, n, dtype=dtype, transposed=flip_b),
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 5, 2), (77, 130, 301), (50, 1100, 520)])
def test_an_operand_may_be_packed_beforehand(m, k, n, dtype):
    b = matrix(k, n, dtype=dtype)
    check(matrix(m, k, dtype=dtype), b, products.packed(b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("shape", [(96, 96), (203, 1100), (700, 101)])
def test_a_matrix_by_its_own_transpose(shape, dtype):
    def f(x):
        return x @ x.T, x.T @ x / 4 + np.arange(x.shape[1], dtype=dtype), x[1:] @ x[:-1].T

    x = np.random.default_rng(0).integers(-1, 2, shape).astype(dtype)
    for found, wanted in zip(rc.compile(f, backend="c")(x), f(x.astype(float))):
        np.testing.assert_array_equal(found, wanted.astype(dtype), strict=True)


def test_every_edge_of_a_tile():
    for m, n in np.ndindex(14, 70):
        check(matrix(m, 3), matrix(3, n, transposed=m % 2))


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


if __name__ == "__main__":
    globals()[sys.argv[1]]()
