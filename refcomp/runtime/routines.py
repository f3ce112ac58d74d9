"""What a back end gives the executor: a routine for each launch and product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from refcomp.ir.types import INT64
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Invocation, Launch, Product, Program, Swap, all_steps
from refcomp.shapes.affine import Size, Variable, variables

# In bytes: the widest load that a GPU has.
ALIGNMENT = 16

# Queues a step, given an address for each of its `operands`, or the number itself for a scalar.
Routine: TypeAlias = Callable[..., None]

# Gives a routine for each of `routine_steps`. Its argument says whether the first element of every
# input is aligned. That of a buffer outside `callers_memory` always is.
Loader: TypeAlias = Callable[[bool], Sequence[Routine]]


@dataclass(frozen=True)
class Task:
    """A step of a series: a routine, or else a branch with its two blocks, or a loop with its one.

    The only argument of a branch or a loop is the address of its condition.
    """

    routine: Routine | None
    call: int  # the position of its arguments among those of the series
    after: tuple[int, ...]  # the tasks of its own block that it must follow
    blocks: tuple[tuple[Task, ...], ...] = ()

    @property
    def is_loop(self) -> bool:
        return len(self.blocks) == 1


# Makes one routine of a series. That takes a tuple of arguments for each task, at any depth.
Joiner: TypeAlias = Callable[[Sequence[Task]], Routine]


def invocations(program: Program) -> list[Invocation]:
    """Their routines follow those of `routine_steps`. Only a target that asks for them has any."""
    return [step for step in all_steps(program.steps) if isinstance(step, Invocation)]


def routine_steps(program: Program) -> list[Launch | Product]:
    """The launches and products in the order of the program's text, and then the homecomings."""
    steps = [step for step in all_steps(program.steps) if isinstance(step, Launch | Product)]
    return [*steps, *(homecoming.copy for homecoming in program.homecomings)]


def operands(step: Launch | Product | Invocation) -> tuple[tuple[Buffer, Size], ...]:
    """What the step's routine is called with: buffers, each with an offset in elements.

    A product has a, b and c, a scalar for each variable in their shapes and strides, and then the
    operands of its epilogue. An invocation has its arguments, and then its variables.
    """
    if isinstance(step, Launch):
        return step.arguments
    if isinstance(step, Invocation):
        return *((x.buffer, x.layout.offset) for x in step.arguments), *map(_scalar, step.variables)
    places = step.a, step.b, step.c
    used = variables(*(size for x in places for size in (*x.layout.shape, *x.layout.strides)))
    in_order = sorted(used, key=lambda variable: variable.serial)
    return (
        *((place.buffer, place.layout.offset) for place in places),
        *map(_scalar, in_order),
        *(step.epilogue.arguments if step.epilogue else ()),
    )


def _scalar(variable: Variable) -> tuple[Buffer, Size]:
    return Buffer(variable.name, INT64, 1, Role.SCALAR, variable=variable), 0


def callers_memory(program: Program) -> set[Buffer]:
    """The buffers that may point to an input's memory, which swaps hand on."""
    given = [place.buffer for place in program.inputs] + [x.home for x in program.homecomings]
    found = {buffer for buffer in given if buffer.role is Role.INPUT}
    pairs = [{step.a, step.b} for step in all_steps(program.steps) if isinstance(step, Swap)]
    while joining := [pair for pair in pairs if len(pair & found) == 1]:
        found.update(*joining)
    return found
