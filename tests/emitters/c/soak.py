"""Many checked calls from many threads, with forks between them. It prints what memory grew by."""

import ctypes
import gc
import itertools
import json
import os
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import refcomp as rc
from emitters.c import runtime, toolchain

THREADS, CALLS_BETWEEN_FORKS, PATIENCE_SECONDS = 8, 2_500, 120
KEPT_BLOCKS, SMALLEST_KEPT_BYTES = 256, 32 << 10  # as in scratch.c


def threaded(x):
    return (x[:, None] * x + 1).sum(axis=1)


def product(a, b):
    return (a @ b + 1) @ b


def in_place(x):
    x = x.copy()
    for _ in range(int(x[0]) + 5):
        x[1:] += x[:-1]
    return x


def positive(x):
    kept = x[x > 0]
    return np.cumsum(kept)[::-1] * 2


def look_up(x, positions):
    sums = np.cumsum(x)
    return sums[positions[positions != 0]]


def make_cases():
    """Each is a compiled function, arguments, and NumPy's result or type of error."""
    rng, cases = np.random.default_rng(0), []

    def whole(*shape):  # so that sums are exact in any order
        return rng.integers(-3, 4, shape).astype(np.float64)

    sizes = rng.integers(2, 200, 12).tolist()
    for function, calls in {
        threaded: [(whole(n),) for n in (5, 40, 700, 811)],
        product: [(whole(n, k), whole(k, k)) for n, k in [(3, 4), (9, 7), (20, 5), (330, 64)]],
        in_place: [(whole(n),) for n in sizes],
        positive: [(whole(n),) for n in sizes],
        look_up: [(whole(n), rng.integers(-n, n + n // 4 + 1, 6)) for n in sizes],
    }.items():
        compiled = rc.compile(function, backend="c", dynamic=True)
        cases += [(compiled, args, outcome(function, args)) for args in calls]
    assert any(expected is IndexError for *_, expected in cases)
    return cases


def outcome(function, args):
    try:
        return function(*args)
    except IndexError:
        return IndexError


def check(cases):
    for function, args, expected in cases:
        found = outcome(function, args)
        assert found is expected or np.array_equal(found, expected), (function, found, expected)


def fork(cases):
    if not (child := os.fork()):
        signal.alarm(PATIENCE_SECONDS)
        try:
            check(cases)
            assert len(os.listdir("/proc/self/task")) > 1, "no call used the pool"
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "a forked child failed"


def run(cases, calls, forked_cases=()):
    """Each thread forks now and then, while the others are in the midst of their calls."""

    def work(thread):
        mine = itertools.cycle(np.random.RandomState(thread).permutation(len(cases)).tolist())
        for count, k in enumerate(itertools.islice(mine, calls // THREADS)):
            check([cases[k]])
            if forked_cases and count % CALLS_BETWEEN_FORKS == 20 * thread + 100:
                fork(forked_cases)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


class MallocInfo(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]


def memory():
    # What the allocator keeps is bounded, but depends on the order of calls. Push it out.
    table = (ctypes.c_void_p * 3).from_address(runtime.address())
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(table[1])
    for block in [allocate(SMALLEST_KEPT_BYTES) for _ in range(KEPT_BLOCKS)]:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(table[2])(block)
    time.sleep(0.2)  # a thread that was joined has yet to give back its cache of blocks
    gc.collect()
    (ask := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    *_, mapped, _, _, in_use, _, _ = ask().words
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "malloc bytes": mapped + in_use,
        "Python blocks": sys.getallocatedblocks(),
        "resident bytes": pages * os.sysconf("SC_PAGESIZE"),
        "threads": len(os.listdir("/proc/self/task")),
        "files": len(os.listdir("/proc/self/fd")),
    }


def growth(*arguments):
    before = memory()
    run(*arguments)
    return {name: amount - before[name] for name, amount in memory().items()}


def leaky_cases(cases):
    """One of the functions, with the release of its scratch taken out of its C."""
    build = toolchain.build
    toolchain.build = lambda source: build(source.replace("runtime->release(scratch);", ""))
    leaky = rc.compile(look_up, backend="c", dynamic=True)
    check(cases := [(leaky, *rest) for f, *rest in cases if f.__wrapped__ is look_up])
    return cases


if __name__ == "__main__":
    signal.alarm(3 * PATIENCE_SECONDS)
    cases = make_cases()
    run(cases, 4_000, cases)  # the threads compile side by side
    assert "RC_RUN_SIZED" in cases[0][0].explain(*cases[0][1]).source
    report = {"sound": growth(cases, 100_000, cases)}
    report["leaky"] = growth(leaky_cases(cases), 2_000)
    print(json.dumps(report))
