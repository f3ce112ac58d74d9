"""The graph under construction, and which of its values are known before it runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refcomp.errors import Location, RefcompError, UnsupportedError
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Op, Value, all_nodes, subgraph
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term
from refcomp.ir.types import INT64, Array, Kind, is_inexact
from refcomp.shapes.affine import GREATEST, LEAST, Affine, Size, Variable, variables
from refcomp.shapes.environment import Facts, Relation, ShapeEnvironment

# A graph of this size already takes many seconds to compile.
MAX_NODES = 50_000
# Of regions, whose cost is quadratic in their depth, and of loops, each of which doubles it. Either
# limit takes a few seconds. A convolution in three dimensions has nine loops.
MAX_NESTED_REGIONS, MAX_NESTED_LOOPS = 128, 10
MAX_RANK = 64  # NumPy's

_UFUNCS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_UFUNCS |= {"==": np.equal, "!=": np.not_equal}


class Unreachable(BaseException):
    """Every way to this point raises, and the graph says so already."""


class TooLong(RefcompError):
    """Unrolling has gone too far."""


@dataclass(eq=False)
class Region:
    """The function's body, or that of a branch or a loop."""

    is_loop: bool = False
    is_inlined: bool = False  # a function that is transformed
    is_checkpoint: bool = False
    nodes: list[Node] = field(default_factory=list)
    defined: set[Value | Variable | None] = field(default_factory=set)
    facts: Facts = field(default_factory=Facts)
    memo: dict[Any, Any] = field(default_factory=dict)

    def define(self, *values: Value) -> None:
        self.defined.update(values, (value.variable for value in values if value.variable))

    def defines(self, *sizes: Size) -> bool:
        return not self.defined.isdisjoint(variables(*sizes))

    def taken(self, outputs: Sequence[Value] = ()) -> list[Value]:
        """What it uses of the regions around it."""
        used = [*(operand for node in self.nodes for operand in node.operands), *outputs]
        return [value for value in dict.fromkeys(used) if value not in self.defined]


