"""The host program: the steps of one call, and the memory that they use.

A size in a step is computed when the step runs. Each of its variables is that of a scalar input
or of a register.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np

from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.graph import sizes_in
from refcomp.ir.layout import Layout
from refcomp.ir.ops.attention import Parts
from refcomp.ir.ops.effects import noted
from refcomp.ir.types import Array
from refcomp.schedule.loops import Argument, Buffer, Expr, Kernel, Load, walk
from refcomp.shapes.affine import Affine, Atom, Size, Variable, substitute, variables
from refcomp.shapes.guesses import typical


@dataclass(frozen=True)
class Place:
    """Where an array lies."""

    buffer: Buffer
    layout: Layout


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[tuple[Buffer, Size], ...]  # each with an offset in elements
    location: Location

    def for_host(self, size: Size) -> Size:
        """A size of the kernel's, in the host's variables."""
        given: dict[Atom, Size] = {
            own.variable: Affine.of(buffer.variable)
            for own, (buffer, _) in zip(self.kernel.parameters, self.arguments)
            if own.variable and buffer.variable
        }
        return substitute(size, given.get)


@dataclass(frozen=True)
class Product:
    """`c = a @ b`. All three have the same batch axes, and rows of c are dense.

    Only a symbolic size can be 0. If that is the inner one, c is all zeros.

    Only a target with `has_epilogues` gets an epilogue. That launch's grid is c's elements in
    order, with the columns as its last axis, and it may run on each as soon as that is complete.
    """

    a: Place
    b: Place
    c: Place
    location: Location
    epilogue: Any = None  # a `Launch`, once the schedule is done
    is_read_later: bool = True  # whether anything but the epilogue needs the product itself

    runner: ClassVar[str] = "the back end's product"  # for reports


@dataclass(frozen=True)
class Stop:
    """End the call with an exception, unless the bool in `holds` is true. Earlier stores stand."""

    cause: ops.Check | ops.Raise
    location: Location
    holds: Buffer | None = None  # None: always stop
    detail: Buffer | None = None  # an int64 for the message

    more: tuple[Buffer, ...] = ()  # further scalars for it, of any dtype

    def exception(self, detail: int, *more: Any) -> BaseException:
        return noted(self.cause.exception(detail, *more), self.location)


@dataclass(frozen=True)
class Callout:
    """Run `op` in Python, and store its first results. Without an op, store the next ones.

    So outputs can be allocated in between, once their sizes are known. No place is a register.
    """

    op: ops.Call | None
    arguments: tuple[Place, ...]
    results: tuple[Place, ...]
    location: Location

    @property
    def places(self) -> tuple[Place, ...]:
        return self.arguments + self.results

    @property
    def written(self) -> list[Place]:
        return [
            *(self.arguments[k] for k, _ in (self.op.written if self.op else ())),
            *self.results,
        ]

    @property
    def variables(self) -> list[Variable]:
        own = tuple(vars(self.op).values()) if self.op else ()
        sizes = sizes_in((own, *(place.layout for place in self.places)))
        return sorted(variables(*sizes), key=lambda variable: variable.serial)


@dataclass(frozen=True)
class Transfer(Callout):
    """One end of a collective, which Python serves too. Its places are dense, and are in use from
    its start until its wait."""

    op: ops.Collective  # type: ignore[assignment]

    @property
    def written(self) -> list[Place]:
        return list(self.results)


@dataclass(frozen=True)
class Start(Transfer):
    pass


@dataclass(frozen=True)
class Wait(Transfer):
    pass


@dataclass(frozen=True)
class Invocation:
    """A kernel that the schedule cannot see into. An argument may be a register."""

    op: Any
    arguments: tuple[Place, ...]
    location: Location

    @property
    def written(self) -> list[Place]:
        raise NotImplementedError

    @property
    def variables(self) -> list[Variable]:
        sizes = sizes_in((self.op.numbers, *(place.layout for place in self.arguments)))
        return sorted(variables(*sizes), key=lambda variable: variable.serial)


@dataclass(frozen=True)
class UserLaunch(Invocation):
    """A user's kernel. Each of its arrays has the strides of NumPy's."""

    op: ops.Call

    @property
    def written(self) -> list[Place]:
        return [place for place, given in zip(self.arguments, self.op.arguments) if given[3]]


@dataclass(frozen=True)
class Attend(Invocation):
    """Its arguments are the operands and then the results, which are dense.

    Captures have any strides, the lse and the rows' sums are dense, and all else has dense rows.
    The gradients of captures start as zeros.
    """

    op: ops.Attention
    operand_count: int

    @property
    def parts(self) -> Parts[Place]:
        return self.op.parts(self.arguments[: self.operand_count])

    @property
    def results(self) -> tuple[Place, ...]:
        return self.arguments[self.operand_count :]

    @property
    def written(self) -> list[Place]:
        return list(self.results)

    @property
    def key_count(self) -> Size:
        return self.op.key_count(self.op.parts([x.layout.shape for x in self.arguments]))


@dataclass(frozen=True)
class Assign:
    """`register = value`, computed by the host. There is no loop in the value.

    Unless the target has `host_loads`, a `Load` comes only as the whole value, and waits.
    """

    register: Buffer
    value: Expr
    location: Location


@dataclass(frozen=True)
class Allocate:
    """Give a buffer that grows room for `size` elements. What it held is lost.

    A temporary keeps memory that is large enough, so a loop soon stops allocating. An output is
    allocated once, outside any branch or loop, with the layout in `Program.outputs`.
    """

    buffer: Buffer
    size: Size
    location: Location


@dataclass(frozen=True)
class Swap:
    """Two buffers exchange their memory. Either both grow, or they are of one size."""

    a: Buffer
    b: Buffer
    location: Location


@dataclass(frozen=True)
class Branch:
    condition: Buffer  # a bool, in a register or in memory
    if_true: Steps
    if_false: Steps
    location: Location
    why_on_host: str = ""  # if it waits for the device, and is not part of a `Series`


@dataclass(frozen=True)
class Repeat:
    """`for index in range(start, stop): body`, until a turn leaves `goes_on` false."""

    index: Buffer  # a register
    start: Size
    stop: Size | None
    body: Steps
    goes_on: Buffer | None  # a bool, in a register or in memory
    carried: tuple[Buffer, ...]  # what one turn leaves for the next
    location: Location
    why_on_host: str = ""


@dataclass(frozen=True)
class Series:
    """Steps that a device can be handed at once, since the host needs nothing back on the way.

    They are launches, products, assignments that load nothing, and for a target that
    `steers_itself`, branches and loops. Inside those no register is assigned, each condition is in
    memory, and a loop has neither a `stop` nor a use for its index.
    """

    body: Steps
    location: Location


Step: TypeAlias = (
    Launch
    | Product
    | Invocation
    | Callout
    | Stop
    | Assign
    | Allocate
    | Swap
    | Branch
    | Repeat
    | Series
)
Steps: TypeAlias = tuple[Any, ...]  # of `Step`, once the schedule is done


@dataclass(frozen=True)
class Homecoming:
    """For an input or an output that is swapped. `home` is the memory that it started with.

    However the call ends, by an error too: if the buffer is not at home, `copy` is run.
    """

    buffer: Buffer
    home: Buffer
    copy: Launch


@dataclass(frozen=True)
class Program:
    """The caller supplies the inputs, new arrays for the outputs, and one block of scratch.

    An output that grows is allocated on the way, and one that is a scalar is a register.
    """

    name: str
    inputs: tuple[Place, ...]  # as the graph's
    outputs: tuple[Place, ...]
    constants: dict[Buffer, Array]
    temporaries: dict[Buffer, Size]  # the offset of each in the scratch block, in bytes
    scratch_bytes: Size  # this and the offsets follow from the inputs
    kernels: tuple[Kernel, ...]  # each distinct one
    steps: tuple[Step, ...]
    written: frozenset[Buffer]  # the inputs that are stored to
    registers: tuple[Buffer, ...] = ()
    growing: tuple[Buffer, ...] = ()  # the temporaries that are not in the scratch block
    homecomings: tuple[Homecoming, ...] = ()

    @property
    def peak_bytes(self) -> int:
        """For the traced call. Sizes that depend on the data are guessed."""
        grown = sum(buffer.size * buffer.dtype.itemsize for buffer in self.growing)
        return typical(substitute(self.scratch_bytes + grown, lambda v: getattr(v, "hint", None)))

    def without_constants(self) -> Program:
        """For what outlives loading: each constant is still listed, but has no elements."""
        return replace(self, constants={b: np.empty(0, b.dtype) for b in self.constants})

    def __str__(self) -> str:
        from refcomp.schedule.printer import print_program

        return print_program(self)


def blocks_of(step: Any) -> tuple[Steps, ...]:
    if isinstance(step, Branch):
        return step.if_true, step.if_false
    return (step.body,) if isinstance(step, Repeat | Series) else ()


def map_blocks(step: Any, function: Callable[[Steps], Iterable[Any]]) -> Any:
    """The step with `function` applied to each of its own blocks."""
    blocks = [tuple(function(block)) for block in blocks_of(step)]
    if isinstance(step, Branch):
        return replace(step, if_true=blocks[0], if_false=blocks[1])
    return replace(step, body=blocks[0]) if blocks else step


def all_steps(steps: Iterable[Any]) -> Iterator[Any]:
    """Each step, followed by those in its blocks."""
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from all_steps(block)


def buffers_of(step: Step) -> list[Buffer]:
    """Those that the step itself names, its blocks aside."""
    match step:
        case Launch():
            return [buffer for buffer, _ in step.arguments]
        case Product():
            later = buffers_of(step.epilogue) if isinstance(step.epilogue, Launch) else []
            return [step.a.buffer, step.b.buffer, step.c.buffer, *later]
        case Callout():
            return [place.buffer for place in step.places]
        case Invocation():
            return [place.buffer for place in step.arguments]
        case Assign():
            read = (x.buffer for x in walk([step.value]) if isinstance(x, Load | Argument))
            return [step.register, *read]
        case Allocate():
            return [step.buffer]
        case Swap():
            return [step.a, step.b]
        case Branch():
            return [step.condition]
        case Repeat():
            return [step.index, *step.carried, *filter(None, [step.goes_on])]
        case Series():
            return []
    return [buffer for buffer in (step.holds, step.detail, *step.more) if buffer]
