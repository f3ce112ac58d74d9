"""Branches, loops, registers and sizes that depend on the data, as the executor runs them."""

import copy
import itertools
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from refcomp.runtime.executor import Executor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def triton(function):
    """Without graphs, so that the host decides every branch and loop."""
    return rc.compile(function, backend="triton", dynamic=True, cuda_graphs=False)


def check(compiled, *arguments):
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    found = compiled(*ours)
    with np.errstate(all="ignore"):
        wanted = compiled.__wrapped__(*theirs)
    results = (z if isinstance(z, tuple) else (z,) for z in (found, wanted))
    for x, y in zip(next(results) + ours, next(results) + theirs, strict=True):
        assert_array_equal(x, y, strict=True)


@pytest.fixture
def calls(machine, monkeypatch):
    """How often the machine has allocated and copied."""
    counts = Counter()
    for name in ("allocate", "copy_in", "copy_out"):

        def counting(*arguments, name=name, original=getattr(machine, name)):  # noqa: B008
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(machine, name, counting)
    return counts


def counted(calls, function, *arguments):
    calls.clear()
    check(function, *arguments)
    return dict(calls)


def smooth(u, steps):
    for _ in range(steps):
        u[1:-1] = np.maximum(u[:-2], u[2:]) - 1


def smooth_and_look(u, steps, places):
    for step in range(steps):
        u[1:-1] = np.maximum(u[:-2], u[2:]) - 1
        if places[step] > 0:
            raise ValueError(f"{places[step]} at {step}")


def test_a_counter_beside_arrays_causes_no_copy_and_no_allocation(calls):
    def function(x, turns):
        count, scale = 0, 1.0
        while count < turns:
            x = x + count * scale
            count, scale = count + 1, -scale
        return x, count

    compiled, x = triton(function), whole(50)
    check(compiled, x, 2)
    assert counted(calls, compiled, x, 3) == counted(calls, compiled, x, 40)


def test_a_condition_on_the_device_is_read_with_one_copy(calls):
    def function(x):
        while x.max() < 20:
            x = x + 1
        return x

    compiled, x = triton(function), whole(50)
    few, many = (counted(calls, compiled, x + start)["copy_out"] for start in (10, 0))
    assert many - few == 10


def test_registers_wrap_and_round_as_their_dtypes_do(machine):
    def function(x, small, single, turns):
        for _ in range(turns):
            small = small * np.int8(7) + np.int8(1)
            single = single * np.float32(1e9) + np.float32(0.1)
            x = x + small + np.minimum(single, np.float32(3)) / 7
        return x, small, single

    for turns in (2, 3, 9):
        check(triton(function), whole(5), np.int8(100), np.float32(1e-10), turns)


def test_slices_follow_the_index(machine):
    def substitute(lower, b):
        x = np.zeros_like(b)
        for i in range(len(b)):
            x[i] = b[i] - lower[i, :i] @ x[:i]
        return x

    check(triton(substitute), whole(21, 21, dtype=int), whole(21, dtype=int))


@pytest.mark.parametrize("steps", [0, 2, 5])
def test_a_swapped_argument_ends_in_its_own_memory(machine, steps):
    check(triton(smooth), whole(5000), steps)


@pytest.mark.parametrize("last", [2, 3])
def test_a_swapped_argument_keeps_its_writes_after_an_error(machine, last):
    found, wanted, places = whole(5000), whole(5000), np.eye(9, dtype=np.float32)[last] / 4
    for function, u in ((triton(smooth_and_look), found), (smooth_and_look, wanted)):
        with pytest.raises(ValueError, match=f"0.25 at {last}"):
            function(u, 9, places)
    assert_array_equal(found, wanted)


