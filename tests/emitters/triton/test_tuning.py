"""Choices that are made by timing. The tests say who wins, and never rely on a real time."""

import copy

import ml_dtypes
import numpy as np
import pytest

import refcomp as rc
from emitters.triton import tuning
from refcomp.runtime.cuda import timing

gpu = pytest.mark.gpu


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def bump(x):
    x[1:] += 1


def layer(a, b, c):
    return np.maximum(a @ b + c, 0)


KINDS = {
    "in place": (bump, whole(70_001)),
    "rows": (lambda x: x - x.max(1, keepdims=True), whole(300, 700)),
    "columns": (lambda x: x[::-1].sum(0), whole(300, 700)),
    "layer": (layer, whole(200, 72), whole(72, 136), whole(136)),
    "half layer": (
        layer,
        *(whole(*x, dtype=ml_dtypes.bfloat16) for x in [(200, 72), (72, 136), (136,)]),
    ),
}


@pytest.fixture
def contests(monkeypatch, tmp_path):
    """The number of candidates in each. They are really run, and number `contests.winner` wins."""

    class Contests(list):
        winner = 0

    def seconds_of(runs):
        assert all(seconds > 0 for seconds in timing.seconds_of(runs))
        found.append(len(runs))
        return [2.0 - (k == found.winner % len(runs)) for k in range(len(runs))]

    found = Contests()
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "seconds_of", seconds_of)
    return found


def check(function, *arguments, **options):
    compiled, ours, theirs = (
        rc.compile(function, **options),
        rc.to_device(arguments, "cuda"),
        copy.deepcopy(arguments),
    )
    np.testing.assert_equal(rc.to_numpy([compiled(*ours), ours]), [function(*theirs), theirs])
    return compiled.explain(*ours)


@gpu
@pytest.mark.parametrize("kind", KINDS)
def test_every_candidate_is_right_and_is_used_if_it_wins(contests, tmp_path, kind):
    sources = {check(*KINDS[kind], autotune=True).source}
    for winner in range(1, contests[0]):
        contests.winner = winner
        for verdict in tmp_path.glob("*.times"):
            verdict.unlink()
        sources.add(check(*KINDS[kind], autotune=True).source)
    assert len(sources) > 1


@gpu
def test_a_verdict_is_cached_and_a_damaged_one_is_a_miss(contests, tmp_path):
    contests.winner = 1
    assert "cuBLAS, then layer_map" in check(*KINDS["layer"]).graphs["timings"]
    assert "cuBLAS product" in check(*KINDS["layer"]).graphs["launches"]
    assert contests == [2]
    (verdict,) = tmp_path.glob("*.times")
    verdict.write_text("[0]")
    contests.winner = 0
    assert "cuBLAS" not in check(*KINDS["layer"]).graphs["launches"]


@gpu
def test_nothing_is_timed_unasked_or_on_made_up_indices(contests):
    check(*KINDS["rows"])
    assert "timings" not in check(lambda a: a @ a, whole(128, 128)).graphs
    assert not contests
    gathered = check(
        lambda x, places: x[places] + 1, whole(9), whole(5000, dtype=int), autotune=True
    )
    assert "lambda_map" in gathered.source and "lambda_map" not in gathered.graphs["timings"]


def test_the_option_is_harmless_where_there_is_nothing_to_time(backend):
    function, *arguments = KINDS["layer"]
    found = rc.compile(function, backend=backend, autotune=True)(*arguments)
    np.testing.assert_array_equal(found, function(*arguments))
    with pytest.raises(TypeError, match="autotune must be"):
        rc.compile(function, autotune="max")
