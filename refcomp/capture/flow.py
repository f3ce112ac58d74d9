"""Python's `if`, `while` and `for`, and the jumps out of them, on values known now or at run time.

A jump that may or may not have happened is an integer, which is joined like any other. The
statements after it run in a branch on that integer.
"""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from refcomp.capture.branches import branch
from refcomp.capture.expressions import Expressions
from refcomp.capture.liveness import Liveness, Names, liveness
from refcomp.capture.objects import ANYTHING
from refcomp.capture.syntax import FunctionNode
from refcomp.numpy_api.integers import compare
from refcomp.numpy_api.traced import Condition, integer, size_of
from refcomp.shapes.affine import Size
from refcomp.shapes.environment import Relation

RESULT = "<returned value>"  # among the variables, so that it is joined like one


class Jump(enum.IntEnum):
    NONE = 0
    CONTINUE = 1
    RAN_OUT = 2  # the test of a `while` has failed
    BREAK = 3
    RETURN = 4


@dataclass(frozen=True)
class Flow:
    """How a statement ended: in one of the ways of `jumps`, which `code` says at run time."""

    jumps: frozenset[Jump]
    code: Size

    @staticmethod
    def of(jump: Jump) -> Flow:
        return Flow(frozenset([jump]), int(jump))


ONWARD = Flow.of(Jump.NONE)
Action = Callable[[], Flow]


@dataclass
class Turn:
    """Of the innermost loop that is being traced."""

    node: ast.For | ast.While
    on_leaving: Callable[[], None] | None = None
    pinned: Names = frozenset()  # variables that `on_leaving` takes care of


@dataclass
class Branching(Expressions):
    function: FunctionNode | None = None
    turns: list[Turn] = field(default_factory=list)

    @property
    def live(self) -> Liveness:
        assert self.function
        return liveness(self.function)

    def execute(self, node: ast.stmt) -> Flow:
        raise NotImplementedError

    def run(self, statements: list[ast.stmt]) -> Flow:
        flow = ONWARD
        for position, node in enumerate(statements):
            if Jump.NONE not in flow.jumps:
                break
            if flow != ONWARD:
                rest = statements[position:]
                return self.unless_jumped(flow, lambda: self.run(rest), rest[-1])  # noqa: B023
            self.at(node)
            self.tracer.count_step()
            if not isinstance(node, ast.If):
                flow = self.execute(node)
            elif isinstance(test := self.test(node.test), bool):
                flow = self.run(node.body if test else node.orelse)
            else:
                sides, rest = [node.body, node.orelse], statements[position + 1 :]
                if any(map(_always_jumps, sides)):  # the rest runs only after the other side
                    sides = [side if _always_jumps(side) else side + rest for side in sides]
                    return self.run_either(test, sides, statements[-1])
                flow = self.run_either(test, sides, node)
        return flow

    def run_either(self, test: Condition, sides: list[list[ast.stmt]], last: ast.stmt) -> Flow:
        true, false = sides
        return self.fork(
            test, lambda: self.run(true), lambda: self.run(false), self.live.after[last]
        )

    def fork(self, test: bool | Condition, if_true: Action, if_false: Action, live: Names) -> Flow:
        """A branch between statements. `live` are the variables needed if neither jumps."""
        if isinstance(test, bool):
            return if_true() if test else if_false()
        jumps: set[Jump] = set()

        def side(action: Action) -> object:
            flow = action()
            jumps.update(flow.jumps)
            self.forget_dead(flow.jumps, live)
            self.tracer.is_returning = flow.jumps == {Jump.RETURN}
            return integer(self.tracer.recorder, flow.code)

        code = branch(
            self.tracer, [self.scope], test, lambda: side(if_true), lambda: side(if_false)
        )
        return Flow(frozenset(jumps), size_of(code))

    def split(self, flow: Flow, limit: Jump, upto: Action, live: Names) -> Flow:
        """Go on with `upto` if the jump was none beyond `limit`, or else keep to that jump."""
        beyond = frozenset(jump for jump in flow.jumps if jump > limit)
        if not beyond or beyond == flow.jumps:
            return flow if beyond else upto()
        kept = Flow(beyond, flow.code) if len(beyond) > 1 else Flow.of(*beyond)
        test = compare(self.tracer.recorder, Relation(flow.code, "<=", int(limit)))

        def going_on() -> Flow:
            self.scope.values[RESULT] = ANYTHING
            return upto()

        return self.fork(test, going_on, lambda: kept, live)

    def unless_jumped(self, flow: Flow, action: Action, last: ast.stmt) -> Flow:
        return self.split(flow, Jump.NONE, action, self.live.after[last])

    def leave(self, jump: Jump) -> Flow:
        if on_leaving := self.turns[-1].on_leaving:
            on_leaving()
        return Flow.of(jump)

    def forget_dead(self, jumps: frozenset[Jump], live: Names) -> None:
        needed = set(self.live.always | (live if Jump.NONE in jumps else frozenset()))
        if Jump.CONTINUE in jumps:
            needed |= self.live.before_turn[self.turns[-1].node]
        if Jump.BREAK in jumps:
            needed |= self.live.after[self.turns[-1].node] - self.turns[-1].pinned
        if Jump.RAN_OUT in jumps:
            needed |= self.live.if_run_out[self.turns[-1].node] - self.turns[-1].pinned
        for name in self.scope.names.difference(map(self.mangled, needed)):
            self.scope.values[name] = ANYTHING


def _always_jumps(statements: list[ast.stmt]) -> bool:
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue)
