"""The one way from running C back into Python: for signals, and for outputs of unknown size."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from emitters.c import toolchain
from refcomp.ir.types import Array

_raised = threading.local()


class Caller:
    """The outputs that one call allocates on its way. C writes their sizes into `details`."""

    def __init__(self, allocators: Mapping[int, Callable[..., Array]], details: Array) -> None:
        self.arrays: dict[int, Array] = {}
        self._allocators, self._details = allocators, details

    def allocate(self, output: int) -> Array:
        self.arrays[output] = self._allocators[output](*self._details.tolist())
        return self.arrays[output]


# The calls in progress that may allocate, by id.
callers: dict[int, Caller] = {}


def _serve(caller: int, output: int) -> int:
    """Python runs the handlers of pending signals on entering any function."""
    return id(callers[caller].allocate(output)) if caller else 1


def _keep(kind: object, error: BaseException, traceback: object) -> None:
    _raised.error = error


def take_error() -> BaseException:
    """What this thread's last callback raised. A second signal can cut `_keep` short."""
    error: BaseException = vars(_raised).pop("error", KeyboardInterrupt())
    return error


_alive: list[Any] = []  # two threads may each make the first one


@functools.cache
def address() -> int:
    """The address of this process's `rc_callback`."""
    cffi = toolchain.backend()
    word = cffi.new_primitive_type("intptr_t")
    signature = cffi.new_function_type((word, cffi.new_primitive_type("int64_t")), word)
    _alive.append(function := cffi.callback(signature, _serve, 0, _keep))
    return int(cffi.cast(word, function))
