"""Rewrites the many ufuncs in terms of the few that an emitter has to know."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, map_subgraphs, rewrite
from refcomp.ir.ops.elementwise import COMPARISONS
from refcomp.ir.ops.reductions import identity
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, FLOAT32, INT32, INT64, DType, is_float, is_half, widened
from refcomp.passes import decompose_floats as floats
from refcomp.passes import decompose_integers as integers
from refcomp.passes.decompose_casts import convert
from refcomp.passes.decompose_erf import erf
from refcomp.shapes.affine import Size, bounds, product
from refcomp.shapes.guesses import typical

_EVERYWHERE = (np.add, np.subtract, np.multiply, np.negative, np.maximum, np.minimum, np.power)

# What is left afterwards, by the kind of the operands. 16-bit floats are only loaded, stored,
# selected, and cast to and from float32. No cast is to bool.
CORE: dict[str, frozenset[np.ufunc]] = {
    "b": frozenset([np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert]),
    "f": frozenset(
        [*_EVERYWHERE, *COMPARISONS, np.divide, np.fmod, np.sqrt, np.absolute, np.copysign]
        + [np.floor, np.ceil, np.trunc, np.rint, np.ldexp, np.cbrt, np.hypot]
        + [np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p]
        + [np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.arctan2]
        + [np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh, np.arctanh]
    ),
    # Shift counts are within the width, and exponents are not negative.
    "i": frozenset(
        [*_EVERYWHERE, *COMPARISONS, np.left_shift, np.right_shift]
        + [np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert]
    ),
}
CORE["u"] = CORE["i"] | {np.floor_divide, np.gcd}  # and a divisor is never zero


def decompose(graph: Graph, is_library_product: Callable[[DType, int, int, int], bool]) -> Graph:
    """Afterwards every ufunc is in CORE, and a reduction has a number dtype and elements to reduce.

    A product stays one only if `is_library_product(dtype, m, n, k)`; the others become sums.
    """

    graph = map_subgraphs(graph, lambda inner: decompose(inner, is_library_product))
    constants = (node for node in graph.nodes if isinstance(node.op, ops.Constant))
    scalars = {
        node.result: node.op.evaluate().item() for node in constants if not node.result.shape
    }

    def rule(builder: Builder, node: Node) -> Value | None:
        terms = [Term(builder, operand) for operand in node.operands]
        if not node.results or not terms or isinstance(node.op, ops.Control):
            return None
        new: Term | None = None
        match node.op:
            case _ if node.result.size == 0:
                new = terms[0].emit(ops.Empty(node.result.dtype, node.result.shape))
            case ops.Ufunc(np.power) if (n := scalars.get(node.operands[1])) in (2, 3, 4) or (
                n == -1 and is_float(node.result.dtype)
            ):
                new = _constant_power(terms[0], n)
            case ops.Ufunc(ufunc, output):
                new = _ufunc(ufunc, output, terms).broadcast_to(node.result.shape)
            case ops.Erf():
                new = erf(terms[0])
            case ops.Cast(dtype):
                new = convert(terms[0], dtype)
            case ops.Matmul(dtype):
                new = _product(terms[0], terms[1], dtype, is_library_product)
            case ops.Reduce(combine) if terms[0].value.size == 0:
                new = (
                    terms[0]
                    .constant(identity(combine, terms[0].dtype))
                    .broadcast_to(node.result.shape)
                )
            case ops.SquaredDeviations() if terms[0].value.size == 0:
                new = terms[0].constant(0).broadcast_to(node.result.shape)
            case ops.Reduce() | ops.ArgReduce() | ops.Accumulate() if terms[0].dtype == BOOL:
                new = convert(terms[0].emit(node.op, terms[0].astype(INT32)), node.result.dtype)
            case ops.Nonzero(count):
                new = _nonzero(terms[0], count)
            case ops.Scatter(_, np.ufunc()):
                new = _combining_scatter(node, terms)
        return new.value if new else None

    return rewrite(graph, rule)


def _ufunc(ufunc: np.ufunc, output: int, terms: list[Term]) -> Term:
    dtype = terms[0].dtype
    if ufunc in (np.positive, np.conjugate):
        return terms[0].emit(ops.Copy(), terms[0])
    if ufunc in integers.LOGICAL:
        return integers.LOGICAL[ufunc](*(convert(term, BOOL) for term in terms))
    if ufunc in floats.BY_FORMAT and dtype.kind not in "biu":
        return floats.BY_FORMAT[ufunc](*terms)
    if is_half(dtype):
        # NumPy computes these in float32 too, and rounds after each operation.
        wide = _ufunc(ufunc, output, [term.astype(widened(term.dtype)) for term in terms])
        return wide.astype(dtype) if wide.dtype == FLOAT32 else wide
    if dtype.kind == "f":
        rules = floats.RULES
    elif ufunc in COMPARISONS and dtype != terms[1].dtype:
        return integers.compare_signed_with_unsigned(ufunc, *terms)
    else:
        rules = integers.BOOLEAN_RULES if dtype == BOOL else integers.RULES
    if ufunc not in rules:
        assert ufunc in CORE[dtype.kind], f"{ufunc.__name__} of {dtype} has no rule"
        return terms[0].call(ufunc, *terms)
    results = rules[ufunc](*terms)
    return results[output] if isinstance(results, tuple) else results


def _constant_power(x: Term, exponent: float) -> Term:
    """Small whole powers are products, to within an ulp or two."""
    wide = x.astype(widened(x.dtype))
    if exponent == -1:
        return (1 / wide).astype(x.dtype)
    square = wide * wide
    return (square if exponent == 2 else square * (wide if exponent == 3 else square)).astype(
        x.dtype
    )


def _product(
    a: Term, b: Term, dtype: DType, is_library: Callable[[DType, int, int, int], bool]
) -> Term:
    (*batch, m, k), n = a.shape, b.shape[-1]
    if batch and len(b.shape) == 2 and k:  # one tall product is faster than many
        tall = _product(a.reshape((product(batch) * m, k)), b, dtype, is_library)
        return tall.reshape((*batch, m, n))
    sizes = typical(m), typical(n), typical(k)
    if k and is_library(a.dtype, *sizes):
        return a.emit(ops.Matmul(dtype), a, b)
    wide = INT32 if a.dtype == BOOL else widened(a.dtype)
    a, b = a.astype(wide), b.astype(wide)
    if k and is_library(wide, *sizes):
        return convert(a.emit(ops.Matmul(wide), a, b), dtype)
    products = a.unsqueeze([len(a.shape)]) * b.unsqueeze([len(b.shape) - 2])
    axis = len(products.shape) - 2
    if not k:
        return a.constant(0, dtype).broadcast_to((*products.shape[:axis], n))
    return convert(products.reduce(np.bitwise_or if dtype == BOOL else np.add, [axis]), dtype)


def _nonzero(mask: Term, count: Size) -> Term:
    """Each true element goes to its rank, and each false one to a spare place at the end."""
    (length,) = mask.shape
    ones = mask.astype(INT32 if bounds(length)[1] < 2**31 else INT64)
    rank = mask.emit(ops.Accumulate(np.add, 0), ones).astype(INT64) - 1
    places, everywhere = mask.emit(ops.Empty(INT64, (count + 1,))), mask.emit(ops.Iota(length))
    found = mask.emit(
        ops.Scatter((), None, in_any_order=True), places, everywhere, mask.select(rank, count)
    )
    return found.slice(0, 0, count)


def _combining_scatter(node: Node, terms: list[Term]) -> Term | None:
    base, values, *indices = terms
    if not is_half(base.dtype) and base.dtype != BOOL:
        return None
    wide = INT32 if base.dtype == BOOL else FLOAT32
    return convert(base.emit(node.op, base.astype(wide), values.astype(wide), *indices), base.dtype)
