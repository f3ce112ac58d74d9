"""Writes the steps of the host program: branches, loops, checks and changes of memory.

A loop can be interrupted between turns. It counts down the work done, and polls when that runs out.
"""

from __future__ import annotations

from emitters.c import attention, interface
from emitters.c.launches import LaunchWriter
from emitters.c.sizes import as_checked_c
from emitters.c.spelling import stored_type
from refcomp.schedule.loops import walk
from refcomp.schedule.program import (
    Allocate,
    Assign,
    Attend,
    Branch,
    Callout,
    Launch,
    Product,
    Repeat,
    Steps,
    Stop,
    Swap,
    all_steps,
)
from refcomp.shapes.affine import GREATEST, bounds

# Of a scalar loop, between polls: enough to hide the cost of starting the loop again.
_CHUNK_TURNS = 16_384


def array_data(array: str) -> str:
    return f"RC_DATA({array}, {object.__basicsize__})"


class StepWriter(LaunchWriter):
    _stops_written = _callouts_written = 0
    clocks: dict[int, int] | None = None  # for `profile`: the number of each step's, by its id

    def steps(self, steps: Steps, in_loop: bool = False) -> None:
        for step in steps:
            self.code.mention(step.location)
            clock = self.clocks.get(id(step)) if self.clocks and self._is_call(step) else None
            if clock is not None:
                self.code.line(f"RC_START_CLOCK({clock});")
            match step:
                case Launch():
                    self.launch(step)
                case Product():
                    self.product(step)
                case Attend():
                    self.code.line(attention.call(step, self.needs, self.size, self._pointer))
                case Assign():
                    self.assign(step)
                case Callout():
                    self._callout(step)
                case Stop():
                    self._stop(step)
                case Allocate():
                    self._allocate(step)
                case Swap(a, b):
                    for names in (self.names, self.rooms) if a in self.rooms else (self.names,):
                        self.code.line(f"RC_SWAP({names[a]}, {names[b]});")
                case Branch():
                    self._branch(step, in_loop)
                case Repeat():
                    self._repeat(step, in_loop)
            if clock is not None:
                self.code.line(f"RC_STOP_CLOCK({clock});")
            if in_loop and self._is_call(step):
                self.code.line(f"fuel -= {self.size(self.work(step))};")

    def _is_call(self, step: object) -> bool:
        return isinstance(step, Product | Attend) or (
            isinstance(step, Launch) and step.kernel in self.kernels
        )

    def _report(self, slot: int, element: str, value: str) -> None:
        place = f"(i64 *){array_data('arrays->detail')} + {slot}"
        self.code.line(f"*({element} *)({place}) = {value};")

    def _stop(self, step: Stop) -> None:
        self._stops_written += 1
        with self.code.block(f"if (RC_UNLIKELY(!{self.scalar(step.holds)}))" if step.holds else ""):
            for slot, buffer in enumerate([step.detail, *step.more]):
                if buffer:
                    self._report(slot, stored_type(buffer.dtype), self.scalar(buffer))
            self.code.line(f"RC_FAIL({self._stops_written});")

    def _callout(self, step: Callout) -> None:
        numbers = [f"(i64){self.names[place.buffer]}" for place in step.places]
        for slot, number in enumerate([*numbers, *map(self.leaf, step.variables)]):
            self._report(slot, "i64", number)
        call = f"given->callback(given->caller, {~self._callouts_written})"
        self.code.line(f"if (!{call}) RC_FAIL(RC_PYTHON_RAISED);")
        self._callouts_written += 1

    def _allocate(self, step: Allocate) -> None:
        code, buffer, name = self.code, step.buffer, self.names[step.buffer]
        if buffer in self.rooms:
            size = as_checked_c(step.size * buffer.dtype.itemsize, self.leaf)
            code.line(f"RC_RESERVE({name}, {self.rooms[buffer]}, {size});")
        for position, place in interface.late_outputs(self.program).items():
            if place.buffer is buffer:
                for slot, variable in enumerate(interface.layout_variables(place)):
                    self._report(slot, "i64", self.leaf(variable))
                array = self.namer.fresh(f"{name}_array")
                code.line(f"void *{array} = given->callback(given->caller, {position});")
                code.line(f"if (!{array}) RC_FAIL(RC_PYTHON_RAISED);")
                code.line(f"{name} = {array_data(array)};")

    def _branch(self, step: Branch, in_loop: bool) -> None:
        with self.code.block(f"if ({self.scalar(step.condition)})"):
            self.steps(step.if_true, in_loop)
        if step.if_false:
            with self.code.block("else"):
                self.steps(step.if_false, in_loop)

    def _repeat(self, step: Repeat, in_loop: bool) -> None:
        code, index, start = self.code, self.names[step.index], self.size(step.start)
        stop = self.size(GREATEST if step.stop is None else step.stop)
        if not (stop.isidentifier() or stop.isdecimal()):
            code.line(f"const i64 {(name := self.namer.fresh(f'{index}_stop'))} = {stop};")
            stop = name
        test = "" if step.stop is None else f" {index} < {stop}"
        heading, cost = f"for ({index} = {start};{test};", _scalar_cost(step.body)
        if any(isinstance(x, Repeat) or self._is_call(x) for x in all_steps(step.body)):
            with code.block(f"{heading} {index}++)"):
                code.line(f"RC_POLL({cost});")
                self._turn(step)
        elif step.stop is not None and (turns := bounds(step.stop - step.start)[1]) <= _CHUNK_TURNS:
            with code.block(f"{heading} {index}++)"):
                self._turn(step)
            if in_loop:
                code.line(f"fuel -= {max(turns, 0) * cost};")
        else:  # a poll in each turn would cost a register and a branch
            first, last = (self.namer.fresh(f"{index}_{end}") for end in ("first", "last"))
            with code.block(f"{heading})"):
                end = f"rc_chunk_end({index}, {stop}, {_CHUNK_TURNS})"
                code.line(f"const i64 {first} = {index}, {last} = {end};")
                with code.block(f"for (; {index} < {last}; {index}++)"):
                    self._turn(step)
                code.line(f"RC_POLL(({index} - {first}) * {cost});")
                if step.goes_on:
                    code.line(f"if ({index} < {last}) break;")

    def _turn(self, step: Repeat) -> None:
        self.steps(step.body, in_loop=True)
        if step.goes_on:
            self.code.line(f"if (!{self.scalar(step.goes_on)}) break;")


def _scalar_cost(steps: Steps) -> int:
    """About how many instructions one turn takes, without the loops and kernels in it."""
    total = 1
    for step in all_steps(steps):
        if isinstance(step, Assign):
            total += len(walk([step.value]))
        else:
            total += len(step.kernel.body) if isinstance(step, Launch) else 1
    return total
