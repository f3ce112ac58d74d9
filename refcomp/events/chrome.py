"""Writes the file that REFCOMP_TRACE names. It is whole after each event.

Processes that run at the same time share it. One that finds itself alone starts it afresh.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
import warnings
from typing import Any

_HEAD, _TAIL = b'{"traceEvents": [\n', b"\n]}\n"
_IN_USE, _WRITING = 0, 1  # the bytes of the file that are locked to say so

_files: dict[str, int | None] = {}  # descriptors, or None after a failure
_lock = threading.Lock()  # a file's locks do not keep threads apart
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def record(name: str, seconds: float, details: dict[str, Any]) -> None:
    """A span that ends now."""
    if not (path := os.environ.get("REFCOMP_TRACE")):
        return
    event: dict[str, Any] = {"name": name, "cat": "refcomp", "ph": "X", "args": details}
    event |= {"ts": 1e6 * (time.perf_counter() - seconds), "dur": 1e6 * seconds}
    event |= {"pid": os.getpid(), "tid": threading.get_native_id()}
    try:
        with _lock:
            if path not in _files:
                _files[path] = _open(path)
            if (file := _files[path]) is not None:
                _append(file, json.dumps(event, default=str).encode())
    except OSError as error:
        _files[path] = None
        warnings.warn(f"refcomp cannot write the trace to {path}: {error.strerror}.", stacklevel=1)


def _open(path: str) -> int:
    import fcntl

    file = os.open(os.path.expanduser(path), os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.suppress(BlockingIOError, PermissionError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _IN_USE)
        os.ftruncate(file, 0)
    fcntl.lockf(file, fcntl.LOCK_SH, 1, _IN_USE)
    return file


def _append(file: int, event: bytes) -> None:
    import fcntl

    fcntl.lockf(file, fcntl.LOCK_EX, 1, _WRITING)
    try:
        end = max(os.fstat(file).st_size - len(_TAIL), 0)
        os.pwrite(file, (b",\n" if end else _HEAD) + event + _TAIL, end)
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN, 1, _WRITING)
