"""Products whose sizes are padded to whole vectors."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from emitters import triton
from emitters.triton import padding, tuning

BF16 = ml_dtypes.bfloat16


def whole(*shape):
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(np.float32)


KINDS = {
    "k": (lambda a, b: a @ b, (24, 37), (37, 16)),
    "n": (lambda a, b: a @ b, (24, 32), (32, 19)),
    "m": (lambda a, b: a.T @ b, (32, 21), (32, 16)),
    "all": (lambda a, b: a.T @ b.T, (37, 21), (19, 37)),
    "batched": (lambda a, b: a @ b, (2, 1, 9, 37), (3, 37, 19)),
    "tall": (lambda a, b: a @ b, (3, 9, 37), (37, 19)),
    "biased": (lambda a, b, c: np.maximum(a @ b + c, 0), (24, 37), (37, 19), (19,)),
    "selected": (
        lambda a, b: np.where(a @ b > 0, a @ b, np.ones((24, 19), np.float32)),
        (24, 37),
        (37, 19),
    ),
    "residual": (lambda a, b, c: a @ b + c, (24, 37), (37, 19), (24, 19)),
    "two layers": (
        lambda a, b, c: ((a @ b).astype(a.dtype) / 2 + 1) @ c,
        (24, 37),
        (37, 19),
        (19, 11),
    ),
    "reduced": (lambda a, b: (a @ b).max(1), (24, 37), (37, 19)),
    "viewed": (lambda a, b: (a @ b).reshape(-1), (24, 37), (37, 19)),
    "in a loop": (
        lambda a, b: rc.fori_loop(0, 40, lambda _, a: (np.sign(a @ b).astype(a.dtype),), (a,))[0],
        (9, 19),
        (19, 19),
    ),
}


@pytest.fixture
def trials(machine, monkeypatch):
    """Every product is padded, and on the GPU new memory holds NaN, as in the interpreter."""
    found = []

    def pays(trial, **_):
        found.append(trial)
        return True

    monkeypatch.setattr(triton, "TARGET", replace(triton.TARGET, pays_to_pad=pays))
    monkeypatch.setattr(padding, "pays", pays)
    if not machine.interpreted:
        monkeypatch.setattr(tuning, "_FILLING", 0xFF)
        monkeypatch.setattr(machine, "allocate", tuning.made_up)
    return found


def amid_nan(machine, array):
    """The array as part of a larger one, and on the machine's device."""
    around = np.full([n + 8 for n in array.shape], np.nan, array.dtype)
    (inner := around[tuple(slice(n) for n in array.shape)])[...] = array
    return (
        inner
        if machine.interpreted
        else rc.to_device(around, "cuda").restride(0, inner.shape, inner.strides)
    )


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32], ids=lambda x: x.__name__)
@pytest.mark.parametrize("kind", KINDS)
def test_results_are_unchanged_with_nan_next_to_the_padding(machine, trials, kind, dtype):
    function, *shapes = KINDS[kind]
    arguments = [whole(*shape).astype(dtype) for shape in shapes]
    found = rc.compile(function, backend="triton")(*(amid_nan(machine, x) for x in arguments))
    assert trials
    assert_array_equal(rc.to_numpy(found), function(*arguments), strict=True)


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("kind", ["all", "two layers"])
def test_a_special_value_at_the_edge_reaches_only_what_it_does_in_numpy(
    machine, trials, kind, special
):
    function, *shapes = KINDS[kind]
    arguments = [abs(whole(*shape)) + 1 for shape in shapes]
    arguments[0][-1, -1] = arguments[-1][-1, -1] = special
    with np.errstate(invalid="ignore"):
        wanted = function(*arguments)
    assert np.isfinite(wanted).any()
    assert_array_equal(rc.compile(function, backend="triton")(*arguments), wanted)


def test_symbolic_sizes_stay_and_the_fixed_ones_are_padded(machine, trials):
    w = whole(37, 19)
    compiled = rc.compile(lambda x: x @ w, backend="triton")
    for rows in (9, 12, 33):
        assert_array_equal(compiled(x := whole(rows, 37)), x @ w)
    assert compiled.stats.compiles == len(trials) == 2


def test_producers_and_frozen_weights_take_the_padding_without_a_copy(machine, trials):
    w, x = whole(37, 19), whole(24, 37)
    compiled = rc.compile(lambda x: (x * 2) @ w, backend="triton", freeze=True)
    assert_array_equal(compiled(x), (x * 2) @ w)
    assert [value.shape for value in trials[0].padded.inputs] == [(24, 40), (40, 20)]
    kernels = compiled.explain(x).graphs["scheduled"].split("program ")[0].split("kernel ")
    (loading,) = (kernel for kernel in kernels if "= x[" in kernel)
    assert "multiply" in loading and not any("= w" in kernel for kernel in kernels)


def test_aligned_products_are_left_alone(machine, trials):
    rc.compile(lambda a, b: a @ b, backend="triton").explain(whole(21, 32), whole(32, 16))
    assert not trials


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["cuda"], indirect=True)
@pytest.mark.parametrize("kind", ["n", "biased", "selected", "tall"])
def test_a_result_keeps_its_padded_rows_unless_it_is_viewed(machine, trials, kind):
    function, *shapes = KINDS[kind]
    arguments = [whole(*shape) for shape in shapes]
    padded = rc.compile(function)(*rc.to_device(arguments, "cuda"))
    dense = rc.compile(lambda *x: function(*x)[...])(*rc.to_device(arguments, "cuda"))
    assert (padded.strides[-2], dense.strides[-2]) == (20 * 4, 19 * 4)
    assert_array_equal(
        rc.to_numpy(rc.compile(lambda x: x.reshape(-1) + 1)(padded)),
        function(*arguments).ravel() + 1,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["cuda"], indirect=True)
def test_a_write_that_the_padding_would_lose_is_refused(machine, trials):
    def clear(y):
        y.reshape(-1)[::2] = 0

    a, b = whole(24, 37), whole(37, 19)
    padded, compiled = (
        rc.compile(lambda a, b: a @ b)(*rc.to_device((a, b), "cuda")),
        rc.compile(clear),
    )
    sliced = rc.to_device(whole(24, 20), "cuda").restride(0, padded.shape, padded.strides)
    compiled(sliced)  # a copy in NumPy too
    for function in (compiled, rc.compile(lambda y: y[1:].ravel())):
        with pytest.raises(rc.RefcompError, match="copy"):
            function(padded)
    assert_array_equal(rc.to_numpy(padded), a @ b)


@pytest.mark.gpu
def test_timing_decides_once_and_only_for_a_compute_bound_product(monkeypatch, tmp_path):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    timed = []
    monkeypatch.setattr(
        tuning, "seconds_of", lambda runs: timed.append([run() for run in runs]) or [2.0, 1.0]
    )

    def explained(m, k, n):
        a, b = rc.to_device([np.ones(shape, BF16) for shape in [(m, k), (k, n)]], "cuda")
        return rc.compile(lambda a, b: a @ b).explain(a, b).graphs

    assert "timings" not in explained(8, 4097, 4097) and not timed
    for _ in range(2):
        assert "padded  (chosen)" in explained(1024, 1025, 1024)["timings"]
    assert len(timed) == 1
