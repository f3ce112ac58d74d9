"""Branches and loops in the host function: results, errors, memory and signals."""

import concurrent.futures

import numpy as np
import pytest
from comparing import numbers, same

import refcomp as rc

pytest.importorskip("cffi")


def edit_distance(a, b):
    d = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    d[:, 0], d[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + cost)
    return d[-1, -1]


def test_a_scalar_nest_is_written_in_the_host_function():
    a, b = numbers(90, dtype=np.int8), numbers(70, dtype=np.int8)
    same(edit_distance, (a, b), backend="c")
    source = rc.compile(edit_distance).explain(a, b).source
    assert "RC_RUN" not in source[source.index("RC_POLL") :]


def test_rows_that_get_longer_with_each_turn():
    def solve(a, b):
        x = np.zeros_like(b)
        for i in range(len(b)):
            x[i] = (b[i] - a[i, :i] @ x[:i]) / a[i, i]
        return x

    a, b = np.tril(numbers(300, 300)) + 400 * np.eye(300), numbers(300)
    np.testing.assert_allclose(rc.compile(solve)(a, b), solve(a, b), atol=1e-14)


@pytest.mark.parametrize("stop", [0, 1, 16_383, 16_384, 16_385, 40_000])
def test_a_loop_in_chunks_makes_each_turn_once(stop):
    def count(limits):
        total = turns = 0
        for i in range(3, int(limits[0]) + 3):
            total += i
        while turns < limits[0]:
            turns += 1
        return total, turns

    same(count, (np.array([stop]),), backend="c")


@pytest.mark.parametrize("bad", [0, 1, 2, 3, 200])
def test_a_swapped_input_comes_home_however_the_call_ends(bad):
    def smooth(u, index):
        for step in range(len(index)):
            u[1:-1] = np.maximum(u[:-2], u[2:]) - 1
            u[0] += u[index[step]]

    index = np.where(np.arange(101) == bad, 10**6, 1)
    same(smooth, (numbers(5000), index), backend="c")


def test_a_message_takes_scalars_of_any_dtype():
    def check(x, k):
        for i in range(len(x)):
            if x[i] > 2:
                raise ValueError(f"{x[i]} and {k[i]} at {i}")

    arguments = numbers(200, dtype=np.float32), numbers(200, dtype=np.int8)
    messages = []
    for function in (check, rc.compile(check)):
        with pytest.raises(ValueError) as caught:
            function(*arguments)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def lengthen(x, turns):
    for _ in range(int(turns[0])):
        x = np.concatenate([x, x[x > 1][:50] - 0.25])
    return x


@pytest.mark.parametrize("turns", [0, 1, 2, 45])
def test_a_carry_that_grows(turns):
    same(lengthen, (numbers(30), np.array([turns])), backend="c")


def test_threads_run_loops_and_allocate_outputs_at_once():
    compiled, inputs = rc.compile(lengthen), [(numbers(30), np.array([n])) for n in range(300)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for arguments, result in zip(inputs, pool.map(lambda x: compiled(*x), inputs)):
            np.testing.assert_array_equal(result, lengthen(*arguments))


def test_growing_temporaries_are_freed_after_an_error(run_python):
    script = """
import resource, numpy as np, refcomp as rc
@rc.compile
def fail(sizes):
    ramp = np.cumsum(np.arange(int(sizes[0])))
    return sizes[ramp[-1]]
def peak_after(calls):
    for _ in range(calls):
        try:
            fail(np.array([10**6]))
        except IndexError:
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(peak_after(3) * 2 > peak_after(100))
"""
    assert run_python(script) == "True\n"


ENDLESS = """
import faulthandler, os, signal, threading, time, warnings, numpy as np, refcomp as rc
faulthandler.dump_traceback_later(100, exit=True)
warnings.simplefilter("ignore")
signal.signal(signal.SIGINT, signal.default_int_handler)

@rc.compile
def scalars(x):
    while x[0] > 0:
        x[1] += 1

@rc.compile
def arrays(x):
    while x[0] > 0:
        x[1:] += 1

def interrupted(function, number=signal.SIGINT):
    function(np.zeros(10**5))
    x = np.ones(10**5)
    def send():
        while x[1] < 3:
            time.sleep(0.01)
        os.kill(os.getpid(), number)
    threading.Thread(target=send).start()
    try:
        function(x)
    except BaseException as error:
        print(type(error).__name__, x[1] >= 3, flush=True)
"""


def test_ctrl_c_stops_a_loop_and_earlier_writes_stand(run_python):
    script = ENDLESS + "interrupted(scalars); interrupted(arrays); interrupted(scalars)"
    assert run_python(script) == "KeyboardInterrupt True\n" * 3


def test_a_loop_that_does_nothing_for_ever_is_not_skipped(run_python):
    script = """
@rc.compile
def idle(x):
    x[1] = 3
    if x[0] > 0:
        while True:
            pass
interrupted(idle)
"""
    assert run_python(ENDLESS + script) == "KeyboardInterrupt True\n"


def test_the_error_is_whatever_the_handler_raises(run_python):
    script = """
signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
interrupted(scalars, signal.SIGUSR1)
"""
    assert run_python(ENDLESS + script) == "ZeroDivisionError True\n"


def test_ctrl_c_works_in_a_child_forked_from_another_thread(run_python):
    script = """
def fork():
    if not (child := os.fork()):
        signal.alarm(100)
        interrupted(arrays)
        os._exit(0)
    os.waitpid(child, 0)
interrupted(arrays)
thread = threading.Thread(target=fork)
thread.start()
thread.join()
"""
    assert run_python(ENDLESS + script) == "KeyboardInterrupt True\n" * 2


def test_a_loop_in_another_thread_neither_takes_the_signal_nor_spoils_the_exit(run_python):
    script = """
scalars(np.zeros(10**5))
threading.Thread(target=scalars, args=(np.ones(10**5),), daemon=True).start()
interrupted(arrays)
"""
    assert run_python(ENDLESS + script) == "KeyboardInterrupt True\n"
