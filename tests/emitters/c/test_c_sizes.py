"""Kernels whose sizes are known only when they run, and associative scans."""

import numpy as np
import pytest
from comparing import numbers

import refcomp as rc

pytest.importorskip("cffi")

# Around a vector, a block of vectors, a compensated sum and a kept row.
LENGTHS = [2, 7, 8, 9, 127, 128, 129, 2049, 16_384, 16_385, 40_003]


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def reductions(x):
    return x.sum(), x.sum(0), x.max(1), x.argmax(1), x.argmin(0), np.cumsum(x, 1)


def reorderings(x):
    return x.T.ravel()[1:] // 3, x[::-1, ::2] + 1, x @ x.T


@pytest.mark.parametrize("function", [softmax, layer_norm, reductions, reorderings])
def test_one_kernel_serves_every_length(function):
    compiled = rc.compile(function, dynamic=True)
    for n in LENGTHS:
        x = numbers(3, n, dtype=np.float32)
        for got, wanted in zip(compiled(x), function(x), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-7 * (function is layer_norm))


def test_the_code_does_not_depend_on_the_first_calls_sizes():
    small, large = (
        rc.compile(softmax, dynamic=True).explain(np.zeros(shape, "f4")).source
        for shape in [(3, 5), (700, 20_000)]
    )
    assert small == large and "_row[" in small and "RC_RUN_SIZED" in small


@pytest.mark.parametrize("shape", [(3_000_001,), (40, 100_001)])
def test_long_sums_are_as_accurate_as_static_ones(shape):
    total = rc.compile(lambda x: x.sum(axis=-1), dynamic=True)(np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(total, float(np.float32(0.1)) * shape[-1], rtol=4e-7)


def test_the_thread_count_does_not_change_the_bits(run_python):
    script = """
import numpy as np, refcomp as rc
f = rc.compile(lambda x: np.exp(x).sum(1).sum(), dynamic=True)
print(repr(f(np.random.default_rng(0).random((301, 5003)))))
"""
    assert len({run_python(script, REFCOMP_NUM_THREADS=n) for n in "13"}) == 1


@pytest.mark.parametrize("count", [0, 1, 2, 37])
def test_a_product_of_any_size_that_the_data_gives(count):
    def products(x, sizes):
        part = x[: int(sizes[0])]
        return part.T @ part, part @ x.T

    arguments = numbers(40, 50), np.array([count])
    for got, wanted in zip(rc.compile(products)(*arguments), products(*arguments), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("threshold", [-9, 0, 9])
def test_an_output_of_unknown_size_owns_its_memory(threshold):
    x = numbers(1000) + threshold
    result = rc.compile(lambda x: x[x > 0] * 2)(x)
    np.testing.assert_array_equal(result, x[x > 0] * 2, strict=True)
    assert result.flags.owndata and result.flags.writeable


@pytest.mark.parametrize("n", [2**22, 2**32])
def test_a_size_that_is_too_large_or_overflows_is_a_memory_error(n):
    def corner(sizes):
        ramp = np.arange(int(sizes[0]))
        return np.cumsum(ramp[:, None] + ramp, axis=1)[:3, :3].sum()

    compiled = rc.compile(corner)
    with pytest.raises(MemoryError):
        compiled(np.array([n]))
    assert compiled(np.array([5])) == corner(np.array([5]))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("position", [0, 127, 128, 5000, 9002, None])
def test_any_and_all_find_a_lone_element(dynamic, position):
    def tests(x):
        return [f(axis) for f in ((x > 0).any, (x <= 0).all) for axis in (None, 0, 1)]

    x = np.zeros((9003, 3), np.float32)
    if position is not None:
        x[position, 1] = 1
    for array in (x, x.T.copy()):
        for got, wanted in zip(rc.compile(tests, dynamic=dynamic)(array), tests(array)):
            np.testing.assert_array_equal(got, wanted)


def affine(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def best_so_far(earlier, later):
    wins = later[0] > earlier[0]
    return np.where(wins, later[0], earlier[0]), np.where(wins, later[1], earlier[1])


def scanned(combine, parts, axis, reverse):
    results = [part.copy() for part in parts]
    a, b = (np.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x in results)
    for t in range(1, len(a)):
        a[t], b[t] = combine((a[t - 1], b[t - 1]), (a[t], b[t]))
    return results


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, False), (1, True)])
@pytest.mark.parametrize(
    ("combine", "dtypes"),
    [(affine, "ff"), (affine, "ll"), (best_so_far, "db"), (best_so_far, "e?")],
)
def test_a_scan_of_two_states(combine, dtypes, axis, reverse, dynamic):
    def scan(a, b):
        return rc.associative_scan(combine, (a, b), axis=axis, reverse=reverse)

    a, b = (numbers(11, 77, dtype=dtype, seed=k) for k, dtype in enumerate(dtypes))
    a = np.sign(a) if combine is affine else a  # so that any grouping is exact
    results = rc.compile(scan, dynamic=dynamic)(a, b)
    for got, wanted in zip(results, scanned(combine, (a, b), axis, reverse), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_state_that_nobody_uses_is_not_carried():
    x = np.zeros((4, 1024), np.float32)
    compiled = rc.compile(lambda a, b: rc.associative_scan(affine, (a, b), axis=1)[1])
    (kernel,) = compiled.explain(x, x.copy()).kernels
    assert "so_far " in kernel.source and "so_far_1" not in kernel.source
