"""A program under construction. Each statement runs as it is added, on the data of every call."""

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from conformance.dtypes import DTYPES, Array, DType, is_float
from conformance.fuzz.exactness import LARGEST_ERROR, Accuracy, keeps_relative_error
from conformance.fuzz.program import CALLS, PRELUDE, Program
from conformance.judge import buffer_of, quiet
from conformance.source import load
from conformance.tolerance import Tolerance

T = TypeVar("T")

# What a size `n` becomes in the last call. The long ones start just past a power of two, so the
# first two of these fall on it and short of it.
RESIZINGS = (
    *("n - 3 if n > 6 else n", "n - 4 if n > 7 else n", "n + 1 if n > 1 else n"),
    *("n + 8 if n > 4 else n", "n // 64 if n > 500 else n - (n > 3)"),
)
# Where a program finds an input that is not an argument.
HOMES = ("outside.{}", "outside.table['{}']", "global_{}")
_PREAMBLE = """\
outside = SimpleNamespace(table={{}})


def sized(call, *shape):
    return shape if call < 3 else tuple({} for n in shape)
"""


class Rejected(Exception):
    """The candidate statement is invalid, or its result is not defined closely enough to judge."""


def require(condition: object) -> None:
    if not condition:
        raise Rejected


@dataclass(frozen=True, eq=False)
class Value:
    """A variable or a Python scalar, as it is spelled, and what it holds in each call."""

    text: str
    objects: tuple[Any, ...]
    accuracy: Accuracy

    def __str__(self) -> str:
        return self.text

    @property
    def arrays(self) -> list[Array]:
        return [np.asarray(held) for held in self.objects]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.arrays[0].size

    @property
    def dtype(self) -> DType:
        return self.arrays[0].dtype

    @property
    def exact(self) -> bool:
        return not self.accuracy.error

    @property
    def is_array(self) -> bool:
        return isinstance(self.objects[0], np.ndarray)

    @property
    def writable(self) -> bool:
        return self.is_array and self.exact and all(x.flags.writeable for x in self.objects)

    def always(self, test: Callable[[Array], Any]) -> bool:
        """Whether `test` holds for every element in every call."""
        return all(np.all(test(array)) for array in self.arrays)

    def overlaps(self, other: "Value") -> bool:
        return any(map(np.may_share_memory, self.objects, other.objects))


