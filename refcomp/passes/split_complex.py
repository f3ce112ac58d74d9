"""Rewrites complex values as real ones, so that no schedule or emitter has to know them.

What arithmetic gives is two arrays, the parts, on which vectors work at full width. The caller's
memory and Python's is packed, and so are its views and updates, so that writes stay in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refcomp.errors import UnsupportedError
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, all_nodes, subgraph
from refcomp.ir.layout import Layout
from refcomp.ir.ops.reductions import identity
from refcomp.ir.steps import Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, Kind, Type, is_complex, part_of
from refcomp.passes import complex_functions as functions
from refcomp.passes.complex_functions import Parts
from refcomp.passes.complex_packing import packed_call, packed_layout, packed_steps
from refcomp.shapes.affine import product


def has_complex(graph: Graph) -> bool:
    values = (*graph.inputs, *(x for node in all_nodes(graph.nodes) for x in node.results))
    return any(is_complex(x.dtype) for x in values)


def split_complex(graph: Graph) -> Graph:
    """Complex outputs and input arrays are packed. The imaginary part of each complex number among
    the inputs is one more input, after the others."""
    is_packed = [x.type.kind is Kind.ARRAY for x in graph.inputs]
    splitter = _Splitter(graph, is_packed)
    split = splitter.finish([True] * len(graph.outputs))
    later = [parts[1] for parts in splitter.inputs if parts[1:]]

    def layouts(values: Sequence[Value], given: Sequence[Layout], flags: Any) -> list[Layout]:
        triples = zip(values, given, flags)
        return [packed_layout(y) if flag and is_complex(x.dtype) else y for x, y, flag in triples]

    return replace(
        split,
        inputs=(*(parts[0] for parts in splitter.inputs), *later),
        input_layouts=(
            *layouts(graph.inputs, graph.input_layouts, is_packed),
            *[Layout((), ())] * len(later),
        ),
        output_layouts=tuple(layouts(graph.outputs, graph.output_layouts, graph.outputs)),
        paddable=tuple(x for x in graph.paddable if not is_complex(graph.outputs[x[0]].dtype)),
    )


class _Splitter:
    """Each complex value of one graph is in `parts` or in `packed`."""

    def __init__(self, graph: Graph, is_packed: Sequence[bool]) -> None:
        self.graph, self.builder = graph, Builder(graph.location)
        self.parts: dict[Value, Parts] = {}
        self.packed: dict[Value, Term] = {}
        self.replaced: dict[Value, Value] = {}  # real values that came from complex ones
        self.constants: dict[Value, complex] = {}
        self.inputs = list(map(self.define, graph.inputs, is_packed))
        for node in graph.nodes:
            self.builder.location = node.location
            self.visit(node)

    def finish(self, is_packed: Sequence[bool]) -> Graph:
        outputs = self.flattened(self.graph.outputs, is_packed)
        inputs = tuple(x for parts in self.inputs for x in parts)
        return replace(self.graph, inputs=inputs, nodes=tuple(self.builder.nodes), outputs=outputs)

    def define(self, value: Value, is_packed: bool) -> list[Value]:
        """New inputs or results in place of this one."""
        if not is_complex(value.dtype):
            return [value]
        real = replace(value.type, dtype=part_of(value.dtype))
        if is_packed:
            made = [Value(replace(real, shape=(*value.shape, 2), kind=Kind.ARRAY), value.name)]
            self.packed[value] = Term(self.builder, made[0])
        else:
            made = [Value(real, value.name and f"{value.name}_{part}") for part in ("re", "im")]
            self.parts[value] = Parts(*(Term(self.builder, x) for x in made))
        return made

    def real(self, value: Value) -> Term:
        return Term(self.builder, self.replaced.get(value, value))

    def split(self, value: Value) -> Parts:
        if value in self.parts:
            return self.parts[value]
        packed, last = self.packed[value], len(value.shape)
        return Parts(*(packed.slice(last, k, k + 1).reshape(value.shape) for k in (0, 1)))

    def pack(self, value: Value) -> Term:
        if value in self.packed:
            return self.packed[value]
        re, im = (x.unsqueeze([len(x.shape)]) for x in self.parts[value])
        return re.emit(ops.Iota(2)).equals(0).select(re, im)

    def flattened(self, values: Sequence[Value], is_packed: Sequence[bool]) -> tuple[Value, ...]:
        found: list[Term] = []
        for x, flag in zip(values, is_packed, strict=True):
            if is_complex(x.dtype):
                found += [self.pack(x)] if flag else self.split(x)
            else:
                found.append(self.real(x))
        return tuple(term.value for term in found)

    def add(self, op: Any, node: Node, operands: Sequence[bool], results: Sequence[bool]) -> None:
        """The node with another op, given which operands and results are to be packed."""
        given = self.flattened(node.operands, operands)
        made = [x for parts in map(self.define, node.results, results) for x in parts]
        self.builder.add_node(op, given, made)

    def visit(self, node: Node) -> None:
        op, everything = node.op, ([True] * len(node.operands), [True] * len(node.results))
        if isinstance(op, ops.Cond | ops.Loop):
            self.control(node, op)
        elif isinstance(op, ops.AssociativeScan):
            self.assign(node.result, self.scan(op, node.operands))
        elif isinstance(op, ops.Commit) or not any(
            is_complex(x.dtype) for x in (*node.operands, *node.results)
        ):
            self.add(op, node, *everything)
        elif isinstance(op, ops.Call) and not op.callee.is_kernel:
            shapes = [x.shape if is_complex(x.dtype) else None for x in node.operands]
            self.add(packed_call(op, shapes), node, *everything)
        elif isinstance(op, ops.Collective):
            self.add(op.packed([x.dtype for x in node.operands]), node, *everything)
        elif isinstance(op, ops.View | ops.Gather | ops.Update | ops.Scatter):
            self.move(node, op)
        elif isinstance(op, ops.Pointwise):
            # What passes through is a view of memory that may be written later.
            found = self.pointwise(node)
            terms = (x.broadcast_to(node.result.shape) for x in _as_tuple(found))
            copies = [x.emit(ops.Copy(), x) for x in terms]
            self.assign(node.result, Parts(*copies) if copies[1:] else copies[0])
        else:
            found = self.other(node)  # first, as a node that it refuses may have no result
            self.assign(node.result, found)

    def assign(self, value: Value, found: Parts | Term) -> None:
        if isinstance(found, Parts):
            self.parts[value] = found
        else:
            self.replaced[value] = found.value
        for term in _as_tuple(found):
            term.value.name = term.value.name or value.name

    def control(self, node: Node, op: ops.Cond | ops.Loop) -> None:
        """A carry stays as it came in."""
        given = [x in self.packed for x in node.operands]
        if isinstance(op, ops.Loop):
            results = given[: op.carries]
            graphs = [_Splitter(op.body, [False, *given]).finish([False, *results])]
        else:
            sides = [_Splitter(each, given[1:]) for each in op.subgraphs]
            flags = ([x in side.packed for x in side.graph.outputs] for side in sides)
            results = list(map(any, zip(*flags)))
            graphs = [side.finish(results) for side in sides]
        self.add(op.with_subgraphs(*graphs), node, given, results)

    def move(self, node: Node, op: Any) -> None:
        if getattr(op, "combine", None) not in (None, np.add):
            raise _unsupported(node, f"np.{op.combine.__name__}.at")
        count = 2 if isinstance(op, ops.Update | ops.Scatter) else 1
        arrays, indices = node.operands[:count], list(map(self.real, node.operands[count:]))
        if arrays[0] in self.parts:
            each = zip(*map(self.split, arrays))
            self.assign(node.result, Parts(*(x[0].emit(op, *x, *indices) for x in each)))
            return
        if not isinstance(op, ops.Gather):
            op = replace(op, steps=packed_steps(arrays[0].shape, op.steps))
        packed = list(map(self.pack, arrays))
        self.packed[node.result] = packed[0].emit(op, *packed, *indices)

    def pointwise(self, node: Node) -> Parts | Term:
        given: Any = [self.split(x) if is_complex(x.dtype) else self.real(x) for x in node.operands]
        match node.op:
            case ops.Ufunc(np.power | np.float_power):
                return functions.power(given[0], given[1], self.constants.get(node.operands[1]))
            case ops.Ufunc(ufunc):
                return functions.RULES[ufunc](*given)  # type: ignore[no-any-return]
            case ops.Select():
                return functions.select(*given)
            case ops.Complex():
                return Parts(*given)
            case ops.Imaginary():
                return self.split(node.operands[0]).im
            case ops.Cast(dtype) if is_complex(dtype):
                parts = (
                    given[0] if isinstance(given[0], Parts) else (given[0], given[0].constant(0))
                )
                return Parts(*(x.astype(part_of(dtype)) for x in parts))
            case ops.Cast(dtype):
                z = self.split(node.operands[0])
                return z.is_nonzero if dtype == BOOL else z.re.astype(dtype)
            case ops.Copy():
                return self.split(node.operands[0])
        raise _unsupported(node, node.op.name)

    def other(self, node: Node) -> Parts | Term:
        def made(*each: Any) -> Parts:
            return Parts(*(Term(self.builder, self.builder.add(op)) for op in each))

        match op := node.op:
            case ops.Constant():
                self.constants |= {} if op.shape else {node.result: complex(op.array)}
                return made(ops.Constant.of(op.array.real), ops.Constant.of(op.array.imag))
            case ops.Empty(dtype, shape):
                return made(*(ops.Empty(part_of(dtype), shape) for _ in range(2)))
            case ops.Reduce(np.add) | ops.Accumulate(np.add):
                return Parts(*(x.emit(op, x) for x in self.split(node.operands[0])))
            case ops.Accumulate(combine, axis):
                return self.running(combine, self.split(node.operands[0]), axis)
            case ops.Reduce(combine, axes):
                return self.reduced(combine, self.split(node.operands[0]), axes)
            case ops.Matmul(dtype):
                a, b = map(self.split, node.operands)
                rr, ri, ir, ii = (x.emit(ops.Matmul(part_of(dtype)), x, y) for x in a for y in b)
                return Parts(rr - ii, ri + ir)
        raise _unsupported(node, op.name)

    def scan(self, op: ops.AssociativeScan, leaves: Sequence[Value]) -> Parts | Term:
        apart = [False] * len(leaves)
        combine = _Splitter(op.combine, apart * 2).finish(apart)
        first = sum(1 + is_complex(x.dtype) for x in leaves[: op.output])
        given = self.flattened(leaves, apart)
        found = [
            Term(self.builder, self.builder.add(replace(op, combine=combine, output=k), *given))
            for k in range(first, first + 1 + is_complex(leaves[op.output].dtype))
        ]
        return Parts(*found) if found[1:] else found[0]

    def running(self, combine: np.ufunc, z: Parts, axis: int) -> Parts:
        inner = Builder(self.builder.location)
        inputs = [Term(inner, Value(Type(z.re.dtype, ()))) for _ in range(4)]
        outputs = functions.RULES[combine](Parts(*inputs[:2]), Parts(*inputs[2:]))
        ends = [[x.value for x in terms] for terms in (inputs, outputs)]
        graph = subgraph("combine", ends[0], inner.nodes, ends[1], inner.location)
        return Parts(*(z.re.emit(ops.AssociativeScan(graph, axis, False, k), *z) for k in (0, 1)))

    def reduced(self, combine: np.ufunc, z: Parts, axes: tuple[int, ...]) -> Parts:
        """The last of a scan that starts from the identity."""
        order = [*(k for k in range(len(z.re.shape)) if k not in axes), *axes]
        kept = z.re.transpose(order).shape[: len(order) - len(axes)]
        count, last = product(z.re.shape[k] for k in axes), len(kept)
        start = complex(identity(combine, np.dtype(complex)))
        rest = Slice.along(shape := (*kept, count + 1), last, 1, count + 1)

        def padded(x: Term, first: float) -> Term:
            line = x.transpose(order).reshape(rest.shape)
            return x.emit(ops.Update((rest,)), x.constant(first).broadcast_to(shape), line)

        lines = self.running(combine, Parts(*map(padded, z, (start.real, start.imag))), last)
        return Parts(*(x.slice(last, count, count + 1).reshape(kept) for x in lines))


def _as_tuple(found: Parts | Term) -> tuple[Term, ...]:
    return found if isinstance(found, Parts) else (found,)


def _unsupported(node: Node, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"It lacks {what} for complex numbers.", "Use .real and .imag, or np.abs.", node.location
    )
