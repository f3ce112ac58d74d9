"""A line on the terminal that says what a long compilation is doing. It is wiped at the end."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE, _TICK = 1.0, 0.2  # in seconds
_WIPE = "\r\x1b[K"

_stages: list[str] = []  # those under way in any thread, the oldest first
_first = threading.Lock()  # held by the stage that owns the line


def _forget_in_child() -> None:
    global _stages, _first
    _stages, _first = [], threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)


@contextlib.contextmanager
def showing(name: str) -> Iterator[None]:
    if not _is_terminal():
        yield
        return
    stages, first, is_done = _stages, _first, threading.Event()
    stages.append(name)
    painter = threading.Thread(target=_paint, args=[is_done], daemon=True)
    if owns := first.acquire(blocking=False):
        with contextlib.suppress(RuntimeError):  # no more threads may start
            painter.start()
    try:
        yield
    finally:
        is_done.set()
        if painter.is_alive():
            painter.join()
        stages.remove(name)
        if owns:
            first.release()


def _is_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # it may be None, or closed
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


def _paint(is_done: threading.Event) -> None:
    start = time.perf_counter()
    if is_done.wait(_PATIENCE):
        return
    with contextlib.suppress(OSError, ValueError):
        while not is_done.is_set():
            doing = ": ".join(dict.fromkeys(_stages[:1] + _stages[-1:]))
            text = f"refcomp, {time.perf_counter() - start:.0f} s: {doing}"
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            shown = "".join(filter(str.isprintable, text))[: width - 1]
            print(_WIPE + shown, end="", file=sys.stderr, flush=True)
            is_done.wait(_TICK)
        print(_WIPE, end="", file=sys.stderr, flush=True)
