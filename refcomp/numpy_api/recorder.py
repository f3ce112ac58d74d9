"""The graph under construction, and which of its values are known before it runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from refcomp.errors import Location, RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Op, Value
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term
from refcomp.ir.types import INT64, Array, Kind

# Loops are unrolled, and a graph of this size already takes many seconds to compile.
MAX_NODES = 50_000


class Recorder(Builder):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.namespace: Any = np  # what the traced program is given for the numpy module
        self.uncatchable = ""  # set inside `try`, where a run-time error could not be handled
        self._roots: dict[Value, Value] = {}  # for each view, the value that owns the memory
        self._claimed: dict[Value, Layout] = {}  # the values that own memory
        self.writes = 0
        self.written: set[Value] = set()
        # For each value that no input affects, the positions of the nodes that made and wrote it.
        self._history: dict[Value, list[int]] = {}
        self._spoiled: set[Value] = set()  # those that were later written with an unknown value

    def emit(self, op: Op, *operands: Term) -> Term:
        return Term(self, self.add(op, *(operand.value for operand in operands)))

    def add(self, op: Op, *operands: Value, kind: Kind = Kind.ARRAY) -> Value:
        if len(self.nodes) >= MAX_NODES:
            raise RefcompError(
                f"The program is longer than {MAX_NODES:,} operations once its loops are unrolled.",
                "Compile the body of the loop, and call it from a plain Python loop.",
            )
        result = super().add(op, *operands, kind=kind)
        if all(map(self.is_known, operands)):
            self._history[result] = [len(self.nodes) - 1]
        if isinstance(op, ops.View):
            self._roots[result] = self._root(operands[0])
        return result

    def add_effect(self, op: Op, *operands: Value) -> None:
        super().add_effect(op, *operands)
        if isinstance(op, ops.Write | ops.WriteAt):
            self.written.add(root := self._root(operands[0]))
            if all(map(self.is_known, operands)):
                self._history[root].append(len(self.nodes) - 1)
            else:
                self._spoiled.add(root)

    def check(
        self, holds: Term, error: type[Exception], message: str, detail: Term | None = None
    ) -> None:
        """Raise `error` unless `holds`: now if that is known, or else at run time."""
        detail = detail or holds.constant(0, INT64)
        check = ops.Check(error, message)
        if self.is_known(holds.value):
            check.evaluate(self.evaluate(holds.value), self.evaluate(detail.value))
        elif self.uncatchable:
            raise RefcompError(
                f"This line can raise {error.__name__} at run time, which {self.uncatchable}.",
                "Move the try statement outside the compiled function.",
            )
        else:
            self.add_effect(check, holds.value, detail.value)

    def claim(self, term: Term, layout: Layout) -> Value:
        """A value equal to `term` whose memory no other array has."""
        if term.value in self._roots or term.value in self._claimed:
            term = self.emit(ops.Copy(), term)
        return self.adopt(term.value, layout)

    def adopt(self, value: Value, layout: Layout) -> Value:
        self._claimed[value] = layout
        return value

    def is_known(self, value: Value) -> bool:
        """Whether the value follows from constants alone, as `np.arange(n)[::2]` does."""
        return value in self._history and self._root(value) not in self._spoiled

    def evaluate(self, value: Value) -> Array:
        """A known value as it is now, by running just the nodes that lead to it."""
        needed: set[int] = set()
        pending = [value]
        while pending:
            for position in self._history[pending.pop()]:
                if position not in needed:
                    needed.add(position)
                    pending.extend(self.nodes[position].operands)
        arrays: dict[Value, Any] = {}
        for node in (self.nodes[position] for position in sorted(needed)):
            result = node.op.evaluate(*(arrays[operand] for operand in node.operands))
            if layout := node.results and self._claimed.get(node.result):
                # In its own order, so that a reshape which is a view in NumPy is one here.
                result = np.asarray(result).transpose(layout.order).copy()
                result = result.transpose(np.argsort(layout.order).astype(int))
            arrays.update(dict.fromkeys(node.results, np.asarray(result)))
        return np.array(arrays[value])

    def _root(self, value: Value) -> Value:
        return self._roots.get(value, value)
