"""A rank that fails says so and ends the job. The others would wait for it for ever."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from refcomp.errors import RefcompError
from refcomp.world.launcher import hydra_socket, is_child_of_a_rank, launch

_JOIN_SECONDS = 600
# The launcher drops what it has not yet passed on when a job ends.
_FLUSH_SECONDS = 0.2
_ABORT = b"cmd=abort exitcode=1\n"  # in PMI, the launcher's protocol: what MPI_Abort sends

_abort: Callable[[], Any] | None = None
_rank = 0


def guard_from_the_start() -> None:
    """Before MPI has started, MPICH's launcher would take an exception for an ordinary end."""
    if launch().size > 1 and not is_child_of_a_rank() and (socket := hydra_socket()) is not None:
        end_the_job_on_errors(launch().rank, lambda: os.write(socket, _ABORT))


def end_the_job_on_errors(rank: int, abort: Callable[[], Any]) -> None:
    global _abort, _rank
    _abort, _rank, earlier, process = abort, rank, sys.excepthook, os.getpid()

    def hook(kind: Any, error: BaseException, frames: Any) -> None:
        try:
            earlier(kind, error, frames)
        finally:
            if os.getpid() == process:
                end_the_job(f"rank {_rank} has raised {kind.__name__}")

    sys.excepthook = hook


def end_the_job(why: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"refcomp: {why}, which ends the job.\n")
        sys.stderr.flush()
    time.sleep(_FLUSH_SECONDS)
    try:
        if _abort:
            _abort()
            time.sleep(_FLUSH_SECONDS)
    finally:
        os._exit(1)


@contextlib.contextmanager
def joining() -> Iterator[None]:
    """Around the start of MPI. Other launchers name a rank that dies, but MPICH's needs help."""
    if (socket := hydra_socket()) is None:
        yield
        return
    import subprocess

    seconds = os.environ.get("REFCOMP_JOIN_SECONDS", "").strip() or str(_JOIN_SECONDS)
    if not seconds.isdecimal() or not 0 < int(seconds) < 10**9:
        raise RefcompError(
            f"REFCOMP_JOIN_SECONDS is {seconds!r}.", "Give a whole number of seconds, 1 or more."
        )
    script = os.path.join(os.path.dirname(__file__), "watcher.py")
    theirs, ours = os.pipe()
    given = [launch().rank, seconds, socket, _ABORT.decode(), _FLUSH_SECONDS]
    command = [sys.executable, "-I", "-S", script, *map(str, given)]
    watcher = subprocess.Popen(command, stdin=theirs, pass_fds=[socket])
    os.close(theirs)
    open_ends = [ours]  # a child must not keep the pipe open, nor speak for this process
    os.register_at_fork(after_in_child=lambda: os.close(open_ends.pop()) if open_ends else None)

    @atexit.register
    def dismiss() -> None:
        if open_ends:
            watcher.kill()
            watcher.wait()

    try:
        yield
    finally:
        os.write(ours, b"joined")
