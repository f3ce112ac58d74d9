"""Which steps make the host wait for the device, and whether the device could take them over."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from refcomp.schedule.loops import (
    Argument,
    Buffer,
    Expr,
    Fold,
    Indexed,
    Load,
    Recurrence,
    Role,
    Running,
    walk,
)
from refcomp.schedule.merging import Group, Work
from refcomp.schedule.program import (
    Allocate,
    Assign,
    Branch,
    Callout,
    Invocation,
    Product,
    Repeat,
    Stop,
    Swap,
    all_steps,
    buffers_of,
)
from refcomp.shapes.affine import Affine, Size, Variable, bounds, variables

# Exchanging the contents of two such buffers takes an H100 about as long as a wait does.
_MOST_EXCHANGED_BYTES = 2**23


def waits(step: Work) -> bool:
    """Whether the step itself, its blocks aside, reads the device's memory."""
    if isinstance(step, Assign | Callout):
        return isinstance(step, Callout) or isinstance(step.value, Load)
    return any(buffer.role is not Role.SCALAR for buffer in _tested(step))


def assigned(step: Work) -> Buffer | None:
    return (
        step.register
        if isinstance(step, Assign)
        else step.index
        if isinstance(step, Repeat)
        else None
    )


def groups_of(step: Work) -> list[Group]:
    group = step.epilogue if isinstance(step, Product) else step
    return [group] if isinstance(group, Group) else []


def registers_read(step: Work, registers: Mapping[Variable, Buffer]) -> Iterator[Buffer]:
    exprs, sizes = _expressions(step), host_sizes(step)
    sizes += [expr.index for expr in exprs if isinstance(expr, Indexed)]
    sizes += [store.index for group in groups_of(step) for store in group.stores]
    if isinstance(step, Repeat):
        sizes += [step.start, step.stop or 0]
    details = (step.detail, *step.more) if isinstance(step, Stop) else ()
    details = tuple(buffers_of(step)) if isinstance(step, Invocation) else details
    yield from (x for x in (*_tested(step), *details) if x and x.role is Role.SCALAR)
    yield from (expr.buffer for expr in exprs if isinstance(expr, Argument))
    yield from (registers[variable] for variable in variables(*sizes))


def why_on_host(control: Branch | Repeat, gives_registers: bool) -> str:
    """Nothing, if the device can run it."""
    steps = list(all_steps([control]))
    own = {register.variable for register in filter(None, map(assigned, steps))}
    if any(isinstance(step, Callout) for step in steps):
        return "it calls Python"
    passed = {x for step in steps if isinstance(step, Invocation) for x in buffers_of(step)}
    if not passed.isdisjoint(map(assigned, steps)):
        return "a number for attention, or for a kernel of the user's, is computed inside it"
    if isinstance(control, Branch) and (gives_registers or any(isinstance(x, Stop) for x in steps)):
        return "the host needs its outcome"
    if any(isinstance(step, Allocate) or own & variables(*host_sizes(step)) for step in steps):
        return "a size, or the place of a product's operand, changes inside it"
    free = {
        id(x) for loop in steps if isinstance(loop, Repeat) and alternates(loop) for x in loop.body
    }
    for swap in (step for step in steps if isinstance(step, Swap)):
        is_large = bounds(swap.a.size)[1] * swap.a.dtype.itemsize > _MOST_EXCHANGED_BYTES
        if swap.a.grows or (is_large and id(swap) not in free):
            return "large arrays change places inside it, which costs the host nothing"
    return ""


def alternates(loop: Repeat) -> bool:
    """Whether its turns swap buffers, and two turns bring each back."""
    swapped = [x for step in loop.body if isinstance(step, Swap) for x in (step.a, step.b)]
    return bool(swapped) and len(set(swapped)) == len(swapped)


def _tested(step: Work) -> list[Buffer]:
    match step:
        case Branch(condition=flag) | Repeat(goes_on=flag) | Stop(holds=flag) if flag:
            return [flag]
    return []


def _expressions(step: Work) -> list[Expr]:
    if isinstance(step, Assign):
        return walk([step.value])
    return [expr for group in groups_of(step) for expr in group.exprs]


def host_sizes(step: Work) -> list[Size]:
    """Those that must be known before the step is launched."""
    axes = [axis for group in groups_of(step) for store in group.stores for axis in store.axes]
    for expr in _expressions(step):
        axes += expr.axes if isinstance(expr, Fold) else ()
        axes += [expr.axis] if isinstance(expr, Running | Recurrence) else ()
    sizes = [axis.extent for axis in axes]
    if isinstance(step, Product):
        for place in (step.a, step.b, step.c):
            sizes += [*place.layout.shape, *place.layout.strides, place.layout.offset]
    if isinstance(step, Callout | Invocation):
        sizes += map(Affine.of, step.variables)
    if isinstance(step, Allocate | Swap):
        sizes.append(step.size if isinstance(step, Allocate) else step.a.size)
    return sizes
