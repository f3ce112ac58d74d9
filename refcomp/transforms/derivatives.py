"""The derivatives that both directions share.

A pointwise op's Jacobian is diagonal, so one rule multiplies a tangent or a cotangent by it. Where
there is a kink, the rule gives the mean of the two slopes. A complex cotangent `g` stands for the
linear function `(g * tangent).real`, as in JAX, so holomorphic ops need no rules of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Builder, Node, Value, subgraph
from refcomp.ir.steps import Slice
from refcomp.ir.terms import Term
from refcomp.ir.types import Type, is_complex, part_of, widened
from refcomp.shapes.affine import maximum, minimum, product
from refcomp.transforms.building import filled, flipped

# Each takes `g` and a function that gives operand 0, operand 1, or with -1 the result.
Primal = Callable[[int], Term]
Rule = Callable[[Term, Primal], Term]

_FLAT = {np.floor, np.ceil, np.trunc, np.rint, np.floor_divide}
_FLAT_OUTPUTS = {(np.divmod, 0), (np.modf, 1)}


def is_flat(node: Node) -> bool:
    """Whether its derivative is zero wherever it has one."""
    if isinstance(op := node.op, ops.Ufunc):
        if op.ufunc is np.sign:
            return not is_complex(node.result.dtype)
        return op.ufunc in _FLAT or (op.ufunc, op.output) in _FLAT_OUTPUTS
    return isinstance(op, ops.StopGradient | ops.Bitcast)


def _sqrt(x: Term) -> Term:
    return x.call(np.sqrt)


def _share(g: Term, wins: Term, ties: Term) -> Term:
    return wins.select(g, ties.select(g * 0.5, 0))


def _extremum(sign: np.ufunc, skips_nan: bool) -> tuple[Rule, Rule]:
    def rule(g: Term, mine: Term, other: Term) -> Term:
        nan = other if skips_nan else mine
        return _share(g, mine.call(sign, mine, other) | nan.differs(nan), mine.equals(other))

    return lambda g, p: rule(g, p(0), p(1)), lambda g, p: rule(g, p(1), p(0))


def _power_of_base(g: Term, p: Primal) -> Term:
    x, n = p(0), p(1)
    return g * n * x.call(np.power, x, n.equals(0).select(1, n - 1))


def _power_of_exponent(g: Term, p: Primal) -> Term:
    return g * p(-1) * p(0).equals(0).select(1, p(0)).call(np.log)


def _softly(power: np.ufunc) -> tuple[Rule, Rule]:
    def rule(g: Term, mine: Term, result: Term) -> Term:
        return g * mine.equals(result).select(0, mine - result).call(power)

    return lambda g, p: rule(g, p(0), p(-1)), lambda g, p: rule(g, p(1), p(-1))


def _same(g: Term, p: Primal) -> Term:
    return g


def _scaled(factor: float) -> tuple[Rule]:
    return (lambda g, p: g * factor,)


def _over_length(g: Term, x: Term, length: Term) -> Term:
    return g * (x / length.equals(0).select(1, length))


_REMAINDER = (_same, lambda g, p: -g * p(0).call(np.floor_divide, p(0), p(1)))

# For each ufunc, a rule for each operand. None is a derivative of zero.
RULES: dict[np.ufunc, tuple[Rule | None, ...]] = {
    np.add: (_same, _same),
    np.subtract: (_same, lambda g, p: -g),
    np.multiply: (lambda g, p: g * p(1), lambda g, p: g * p(0)),
    np.divide: (lambda g, p: g / p(1), lambda g, p: -(g / p(1)) * p(-1)),
    np.negative: (lambda g, p: -g,),
    **dict.fromkeys([np.positive, np.conjugate, np.modf], (_same,)),
    **dict.fromkeys([np.absolute, np.fabs], (lambda g, p: g * p(0).call(np.sign),)),
    np.square: (lambda g, p: g * (p(0) * 2),),
    np.reciprocal: (lambda g, p: -g * p(-1) * p(-1),),
    np.sqrt: (lambda g, p: g * (0.5 / p(-1)),),
    np.cbrt: (lambda g, p: g / (p(-1) * p(-1) * 3),),
    **dict.fromkeys([np.power, np.float_power], (_power_of_base, _power_of_exponent)),
    np.exp: (lambda g, p: g * p(-1),),
    np.exp2: (lambda g, p: g * p(-1) * math.log(2),),
    np.expm1: (lambda g, p: g * p(0).call(np.exp),),
    np.log: (lambda g, p: g / p(0),),
    np.log2: (lambda g, p: g / (p(0) * math.log(2)),),
    np.log10: (lambda g, p: g / (p(0) * math.log(10)),),
    np.log1p: (lambda g, p: g / (p(0) + 1),),
    np.logaddexp: _softly(np.exp),
    np.logaddexp2: _softly(np.exp2),
    np.sin: (lambda g, p: g * p(0).call(np.cos),),
    np.cos: (lambda g, p: -g * p(0).call(np.sin),),
    np.tan: (lambda g, p: g * (1 + p(-1) * p(-1)),),
    np.arcsin: (lambda g, p: g / _sqrt((1 - p(0)) * (1 + p(0))),),
    np.arccos: (lambda g, p: -g / _sqrt((1 - p(0)) * (1 + p(0))),),
    np.arctan: (lambda g, p: g / (1 + p(0) * p(0)),),
    np.arctan2: (
        lambda g, p: g * p(1) / (p(0) * p(0) + p(1) * p(1)),
        lambda g, p: -g * p(0) / (p(0) * p(0) + p(1) * p(1)),
    ),
    np.hypot: (
        lambda g, p: _over_length(g, p(0), p(-1)),
        lambda g, p: _over_length(g, p(1), p(-1)),
    ),
    np.sinh: (lambda g, p: g * p(0).call(np.cosh),),
    np.cosh: (lambda g, p: g * p(0).call(np.sinh),),
    np.tanh: (lambda g, p: g * ((1 - p(-1)) * (1 + p(-1))),),
    np.arcsinh: (lambda g, p: g / g.call(np.hypot, p(0), 1),),
    np.arccosh: (lambda g, p: g / (_sqrt(p(0) - 1) * _sqrt(p(0) + 1)),),
    np.arctanh: (lambda g, p: g / ((1 - p(0)) * (1 + p(0))),),
    **dict.fromkeys([np.deg2rad, np.radians], _scaled(math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], _scaled(180 / math.pi)),
    np.maximum: _extremum(np.greater, skips_nan=False),
    np.minimum: _extremum(np.less, skips_nan=False),
    np.fmax: _extremum(np.greater, skips_nan=True),
    np.fmin: _extremum(np.less, skips_nan=True),
    **dict.fromkeys([np.remainder, np.divmod], _REMAINDER),
    np.fmod: (_same, lambda g, p: -g * ((p(0) - p(-1)) / p(1)).call(np.rint)),
    np.copysign: (lambda g, p: g * p(0).call(np.sign) * g.call(np.copysign, 1, p(1)), None),
    np.heaviside: (None, lambda g, p: p(0).equals(0).select(g, 0)),
    np.ldexp: (lambda g, p: g.call(np.ldexp, g, p(1)), None),
    np.frexp: (lambda g, p: g.call(np.ldexp, g, -g.emit(ops.Ufunc(np.frexp, 1), p(0))),),
}


def _of_length(g: Term, p: Primal, is_reverse: bool) -> Term:
    found = g.astype(p(0).dtype) * p(0).call(np.sign).call(np.conjugate)
    return found if is_reverse else found.astype(part_of(found.dtype))


def _of_direction(g: Term, p: Primal, is_reverse: bool) -> Term:
    """Only the part of a tangent that is across `z` turns it."""
    turned = g * p(-1) if is_reverse else g / p(0)
    across = g.emit(ops.Complex(), abs(g).constant(0), g.emit(ops.Imaginary(), turned))
    return across / p(0) if is_reverse else across * p(-1)


# Where the rule for real numbers does not carry over.
_OF_COMPLEX: dict[np.ufunc, Callable[[Term, Primal, bool], Term]] = {
    np.conjugate: lambda g, p, _: g.call(np.conjugate),
    np.absolute: _of_length,
    np.sign: _of_direction,
    np.arcsinh: lambda g, p, _: g / _sqrt(1 + p(0) * p(0)),
}


def pointwise(node: Node, position: int, g: Term, primal: Primal, is_reverse: bool) -> Term | None:
    """`g` times the derivative of the result by one operand. It is not summed or broadcast."""
    match node.op:
        case ops.Imaginary() if is_reverse:
            return g.emit(ops.Complex(), g.constant(0), -g)
        case ops.Imaginary():
            return g.emit(node.op, g)
        case ops.Complex() if is_reverse:
            return -g.emit(ops.Imaginary(), g) if position else g.astype(part_of(g.dtype))
        case ops.Complex():
            return g.emit(node.op, *((g.constant(0), g) if position else (g, g.constant(0))))
        case ops.Ufunc(ufunc) if ufunc in _OF_COMPLEX and is_complex(node.operands[0].dtype):
            return _OF_COMPLEX[ufunc](g, primal, is_reverse)
        case ops.Ufunc(ufunc) if ufunc in RULES:
            rule = RULES[ufunc][position]
            return rule(g, primal) if rule else None
        case ops.Erf():
            return g * ((-(primal(0) * primal(0))).call(np.exp) * (2 / math.sqrt(math.pi)))
        case ops.Select():
            return primal(0).select(*((g, 0) if position == 1 else (0, g)))
        case ops.Cast(dtype):
            return g.astype(node.operands[0].dtype if is_reverse else dtype)
        case ops.Copy():
            return g
    raise no_derivative(node)


def no_derivative(node: Node) -> RefcompError:
    return RefcompError(
        f"{node.op.name} has no derivative.",
        "Wrap its operands in rc.stop_gradient, if they are not meant to have one.",
        node.location,
    )


def reduction_weights(op: ops.Reduce | ops.SquaredDeviations, primal: Primal) -> Term | None:
    """The derivative of each result by each of its elements. None is all ones."""
    if isinstance(op, ops.Reduce) and op.combine is np.add:
        return None
    x = primal(0)
    if isinstance(op, ops.SquaredDeviations):
        count = product(x.shape[axis] for axis in op.axes)
        return (x - (x.reduce(np.add, op.axes) / count).unsqueeze(op.axes)) * 2
    if op.combine is np.multiply:
        return _product_of_the_others(x, op.axes)
    wins = _is_extreme(x, primal(-1).unsqueeze(op.axes)).astype(widened(x.dtype))
    return (wins / wins.reduce(np.add, op.axes).unsqueeze(op.axes)).astype(x.dtype)


def _is_extreme(x: Term, extreme: Term) -> Term:
    return x.equals(extreme) | x.differs(x)


def _product_of_the_others(x: Term, axes: tuple[int, ...]) -> Term:
    """Without a division, so that it is right where an element is zero."""
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    moved, last = x.transpose(order), len(order) - len(axes)
    line = moved.reshape((*moved.shape[:last], product(moved.shape[last:])))

    def before_each(row: Term) -> Term:
        return shifted(row.emit(ops.Accumulate(np.multiply, last), row), last, 1)

    others = before_each(line) * flipped(before_each(flipped(line, last)), last)
    return others.reshape(moved.shape).transpose([order.index(axis) for axis in range(len(order))])


def ends(x: Term, axis: int) -> tuple[Slice, Slice]:
    """All but the last element along the axis, and all but the first."""
    length = x.shape[axis]
    fewer, first = maximum(length - 1, 0), minimum(length, 1)
    return Slice.along(x.shape, axis, 0, fewer), Slice.along(x.shape, axis, first, first + fewer)


def shifted(x: Term, axis: int, first: float) -> Term:
    early, late = ends(x, axis)
    return x.emit(ops.Update((late,)), filled(x.builder, first, x.dtype, x.shape), x.view(early))


def scatter_weights(op: ops.Scatter, primal: Primal, indices: list[Term]) -> tuple[Term, Term]:
    """For maximum, minimum and multiply: the derivatives by the base, and by each value."""
    base, values = primal(0), primal(1)

    def into(combine: np.ufunc, target: Term, given: Term) -> Term:
        return base.emit(ops.Scatter(op.steps, combine), target, given, *indices)

    def at(whole: Term) -> Term:
        return base.emit(ops.Gather(), whole.view(*op.steps), *indices)

    if op.combine is np.multiply:
        (a, a_zero), (b, b_zero) = (
            (x.equals(0).select(1, x), x.equals(0).astype(x.dtype)) for x in (base, values)
        )
        whole, zeros = into(np.multiply, a, b), into(np.add, a_zero, b_zero)
        return zeros.equals(a_zero).select(whole / a, 0), at(zeros).equals(b_zero).select(
            at(whole) / b, 0
        )
    stays = _is_extreme(base, primal(-1)).astype(base.dtype)
    wins = _is_extreme(values, at(primal(-1))).astype(base.dtype)
    count = into(np.add, stays, wins)
    return stays / count, wins / at(count)


def as_scan(op: ops.Accumulate, node: Node) -> ops.AssociativeScan:
    builder = Builder(node.location)
    pair = [Value(Type(node.result.dtype, ())) for _ in range(2)]
    result = builder.add(ops.Ufunc(op.combine), *pair)
    combine = subgraph("combine", pair, builder.nodes, [result], node.location)
    return ops.AssociativeScan(combine, op.axis, False, 0)
