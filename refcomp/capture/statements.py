"""The interpreter's second half: statements and calls. Branches are taken, and loops unrolled."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import itertools
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from refcomp.capture.expressions import OPERATORS, Expressions, unsupported_syntax
from refcomp.capture.objects import MISSING, Instance, refuse_if_ours, unwrapped
from refcomp.capture.scopes import Scope
from refcomp.capture.syntax import FunctionNode, local_names, parameters
from refcomp.errors import RefcompError
from refcomp.numpy_api.traced import Traced, concrete


class Jump(enum.Enum):
    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()


class Closure:
    """A function to interpret, with the frame that defined it."""

    def __init__(
        self, node: FunctionNode, home: Frame, defaults: Any, keyword_defaults: Any
    ) -> None:
        self._node, self._home = node, home
        self.__name__ = getattr(node, "name", "<lambda>")
        binder = _binder(node, home.class_name)
        self._bind = types.FunctionType(binder.__code__, {}, self.__name__, defaults)
        self._bind.__kwdefaults__, self._bind.__qualname__ = keyword_defaults, self.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        home, node = self._home, self._node
        names, global_names = (frozenset(map(home.mangled, group)) for group in local_names(node))
        scope = Scope(names, global_names, home.scope, home.scope.outer)
        given = [home.mangled(parameter.arg) for parameter in parameters(node)]
        scope.values.update(zip(given, self._bind(*args, **kwargs)))
        first = args[0] if args else None
        frame = Frame(home.tracer, scope, home.file, self.__name__, home.class_name, first)
        with home.tracer.inside_call():
            if isinstance(node, ast.Lambda):
                frame.at(node.body)
                frame.result = frame.evaluate(node.body)
            else:
                frame.run(node.body)
        return frame.result


@functools.lru_cache(4096)
def _binder(node: FunctionNode, class_name: str) -> types.FunctionType:
    """A function with the same parameters that returns them: Python does the binding."""
    given = node.args

    def bare(arguments: list[ast.arg]) -> list[ast.arg]:
        return [ast.arg(argument.arg) for argument in arguments]

    signature = ast.arguments(
        posonlyargs=bare(given.posonlyargs),
        args=bare(given.args),
        vararg=given.vararg and ast.arg(given.vararg.arg),
        kwonlyargs=bare(given.kwonlyargs),
        kw_defaults=[None] * len(given.kwonlyargs),
        kwarg=given.kwarg and ast.arg(given.kwarg.arg),
        defaults=[],
    )
    body = ast.Tuple([ast.Name(p.arg, ast.Load()) for p in parameters(node)], ast.Load())
    expression = ast.fix_missing_locations(ast.Expression(ast.Lambda(signature, body)))
    binder: types.FunctionType = eval(compile(expression, "<arguments>", "eval"))
    return binder


@dataclass
class Frame(Expressions):
    result: Any = None
    handling: list[BaseException] = field(default_factory=list)

    def define(self, node: FunctionNode) -> Closure:
        defaults = tuple(map(self.evaluate, node.args.defaults))
        keywords = zip(node.args.kwonlyargs, node.args.kw_defaults)
        return Closure(node, self, defaults, {k.arg: self.evaluate(d) for k, d in keywords if d})

    def run(self, statements: list[ast.stmt]) -> Jump | None:
        for statement in statements:
            self.at(statement)
            self.tracer.count_step()
            if jump := self.execute(statement):
                return jump
        return None

    def execute(self, node: ast.stmt) -> Jump | None:
        match node:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, value):
                if value:
                    self.assign(target, self.evaluate(value))
            case ast.AugAssign():
                self.update(node)
            case ast.Delete(targets):
                for target in targets:
                    self.assign(target, MISSING)
            case ast.Return(value):
                self.result = self.evaluate(value) if value else None
                self.tracer.last_return = self.tracer.recorder.location
                return Jump.RETURN
            case ast.If(test, body, otherwise):
                return self.run(body if self.apply(test, bool, self.evaluate(test)) else otherwise)
            case ast.For() | ast.While():
                return self.loop(node)
            case ast.Break():
                return Jump.BREAK
            case ast.Continue():
                return Jump.CONTINUE
            case ast.Match(subject, cases):
                value = self.evaluate(subject)
                for case in cases:
                    if self.matches(case.pattern, value) and (
                        not case.guard or self.evaluate(case.guard)
                    ):
                        return self.run(case.body)
            case ast.FunctionDef(name):
                decorators = [self.evaluate(decorator) for decorator in node.decorator_list]
                function: Any = self.define(node)
                for decorator in reversed(decorators):
                    function = self.tracer.call(decorator, (function,), {})
                self.scope.store(self.mangled(name), function)
            case ast.Assert(test, message):
                if __debug__ and not self.evaluate(test):
                    self.throw(
                        AssertionError(*([concrete(self.evaluate(message))] if message else []))
                    )
            case ast.Raise(None):
                self.throw(self.handling[-1] if self.handling else RuntimeError("No exception"))
            case ast.Raise(ast.expr() as error, cause):
                self.throw(self.evaluate(error), self.evaluate(cause) if cause else None)
            case ast.Try():
                return self.attempt(node)
            case ast.With(items, body):
                return self.within(items, body)
            case ast.Import() | ast.ImportFrom():
                self.load_modules(node)
            case ast.Pass() | ast.Global() | ast.Nonlocal():
                pass
            case _:
                raise unsupported_syntax(node)
        return None

    def update(self, node: ast.AugAssign) -> None:
        """`target += value`, where the parts of the target are evaluated once."""
        store: Callable[[Any], Any]
        match node.target:
            case ast.Subscript(container, key):
                owner, index = self.evaluate(container), self.evaluate(key)
                old, store = owner[index], functools.partial(self.set_item, owner, index)
            case ast.Attribute(container, name):
                owner, name = self.evaluate(container), self.mangled(name)
                old = self.tracer.attribute(owner, name)
                store = functools.partial(self.tracer.set_attribute, owner, name)
            case _:
                old, store = self.evaluate(node.target), functools.partial(self.assign, node.target)
        in_place = getattr(operator, f"__i{OPERATORS[type(node.op)]}__")
        operand = self.evaluate(node.value)
        if isinstance(old, list) and isinstance(operand, Traced) and isinstance(node.op, ast.Mult):
            operand = operand.concrete()  # or else Python would ask the operand, and get a new list
        new = self.apply(node, in_place, old, operand)
        self.tracer.containers.require_unchanged(old)
        store(new)

    def loop(self, node: ast.For | ast.While) -> Jump | None:
        for item in self.evaluate(node.iter) if isinstance(node, ast.For) else itertools.count():
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            elif not self.apply(node, bool, self.evaluate(node.test)):
                break
            match self.run(node.body):
                case Jump.BREAK:
                    return None
                case Jump.RETURN:
                    return Jump.RETURN
        return self.run(node.orelse)

    def matches(self, pattern: ast.pattern, value: Any) -> bool:
        match pattern:
            case ast.MatchValue(expected):
                return bool(value == self.evaluate(expected))
            case ast.MatchSingleton(expected):
                return value is expected
            case ast.MatchOr(options):
                return any(self.matches(option, value) for option in options)
            case ast.MatchAs(inner, name):
                if (found := not inner or self.matches(inner, value)) and name:
                    self.scope.store(self.mangled(name), value)
                return found
            case ast.MatchClass(cls, [], []):
                return issubclass(self.tracer.type_of(value), unwrapped(self.evaluate(cls)))
            case ast.MatchSequence(parts) if not isinstance(value, Instance):
                if not any(isinstance(part, ast.MatchStar) for part in parts):
                    fits = isinstance(value, list | tuple | range) and len(value) == len(parts)
                    return fits and all(map(self.matches, parts, value))
        raise unsupported_syntax(pattern)

    def throw(self, error: Any, cause: Any = None) -> None:
        if cause is None:
            raise unwrapped(error)
        raise unwrapped(error) from unwrapped(cause)

    def attempt(self, node: ast.Try) -> Jump | None:
        try:
            with self.tracer.catching():
                jump = self.run(node.body)
        except RefcompError:
            raise  # a refusal is not the program's to handle
        except Exception as error:
            refuse_if_ours(error)
            jump = self.finish(node, functools.partial(self.handle, node, error))
        else:
            jump = self.finish(node, lambda: jump or self.run(node.orelse))
        return jump

    def finish(self, node: ast.Try, rest: Callable[[], Jump | None]) -> Jump | None:
        """Run a handler or the else clause, and then the finally clause."""
        try:
            with self.tracer.catching() if node.finalbody else contextlib.nullcontext():
                jump = rest()
        except RefcompError:
            raise
        except Exception:
            if jump := self.run(node.finalbody):
                return jump
            raise
        return self.run(node.finalbody) or jump

    def handle(self, node: ast.Try, error: Exception) -> Jump | None:
        for handler in node.handlers:
            if not handler.type or isinstance(error, unwrapped(self.evaluate(handler.type))):
                if handler.name:
                    self.scope.store(self.mangled(handler.name), error)
                self.handling.append(error)
                try:
                    return self.run(handler.body)
                finally:
                    self.handling.pop()
        raise error

    def within(self, items: list[ast.withitem], body: list[ast.stmt]) -> Jump | None:
        for item in items:
            # The one context that is known is np.errstate, which has nothing to do here.
            if not isinstance(self.evaluate(item.context_expr), contextlib.nullcontext):
                raise RefcompError(
                    "The only context manager supported is np.errstate.",
                    "Move the with statement outside the compiled function.",
                )
            if item.optional_vars:
                self.assign(item.optional_vars, None)
        return self.run(body)

    def load_modules(self, node: ast.Import | ast.ImportFrom) -> None:
        names = self.scope.outer.function._real.__globals__
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = __import__(node.module or "", names, None, [alias.name], node.level)
                value = self.tracer.attribute(self.tracer.handle(module), alias.name)
            else:
                value = self.tracer.handle(
                    __import__(alias.name, fromlist=["_"] if alias.asname else [])
                )
            self.scope.store(alias.asname or alias.name.partition(".")[0], value)
