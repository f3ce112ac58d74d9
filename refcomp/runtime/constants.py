"""Keeps one copy of each large constant, however many specialisations have it."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from refcomp.ir.types import Array

T = TypeVar("T")

_LEAST_SHARED_BYTES = 1 << 16
_copies: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def shared_copy(constant: Array, copy: Callable[..., T], *where: Any) -> T:
    """`copy(*where, constant)`, or an equal one that is still in use."""
    if constant.nbytes < _LEAST_SHARED_BYTES:
        return copy(*where, constant)
    digest = hashlib.sha256(np.ascontiguousarray(constant).reshape(-1).view(np.uint8).data).digest()
    if (found := _copies.get(key := (copy, *where, constant.dtype, digest))) is None:
        found = _copies[key] = copy(*where, constant)
    return found