@pytest.mark.parametrize("last", [2, 3])
def test_a_swapped_argument_keeps_its_writes_after_an_interrupt(machine, monkeypatch, last):
    flags, copy_out = iter(range(9)), machine.copy_out

    def interrupted(host_address, pointer, nbytes):
        if nbytes == 1 and next(flags) == last:
            raise KeyboardInterrupt
        copy_out(host_address, pointer, nbytes)

    def function(u):
        while u.max() > -100:
            u[1:-1] = np.maximum(u[:-2], u[2:]) - 1

    monkeypatch.setattr(machine, "copy_out", interrupted)
    found, wanted = whole(5000), whole(5000)
    with pytest.raises(KeyboardInterrupt):
        triton(function)(found)
    smooth(wanted, last)
    assert_array_equal(found, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_a_misaligned_argument_may_be_swapped(is_dynamic):
    def function(u):
        for _ in range(101):
            u[4:-4] = np.maximum(u[:-8], u[8:]) - 1

    wanted = whole(2**18 + 1)
    found = rc.to_device(wanted, "cuda")
    rc.compile(function, dynamic=is_dynamic)(found.restride(4, [2**18], [4]))
    function(wanted[1:])
    assert_array_equal(rc.to_numpy(found), wanted)


@pytest.mark.parametrize("least", [-9, 0, 9])
def test_a_result_may_take_its_size_from_the_data(machine, least):
    def function(x, least):
        chosen = x[x > least]
        return chosen[::-1] * 2, chosen.sum(), len(chosen)

    check(triton(function), whole(300), least)


def test_a_temporary_that_creeps_up_is_seldom_allocated(calls):
    def function(x):
        total = np.zeros((), x.dtype)
        for i in range(len(x)):
            total = total + x[:i].cumsum()[::-1].cumsum().sum()
        return total

    assert counted(calls, triton(function), whole(60, dtype=int))["allocate"] < 30


def test_a_deep_block_becomes_a_function(machine, monkeypatch):
    def function(x, turns):
        for i in range(turns):
            for j in range(i):
                if x[j] > 5:
                    break
                x = x + x[x > j].sum() % 3
        return x

    monkeypatch.setattr("refcomp.runtime.host_code._MOST_NESTED", 1)
    check(triton(function), whole(9), 5)


@pytest.fixture(params=["in order", "latest first", "in turn"])
def lengths(request, machine, monkeypatch):
    """Of each series that is run, in some order that its tasks allow."""
    lengths, turns = [], itertools.count()
    picks = {"in order": min, "latest first": max, "in turn": lambda x: x[next(turns) % len(x)]}
    pick = picks[request.param]

    def join(tasks):
        def run(*calls):
            lengths.append(len(calls))
            done = set()
            while ready := [k for k, x in enumerate(tasks) if k not in done and done >= {*x.after}]:
                done.add(k := pick(ready))
                tasks[k].routine(*calls[tasks[k].call])

        return run

    monkeypatch.setattr("emitters.triton.Executor", lambda *x: Executor(*x[:4], join))
    return lengths


def test_a_symbolic_temporary_that_rounds_to_a_fixed_size_keeps_its_order(lengths):
    def function(x, y):
        short = np.cumsum(np.cumsum(x[: len(x) % 4 + 1])[::-1] * 2)
        return short, np.cumsum(np.cumsum(y[:12])[::-1])

    check(rc.compile(function, backend="triton", dynamic=True), whole(31), whole(40))
    assert lengths


def test_a_series_ends_at_a_wait_and_needs_only_the_order_it_states(lengths):
    def function(x, places, steps):
        x = x @ x + 1
        for step in range(steps):
            rows, columns = (x.T @ x).cumsum(1)[::-1].cumsum(0), (x @ x.T).cumsum(0)[::-1].cumsum(1)
            x = (x @ x + step + rows.T + columns.T) % 3
        return x[places] @ x

    compiled = rc.compile(function, backend="triton")
    for steps in (2, 3, 4):
        check(compiled, np.eye(16, dtype=np.float32), np.arange(16)[::-1].copy(), steps)
    assert min(lengths) >= 2
    with pytest.raises(IndexError, match="99"):
        compiled(np.eye(16, dtype=np.float32), np.full(16, 99), 2)
