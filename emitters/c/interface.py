"""What the host function and the Python that calls it agree on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from emitters.c import attention, products
from refcomp.ir.graph import sizes_in
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import (
    Attend,
    Branch,
    Callout,
    Place,
    Product,
    Program,
    Repeat,
    Step,
    Steps,
    Stop,
    all_steps,
    map_blocks,
)
from refcomp.shapes.affine import Variable, variables

ENTRY = "rc_run"

# As in host.h. Any other status is 0, or the number among `stops`, from 1, of the one that failed.
OUT_OF_MEMORY, PYTHON_RAISED = -1, -2


def libraries(program: Program) -> dict[str, Callable[[], int]]:
    """For each function that is built apart, its declaration and what gives its address."""
    kinds = (attention.kind_of(x) for x in all_steps(program.steps) if isinstance(x, Attend))
    return {
        f"rc_multiply {products.name(*each)}": functools.partial(products.address, *each)
        for each in products.operand_dtypes(program)
    } | {f"rc_attend {attention.name(*x)}": functools.partial(attention.address, *x) for x in kinds}


def passed_values(program: Program) -> list[Buffer]:
    """What is packed after the entry point, the runtime, the libraries and any callback."""
    return [place.buffer for place in program.inputs if place.buffer.role is Role.SCALAR]


def passed_arrays(program: Program) -> list[Buffer]:
    """What is passed as objects, after the details."""
    inputs = (place.buffer for place in program.inputs if place.buffer.role is not Role.SCALAR)
    outputs = (place.buffer for place in program.outputs if not place.buffer.grows)
    return [*inputs, *outputs, *program.constants]


def stops(program: Program) -> list[Stop]:
    """One that fails leaves its detail, and then each of `more`, in 8 bytes of the details."""
    return [step for step in all_steps(program.steps) if isinstance(step, Stop)]


def callouts(program: Program) -> list[Callout]:
    """The callback is asked for the k-th as `~k`, with its addresses and variables in the details.

    Python may keep the arrays that it is given. So it owns such a program's scratch memory, and
    passes that as one more array.
    """
    return [step for step in all_steps(program.steps) if isinstance(step, Callout)]


def late_outputs(program: Program) -> dict[int, Place]:
    """Those that the callback allocates, by position."""
    return {k: place for k, place in enumerate(program.outputs) if place.buffer.grows}


def layout_variables(place: Place) -> list[Variable]:
    """Their values are in the details when the callback is asked for this output."""
    return sorted(variables(*sizes_in(place.layout)), key=lambda variable: variable.serial)


def has_loops(program: Program) -> bool:
    return any(isinstance(step, Repeat) for step in all_steps(program.steps))


def calls_back(program: Program) -> bool:
    return has_loops(program) or bool(late_outputs(program) or callouts(program))


def outline(program: Program) -> Program:
    """Only what the functions here and the loader look at, which is what the cache keeps."""
    kinds: set[object] = set()

    def is_new(kind: object) -> bool:
        count = len(kinds)
        kinds.add(kind)
        return len(kinds) > count

    def needed(steps: Steps) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Stop | Callout | Branch | Repeat):
                yield map_blocks(step, needed)
            elif isinstance(step, Product) and is_new(products.dtypes_of(step)):
                yield replace(step, epilogue=None)
            elif isinstance(step, Attend) and is_new(attention.name(*attention.kind_of(step))):
                yield step

    steps = tuple(needed(program.steps))
    return replace(program, steps=steps, kernels=(), temporaries={}, registers=(), homecomings=())