class Builder:
    """`below(n)` makes every choice. Zero is always the simplest, so that programs shrink well."""

    def __init__(self, below: Callable[[int], int], max_elements: int) -> None:
        self.below, self.max_elements = below, max_elements
        self.variables: list[Value] = []
        self.arguments: list[Value] = []
        self.has_written = False
        self._preamble = _PREAMBLE.format(self.choose(RESIZINGS))
        self._namespaces = [load(PRELUDE + self._preamble) | {"call": call} for call in CALLS]
        self._setup: list[str] = []
        self._helpers: list[str] = []
        self._body: list[str] = []

    def choose(self, options: Sequence[T]) -> T:
        require(options)
        return options[self.below(len(options))]

    def one_in(self, count: int) -> bool:
        return self.below(count) == count - 1

    def attempt(self, statement: Callable[["Builder"], object]) -> bool:
        """Add a statement, or leave no trace of it."""
        records: list[list[Any]] = [
            self.variables,
            self.arguments,
            self._setup,
            self._helpers,
            self._body,
        ]
        lengths = [len(record) for record in records]
        try:
            with quiet():
                statement(self)
        except Rejected:
            for record, length in zip(records, lengths):
                del record[length:]
            return False
        return True

    @property
    def next_name(self) -> str:
        return f"v{len(self.variables)}"

    def evaluate(self, expression: str) -> Value:
        """What an expression would give, without adding it to the program."""
        self._run(f"_ = {expression}")
        return Value(expression, self._read("_"), Accuracy())

    def argument(self, expression: str, view_of: Value | None = None) -> Value:
        """Add a parameter. `expression` may use `call`, and `view_of`, an earlier parameter."""
        name = f"a{len(self.arguments)}"
        self._run(f"{name} = {expression}")
        self._setup.append(f"{name} = {expression}")
        value = Value(name, self._read(name), view_of.accuracy if view_of else Accuracy())
        self.arguments.append(value)
        if isinstance(value.objects[0], np.ndarray | np.generic):
            self.variables.append(value)
        return value

    def define(
        self, expression: str, *operands: Value, error: float = 0, signed_zeros: bool = True
    ) -> Value:
        """Add a variable. It inherits the errors of `operands`, and adds `error` of its own."""
        name = self.next_name
        self._run(f"{name} = {expression}")
        value = self._admit(name, operands, Accuracy(error, signed_zeros))
        if self.one_in(8):
            expression = self._as_helper(f"return {expression}")
        self._append(f"{name} = {expression}", otherwise=f"{name} = None")
        return value

    def define_by(self, block: str, *operands: Value) -> Value:
        """Add statements that assign to `next_name`, and write to nothing older."""
        self._run(block)
        value = self._admit(self.next_name, operands, Accuracy())
        self._body.append(block)
        return value

    def write(self, block: str, target: Value, *operands: Value, signed_zeros: bool = True) -> None:
        """Add statements that change `target`. Nothing may reject the candidate after this."""
        require(target.writable and all(operand.exact for operand in operands))
        saved = [array.copy() for array in target.arrays]
        try:
            self._run(block)
        except Rejected:
            for array, contents in zip(target.arrays, saved):
                array[...] = contents
            raise
        self.has_written = True
        target.accuracy.signed_zeros &= signed_zeros and _signed_zeros(operands)
        self._append(self._as_helper(block) if self.one_in(8) else block, otherwise="pass")

    def fail(self, statement: str) -> None:
        """End with a statement that raises IndexError, in some calls, before it writes."""
        self._body.append(statement)

    def unread(self) -> list[Value]:
        """The variables that no later statement mentions."""
        names = _names("\n".join(self._body))
        return [v for v in self.variables if v not in self.arguments and names.count(v.text) == 1]

    def finish(self, results: Sequence[Value]) -> Program:
        inputs = ", ".join(map(str, self.arguments))
        # What is read from outside is passed as well, unused, so that the judge sees writes to it.
        homes = {x.text: self.choose(HOMES).format(x) for x in self.arguments if self.one_in(4)}
        parameters = ", ".join("_" * (x.text in homes) + x.text for x in self.arguments)
        setup = [f"global {home}" for home in homes.values() if home.isidentifier()]
        setup += [*self._setup, *(f"{home} = {name}" for name, home in homes.items())]
        reads = [f"{name} = {home}" for name, home in homes.items()]
        returned = ", ".join(map(str, results))
        functions = [
            self._preamble,
            _function("arguments(call)", *setup, f"return [{inputs}]"),
            *self._helpers,
            _function(f"program({parameters})", *reads, *self._body, f"return {returned}"),
        ]
        return Program(
            source="\n\n".join(functions),
            tolerances=tuple(result.accuracy.tolerance(result.dtype) for result in results),
            buffer_tolerance=Tolerance(signed_zeros=_signed_zeros(self.arguments)),
            dynamic=self.choose([None, True]),
        )

    def _run(self, code: str) -> None:
        for namespace in self._namespaces:
            try:
                exec(code, namespace)
            except (TypeError, ValueError, IndexError, OverflowError) as error:
                raise Rejected from error

    def _read(self, name: str) -> tuple[Any, ...]:
        return tuple(namespace[name] for namespace in self._namespaces)

    def _admit(self, name: str, operands: Sequence[Value], own: Accuracy) -> Value:
        objects = self._read(name)
        require(isinstance(objects[0], np.ndarray | np.generic) and objects[0].dtype in DTYPES)
        require(objects[0].size <= self.max_elements and objects[0].ndim <= 5)
        require(len({(type(held), held.dtype, held.ndim) for held in objects}) == 1)
        require(objects[-1].size <= 4 * self.max_elements)
        accuracy = Accuracy(
            own.error + sum(operand.accuracy.error for operand in operands),
            not is_float(objects[0].dtype) or (own.signed_zeros and _signed_zeros(operands)),
        )
        for operand in operands:
            pairs = zip(operand.arrays, map(np.asarray, objects))
            if operand.is_array and any(buffer_of(a) is buffer_of(b) for a, b in pairs):
                accuracy = operand.accuracy
        value = Value(name, objects, accuracy)
        if not value.exact:
            require(is_float(value.dtype) and accuracy.error <= LARGEST_ERROR)
            require(value.always(keeps_relative_error))
        self.variables.append(value)
        return value

    def _as_helper(self, block: str) -> str:
        """Move the block into a function of its own, and give the call that replaces it."""
        call = f"helper{len(self._helpers)}({', '.join(dict.fromkeys(_names(block)))})"
        self._helpers.append(_function(call, block))
        return call

    def _append(self, block: str, otherwise: str) -> None:
        """Add the block, at times as the branch taken of an `if` on something static."""
        if self.one_in(12) and self.arguments[0] in self.variables:
            subject = self.arguments[0]
            test = self.choose(["{}.ndim > 1", "{}.size % 2 == 0", "{}.dtype == np.float32"])
            condition = self.evaluate(test.format(subject))
            if len(set(condition.objects)) == 1:
                taken, other = (block, otherwise) if condition.objects[0] else (otherwise, block)
                block = f"if {condition}:\n{indent(taken)}\nelse:\n{indent(other)}"
        self._body.append(block)


def indent(block: str) -> str:
    return textwrap.indent(block, "    ")


def _function(signature: str, *blocks: str) -> str:
    return f"def {signature}:\n" + "".join(f"{indent(block)}\n" for block in blocks)


def _names(code: str) -> list[str]:
    return re.findall(r"\b[av]\d+\b", code)


def _signed_zeros(values: Sequence[Value]) -> bool:
    return all(value.accuracy.signed_zeros for value in values)
