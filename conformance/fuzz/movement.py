"""Statements that make arrays, view them and rearrange their elements."""

import math

from conformance.dtypes import spell
from conformance.fuzz.builder import Builder, Value, require
from conformance.fuzz.choices import (
    SHORT_SIZES,
    any_axis,
    any_dtype,
    any_shape,
    basic_index,
    exact_variable,
    new_array,
    new_indices,
    variable,
)


def fresh_argument(builder: Builder) -> None:
    new_array(builder, any_shape(builder))


def aliased_argument(builder: Builder) -> None:
    """Pass an array again, whole or in part, and perhaps not in every call."""
    original = builder.choose([argument for argument in builder.arguments if argument.is_array])
    views = ["", "[::-1]", ".T", "[1:]", f"[{basic_index(builder, original.shape)}]"]
    base = original.text
    if not builder.has_written and builder.one_in(2):  # or the copy would hold the writes so far
        base = f"({base}.copy('K') if call == {builder.choose([1, 2])} else {base})"
    expression = f"{base}{builder.choose(views)}"
    # An element would be read before the program's writes, and here they have already happened.
    require(builder.evaluate(expression).is_array)
    builder.argument(expression, view_of=original)


def create(builder: Builder) -> None:
    model, dtype = variable(builder), spell(any_dtype(builder))
    forms = [
        f"np.zeros({model}.shape, {dtype})",
        f"np.ones_like({model})",
        f"np.full({model}.shape, 3, {dtype})",
        f"np.arange({model}.size).reshape({model}.shape)",
    ]
    builder.define(builder.choose(forms))


def fill_empty(builder: Builder) -> None:
    source, name = exact_variable(builder, rank=1), builder.next_name
    cut = builder.below(source.shape[0] + 1)
    made = builder.choose([f"np.empty_like({source})", f"np.empty({source}.shape, {source}.dtype)"])
    halves = f"{name}[:{cut}] = {source}[::-1][:{cut}]\n{name}[{cut}:] = {builder.below(2)}"
    builder.define_by(f"{name} = {made}\n{halves}", source)


def slice_view(builder: Builder) -> None:
    base = variable(builder, lambda value: value.is_array)
    view = builder.define(f"{base}[{basic_index(builder, base.shape)}]", base)
    # Everything computed from an empty array is empty too, and tests little.
    require(view.size or builder.one_in(6))


def rearrange(builder: Builder) -> None:
    base = variable(builder, lambda value: value.ndim)
    first, second = any_axis(builder, base), any_axis(builder, base)
    forms = [
        f"{base}.T",
        f"np.swapaxes({base}, {first}, {second})",
        f"np.moveaxis({base}, {first}, {second})",
        f"np.flip({base}, {first})",
        f"np.expand_dims({base}, {first})",
        f"np.squeeze({base})",
        f"np.broadcast_to({base}, (2, *{base}.shape))",
        f"np.ascontiguousarray({base})",
    ]
    builder.define(builder.choose(forms), base)


def reshape(builder: Builder) -> None:
    base = variable(builder, lambda value: value.is_array)
    divisor = builder.choose([size for size in (*SHORT_SIZES, 6) if base.size % size == 0])
    shapes = ["-1", f"{divisor}, -1", f"-1, {divisor}", f"{base}.shape[::-1]"]
    shapes.append(f"*{base}.shape[:-2], -1")
    forms = [f"{base}.reshape({shape})" for shape in shapes]
    builder.define(builder.choose([*forms, f"{base}.ravel()", f"{base}.flatten()"]), base)


def join(builder: Builder) -> None:
    first = exact_variable(builder, rank=1)
    axis, name = any_axis(builder, first), builder.choose(["concatenate", "stack"])

    def fixed_sizes(value: Value) -> list[int]:
        free = axis % first.ndim if name == "concatenate" else None
        return [-1 if position == free else size for position, size in enumerate(value.shape)]

    parts = [first]
    for _ in range(1 + builder.below(2)):
        if builder.one_in(3):
            parts.append(new_array(builder, first.shape))
        else:
            parts.append(
                variable(builder, lambda v: v.exact and fixed_sizes(v) == fixed_sizes(first))
            )
    builder.define(f"np.{name}([{', '.join(map(str, parts))}], axis={axis})", *parts)


def split(builder: Builder) -> None:
    base = variable(builder, lambda value: value.ndim)
    axis = any_axis(builder, base)
    size = base.shape[axis]
    sections = builder.choose([[size // 2], [1, size - 1]] + [2] * (size % 2 == 0))
    builder.define(f"np.split({base}, {sections}, axis={axis})[{builder.below(2)}]", base)


def array_index(builder: Builder, base: Value, *, flat: bool) -> list[str]:
    """The parts of an index that has integer arrays in it.

    NumPy says which of two stores to one element wins only where the arrays are `flat`.
    """
    require(base.size)
    axis = builder.below(base.ndim)
    room = builder.max_elements * base.shape[axis] // base.size
    count = min(room, builder.choose([*SHORT_SIZES, base.shape[axis], 2 * base.shape[axis]]))
    shape = (count,) if flat or count < 2 or not builder.one_in(4) else (2, count // 2)
    parts = [":"] * axis + [str(new_indices(builder, shape, base, axis))]
    for later in range(axis + 1, base.ndim):
        if builder.one_in(5):
            parts.append(str(new_indices(builder, shape, base, later)))
        else:
            parts.append(builder.choose([":", ":", "::-1", "0"]))
    return parts


def gather(builder: Builder) -> None:
    base = variable(builder, lambda value: value.ndim)
    builder.define(f"{base}[{', '.join(array_index(builder, base, flat=False))}]", base)


def computed_gather(builder: Builder) -> None:
    """Index by integers that the program has computed."""
    base = variable(builder, lambda value: value.ndim and value.size)
    indices = variable(builder, lambda value: value.dtype.kind in "iu")
    require(indices.size * math.prod(base.shape[1:]) <= builder.max_elements)
    builder.define(f"{base}[{indices} % len({base})]", base)


def out_of_range(builder: Builder) -> None:
    """An index that is bad in the second call alone, so that compiled code has to notice."""
    base = variable(builder, lambda value: value.ndim and value.size)
    size = base.shape[0]
    bad = builder.choose([size, -size - 1, size + 2**32])
    indices = builder.argument(f"np.array([0, -1, {bad} if call == 2 else 0])")
    forms = ["unused = {}[{}]"]
    if base.writable:
        forms += ["{}[{}] = 1", "np.add.at({}, {}, False)"]
    form = builder.choose(forms)
    # Adding zero changes nothing but the sign of a zero.
    base.accuracy.signed_zeros &= "add" not in form
    builder.fail(form.format(base, indices))
