"""`rc.cond`, the loops and `rc.check` while tracing. They build what Python's own statements do."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from refcomp import control_flow
from refcomp.capture.branches import branch
from refcomp.capture.collectives import with_wholes
from refcomp.capture.forms import Clash
from refcomp.capture.loops import Rolling
from refcomp.capture.objects import throw
from refcomp.capture.parts import children_of, in_order_of, rebuilt
from refcomp.capture.scopes import Scope
from refcomp.capture.widening import Widening
from refcomp.ir.types import Kind
from refcomp.numpy_api import messages
from refcomp.numpy_api.python_scalars import truth
from refcomp.numpy_api.traced import (
    Condition,
    Disagreement,
    Traced,
    concrete,
    integer,
    new,
    size_of,
)
from refcomp.shapes.affine import Size

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_CARRY = "<carry>"


class Carry:
    """A loop's carry, as the one variable of a scope."""

    def __init__(self, tracer: Tracer, first: Any, *others: Any) -> None:
        self.tracer, self.location = tracer, tracer.line
        if tracer.differentiating:  # where no turn gives a sharded array
            first = with_wholes(tracer, first)
        self.scope = Scope(frozenset([_CARRY]), frozenset(), None, None, {_CARRY: first})  # type: ignore[arg-type]
        self.roots = [self.scope, *others]

    @property
    def value(self) -> Any:
        return self.scope.load(_CARRY)

    def assign(self, given: Any) -> None:
        given = in_order_of(self.tracer, given, self.value)
        widening = Widening(self.tracer, keeps_sizes=True)
        form = widening.of(*map(widening.outside.expanded, (self.value, given)))
        if isinstance(form, Clash):
            raise Disagreement(
                f"The carry{form.path} is {form.first} before the loop ({self.location}), but "
                f"{form.second} after a turn ({self.tracer.line}).",
                "The body must return the structure, dtypes and shapes that it is given.",
                self.location,
            )
        self.scope.values[_CARRY] = given

    def repeat(self, start: Size, stop: Size | None, turn: Callable[[Size], Any], name: str) -> Any:
        with self._held():
            Rolling(
                self.tracer, self.roots, start, stop, turn, name, [(id(self.scope.values), _CARRY)]
            ).run()
        return _detached(self.tracer, self.value)

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        self.tracer.held.append(self.roots)
        try:
            yield
        finally:
            self.tracer.held.pop()


def cond(tracer: Tracer, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    given = control_flow.as_tuple(operands, "operands")
    results: list[Any] = []

    def side(fn: Any) -> Any:
        results.append(tracer.call(fn, given, {}))
        return in_order_of(tracer, results[-1], results[0])

    sides = (functools.partial(side, fn) for fn in (true_fn, false_fn))
    return _detached(tracer, branch(tracer, [true_fn, false_fn, given], truth(pred), *sides))


def _detached(tracer: Tracer, x: Any) -> Any:
    """The tree with a copy of each array that is perhaps some row of an argument."""
    if isinstance(x, Traced):
        is_loose = x.kind is Kind.ARRAY and getattr(x.storage, "is_loose", False)
        return new(x.term) if is_loose else x
    if not (found := tracer.outside.origin(x) is None and children_of(tracer, x)):
        return x
    children = {key: _detached(tracer, child) for key, child in found[1].items()}
    is_same = all(child is found[1][key] for key, child in children.items())
    return x if is_same else rebuilt(tracer, found[0], children)


def while_loop(tracer: Tracer, cond_fn: Any, body_fn: Any, carry: Any) -> Any:
    state = Carry(tracer, control_flow.as_tuple(carry, "carry"), cond_fn, body_fn)

    def body() -> bool:
        state.assign(control_flow.next_carry(tracer.call(body_fn, state.value, {}), state.value))
        return True

    def turn(index: Size) -> bool | Condition:
        test = truth(tracer.call(cond_fn, state.value, {}))
        return truth(branch(tracer, state.roots, test, body, lambda: False))

    return state.repeat(0, None, turn, "turn")


def fori_loop(tracer: Tracer, lower: Any, upper: Any, body_fn: Any, carry: Any) -> Any:
    state = Carry(tracer, control_flow.as_tuple(carry, "carry"), body_fn)
    start, stop = size_of(lower), size_of(upper)

    def turn(index: Size) -> bool:
        given = tracer.call(body_fn, (integer(tracer.recorder, index), *state.value), {})
        state.assign(control_flow.next_carry(given, state.value))
        return True

    is_empty = isinstance(length := stop - start, int) and length <= 0
    return state.value if is_empty else state.repeat(start, stop, turn, "i")


def check(tracer: Tracer, condition: Any, message: Any = "") -> None:
    error = AssertionError(concrete(message) or control_flow.CHECK_FAILED)
    messages.with_numbers(error, tracer.recorder.deferred or [])
    branch(tracer, [], truth(condition), lambda: None, functools.partial(throw, error))
