"""Builds and loads native/: the thread pool, scratch memory, matrix products and signals."""

from __future__ import annotations

import functools
import importlib.util
import os
import struct
import threading
from array import array
from pathlib import Path

from emitters.c import toolchain
from refcomp.errors import RefcompError
from refcomp.runtime import cache

_NATIVE = Path(__file__).with_name("native")

# Built as one unit, in which each file uses those before it.
_SOURCES = ("pool.c", "scratch.c", "blas.c", "matmul.c", "signals.c", "exports.c")

# More than any machine has. A larger request is a slip, and would exhaust the process.
_MOST_THREADS = 4096

_MESSAGE_BYTES = 1024

_lock = threading.RLock()


def _unlock_in_child() -> None:
    """The lock is not taken for a fork. The compiler's is, and two could deadlock."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def address(needs_blas: bool) -> int:
    """The address of this process's `rc_runtime`. Its `matmul` works once BLAS was asked for."""
    with _lock:
        entry, runtime = _start()
        if needs_blas:
            _open_blas(entry)
        return runtime


def thread_count() -> int:
    """How many threads share a parallel loop, the caller included."""
    if not (setting := os.environ.get("REFCOMP_NUM_THREADS", "").strip()):
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1
    if not (setting.isdecimal() and 1 <= int(setting) <= _MOST_THREADS):
        raise RefcompError(
            f"REFCOMP_NUM_THREADS is {setting!r}, which is not a number of threads.",
            f"Set it to a whole number from 1 to {_MOST_THREADS}, or unset it to use every CPU.",
        )
    return int(setting)


@functools.cache
def _start() -> tuple[cache.Entry, int]:
    threads = thread_count()
    files = (f'#line 1 "{name}"\n{(_NATIVE / name).read_text()}' for name in _SOURCES)
    entry = toolchain.build("#define _GNU_SOURCE\n" + "".join(files), ("-pthread", "-ldl"))
    # Workers and daemon threads run the library's code even while the interpreter shuts down.
    start = toolchain.load(entry, "rc_start", for_good=True)
    runtime = array("Q", [0])
    start(struct.pack("qPP", threads, threading.main_thread().ident, runtime.buffer_info()[0]))
    return entry, runtime[0]


@functools.cache
def _open_blas(entry: cache.Entry) -> None:
    path = array("B", os.fsencode(_find_blas()) + b"\0")
    message = array("B", bytes(_MESSAGE_BYTES))
    arguments = struct.pack("PPN", path.buffer_info()[0], *message.buffer_info())
    if toolchain.load(entry, "rc_open_blas")(arguments):
        reason = os.fsdecode(message.tobytes().rstrip(b"\0"))
        raise RefcompError(
            f"OpenBLAS could not be loaded: {reason}",
            "Run: pip install --force-reinstall scipy-openblas32",
        )


def _find_blas() -> Path:
    # Importing the package would load the library with its threads, and make its symbols global.
    package = importlib.util.find_spec("scipy_openblas32")
    for folder in (package and package.submodule_search_locations) or ():
        for path in sorted(Path(folder, "lib").glob("libscipy_openblas*")):
            if path.suffix in (".so", ".dylib"):
                return path
    raise RefcompError(
        "Matrix products need scipy-openblas32, which is not installed.",
        "Run: pip install scipy-openblas32",
    )
