"""What the environment says about the caches. It is read anew at each use."""

from __future__ import annotations

import os
import re
from pathlib import Path

from refcomp.errors import RefcompError

LEVELS = ("programs", "kernels", "verdicts")
_LEVEL_OF = {".program": "programs", ".gradient": "programs", ".times": "verdicts"}


def level_of(name: str) -> str:
    return _LEVEL_OF.get(os.path.splitext(name)[1], "kernels")


def _prefix(is_remote: bool) -> str:
    return "REFCOMP_REMOTE_CACHE" if is_remote else "REFCOMP_CACHE"


def levels(is_remote: bool) -> list[str]:
    """Those that are on."""
    variable = f"{_prefix(is_remote)}_OFF"
    words = set(os.environ.get(variable, "").lower().replace(",", " ").split())
    if unknown := words - {*LEVELS, "all"}:
        raise RefcompError(
            f"{variable} has {min(unknown)!r}, which is not a level of the cache.",
            f"Choose from {', '.join(LEVELS)}, or all.",
        )
    return [level for level in LEVELS if not {level, "all"} & words]


def most_bytes(is_remote: bool) -> int:
    variable = f"{_prefix(is_remote)}_SIZE"
    setting = os.environ.get(variable, "").strip() or ("10G" if is_remote else "2G")
    if not (found := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *([KMGT]?)I?B?", setting.upper())):
        raise RefcompError(
            f"{variable} is {setting!r}, which is not a size.", "Write it like 500M or 2G."
        )
    return int(float(found[1]) * 1024 ** ["", *"KMGT"].index(found[2]))


def local_folder() -> Path:
    if not (chosen := os.environ.get("REFCOMP_CACHE_DIR")):
        import platformdirs  # 10 ms, so only when it is needed

        chosen = platformdirs.user_cache_dir("refcomp")
    return Path(chosen).expanduser().absolute()


def remote_address() -> str:
    """It may hold a password."""
    return os.environ.get("REFCOMP_REMOTE_CACHE", "").strip()


def signing_key() -> bytes:
    return os.fsencode(os.environ.get("REFCOMP_CACHE_KEY", ""))
