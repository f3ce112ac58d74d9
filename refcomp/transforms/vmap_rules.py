"""How each primitive takes a batch: a value that differs between examples gets a first axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Builder, Graph, Node, Value, sizes_in
from refcomp.ir.steps import Broadcast, Reshape, Skew, Slice, Step, Steps, Transpose
from refcomp.ir.terms import Term, size_as_term
from refcomp.ir.types import BOOL, INT64, Type, is_inexact
from refcomp.shapes.affine import Affine, Atom, Shape, Size, product, variables
from refcomp.transforms.building import Values, filled
from refcomp.transforms.collectives import added
from refcomp.transforms.tapes import is_undoable


class Ragged(Exception):
    """The examples must be run one by one, most often because a size differs between them."""


def stacked(value: Value, length: Size) -> Value:
    return Value(Type(value.dtype, (length, *value.shape)), value.name)


@dataclass
class Batch:
    """Batches one block."""

    builder: Builder
    length: Size
    is_differentiated: bool
    mask: Value | None = None  # the examples for which the block runs, of which there is one
    integers: dict[Atom, Value] = field(default_factory=dict)  # the variables that differ
    new: dict[Value, Value] = field(default_factory=dict)
    batched: set[Value] = field(default_factory=set)
    exposed: set[Value] = field(default_factory=set)  # from outside the mask
    shielded: dict[Value, Value] = field(default_factory=dict)  # what arithmetic reads instead

    def receive(self, old: Values, new: Values, is_batched: Sequence[bool]) -> None:
        for value, given, flag in zip(old, new, is_batched, strict=True):
            self.new[value] = given
            if flag:
                self.batched.add(value)
                self.integers.update({value.variable: given} if value.variable else {})
        for value in old:
            self.require_even(*value.shape)

    def differs(self, *sizes: Size) -> bool:
        return not self.integers.keys().isdisjoint(variables(*sizes))

    def require_even(self, *sizes: Size) -> None:
        if self.differs(*sizes):
            raise Ragged

    def term(self, value: Value, rank: int | None = None) -> Term:
        """The value, fit to be broadcast against batched ones of this rank."""
        x = Term(self.builder, self.new[value])
        if value not in self.batched or rank is None:
            return x
        return x.unsqueeze(range(1, 1 + rank - len(value.shape)))

    def whole(self, value: Value) -> Term:
        return self.term(value).broadcast_to((self.length, *value.shape))

    def examples(self, rank: int) -> Term:
        numbers = Term(self.builder, self.builder.add(ops.Iota(self.length)))
        return numbers.unsqueeze(range(1, 1 + rank))

    def masked(self, x: Term, otherwise: Term | int) -> Term:
        if self.mask is None:
            return x
        return Term(self.builder, self.mask).unsqueeze(range(1, len(x.shape))).select(x, otherwise)

    def integer(self, size: Size) -> Term:
        """A size as an int64, with one for each example if it differs."""
        known = {atom: Term(self.builder, value) for atom, value in self.integers.items()}
        return size_as_term(size, known, filled(self.builder, 0, INT64).constant)

    def with_subgraphs(self, node: Node) -> None:
        raise NotImplementedError

    def run(self, graph: Graph) -> None:
        self.exposed.update(graph.inputs)
        for node in graph.nodes:
            self.builder.location = node.location
            is_shielded = self.mask is not None and self.is_differentiated
            safe = self.shield(node) if is_shielded else node
            if self.mask is not None and is_undoable(node):
                self.masked_write(safe, node.operands[0])
            else:
                self.add(safe)

    def add(self, node: Node) -> None:
        is_hooked = isinstance(node.op, ops.Hook) and not self.batched.isdisjoint(node.operands)
        if isinstance(node.op, ops.Call):
            if node.op.has_effect or self.differs(*map(Affine.of, node.variables)):
                raise Ragged
            if not self.batched.isdisjoint(node.operands):
                return self.call(node, node.op)
        elif isinstance(node.op, ops.Rethrow) and node.operands[0] not in self.new:
            return None  # a rule has taken the place of its call
        elif isinstance(node.op, ops.Collective):
            return self.collective(node, node.op)
        elif isinstance(node.op, ops.Attention | ops.Unshard | ops.Agreed):
            if self.differs(*map(Affine.of, node.variables)) or self.batched & {*node.operands}:
                raise Ragged
        elif is_hooked or isinstance(node.op, ops.Control):
            return self.with_subgraphs(node)
        self.require_even(*(size for result in node.results for size in result.shape))
        is_even = self.integers.keys().isdisjoint(node.variables)
        if is_even and self.batched.isdisjoint(node.operands):
            results = [Value(x.type, x.name, x.variable) for x in node.results]
            operands = tuple(self.new[operand] for operand in node.operands)
            self.builder.nodes.append(Node(node.op, operands, tuple(results), node.location))
            self.new.update(zip(node.results, results))
        elif isinstance(node.op, ops.Check | ops.Raise):
            self.error(node)
        else:
            result = self.rule(node).broadcast_to((self.length, *node.result.shape)).value
            self.receive(node.results, [result], [True])

    def call(self, node: Node, op: ops.Call) -> None:
        """An example that is masked out must not reach the op, which may raise for it."""
        flags = [operand in self.batched for operand in node.operands]
        if self.mask or not (rule := op.callee.batched(node, self.length, flags)):
            raise Ragged
        outputs = Cloner().inline(self.builder, rule, [self.new[x] for x in node.operands])
        self.receive(node.results[1:], outputs, [True] * len(outputs))

    def collective(self, node: Node, op: ops.Collective) -> None:
        """The batch goes behind the axis that is gathered or scattered."""
        if self.mask or self.differs(*map(Affine.of, node.variables)):
            raise Ragged
        flags = [operand in self.batched for operand in node.operands]

        def widened(shape: Shape, is_batched: bool) -> Shape:
            return (*shape[:1], self.length, *shape[1:]) if is_batched else shape

        def turned(value: Value, is_batched: bool) -> Value:
            x, rank = Term(self.builder, value), len(value.shape)
            return x.transpose([1, 0, *range(2, rank)]).value if is_batched and rank > 1 else value

        op = replace(op, shapes=tuple(map(widened, op.shapes, flags)))
        given = list(map(turned, (self.new[x] for x in node.operands), flags))
        shapes = list(map(widened, (x.shape for x in node.results), flags))
        results = added(self.builder, op, given, shapes)
        self.receive(node.results, list(map(turned, results, flags)), flags)

    def shield(self, node: Node) -> Node:
        """An example that is masked out may compute NaN, and that must not reach a gradient.

        A value is shielded only where arithmetic reads it. So a small part costs little, and an
        array that passes through the block keeps the gradients of the examples that skip it.
        """
        op = node.op
        only_moves = isinstance(op, ops.View | ops.Gather | ops.Update | ops.Control)
        if only_moves or (isinstance(op, ops.Scatter) and op.combine in (None, np.add)):
            self.exposed.update(node.results)
            return node
        for value in node.operands:
            if value in self.exposed and is_inexact(value.dtype) and value not in self.shielded:
                x, twin = self.whole(value), Value(value.type, value.name)
                self.receive([twin], [self.masked(x, x.emit(ops.StopGradient(), x)).value], [True])
                self.shielded[value] = twin
        self.exposed.update(node.results if isinstance(op, ops.Scatter) else ())
        return replace(node, operands=tuple(self.shielded.get(x, x) for x in node.operands))

    def masked_write(self, node: Node, unshielded: Value) -> None:
        """A small write that leaves the other examples as they were in `unshielded`."""
        assert isinstance(op := node.op, ops.Update | ops.Scatter)
        (base, values, *indices), steps = node.operands, op.steps

        def part_of(whole: Value) -> Value:
            part = Term(reads := Builder(node.location), whole).view(*steps).value
            part = reads.add(ops.Gather(), part, *indices) if indices else part
            for read in reads.nodes:
                self.add(read)
            return part

        old = part_of(unshielded)
        if isinstance(op, ops.Scatter) and op.combine:
            self.add(replace(node, results=(base := Value(base.type),)))
            op, values = replace(op, combine=None), part_of(base)
        mixed = self.masked(
            self.term(values, len(old.shape)).broadcast_to(self.whole(old).shape), self.whole(old)
        )
        self.receive([chosen := Value(old.type)], [mixed.value], [True])
        target = base if unshielded is node.operands[0] else unshielded
        self.add(replace(node, op=op, operands=(target, chosen, *indices)))

    def rule(self, node: Node) -> Term:
        op, operands, rank = node.op, node.operands, len(node.result.shape)
        if isinstance(op, ops.SizeOf):
            return self.integer(op.size)
        x = self.term(operands[0])
        match op:
            case ops.Bind():
                return x
            case ops.Pointwise() | ops.Matmul():
                return x.emit(op, *(self.term(operand, rank) for operand in operands))
            case ops.Reduce() | ops.SquaredDeviations():
                return x.emit(replace(op, axes=tuple(axis + 1 for axis in op.axes)), x)
            case ops.ArgReduce() | ops.Accumulate() | ops.AssociativeScan():
                return x.emit(replace(op, axis=op.axis + 1), *map(self.whole, operands))
            case ops.View(steps):
                return self.view(x, operands[0] in self.batched, steps)
            case ops.Gather():
                is_own = operands[0] in self.batched
                return x.emit(op, x, *self.indices(operands[1:], is_own))
            case ops.Update() | ops.Scatter():
                return self.write(node, op)
        raise Ragged

    def indices(self, given: Values, with_examples: bool) -> list[Term]:
        """An example that is masked out may have any index, and takes 0 instead."""
        rank = max(len(index.shape) for index in given)
        found = [
            self.masked(self.term(i, rank), 0) if i in self.batched else self.term(i) for i in given
        ]
        return [self.examples(rank), *found] if with_examples else found

    def view(self, x: Term, is_batched: bool, steps: Steps) -> Term:
        for step in steps:
            self.require_even(*step.shape)
            if isinstance(step, Slice) and self.differs(*step.starts, *step.steps):
                x, is_batched = self.window(x, is_batched, step), True
            else:
                x = x.view(*self.shifted((step,), x.shape[1:]) if is_batched else (step,))
        return x

    def window(self, x: Term, is_batched: bool, step: Slice) -> Term:
        """A slice whose place differs between the examples is a gather."""
        pairs = list(zip(step.starts, step.steps))
        count = 1 + max(axis for axis, pair in enumerate(pairs) if self.differs(*pair))
        indices = []
        for axis, (start, stride) in enumerate(pairs[:count]):
            first, gap = (self.integer(n) for n in (start, stride))
            first, gap = (t.unsqueeze(range(1, 1 + count)) if t.shape else t for t in (first, gap))
            along = x.emit(ops.Iota(step.shape[axis])).unsqueeze(range(1, count - axis))
            index = first + along * gap
            indices.append(self.masked(index, 0) if self.differs(start, stride) else index)
        rows = x.emit(ops.Gather(), x, *[self.examples(count)] * is_batched, *indices)
        rest = Slice(
            step.shape, (0,) * count + step.starts[count:], (1,) * count + step.steps[count:]
        )
        return rows.view(*self.shifted((rest,), rows.shape[1:]))

    def shifted(self, steps: Steps, parent: Shape) -> Steps:
        found: list[Step] = []
        for step in steps:
            shape = (self.length, *step.shape)
            match step:
                case Slice(_, starts, strides):
                    found.append(Slice(shape, (0, *starts), (1, *strides)))
                case Transpose(_, axes):
                    found.append(Transpose(shape, (0, *(axis + 1 for axis in axes))))
                case Skew(_, moves):
                    found.append(Skew(shape, ((0,), *(tuple(k + 1 for k in x) for x in moves))))
                case Broadcast():
                    ones = (1,) * (len(step.shape) - len(parent))
                    found += [Reshape((self.length, *ones, *parent)), Broadcast(shape)]
                case _:
                    found.append(Reshape(shape))
            parent = step.shape
        return tuple(found)

    def write(self, node: Node, op: ops.Update | ops.Scatter) -> Term:
        (base, values, *given), whole = node.operands, self.whole(node.operands[0])
        shape = op.steps[-1].shape if op.steps else base.shape
        index_rank = max((len(index.shape) for index in given), default=0)
        rank = index_rank + len(shape) - len(given)
        indices = self.indices(given, with_examples=True) if given else []
        if not self.differs(*sizes_in(op.steps)):
            steps = self.shifted(op.steps, base.shape)
            return whole.emit(replace(op, steps=steps), whole, self.term(values, rank), *indices)
        # Each example writes to a place of its own, so go by the addresses.
        count = product(base.shape)
        places = self.view(whole.emit(ops.Iota(count)).reshape(base.shape), False, op.steps)
        places = places.emit(ops.Gather(), places, *indices) if indices else places
        scatter = ops.Scatter((Reshape((self.length, count)),), getattr(op, "combine", None))
        return whole.emit(scatter, whole, self.term(values, rank), self.examples(rank), places)

    def error(self, node: Node) -> None:
        """The details are those of the first example that fails."""
        is_check = isinstance(node.op, ops.Check)
        fails = (
            ~self.whole(node.operands[0])
            if is_check
            else filled(self.builder, 1, BOOL, (self.length,))
        )
        fails, numbers = self.masked(fails, False), self.examples(0)
        is_first = (
            numbers.equals(fails.select(numbers, self.length).reduce(np.minimum))
            if self.length
            else fails
        )

        def of_the_first(x: Term) -> Term:
            return is_first.select(x, 0).reduce(np.bitwise_or if x.dtype == BOOL else np.add)

        details = [of_the_first(self.whole(x)) for x in node.operands[is_check:]]
        holds = [~fails.reduce(np.bitwise_or)] * is_check
        self.builder.add_effect(node.op, *(x.value for x in (*holds, *details)))
