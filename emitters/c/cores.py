"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from refcomp.errors import RefcompError
from refcomp.world.exchange import share
from refcomp.world.launcher import launch

T = TypeVar("T")

# More than any machine has. A larger request is a slip, and would exhaust the process.
_MOST_THREADS = 4096


def thread_count() -> int:
    """How many threads share a parallel loop, the caller included."""
    if not (setting := os.environ.get("REFCOMP_NUM_THREADS", "").strip()):
        return available()
    if not (setting.isdecimal() and 1 <= int(setting) <= _MOST_THREADS):
        raise RefcompError(
            f"REFCOMP_NUM_THREADS is {setting!r}, which is not a number of threads.",
            f"Set it to a whole number from 1 to {_MOST_THREADS}, or unset it to use every CPU.",
        )
    return int(setting)


def available(root: Path = Path("/")) -> int:
    """Those of its affinity mask, or fewer if a control group grants less time than they have.

    The ranks on one host divide what their launcher has, unless that has bound each to fewer.
    """
    own, quotas = _in_mask(0), [math.ceil(quota) for quota in _quotas(root) if quota > 0]
    if (ranks := launch()).local_size == 1:
        return min([own, *quotas])
    common = min([max(own, _in_mask(os.getppid())), *quotas])
    return max(min(own, share(common, ranks.local_rank, ranks.local_size)), 1)


def _in_mask(process: int) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except (AttributeError, OSError):
        return os.cpu_count() or 1


def _quotas(root: Path) -> Iterator[float]:
    """In cores, for the process's groups and those above them, in either version of cgroups."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in lines if line.count(":") >= 2):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # A container sees its own group at the top, whatever that is called outside.
        for group in (own := Path(name.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # "max" is no limit
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                yield int(quota) / int(period)


def at_once(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run jobs that wait for the C compiler. All have ended before the first error is raised."""
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}

    def run(position: int) -> None:
        try:
            results[position] = jobs[position]()
        except BaseException as error:
            errors[position] = error

    threads = []
    for position in range(1, len(jobs)):
        try:
            (thread := threading.Thread(target=run, args=[position])).start()
            threads.append(thread)
        except RuntimeError:  # no more threads may start, as when the interpreter is ending
            run(position)
    run(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[position] for position in range(len(jobs))]
