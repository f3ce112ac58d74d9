"""Finds `softmax(f(q @ k.T)) @ v` among ordinary ops, and makes an attention op of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from refcomp.ir import ops
from refcomp.ir.dense_attention import attend
from refcomp.ir.graph import Builder, Graph, Node, Value, map_subgraphs
from refcomp.ir.steps import Reshape
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, DType, is_float, widened
from refcomp.passes.dead_code import remove_dead_nodes
from refcomp.passes.mods import Elements, is_free
from refcomp.shapes.affine import Shape, Size, is_static, product
from refcomp.shapes.guesses import typical

Takes = Callable[[DType, Size, Size], bool]  # given the dtype, and the widths of q and v

_ARITHMETIC = (ops.Ufunc, ops.Cast, ops.Select, ops.Erf, ops.Copy)


def find_attention(graph: Graph, least_keys: int, takes: Takes = lambda *_: True) -> Graph:
    """Only where nothing else reads the scores, so that they are then never computed."""
    graph = map_subgraphs(graph, lambda inner: find_attention(inner, least_keys, takes))
    if sum(isinstance(node.op, ops.Matmul) for node in graph.nodes) < 2:
        return graph
    finder, builder = _Finder(graph), Builder(graph.location)
    for node in graph.nodes:
        found, builder.location = finder.match(node), node.location
        if found and typical(found.scores.shape[-1]) >= least_keys:
            if takes(found.v.dtype, found.product.operands[0].shape[-1], found.v.shape[-1]):
                out = finder.as_op(found, builder).reshape(node.result.shape)
                builder.add_node(ops.Copy(), [out.astype(node.result.dtype).value], node.results)
                continue
        builder.nodes.append(node)
    if len(builder.nodes) == len(graph.nodes):
        return graph
    return remove_dead_nodes(replace(graph, nodes=tuple(builder.nodes)))


class _Found(NamedTuple):
    product: Node
    chain: list[Node]  # from the product to the scores
    scores: Value
    v: Value


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.makers = {x: node for node in graph.nodes for x in node.results}
        self.places = {x: k for k, node in enumerate(graph.nodes) for x in node.results}
        self.users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in graph.nodes:
            for operand in node.operands:
                self.users[operand].append(node)
        for output in graph.outputs:
            self.users[output].append(None)
        self._passed: dict[int, Node] = {}  # the nodes of the match in progress, by their ids

    def _behind(self, value: Value) -> Value:
        """Before any copies and conversions between floats."""
        while (node := self.makers.get(value)) and type(node.op) in (ops.Copy, ops.Cast):
            if not is_float(node.operands[0].dtype):
                break
            self._passed[id(node)] = node
            value = node.operands[0]
        return value

    def _operands(self, value: Value, op: object) -> tuple[Value, ...]:
        node = self.makers.get(self._behind(value))
        if not node or node.op != op:
            return ()
        self._passed[id(node)] = node
        return node.operands

    def _of_rows(self, value: Value, combine: np.ufunc, of: Value) -> bool:
        """Whether it is `combine.reduce(of, axis=-1, keepdims=True)`."""
        if value.shape != (*of.shape[:-1], 1):
            return False
        while node := self.makers.get(value := self._behind(value)):
            is_shift = combine is np.maximum and isinstance(node.op, ops.StopGradient)
            is_reshape = isinstance(node.op, ops.View) and {*map(type, node.op.steps)} == {Reshape}
            if not (is_shift or is_reshape):
                break
            self._passed[id(node)] = node
            value = node.operands[0]
        reduced = self._operands(value, ops.Reduce(combine, (len(of.shape) - 1,)))
        return bool(reduced) and self._behind(reduced[0]) is self._behind(of)

    def match(self, node: Node) -> _Found | None:
        """The division may come before the second product, or after it."""
        self._passed, divide = {id(node): node}, ops.Ufunc(np.divide)
        if isinstance(node.op, ops.Matmul):
            parts = (*self._operands(node.operands[0], divide), node.operands[1])
        elif node.op == divide and (late := self.makers.get(node.operands[0])):
            self._passed[id(late)] = late
            is_late = isinstance(late.op, ops.Matmul) and self.users[late.result] == [node]
            parts = (late.operands[0], node.operands[1], late.operands[1]) if is_late else ()
        else:
            return None
        if len(parts) != 3 or not self._of_rows(parts[1], np.add, parts[0]):
            return None
        powers, _, v = parts
        exponents = self._operands(powers, ops.Ufunc(np.exp))
        shifted = self._operands(exponents[0], ops.Ufunc(np.subtract)) if exponents else ()
        if not shifted or not self._of_rows(shifted[1], np.maximum, scores := shifted[0]):
            return None
        if scores.shape[:-1] != node.result.shape[:-1] or not (chain := self._chain(scores)):
            return None
        q, casts = chain[0].operands[0], [x for x in self._passed.values() if x not in chain]
        if not all(np.can_cast(v.dtype, x.result.dtype) for x in casts if type(x.op) is ops.Cast):
            return None  # the user has asked for a rounding
        self._passed.update(zip(map(id, chain), chain))
        inner = (each for each in self._passed.values() if each is not node)
        users = (user for each in inner for user in self.users[each.result])
        is_as_exact = np.can_cast(scores.dtype, widened(v.dtype)) and np.can_cast(q.dtype, v.dtype)
        if is_as_exact and is_float(q.dtype) and all(id(user) in self._passed for user in users):
            return _Found(chain[0], chain[1:], scores, v)
        return None

    def _chain(self, scores: Value) -> list[Node]:
        """The one product that the scores are an elementwise function of, and that function."""
        reached, pending = dict[Value, Node](), [scores]
        while pending:
            node = self.makers.get(value := pending.pop())
            if node and value not in reached and value.shape == scores.shape:
                if type(node.op) in (*_ARITHMETIC, ops.Matmul):
                    reached[value] = node
                    pending += node.operands if type(node.op) is not ops.Matmul else ()
        nodes = [reached[x] for x in sorted(reached, key=self.places.__getitem__)]
        chain = [node for node in nodes if isinstance(node.op, ops.Matmul)][:1]
        for node in nodes:
            if any(earlier.result in node.operands for earlier in chain):
                chain.append(node)
        return chain

    def _inline(self, elements: Elements, value: Value) -> None:
        """What would be stored for each pair of a query and a key is computed instead."""
        node = self.makers.get(value)
        if node and value not in elements.inlined and value not in elements.given:
            is_large = len(value.shape) > 1 and 1 not in value.shape[-2:]
            if is_free(node) or (is_large and type(node.op) in _ARITHMETIC):
                elements.inlined[value] = node
                for operand in node.operands:
                    self._inline(elements, operand)

    def _scale(self, found: _Found) -> tuple[float, Value]:
        """A positive constant that the product is first multiplied by, and the result of that."""
        value = found.product.result
        if len(self.users[value]) == 1 and found.chain and value.dtype == widened(found.v.dtype):
            node = found.chain[0]
            other = self.makers.get(node.operands[-(node.operands[0] is value)])
            if other and isinstance(other.op, ops.Constant) and not other.op.shape:
                if 2**-30 < (number := float(other.op.array)) < 2**30:
                    if node.op == ops.Ufunc(np.multiply):
                        return number, node.result
                    if node.op == ops.Ufunc(np.divide) and node.operands[0] is value:
                        return 1 / number, node.result
        return 1.0, value

    def as_op(self, found: _Found, builder: Builder) -> Term:
        (*batch, queries, keys), dtype = found.scores.shape, found.v.dtype
        # The kernels want a fixed number of heads.
        cut = max([min(len(batch), 1), *(k + 1 for k, n in enumerate(batch) if not is_static(n))])
        extents = product(batch[:cut]), product(batch[cut:]), queries, keys
        q, turned, v = (Term(builder, x).astype(dtype) for x in (*found.product.operands, found.v))
        rank = len(turned.shape)
        k = turned.transpose([*range(rank - 2), rank - 1, rank - 2])
        is_grouped = len(batch) > cut and all(x.shape[-3:-2] in ((), (1,)) for x in (k, v))
        shared = (*batch[:-1], 1) if is_grouped else tuple(batch)
        given = [
            x.broadcast_to((*own, *x.shape[-2:])).reshape(
                (extents[0], product(own[cut:]), *x.shape[-2:])
            )
            for x, own in ((q, batch), (k, shared), (v, shared))
        ]
        elements = Elements(widened(dtype), extents, builder.location)
        scale, scaled = self._scale(found)
        elements.given[scaled] = elements.score.astype(scaled.dtype)
        for node in found.chain:
            elements.inlined[node.result] = node
        for operand in (x for node in found.chain for x in node.operands):
            self._inline(elements, operand)
        b, h, *rest = elements.index
        index = (*_unravelled(b, batch[:cut]), *_unravelled(h, batch[cut:]), *rest)
        score = elements.at(found.scores, index).astype(widened(dtype))
        mod = elements.mod(score, score.constant(True, BOOL))
        counts = tuple(elements.numbers), len(elements.captures)
        op = ops.Attention(mod, *counts, scale, dtype, keeps_nan=True)
        return attend(op, [*given, *(Term(builder, x) for x in elements.captures)])[0]


def _unravelled(position: Size, shape: Shape | list[Size]) -> list[Size]:
    steps = (product(shape[axis + 1 :]) for axis in range(len(shape)))
    found = [position // step for step in steps]
    return [i % n if axis else i for axis, (i, n) in enumerate(zip(found, shape))]
