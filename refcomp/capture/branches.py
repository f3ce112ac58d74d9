"""A branch that is decided at run time: both sides are traced, and their states are joined."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from refcomp.capture.crossing import Crossing, Forms
from refcomp.capture.forms import Clash, Describer, Optional
from refcomp.capture.objects import ANYTHING
from refcomp.capture.state import Slot, Slots, State
from refcomp.capture.widening import Widening
from refcomp.errors import Location, RefcompError
from refcomp.ir.graph import Value
from refcomp.numpy_api.recorder import Region, Unreachable
from refcomp.numpy_api.traced import Condition, Disagreement

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

VALUE: Slot = (0, "<value>")  # what a side gives


@dataclass
class Block:
    """A traced side of a branch, or a turn of a loop."""

    region: Region
    changes: Slots = field(default_factory=dict)
    lines: dict[Slot, Location] = field(default_factory=dict)
    stale: set[Value] = field(default_factory=set)
    unseen: set[int] = field(default_factory=set)  # containers that nothing can read afterwards
    has_raised: bool = False

    def at_end(self, state: State, slot: Slot) -> Any:
        if self.has_raised or slot[0] in self.unseen:
            return ANYTHING
        return self.changes[slot] if slot in self.changes else state[slot]


def trace_block(tracer: Tracer, state: State, region: Region, run: Callable[[], Any]) -> Block:
    """Afterwards the state is as it was before."""
    recorder, block = tracer.recorder, Block(region)
    line, lines, stale = tracer.line, dict(tracer.assigned), set(recorder.stale)
    state.hide_iterators()
    try:
        with recorder.inside(region):
            try:
                value = run()
            except Unreachable:
                block.has_raised = True
            except (RefcompError, RecursionError):
                raise
            except (Exception, SystemExit) as error:
                tracer.record_exception(error)
                block.has_raised = True
            else:
                block.unseen = tracer.take_unseen(state, value)
    except RefcompError as error:
        error.location = error.location or tracer.location_of(error)
        raise
    finally:
        block.lines = {**tracer.assigned, VALUE: tracer.line}
        block.stale, recorder.stale = recorder.stale, stale
        tracer.line, tracer.assigned = line, lines
        block.changes = state.leave()
    if not block.has_raised:
        block.changes[VALUE] = value
    return block


def branch(
    tracer: Tracer,
    roots: Iterable[Any],
    test: bool | Condition,
    if_true: Callable[[], Any],
    if_false: Callable[[], Any],
) -> Any:
    """`if_true() if test else if_false()`. Each can change what is reachable from `roots`."""
    if isinstance(test, bool):
        return if_true() if test else if_false()
    recorder, state, condition = tracer.recorder, State(tracer, roots), test.term
    sides = []
    for run, facts in ((if_true, test.if_true), (if_false, test.if_false)):
        with recorder.inside(region := Region()):
            for fact in facts:
                recorder.shapes.assume(fact)
        sides.append(trace_block(tracer, state, region, run))
    going_on = [side for side in sides if not side.has_raised]
    if len(going_on) == 2:
        slots = _joined(tracer, state, test, sides)
    else:  # only what raises needs to be in a branch
        arms = [(side.region if side.has_raised else Region(), list[Value]()) for side in sides]
        recorder.add_branch(condition, arms)
        if not going_on:
            raise Unreachable
        recorder.absorb(going_on[0].region)
        slots, tracer.assigned = dict(going_on[0].changes), going_on[0].lines
    recorder.stale.update(*(side.stale for side in going_on))
    value = slots.pop(VALUE)
    state.apply(slots)
    return value


def _joined(tracer: Tracer, state: State, test: Condition, sides: list[Block]) -> Slots:
    recorder, location = tracer.recorder, tracer.recorder.location
    slots = list({**sides[0].changes, **sides[1].changes})
    values = [{slot: side.at_end(state, slot) for slot in slots} for side in sides]
    described = []
    for side, given in zip(sides, values):
        with recorder.inside(side.region):
            describer = Describer(tracer, side.region, state.objects)
            described.append({slot: describer.describe(x) for slot, x in given.items()})
    widening = Widening(tracer, inner=sides[0].region.defined | sides[1].region.defined)
    forms = {slot: widening.of(described[0][slot], described[1][slot]) for slot in slots}

    def refuse(slot: Slot, clash: Clash) -> RefcompError:
        first, second = (side.lines.get(slot, location) for side in sides)
        return Disagreement(
            f"{name_of(state, slot)}{clash.path} is {clash.first} on one side of a branch "
            f"({first}), but {clash.second} on the other ({second}).",
            "Only numbers and arrays can differ, and they must have the same dtype and number of "
            "axes. Convert one, or use it inside the branch.",
            location,
        )

    require_joinable(state, forms, refuse, "branch that depends on array values")
    crossing, arms, stale = Crossing(tracer, forms), [], recorder.stale
    for side, given in zip(sides, values):
        recorder.stale = side.stale
        with recorder.inside(side.region):
            arms.append((side.region, crossing.flatten(given)))
    recorder.stale = stale
    results, finish = crossing.instantiate(refuse, crossing)
    recorder.add_branch(test.term, arms, results)
    tracer.assigned.update(
        {s: side.lines[s] for side in sides for s in side.changes if s in side.lines}
    )
    return finish()


def name_of(state: State, slot: Slot) -> str:
    if slot == VALUE or slot[0] in state.scopes:
        return f"The {slot[1][1:-1]}" if slot[1].startswith("<") else str(slot[1])
    if state.is_outside(slot):
        return str(slot[1])
    return f"{slot[1]!r} of a {state.kind_of(slot)}".replace("a object", "an object")


def require_joinable(
    state: State, forms: Forms, refuse: Callable[[Slot, Clash], RefcompError], where: str
) -> None:
    """A variable is refused only when it is read. Anything else would be read unseen."""
    for slot, form in forms.items():
        if slot[0] in state.scopes:
            continue
        if isinstance(form, Clash):
            raise form.error or refuse(slot, form)
        if isinstance(form, Optional) and form.flag != 0 and not state.is_outside(slot):
            kind = state.kind_of(slot)
            what = (
                "An object cannot gain or lose an attribute"
                if kind == "object"
                else f"A {kind} cannot grow or shrink"
            )
            raise RefcompError(
                f"{what} in a {where}.", "Make an array beforehand, and assign to its elements."
            )
