"""`for` and `while`: a short one is unrolled, and so is one that cannot stay a loop."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from refcomp.capture.branches import branch
from refcomp.capture.flow import ONWARD, RESULT, Action, Branching, Flow, Jump, Turn
from refcomp.capture.liveness import assigned_in, hands_on_names
from refcomp.capture.loops import Rolling
from refcomp.capture.objects import ANYTHING, Handle
from refcomp.capture.sequences import Counted, as_counted, counted_call
from refcomp.capture.state import State
from refcomp.capture.strategy import Retrace
from refcomp.errors import RefcompError
from refcomp.ir.types import Kind
from refcomp.numpy_api.integers import compare
from refcomp.numpy_api.recorder import TooLong, Unreachable
from refcomp.numpy_api.traced import Condition, Disagreement, Traced, integer, size_of
from refcomp.shapes.affine import Size, is_backed
from refcomp.shapes.environment import Relation

# Unrolled turns fuse with each other, and cost compile time: 400 operations take about 0.2 s.
MAX_UNROLLED_TURNS, MAX_UNROLLED_NODES = 32, 400
# Up to here, a loop in which Python ints grow fast is unrolled, so that they need not fit 64 bits.
_MAX_EXACT_TURNS = 256
_MAX_UNSURE_TURNS = 128  # each unrolled turn after a possible `break` is a branch
_MAX_PEELED = 2
_MAX_PERIOD = 6


class _MayOverflow(RefcompError):
    pass


class PythonLoop:
    def __init__(self, frame: Branching, node: ast.For | ast.While) -> None:
        self.frame, self.node, self.tracer = frame, node, frame.tracer
        self.recorder, self.strategy = frame.tracer.recorder, frame.tracer.strategy
        self.values, self.live = frame.scope.values, frame.live.before_turn[node]
        self.items: Any = None
        self.counted: Counted | None = None
        self.is_unrolling = False
        self.jumps: set[Jump] = set()  # the ways in which it may end, once it stays a loop

    def run(self) -> Flow:
        frame, node = self.frame, self.node
        if isinstance(node, ast.For):
            self.items = self._iterable(node.iter)
            self.counted = as_counted(self.recorder, self.items)
            frame.at(node)
        frame.turns.append(Turn(node))
        try:
            flow = self._turns()
        finally:
            frame.turns.pop()
        after = frame.live.after[node]

        def finish() -> Flow:
            ways = flow.jumps - {Jump.RETURN}
            if not node.orelse or Jump.BREAK not in ways or len(ways) == 1:
                return ONWARD if Jump.BREAK in ways else frame.run(node.orelse)
            ran_out = self._compare(flow.code, "<", int(Jump.BREAK))
            return frame.fork(ran_out, lambda: frame.run(node.orelse), lambda: ONWARD, after)

        return frame.split(flow, Jump.BREAK, finish, after)

    def _compare(self, left: Size, sign: str, right: Size) -> bool | Condition:
        return compare(self.recorder, Relation(left, sign, right))

    def _iterable(self, node: ast.expr) -> Any:
        frame = self.frame
        if not isinstance(node, ast.Call) or any(isinstance(x, ast.Starred) for x in node.args):
            return frame.evaluate(node)
        function = frame.evaluate(node.func)
        target = function._target if isinstance(function, Handle) else None
        if not any(target is each for each in (range, reversed, enumerate, zip)):
            return frame.call(node, function)
        args, kwargs = [self._iterable(x) for x in node.args], frame.keywords(node)
        frame.at(node)
        counted = counted_call(self.recorder, target, args, kwargs)
        return counted or self.tracer.call(function, tuple(args), kwargs)

    def _turns(self) -> Flow:
        node, strategy = self.node, self.strategy
        length = self.counted.length if self.counted else None
        must_stay = node in strategy.unending or (length is not None and not is_backed(length))
        can_stay = (self.counted or isinstance(node, ast.While)) and self.recorder.takes_variables
        if not must_stay and (not can_stay or strategy.unrolls_all or node in strategy.unrolled):
            return self._unrolled(is_trial=False)
        if not must_stay and self._looks_short(length):
            return self._unrolled(is_trial=True)
        self.tracer.has_optional_loops |= not must_stay
        inner = len(self.tracer.loops_met)
        try:
            return self._rolled_exactly(length)
        except RefcompError as error:
            if must_stay or isinstance(error, TooLong):
                raise
            error.location = error.location or self.tracer.location_of(error)
            for each in self.tracer.loops_met[inner:]:  # this loop may have been their obstacle
                strategy.unrolled.pop(each, None)
            strategy.unrolled[node] = error
            raise Retrace from None

    def _looks_short(self, length: Size | None) -> bool:
        if self.node in self.strategy.never_short:
            return False
        if isinstance(length, int):
            return length <= (2 if self.node in self.strategy.rolled else MAX_UNROLLED_TURNS)
        if not isinstance(self.node, ast.While) or self.node in self.strategy.rolled:
            return False
        names = [x.id for x in ast.walk(self.node.test) if isinstance(x, ast.Name)]
        return bool(names) and not any(isinstance(self.values.get(n), Traced) for n in names)

    def _one(self, item: Callable[[], Any], then: Action = lambda: ONWARD) -> Flow:
        """One turn and, unless that leaves the loop, `then`."""
        frame, node = self.frame, self.node

        def body() -> Flow:
            flow = frame.run(node.body)
            frame.at(node)
            return frame.split(flow, Jump.CONTINUE, then, self.live)

        frame.at(node)
        if isinstance(node, ast.For):
            frame.assign(node.target, item())
            return body()
        if not isinstance(test := frame.test(node.test), bool) and self.is_unrolling:
            self._stop_unrolling()
        return frame.fork(test, body, lambda: frame.leave(Jump.RAN_OUT), self.live)

    def _unrolled(self, is_trial: bool) -> Flow:
        """A trial ends as soon as the loop proves long, and tracing starts again."""
        recorder, node, flow = self.recorder, self.node, ONWARD
        self.is_unrolling = True
        self.tracer.loops_met.append(node)
        start, guards = recorder.count, self.tracer.outside.guards
        items = iter(self.items) if isinstance(node, ast.For) else itertools.count()
        length = self.counted.length if self.counted and is_trial else 0
        sharded_uses = self.tracer.sharded_uses
        for turn in itertools.count(1):
            before, guarded = len(recorder.nodes), len(guards)
            if (
                item := next(items, ANYTHING) if flow == ONWARD else self._unseen_next(items)
            ) is ANYTHING:
                break
            one = functools.partial(self._one, lambda: item)
            flow = self.frame.split(flow, Jump.NONE, one, self.live)
            if is_trial and self.tracer.sharded_uses > sharded_uses:
                self.strategy.never_short.add(node)
                raise Retrace
            if Jump.NONE not in flow.jumps:
                break
            if is_trial and length not in (1, 2):
                assert isinstance(length, int)
                nodes = (recorder.count - start) * max(length / turn, 1)
                has_blocks = any(each.op.subgraphs for each in recorder.nodes[before:])
                # If each turn adds a guard, their number depends on an argument.
                is_guarded = isinstance(node, ast.While) and turn > 1 and len(guards) > guarded
                if (
                    nodes > MAX_UNROLLED_NODES
                    or turn > MAX_UNROLLED_TURNS
                    or has_blocks
                    or is_guarded
                ):
                    self._stop_unrolling()
            elif isinstance(self.strategy.unrolled.get(node), _MayOverflow) and (
                flow != ONWARD or turn > _MAX_EXACT_TURNS
            ):
                self._stop_unrolling()
            elif flow != ONWARD and turn > _MAX_UNSURE_TURNS and isinstance(node, ast.While):
                self._stop_unrolling()
            elif flow != ONWARD and turn > _MAX_UNSURE_TURNS:
                raise TooLong(
                    f"This unrolled loop may end early, and has over {_MAX_UNSURE_TURNS} turns.",
                    "Loop over a range or an array.",
                )
        return flow

    def _stop_unrolling(self) -> None:
        node, strategy = self.node, self.strategy
        self.recorder.require_dynamic()
        if node in strategy.unrolled and not isinstance(strategy.unrolled[node], _MayOverflow):
            raise strategy.unrolled[node]
        was_forced = strategy.unrolled.pop(node, None) or strategy.unrolls_all
        (strategy.unending if was_forced else strategy.rolled).add(node)
        raise Retrace

    def _unseen_next(self, items: Iterator[Any]) -> Any:
        """The next item is taken though the loop may be over, which must not show."""
        if isinstance(self.items, list | tuple | range | dict | Counted | Traced):
            return next(items, ANYTHING)
        state, position = State(self.tracer, [self.frame.scope]), len(self.recorder.nodes)
        item = next(items, ANYTHING)
        has_effects = any(node.op.has_effect for node in self.recorder.nodes[position:])
        if state.leave() or has_effects or isinstance(self.items, types.GeneratorType):
            raise RefcompError(
                "A loop over a generator, or over an iterator that has effects, cannot be left on "
                "a condition that depends on array values.",
                "Make a list of it first.",
            )
        if items is self.items:
            state.hide_iterators()
        return item

    def _rolled_exactly(self, length: Size | None) -> Flow:
        recorder = self.recorder
        earlier, recorder.has_large_integers = recorder.has_large_integers, False
        flow = self._rolled(0, _MAX_PEELED)
        is_short = length <= _MAX_EXACT_TURNS if isinstance(length, int) else length is None
        if recorder.has_large_integers and is_short and self.node not in self.strategy.unending:
            raise _MayOverflow("Python ints that this loop computes may not fit in 64 bits.")
        recorder.has_large_integers |= earlier
        return flow

    def _rolled(self, done: int, peels: int) -> Flow:
        """The turns after the first `done`. If those differ from the later ones, one more is."""
        self.frame.forget_dead(ONWARD.jumps, self.live)
        try:
            with contextlib.suppress(Disagreement):
                if swapped := self._swapped(done):
                    return self._rolled_by_periods(done, *swapped)
            return self._roll(self._rolling(done, 1, can_peel=peels > 0))
        except Disagreement:
            if not peels:
                raise
        counted = self.counted
        item = functools.partial(counted.nth, done) if counted else lambda: None
        first = functools.partial(self._one, item, lambda: self._rolled(done + 1, peels - 1))
        is_due = self._compare(counted.length, ">", done) if counted else True
        return self.frame.fork(is_due, first, lambda: ONWARD, self.live)

    def _rolling(self, done: int, period: int, can_peel: bool = False) -> Rolling:
        """Each of its turns is `period` of the loop's."""
        frame, counted, node = self.frame, self.counted, self.node
        self.jumps = {Jump.NONE} if counted else set()
        start, stop = (counted.start + done, counted.stop) if counted else (0, None)

        def turns(k: Size, left: int) -> Flow:
            def then() -> Flow:
                is_due = True if stop is None else self._compare(k + 1, "<", stop)
                rest = functools.partial(turns, k + 1, left - 1)
                return frame.fork(is_due, rest, lambda: frame.leave(Jump.RAN_OUT), self.live)

            item = functools.partial(counted.item, k) if counted else lambda: None
            return self._one(item, then) if left > 1 else self._one(item)

        def turn(index: Size) -> bool | Condition:
            self.values[RESULT] = ANYTHING
            flow = turns(index if period == 1 else start + index * period, period)
            self.jumps |= flow.jumps - {Jump.NONE}
            frame.forget_dead(flow.jumps, self.live)
            self.values[self._hidden("jump")] = integer(self.recorder, flow.code)
            return Jump.NONE in flow.jumps and self._compare(flow.code, "==", 0)

        self.values[self._hidden("jump")] = 0
        names = [*map(frame.mangled, sorted(assigned_in(node) & self.live)), self._hidden("jump")]
        target = node.target if isinstance(node, ast.For) else None
        is_named = isinstance(target, ast.Name) and period == 1
        ends = (start, stop)
        if period > 1:
            ends = (0, None if stop is None else (stop - start + period - 1) // period)
        return Rolling(
            self.tracer,
            [frame.scope],
            *ends,
            turn,
            getattr(target, "id", "") if is_named else "turn",
            [(id(self.values), name) for name in names],
            can_peel,
        )

    def _hidden(self, what: str) -> str:
        return f"<{what} of the loop at {self.node.lineno}:{self.node.col_offset}>"

    def _roll(self, rolling: Rolling) -> Flow:
        rolling.run()
        code, self.values[self._hidden("jump")] = self.values[self._hidden("jump")], ANYTHING
        if not self.jumps:
            raise Unreachable
        return (
            Flow(frozenset(self.jumps), size_of(code))
            if len(self.jumps) > 1
            else Flow.of(*self.jumps)
        )

    def _swapped(self, done: int) -> tuple[list[str], int] | None:
        """The variables among which a turn passes arrays round, and the period of that."""
        names = [
            name
            for name in sorted(assigned_in(self.node) & self.live)
            if isinstance(x := self.values.get(name), Traced) and x.kind is Kind.ARRAY
        ]
        if len(names) < 2 or not hands_on_names(self.node):
            return None
        self.frame.turns[-1] = Turn(self.node, pinned=frozenset(names))
        try:
            changes = self._rolling(done, 1).first_changes()
        finally:
            self.frame.turns[-1] = Turn(self.node)
        moved = {n: changes[id(self.values), n] for n in names if (id(self.values), n) in changes}
        holders = {id(self.values[name]): name for name in moved}
        giver = {name: holders[id(x)] for name, x in moved.items() if id(x) in holders}
        current = dict(giver)
        for period in (
            range(2, _MAX_PERIOD + 1) if giver and set(giver.values()) == set(giver) else ()
        ):
            current = {name: giver[source] for name, source in current.items()}
            if all(name == source for name, source in current.items()):
                return list(giver), period
        return None

    def _rolled_by_periods(self, done: int, names: list[str], period: int) -> Flow:
        """After a period each array is back, so only the way out has to say where they are."""
        values, slot = self.values, self._hidden("arrangement")
        arrangements = [[values[name] for name in names]]
        ours = {id(x) for x in arrangements[0]} | {id(ANYTHING)}

        def on_leaving() -> None:
            now = [values[name] for name in names]
            if not ours.issuperset(map(id, now)):
                raise Disagreement("")
            known = [list(map(id, each)) for each in arrangements]
            arrangements.extend([now] * (list(map(id, now)) not in known))
            values[slot] = [*known, list(map(id, now))].index(list(map(id, now)))

        def arranged(which: Size, k: int) -> None:
            def this() -> None:
                values.update(zip(names, arrangements[k]))

            is_it = k == 0 or self._compare(which, "==", k)
            branch(self.tracer, [self.frame.scope], is_it, this, lambda: arranged(which, k - 1))

        values[slot] = 0
        self.frame.turns[-1] = Turn(self.node, on_leaving, frozenset(names))
        try:
            rolling = self._rolling(done, period)
            rolling.fixed = [(id(values), name) for name in names]
            flow = self._roll(rolling)
        finally:
            self.frame.turns[-1] = Turn(self.node)
        which, values[slot] = values[slot], ANYTHING
        arranged(size_of(which), len(arrangements) - 1)
        return flow
