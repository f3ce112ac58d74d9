"""The stand-ins for arrays and numbers from outside, which become the graph's inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.sources import Source
from refcomp.errors import RefcompError
from refcomp.ir.graph import Value
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term
from refcomp.ir.types import DType, Type
from refcomp.numpy_api.integers import TOO_LARGE
from refcomp.numpy_api.traced import HostScalar, Storage, Traced, specialised
from refcomp.shapes.affine import GREATEST, LEAST, Size
from refcomp.shapes.environment import Relation

if TYPE_CHECKING:
    from refcomp.capture.outside import Outside

LARGEST_SYMBOL = 2**61  # so that sums of a few ints need no check for overflow


@dataclass(frozen=True)
class Input:
    value: Value
    layout: Layout
    source: Source
    example: Any


@dataclass(eq=False, kw_only=True)
class InputStorage(Storage):
    outside: Outside
    source: Source
    is_input = True

    def before_write(self, view: Traced, write: Callable[[Traced], None]) -> set[Storage]:
        return self.aliases

    def is_writeable(self) -> bool:
        example = self.outside.inputs[self.source].example
        is_host = isinstance(example, np.ndarray)
        writeable: bool = example.flags.writeable if is_host else example.writeable
        flag = "{}.flags.writeable" if is_host else "{}.writeable"
        self.outside.guard(flag if writeable else "not " + flag, self.source)
        if writeable and self.layout.may_overlap_itself:
            raise RefcompError(
                f"{self.source} is written to, but its own elements may overlap.",
                "Pass a copy of it.",
            )
        return writeable


class ScalarInput(HostScalar):
    """A number from outside. It stays out of the guards until its value is needed."""

    __slots__ = ("_size", "outside", "source")

    def __init__(
        self, outside: Outside, example: Any, source: Source, size: Size | None = None
    ) -> None:
        super().__init__(outside.tracer.recorder, example)
        self.outside, self.source, self._size = outside, source, size

    def as_size(self) -> Size:
        if self._size is None:
            is_python = type(self.example) is int
            if not self.recorder.takes_variables or abs(int(self.example)) > LARGEST_SYMBOL:
                return int(self.concrete())
            source = self.source if is_python else self.outside.source("int({})", self.source)
            self.outside.guard("abs({}) <= {}", source, LARGEST_SYMBOL)
            self._size = self.outside.symbols.new(
                source, int(self.example), -LARGEST_SYMBOL, LARGEST_SYMBOL
            )
        return self._size

    def converted(self, dtype: DType) -> Term:
        return self.term if dtype == self.dtype else super().converted(dtype)

    @property
    def term(self) -> Term:
        if self._size is not None and type(self.example) is int:
            limits = [Relation(self._size, "<=", GREATEST), Relation(self._size, ">=", LEAST)]
            self.recorder.require(limits, OverflowError, TOO_LARGE)
            return self.recorder.size_term(self._size)
        if self.source not in self.outside.inputs:
            value = Value(Type(self.dtype, (), self.kind), str(self.source))
            self.outside.add_input(value, self.layout, self.source, self.example)
        return Term(self.recorder, self.outside.inputs[self.source].value)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """The guards do this arithmetic on each call, and its result is one more input."""
        try:
            result = super().compute(function, *operands)
        except Exception:
            for operand in operands:  # another value might not raise
                if isinstance(operand, ScalarInput):
                    operand.concrete()
            raise
        parts = [
            x.source if isinstance(x, ScalarInput) else getattr(x, "example", x) for x in operands
        ]
        source = self.outside.source("{}(" + ", ".join(["{}"] * len(parts)) + ")", function, *parts)
        return self.outside.lift(result, source, varies=True)

    def miniature(self, unknown: int = 2) -> Any:
        return type(self.example)(1)  # an error that depends on the value needs a guard

    def concrete(self, purpose: str = "") -> Any:
        if self._size is None:
            self.outside.guard_value(self.source, self.example)
        else:
            specialised(self.recorder, self._size)
        return self.example
