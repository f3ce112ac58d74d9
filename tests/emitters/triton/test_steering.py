"""Branches and loops that the device decides, without the host."""

import copy
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from refcomp.runtime.cuda import graphs


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def climb(x, limit):
    turns = 0
    while x.max() < limit:
        x = x + x % 3 + 1
        turns += 1
    return x, turns


def climb_by_op(x, limit):
    return rc.while_loop(
        lambda x, n: x.max() < limit, lambda x, n: (x[::-1] + 1, n + x[0]), (x, x[0])
    )


def sink_in_place(u, limit):
    while u[1:-1].max() > -limit:
        u[1:-1] = np.minimum(np.maximum(u[:-2], u[2:]), u[1:-1]) - 1


def leave_early(x, limit):
    for turn in range(1, 100):
        x = np.maximum(x[::-1], x) + turn % 2
        if x.max() >= limit:
            break
    return x, turn


def choose(x, limit):
    return rc.cond(x[0] < limit - 4, lambda x: x[::-1] * 2, lambda x: x - x.max(), (x,))


def sometimes(x, limit):
    if x[0] < limit - 4:
        x[1:] += 1


def nested(x, limit):
    for turn in range(40):
        if x[turn] > limit - 6:
            while x[turn] < limit:
                x[turn:41:41] += 2
        else:
            x[-1 - turn] -= turn


def chase(x, limit):
    links, place = (np.abs(x) * 7).astype(np.int64) + 1, 0
    while x[0] < limit:
        place = links[place]
        x[0] += 1
        x[place] += 2
    return place


def walk_back(x, limit):
    k = 0
    while x[0] < limit:
        k -= 3
        x[0] += 1
        x[1 + k // 2 % 7] += k
    return k


def multiply(x, limit):
    a = np.clip(x[:4096], -1, 1).reshape(64, 64)[np.arange(128) % 64][:, np.arange(128) % 64]
    y, count = a.copy(), x[0] * 0
    while count < limit - 5:
        y = np.clip(y @ a, -1, 1)
        count = count + 1
    return y


PROGRAMS = [
    climb,
    climb_by_op,
    sink_in_place,
    leave_early,
    choose,
    sometimes,
    nested,
    chase,
    walk_back,
    multiply,
]


def placed(machine, arguments):
    return copy.deepcopy(arguments) if machine.interpreted else rc.to_device(arguments, "cuda")


def check(machine, compiled, *arguments):
    ours, theirs = placed(machine, arguments), copy.deepcopy(arguments)
    np.testing.assert_equal(
        rc.to_numpy([compiled(*ours), ours]), [compiled.__wrapped__(*theirs), theirs]
    )


@pytest.fixture
def reads(machine, monkeypatch):
    """Each read of a scalar by the host, be it the program's or that of a graph which failed."""
    found, original = [], machine.copy_out

    def copy_out(host_address, pointer, nbytes):
        found.append(nbytes)
        original(host_address, pointer, nbytes)

    monkeypatch.setattr(machine, "copy_out", copy_out)
    monkeypatch.setattr(graphs, "copy_to_host", copy_out)
    return found


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda x: x.__name__)
def test_the_device_takes_numpys_way(machine, function, dynamic):
    compiled = rc.compile(function, backend="triton", dynamic=dynamic)
    for turn, limit in enumerate([-9.0, 5.0, 8.0, 7.0]):
        check(machine, compiled, whole(4200 + 100 * turn * dynamic), limit)


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["cuda"], indirect=True)
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda x: x.__name__)
def test_more_turns_are_no_more_waits(machine, reads, function):
    compiled, counts = rc.compile(function), []
    for limit in (6.0, 12.0, 13.0):
        reads.clear()
        check(machine, compiled, whole(4200), limit)
        counts.append(len(reads))
    assert len(set(counts)) == 1
    assert not counts[0] or function not in (choose, sometimes)


@pytest.mark.parametrize("last", [0, 1, 2, 3])
def test_a_failed_check_keeps_the_earlier_writes_only(machine, last):
    def function(u, y, places):
        for turn in range(len(places)):
            u[1:-1] = np.maximum(u[:-2], u[2:]) - 1
            y[0] += u[places[turn]]
            y[1] += u[places[turn] * 2]

    places = np.arange(40)
    places[last] = 7777
    compiled, theirs = rc.compile(function, backend="triton"), (whole(5000), whole(2), places)
    ours = placed(machine, theirs)
    assert "loop on the host" not in compiled.explain(*ours).graphs["launches"]
    for each, arguments in ((compiled, ours), (function, theirs)):
        with pytest.raises(IndexError, match="7777"):
            each(*arguments)
    np.testing.assert_equal(rc.to_numpy(ours), theirs)
    check(machine, compiled, whole(5000), whole(2), np.arange(40))


def test_the_first_of_several_failures_is_the_one_raised(machine):
    def function(x, turns):
        for turn in range(turns):
            x = x + 1
            rc.check(x[0] < 3, "first")
            if x[0] > 2:
                raise ValueError(f"second at {turn}")
        return x

    for start in (0.0, 1.5):
        with pytest.raises(Exception) as wanted:
            function(np.full(3, start), 99)
        with pytest.raises(wanted.type, match=str(wanted.value)):
            rc.compile(function, backend="triton")(*placed(machine, (np.full(3, start), 99)))


def store_past_the_end(a, b, s):
    a[700] = s


@pytest.mark.parametrize(
    "access", [store_past_the_end, lambda a, b, s: s + a[-1], lambda a, b, s: s + (a + b).sum()]
)
def test_what_a_check_keeps_in_bounds_does_not_run_after_it_fails(machine, access):
    def function(x):
        a, b, s = x[x > 9] * 2, x[x > 0], x[0] * 0
        while s < 5:
            found = access(a, b, s)
            s = s + 1 if found is None else found + 1
        return a, s

    compiled, x = rc.compile(function, backend="triton"), whole(800)
    with pytest.raises((IndexError, ValueError)) as wanted:
        function(x)
    with pytest.raises(wanted.type):
        compiled(*placed(machine, (x,)))
    assert "if is_ok:" in compiled.explain(x).graphs["scheduled"].split("break unless")[0]


def test_explain_says_who_decides_and_why():
    def growing(x):
        n = 1
        while x[:n].sum() < 9 and n < 50:
            n += 1
        return n

    def account(function, *arguments, **options):
        explained = rc.compile(function, backend="triton", **options).explain(*arguments)
        return explained.graphs["launches"]

    assert "1 loop, patched as addresses" in account(climb, whole(50), 9.0)
    assert "1 loop, patched as sizes" in account(climb, whole(50), 9.0, dynamic=True)
    assert "graphs are off" in account(climb, whole(50), 9.0, cuda_graphs=False)
    assert "changes inside it" in account(growing, whole(50))


@pytest.mark.gpu
def test_an_interrupt_ends_an_endless_loop_and_the_function_still_works():
    def spin(x, y):
        while x[0] > 0:
            x[1] += 1
            x[0] -= x[2]
        y += 1

    def interrupt(*_):
        raise KeyboardInterrupt

    compiled, y = rc.compile(spin), rc.to_device(np.zeros(1), "cuda")
    compiled(rc.to_device(np.array([3.0, 0, 1]), "cuda"), y)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            compiled(rc.to_device(np.array([3.0, 0, 0]), "cuda"), y)
    finally:
        signal.signal(signal.SIGALRM, previous)
    compiled(x := rc.to_device(np.array([5.0, 0, 1]), "cuda"), y)
    assert_array_equal(rc.to_numpy(x), [0, 5, 1])
    assert_array_equal(rc.to_numpy(y), [2])
