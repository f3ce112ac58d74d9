"""The one way from running C back into Python: for signals, late outputs and custom ops."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emitters.c import toolchain
from refcomp.ir.types import Array
from refcomp.runtime.callouts import AddressSpace, Server

_raised = threading.local()


class Caller:
    """One call's state: the outputs that it allocates on its way, and what its callouts need.

    C writes the sizes, or the addresses, into `details`.
    """

    __slots__ = ("_allocators", "_details", "_pending", "_servers", "_space", "arrays")

    def __init__(
        self,
        allocators: Mapping[int, Callable[..., Array]],
        details: Array,
        servers: Sequence[Server] = (),
        space: AddressSpace | None = None,
    ) -> None:
        self.arrays: dict[int, Array] = {}
        self._pending: list[Any] = []
        self._allocators, self._details = allocators, details
        self._servers, self._space = servers, space

    def serve(self, request: int) -> int:
        numbers = self._details.tolist()
        if request < 0:
            self._servers[~request](numbers, self._pending, self._space)
            return 1
        self.arrays[request] = self._allocators[request](*numbers)
        return id(self.arrays[request])


# The calls in progress that may ask for something, by id.
callers: dict[int, Caller] = {}


def _serve(caller: int, request: int) -> int:
    """Python runs the handlers of pending signals on entering any function."""
    return callers[caller].serve(request) if caller else 1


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
