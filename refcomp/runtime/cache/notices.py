"""Each fault of a cache is logged every time, and warned of once."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

from refcomp.events import log

_given: dict[Hashable, object] = {}


def warn_once(fault: Hashable, message: str) -> None:
    log("cache", "%s", message)
    if _given.setdefault(fault, own := object()) is own:
        warnings.warn(message, stacklevel=2)
