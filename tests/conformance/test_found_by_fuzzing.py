"""Faults that the fuzzer found, each reduced to a few lines."""

import numpy as np
import pytest

import refcomp as rc
from conformance.judge import Call, emitter_engine, judge


def assert_matches_numpy(function, backend, *calls, dynamic=True):
    def copied(arguments):
        return Call(lambda: [a.copy() if isinstance(a, np.ndarray) else a for a in arguments])

    verdict = judge(function, [copied(call) for call in calls], emitter_engine(backend, dynamic))
    assert verdict.passed, str(verdict)


def test_an_extremum_of_no_elements_is_its_initial_value(backend):
    def extrema(x, k):
        return x[x > k].max(initial=-9), x[k:].min(initial=9)

    assert_matches_numpy(extrema, backend, (np.arange(5.0), 2), (np.arange(5.0), 7))


def test_a_write_through_a_reshape_that_is_a_view_for_some_sizes_stands(backend):
    def clear(x):
        x.reshape(2, -1)[...] = 0

    calls = [Call(lambda n=n: [np.ones((n, 3, 4))[::-1]]) for n in (4, 2)]
    verdict = judge(clear, calls, emitter_engine(backend, dynamic=True))
    assert verdict.passed, str(verdict)


def test_a_symbolic_size_that_can_only_be_zero_compiles(backend):
    def window(w, k):
        return w.T[k, k : k + 2].copy()

    assert_matches_numpy(window, backend, (np.arange(16).reshape(8, 2).T.copy(), -2))


def reads_late(x, at):
    x[0] = 1
    early = np.broadcast_to(x.astype(np.int64), (2, 4)).reshape(4, 2)
    np.add.at(x, at, x[0])  # it can raise, so the first write has reached the caller by now
    return early


def gathers_late(x, at):
    x[0] = 1
    early = x.copy()
    np.add.at(x, at, x[0])
    return early[at + 1]


@pytest.mark.parametrize("dtype", [bool, np.float16])  # these are scattered in a wider copy
@pytest.mark.parametrize("function", [reads_late, gathers_late])
def test_a_state_of_an_argument_outlives_its_replacement(backend, function, dtype):
    assert_matches_numpy(function, backend, (np.zeros(4, dtype), np.array([1, 2])), dynamic=False)


def test_results_that_share_memory_only_for_some_sizes_do_so(backend):
    def two_views(x):
        part = (x + 1)[:, ::-1]
        return part, part.reshape(part.shape[::-1])

    calls = [(np.ones(shape),) for shape in [(4, 3, 4), (4, 3, 5)]]
    assert_matches_numpy(lambda x: two_views(x[1:]), backend, (np.ones((5, 3, 4)),), *calls)


def test_a_block_that_has_lost_an_input_can_be_explained():
    def program(x, y):
        for _ in range(100):
            x = x * 2 + np.isnan(y).sum()
        return x

    x, y = np.ones(3), np.ones((3, 3), np.uint8).T  # no integer is NaN, so `y` is not needed
    assert "loop(" in rc.compile(program).explain(x, y).graphs["prepared"]


@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda x: x[x[:, 0] > 5].sum(0), (0, 67)),
        (lambda x: x[x > 5][np.zeros((x > 6).sum(), int)].cumsum(), 5),
        (lambda x: x[np.full((x > 5).sum(), 1000)].cumsum(), 5),
    ],
)
def test_a_gather_at_no_positions_reads_nothing(backend, function, shape):
    assert_matches_numpy(function, backend, (np.ones(shape),), dynamic=False)
