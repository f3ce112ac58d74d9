"""Statements that combine many elements, in an order that the compiler may choose."""

import numpy as np

from conformance.dtypes import FULL_FLOATS, is_float
from conformance.fuzz.builder import Builder, Value, require
from conformance.fuzz.choices import SHORT_SIZES, any_axis, exact_variable, new_array, variable
from conformance.fuzz.elementwise import TRANSCENDENTAL_ULPS, approximate, combine
from conformance.fuzz.exactness import epsilon, multiplies_exactly, sums_exactly

Axis = int | tuple[int, ...] | None


def reduction(builder: Builder) -> None:
    operand = variable(builder, lambda value: value.ndim)
    _reduce(builder, operand, keepdims=builder.one_in(3))


def reduce_and_broadcast(builder: Builder) -> None:
    operand = exact_variable(builder, rank=1)
    reduced = _reduce(builder, operand, keepdims=True)
    if reduced.exact:
        combine(builder, operand, reduced)
    else:
        approximate(builder, "{} * {}", operand, reduced)


def softmax(builder: Builder) -> None:
    """The pattern that compilers rewrite to rescale as it goes."""
    scores = exact_variable(builder, rank=1)
    if scores.dtype not in FULL_FLOATS:
        scores = builder.define(f"{scores}.astype(np.float32)", scores)
    require(scores.size and scores.always(lambda x: abs(x) <= 16))
    axis = any_axis(builder, scores)
    shifted = f"{scores} - {scores}.max({axis}, keepdims=True)"
    # Rescaling rounds the exponent differently, and exp magnifies that by the exponent's size.
    error = (TRANSCENDENTAL_ULPS + 64) * epsilon(scores.dtype)
    weights = builder.define(f"np.exp({shifted})", error=error)
    total = _add_up(builder, f"{weights}.sum({axis}, keepdims=True)", weights, axis)
    approximate(builder, "{} / {}", weights, total)


def cumulative(builder: Builder) -> None:
    operand = variable(builder, lambda value: value.ndim)
    axis = None if builder.one_in(5) else any_axis(builder, operand)
    _add_up(builder, f"np.cumsum({operand}, axis={axis})", operand, axis)


def product(builder: Builder) -> None:
    left = variable(builder, lambda value: value.ndim)
    inner = left.shape[-1]
    existing = [v for v in builder.variables if 1 <= v.ndim <= 2 and v.shape[0] == inner]
    if existing and builder.one_in(2):
        right = builder.choose(existing)
    else:
        columns = () if builder.one_in(4) else (builder.choose((*SHORT_SIZES, 131)),)
        batch = left.shape[:-2] if columns and builder.one_in(3) else ()
        right = new_array(builder, (*batch, inner, *columns), left.dtype)
    width = right.shape[-1] if right.ndim > 1 else 1
    require(np.prod(left.shape[:-1]) * width <= builder.max_elements)
    form = "np.dot({}, {})" if right.ndim <= 2 and builder.one_in(4) else "{} @ {}"
    expression = form.format(left, right)
    result, error = builder.evaluate(expression), 0.0
    pairs = zip(left.arrays, right.arrays)
    if is_float(result.dtype) and not (
        left.exact
        and right.exact
        and all(multiplies_exactly(*pair, result.dtype) for pair in pairs)
    ):
        require(left.always(lambda x: x >= 0) and right.always(lambda x: x >= 0))
        require(result.always(lambda x: x > 0))
        floats = [value.dtype for value in (left, right, result) if is_float(value.dtype)]
        error = (_term_count(left, -1) + 1) * max(map(epsilon, floats))
    builder.define(expression, left, right, error=error, signed_zeros=False)


def _reduce(builder: Builder, operand: Value, keepdims: bool) -> Value:
    names = ["sum", "sum", "sum", "max", "min", "mean"]
    if operand.exact:
        names += ["argmax", "argmin", "any", "all", "count_nonzero", "ptp"]
        names += ["var", "std"] if is_float(operand.dtype) else ["prod"]
    name = builder.choose(names)
    axes: list[Axis] = [any_axis(builder, operand)] * 3 + [None]
    if operand.ndim > 1 and not name.startswith("arg"):
        axes.append(builder.choose([(0, 1), (0, -1), (-2, -1)]))
    axis = builder.choose(axes)
    options = f"axis={axis}" + ", keepdims=True" * keepdims
    as_method = hasattr(np.ndarray, name) and name != "ptp" and not builder.one_in(3)
    expression = f"{operand}.{name}({options})" if as_method else f"np.{name}({operand}, {options})"
    match name:
        case "sum" | "mean":
            return _add_up(builder, expression, operand, axis, divides=name == "mean")
        case "var" | "std":
            return _spread(builder, expression, operand, axis)
    return builder.define(expression, operand, signed_zeros=False)


def _term_counts(operand: Value, axis: Axis) -> list[int]:
    return [
        x.size if axis is None else int(np.prod(np.take(x.shape, axis))) for x in operand.arrays
    ]


def _term_count(operand: Value, axis: Axis) -> int:
    return max(_term_counts(operand, axis))


def _add_up(
    builder: Builder, expression: str, operand: Value, axis: Axis, divides: bool = False
) -> Value:
    dtype = builder.evaluate(expression).dtype
    if not is_float(dtype):
        return builder.define(expression, operand)
    count, roundings = _term_count(operand, axis), 0
    if not (operand.exact and operand.always(lambda x: sums_exactly(x, axis, dtype))):
        require(operand.always(lambda x: x >= 0))
        roundings = count + 1
    is_halving = all(each.bit_count() == 1 for each in _term_counts(operand, axis))
    if divides and (roundings or not is_halving or dtype not in FULL_FLOATS):
        # A quotient that underflows to zero would pass for an exact zero.
        require(operand.always(lambda x: (x == 0) | (abs(x.astype(np.float64)) > 1e-3)))
        roundings += 3
    return builder.define(expression, operand, error=roundings * epsilon(dtype), signed_zeros=False)


def _spread(builder: Builder, expression: str, operand: Value, axis: Axis) -> Value:
    """A variance is as accurate as a sum only while the mean is not large beside the spread."""
    require(
        operand.dtype in FULL_FLOATS and operand.size and operand.always(lambda x: abs(x) < 1e6)
    )
    require(operand.always(lambda x: 16 * x.var(axis) > np.square(x).mean(axis) + 1e-6))
    error = 16 * (_term_count(operand, axis) + 4) * epsilon(operand.dtype)
    return builder.define(expression, operand, error=error)
