"""Each topic of REFCOMP_LOG is the logger `refcomp.<topic>`, at the level DEBUG."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import warnings
from typing import Any

TOPICS = ("graphs", "guards", "recompiles", "code", "cache", "stages", "collectives")

_loggers = {topic: logging.getLogger(f"refcomp.{topic}") for topic in TOPICS}
_turned_on: set[str] = set()


def is_logged(topic: str) -> bool:
    _follow(os.environ.get("REFCOMP_LOG", ""))
    return _loggers[topic].isEnabledFor(logging.DEBUG)


def log(topic: str, message: str, *parts: Any) -> None:
    if is_logged(topic):
        logger = _loggers[topic]
        record = logger.makeRecord(logger.name, logging.DEBUG, "", 0, message, parts, None)
        # Adding a handler of our own would double each line once the program sets up logging.
        (logger if logger.hasHandlers() else _fallback()).handle(record)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError):  # it may be closed
            print(self.format(record), file=sys.stderr, flush=True)


@functools.cache
def _fallback() -> logging.Handler:
    handler = _ToStandardError()
    handler.setFormatter(logging.Formatter("[%(name)s] %(message)s"))
    return handler


@functools.lru_cache(maxsize=1)
def _follow(setting: str) -> None:
    """Levels that the program has set itself are left alone."""
    words = set(setting.lower().replace(",", " ").split())
    if unknown := words - {*TOPICS, "all"}:
        choice = ", ".join(TOPICS)
        warnings.warn(
            f"REFCOMP_LOG has no topic {min(unknown)!r}. Choose from {choice}, or all.",
            stacklevel=1,
        )
    wanted = {topic for topic in TOPICS if {topic, "all"} & words}
    for topic in wanted ^ _turned_on:
        _loggers[topic].setLevel(logging.DEBUG if topic in wanted else logging.NOTSET)
    _turned_on.symmetric_difference_update(wanted ^ _turned_on)
