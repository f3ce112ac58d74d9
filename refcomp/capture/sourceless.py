"""Functions whose source is not to be had, as in a plain REPL, and generators.

Python runs the bytecode itself, on stand-ins. The globals and the closure are replaced too, so
every read is still recorded. A scan of the bytecode first refuses what could get past them.
"""

from __future__ import annotations

import dis
import types
from collections.abc import Iterator
from typing import Any

from refcomp.capture.objects import Function, Handle, Instance, StandIn, Super
from refcomp.capture.scopes import OuterScope, is_empty
from refcomp.capture.targets import cannot_replay
from refcomp.errors import Location, RefcompError

_GET_SOURCE = "Define the function in a file or a notebook, where its source can be read."
_REVEALING = {"__class__", "__dict__", "__globals__", "__closure__", "__code__"}
_REVEALING |= {*StandIn.__slots__, *Handle.__slots__, *Instance.__slots__, *Super.__slots__}


class TracedGlobals(dict[str, Any]):
    """Python calls `__missing__` for each global or builtin that the function reads."""

    def __init__(self, scope: OuterScope) -> None:
        super().__init__(__builtins__={"__import__": self._import})
        self.scope = scope

    def __missing__(self, name: str) -> Any:
        value = self.scope.load_global(name)
        target = value._target if isinstance(value, Handle) else None
        is_exception = isinstance(target, type) and issubclass(target, BaseException)
        return target if is_exception else value  # `raise` takes only the real class

    def _import(self, name: str, _globals: Any, _locals: Any, names: Any, level: int) -> Any:
        function = self.scope.function
        return function._tracer.handle(
            __import__(name, function._real.__globals__, None, names, level)
        )


def rebound(function: Function, defaults: Any, keyword_defaults: Any) -> types.FunctionType:
    """The same code, reading all that is outside it through the tracer."""
    real, scope = function._real, OuterScope(function)
    for error in _obstacles(real.__code__, set(real.__code__.co_freevars)):
        if not function._tracer.is_users(real.__code__.co_filename):
            cause = f"{real.__qualname__}() cannot be traced."
            raise RefcompError(cause, "Call it outside the compiled function.")
        raise error
    closure = dict(zip(real.__code__.co_freevars, real.__closure__ or ()))
    cells = tuple(
        types.CellType() if is_empty(cell) else types.CellType(scope.load(name))
        for name, cell in closure.items()
    )
    for name, cell in closure.items():
        function._tracer.changes.copy_cell(cell, f"the variable {name}")
    result = types.FunctionType(real.__code__, TracedGlobals(scope), real.__name__, defaults, cells)
    result.__kwdefaults__ = keyword_defaults
    function._tracer.has_sourceless = True
    return result


def _obstacles(code: types.CodeType, outer_names: set[str]) -> Iterator[RefcompError]:
    instructions = list(dis.get_instructions(code))
    for before, instruction, after in zip(instructions, instructions[1:], instructions[2:]):
        if error := _obstacle(before, instruction, after, outer_names):
            line = instruction.positions and instruction.positions.lineno
            error.location = Location(code.co_filename, line or code.co_firstlineno, code.co_name)
            yield error
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _obstacles(inner, outer_names & set(inner.co_freevars))


def _obstacle(
    before: dis.Instruction, this: dis.Instruction, after: dis.Instruction, outer_names: set[str]
) -> RefcompError | None:
    action, _, place = this.opname.partition("_")
    if action in ("STORE", "DELETE"):
        if place == "GLOBAL" or (place == "DEREF" and this.argval in outer_names):
            return cannot_replay(
                f"the variable {this.argval}", "the function has no source, or yields"
            )
    is_singleton = before.opname == "LOAD_CONST" or "_HAS_DEFAULT_FACTORY" in str(before.argval)
    if this.opname == "IS_OP" and not is_singleton:
        what = "`is`, other than with None, True or False,"
    elif this.opname == "PUSH_EXC_INFO" and after.opname != "WITH_EXCEPT_START":
        what = "A try statement"
    elif this.opname in ("MATCH_CLASS", "LOAD_BUILD_CLASS", "LOAD_SUPER_ATTR") or (
        this.opname == "LOAD_GLOBAL" and this.argval == "super"
    ):
        what = "A class, a class pattern or super()"
    elif this.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") and this.argval in _REVEALING:
        what = f"The attribute {this.argval}"
    else:
        return None
    return RefcompError(f"{what} needs the function's source, and no yield in it.", _GET_SOURCE)


def innermost_location(frames: Iterator[tuple[types.FrameType, int]]) -> Location | None:
    """Going outwards: the line of a rebound function, unless the interpreter comes first."""
    for frame, line in frames:
        if isinstance(frame.f_globals, TracedGlobals):
            return Location(frame.f_code.co_filename, line, frame.f_code.co_name)
        if frame.f_globals.get("__name__") == "refcomp.capture.expressions":
            break
    return None
