"""Which variables may still be read. Only those have to cross a branch or a loop."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from refcomp.capture.syntax import FunctionNode, own_nodes

Names = frozenset[str]
_DEFERRED = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp, ast.ClassDef, ast.ExceptHandler)


@dataclass
class Liveness:
    always: Names  # read by a nested function or an exception's handler, at any time
    after: dict[ast.stmt, Names] = field(default_factory=dict)
    before_turn: dict[ast.stmt, Names] = field(default_factory=dict)  # of a loop
    if_run_out: dict[ast.stmt, Names] = field(default_factory=dict)

    def block(self, statements: list[ast.stmt], live: Names, loop: ast.stmt | None) -> Names:
        """Those live before the statements, given those live after them."""
        for statement in reversed(statements):
            self.after[statement] = live
            live = self.statement(statement, live, loop)
        return live

    def statement(self, node: ast.stmt, live: Names, loop: ast.stmt | None) -> Names:
        match node:
            case ast.If(test, body, otherwise):
                return (
                    _read(test) | self.block(body, live, loop) | self.block(otherwise, live, loop)
                )
            case ast.For() | ast.While():
                return self.loop(node, live, loop)
            case ast.Break() | ast.Continue():
                assert loop
                return (self.after if isinstance(node, ast.Break) else self.before_turn)[loop]
            case ast.Return() | ast.Raise():
                return _read(node)
            case ast.Assign(targets):
                return live - _assigned(targets) | _read(node)
            case ast.With(items, body):
                return _read(*items) | self.block(body, live, loop)
            case ast.Try() | ast.Match():
                parts: list[Any]
                parts = node.cases if isinstance(node, ast.Match) else [node, *node.handlers]
                blocks = [part.body for part in parts]
                blocks += [node.orelse, node.finalbody] if isinstance(node, ast.Try) else []
                live |= _read(node)
                if loop:
                    live |= self.after[loop] | self.before_turn[loop]
                for block in blocks:
                    self.block(block, live, loop)
                return live
        return live | _read(node)

    def loop(self, node: ast.For | ast.While, live: Names, outer: ast.stmt | None) -> Names:
        leaving = self.if_run_out[node] = self.block(node.orelse, live, outer)
        if isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value:
            leaving = frozenset()
        found = leaving | (_read(node.test) if isinstance(node, ast.While) else _read(node.target))
        found |= self.before_turn.get(node, frozenset())  # or each outer loop would double the work
        for _ in range(2):  # the second time, with what the next turn reads
            self.before_turn[node] = found
            inside = self.block(node.body, found, node)
            found |= inside - (_assigned([node.target]) if isinstance(node, ast.For) else set())
            if found == self.before_turn[node]:
                break
        return found | (_read(node.iter) if isinstance(node, ast.For) else set())


def _read(*nodes: ast.AST) -> Names:
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return frozenset(found)


def _assigned(targets: Iterable[ast.expr]) -> set[str]:
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


@functools.lru_cache(4096)
def assigned_in(loop: ast.For | ast.While) -> Names:
    return frozenset(_assigned([loop]))  # type: ignore[list-item]


def hands_on_names(loop: ast.For | ast.While) -> bool:
    """Whether one variable is assigned another, as in `a, b = b, a`."""
    values = (node.value for node in ast.walk(loop) if isinstance(node, ast.Assign))
    return any(isinstance(x, ast.Name) for value in values for x in getattr(value, "elts", [value]))


@functools.lru_cache(1024)
def liveness(function: FunctionNode) -> Liveness:
    deferred: list[ast.AST] = [node for node in own_nodes(function) if isinstance(node, _DEFERRED)]
    deferred += [x for node in own_nodes(function) for x in getattr(node, "finalbody", ())]
    result = Liveness(_read(*deferred))
    if isinstance(function, ast.FunctionDef):
        result.block(function.body, frozenset(), None)
    return result
