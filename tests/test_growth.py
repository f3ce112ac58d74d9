"""No part of the compiler runs a number of times that is quadratic in the program's length."""

import cProfile
import pstats
import sys
from collections import Counter

import numpy as np
import pytest
from long_programs import KINDS, define

import refcomp as rc
from refcomp.schedule import memory_plan

# These work on a few kernels of bounded size at a time, which short programs do not fill.
BOUNDED = ("merging.py", "nests.py")


@pytest.mark.parametrize("kind", KINDS)
def test_three_times_the_operations_take_about_three_times_the_calls(kind, tmp_path):
    def calls(ops):
        lines, arguments = KINDS[kind](ops)
        function = rc.compile(define(tmp_path, lines), backend="c")
        with cProfile.Profile() as profile:
            function.explain(*arguments)
        return Counter({where: row[1] for where, row in pstats.Stats(profile).stats.items()})

    _, short, long = map(calls, (33, 132, 396))
    assert long.total() < 3.3 * short.total()
    steep = [where for where, count in long.items() if count > max(6 * short[where], 2_000)]
    assert not [
        where for where in steep if "refcomp" in where[0] and not where[0].endswith(BOUNDED)
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_host_program_is_right_without_the_optimiser(dynamic, tmp_path):
    body = ["    x = np.abs(x @ w - 1)"] * 205 + ["    return x"]
    function = define(tmp_path, ["def f(x, w):", *body])
    arguments = np.arange(256.0).reshape(16, 16), np.eye(16)[::-1].copy()
    compiled = rc.compile(function, backend="c", dynamic=dynamic)
    assert np.array_equal(compiled(*arguments), function(*arguments))
    assert "RC_UNOPTIMISED" in compiled.explain(*arguments).source


def lines_run(function, *args):
    counts, previous = Counter(), sys.gettrace()

    def count(frame, event, argument):
        counts[event] += 1
        return count

    sys.settrace(count)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return counts["line"]


def test_planning_memory_for_values_that_are_all_saved_is_not_quadratic():
    def work(count):
        spans = {k: (k, 2 * count - k) for k in range(count)}
        return lines_run(memory_plan._largest_first, dict.fromkeys(spans, 64), spans)

    assert work(800) < 6 * work(200)


@pytest.mark.parametrize("seed", range(20))
def test_each_temporary_gets_the_lowest_place_that_is_free_for_its_life(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(enumerate(rng.integers(0, 6, 40).tolist()))
    spans = {k: tuple(sorted(rng.integers(0, 3 + 2 * seed, 2).tolist())) for k in sizes}
    taken = np.zeros((3 + 2 * seed, 250), bool)
    for k, offset in memory_plan._largest_first(sizes, spans).items():
        life = taken[spans[k][0] : spans[k][1] + 1]
        assert offset == next(at for at in range(250) if not life[:, at : at + sizes[k]].any())
        life[:, offset : offset + sizes[k]] = True
