"""The disk cache: build products, named by a hash of everything that went into them.

An entry is one file: the product, then its SHA-256. Loaders ignore bytes that follow a shared
library, so an entry can be opened where it lies. A damaged entry is a miss.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import functools
import hashlib
import os
import shutil
import signal
import struct
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from refcomp.errors import RefcompError

_DIGEST_BYTES = hashlib.sha256().digest_size

# One of two tables ends a 64-bit ELF file: their offsets, then the size and count of each's rows.
_ELF_HEADER = struct.Struct("=32xQQ6xHHHH2x")

SPACE_ADVICE = (
    "Free some disk space and call again, or set REFCOMP_CACHE_DIR and TMPDIR to folders that "
    "have room."
)


@dataclass(frozen=True)
class Entry:
    path: Path
    content: bytes
    was_cached: bool


def _chosen_folder() -> Path:
    if not (chosen := os.environ.get("REFCOMP_CACHE_DIR")):
        import platformdirs  # 10 ms, so only when it is needed

        chosen = platformdirs.user_cache_dir("refcomp")
    return Path(chosen).expanduser().absolute()


def folder() -> Path:
    """Where new entries go. It exists and is writable."""
    path = _chosen_folder()
    with contextlib.suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path if path.is_dir() and os.access(path, os.W_OK) else _stand_in_for(path)


@functools.cache
def _stand_in_for(unusable: Path) -> Path:
    warnings.warn(
        f"refcomp cannot write to its cache folder {unusable}, so what this process "
        "compiles is not kept. Set REFCOMP_CACHE_DIR to a writable folder.",
        stacklevel=2,
    )
    path, owner = tempfile.mkdtemp(prefix="refcomp-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return Path(path)


def key(*parts: str | bytes) -> str:
    """A name for whatever is built from exactly these parts."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()[:40]


def fetch(name: str, build: Callable[[], bytes]) -> Entry:
    """The entry called `name`, built and stored first if it is absent or damaged."""
    try:
        if entry := _read(_chosen_folder() / name) or _read(folder() / name):
            return entry
        content = build()
        try:
            return _write(folder() / name, content)
        except OSError:
            return _write(_stand_in_for(_chosen_folder()) / name, content)
    except OSError as error:
        cause = f"Compiled code could not be written for the cache in {_chosen_folder()}: {error}"
        raise RefcompError(cause, SPACE_ADVICE) from None


def holds(name: str) -> bool:
    """Whether `fetch` is likely to find it."""
    return (_chosen_folder() / name).exists() or (folder() / name).exists()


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


def _read(path: Path) -> Entry | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return Entry(path, content, was_cached=True)
    return None


def _write(path: Path, content: bytes) -> Entry:
    # Processes may race here: each writes a file of its own, and renaming is atomic.
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content + hashlib.sha256(content).digest())
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
    return Entry(path, content, was_cached=False)
