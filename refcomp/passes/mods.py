"""Makes a `Mod` of array ops: the scalar code for one element of their result."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from refcomp.errors import Location, RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Node, Value, subgraph
from refcomp.ir.ops.attention import Mod
from refcomp.ir.ops.elementwise import broadcast
from refcomp.ir.steps import base_index
from refcomp.ir.terms import Term, size_as_term
from refcomp.ir.types import INT64, DType, Type
from refcomp.shapes.affine import Affine, Atom, Shape, Size, Variable, is_static, static, variables
from refcomp.shapes.proofs import is_nonnegative

Index = tuple[Size, ...]

_LONGEST_SUM = 64  # that is written out


class Elements:
    """The nodes in `inlined` are computed in the mod. Any other value becomes a capture."""

    def __init__(self, dtype: DType, extents: Shape, location: Location) -> None:
        self.builder = Builder(location)
        self.score = Term(self.builder, Value(Type(dtype, ()), "score"))
        self.inlined: dict[Value, Node] = {}
        self.given: dict[Value, Term] = {}  # values that are the same at every index
        self.captures: list[Value] = []
        self.numbers: list[Size] = []
        names = ("b", "h", "q", "kv")
        self.positions = [Term(self.builder, Value(Type(INT64, ()), name)) for name in names]
        own = [Variable(name, 0, n - 1) for name, n in zip(names, extents)]
        self.index: Index = tuple(0 if n == 1 else Affine.of(x) for x, n in zip(own, extents))
        self.atoms: dict[Atom, Term] = dict(zip(own, self.positions))
        self._from_data: set[Atom] = set()
        self._known: dict[tuple[Value, Index], Term] = {}

    def mod(self, *outputs: Term) -> Mod:
        inputs, values = (
            [x.value for x in (self.score, *self.positions)],
            [x.value for x in outputs],
        )
        whole = Mod(subgraph("mod", inputs, self.builder.nodes, values, self.builder.location))
        return Mod(subgraph("mod", inputs, whole.nodes_for(values), values, self.builder.location))

    def bind(self, variable: Variable, term: Term) -> Affine:
        self.atoms[variable] = term
        self._from_data.add(variable)
        return Affine.of(variable)

    def integer(self, size: Size) -> Term:
        return size_as_term(size, self.atoms, self._number)

    def _number(self, size: Size) -> Term:
        if isinstance(size, int):
            return self.score.constant(size, INT64)
        self.numbers += [size] * (size not in self.numbers)
        return self.score.emit(ops.Number(self.numbers.index(size)))

    def at(self, value: Value, index: Index = ()) -> Term:
        """`index` may be one into a shape that the value is broadcast to."""
        if value in self.given:
            return self.given[value]
        own = index[len(index) - len(value.shape) :]
        key = value, tuple(0 if n == 1 else i for i, n in zip(own, value.shape))
        if key not in self._known:
            node = self.inlined.get(value)
            self._known[key] = self._computed(node, key[1]) if node else self._looked_up(*key)
        return self._known[key]

    def _looked_up(self, value: Value, index: Index) -> Term:
        """A mod runs where it is masked or has failed a check too, so no index may stray."""
        if value.size == 0:
            return self.score.constant(0, value.dtype)
        self.captures += [value] * (value not in self.captures)
        indices = []
        for i, n in zip(index, value.shape):
            term, is_known = self.integer(i), self._from_data.isdisjoint(variables(i))
            if not (is_known and is_nonnegative(n - 1 - i)):
                term = term.call(np.minimum, term, self.integer(n - 1))
            if not (is_known and is_nonnegative(i)):
                term = term.call(np.maximum, term, 0)
            indices.append(term)
        return self.score.emit(ops.Lookup(self.captures.index(value), value.dtype), *indices)

    def _computed(self, node: Node, index: Index) -> Term:
        op, operands, emit = node.op, node.operands, self.score.emit
        match op:
            case ops.View(steps):
                return self.at(operands[0], base_index(index, operands[0].shape, steps))
            case ops.Iota():
                return self.integer(index[0])
            case ops.SizeOf(size):
                return self.integer(size)
            case ops.Constant() | ops.Pointwise():
                given = [self.at(operand, index) for operand in operands]
                self.builder.location = node.location
                return given[0] if type(op) is ops.Copy else emit(op, *given)
            case ops.Gather():
                rank = len(broadcast(*(x.shape for x in operands[1:])))
                chosen = (self.bind(Variable("i"), self.at(x, index[:rank])) for x in operands[1:])
                return self.at(operands[0], (*chosen, *index[rank:]))
            case ops.Reduce(combine, axes) if _is_short([operands[0].shape[a] for a in axes]):
                turns = itertools.product(*(range(*static([operands[0].shape[a]])) for a in axes))
                parts = (self.at(operands[0], _inserted(index, axes, turn)) for turn in turns)
                return functools.reduce(lambda a, b: a.call(combine, a, b), parts)
            case ops.Matmul(dtype) if _is_short(operands[0].shape[-1:]):
                (a, b), (*batch, i, j) = operands, index
                pairs = (
                    (self.at(a, (*batch, i, k)), self.at(b, (*batch, k, j)))
                    for k in range(*static(a.shape[-1:]))
                )
                products = (x.astype(dtype) * y.astype(dtype) for x, y in pairs)
                return functools.reduce(Term.__add__, products)
        raise not_elementwise(node)


def not_elementwise(node: Node) -> RefcompError:
    return RefcompError(
        f"A score_mod or a mask_mod cannot use {node.op.name} on what depends on its arguments.",
        f"Use arithmetic, indexing and sums of up to {_LONGEST_SUM} terms, and compute the rest "
        "beforehand.",
        node.location,
    )


def _is_short(shape: Sequence[Size]) -> bool:
    return is_static(*shape) and 0 < math.prod(static(shape)) <= _LONGEST_SUM


def _inserted(index: Index, axes: Sequence[int], turn: Sequence[int]) -> Index:
    kept, inner = iter(index), dict(zip(axes, turn))
    return tuple(inner[a] if a in inner else next(kept) for a in range(len(index) + len(axes)))


def is_free(node: Node) -> bool:
    """Whether computing it in a mod always beats looking it up."""
    is_number = isinstance(node.op, ops.Constant) and not node.op.shape
    return is_number or isinstance(node.op, ops.View | ops.Iota | ops.SizeOf)
