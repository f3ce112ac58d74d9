"""Whole programs through the C emitter: the cache, threads, fork, and what the code looks like."""

import multiprocessing
import threading

import numpy as np
import pytest
from comparing import numbers, refusal

import refcomp as rc

pytest.importorskip("cffi")

SCRIPT = """
import numpy as np, refcomp as rc
f = rc.compile(lambda x: np.exp(x).sum())
print(repr(f(np.random.default_rng(0).random(10**6))), f.stats.cache_hits, f.stats.cache_misses)
"""


def test_a_second_process_finds_the_module_and_a_damaged_one_is_a_miss(run_python, tmp_path):
    folder = tmp_path / "cache"
    result, *counts = run_python(SCRIPT, REFCOMP_CACHE_DIR=str(folder)).split()
    assert counts == ["0", "1"]
    assert run_python(SCRIPT, REFCOMP_CACHE_DIR=str(folder)).split() == [result, "1", "0"]
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert run_python(SCRIPT, REFCOMP_CACHE_DIR=str(folder)).split() == [result, "0", "1"]


def test_the_thread_count_does_not_change_the_bits(run_python):
    assert len({run_python(SCRIPT, REFCOMP_NUM_THREADS=n).split()[0] for n in "137"}) == 1


def test_a_missing_compiler_is_reported_before_anything_changes(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    error = refusal(lambda x: np.add(x, 1, out=x), numbers(5), backend="c")
    assert "no-such-compiler" in error.cause and error.location.file == __file__


def pipeline(x):
    return np.abs(x @ x.T).sum(axis=1) + (x * 2).sum()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_old_and_new_specialisations():
    compiled, inputs = rc.compile(pipeline), [numbers(600, 700), numbers(500, 700)]
    compiled(inputs[0])

    def child():
        for x in inputs:
            np.testing.assert_array_equal(compiled(x), pipeline(x))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_the_gil_is_released():
    def work(flag, x):
        flag[0] = 1
        x[:] = np.sin(x[:, None] * x).sum(axis=1)
        flag[flag] += 1  # the check in this line keeps the write apart from the first

    compiled, flag, seen = rc.compile(work), np.zeros(2, np.int64), set()
    thread = threading.Thread(target=compiled, args=(flag, np.linspace(0, 1, 8000)))
    thread.start()
    while thread.is_alive():
        seen.add(tuple(flag))
    assert (1, 0) in seen


def test_running_out_of_memory_is_a_memory_error():
    huge = np.broadcast_to(np.float64(1), (2**22, 2**22))
    with pytest.raises(MemoryError):
        rc.compile(lambda x: np.cumsum(x, axis=1)[0, 0])(huge)


@pytest.mark.parametrize("n", [1000, 3_000_001])
@pytest.mark.parametrize("rows", [1, 40])
def test_long_sums_are_as_accurate_as_numpys(n, rows):
    x = np.broadcast_to(np.full(n, 0.1, np.float32), (rows, n))
    exact = float(np.float32(0.1)) * n
    np.testing.assert_allclose(rc.compile(lambda x: x.sum(axis=1))(x), exact, rtol=4e-7)


def test_a_short_inner_loop_is_vectorised_along_an_outer_one():
    def nearest(x, c):
        return ((x[:, None] - c) ** 2).sum(-1).argmin(1)

    source = rc.compile(nearest).explain(np.zeros((999, 3), "f4"), np.zeros((20, 3), "f4")).source
    assert "i += " in source and "j++" in source


def test_softmax_takes_each_exponential_once():
    def softmax(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    (kernel,) = rc.compile(softmax).explain(np.zeros((64, 1024), "f4")).kernels
    assert kernel.source.count("exp_f32x") == 1


def test_kept_rows_fit_on_a_small_stack(run_python):
    script = """
import threading, numpy as np, refcomp as rc
def normalise(x):
    for _ in range(30):
        x = np.exp(x)
        x = x / x.sum(1, keepdims=True)
    return x
compiled, x = rc.compile(normalise), np.ones((2, 8000), "f4")
compiled(x)
threading.stack_size(128 * 1024)
threading.Thread(target=lambda: print(np.allclose(compiled(x), normalise(x)))).start()
"""
    assert run_python(script) == "True\n"


def test_many_transcendentals_are_called_rather_than_inlined():
    def chain(x):
        for i in range(20):
            x = np.hypot(np.sin(x), i / 40)
        return x

    compiled, x = rc.compile(chain), numbers(37)
    assert "call_sin_f64" in compiled.explain(x).source
    np.testing.assert_allclose(compiled(x), chain(x), rtol=1e-13)


def test_the_idle_lanes_of_a_stored_divisor_do_not_trap(run_python):
    script = """
import numpy as np, refcomp as rc
def divide(x, y):
    return x // np.array([3, 0, 5, 7, 9, 2, 4], x.dtype), x % y, np.lcm(x, y)
for dtype in ("i1", "u2", "i4", "u8"):
    x, y = np.arange(70, dtype=dtype).reshape(10, 7), np.arange(7, dtype=dtype)
    print(np.array_equal(rc.compile(divide)(x, y), divide(x, y)))
"""
    assert run_python(script) == "True\n" * 4


def test_forking_while_another_thread_compiles(run_python):
    script = """
import faulthandler, os, threading, time, warnings, numpy as np, refcomp as rc
faulthandler.dump_traceback_later(100, exit=True)
warnings.simplefilter("ignore")
f = rc.compile(lambda x: x + 1)
f(np.ones(1))
thread = threading.Thread(target=lambda: [f(np.ones(n)) for n in range(2, 12)])
thread.start()
while thread.is_alive():
    if not (child := os.fork()):
        os._exit(int(f(np.ones(99)).sum() != 198))
    assert os.waitpid(child, 0)[1] == 0
print("done")
"""
    assert run_python(script) == "done\n"
