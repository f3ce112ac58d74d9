"""Writes a host program as one Python function, so that a step costs little more than its call.

Each buffer is a local variable: an address, or a register's Python number. All names are made up
here, and objects reach the code through its globals, so no text of the user's gets into it.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.types import DType
from refcomp.runtime.callouts import Copy, Serve, Server
from refcomp.runtime.routines import Joiner, Routine, Task, invocations, operands, routine_steps
from refcomp.runtime.transfers import Engine, transfer_server
from refcomp.schedule.loops import (
    Apply,
    Argument,
    Buffer,
    Const,
    Expr,
    Indirect,
    Load,
    Position,
    Role,
    walk,
)
from refcomp.schedule.ordering import Ordering
from refcomp.schedule.program import (
    Allocate,
    Assign,
    Branch,
    Callout,
    Invocation,
    Launch,
    Place,
    Product,
    Program,
    Repeat,
    Series,
    Step,
    Steps,
    Stop,
    Swap,
    Transfer,
    all_steps,
    blocks_of,
    buffers_of,
)
from refcomp.shapes.affine import Atom, Size, as_python, maximum

# Python refuses more than 20 nested loops, so a deeper block becomes a function.
_MOST_NESTED = 16

# A series is cheapest on the addresses of its last call, so scratch memory up to this size is kept.
# The kernels of a program with more take longer than their launches.
_MOST_KEPT_BYTES = 2**27

# On NumPy's scalars an operator gives what its ufunc does, in a tenth of the time.
_OPERATORS: dict[np.ufunc, str] = {
    np.add: "+", np.subtract: "-", np.multiply: "*", np.divide: "/",
    np.bitwise_and: "&", np.bitwise_or: "|", np.bitwise_xor: "^",
    np.less: "<", np.less_equal: "<=", np.greater: ">", np.greater_equal: ">=",
    np.equal: "==", np.not_equal: "!=",
}  # fmt: skip


class HostCode:
    """The function takes an address or a number for each input, and gives the outputs.

    It calls `allocate(nbytes)` for a block, `read(address, dtype)` for a NumPy scalar, and `result`
    with a `DeviceArray`'s arguments for an output. With `has_series`, a `Series` is one call.
    `copies` bring memory to the host and back, for the steps that call Python, and for the
    collectives that the device has no `engine` for.
    """

    def __init__(
        self,
        program: Program,
        constants: Mapping[Buffer, int],
        allocate: Callable[..., Any],
        read: Callable[..., Any],
        result: Callable[..., Any],
        has_series: bool = False,
        copies: tuple[Copy, ...] = (),
        engine: Engine | None = None,
    ) -> None:
        self._engine = engine
        self._program, self._has_series, self._copies = program, has_series, copies
        self._series: list[Series] = []
        self._names: dict[Buffer | Atom | Expr, str] = {}
        self._globals: dict[str, Any] = {"allocate": allocate, "read": read, "result": result}
        self._globals |= {self._name(buffer): at for buffer, at in constants.items()}
        self._positions = {
            id(step): k for k, step in enumerate([*routine_steps(program), *invocations(program)])
        }
        self._functions: list[list[str]] = []
        self._state: dict[str, None] = {}  # the locals that steps assign to
        self._computes = False
        self.text = "\n".join(self._function())
        self._code = compile(self.text, "<refcomp host program>", "exec")

    def bind(
        self, routines: Sequence[Routine], join: Joiner | None = None
    ) -> Callable[..., list[Any]]:
        namespace = dict(self._globals)
        namespace.update((f"routine{k}", each) for k, each in enumerate(routines))
        if join and self._series:
            ordering = Ordering(self._program)
            for k, series in enumerate(self._series):
                tasks = self._tasks(series.body, routines, ordering, itertools.count())
                namespace[f"series{k}"] = join(tasks)
        exec(self._code, namespace)
        function: Callable[..., list[Any]] = namespace["execute"]
        return np.errstate(all="ignore")(function) if self._computes else function

    def _tasks(
        self, block: Steps, routines: Sequence[Routine], ordering: Ordering, calls: Iterator[int]
    ) -> tuple[Task, ...]:
        steps, tasks = [step for step in block if not isinstance(step, Assign)], []
        for step, after in zip(steps, ordering.prerequisites(steps)):
            call = next(calls)
            blocks = tuple(self._tasks(x, routines, ordering, calls) for x in blocks_of(step))
            routine = None if blocks else routines[self._positions[id(step)]]
            tasks.append(Task(routine, call, after, blocks))
        return tuple(tasks)

    def _function(self) -> list[str]:
        program = self._program
        parameters = [self._name(place.buffer) for place in program.inputs]
        start, body = self._first_memory(), self._block(program.steps, 0)
        if program.homecomings:
            start += [f"{self._name(x.home)} = {self._name(x.buffer)}" for x in program.homecomings]
            returns = [
                f"if {self._name(x.buffer)} != {self._name(x.home)}: {self._call(x.copy)}"
                for x in program.homecomings
            ]
            body = [*_under("try:", body), *_under("finally:", returns)]
        scratch_bytes = program.scratch_bytes
        if (
            self._series
            and isinstance(scratch_bytes, int)
            and 0 < scratch_bytes <= _MOST_KEPT_BYTES
        ):
            # A call takes the block away, so one in another thread allocates its own.
            spare = self._given(deque(maxlen=1))
            taking = _under("try:", [f"scratch = {spare}.pop()"])
            start[:1] = taking + _under("except IndexError:", start[:1])
            body.append(f"{spare}.append(scratch)")
        zeros = [f"{name} = 0" for name in self._state if name not in parameters]
        if any(isinstance(step, Callout) for step in all_steps(program.steps)):
            zeros.append("pending = []")
        shared = [f"nonlocal {', '.join(self._state)}"] * bool(self._state)
        for k, lines in enumerate(self._functions):
            start += _under(f"def nested{k}():", shared + lines)
        end = f"return [{', '.join(map(self._output, program.outputs))}]"
        return _under(f"def execute({', '.join(parameters)}):", [*zeros, *start, *body, end])

    def _first_memory(self) -> list[str]:
        """The scratch block is allocated by the first line."""
        program, lines = self._program, []
        if program.scratch_bytes:
            lines += [f"scratch = allocate({self._size(program.scratch_bytes)})"]
        for place in program.outputs:
            if place.buffer.role is not Role.SCALAR and not place.buffer.grows:
                lines += self._allocation(
                    place.buffer, self._bytes(place.buffer, place.buffer.size)
                )
        start = "scratch.pointer + " if program.scratch_bytes else ""
        offsets = program.temporaries.items()
        return lines + [f"{self._name(buffer)} = {start}{self._size(at)}" for buffer, at in offsets]

    def _output(self, place: Place) -> str:
        name, dtype, layout = self._name(place.buffer), place.buffer.dtype, place.layout
        if place.buffer.role is Role.SCALAR:
            return self._scalar(place.buffer)
        shape, strides = self._sizes(layout.shape), self._sizes(layout.byte_strides(dtype.itemsize))
        return (
            f"result({name}_block, {name}_block.pointer, {shape}, {self._given(dtype)}, {strides})"
        )

    def _block(self, steps: Iterable[Step], depth: int) -> list[str]:
        if depth < _MOST_NESTED:
            return [line for step in steps for line in self._step(step, depth)]
        self._functions.append(self._block(steps, 0))
        return [f"nested{len(self._functions) - 1}()"]

    def _series_call(self, series: Series) -> list[str]:
        lines, calls = [], list[str]()
        for step in all_steps(series.body):
            if isinstance(step, Assign):
                lines += self._step(step, 0)
                continue
            if isinstance(step, Launch | Product | Invocation):
                arguments = self._arguments(step)
            else:
                arguments = self._name(buffers_of(step)[-1])  # its condition
            calls.append(f"call{len(calls)}")
            lines.append(f"{calls[-1]} = ({arguments},)")
        self._series.append(series)
        return [*lines, f"series{len(self._series) - 1}({', '.join(calls)})"]

    def _step(self, step: Step, depth: int) -> list[str]:
        match step:
            case Launch() | Product() | Invocation():
                return [self._call(step)]
            case Series(body):
                return self._series_call(step) if self._has_series else self._block(body, depth)
            case Callout():
                numbers: list[Any] = [*(place.buffer for place in step.places), *step.variables]
                server = self._given(self._server(step))
                return [f"{server}([{', '.join(map(self._name, numbers))}], pending)"]
            case Stop():
                detail = self._number(step.detail) if step.detail else "0"
                details = ", ".join([detail, *map(self._scalar, step.more)])
                condition = f"if not {self._number(step.holds)}: " if step.holds else ""
                return [f"{condition}raise {self._given(step)}.exception({details})"]
            case Assign(register, value):
                lines = [f"{self._name(x)} = {self._expression(x)}" for x in walk([value])]
                number = _as_number(self._name(value), value.dtype)
                return [*lines, f"{self._assigned(register)} = {number}"]
            case Allocate(buffer, size) if buffer.role is Role.OUTPUT:
                return self._allocation(buffer, self._bytes(buffer, size))
            case Allocate(buffer, size):
                return self._growth(buffer, self._bytes(buffer, size))
            case Swap(a, b):
                # One statement, which an interrupt cannot split.
                parts = ("", "_block", "_room") if a.grows else ("",)
                left, right = ([self._assigned(x, part) for part in parts] for x in (a, b))
                return [f"{', '.join(left + right)} = {', '.join(right + left)}"]
            case Branch(condition, if_true, if_false):
                lines = _under(f"if {self._number(condition)}:", self._block(if_true, depth + 1))
                return lines + _under("else:", self._block(if_false, depth + 1))
        return self._loop(step, depth)

    def _server(self, step: Callout) -> Serve:
        if isinstance(step, Transfer):
            return transfer_server(step, self._engine, *self._copies)
        return Server(step, *self._copies)

    def _loop(self, step: Repeat, depth: int) -> list[str]:
        if step.stop is None:
            turns = f"{self._given(itertools.count)}({self._size(step.start)})"
        else:
            turns = f"range{self._sizes([step.start, step.stop])}"
        body = self._block(step.body, depth + 1)
        if step.goes_on:
            body.append(f"if not {self._number(step.goes_on)}: break")
        return _under(f"for {self._assigned(step.index)} in {turns}:", body)

    def _call(self, step: Launch | Product | Invocation) -> str:
        return f"routine{self._positions[id(step)]}({self._arguments(step)})"

    def _arguments(self, step: Launch | Product | Invocation) -> str:
        return ", ".join(self._address(*operand) for operand in operands(step))

    def _allocation(self, buffer: Buffer, nbytes: str) -> list[str]:
        block = self._assigned(buffer, "_block")
        return [f"{block} = allocate({nbytes})", f"{self._assigned(buffer)} = {block}.pointer"]

    def _growth(self, buffer: Buffer, nbytes: str) -> list[str]:
        """By half at least, so that a size which creeps up seldom allocates."""
        room, block = self._assigned(buffer, "_room"), self._assigned(buffer, "_block")
        lines = [f"{room}, {block} = max(wanted, {room} * 3 // 2), None"]
        return _under(f"if (wanted := {nbytes}) > {room}:", lines + self._allocation(buffer, room))

    def _expression(self, expr: Expr) -> str:
        """As a NumPy scalar, so that it wraps and rounds as its dtype does."""
        match expr:
            case Const(value):
                return self._given(value)
            case Argument(buffer):
                return self._scalar(buffer)
            case Position(index):
                return f"{self._given(expr.dtype.type)}({self._size(index)})"
            case Load(index, buffer):
                return f"read({self._address(buffer, index)}, {self._given(expr.dtype)})"
        assert isinstance(expr, Apply)
        self._computes = True
        names = [self._name(operand) for operand in expr.operands]
        match expr.op:
            case ops.Select():
                return "{1} if {0} else {2}".format(*names)
            case ops.Ufunc(ufunc) if ufunc in _OPERATORS:
                return f" {_OPERATORS[ufunc]} ".join(names)
        return f"{self._given(expr.op.evaluate)}({', '.join(names)})"

    def _scalar(self, buffer: Buffer) -> str:
        """The only element of a register or of a buffer in memory, as a NumPy scalar."""
        if buffer.role is Role.SCALAR:
            return f"{self._given(buffer.dtype.type)}({self._name(buffer)})"
        return f"read({self._name(buffer)}, {self._given(buffer.dtype)})"

    def _number(self, buffer: Buffer) -> str:
        if buffer.role is Role.SCALAR:
            return self._name(buffer)
        return _as_number(self._scalar(buffer), buffer.dtype)

    def _address(self, buffer: Buffer, offset: Size) -> str:
        # Adding 0 to a scalar would turn -0.0 into 0.0.
        shift = f" + {self._size(offset * buffer.dtype.itemsize)}" if offset else ""
        return self._name(buffer) + shift

    def _bytes(self, buffer: Buffer, size: Size) -> str:
        # A size can be negative before the check that refuses it.
        return self._size(maximum(size, 0) * buffer.dtype.itemsize)

    def _size(self, size: Size) -> str:
        return as_python(
            size,
            lambda x: f"int({self._name(x.expr)})" if isinstance(x, Indirect) else self._name(x),
        )

    def _sizes(self, sizes: Iterable[Size]) -> str:
        return f"({''.join(f'{self._size(size)}, ' for size in sizes)})"

    def _name(self, thing: Buffer | Atom | Expr) -> str:
        if isinstance(thing, Buffer) and thing.variable:
            thing = thing.variable
        return self._names.setdefault(thing, f"v{len(self._names)}")

    def _assigned(self, buffer: Buffer, part: str = "") -> str:
        self._state[name := self._name(buffer) + part] = None
        return name

    def _given(self, thing: object) -> str:
        self._globals[name := f"given{len(self._globals)}"] = thing
        return name


def _as_number(text: str, dtype: DType) -> str:
    kind = {"b": "bool", "i": "int", "u": "int"}.get(dtype.kind, "float")
    return f"{kind}({text})"


def _under(heading: str, lines: list[str]) -> list[str]:
    return [heading, *(f"    {line}" for line in lines or ["pass"])]
