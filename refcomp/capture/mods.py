"""Traces a `score_mod` or a `mask_mod` once, on scalars, and makes scalar code of the graph.

What does not depend on its arguments is computed beforehand. Both sides of a branch are computed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.isolation import isolate
from refcomp.capture.strategy import Retrace
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.dense_attention import positions, spread
from refcomp.ir.graph import Builder, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.ops.reductions import identity
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, INT64, DType, Kind, Type, is_float
from refcomp.numpy_api.recorder import Unreachable
from refcomp.numpy_api.traced import Storage, Traced, new, operand
from refcomp.passes.mods import Elements, is_free, not_elementwise
from refcomp.shapes.affine import Affine, Shape, Size

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


class _Position(Traced):
    """An int64 whose range is known, so that most of its uses as an index need no check."""

    __slots__ = ()

    def as_size(self) -> Size:
        assert self.storage.root.variable
        return Affine.of(self.storage.root.variable)


class ModTracer:
    def __init__(self, tracer: Tracer, dtype: DType, extents: Shape) -> None:
        self._tracer, self._recorder, self.extents = tracer, tracer.recorder, extents
        self.elements = Elements(dtype, extents, tracer.line)
        self.checks: list[tuple[ops.Check, list[Term]]] = []  # of the mod that was traced last

    def score(self, function: Any, score: Term) -> Term:
        return self._traced(function, "score_mod", score)

    def mask(self, function: Any) -> Term:
        return self._traced(function, "mask_mod", None)

    def _formal(self, cls: type[Traced], value: Value) -> Traced:
        return cls(
            self._recorder, Storage(self._recorder.adopt(value, Layout((), ())), Layout((), ()))
        )

    def _traced(self, function: Any, name: str, score: Term | None) -> Term:
        tracer, elements, line = self._tracer, self.elements, self._tracer.line
        dtype = score.dtype if score else BOOL
        formals = [self._formal(Traced, Value(Type(dtype, (), Kind.SCALAR), "score"))] * (
            dtype != BOOL
        )
        for n, position in zip(self.extents, elements.positions):
            variable = self._recorder.shapes.new_unbacked(0, n - 1, position.value.name)
            formals.append(
                self._formal(_Position, Value(Type(INT64, (), Kind.SCALAR), "", variable))
            )
            elements.atoms[variable] = position
        own = [x.storage.root for x in formals]
        elements.given.update(zip(own[::-1], [*elements.positions[::-1], score or elements.score]))

        def call() -> Traced:
            try:
                with tracer.changes.barring(f"The {name}"):
                    result = operand(self._recorder, tracer.call(function, tuple(formals), {}))
            except (RefcompError, RecursionError, Retrace):
                raise
            except Unreachable:
                raise RefcompError(
                    f"The {name} raises an error at every position.",
                    "Check its indices and the shapes of its arrays.",
                ) from None
            except Exception as error:
                raise RefcompError(f"The {name} raised {error!r}.", "Correct it.") from error
            if result.sizes or (dtype == BOOL and result.dtype != BOOL):
                wanted = "a bool" if dtype == BOOL else "a number"
                raise RefcompError(
                    f"The {name} returns {result.dtype}{list(result.sizes)}, and not {wanted}.",
                    "It is called with one element at a time.",
                )
            return new(result.converted(dtype), kind=Kind.SCALAR)

        inner = isolate(tracer, name, formals, call)
        tracer.line, self.checks = line, []
        if inner.written:
            raise RefcompError(f"The {name} writes to an array.", "Do that beforehand.")
        builder = Builder(line)
        (result,) = Cloner().inline(builder, inner.graph, [*own, *inner.closed_over])
        self._varying: set[Any] = {*own, *(x.variable for x in own if x.variable)}
        self._take(builder.nodes, None)
        return elements.at(result)

    def _take(self, nodes: list[Node], runs: Value | None) -> None:
        """`runs` says whether they would run, inside a branch."""
        elements = self.elements
        for node in nodes:
            is_plain = runs is None or isinstance(node.op, ops.Constant | ops.Iota)
            if is_plain and self._varying.isdisjoint([*node.operands, *node.variables]):
                self._recorder.add_nodes([node])
                elements.inlined.update(dict.fromkeys(node.results if is_free(node) else (), node))
                continue
            self._varying.update(node.results, (x.variable for x in node.results if x.variable))
            if isinstance(node.op, ops.Cond):
                self._branch(node, runs)
            elif isinstance(node.op, ops.Check) and not isinstance(node.op, ops.Rethrow):
                holds, *details = map(elements.at, node.operands)
                self.checks.append(
                    (node.op, [holds | ~elements.at(runs) if runs else holds, *details])
                )
            elif isinstance(node.op, ops.Bind) and node.result.variable:
                elements.given[node.result] = elements.at(node.operands[0])
                elements.bind(node.result.variable, elements.given[node.result])
            elif len(node.results) == 1 and not node.op.has_effect:
                elements.inlined[node.result] = node
            else:
                raise not_elementwise(node)

    def _branch(self, node: Node, runs: Value | None) -> None:
        ends, test = [], node.operands[0]
        for is_true, graph in zip((True, False), node.op.subgraphs):
            builder = Builder(node.location)
            taken = Term(builder, test) if is_true else ~Term(builder, test)
            taken = taken & Term(builder, runs) if runs else taken
            # What the other side computes must not reach a gradient.
            given = [
                taken.select(x, x.emit(ops.StopGradient(), x)) if is_float(x.dtype) else x
                for x in (Term(builder, value) for value in node.operands[1:])
            ]
            ends.append(Cloner().inline(builder, graph, [x.value for x in given]))
            self._take(builder.nodes, taken.value)
        for result, a, b in zip(node.results, *ends):
            if not result.shape == a.shape == b.shape:
                raise not_elementwise(node)
            self.elements.inlined[result] = Node(
                ops.Select(), (test, a, b), (result,), node.location
            )
            if result.variable:
                self.elements.bind(result.variable, self.elements.at(result))

    def spread(self, outputs: list[Term], at: list[Term]) -> list[Term]:
        """For arrays of positions, in the trace."""
        elements, mod = self.elements, self.elements.mod(*outputs)
        if elements.score.value in (x for node in mod.graph.nodes for x in node.operands):
            raise RefcompError(
                "Whether the score_mod raises an error depends on the score.",
                "Use np.clip for an index, and NumPy's functions and not Python's for numbers.",
            )
        captures = [Term(self._recorder, x) for x in elements.captures]
        return spread(mod, [at[0], *at], mod.graph.outputs, captures, elements.numbers)

    def check(self, keep: Term | None = None) -> None:
        """Record the last mod's checks, for all the positions that are kept."""
        for op, (holds, *details) in self.checks:
            everywhere = positions(self._recorder.size_term(0), self.extents)
            holds, *details = self.spread([holds | ~keep if keep else holds, *details], everywhere)
            extremes = [holds.select(identity(np.maximum, x.dtype), x) for x in details]
            found = [holds.reduce(np.bitwise_and), *(x.reduce(np.maximum) for x in extremes)]
            self._recorder.require_catchable(op.error)
            self._recorder.add_effect(op, *(x.value for x in found))
