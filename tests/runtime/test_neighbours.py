"""Compiled functions among other libraries' arrays and streams, and after faults on the GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from refcomp.runtime.cuda.kernels import built_in

pytestmark = pytest.mark.gpu

# Long enough that work which is not ordered after it overtakes it.
SLOW_NANOSECONDS = 50_000_000


def twice(x):
    return x * 2


def late(compiled, x):
    """The result, of which the computation is held up."""
    built_in("idle", 1)(1, SLOW_NANOSECONDS)
    return compiled(x)


def test_cupy_on_its_own_stream_is_ordered_both_ways():
    cupy = pytest.importorskip("cupy")
    nap = cupy.RawKernel(
        'extern "C" __global__ void nap() { for (int k = 0; k < 100; k++) __nanosleep(500000); }',
        "nap",
    )
    compiled = rc.compile(twice)
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(1000)
        for value in (1, 2, 3):
            nap((1,), (1,), ())
            x.fill(value)
            assert_array_equal(rc.to_numpy(compiled(x)), np.full(1000, 2 * value))
            x += 10
            assert_array_equal(
                (cupy.from_dlpack(late(compiled, x)) + 0).get(), np.full(1000, 2 * value + 20)
            )


def test_jax_is_ordered_both_ways():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs a CUDA build of JAX")
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 500, lambda _, x: x[::-1] + 1, x))
    compiled, x = rc.compile(twice), jax.numpy.zeros(2**22, np.float32)
    for turn in (1, 2, 3):
        x = slow(x)
        assert (rc.to_numpy(compiled(x)) == 1000 * turn).all()
        assert (
            np.asarray(jax.numpy.from_dlpack(late(compiled, x + 1)) + 0) == 1000 * turn + 2
        ).all()


def test_a_call_that_runs_out_of_memory_changes_nothing_and_the_next_one_works():
    def function(x, n):
        x += 1
        return x[0] + np.arange(n)

    compiled, x = rc.compile(function, dynamic=True), rc.to_device(np.zeros(2), "cuda")
    for turn in (1, 2, 3):
        with pytest.raises(rc.RefcompError, match="out of memory"):
            compiled(x, 2**36)
        assert_array_equal(rc.to_numpy(compiled(x, 5)), turn + np.arange(5))
