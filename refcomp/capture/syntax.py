"""Finds a function's AST, and makes sure that it is the AST of the code that is running."""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import linecache
import re
import sys
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
# Decorators, a line, and the lines that seem to go on with it.
_STATEMENT = re.compile(r"(?:@.*\n(?:[ \t#)\]}].*\n)*)*.*\n(?:\n|[ \t#)\]}].*\n)*")
_FLAGS = __future__.annotations.compiler_flag


@dataclass(frozen=True)
class Definition:
    node: FunctionNode
    class_name: str  # of the enclosing class, for the mangling of __private names


def find_definition(function: types.FunctionType) -> Definition | None:
    """None if there is no source, or if the file has been edited since it was imported."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _find(code, code.co_filename, text) if text else None


@functools.lru_cache(1024)
def _find(code: types.CodeType, file: str, text: str) -> Definition | None:
    # Parsing takes 15 ms for a thousand lines, which is more than a small function's passes do.
    return _find_in(code, _excerpt(text, code.co_firstlineno)) or _find_in(code, text)


def _excerpt(text: str, line: int) -> str:
    """A guess at the imports and the statement around `line`, with the other lines blank."""
    kept, first = [], 1
    for statement in _STATEMENT.findall(text):
        count = statement.count("\n")
        is_wanted = first <= line < first + count or statement.startswith(("import ", "from "))
        kept.append(statement if is_wanted else "\n" * count)
        first += count
    return "".join(kept)


def _find_in(code: types.CodeType, text: str) -> Definition | None:
    try:
        tree = _parse(text)
    except (SyntaxError, ValueError):
        return None
    for statement in tree.body:
        if not _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            continue
        found = [d for d in _definitions(statement, "") if _could_be(d.node, code)]
        if found and any(code in _nested(c) for c in _compilations(statement, code, text)):
            return found[-1]  # of nested lambdas, the innermost that holds all the instructions
    return None


@functools.lru_cache(16)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    return min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])


def _definitions(node: ast.AST, class_name: str) -> Iterator[Definition]:
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield Definition(node, class_name)
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, node.name if isinstance(node, ast.ClassDef) else class_name)


def _could_be(node: FunctionNode, code: types.CodeType) -> bool:
    if (_first_line(node), getattr(node, "name", "<lambda>")) != (
        code.co_firstlineno,
        code.co_name,
    ):
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    # Several lambdas can share a line, so go by the columns of the instructions.
    start, end = (
        (node.body.lineno, node.body.col_offset),
        (node.body.end_lineno, node.body.end_col_offset),
    )
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c or d]
    inside = [span for span in spans if start <= span[0] and span[1] <= end]
    whole = ((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset))
    return bool(inside) and all(span in inside or span == whole for span in spans)


def _compilations(statement: ast.stmt, code: types.CodeType, text: str) -> Iterator[types.CodeType]:
    """The statement compiled in each way that might have given `code`."""
    tree = _parse(text)
    # A call on an imported name compiles differently, so the file's imports have a say. A
    # notebook compiles each statement by itself.
    imports = [s for s in tree.body if isinstance(s, ast.Import | ast.ImportFrom)]
    modules = [ast.Module([*imports, statement], []), ast.Module([statement], []), tree]
    for module in modules:
        yield from _compiled(module, code)
    if rewriter := sys.modules.get("_pytest.assertion.rewrite"):
        rewritten = ast.parse(text)
        rewriter.rewrite_asserts(rewritten, text.encode(), code.co_filename)
        yield from _compiled(rewritten, code)


def _compiled(module: ast.Module, like: types.CodeType) -> list[types.CodeType]:
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return [compile(module, like.co_filename, "exec", like.co_flags & _FLAGS, True)]
    return []


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def own_nodes(function: FunctionNode) -> Iterator[ast.AST]:
    """The nodes of the body that are not inside a nested function or class."""
    pending: list[ast.AST] = (
        list(function.body) if isinstance(function.body, list) else [function.body]
    )
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):  # its target belongs to the comprehension
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def parameters(function: FunctionNode) -> list[ast.arg]:
    given = function.args
    optional = [given.vararg, given.kwarg]
    return [*given.posonlyargs, *given.args, *given.kwonlyargs, *filter(None, optional)]


@functools.lru_cache(4096)
def local_names(function: FunctionNode) -> tuple[frozenset[str], frozenset[str]]:
    """The names that the function binds, and those it declares global."""
    bound = {parameter.arg for parameter in parameters(function)}
    declared: dict[type, set[str]] = {ast.Global: set(), ast.Nonlocal: set()}
    for node in own_nodes(function):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.FunctionDef(name=name):
                bound.add(name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                bound.add(name)
            case ast.MatchStar(name=str(name)):
                bound.add(name)
            case ast.alias(name=name, asname=alias):
                bound.add(alias or name.partition(".")[0])
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                declared[type(node)].update(names)
    outer = declared[ast.Global] | declared[ast.Nonlocal]
    return frozenset(bound - outer), frozenset(declared[ast.Global])
