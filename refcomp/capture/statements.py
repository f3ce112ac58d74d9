"""The interpreter's second half: statements and calls."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from refcomp.capture.expressions import OPERATORS, unsupported_syntax
from refcomp.capture.flow import ONWARD, RESULT, Branching, Flow, Jump
from refcomp.capture.objects import ANYTHING, MISSING, Instance, Refusal, throw, unwrapped
from refcomp.capture.python_loops import PythonLoop
from refcomp.capture.scopes import Scope
from refcomp.capture.state import Reaches
from refcomp.capture.syntax import FunctionNode, local_names, parameters
from refcomp.errors import RefcompError
from refcomp.numpy_api import messages
from refcomp.numpy_api.traced import Traced, concrete


class Closure(Reaches):
    """A function to interpret, with the frame that defined it."""

    def __init__(
        self, node: FunctionNode, home: Frame, defaults: Any, keyword_defaults: Any
    ) -> None:
        self._node, self._home = node, home
        self.__name__ = getattr(node, "name", "<lambda>")
        binder = _binder(node, home.class_name)
        self._bind = types.FunctionType(binder.__code__, {}, self.__name__, defaults)
        self._bind.__kwdefaults__, self._bind.__qualname__ = keyword_defaults, self.__name__

    def reached(self) -> list[Any]:
        return [self._home.scope, self._bind]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        home, node = self._home, self._node
        names, global_names = (frozenset(map(home.mangled, group)) for group in local_names(node))
        scope = Scope(names, global_names, home.scope, home.scope.outer)
        given = [home.mangled(parameter.arg) for parameter in parameters(node)]
        scope.values.update(zip(given, self._bind(*args, **kwargs)))
        first = args[0] if args else None
        frame = Frame(home.tracer, scope, home.file, self.__name__, home.class_name, first, node)
        with home.tracer.inside_call(scope):
            if isinstance(node, ast.Lambda):
                return frame.evaluate_there(node.body)
            scope.values[RESULT] = ANYTHING
            frame.split(frame.run(node.body), Jump.NONE, frame.fall_off, frozenset())
        if isinstance(result := scope.values.pop(RESULT), Refusal):
            raise result.error
        return result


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
class Frame(Branching):
    handling: list[BaseException] = field(default_factory=list)

    def define(self, node: FunctionNode) -> Closure:
        defaults = tuple(map(self.evaluate, node.args.defaults))
        keywords = zip(node.args.kwonlyargs, node.args.kw_defaults)
        return Closure(node, self, defaults, {k.arg: self.evaluate(d) for k, d in keywords if d})

    def give(self, result: Any) -> Flow:
        self.scope.values[RESULT] = result
        self.tracer.assigned[id(self.scope.values), RESULT] = self.tracer.line
        return Flow.of(Jump.RETURN)

    def fall_off(self) -> Flow:
        assert isinstance(self.function, ast.FunctionDef)
        self.at(self.function.body[-1])
        return self.give(None)

    def execute(self, node: ast.stmt) -> Flow:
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
                result = self.evaluate(value) if value else None
                self.tracer.last_return = self.tracer.recorder.location
                return self.give(result)
            case ast.For() | ast.While():
                return PythonLoop(self, node).run()
            case ast.Break():
                return self.leave(Jump.BREAK)
            case ast.Continue():
                return Flow.of(Jump.CONTINUE)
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
                if __debug__:
                    self.choose(self.test(test), lambda: None, lambda: self.fail(message))
            case ast.Raise(None):
                throw(self.handling[-1] if self.handling else RuntimeError("No exception"))
            case ast.Raise(ast.expr() as made, cause):
                with messages.making_exception(self.tracer.recorder) as numbers:
                    error = messages.with_numbers(self.evaluate(made), numbers)
                throw(error, self.evaluate(cause) if cause else None)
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
        return ONWARD

    def fail(self, message: ast.expr | None) -> None:
        with messages.making_exception(self.tracer.recorder) as numbers:
            given = [self.evaluate(message)] if message else []
            error = AssertionError(*(messages.mark(x, lambda n: n) or concrete(x) for x in given))
        throw(messages.with_numbers(error, numbers))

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
        self.tracer.containers.after_use(old)
        store(new)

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

    def attempt(self, node: ast.Try) -> Flow:
        try:
            with self.tracer.catching():
                flow = self.run(node.body)
        except RefcompError:
            raise  # a refusal is not the program's to handle
        except Exception as error:
            self.tracer.require_genuine(error)
            return self.finish(node, functools.partial(self.handle, node, error))
        if not node.orelse:
            return self.finish(node, lambda: flow)
        return self.finish(
            node, lambda: self.unless_jumped(flow, lambda: self.run(node.orelse), node)
        )

    def finish(self, node: ast.Try, rest: Callable[[], Flow]) -> Flow:
        """Run a handler or the else clause, and then the finally clause."""
        try:
            with self.tracer.catching() if node.finalbody else contextlib.nullcontext():
                flow = rest()
        except RefcompError:
            raise
        except Exception:
            if (final := self.run_finally(node)) != ONWARD:
                return final
            raise
        return flow if (final := self.run_finally(node)) == ONWARD else final

    def run_finally(self, node: ast.Try) -> Flow:
        result = self.scope.values[RESULT]
        if len((flow := self.run(node.finalbody)).jumps) > 1:
            raise RefcompError(
                "A finally clause cannot jump on a condition that depends on array values.",
                "Move that part after the try statement.",
            )
        if flow == ONWARD:
            self.scope.values[RESULT] = result
        return flow

    def handle(self, node: ast.Try, error: Exception) -> Flow:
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

    def within(self, items: list[ast.withitem], body: list[ast.stmt]) -> Flow:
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
