"""The state of one trace, which the interpreter and the stand-ins share."""

from __future__ import annotations

import contextlib
import functools
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refcomp.capture import attributes, calls, sourceless
from refcomp.capture.containers import Containers
from refcomp.capture.objects import Function, Handle, Instance, Method, Unusable, unwrapped
from refcomp.capture.outside import Outside
from refcomp.capture.statements import Closure
from refcomp.errors import Location, RefcompError
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import Traced

MAX_DEPTH = 50  # each level takes a dozen of Python's 1,000 frames
MAX_STEPS = 500_000  # a few seconds of interpreting


class Tracer:
    def __init__(self, location: Location, seen_ints: dict[str, int | None]) -> None:
        self._handles: dict[int, Handle] = {}
        self.recorder = _LocatingRecorder(self, location)
        self.outside = Outside(self, seen_ints)
        self.containers = Containers(self)
        self.recorder.namespace = self.handle(np)
        self.inlined: dict[int, Callable[..., Any]] = {}  # by the id of the stand-in
        self.has_sourceless = False
        self.line = self.last_return = location  # of the interpreter
        self._root_file = location.file
        self._depth = self._steps = 0

    call = calls.call
    attribute = attributes.get_attribute
    set_attribute = attributes.set_attribute
    call_special = attributes.call_special
    class_member = attributes.class_member

    def handle(self, target: Any) -> Handle:
        if id(target) not in self._handles:
            self._handles[id(target)] = Handle(self, _target=target)
        return self._handles[id(target)]

    def type_of(self, x: Any) -> type:
        """`type(x)` in the plain function."""
        match x:
            case Traced():
                return x.python_type
            case Handle():
                return type(x._target)
            case Instance():
                return x._class
            case Function() | Closure():
                return types.FunctionType
            case Method():
                return types.MethodType
            case Unusable():
                raise x._not_an_array()
        cls: type = getattr(type(x), "__stands_for__", type(x))
        return cls

    def is_same(self, a: Any, b: Any) -> bool:
        if isinstance(a, Handle) or isinstance(b, Handle):
            return unwrapped(a) is unwrapped(b)
        return self.outside.same(a, b)

    def move_to(self, file: str, line: int, function: str) -> None:
        """Note the current line, unless it is a library's: errors name the user's."""
        if line != self.line.line or file != self.line.file:
            if self.is_users(file):
                self.line = Location(file, line, function)

    def is_users(self, file: str) -> bool:
        # dataclasses compiles the methods that it writes under the name <string>.
        return file == self._root_file or not (file == "<string>" or _is_library(file))

    def location_of(self, error: BaseException) -> Location:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        return self._users(sourceless.innermost_location(frames))

    def current_location(self) -> Location:
        if not self.has_sourceless:
            return self.line
        return self._users(sourceless.innermost_location(traceback.walk_stack(sys._getframe())))

    def _users(self, location: Location | None) -> Location:
        return location if location and self.is_users(location.file) else self.line

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise RefcompError(
                f"Tracing has run {MAX_STEPS:,} Python statements, as loops are unrolled.",
                "Compile the body of the loop, and call it from a plain Python loop.",
            )

    @contextlib.contextmanager
    def inside_call(self) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise too_deep()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        before = self.recorder.uncatchable
        self.recorder.uncatchable = "the try statement around it could not handle"
        try:
            yield
        except RecursionError:
            raise too_deep() from None
        finally:
            self.recorder.uncatchable = before


def too_deep() -> RefcompError:
    return RefcompError(
        f"Calls or expressions are nested too deeply; the limit is {MAX_DEPTH} calls.",
        "Turn the recursion into a loop.",
    )


class _LocatingRecorder(Recorder):
    def __init__(self, tracer: Tracer, location: Location) -> None:
        self._tracer = tracer
        super().__init__(location)

    @property
    def location(self) -> Location:
        return self._tracer.current_location()

    @location.setter
    def location(self, location: Location) -> None:
        self._tracer.line = location


@functools.cache
def _is_library(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    return installed or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
