"""What the compiler tells of its work: a log, a Chrome trace, and progress on a terminal."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from refcomp.events import chrome, progress
from refcomp.events.topics import is_logged, log

__all__ = ["is_logged", "log", "stage"]


@contextlib.contextmanager
def stage(name: str, **details: Any) -> Iterator[dict[str, Any]]:
    """A span of work. It gives the details for the trace, so that more can be added."""
    start = time.perf_counter()
    try:
        with progress.showing(name):
            yield details
    finally:
        seconds = time.perf_counter() - start
        log("stages", "%s took %.1f ms", name, 1e3 * seconds)
        chrome.record(name, seconds, details)
