"""The interpreter's first half: expressions. Operators are Python's own, applied to stand-ins."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from refcomp import control_flow
from refcomp.capture.branches import branch
from refcomp.capture.objects import MISSING, Function, Handle, Instance, Super, unwrapped
from refcomp.capture.prints import Text, converted, snapshots
from refcomp.capture.scopes import Scope
from refcomp.capture.syntax import FunctionNode
from refcomp.errors import RefcompError
from refcomp.ir.types import Kind
from refcomp.numpy_api import messages
from refcomp.numpy_api.python_scalars import negation, truth
from refcomp.numpy_api.traced import Condition, HostScalar, Traced
from refcomp.shapes.affine import variables

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

Test = bool | Condition

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.MatMult: "matmul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


def unsupported_syntax(node: ast.AST) -> RefcompError:
    return RefcompError(
        f"This syntax ({type(node).__name__}) is not supported in a compiled function.",
        "Move it outside the compiled function.",
    )


@dataclass
class Expressions:
    """One call in progress."""

    tracer: Tracer
    scope: Scope
    file: str
    name: str
    class_name: str
    first_argument: Any = None  # for super()

    def define(self, node: FunctionNode) -> Any:
        raise NotImplementedError

    def at(self, node: ast.expr | ast.stmt) -> None:
        self.tracer.move_to(self.file, node.lineno, self.name)

    def mangled(self, name: str) -> str:
        is_private = self.class_name and name.startswith("__") and not name.endswith("__")
        return f"_{self.class_name.lstrip('_')}{name}" if is_private else name

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.scope.load(self.mangled(name))
            case ast.Attribute(owner, name):
                return self.apply(
                    node, self.tracer.attribute, self.evaluate(owner), self.mangled(name)
                )
            case ast.Subscript(owner, key):
                return self.apply(node, operator.getitem, self.evaluate(owner), self.evaluate(key))
            case ast.Slice(start, stop, step):
                return slice(*(part and self.evaluate(part) for part in (start, stop, step)))
            case ast.BinOp(left, op, right):
                return self.apply(node, _operator(op), self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(ast.Not(), operand):
                return negation(self.test(operand))
            case ast.UnaryOp(op, operand):
                return self.apply(node, _operator(op), self.evaluate(operand))
            case ast.BoolOp(op, operands):
                return self.first_decisive(isinstance(op, ast.Or), operands)
            case ast.Compare():
                return self.compare(node, self.evaluate(node.left), 0, as_test=False)
            case ast.IfExp(test, if_true, if_false):
                sides = (functools.partial(self.evaluate_there, x) for x in (if_true, if_false))
                return self.choose(self.test(test), next(sides), next(sides))
            case ast.Call():
                return self.call(node, self.evaluate(node.func))
            case ast.Tuple(items):
                return tuple(self.spread(items))
            case ast.List(items):
                return self.spread(items)
            case ast.Set(items):
                return set(self.spread(items))
            case ast.Dict(keys, values):
                result: dict[Any, Any] = {}
                for k, v in zip(keys, values):
                    result.update(
                        {self.evaluate(k): self.evaluate(v)} if k else {**self.evaluate(v)}
                    )
                return result
            case ast.GeneratorExp(item, loops):
                return (inner.evaluate(item) for inner in self.comprehension(loops))
            case ast.ListComp(item, loops):
                return [inner.evaluate(item) for inner in self.comprehension(loops)]
            case ast.SetComp(item, loops):
                return {inner.evaluate(item) for inner in self.comprehension(loops)}
            case ast.DictComp(key, item, loops):
                return {i.evaluate(key): i.evaluate(item) for i in self.comprehension(loops)}
            case ast.Lambda():
                return self.define(node)
            case ast.NamedExpr(target, item):
                self.assign(target, value := self.evaluate(item))
                return value
            case ast.JoinedStr(parts):
                return "".join(map(self.evaluate, parts))
            case ast.FormattedValue(item, conversion, spec):
                value = converted(self.evaluate(item), conversion)
                return format(value, self.evaluate(spec) if spec else "")
        self.at(node)
        raise unsupported_syntax(node)

    def apply(self, node: ast.expr | ast.stmt, function: Any, *operands: Any) -> Any:
        """Evaluating the operands may have moved to other lines, so come back first."""
        self.at(node)
        if isinstance(operands[0], np.generic) and isinstance(operands[-1], Instance):
            operands = HostScalar(self.tracer.recorder, operands[0]), *operands[1:]  # as an array
        return function(*operands)

    def spread(self, items: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for item in items:
            values.extend(
                self.evaluate(item.value)
                if isinstance(item, ast.Starred)
                else [self.evaluate(item)]
            )
        return values

    def evaluate_there(self, node: ast.expr) -> Any:
        self.at(node)
        return self.evaluate(node)

    def choose(self, test: Test, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return branch(self.tracer, [self.scope], test, if_true, if_false)

    def first_decisive(self, is_or: bool, operands: list[ast.expr]) -> Any:
        """The value of `a and b` or of `a or b`."""
        value = self.evaluate(operands[0])
        if len(operands) == 1:
            return value
        test = truth(value)
        rest = functools.partial(self.first_decisive, is_or, operands[1:])
        return self.choose(negation(test) if is_or else test, rest, lambda: value)

    def test(self, node: ast.expr) -> Test:
        """The truth of an expression. If that is not known yet, it keeps what it says of sizes."""
        match node:
            case ast.BoolOp(op, [first, *others]):
                flip = negation if isinstance(op, ast.Or) else truth
                rest = ast.copy_location(ast.BoolOp(op, others), node) if others[1:] else others[0]
                return flip(self.both(flip(self.test(first)), lambda: flip(self.test(rest))))
            case ast.Compare():
                return truth(self.compare(node, self.evaluate(node.left), 0, as_test=True))
        result: Test = self.apply(node, truth, self.evaluate(node))
        return result

    def both(self, first: Test, second: Callable[[], Test]) -> Test:
        if isinstance(first, bool):
            return first and second()
        facts = list(first.if_true)

        def then() -> Test:
            facts.extend(getattr(test := second(), "if_true", ()))
            return test

        if isinstance(result := truth(self.choose(first, then, lambda: False)), bool):
            return result
        ended = self.tracer.recorder.ended
        return Condition(
            result.term, tuple(f for f in facts if ended.isdisjoint(variables(f.left, f.right)))
        )

    def compare(self, node: ast.Compare, left: Any, position: int, as_test: bool) -> Any:
        """The chain of comparisons from `position` on."""
        op, right = node.ops[position], self.evaluate(node.comparators[position])
        self.at(node)
        if isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
            is_identity = isinstance(op, ast.Is | ast.IsNot)
            result = self.tracer.is_same(left, right) if is_identity else self.contains(right, left)
            result = negation(result) if isinstance(op, ast.IsNot | ast.NotIn) else result
        else:
            result = _operator(op)(left, right)
        if position + 1 == len(node.ops):
            return result
        rest = functools.partial(self.compare, node, right, position + 1, as_test)
        if as_test or isinstance(result, Condition):
            return self.both(truth(result), lambda: truth(rest()))
        return self.choose(truth(result), rest, lambda: result)

    def contains(self, items: Any, x: Any) -> Test:
        if isinstance(items, Traced) and items.kind is Kind.ARRAY:
            return truth((items == x).any())
        if type(items) not in (list, tuple) or not any(isinstance(y, Traced) for y in (x, *items)):
            return x in items
        is_outside = isinstance(x, Traced) and (x.sizes or isinstance(x, HostScalar))
        if is_outside and any(self.tracer.is_same(x, y) for y in items):
            return True
        absent: Test = True
        for item in items:
            absent = self.both(absent, lambda: item is not x and negation(truth(item == x)))  # noqa: B023
        return negation(absent)

    def keywords(self, node: ast.Call) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            kwargs = dict(**kwargs, **({keyword.arg: value} if keyword.arg else value))
        return kwargs

    def call(self, node: ast.Call, function: Any) -> Any:
        if isinstance(function, Function) and function._real is control_flow.check:
            with messages.making_exception(self.tracer.recorder):
                return self.call_with_arguments(node, function)
        return self.call_with_arguments(node, function)

    def printed(self, node: ast.expr) -> list[Any]:
        """An argument of `print`. An f-string is formatted when it is printed."""
        if not isinstance(node, ast.JoinedStr):
            return self.spread([node])
        parts = []
        for part in node.values:
            if not isinstance(part, ast.FormattedValue):
                parts.append((self.evaluate(part), -1, ""))
                continue
            value, spec = snapshots(self.evaluate(part.value)), part.format_spec
            parts.append((value, part.conversion, self.evaluate(spec) if spec else ""))
        return [Text(tuple(parts))]

    def call_with_arguments(self, node: ast.Call, function: Any) -> Any:
        if isinstance(function, Handle) and function._target is print:
            args = [x for each in node.args for x in self.printed(each)]
        else:
            args = self.spread(node.args)
        kwargs = self.keywords(node)
        self.at(node)
        if isinstance(function, Handle) and function._target is super and not args:
            after = unwrapped(self.scope.load("__class__"))
            return Super(self.tracer, _after=after, _instance=self.first_argument)
        result = self.tracer.call(function, tuple(args), kwargs)
        self.at(node)
        return result

    def comprehension(self, loops: list[ast.comprehension]) -> Iterator[Self]:
        """The inner frame, once for each item. As in Python, only the first iterable is eager."""
        targets = (node for loop in loops for node in ast.walk(loop.target))
        names = frozenset(self.mangled(node.id) for node in targets if isinstance(node, ast.Name))
        inner = replace(self, scope=Scope(names, frozenset(), self.scope, self.scope.outer))

        def run(depth: int, items: Iterable[Any]) -> Iterator[Self]:
            for item in items:
                self.tracer.count_step()
                inner.assign(loops[depth].target, item)
                if all(inner.evaluate(condition) for condition in loops[depth].ifs):
                    if depth + 1 == len(loops):
                        yield inner
                    else:
                        yield from run(depth + 1, inner.evaluate(loops[depth + 1].iter))

        return run(0, iter(self.evaluate(loops[0].iter)))

    def assign(self, target: ast.expr, value: Any) -> None:
        """`target = value`, or with MISSING `del target`."""
        match target:
            case ast.Name(name):
                if isinstance(value, Traced):
                    value.suggest_name(name)
                self.scope.store(self.mangled(name), value)
                self.tracer.assigned[id(self.scope.values), self.mangled(name)] = self.tracer.line
            case ast.Attribute(owner, name):
                self.apply(
                    target,
                    self.tracer.set_attribute,
                    self.evaluate(owner),
                    self.mangled(name),
                    value,
                )
            case ast.Subscript(owner, key):
                self.apply(target, self.set_item, self.evaluate(owner), self.evaluate(key), value)
            case ast.Tuple(parts) | ast.List(parts):
                items = [MISSING] * len(parts) if value is MISSING else _unpacked(parts, value)
                for part, item in zip(parts, items):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            case _:
                raise unsupported_syntax(target)

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            owner[key] = value
        elif isinstance(owner, Traced):
            raise ValueError("cannot delete array elements")
        else:
            del owner[key]
        self.tracer.containers.after_use(owner)


def _operator(op: ast.AST) -> Any:
    return getattr(operator, f"__{OPERATORS[type(op)]}__")


def _unpacked(targets: list[ast.expr], value: Any) -> list[Any]:
    items = list(value)
    stars = [k for k, target in enumerate(targets) if isinstance(target, ast.Starred)]
    if len(items) < len(targets) - len(stars):
        raise ValueError(f"not enough values to unpack (expected {len(targets)}, got {len(items)})")
    if stars:
        rest = slice(stars[0], len(items) - (len(targets) - stars[0] - 1))
        items[rest] = [items[rest]]
    if len(items) > len(targets):
        raise ValueError(f"too many values to unpack (expected {len(targets)})")
    return items
