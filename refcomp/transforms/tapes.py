"""How the backward pass gets at the values of the forward pass.

At the top of a graph they are simply there. In a branch or a loop, a value that is asked for is
computed again if that is free, and else the forward pass is made to write it on a tape: an array
with a row for each time that the block runs. An array that a loop updates in small parts is not
taped. The parts that it loses are, and the backward pass puts them back, turn by turn.

If the number of rows depends on the data, the forward pass runs once more beforehand, to count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Value, map_sizes
from refcomp.ir.ops.control import always_goes_on
from refcomp.ir.ops.indexing import indexed_shape
from refcomp.ir.steps import Reshape, Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import INT64, Type
from refcomp.shapes.affine import (
    GREATEST,
    Affine,
    Atom,
    Shape,
    Size,
    Variable,
    maximum,
    product,
    substitute,
    variables,
)
from refcomp.shapes.guesses import typical_count
from refcomp.transforms.building import Values, bound, filled, producers, size_value

# A place in a forward block: before or after a node, or with None at the block's start.
Place = tuple[Node | None, bool]
_SMALL = 4  # a part is small if the whole is this many times as large


@dataclass(eq=False)
class Counter:
    """An integer that the forward pass adds to. `total` is what it comes to."""

    total: Variable = field(default_factory=lambda: Variable("total", 0, GREATEST))


@dataclass
class Writer:
    """One copy of a forward block, as it is being rebuilt."""

    builder: Builder
    counters: dict[Counter, Value]
    is_counting: bool
    row: Size = 0  # how many times the block has run before

    def read(self, counter: Counter) -> Value:
        return self.builder.add(ops.Copy(), self.counters[counter])

    def advance(self, counter: Counter, by: Size) -> Size:
        """Add to the counter, and give what it was."""
        before = bound(self.builder, self.read(counter), Variable("at", 0, GREATEST))
        self.builder.add_effect(
            ops.Write(), self.counters[counter], size_value(self.builder, before + by)
        )
        return before


class Top:
    """The values of the graph that is differentiated, which the backward pass sees as they are."""

    def __init__(self, graph: Graph, builder: Builder) -> None:
        self.graph, self.builder, self.producers = graph, builder, producers(graph)
        self.actions: dict[Place, list[Callable[[Writer], object]]] = defaultdict(list)
        self.blocks: dict[tuple[Node, int], Block] = {}
        self.now: dict[Value, Value] = {}  # the arrays that have been put back as they were
        self.rows: Size = 1
        self.row: Size = 0
        self.is_exact = True  # whether `rows` follows from the sizes
        self.inner_variables: set[Variable] = set()
        self.tapes: dict[Node, list[Value]] = defaultdict(list)  # by the node that writes them
        self.counters: dict[Node, list[Counter]] = defaultdict(list)
        self._known: dict[Value, Value] = {}  # what the backward pass has of its own
        self._overwritten = {
            n.operands[0] for n in graph.nodes if isinstance(n.op, ops.Update | ops.Scatter)
        }

    def size(self, size: Size) -> Size:
        return size

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.size, shape))

    def value(self, value: Value) -> Value:
        node = self.producers.get(value)
        if node and isinstance(node.op, ops.View) and node.operands[0] in self._known:
            return self.builder.add(node.op, self._known[node.operands[0]])
        if node and isinstance(node.op, ops.View) and node.operands[0] in self._overwritten:
            if _is_small(value.shape, node.operands[0]):  # rather than hold on to the old base
                return self.saved(
                    (node, True), value.type, lambda w: w.builder.add(ops.Copy(), value)
                )
        return self._known.get(value, value)

    def reacquire(self, gathered: Values, again: Values) -> None:
        self._known.update(zip(gathered, again))
        self.builder.add_effect(ops.Reacquire(), *gathered, *again)

    def saved(self, place: Place, like: Type, make: Callable[[Writer], Value]) -> Value:
        """In the backward pass, what `make` gave at that place of the forward pass."""
        result = Value(Type(like.dtype, like.shape))

        def action(writer: Writer) -> None:
            writer.builder.nodes.append(
                Node(ops.Copy(), (make(writer),), (result,), writer.builder.location)
            )

        self.actions[place].append(action)
        return result

    def saved_size(self, place: Place, make: Callable[[Writer], Value]) -> Size:
        return bound(
            self.builder, self.saved(place, Type(INT64, ()), make), Variable("at", 0, GREATEST)
        )

    def is_at_hand(self, value: Value) -> bool:
        """Whether asking for it puts nothing more on a tape."""
        return True

    def restore(self, earlier: Value, value: Value, later: Value) -> None:
        """`value` is the array `later` put back as `earlier`."""

    def undo(self, node: Node) -> None:
        """The backward pass has reached this node, and is going on to those before it."""

    def forward(self, writer: Writer) -> None:
        """Add the nodes of the forward pass, with what the backward pass has asked for."""
        self._act((None, False), writer)
        for node in self.graph.nodes:
            writer.builder.location = node.location
            self._prepare(node, writer)
            self._act((node, False), writer)
            writer.builder.nodes.append(self._with_blocks(node, writer))
            self._act((node, True), writer)

    def _act(self, place: Place, writer: Writer) -> None:
        for action in self.actions.get(place, ()):
            action(writer)

    def _with_blocks(self, node: Node, writer: Writer) -> Node:
        if (node, 0) not in self.blocks:
            return node
        graphs = []
        for k, graph in enumerate(node.op.subgraphs):
            inner = replace(writer, builder=Builder(graph.location))
            self.blocks[node, k].forward(inner)
            graphs.append(replace(graph, nodes=tuple(inner.builder.nodes)))
        return replace(node, op=node.op.with_subgraphs(*graphs))

    def _prepare(self, node: Node, writer: Writer) -> None:
        builder, counters = writer.builder, self.counters.get(node, ())

        def zeros() -> dict[Counter, Value]:
            return {c: builder.add(ops.Copy(), filled(builder, 0, INT64).value) for c in counters}

        if counters:
            counting = Writer(builder, zeros(), is_counting=True)
            builder.nodes += Cloner(keeps_effects=False).nodes([self._with_blocks(node, counting)])
            for counter in counters:
                bound(builder, counting.read(counter), counter.total)
            writer.counters |= zeros()
        for tape in self.tapes.get(node, ()):
            builder.nodes.append(
                Node(ops.Empty(tape.dtype, tape.shape), (), (tape,), node.location)
            )


class Block(Top):
    """The values of one subgraph. `builder` is that of its backward block."""

    def __init__(self, outer: Top, node: Node, which: int) -> None:
        assert isinstance(node.op, ops.Control)
        graph = node.op.subgraphs[which]
        super().__init__(graph, outer.builder)
        outer.blocks[node, which] = self
        self.outer, self.node = outer, node
        self.rows, self.row, self.is_exact = outer.rows, outer.row, outer.is_exact
        self.own_tapes: list[Value] = (
            outer.own_tapes if isinstance(outer, Block) else outer.tapes[node]
        )
        self.own_counters: list[Counter] = (
            outer.own_counters if isinstance(outer, Block) else outer.counters[node]
        )
        skipped = node.op.carries if isinstance(node.op, ops.Loop) else 0
        self.passed = {to: given for given, to in node.op.passed(node.operands, graph)[skipped:]}
        self.definitions = {
            x.variable: x
            for x in (*graph.inputs, *self.producers)
            if x.variable and x not in self.passed
        }
        self.inner_variables = outer.inner_variables | self.definitions.keys()
        self.sizes: dict[Atom, Size] = {}
        self._free: dict[Value, bool] = {}

    def size(self, size: Size) -> Size:
        return size if isinstance(size, int) else substitute(size, self._variable)

    def _variable(self, atom: Atom) -> Size:
        if atom not in self.definitions:
            return self.outer.size(Affine.of(atom))
        if atom not in self.sizes:
            assert isinstance(atom, Variable)
            self.sizes[atom] = bound(
                self.builder, self._taped(self.definitions[atom]), atom.twin(*atom.bounds)
            )
        return self.sizes[atom]

    def value(self, value: Value) -> Value:
        if value in self.now or value in self._known:
            return self.now.get(value) or self._known[value]
        if value in self.passed:
            return self.outer.value(self.passed[value])
        if value.variable:
            return size_value(self.builder, self.size(Affine.of(value.variable)))
        node = self.producers.get(value)
        is_view = node is not None and isinstance(node.op, ops.View)
        if node and (
            self._is_free(value) or (is_view and not _is_small(value.shape, node.operands[0]))
        ):
            result = self.builder.add(
                map_sizes(node.op, self.size), *map(self.value, node.operands)
            )
            return result if is_view else self._known.setdefault(value, result)
        self._free.clear()
        return self._known.setdefault(value, self._taped(value))

    def reacquire(self, gathered: Values, again: Values) -> None:
        self._known.update(zip(gathered, again))
        self._free.clear()

    def _is_free(self, value: Value) -> bool:
        if value in self.now or value in self._known or value in self.passed or value.variable:
            return True
        if value not in self._free:
            node = self.producers.get(value)
            cheap = ops.Pointwise | ops.View | ops.Gather | ops.Constant | ops.Iota | ops.SizeOf
            self._free[value] = bool(
                node and isinstance(node.op, cheap) and all(map(self._is_free, node.operands))
            )
            # A small part is no reason for a block around this one to tape the whole.
            if node and isinstance(node.op, ops.View | ops.Gather):
                whole = node.operands[0]
                self._free[value] &= not _is_small(value.shape, whole) or self.is_at_hand(whole)
        return self._free[value]

    def is_at_hand(self, value: Value) -> bool:
        if value in self.now or value in self._known:
            return True
        if value in self.passed:
            return self.outer.is_at_hand(self.passed[value])
        if (node := self.producers.get(value)) and isinstance(node.op, ops.View):
            return self.is_at_hand(node.operands[0])
        return self._is_free(value)

    def _taped(self, value: Value) -> Value:
        node = self.producers.get(value)
        return self.saved((node, node is not None), value.type, lambda _: value)

    def saved(self, place: Place, like: Type, make: Callable[[Writer], Value]) -> Value:
        if self.inner_variables.isdisjoint(variables(*like.shape)):
            tape = Value(
                Type(like.dtype, (self.rows, *(maximum(n, 0) for n in like.shape))), "tape"
            )

            def write(writer: Writer) -> None:
                if not writer.is_counting:
                    part = _row(Term(writer.builder, tape), writer.row, like.shape)
                    writer.builder.add_effect(ops.Write(), part.value, make(writer))

            self.own_tapes.append(tape)
            self.actions[place].append(write)
            return _row(Term(self.builder, tape), self.row, like.shape).value
        # Its size changes, so the values lie end to end, and where each one starts is taped too.
        counter, starts = Counter(), list[Size]()
        tape = Value(Type(like.dtype, (Affine.of(counter.total),)), "tape")

        def append(writer: Writer) -> None:
            starts[:] = [writer.advance(counter, product(like.shape))]
            if not writer.is_counting:
                part = _stretch(Term(writer.builder, tape), starts[0], like.shape)
                writer.builder.add_effect(ops.Write(), part.value, make(writer))

        self.own_tapes.append(tape)
        self.own_counters.append(counter)
        self.actions[place].append(append)
        start = self.saved_size(place, lambda writer: size_value(writer.builder, starts[0]))
        return _stretch(Term(self.builder, tape), start, self.shape(like.shape)).value

    def undo(self, node: Node) -> None:
        if not is_undoable(node) or node.result not in self.now:
            return
        assert isinstance(node.op, ops.Update | ops.Scatter)
        steps, base, indices = node.op.steps, node.operands[0], node.operands[2:]

        def lost(writer: Writer) -> Value:
            part = Term(writer.builder, base).view(*steps).value
            return writer.builder.add(ops.Gather(), part, *indices) if indices else part

        old = self.saved((node, False), Type(base.dtype, _written_shape(node)), lost)
        op = map_sizes(ops.Scatter(steps, None) if indices else node.op, self.size)
        operands = [old, *map(self.value, indices)]
        self.restore(base, self.builder.add(op, self.now[node.result], *operands), node.result)

    def restore(self, earlier: Value, value: Value, later: Value) -> None:
        self.now.pop(later, None)
        self.now[earlier] = value
        self._free.clear()


class Turns(Block):
    """A loop's body. The backward loop has `count` turns, and calls `enter` in each."""

    def __init__(self, outer: Top, node: Node) -> None:
        super().__init__(outer, node, 0)
        assert isinstance(op := node.op, ops.Loop)
        self.op = op
        is_counted = op.stop is not None and always_goes_on(op.body)
        if (
            op.stop is not None
            and is_counted
            and outer.is_exact
            and outer.inner_variables.isdisjoint(variables(op.start, op.stop))
        ):
            self.count = count = maximum(op.stop - op.start, 0)
            self.rows, self._end = outer.rows * count, (outer.row + 1) * count

            def begin(writer: Writer) -> None:
                writer.row = writer.row * count + op.index - op.start

        else:
            self.own_counters.append(counter := Counter())
            first, self._end = (
                outer.saved_size((node, after), lambda writer: writer.read(counter))
                for after in (False, True)
            )
            self.count, self.rows, self.is_exact = (
                self._end - first,
                Affine.of(counter.total),
                False,
            )

            def begin(writer: Writer) -> None:
                writer.row = writer.advance(counter, 1)

        self.actions[None, False].append(begin)

    def enter(self, builder: Builder, turn: Size) -> None:
        self.builder, self.row = builder, self._end - 1 - turn
        (index,) = variables(self.op.index)
        self.sizes[index] = self.outer.size(self.op.start) + self.count - 1 - turn


