"""Kernels with symbolic sizes, and associative scans."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from emitters.triton import compiler, kernel_family, matmul, matmul_plan


def whole(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def dynamic(function):
    return rc.compile(function, backend="triton", dynamic=True)


def check(compiled, *arguments):
    found, wanted = compiled(*arguments), compiled.__wrapped__(*arguments)
    for x, y in zip(*(z if isinstance(z, tuple) else [z] for z in (found, wanted)), strict=True):
        assert_array_equal(rc.to_numpy(x), y, strict=True)


@pytest.fixture
def loaded(machine, monkeypatch):
    """The kernels that the machine is given from now on."""
    kernels, load = [], machine.load
    monkeypatch.setattr(machine, "load", lambda new: kernels.extend(new) or load(new))
    return kernels


@pytest.fixture
def all_work_is_large(monkeypatch):
    monkeypatch.setattr(kernel_family, "_SMALL_WORK", 0)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


KINDS = {
    "flat": lambda x: x * 2 + 1,
    "broadcast": lambda x: x + x[0] * x[:, :1],
    "transpose": lambda x: np.ascontiguousarray(x.T) + 1,
    "rows": lambda x: (x - x.max(1, keepdims=True), x.sum(1), x.argmin(1)),
    "columns": lambda x: (x.sum(0), x.argmax(0)),
    "everything": lambda x: (x.sum(), x.argmax()),
    "running sums": lambda x: (x.cumsum(0), x.cumsum(1)),
    "division in an address": lambda x: x.T.reshape(-1)[::-1][1:] + 1,
    "positions": lambda x: np.arange(x.shape[1]) * 2**33 + x.shape[0],
    "may be empty": lambda x: (x[2:, 2:] + 1, x[2:].sum(0), x[:, 2:].sum(1), x[2:, ::-1].cumsum(1)),
}


@pytest.mark.parametrize("work", ["small", "large"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_size_gives_numpys_bits(machine, kind, work, request):
    if work == "large":
        request.getfixturevalue("all_work_is_large")
    function = dynamic(KINDS[kind])
    for shape in [(5, 7), (2, 3), (3, 2), (12, 200), (131, 6), (4, 8452)]:
        check(function, whole(*shape))


def test_a_hundred_small_sizes_share_one_compilation_and_a_few_kernels(loaded):
    function = dynamic(softmax)
    for length in range(4, 404, 4):
        x = whole(3, length)
        np.testing.assert_allclose(function(x), softmax(x), rtol=1e-6)
    assert function.stats.compiles == 1 and len(loaded) == 3


@pytest.mark.parametrize("length", [128, 129, 160, 161, 4096, 4097, 20480, 20481, 65536, 65537])
def test_rows_at_the_ends_of_a_bucket_are_read_in_full(machine, all_work_is_large, length):
    check(dynamic(lambda x: (x.sum(1), x - x.max(1, keepdims=True))), whole(2, length) + 5)


def test_a_row_that_fits_is_read_once_and_in_vectors(loaded, all_work_is_large):
    function = dynamic(softmax)
    function(whole(3, 1000)), function(whole(3, 1001))
    even, odd = loaded
    assert even.text.count("tl.load") == odd.text.count("tl.load") == 1
    assert even.aligned and not odd.aligned


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_symbolic_sum_keeps_its_error(machine, dtype, monkeypatch):
    monkeypatch.setattr("emitters.triton.starvation._FEW_ROWS", 0)  # or the rows would be split
    x = np.full((2, 100 * 4096 + 3), 0.1, dtype)
    sums = dynamic(lambda x: x.sum(1))(x)
    np.testing.assert_array_max_ulp(sums, np.full(2, math.fsum(x[0]), dtype), 1)


@pytest.mark.parametrize("kind", KINDS)
def test_wide_indices_give_the_same(loaded, monkeypatch, kind):
    monkeypatch.setattr(kernel_family, "_NARROW_REACH", 0)
    check(dynamic(KINDS[kind]), whole(9, 300))
    assert all(kernel.signature[-1] == "i64" for kernel in loaded if "_extent" in kernel.text)


@pytest.mark.parametrize("kind", ["rows", "division in an address"])
def test_variants_build_without_a_gpu(loaded, all_work_is_large, kind):
    dynamic(KINDS[kind])(whole(6, 200))
    assert all(binary.cubin for binary in compiler.build_all(loaded, 90))


@pytest.mark.gpu
def test_one_compilation_serves_arrays_beyond_two_billion_elements():
    def function(column, row):
        table = np.ascontiguousarray(column[:, None] + row)
        return table, table.max(1), table[-1, -3:] + 0

    compiled = dynamic(function)
    for rows, length in [(9, 12), (2**16 + 9, 2**15 + 4)]:
        column, row = whole(rows, dtype=np.int8), whole(length, dtype=np.int8)
        table, peaks, corner = compiled(*rc.to_device((column, row), "cuda"))
        assert_array_equal(rc.to_numpy(peaks), column + row.max())
        assert_array_equal(rc.to_numpy(corner), column[-1] + row[-3:])
        sums = dynamic(lambda x: x.sum(1))(table)
        assert_array_equal(rc.to_numpy(sums), column.astype(int) * length + row.sum())
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16], ids=str)
def test_products_of_every_size(machine, dtype):
    function = dynamic(lambda a, b: (a @ b, a[:, 2:] @ b[2:], a[2:] @ b))
    for m, k, n in [(3, 5, 7), (2, 3, 4), (5, 2, 3), (136, 40, 24), (9, 1100, 131)]:
        check(function, whole(m, k, dtype=dtype), whole(k, n, dtype=dtype))


def test_batched_and_transposed_products(machine):
    function = dynamic(lambda a, b: a @ b.swapaxes(-1, -2))
    for batch, m, k, n in [(2, 5, 7, 9), (3, 140, 16, 24)]:
        check(function, whole(batch, m, k), whole(batch, n, k))


def test_large_symbolic_products_use_descriptors(machine, loaded, monkeypatch):
    monkeypatch.setenv("REFCOMP_CUBLAS", "0")
    m, n, k = 2312, 2056, 3640
    if machine.interpreted:
        m, n, k = 264, 136, 200
        monkeypatch.setattr(matmul_plan, "_DESCRIPTOR_LEAST_WORK", 0)
        for module in (matmul, matmul_plan):
            monkeypatch.setattr(module, "MULTIPROCESSORS", 4)
    a, b, half = whole(m, k), whole(k, n), ml_dtypes.bfloat16
    found = dynamic(lambda a, b: (a @ b).astype(half))(a.astype(half), b.astype(half))
    assert_array_equal(found.astype(np.float32), (a @ b).astype(half).astype(np.float32))
    assert "descriptor" in loaded[0].text


def compose(earlier, later):
    """Of the maps `h -> a * h + b`. Integers wrap, so any grouping gives the same bits."""
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def restart(earlier, later):
    """A sum that starts again at each flag, with the first element of the line beside it."""
    total = np.where(later[1], later[0], earlier[0] + later[0])
    return total, earlier[1] | later[1], earlier[2]


def one_by_one(combine, parts, axis, reverse):
    results = tuple(part.copy() for part in parts)
    lines = [np.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x in results]
    for t in range(1, len(lines[0])):
        for line, new in zip(lines, combine([x[t - 1] for x in lines], [x[t] for x in lines])):
            line[t] = new
    return results


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("shape", "axis", "reverse"),
    [((3, 50), 1, False), ((2, 17001), 1, False), ((700, 40), 0, False), ((2, 17001), 1, True)],
)
@pytest.mark.parametrize("combine", [compose, restart])
def test_a_scan_keeps_the_order_of_its_elements(machine, combine, shape, axis, reverse, is_dynamic):
    x = whole(*shape, dtype=np.int32)
    parts = (2 * x + 1, x[::-1].copy())
    if combine is restart:
        parts = (x.astype(np.int8), x[::-1] == 4, (x * -0.0).astype(np.float16))

    def function(parts):
        return rc.associative_scan(combine, parts, axis=axis, reverse=reverse)

    compiled = rc.compile(function, backend="triton", dynamic=is_dynamic)
    for found, wanted in zip(compiled(parts), one_by_one(combine, parts, axis, reverse)):
        assert found.dtype == wanted.dtype and found.tobytes() == wanted.tobytes()


def test_the_outputs_of_a_scan_share_it():
    function = rc.compile(lambda a, b: rc.associative_scan(compose, (a, b)), backend="triton")
    (kernel,) = function.explain(whole(500), whole(500)).kernels
    assert kernel.source.count("tl.associative_scan") == 1
