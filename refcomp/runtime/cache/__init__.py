"""The cache: build products, named by a hash of everything that went into them.

An entry is looked for in the local folder, and then in the remote store. Whatever is wrong with it
or with a store, the answer is a miss.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import signal
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from refcomp.errors import RefcompError
from refcomp.events import log, stage
from refcomp.runtime.cache import local, remote, settings
from refcomp.runtime.cache.local import SPACE_ADVICE, folder, workshop
from refcomp.runtime.cache.notices import warn_once
from refcomp.runtime.cache.sealing import FORMAT, Unsound, seal, unseal

__all__ = ["SPACE_ADVICE", "folder", "workshop"]  # besides what is defined here

# One of two tables ends a 64-bit ELF file: their offsets, then the size and count of each's rows.
_ELF_HEADER = struct.Struct("=32xQQ6xHHHH2x")

_savings = [0.0]


@dataclass(frozen=True)
class Entry:
    name: str
    content: bytes
    was_cached: bool
    seconds: float  # that building it took
    home: Path | None  # in the local folder

    @property
    def path(self) -> Path:
        """A private file that starts with the content. It is made if the entry has none left."""
        if self.home and self.home.exists():
            return self.home
        with _needing_room():
            (store := local.stand_in()).put(self.name, self.content)
        return store.path / self.name


def key(*parts: str | bytes) -> str:
    """A name for whatever is built from exactly these parts."""
    digest = hashlib.sha256(FORMAT)
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:40]


def seconds_saved() -> float:
    """By all the hits of this process."""
    return _savings[0]


def is_on(level: str) -> bool:
    return _is_local(level) or _remote_for(level) is not None


def _is_local(level: str) -> bool:
    return level in settings.levels(is_remote=False)


def _remote_for(level: str) -> remote.Remote | None:
    return remote.current() if level in settings.levels(is_remote=True) else None


def fetch(name: str, build: Callable[[], bytes]) -> Entry:
    """The entry called `name`, built and stored first if it is absent or damaged."""
    if entry := find(name):
        return entry
    start, is_verdict = time.perf_counter(), settings.level_of(name) == "verdicts"
    with stage("time candidates" if is_verdict else "build", entry=name):
        content = _built(build)
    return keep(name, content, time.perf_counter() - start)


def _built(build: Callable[[], bytes]) -> bytes:
    """If the cache's disk is full, it is built again on that of the temporary files."""
    try:
        with _needing_room():
            return build()
    except RefcompError as error:
        if error.advice != SPACE_ADVICE:
            raise
    local.full.add(path := settings.local_folder())
    try:
        with _needing_room():
            content = build()
    except BaseException:
        local.full.discard(path)
        raise
    local.warn_unwritable()
    return content


@contextlib.contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Compiled code could not be written to {settings.local_folder()} or TMPDIR"
        raise RefcompError(f"{cause}: {error}", SPACE_ADVICE) from None


def find(name: str) -> Entry | None:
    level, start = settings.level_of(name), time.perf_counter()
    with stage("cache", level=level, entry=name, outcome="miss") as details:
        entry, where = _is_local(level) and _find_here(name) or None, "local"
        if not entry and (far := _remote_for(level)):
            entry, where = _find_there(name, far), "remote"
        if not entry:
            log("cache", "miss: %s, %s", level, name)
            return None
        _savings[0] += (saved := max(entry.seconds - (time.perf_counter() - start), 0))
        details.update(outcome="hit", store=where, seconds_saved=saved)
        log("cache", "hit: %s, %s, %s; saved %.3f s", level, name, where, saved)
        return entry


def _find_here(name: str) -> Entry | None:
    try:
        if (store := local.trusted()) and (sealed := store.get(name)) is not None:
            content, seconds = unseal(name, sealed)
            return Entry(name, content, True, seconds, store.path / name)
    except Unsound as flaw:
        _warn_of(flaw, name, str(settings.local_folder()))
    except OSError:  # writing it will fail too, and say so
        pass
    return None


def _find_there(name: str, far: remote.Remote) -> Entry | None:
    if (sealed := far.get(name)) is None:
        return None
    try:
        content, seconds = unseal(name, sealed, settings.signing_key())
    except Unsound as flaw:
        _warn_of(flaw, name, far.shown)
        return None
    home = local.keep(name, sealed) if _is_local(settings.level_of(name)) else None
    return Entry(name, content, True, seconds, home)


def _warn_of(flaw: Unsound, name: str, place: str) -> None:
    warn_once(
        (Unsound, settings.local_folder()),
        f"refcomp ignores the entry {name} of the cache {place}: it is {flaw}.",
    )


def keep(name: str, content: bytes, seconds: float) -> Entry:
    """Put it in each store that will take it."""
    level = settings.level_of(name)
    sealed = seal(name, content, seconds, settings.signing_key())
    with stage("store", level=level, entry=name, nbytes=len(sealed)):
        home = local.keep(name, sealed) if _is_local(level) else None
        if far := _remote_for(level):
            far.put(name, sealed)
    return Entry(name, content, False, seconds, home)


def holds(name: str) -> bool:
    """Whether `fetch` is likely to find it."""
    level = settings.level_of(name)
    if _is_local(level) and (store := local.trusted()) and (store.path / name).exists():
        return True
    return bool((far := _remote_for(level)) and far.get(name))


def is_about_space(complaint: str) -> bool:
    """Whether a compiler says that it had no room for a file."""
    reasons = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))]
    reasons += [str(signal.strsignal(signal.SIGXFSZ)), "No usable temporary directory"]
    return any(reason in complaint for reason in reasons)


def is_cut_short(binary: bytes) -> bool:
    """Whether a compiler's output lacks its end. Once stored, it would break every later call."""
    if len(binary) < _ELF_HEADER.size or not binary.startswith(b"\x7fELF\x02"):
        return len(binary) < _ELF_HEADER.size
    segments, sections, *rows = _ELF_HEADER.unpack_from(binary)
    return bool(len(binary) < max(segments + rows[0] * rows[1], sections + rows[2] * rows[3]))
