"""A loop that stays a loop: its body is traced until the forms of what it carries are settled."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from refcomp.capture.branches import VALUE, Block, name_of, require_joinable, trace_block
from refcomp.capture.crossing import Crossing, Forms
from refcomp.capture.forms import (
    NOTHING,
    Clash,
    Copied,
    Describer,
    Form,
    Hole,
    Integer,
    Number,
    Optional,
    Same,
    Tree,
    Viewed,
    as_number,
)
from refcomp.capture.state import Slot, Slots, State
from refcomp.capture.widening import Widening
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Value
from refcomp.ir.types import INT64, Kind, Type
from refcomp.numpy_api.recorder import Region
from refcomp.numpy_api.traced import Condition, Disagreement, StaleCopy, operand
from refcomp.shapes.affine import GREATEST, LEAST, Affine, Size
from refcomp.shapes.environment import Relation

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_MAX_PASSES = 24  # each settles at least one carry, and most loops need two
_MAX_TURNS = 2**62  # of a loop without an end: centuries of them


@dataclass
class Rolling:
    tracer: Tracer
    roots: Iterable[Any]
    start: Size
    stop: Size | None
    turn: Callable[[Size], bool | Condition]  # traces one, and says whether the loop goes on
    index_name: str = "turn"
    changing: Collection[Slot] = ()  # a head start: these are likely to be carried
    can_peel: bool = False
    fixed: Collection[Slot] = ()  # these must not be

    def run(self) -> None:
        """Record the loop, and leave the state as it is after it."""
        recorder, forms, mates = self.tracer.recorder, self._begin(), set[Any]()
        for _ in range(_MAX_PASSES):
            crossing = Crossing(self.tracer, forms, mates)
            first = crossing.flatten({slot: self.state[slot] for slot in forms})
            known, spoiled, count = len(mates), recorder.spoiled, recorder.count
            names = len(recorder.shapes.names)
            block, inputs = self._trace(crossing)
            widened = self._widened(forms, block)
            # What was taken for a constant is not one, if a later part of the turn writes to it.
            was_misled = (recorder.spoiled - spoiled - block.region.defined) & recorder.consulted
            if widened == _renumbered(self.tracer, forms) and not was_misled:
                outputs = self._outputs(crossing, block)
                if len(mates) == known:
                    return self._record(crossing, widened, block, first, inputs, outputs)
            recorder.ended |= block.region.defined
            forms, recorder.count = widened, count
            del recorder.shapes.names[names:]
        raise RefcompError(
            "What this loop carries from turn to turn does not settle.",
            "Give each variable its final type before the loop.",
        )

    def first_changes(self) -> Slots:
        """What one turn does to the state. Nothing is recorded."""
        block, _ = self._trace(Crossing(self.tracer, self._begin()))
        self.tracer.recorder.ended |= block.region.defined
        return block.changes

    def _begin(self) -> Forms:
        self.state, self.location = State(self.tracer, self.roots), self.tracer.recorder.location
        self.lines = dict(self.tracer.assigned), dict(self.tracer.assigned)
        opened = {slot: self._opened(self.state[slot], slot) for slot in self.changing}
        return {slot: form for slot, form in opened.items() if not isinstance(form, Same)}

    def _opened(self, x: Any, key: Any) -> Form:
        """With each number as a carry that may take any value of its type."""
        if type(x) is tuple and x:
            items = {k: self._opened(item, (key, k)) for k, item in enumerate(x)}
            return (
                Same(x) if all(isinstance(f, Same) for f in items.values()) else Tree(tuple, items)
            )
        if (number := as_number(self.tracer, x)) is None or number.kind is Kind.ARRAY:
            return Same(x)
        if number.kind is Kind.PYTHON and number.dtype == INT64:
            low = self.tracer.recorder.shapes.range_of(number.as_size())[0]
            return Integer(Hole(key, 0 if low >= 0 else LEAST, GREATEST))
        return Number(number.dtype, number.kind)

    def _trace(self, crossing: Crossing) -> tuple[Block, list[Value]]:
        recorder, region = self.tracer.recorder, Region(is_loop=True)
        last = _MAX_TURNS if self.stop is None else self.stop - 1
        variable = recorder.shapes.new_unbacked(self.start, last, self.index_name)
        carries, finish = crossing.instantiate(self._refuse)
        inputs = [Value(Type(INT64, (), Kind.PYTHON), variable=variable), *carries]
        region.define(*inputs)

        def run() -> Any:
            self.state.apply(finish())
            return self.turn(Affine.of(variable))

        return trace_block(self.tracer, self.state, region, run), inputs

    def _widened(self, forms: Forms, block: Block) -> Forms:
        tracer, state = self.tracer, self.state
        self.lines = self.lines[0], block.lines
        slots = [slot for slot in {**forms, **block.changes} if slot != VALUE]
        with tracer.recorder.inside(block.region):
            describer = Describer(tracer, block.region, state.objects)
            ends = {slot: describer.describe(block.at_end(state, slot)) for slot in slots}
        widening, widened = Widening(tracer, is_loop=True, inner=block.region.defined), {}
        for slot, end in ends.items():
            before = widening.outside.describe(state[slot])
            form = widening.of(forms.get(slot, before), end)
            if (
                form != before
                if slot in self.fixed
                else self.can_peel and _changes_type(widening, before, form)
            ):
                raise Disagreement("The caller has another way to trace this loop.")
            if slot in forms or form != before:
                widened[slot] = form
        require_joinable(state, widened, self._refuse, "loop whose length is decided at run time")
        return widened

    def _outputs(self, crossing: Crossing, block: Block) -> list[Value]:
        recorder = self.tracer.recorder
        before, recorder.stale = recorder.stale, block.stale
        try:
            with recorder.inside(block.region):
                goes_on = operand(recorder, block.changes.get(VALUE, False)).term.value
                carries = crossing.flatten({s: block.at_end(self.state, s) for s in crossing.forms})
        finally:
            recorder.stale = before
        if not (block.stale - before).isdisjoint(map(recorder.root, block.region.taken(carries))):
            raise StaleCopy("starts a loop that reads")
        return [goes_on, *carries]

    def _record(
        self,
        crossing: Crossing,
        forms: Forms,
        block: Block,
        first: list[Value],
        inputs: list[Value],
        outputs: list[Value],
    ) -> None:
        recorder = self.tracer.recorder
        taken = block.region.taken(outputs)
        body = recorder.close(block.region, "body", [*inputs, *taken], outputs)
        after = Crossing(self.tracer, forms, crossing.mates)
        if self.stop is None or recorder.shapes.proves(Relation(self.stop, ">", self.start)):
            after.narrow_to(crossing)
        results, finish = after.instantiate(self._refuse, crossing)
        recorder.add_node(ops.Loop(body, self.start, self.stop), [*first, *taken], results)
        recorder.stale |= block.stale
        self.state.apply(finish())

    def _refuse(self, slot: Slot, clash: Clash) -> RefcompError:
        first, second = (lines.get(slot, self.location) for lines in self.lines)
        return Disagreement(
            f"{name_of(self.state, slot)}{clash.path} is {clash.first} before the loop ({first}), "
            f"but {clash.second} after a turn ({second}).",
            "What a loop carries must keep its structure, dtype and shape: start with a value like "
            "the later ones.",
            self.location,
        )


def _renumbered(tracer: Tracer, forms: Forms) -> Forms:
    """The forms with their holes numbered as a widening numbers them."""
    again = Widening(tracer, is_loop=True)
    return {slot: again.of(form, form) for slot, form in forms.items()}


def _changes_type(widening: Widening, before: Form, after: Form) -> bool:
    if isinstance(before, Same) and before not in (after, NOTHING):
        before = widening.outside.expanded(before.value)
    if isinstance(before, Clash | Optional) or before == NOTHING or isinstance(after, Same):
        return False
    if isinstance(before, Tree) and isinstance(after, Tree):
        pairs = ((child, after.children[key]) for key, child in before.children.items())
        return any(_changes_type(widening, *pair) for pair in pairs)
    if isinstance(before, Viewed | Copied) and isinstance(after, Copied):
        return after.is_loose and not widening.as_copy(before).is_loose
    is_other_number = isinstance(before, Number) and before != after
    return is_other_number or not isinstance(after, type(before) | Optional)