def _row(tape: Term, row: Size, shape: Shape) -> Term:
    rank = len(tape.shape)
    return tape.view(Slice((1, *shape), (row, *[0] * (rank - 1)), (1,) * rank), Reshape(shape))


def _stretch(tape: Term, start: Size, shape: Shape) -> Term:
    return tape.slice(0, start, start + product(shape)).reshape(shape)


def _is_small(shape: Shape, whole: Value) -> bool:
    return typical_count(shape) * _SMALL <= typical_count(whole.shape)


def _written_shape(node: Node) -> Shape:
    assert isinstance(node.op, ops.Update | ops.Scatter)
    shape = node.op.steps[-1].shape if node.op.steps else node.result.shape
    indices = tuple(index.type for index in node.operands[2:])
    return indexed_shape(Type(node.result.dtype, shape), indices) if indices else shape


def is_undoable(node: Node) -> bool:
    is_write = isinstance(node.op, ops.Update | ops.Scatter)
    return is_write and _is_small(_written_shape(node), node.result)


def updated_operands(node: Node) -> dict[int, int]:
    """For each result that is an operand after small updates, the position of that operand."""
    if not isinstance(node.op, ops.Cond | ops.Loop):
        return {0: 0} if is_undoable(node) else {}
    answers = []
    for graph in node.op.subgraphs:
        shift = len(node.operands) - len(graph.inputs)
        origin = {value: k + shift for k, value in enumerate(graph.inputs) if value.shape}
        for inner in graph.nodes:
            for k, j in updated_operands(inner).items():
                if inner.operands[j] in origin:
                    origin[inner.results[k]] = origin[inner.operands[j]]
        answers.append(
            {(k, origin[x]) for k, x in enumerate(node.op.yielded(graph)) if x in origin}
        )
    pairs = sorted(set.intersection(*answers))
    is_loop = isinstance(node.op, ops.Loop)
    sources = [j for _, j in pairs]  # of two arrays that come from one, each is a whole new one
    return {
        k: j
        for k, j in pairs
        if node.results[k].shape == node.operands[j].shape
        and (j == k if is_loop else sources.count(j) == 1)
    }
