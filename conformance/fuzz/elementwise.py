"""Statements that compute element by element."""

import numpy as np

from conformance.dtypes import defined_casts, is_float, spell
from conformance.fuzz.builder import Builder, Value, require
from conformance.fuzz.choices import any_dtype, exact_variable, partner, scalar, variable
from conformance.fuzz.exactness import epsilon

ARITHMETIC = ("{} + {}", "{} * {}", "{} - {}") * 3
DIVISIONS = ("{} / {}", "{} // {}", "{} % {}")
EXTREMA = ("np.maximum({}, {})", "np.minimum({}, {})")
COMPARISONS = ("{} > {}", "{} <= {}", "{} == {}", "{} != {}", "np.logical_and({}, {})")
BITWISE = ("{} & {}", "{} | {}", "{} ^ {}", "{} << {}", "{} >> {}")
ROUNDINGS = ("np.floor({})", "np.rint({})", "np.sign({})")
LOGIC = ("np.isnan({})", "~{}", "np.logical_not({})")
UNARY = ("-{}", "abs({})", "np.square({})", "np.sqrt({})", "{}.copy()", *ROUNDINGS, *LOGIC)
TRANSCENDENTALS = ("np.exp({})", "np.tanh({})", "np.sin({})", "np.cos({})", "np.log1p(abs({}))")
# Four for the compiler, and four for NumPy.
TRANSCENDENTAL_ULPS = 8


def unary(builder: Builder) -> None:
    operand = exact_variable(builder)
    builder.define(builder.choose(UNARY).format(operand), operand)


def binary(builder: Builder) -> None:
    left = exact_variable(builder)
    combine(builder, left, partner(builder, left.shape, grow=True, like=left))


def combine(builder: Builder, left: Value, right: Value) -> Value:
    """Join two exact values by an op that is exact."""
    if builder.one_in(3):
        left, right = right, left
    integers = not (is_float(left.dtype) or is_float(right.dtype))
    form = builder.choose(ARITHMETIC + DIVISIONS + EXTREMA + COMPARISONS + BITWISE * integers)
    # The sign of a zero divisor becomes the sign of an infinity.
    require(form not in DIVISIONS or right.accuracy.signed_zeros or right.always(lambda x: x != 0))
    return builder.define(form.format(left, right), left, right, signed_zeros=form not in EXTREMA)


def outer(builder: Builder) -> None:
    left, right = exact_variable(builder, rank=1), exact_variable(builder, rank=1)
    require(left.size * right.size <= builder.max_elements)
    column = builder.define(f"{left}[...{', None' * right.ndim}]", left)
    combine(builder, column, right)


def select(builder: Builder) -> None:
    chosen = exact_variable(builder)
    if builder.one_in(3):
        low = scalar(builder, negatives=False)
        builder.define(f"np.clip({chosen}, {low}, 3)", chosen, signed_zeros=False)
        return
    tested, other = (partner(builder, chosen.shape, like=chosen) for _ in range(2))
    builder.define(f"np.where({chosen} > {tested}, {chosen}, {other})", chosen, other)


def cast(builder: Builder) -> None:
    operand, dtype = exact_variable(builder), any_dtype(builder)
    require(operand.always(lambda x: defined_casts(x, dtype)))
    form = builder.choose(["{}.astype({})", "{}.astype({}, copy=False)", "np.asarray({}, {})"])
    builder.define(form.format(operand, spell(dtype)), operand)


def transcendental(builder: Builder) -> None:
    operand = exact_variable(builder)
    approximate(builder, builder.choose(TRANSCENDENTALS), operand, ulps=TRANSCENDENTAL_ULPS)


def carry_error(builder: Builder) -> None:
    """Go on from an inexact value, by the ops that do not magnify a relative error."""
    if all(value.exact for value in builder.variables):
        transcendental(builder)
    left = variable(builder, lambda value: not value.exact)
    if builder.one_in(4):
        approximate(builder, builder.choose(["-{}", "abs({})", "np.sqrt(abs({}))"]), left)
        return
    right = partner(builder, left.shape, grow=True, exact=False, like=left)
    cannot_cancel = left.always(lambda x: x >= 0) and right.always(lambda x: x >= 0)
    form = builder.choose(["{} * {}", "{} / {}"] + ["{} + {}"] * 2 * cannot_cancel)
    approximate(builder, form, left, right)


def approximate(builder: Builder, form: str, *operands: Value, ulps: float = 1) -> Value:
    expression = form.format(*operands)
    result = builder.evaluate(expression)
    require(is_float(result.dtype))
    for call, array in enumerate(result.arrays):
        # A zero that no operand explains has underflowed, and need not in another implementation.
        explained = np.zeros(array.shape, bool)
        for operand in operands:
            explained |= operand.arrays[call] == 0
        require(np.all(explained | (array != 0)))
    return builder.define(expression, *operands, error=ulps * epsilon(result.dtype))


def recurrence(builder: Builder) -> None:
    """A loop that carries a value."""
    start = exact_variable(builder)
    step = partner(builder, start.shape, like=start)
    name, trips = builder.next_name, 1 + builder.below(4)
    updates = [f"{name} * {step} + i", f"{step} - {name}", f"{name} + {start} * i"]
    if start.ndim and len(start.arrays[0]) >= trips:
        updates += [f"{name} + {start}[i]", f"{name}[::-1] - {start}[-1 - i]"]
    loop = f"for i in range({trips}):\n    {name} = {builder.choose(updates)}"
    builder.define_by(f"{name} = {start}\n{loop}", start, step)
