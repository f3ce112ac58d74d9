"""The state of one trace, which the interpreter and the stand-ins share."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refcomp.capture import (
    assignment,
    attributes,
    calls,
    numpy_source,
    op_calls,
    replay,
    sourceless,
    wrappers,
)
from refcomp.capture.changes import Changes
from refcomp.capture.containers import Containers
from refcomp.capture.objects import (
    Function,
    Handle,
    Instance,
    Method,
    Unusable,
    is_thrown,
    refuse_if_ours,
    unwrapped,
)
from refcomp.capture.outside import Outside
from refcomp.capture.scopes import Scope
from refcomp.capture.state import Slot, State, reachable
from refcomp.capture.statements import Closure
from refcomp.capture.strategy import Retrace, Strategy
from refcomp.errors import Location, RefcompError
from refcomp.ir.types import Kind
from refcomp.numpy_api.messages import record_raise
from refcomp.numpy_api.python_scalars import negation, truth
from refcomp.numpy_api.recorder import Recorder, Region, TooLong
from refcomp.numpy_api.traced import HostScalar, Traced

MAX_DEPTH = 50  # each level takes from a dozen to fifty of Python's frames
MAX_STEPS = 500_000  # a few seconds of interpreting


class Tracer:
    def __init__(self, location: Location, strategy: Strategy) -> None:
        self.strategy = strategy
        self._handles: dict[int, Handle] = {}
        self.recorder = _LocatingRecorder(self, location)
        self.recorder.takes_variables = strategy.takes_variables
        self.recorder.specialises_sizes = strategy.dynamic is False
        self.outside = Outside(self)
        self.containers = Containers(self)
        self.changes = Changes(self)
        self.has_notes = False  # of changes, for errors
        self.recorder.before_error = functools.partial(replay.note_changes, self)
        self.recorder.overridden = functools.partial(wrappers.overridden, self)
        self.recorder.trace_through = functools.partial(numpy_source.trace_through, self)
        self.recorder.call_library = functools.partial(op_calls.call_library, self)
        self.recorder.is_differentiated = lambda: bool(self.differentiating)
        self.recorder.namespace = self.handle(np)
        self.inlined: dict[int, Callable[..., Any]] = {}  # by the id of the stand-in
        self.has_sourceless = self.is_in_numpy = False
        self.line = self.last_return = location  # of the interpreter
        self.assigned: dict[Slot, Location] = {}  # where each variable got its value
        self.held: list[Any] = [self.changes]  # the scopes of the calls in progress, and the like
        self.is_returning = False  # the side of a branch that has just been traced
        self.differentiating: list[Region] = []  # the functions that are, outermost first
        self.partitions: list[str] = []
        self.loops_met: list[ast.AST] = []
        self.sharded_uses = 0
        self.has_optional_loops = False  # that stayed loops, and could have been unrolled
        self._root_file = location.file
        self._depth = self._steps = 0

    call = calls.call
    attribute = attributes.get_attribute
    set_attribute = assignment.set_attribute
    call_special = attributes.call_special
    class_member = attributes.class_member

    def handle(self, target: Any) -> Handle:
        if id(target) not in self._handles:
            self._handles[id(target)] = Handle(self, _target=target)
        return self._handles[id(target)]

    def transformed(self, rule: str, function: Any, settings: Any) -> Method:
        from refcomp.capture.transforming import RULES  # which most programs need not load

        return Method(RULES[rule], self, function, settings)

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

    def is_same(self, a: Any, b: Any) -> Any:
        """`a is b`."""
        if isinstance(a, Handle) or isinstance(b, Handle):
            return unwrapped(a) is unwrapped(b)
        for x, other in ((a, b), (b, a)) if a is not b else ():
            if isinstance(x, Traced) and not isinstance(x, HostScalar):
                if x.python_type is bool and type(other) is bool:
                    return truth(x) if other else negation(truth(x))
                is_alike = self.type_of(other) is x.python_type
                if is_alike and (
                    x.kind is Kind.PYTHON
                    or isinstance(other, Traced)
                    and x.kind is Kind.ARRAY
                    and other.storage in x.storage.aliases
                ):
                    raise _undecided_identity()
            elif self.containers.is_frozen(x) and self.type_of(x) is self.type_of(other):
                raise _undecided_identity()
        return self.outside.same(a, b)

    def require_genuine(self, error: BaseException) -> None:
        """Go on only if the plain function raises the same whenever the guards hold."""
        refuse_if_ours(error)
        is_about_sizes = isinstance(error, ValueError | TypeError | IndexError) and not is_thrown(
            error
        )
        if is_about_sizes and self.outside.symbols.sources and self.strategy.dynamic is not False:
            self.strategy.specialise(error)  # its message has the sizes in it, as NumPy's does
            raise Retrace

    def record_exception(self, error: BaseException) -> None:
        """The program's own, so each call that gets here raises it."""
        self.line = self.location_of(error)
        self.require_genuine(error)
        self.recorder.require_catchable(type(error))
        record_raise(self.recorder, error)

    def take_unseen(self, state: State, value: Any) -> set[int]:
        """If the side that has ended returns, the containers that it leaves behind for good."""
        is_returning, self.is_returning = self.is_returning, False
        if not is_returning or self.has_sourceless:
            return set()
        return state.objects.keys() - reachable([self.held, value]).keys()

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
            raise TooLong(
                f"Tracing has run {MAX_STEPS:,} Python statements, as loops are unrolled.",
                "Compile the body of the loop, and call it from a plain Python loop.",
            )

    @contextlib.contextmanager
    def inside_call(self, scope: Scope) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise RefcompError(
                f"Calls are nested too deeply; the limit is {MAX_DEPTH} calls.",
                "Turn the recursion into a loop.",
            )
        self._depth += 1
        self.held.append(scope)
        try:
            yield
        finally:
            self._depth -= 1
            self.held.pop()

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


def _undecided_identity() -> RefcompError:
    return RefcompError(
        "Whether these two are the same object depends on array values.",
        "Compare them with ==, or keep a flag beside them.",
    )


def too_deep() -> RefcompError:
    return RefcompError(
        "An expression, or a tree of arguments or results, is nested too deeply to compile.",
        "Split the expression into statements, or flatten the tree.",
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
    own = os.path.dirname(os.path.dirname(__file__)) + os.sep
    installed = "site-packages" in file or "dist-packages" in file
    return installed or file.startswith((sysconfig.get_path("stdlib"), "<frozen", own))