class Recorder(Builder):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.namespace: Any = np  # what the traced program is given for the numpy module
        self.uncatchable = ""  # set inside `try`, where a run-time error could not be handled
        self.shapes = ShapeEnvironment()
        self.host_integer: Callable[[Size], Any] = lambda size: size  # a backed size's stand-in
        self.before_error: Callable[[], None] = lambda: None  # ahead of what may raise
        self.overridden: Callable[..., Any] = lambda *_: NotImplemented  # by the user's classes
        self.trace_through: Callable[..., Any] = NotImplemented  # what NumPy wrote in Python
        self.call_library: Callable[..., Any] = NotImplemented  # given a `Definition` and arguments
        self.is_differentiated: Callable[[], bool] = lambda: False
        self.takes_variables = True  # whether the emitter does
        self.specialises_sizes = False
        self.regions = [Region(nodes=self.nodes)]
        self.ended: set[Value | Variable | None] = set()  # defined by a region that is over
        self.count = 0  # of the nodes so far, in all regions
        self.storages: dict[Value, Any] = {}  # the tracer's record of each array's memory
        self.writes = self.integer_writes = 0
        self.written: set[Value] = set()
        self.converting: set[Location] = set()  # the lines that ask for float64
        self.stale: set[Value] = set()  # copies of memory that has since been written
        self.chosen_from: set[Value] = set()  # memory of which there are such copies
        self.consulted: set[Value] = set()  # known values that tracing has looked into
        self.has_large_integers = False  # ints that unrolling would make constants may overflow
        self.from_data: set[Variable] = set()
        self.deferred: list[Any] | None = None  # see `messages`
        self._roots: dict[Value, Value] = {}  # for each view, the value that owns the memory
        self._views: dict[Value, Node] = {}
        self._claimed: dict[Value, Layout] = {}  # the values that own memory
        # For each value that no input affects, the nodes that made and wrote it, numbered.
        self._history: dict[Value, list[tuple[int, Node]]] = {}
        self._spoiled: set[Value] = set()  # those that were later written with an unknown value
        self._serials = itertools.count()

    def emit(self, op: Op, *operands: Term) -> Term:
        return Term(self, self.add(op, *(operand.value for operand in operands)))

    def add(self, op: Op, *operands: Value, kind: Kind = Kind.ARRAY) -> Value:
        result = super().add(op, *operands, kind=kind)
        self._admit(node := self.nodes[-1])
        if all(map(self.is_known, operands)) and not node.variables:
            self._history[result] = [(next(self._serials), node)]
        if isinstance(op, ops.View):
            self._roots[result] = self.root(operands[0])
            self._views[result] = node
        return result

    def add_effect(self, op: Op, *operands: Value) -> None:
        if isinstance(op, ops.Check | ops.Raise):
            self.before_error()
        super().add_effect(op, *operands)
        self._admit(node := self.nodes[-1])
        if isinstance(op, ops.Write | ops.WriteAt):
            self.written.add(root := self.root(operands[0]))
            self.integer_writes += not is_inexact(root.dtype)
            if all(map(self.is_known, operands)) and root in self.regions[-1].defined:
                self._history[root].append((next(self._serials), node))
            else:
                self._spoiled.add(root)

    def add_node(self, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
        super().add_node(op, operands, results)
        self._admit(self.nodes[-1])

    def _admit(self, node: Node) -> None:
        self.count += 1
        if self.count > MAX_NODES:
            raise TooLong(
                f"The program is longer than {MAX_NODES:,} operations once its loops are unrolled.",
                "Compile the body of the loop, and call it from a plain Python loop.",
            )
        if node.results and len(node.results[0].shape) > MAX_RANK:
            raise RefcompError(
                f"This makes an array of more than {MAX_RANK} axes, which is NumPy's limit.",
                "Join some of the axes with reshape.",
            )
        if self.ended:
            self.require_in_scope(*node.operands, *node.variables)
        self.regions[-1].define(*node.results)

    def require_in_scope(self, *used: Value | Variable) -> None:
        if not self.ended.isdisjoint(used):
            raise RefcompError(
                "This uses a value from inside a branch, a loop or a transform that has ended.",
                "Assign it to a variable there or return it, and do not leave it in something "
                "that a function closes over.",
            )

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Record into the region, which may have been entered before."""
        if not region.is_inlined:
            self.require_dynamic()
        if len(self.regions) > MAX_NESTED_REGIONS:
            raise TooLong(
                f"Branches, loops and transforms are nested more than {MAX_NESTED_REGIONS} deep. "
                "Each `elif` and each early `return` on array values is a level.",
                "Choose with np.where or an index, or compile the inner part by itself.",
            )
        if region.is_loop and sum(outer.is_loop for outer in self.regions) >= MAX_NESTED_LOOPS:
            raise TooLong(
                f"Loops are nested more than {MAX_NESTED_LOOPS} deep.",
                "Write the inner ones as operations on arrays, or join several with divmod.",
            )
        self.regions.append(region)
        self.nodes = region.nodes
        try:
            with self.shapes.scope(region.facts):
                yield
        finally:
            self.regions.pop()
            self.nodes = self.regions[-1].nodes

    @contextlib.contextmanager
    def before_region(self, depth: int = -1) -> Iterator[None]:
        """Record ahead of a branch or a loop that is being traced: by default the innermost."""
        self.regions, inner = self.regions[:depth], self.regions[depth:]
        self.nodes = self.regions[-1].nodes
        try:
            yield
        finally:
            self.regions += inner
            self.nodes = inner[-1].nodes

    def require_dynamic(self) -> None:
        if not self.takes_variables:
            raise UnsupportedError(
                "It lacks branches, loops and symbolic sizes, and this depends on values that are "
                "only known at run time.",
                "Use backend='auto'.",
            )

    def absorb(self, region: Region) -> None:
        """Go on as if the region's nodes had been recorded here."""
        self.nodes += region.nodes
        self.regions[-1].defined |= region.defined
        self.regions[-1].memo |= region.memo
        self.shapes.facts.extend(region.facts)

    def close(self, region: Region, name: str, inputs: list[Value], outputs: list[Value]) -> Graph:
        self.ended |= region.defined
        return subgraph(name, inputs, region.nodes, outputs, self.location)

    def close_over_bases(
        self, region: Region, name: str, inputs: list[Value], outputs: list[Value]
    ) -> Graph:
        """Like `close`. The graph is also passed the bases that it uses, and not their views."""
        views: dict[Value, Node] = {}
        bases = []
        for value in region.taken(outputs):
            chain = []
            while value in self._views:
                chain.append(self._views[value])
                value = chain[-1].operands[0]
            views.update({node.result: node for node in reversed(chain)})
            bases.append(value)
        graph = self.close(region, name, [*inputs, *dict.fromkeys(bases)], outputs)
        return replace(graph, nodes=(*views.values(), *graph.nodes))

    def add_nodes(self, nodes: Sequence[Node]) -> None:
        """Nodes that were built elsewhere, on the values in scope."""
        self.count += sum(1 for _ in all_nodes(list(nodes))) - len(nodes)
        for node in nodes:
            self.nodes.append(node)
            self._admit(node)
            if isinstance(node.op, ops.View):
                self._roots[node.result], self._views[node.result] = (
                    self.root(node.operands[0]),
                    node,
                )

    def note_write(self, root: Value) -> None:
        self.written.add(root)
        self._spoiled.add(root)
        self.writes += 1
        self.integer_writes += not is_inexact(root.dtype)

    def add_branch(
        self,
        condition: Term,
        arms: Sequence[tuple[Region, list[Value]]],
        results: Sequence[Value] = (),
    ) -> None:
        """`arms` are the regions for true and for false, each with its outputs."""
        taken = list(dict.fromkeys(x for region, outputs in arms for x in region.taken(outputs)))
        true, false = (
            self.close(region, name, taken, outputs)
            for name, (region, outputs) in zip(("if_true", "if_false"), arms)
        )
        self.add_node(ops.Cond(true, false), [condition.value, *taken], results)

    def remembered(self, key: Any, make: Callable[[], Any], per_turn: bool = False) -> Any:
        """What `make` gave earlier in this region or one around it: `per_turn`, in this loop."""
        for region in reversed(self.regions):
            if key in region.memo:
                return region.memo[key]
            if region.is_inlined or (per_turn and region.is_loop):
                break
        return self.regions[-1].memo.setdefault(key, make())

    def size_term(self, size: Size) -> Term:
        return self.emit(
            ops.Constant.of(size, INT64) if isinstance(size, int) else ops.SizeOf(size)
        )

    def relation_term(self, relation: Relation) -> Term:
        left = self.size_term(relation.left)
        return left.call(_UFUNCS[relation.sign], left, self.size_term(relation.right))

    def bind(self, term: Term, low: Size = LEAST, high: Size = GREATEST) -> Affine:
        """An int64 scalar as a size, which the caller knows to lie from `low` to `high`."""
        self.require_dynamic()
        variable = self.shapes.new_unbacked(low, high)
        self.add_node(ops.Bind(), [term.value], [Value(term.value.type, variable=variable)])
        return Affine.of(variable)

    def is_from_data(self, *sizes: Size) -> bool:
        return not self.from_data.isdisjoint(variables(*sizes))

    def check(
        self,
        holds: Term,
        error: type[Exception],
        message: str,
        detail: Term | None = None,
        *more: Term,
    ) -> None:
        """Raise `error` unless `holds`: now if that is known, or else at run time."""
        operands = [x.value for x in (holds, detail or holds.constant(0, INT64), *more)]
        check = ops.Check(error, message)
        if self.is_known(holds.value) and self.evaluate(holds.value):
            return
        if all(map(self.is_known, operands)):
            check.evaluate(*map(self.evaluate, operands))
        self.require_catchable(error)
        self.add_effect(check, *operands)

    def require_catchable(self, error: type[BaseException]) -> None:
        if self.uncatchable and not issubclass(error, RefcompError):
            raise RefcompError(
                f"This line can raise {error.__name__} at run time, which {self.uncatchable}.",
                "Move the try statement outside the compiled function.",
            )

    def require(
        self, relations: Sequence[Relation], error: type[Exception], message: str, *details: Size
    ) -> None:
        """Like `check`, for sizes. What cannot be proved or guarded is a fact from here on."""
        doubtful = [relation for relation in relations if not self.shapes.ensure(relation)]
        fails = any(self.shapes.decide(relation) is False for relation in doubtful)
        # In a block that may never run, an error is no reason to specialise on its message.
        is_later = len(self.regions) > 1 and not self.uncatchable and variables(*details)
        if fails and not is_later:
            numbers = [self.shapes.specialise(detail) for detail in details]
            if None not in numbers:
                raise error(message.format(*numbers))
        if doubtful:
            holds = functools.reduce(operator.and_, map(self.relation_term, doubtful))
            self.check(holds, error, message, *map(self.size_term, details))
        if fails:
            raise Unreachable
        for relation in doubtful:
            self.shapes.assume(relation)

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
        return value in self._history and self.root(value) not in self._spoiled

    def evaluate(self, value: Value) -> Array:
        """A known value as it is now, by running just the nodes that lead to it."""
        needed: dict[int, Node] = {}
        pending = [value]
        while pending:
            self.consulted.add(pending[-1])
            for serial, node in self._history[pending.pop()]:
                if serial not in needed:
                    needed[serial] = node
                    pending.extend(node.operands)
        arrays: dict[Value, Any] = {}
        for _, node in sorted(needed.items()):
            result = node.op.evaluate(*(arrays[operand] for operand in node.operands))
            if layout := node.results and self._claimed.get(node.result):
                # In its own order, so that a reshape which is a view in NumPy is one here.
                result = np.asarray(result).transpose(layout.order).copy()
                result = result.transpose(np.argsort(layout.order).astype(int))
            arrays.update(dict.fromkeys(node.results, np.asarray(result)))
        return np.array(arrays[value])

    @property
    def spoiled(self) -> frozenset[Value]:
        return frozenset(self._spoiled)

    def root(self, value: Value) -> Value:
        return self._roots.get(value, value)
