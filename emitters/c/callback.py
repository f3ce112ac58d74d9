"""The one way from running C back into Python: for signals, late outputs and custom ops."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emitters.c import toolchain
from refcomp.ir.types import Array
from refcomp.runtime.callouts import AddressSpace, Serve

_raised = threading.local()


class Caller(AddressSpace):
    """One call's state. The code that `loader` writes fills it in, and each program subclasses it.

    C writes the sizes, or the addresses, into `details`.
    """

    __slots__ = ("arrays", "details", "pending")
    allocators: Mapping[int, Callable[..., Array]]  # of the outputs that are made on the way
    servers: Sequence[Serve]


# The calls in progress that may ask for something, by id.
callers: dict[int, Caller] = {}


def _serve(number: int, request: int) -> int:
    """Python runs the handlers of pending signals on entering any function."""
    if not number:
        return 1
    caller = callers[number]
    if request < 0:
        caller.servers[~request](caller.details.tolist(), caller.pending, caller)
        return 1
    caller.arrays[request] = caller.allocators[request](*caller.details.tolist())
    return id(caller.arrays[request])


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
