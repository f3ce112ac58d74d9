"""Makes a failing program smaller, by edits to its syntax tree that keep it well typed."""

import ast
import copy
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from conformance.fuzz.control.calls import comparable
from conformance.fuzz.program import Finding, Program

# Every candidate is a compilation, so an unbounded search could take an hour.
SECONDS = 30


def reduce(
    check: Callable[[Program], Finding], program: Program, finding: Finding, max_lines: int
) -> tuple[Program, Finding]:
    deadline, position, is_stuck = time.monotonic() + SECONDS, 0, True
    while True:
        for number, candidate in enumerate(_smaller(program)):
            if time.monotonic() > deadline:
                return program, finding
            if number < position or not _is_sound(candidate, max_lines):
                continue
            if _symptom(found := check(candidate)) == _symptom(finding):
                program, finding, position, is_stuck = candidate, found, number, False
                break
        else:
            if is_stuck:
                return program, finding
            position, is_stuck = 0, True


def _symptom(finding: Finding) -> tuple[object, ...]:
    return finding.stage, finding.verdict.outcome


def _is_sound(program: Program, max_lines: int) -> bool:
    try:
        return len(comparable(program.source, program.calls, max_lines)) == len(program.calls)
    except SyntaxError:  # a jump has lost its loop
        return False


def _smaller(program: Program) -> Iterator[Program]:
    calls = program.calls
    for i in reversed(range(len(calls) if len(calls) > 1 else 0)):
        yield replace(program, calls=calls[:i] + calls[i + 1 :])
    head, start, rest = program.source.partition("def program(")
    for function in _edits(ast.parse(start + rest).body[0]):
        yield replace(program, source=f"{head}{ast.unparse(function)}\n")


def _edits(node: ast.AST) -> Iterator[ast.AST]:
    """Copies of `node` with one part cut down, the large parts first."""
    fields = list(ast.iter_fields(node))
    for name, block in fields:
        if name in ("body", "orelse") and isinstance(block, list):
            for i, statement in reversed(list(enumerate(block))):
                for kept in _remains(statement):
                    shorter = block[:i] + kept + block[i + 1 :]
                    if shorter or name == "orelse":
                        yield _with(node, name, shorter)
    if isinstance(node, ast.FunctionDef) and node.name == "program":
        yield from _without_a_result(node)
    for name, child in fields:
        if isinstance(child, ast.AST):
            for edited in (*_operands(child), *_edits(child)):
                yield _with(node, name, edited)
        elif isinstance(child, list):
            for i, item in enumerate(child):
                for edited in (
                    (*_operands(item), *_edits(item)) if isinstance(item, ast.AST) else ()
                ):
                    yield _with(node, name, [*child[:i], edited, *child[i + 1 :]])


def _remains(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, ast.If | ast.For | ast.While):
        return [[], statement.body, *[statement.orelse] * bool(statement.orelse)]
    if isinstance(statement, ast.Assign):
        target = ast.unparse(statement.targets[0])
        # A number's name gives its type, and a constant frees the variables that it was made of.
        if re.fullmatch(r"[si]\d+", target):
            constant = f"{target} = {'T(1)' if target[0] == 's' else 1}"
            if constant != ast.unparse(statement):
                return [[], ast.parse(constant).body]
    # Without its last return, a function would give None on some runs only.
    return [] if isinstance(statement, ast.Return) else [[]]


def _without_a_result(function: ast.FunctionDef) -> Iterator[ast.AST]:
    last = function.body[-1]
    if isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple):
        results = last.value.elts
        for i in range(len(results)):
            fewer = _with(last.value, "elts", results[:i] + results[i + 1 :])
            text = ast.unparse(function).replace(ast.unparse(last), f"return {ast.unparse(fewer)}")
            yield ast.parse(text).body[0]


def _operands(node: ast.AST) -> list[ast.expr]:
    """The parts that have the type of the whole. A bare name might make an alias of a new array."""
    match node:
        case ast.IfExp():
            return [node.body, node.orelse]
        case ast.BoolOp():
            return node.values
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Mod(), left=left, right=right):
            is_number = re.fullmatch(r"[si]\d+", ast.unparse(right))
            return [left if isinstance(left, ast.BinOp | ast.Call) else _copied(left)] + (
                [right] if is_number else []
            )
        case ast.Subscript(slice=ast.Compare(), ctx=ast.Load()):
            return [_copied(node.value)]
        case ast.Call(func=ast.Attribute(attr="cumsum"), args=[array]):
            return [_copied(array)]
        case ast.Call(func=ast.Attribute(attr="sum" | "max"), args=[]):
            return [ast.parse("T(1)", mode="eval").body]
    return []


def _copied(value: ast.expr) -> ast.expr:
    """Unlike `.copy()`, this takes Python's numbers too."""
    return ast.UnaryOp(ast.UAdd(), value)


def _with(node: ast.AST, name: str, value: object) -> ast.AST:
    changed = copy.copy(node)
    setattr(changed, name, value)
    return changed
