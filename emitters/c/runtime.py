"""Builds and loads native/: the thread pool, scratch memory, signals and the way in from Python."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import os
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emitters.c import toolchain
from emitters.c.cores import thread_count
from refcomp.emitter import Expected

# Built as one unit, in which each file uses those before it.
_SOURCES = ("pool.c", "scratch.c", "signals.c", "python.c", "exports.c")
# The first call on a machine waits for this build, which takes 70 ms, or 107 at -O1.
_FLAGS = ("-O0", "-pthread")

# Enough to start the C compiler. Against a busy thread, each system call waits 5 ms for the GIL.
_HEAD_START_SECONDS = 0.005

_ALIGNED, _WRITEABLE = 0x100, 0x400  # among an array's flags
_SET_HANDLER = 304  # the place of PyDataMem_SetHandler in NumPy's table of functions

_lock = threading.RLock()


def _unlock_in_child() -> None:
    """The lock is not taken for a fork. The compiler's is, and two could deadlock."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Native(NamedTuple):
    """Addresses in the library."""

    runtime: int
    fits: int
    call: int
    handler: int
    handler_name: int


def _native() -> Native:
    with _lock:
        return _start()


@functools.cache
def _start() -> Native:
    threads = thread_count()
    entry = toolchain.build(toolchain.native_source(_SOURCES), _FLAGS)
    # Workers and daemon threads run the library's code even while the interpreter shuts down.
    start = toolchain.load(entry, "rc_start", for_good=True)
    found = array("Q", [0] * len(Native._fields))
    main = threading.main_thread().ident
    start(struct.pack("qqPP", threads, object.__basicsize__, main, found.buffer_info()[0]))
    return Native(*found)


@functools.cache
def warm_up() -> None:
    """Begin the build, which then runs while the first function is traced."""

    def attempt() -> None:
        with contextlib.suppress(Exception):  # whoever needs the library tries again, and reports
            _native()

    with contextlib.suppress(RuntimeError):  # no more threads may start
        (thread := threading.Thread(target=attempt)).start()
        os.register_at_fork(before=thread.join)  # or a child could inherit a lock that it holds
        thread.join(_HEAD_START_SECONDS)


def address() -> int:
    """The address of this process's `rc_runtime`."""
    return _native().runtime


@functools.cache
def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _builtin(method: int, bound_to: object) -> Any:
    word, anything = ctypes.c_void_p, ctypes.py_object
    return _python_function("PyCFunction_NewEx", anything, word, anything, word)(
        method, bound_to, None
    )


def caller() -> Callable[..., int]:
    """`call(packed, *arrays)`, where `packed` starts with an entry point. It releases the GIL."""
    call: Callable[..., int] = _builtin(_native().call, None)
    return call


def array_test(expected: Sequence[Expected]) -> Callable[..., bool]:
    words: list[int] = []
    for each in expected:
        flags = _ALIGNED | _WRITEABLE * each.is_writeable
        words += [id(np.ndarray), id(each.dtype), flags]
        if each.shape is None or each.strides is None:
            words.append(-1)
        else:
            words += [len(each.shape), *(n for pair in zip(each.shape, each.strides) for n in pair)]
    # The second part keeps the dtypes alive.
    held = struct.pack(f"{len(words)}n", *words), tuple(expected)
    test: Callable[..., bool] = _builtin(_native().fits, held)
    return test


@functools.cache
def pooled() -> contextvars.Context:
    """In a copy of this context, NumPy takes new arrays from the memory that scratch.c keeps."""
    word, anything, native = ctypes.c_void_p, ctypes.py_object, _native()
    capsule = _python_function("PyCapsule_New", anything, word, word, word)(
        native.handler, native.handler_name, None
    )
    table = _python_function("PyCapsule_GetPointer", ctypes.POINTER(word), anything, word)(
        np._core.multiarray._ARRAY_API,  # type: ignore[attr-defined]
        None,
    )
    context = contextvars.Context()
    context.run(ctypes.PYFUNCTYPE(anything, anything)(table[_SET_HANDLER]), capsule)
    return context
