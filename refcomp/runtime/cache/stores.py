"""Places that keep bytes under names. They know nothing of what the bytes mean."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

# A store may be shared with other things, so nothing else is ever listed or removed.
ENTRY = re.compile(r"[0-9a-f]{40}(-[0-9a-f]+)?\.(program|gradient|so|width|kernel|spirv|times)")
DRAFT, WORKSHOP, TRITON = ".refcomp-draft-", ".refcomp-build-", "triton"
_ABANDONED = 3600  # seconds after which a draft or a workshop is taken for a killed process's


class Item(NamedTuple):
    used: float  # when it was last read or written
    name: str
    nbytes: int


class Store(Protocol):
    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, data: bytes) -> None:
        """A reader sees all of it or none."""

    def items(self) -> list[Item]: ...

    def remove(self, names: Sequence[str]) -> None: ...


class Folder:
    """A file for each entry. In a shared one, whoever may list it may read them."""

    def __init__(self, path: Path, is_shared: bool = False) -> None:
        self.path, self._is_shared = path, is_shared

    def get(self, name: str) -> bytes | None:
        try:
            data = (self.path / name).read_bytes()
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path / name)
        return data

    def put(self, name: str, data: bytes) -> None:
        if self._is_shared:
            self.path.mkdir(parents=True, exist_ok=True)
        # Processes may race here: each writes a file of its own, and renaming is atomic.
        descriptor, draft = tempfile.mkstemp(dir=self.path, prefix=DRAFT)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            if self._is_shared:
                self._share(draft)
            os.replace(draft, self.path / name)
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise

    def _share(self, file: str) -> None:
        """Whoever could replace it may also write to it, which marking it as used needs."""
        status = self.path.stat()
        with contextlib.suppress(OSError):
            os.chown(file, -1, status.st_gid)
        os.chmod(file, 0o600 | status.st_mode & (0o044 if status.st_mode & stat.S_ISVTX else 0o066))

    def items(self) -> list[Item]:
        """Triton's own cache is among them, and so is what killed processes have left."""
        names = _listing(self.path)
        found = self._items(filter(ENTRY.fullmatch, names))
        found += self._items(
            f"{TRITON}/{name}"
            for name in (_listing(self.path / TRITON) if (self.path / TRITON).is_dir() else ())
            if re.fullmatch(r"[A-Z2-7]{52}", name) and not self._is_shared
        )
        left = self._items(name for name in names if name.startswith((DRAFT, WORKSHOP)))
        return found + [x._replace(used=0) for x in left if x.used < time.time() - _ABANDONED]

    def _items(self, names: Iterable[str]) -> list[Item]:
        found = []
        for name in names:
            with contextlib.suppress(OSError):  # another process has removed it
                status = os.lstat(path := f"{self.path}/{name}")
                is_folder = stat.S_ISDIR(status.st_mode)
                inside = [os.lstat(f"{path}/{x}") for x in os.listdir(path)] if is_folder else []
                nbytes = sum(x.st_size for x in inside or [status])
                found.append(Item(status.st_mtime, name, nbytes))
        return found

    def remove(self, names: Sequence[str]) -> None:
        for path in (self.path / name for name in names):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def _listing(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


class Cap:
    """Keeps a store near a size. Listing it is slow, so that is done only now and then."""

    _LOOKS = 32  # while as much is written as the store holds

    def __init__(self) -> None:
        # Started at random, so that many short processes look as often as one long one.
        self._written = os.urandom(1)[0] / 256

    def is_due(self, nbytes: int, most: int) -> bool:
        self._written += self._LOOKS * nbytes / max(most, 1)
        is_due, self._written = self._written >= 1, self._written % 1
        return is_due

    def trim(self, store: Store, most: int) -> None:
        """Remove what has gone unused the longest, and leave room until the next look."""
        items = sorted(store.items())
        excess, doomed = sum(x.nbytes for x in items) - most + most // self._LOOKS, []
        for item in items:
            if excess > 0 or not item.used:
                doomed.append(item.name)
                excess -= item.nbytes
        store.remove(doomed)
