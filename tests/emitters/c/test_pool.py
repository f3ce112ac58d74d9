"""The native thread pool and scratch allocator, used as a generated module uses them."""

import functools
import multiprocessing
import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from emitters.c import cores, runtime, toolchain
from refcomp.errors import RefcompError

PATIENCE_SECONDS = 60

SOURCE = """
#include "runtime.h"
typedef struct { const rc_runtime *runtime; i64 *data, items, grain; } job;

static void visit(const void *context, i64 begin, i64 end) {
    const job *j = context;
    for (i64 i = begin; i < end; i++) __atomic_fetch_add(j->data + i, 1, __ATOMIC_RELAXED);
    if (end - begin < j->grain && end - begin < j->items) j->data[begin] = -1;
}

static void visit_rows(const void *context, i64 begin, i64 end) {
    job row = *(const job *)context;
    for (row.data += begin * row.items; begin < end; begin++, row.data += row.items)
        row.runtime->parallel(visit, &row, row.items, 1);
}

/* Ends only if every item has a thread of its own at the same time. */
static void meet(const void *context, i64 begin, i64 end) {
    const job *j = context;
    extern int sched_yield(void);
    __atomic_fetch_add(j->data, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(j->data, __ATOMIC_SEQ_CST) < j->items) sched_yield();
}

#define ENTRY(name, body) int run_##name(const job *j) { body; return 0; }
ENTRY(visit, j->runtime->parallel(visit, j, j->items, j->grain))
ENTRY(visit_rows, j->runtime->parallel(visit_rows, j, j->items, 1))
ENTRY(meet, j->runtime->parallel(meet, j, j->items, 1))
ENTRY(allocate, *j->data = (i64)j->runtime->allocate(j->items))
ENTRY(release, j->runtime->release((void *)*j->data))
ENTRY(use_scratch,
    volatile i64 *block = j->runtime->allocate(8 * j->items);
    for (i64 i = 0; i < j->items; i++) block[i] = j->grain;
    for (i64 i = 0; i < j->items; i++) *j->data += block[i] != j->grain;
    j->runtime->release((void *)block))
"""

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@functools.cache
def function(name):
    return toolchain.load(toolchain.build(SOURCE), f"run_{name}")


def call(name, data, items=0, grain=1):
    data = np.array(data, np.int64, ndmin=1)
    function(name)(struct.pack("PPqq", runtime.address(), data.ctypes.data, items, grain))
    return data


def exercise(seed, rounds=300):
    rng = np.random.default_rng(seed)
    for items, grain in zip(rng.integers(0, 3000, rounds), rng.integers(1, 200, rounds)):
        assert (call("visit", np.zeros(items), items, grain) == 1).all()
        assert call("use_scratch", 0, items, seed) == 0


def all_threads_meet():
    assert call("meet", 0, runtime.thread_count()) == runtime.thread_count()


def fork_while_busy():
    # NumPy imports np.random on first use, and a child would inherit the held import lock.
    exercise(0, rounds=1)
    all_threads_meet()
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            exercise(1, rounds=10)

    with ThreadPoolExecutor(1) as executor:
        busy = executor.submit(keep_busy)
        try:
            for _ in range(10):
                child = multiprocessing.get_context("fork").Process(
                    target=lambda: (all_threads_meet(), exercise(2, rounds=10))
                )
                child.start()
                child.join(PATIENCE_SECONDS / 2)
                child.kill()
                assert child.exitcode == 0
        finally:
            done.set()
        busy.result()


def share_among_threads():
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(exercise, range(8)))


def start_workers_lazily():
    runtime.address()
    before = set(os.listdir("/proc/self/task"))
    call("visit", np.zeros(10), 10, 10)
    assert set(os.listdir("/proc/self/task")) == before
    all_threads_meet()
    workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == runtime.thread_count() - 1
    for worker in workers:
        with open(f"/proc/self/task/{worker}/status") as status:
            blocked = next(line for line in status if line.startswith("SigBlk"))
        assert int(blocked.split()[1], 16) & 0b10, "SIGINT must be blocked"
        own, callers = os.sched_getaffinity(int(worker)), os.sched_getaffinity(0)
        assert own <= callers and len(own) == max(len(callers) - 1, 1)


def in_new_process(scenario, threads):
    """The thread count is fixed when the runtime loads, and a hang must not stop the suite."""
    subprocess.run(
        [sys.executable, __file__, scenario.__name__],
        env={
            **os.environ,
            "REFCOMP_NUM_THREADS": str(threads),
            "PYTHONPATH": os.pathsep.join(sys.path),
        },
        timeout=PATIENCE_SECONDS,
        check=True,
    )


@pytest.mark.parametrize("items", [0, 1, 2, 3, 17, 1000, 100_003])
@pytest.mark.parametrize("grain", [0, 1, 7, 500, 2**62])
def test_every_item_is_visited_once_in_chunks_of_at_least_the_grain(items, grain):
    assert call("visit", np.zeros(items + 1), items, grain).tolist() == [1] * items + [0]


def test_a_task_may_start_a_parallel_loop():
    assert (call("visit_rows", np.zeros(50 * 50), 50) == 1).all()


@pytest.mark.parametrize("threads", [1, 5])
def test_python_threads_may_call_at_once(threads):
    in_new_process(share_among_threads, threads)


def test_a_forked_child_gets_workers_of_its_own():
    in_new_process(fork_while_busy, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_start_when_needed_with_signals_blocked_and_off_the_callers_cpu():
    in_new_process(start_workers_lazily, 3)


@pytest.mark.parametrize("setting", ["0", "-2", "two", "1.5", "99999999999"])
def test_a_bad_thread_count_is_explained(setting, monkeypatch):
    monkeypatch.setenv("REFCOMP_NUM_THREADS", setting)
    with pytest.raises(RefcompError, match="REFCOMP_NUM_THREADS"):
        runtime.thread_count()


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "400000 100000"}, 4),
        ("0::/hidden/outside", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "nonsense"}, 16),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "200000"}, 2),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "-1"}, 16),
        ("", {}, 16),
    ],
)
def test_threads_stay_within_a_control_groups_quota(group, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    files = {"cpu,cpuacct/a/cpu.cfs_period_us": "100000", **files}
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.available(tmp_path) == expected


@pytest.mark.parametrize("size", [0, 1, 1000, 40_000, 5 << 20])
def test_scratch_is_aligned_and_large_blocks_are_reused(size):
    first, second = call("allocate", 0, size), call("allocate", 0, size)
    assert 0 != first != second != 0
    assert first % 64 == second % 64 == 0
    call("release", first)
    assert (third := call("allocate", 0, size)) == first or size <= 1000
    call("release", third)
    call("release", second)


@pytest.mark.parametrize("size", [-1, 2**62, 2**63 - 1])
def test_an_impossible_size_gives_null(size):
    assert call("allocate", 1, size) == 0
    call("release", 0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
