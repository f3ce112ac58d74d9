"""The local folder, and the temporary one that stands in where it cannot be used."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import stat
import tempfile
from collections import defaultdict
from pathlib import Path

from refcomp.runtime.cache import settings
from refcomp.runtime.cache.notices import warn_once
from refcomp.runtime.cache.stores import WORKSHOP, Cap, Folder

SPACE_ADVICE = (
    "Free some disk space and call again, or set REFCOMP_CACHE_DIR and TMPDIR to folders that "
    "have room."
)

full: set[Path] = set()  # the folders in which a compiler has run out of room
_caps: dict[Path, Cap] = defaultdict(Cap)


def flaw_of(path: Path) -> str | None:
    """Why what is in this folder must not be run. Root can change anything in any case."""
    try:
        status = path.stat()
    except OSError:
        return None
    if status.st_uid not in (os.geteuid(), 0):
        return "it belongs to another user"
    return "others can write to it" if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


def trusted() -> Folder | None:
    """The chosen folder, made if need be, unless another user could put code in it."""
    path = settings.local_folder()
    with contextlib.suppress(OSError):
        if not path.exists():
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if flaw := flaw_of(path):
        advice = "Make it private with chmod 700, or set REFCOMP_CACHE_DIR to a folder of your own."
        warn_once(path, f"refcomp does not use the cache folder {path}: {flaw}. {advice}")
        return None
    return Folder(path)


def _writable() -> Path | None:
    if not (chosen := trusted()) or chosen.path in full:
        return None
    if chosen.path.is_dir() and os.access(chosen.path, os.W_OK):
        return chosen.path
    warn_unwritable()
    return None


def warn_unwritable() -> None:
    warn_once(
        path := settings.local_folder(),
        f"refcomp cannot write to its cache folder {path}, so what this process compiles is not "
        "kept. Set REFCOMP_CACHE_DIR to a writable folder that has room.",
    )


def folder() -> Path:
    """Where new files go. It exists and is writable."""
    return _writable() or stand_in().path


def workshop() -> tempfile.TemporaryDirectory[str]:
    """For a compiler's files. If the process is killed, a later one removes it."""
    return tempfile.TemporaryDirectory(prefix=WORKSHOP, dir=_writable())


def keep(name: str, sealed: bytes) -> Path | None:
    """Its path, if it could be written."""
    most = settings.most_bytes(is_remote=False)
    if not (path := _writable()):
        return None
    try:
        Folder(path).put(name, sealed)
    except OSError:
        warn_unwritable()
        return None
    if _caps[path].is_due(len(sealed), most):
        with contextlib.suppress(OSError):
            _caps[path].trim(Folder(path), most)
    return path / name


def stand_in() -> Folder:
    made = _stand_in()
    if not made.path.is_dir():  # the process that this one was forked from has ended
        _stand_in.cache_clear()
    return _stand_in()


@functools.cache
def _stand_in() -> Folder:
    path, owner = tempfile.mkdtemp(prefix="refcomp-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return Folder(Path(path))
