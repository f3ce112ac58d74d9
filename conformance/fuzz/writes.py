"""Statements that change arrays in place."""

import numpy as np

from conformance.dtypes import defined_casts, is_float
from conformance.fuzz.builder import Builder, Value, indent, require
from conformance.fuzz.choices import basic_index, new_array, partner, scalar, variable
from conformance.fuzz.exactness import sums_exactly
from conformance.fuzz.movement import array_index

# A part of an array, and another of the same shape that overlaps or interleaves with it.
OVERLAPS = (
    ("1:", ":-1"),
    (":-1", "1:"),
    (":", "::-1"),
    ("..., 1:", "..., :-1"),
    ("..., :-1", "..., :0:-1"),
    ("1::2", ":-1:2"),
    ("...", "0"),
    ("...", "..., -1:"),
)
# Outside square brackets, a slice has to be spelled out.
SLICES = {":": "slice(None)", "::-1": "slice(None, None, -1)"}


def assign(builder: Builder) -> None:
    target = _target(builder)
    place = builder.evaluate(f"{target}[{basic_index(builder, target.shape)}]")
    source = _source(builder, place)
    if place.ndim == 1 and place.overlaps(source):
        # Here NumPy skips its protective copy, and the result depends on the order of its loop.
        require(all(a.strides == b.strides for a, b in zip(source.arrays, place.arrays)))
    builder.write(f"{place} {_operator(builder, target, source)} {source}", target, source)


def update(builder: Builder) -> None:
    target = _target(builder)
    source = _source(builder, target)
    operator = _operator(builder, target, source, plain=False)
    builder.write(f"{target} {operator} {source}", target, source)


def overlapping(builder: Builder) -> None:
    target = _target(builder, rank=1)
    written, read = builder.choose(OVERLAPS)
    sources = [
        f"{target}[{read}]",
        f"{target}[{read}] * 2",
        f"{target}[{read}] + {target}[{written}]",
    ]
    if target.ndim == 2 and target.shape[0] == target.shape[1] and builder.one_in(2):
        written, sources = "...", [f"{target}.T"]
    operator = _operator(builder, target, target)
    builder.write(f"{target}[{written}] {operator} {builder.choose(sources)}", target)


def ufunc_out(builder: Builder) -> None:
    target = _target(builder)
    operands = [_source(builder, target), _source(builder, target)]
    require(is_float(target.dtype) or not any(is_float(operand.dtype) for operand in operands))
    name = builder.choose(["add", "multiply", "subtract", "maximum", "less"])
    options = f"out={target}"
    # NumPy itself crashes on `np.less(-1, unsigned, where=...)`.
    is_fatal = name == "less" and any(operand.text == "-1" for operand in operands)
    if builder.one_in(3) and not is_fatal and not any(map(target.overlaps, operands)):
        options += f", where={new_array(builder, target.shape, np.dtype(bool))}"
    statement = f"np.{name}({operands[0]}, {operands[1]}, {options})"
    builder.write(statement, target, *operands, signed_zeros=name != "maximum")


def assign_under_mask(builder: Builder) -> None:
    target = _target(builder, rank=1)
    tested = variable(builder, lambda v: v.exact and v.ndim and v.shape == target.shape[: v.ndim])
    mask = f"{tested} {builder.choose(['>', '==', '<'])} {builder.below(3)}"
    builder.write(f"{target}[{mask}] = {scalar(builder, negatives=False)}", target)


def scatter(builder: Builder) -> None:
    target = _target(builder, rank=1)
    place = builder.evaluate(f"{target}[{', '.join(array_index(builder, target, flat=True))}]")
    source = _source(builder, place)
    # Older NumPy reads an overlapping source while it stores.
    require(not target.overlaps(source))
    builder.write(f"{place} {_operator(builder, target, source)} {source}", target, source)


def scatter_add(builder: Builder) -> None:
    target = _target(builder, rank=1)
    index = ", ".join(SLICES.get(part, part) for part in array_index(builder, target, flat=True))
    place = builder.evaluate(f"{target}[{index}]")
    source = new_array(builder, place.shape, target.dtype)
    if is_float(target.dtype):
        require(all(a.shape == b.shape for a, b in zip(place.arrays, source.arrays)))
        for start, terms in zip(target.arrays, source.arrays):
            # At worst every term lands on one element.
            together = np.concatenate([start.ravel(), terms.ravel()])
            require(sums_exactly(together, None, target.dtype))
    builder.write(f"np.add.at({target}, ({index}), {source})", target, source, signed_zeros=False)


def sweep(builder: Builder) -> None:
    """A loop in which each trip reads what the last one wrote."""
    target = _target(builder, rank=1)
    require(target.shape[0] > 1)
    row = builder.evaluate(f"{target}[0]")
    source = partner(builder, row.shape, like=target)
    require(is_float(target.dtype) or not is_float(source.dtype))
    # With uint64 and a signed integer, the sum is a float, whose cast back may be undefined.
    require(is_float(target.dtype) or not is_float(builder.evaluate(f"{row} + {source}").dtype))
    bodies = [
        f"{target}[i] = {target}[i - 1] + {source}",
        f"{target}[i:] += {target}[i - 1]",
        f"{target}[i] *= {source}\n{target}[0] += {target}[i]",
        f"{target}[i], {target}[i - 1] = {target}[i - 1], {target}[i]",
    ]
    stop = min(target.shape[0], 2 + builder.below(4))
    builder.write(f"for i in range(1, {stop}):\n{indent(builder.choose(bodies))}", target, source)


def _target(builder: Builder, rank: int = 0) -> Value:
    return variable(builder, lambda value: value.writable and value.ndim >= rank)


def _source(builder: Builder, place: Value) -> Value:
    source = partner(builder, place.shape, like=place)
    require(source.always(lambda x: defined_casts(x, place.dtype)))
    return source


def _operator(builder: Builder, target: Value, source: Value, plain: bool = True) -> str:
    """On an element, `+=` casts unsafely, so an integer is not updated through a float."""
    updates = ["+=", "*=", "-="]
    if not is_float(target.dtype):
        result = builder.evaluate(f"np.zeros(1, {target}.dtype) * np.max({source}, initial=0)")
        updates = [] if is_float(result.dtype) else [*updates, "^="]
    return builder.choose(["="] * 3 * plain + updates)
