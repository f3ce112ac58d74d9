"""The store of REFCOMP_REMOTE_CACHE, behind a deadline. No failure of it reaches the caller.

Its address may hold a password, and so may the text of a client's error. Neither is ever shown.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from refcomp.errors import RefcompError
from refcomp.runtime.cache import settings
from refcomp.runtime.cache.notices import warn_once
from refcomp.runtime.cache.stores import Cap, Folder, Store

T = TypeVar("T")

# In seconds. A request may take the first two, but those of one period share the second.
_PROMPT, PATIENCE = 0.1, 1.2
_REST = 600  # that period, and the time after a failure in which the store is left alone
_BYTES_A_SECOND = 10e6  # at which a large entry still counts as prompt
_TRIMMING = 0.3  # seconds that are waited for it, after which it goes on in the background

_ADDRESS = re.compile(r"(rediss?://)(?:[^/?#]*@)?([\w.-]*|\[[0-9a-f:]+\])(:\d+)?(/\d*)?(\?[^@]*)?")


class Remote:
    def __init__(self, address: str) -> None:
        self._address, self._cap = address, Cap()
        self._reads_from = self._writes_from = self._period_ends = self._delay = 0.0
        if found := _ADDRESS.fullmatch(address):
            self.shown = "".join(filter(None, found.groups()[:4]))
        elif re.match("file://(localhost)?/", address):
            self.shown = address
        else:
            raise RefcompError(
                "REFCOMP_REMOTE_CACHE is not the address of a cache.",
                "Write it like redis://host:6379/0 or file:///shared/folder. In a password, "
                "write / as %2F, ? as %3F and # as %23.",
            )

    @functools.cached_property
    def store(self) -> Store:
        if self._address.startswith("file:"):
            from urllib.parse import unquote

            return Folder(Path("/", unquote(self._address.split("/", 3)[3])), is_shared=True)
        from refcomp.runtime.cache.redis_store import Redis

        return Redis(self._address, PATIENCE)

    def get(self, name: str) -> bytes | None:
        if time.monotonic() >= self._reads_from:
            try:
                return self._in_time(lambda store: store.get(name))
            except Exception as error:
                self._reads_from = self._writes_from = time.monotonic() + _REST
                self._warn("read", error)
        return None

    def put(self, name: str, data: bytes) -> None:
        most = settings.most_bytes(is_remote=True)
        if time.monotonic() < self._writes_from:
            return
        try:
            self._in_time(lambda store: store.put(name, data), data)
        except Exception as error:
            self._writes_from = time.monotonic() + _REST
            if re.search("Timeout|Connection", type(error).__name__):  # or it may still be read
                self._reads_from = self._writes_from
            return self._warn("write to", error)
        if self._cap.is_due(len(data), most):
            with contextlib.suppress(Exception):
                self.ask(lambda store: self._cap.trim(store, most), _TRIMMING)

    def _in_time(self, request: Callable[[Store], bytes | None], sent: bytes = b"") -> bytes | None:
        """Many slow answers are a failure too."""
        _ = self.store  # importing its client is no fault of the store's
        if (start := time.monotonic()) > self._period_ends:
            self._period_ends, self._delay = start + _REST, 0.0
        found = self.ask(request, _PROMPT + max(PATIENCE - self._delay, 0))
        allowed = _PROMPT + len(found or sent) / _BYTES_A_SECOND
        self._delay += max(time.monotonic() - start - allowed, 0)
        return found

    def ask(self, request: Callable[[Store], T], seconds: float) -> T:
        """In a thread, since no timeout covers a name server, a hung mount or a trickle."""
        store, outcome = self.store, list[Any]()

        def run() -> None:
            try:
                outcome.append(request(store))
            except Exception as error:
                outcome.append(error)

        (thread := threading.Thread(target=run, daemon=True)).start()
        thread.join(seconds)
        if not outcome or isinstance(outcome[0], Exception):
            raise outcome[0] if outcome else TimeoutError
        return outcome[0]  # type: ignore[no-any-return]

    def _warn(self, verb: str, error: Exception) -> None:
        warn_once(
            self._address,
            f"refcomp cannot {verb} the remote cache {self.shown}, and goes on without it: "
            f"{reason_for(error)}.",
        )


def reason_for(error: BaseException) -> str:
    if isinstance(error, ImportError):
        return 'redis-py is not installed; the extra "redis" has it'
    causes = (x for x in (error, error.__context__) if isinstance(x, OSError))
    return next((x.strerror for x in causes if x.strerror), type(error).__name__)


def current() -> Remote | None:
    return _at(address) if (address := settings.remote_address()) else None


_at = functools.cache(Remote)
os.register_at_fork(after_in_child=_at.cache_clear)  # a thread may hold one of the client's locks
