"""Scans and rows that are split into pieces, and arrays that need 64-bit indices."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refcomp as rc
from emitters import triton
from emitters.triton import starvation
from refcomp.runtime import devices


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def affine(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


SCANS = {
    "sum": lambda x: x.cumsum(0),
    "of a view": lambda x: x.T[..., ::-1].cumsum(-1),
    "maximum": lambda x: np.maximum.accumulate(
        x + np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) // 50
    ),
    "recurrence": lambda x: rc.associative_scan(affine, (np.sign(x + 0.5), x)),
    "reversed": lambda x: rc.associative_scan(affine, (np.sign(x + 0.5), x), reverse=True)[1],
    "mask": lambda x: x[x > 2],
}


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(triton, "TARGET", replace(triton.TARGET, row_piece=32, serial_elements=16))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("kind", SCANS)
def test_a_split_scan_gives_numpys_result(machine, short_pieces, kind, dynamic):
    compiled = rc.compile(SCANS[kind], backend="triton", dynamic=dynamic)
    for shape in [(128,), (2101,), (5,)] if dynamic else [(128,), (2101,), (67, 3)]:
        np.testing.assert_equal(compiled(x := whole(*shape)), SCANS[kind](x))
    assert len(compiled.explain(whole(128)).kernels) >= 3


@pytest.mark.parametrize("length", [0, 32, 64, 70])
def test_an_empty_last_piece_loads_nothing(machine, short_pieces, length):
    def function(x, y, n):
        sums, repeated = x[:n].cumsum(), (y[:, None] * np.ones(32, y.dtype)).reshape(-1)[:n]
        return sums.max(initial=0), sums[:3].sum(), repeated.sum()

    arguments = whole(99), whole(max(length + 31, 64) // 32), length
    np.testing.assert_equal(
        rc.compile(function, backend="triton", dynamic=True)(*arguments), function(*arguments)
    )


def test_a_slice_of_an_empty_array_loads_nothing(machine):
    def function(x, stops):
        return x.max(initial=3), x[: int(stops[0])].copy()

    arguments = np.zeros(0, np.int32), np.array([2, 2])
    np.testing.assert_equal(
        rc.compile(function, backend="triton")(*arguments), function(*arguments)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**22,), (3_000_001,), (70_001, 5)])
def test_long_scans_at_their_real_length(shape):
    x = whole(*shape, dtype=np.int32)
    assert_array_equal(rc.compile(SCANS["sum"], backend="triton")(x), x.cumsum(0))


def test_a_few_long_rows_of_symbolic_size_get_a_program_that_splits_them(
    machine, short_pieces, monkeypatch
):
    def function(x):
        return (x - x.max(1, keepdims=True)).sum(1), x.cumsum(1)

    loaded, load = [], machine.load
    monkeypatch.setattr(machine, "load", lambda new: loaded.extend(new) or load(new))
    monkeypatch.setattr(starvation, "_LONG_ROW", 200)
    compiled, counts = rc.compile(function, backend="triton", dynamic=True), []
    for shape in [(3, 100), (3, 250), (2, 251), (4, 90)]:
        np.testing.assert_equal(compiled(x := whole(*shape)), function(x))
        counts.append(len(loaded))
    assert counts[0] + 3 <= counts[1] == counts[3] and compiled.stats.compiles == 1


def test_a_long_row_of_a_softmax_or_a_variance_is_read_once(machine, monkeypatch):
    def function(x):
        peak = x.max(1, keepdims=True)
        return np.log(np.exp(x - peak).sum(1)) + peak[:, 0]

    target = replace(triton.TARGET, parallel_pieces=4, row_piece=32, serial_elements=64)
    monkeypatch.setattr(triton, "TARGET", target)
    x = np.random.default_rng(0).normal(100, 9, (5, 256)).astype(np.float32)
    for each in (function, lambda x: x.var(1)):
        compiled = rc.compile(each, backend="triton")
        assert_allclose(compiled(x), each(x.astype(float)), rtol=1e-6)
        assert compiled.explain(x).source.count("tl.load(x ") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_an_array_past_two_to_the_31_elements(dynamic):
    rows, columns = 2**15 + 3, 2**16 + 1

    def function(x):
        x[...] = (np.arange(len(x))[:, None] % 5 + np.arange(x.shape[1]) % 3).astype(np.int8)
        x[-1, -2] = 100
        x += 1
        return x.sum(), x.argmax(), x[-1].copy(), x.max(0), x[np.array([-1, -2]), -5]

    total, place, last, peaks, picked = rc.to_numpy(
        rc.compile(function, dynamic=dynamic)(devices.empty((rows, columns), np.int8))
    )
    down, across = np.arange(rows) % 5 + 1, np.arange(columns) % 3
    row, replaced = down[-1] + across, 101 - down[-1] - across[-2]
    row[-2] = 101
    assert total == down.sum() * columns + across.sum() * rows + replaced
    assert place == rows * columns - 2 > 2**31
    assert_array_equal(last, row)
    assert_array_equal(peaks, np.maximum(across + 5, row))
    assert_array_equal(picked, down[[-1, -2]] + across[-5])
