"""Chooses what statements work on: shapes, dtypes, slices, old variables and new arguments."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from conformance.dtypes import DTYPES, FULL_FLOATS, INTEGERS, DType, spell
from conformance.fuzz.builder import Builder, Value, require

Shape = tuple[int, ...]

SHORT_SIZES = (2, 3, 1, 4, 5, 8, 3, 4, 7, 8, 16, 17, 33, 67)
# Just past the powers of two at which emitters change strategy, and two at which rows collide.
LONG_SIZES = (131, 515, 1024, 1031, 4096, 4099, 16_387, 40_961, 70_001, 262_147)
MOST_LITERALS = 70
LAYOUTS = "ccccctrsp"  # as `sample` reads them
# Most programs use the common dtypes, and most of a compiler's fast paths are for them.
WEIGHTED_DTYPES = (*FULL_FLOATS * 5, INTEGERS[0], INTEGERS[1], *DTYPES)


def any_dtype(builder: Builder) -> DType:
    return builder.choose(WEIGHTED_DTYPES)


def any_shape(builder: Builder) -> Shape:
    sizes = [builder.choose(SHORT_SIZES) for _ in range(builder.choose([1, 2, 2, 2, 3, 3, 0, 4]))]
    for _ in range(builder.choose([0, 0, 0, 0, 0, 1, 1, 2]) if sizes else 0):
        axis = builder.below(len(sizes))
        room = builder.max_elements * sizes[axis] // math.prod(sizes)
        fitting = [size for size in LONG_SIZES if size <= room]
        sizes[axis] = builder.choose([sizes[axis], *fitting, *fitting[-1:] * 3])
    while math.prod(sizes) > builder.max_elements:
        sizes.pop()
    if sizes and builder.one_in(30):
        sizes[builder.below(len(sizes))] = 0
    return tuple(sizes)


def any_axis(builder: Builder, value: Value) -> int:
    return builder.choose([*range(value.ndim), -1] if value.ndim else [])


def any_slice(builder: Builder, size: int) -> str:
    cut = builder.below(size + 1)
    return builder.choose(
        [":", "1:", ":-1", "::-1", "::2", "1::2", f":{cut}", f"{cut}:", "-2::-2", f"{cut}::-3"]
    )


def basic_index(builder: Builder, shape: Shape) -> str:
    parts = []
    for size in shape[: 1 + builder.below(max(len(shape), 1))]:
        if builder.one_in(10):
            parts.append("None")
        single = size and builder.one_in(4)
        parts.append(str(builder.below(2 * size) - size) if single else any_slice(builder, size))
    if builder.one_in(8):
        parts.append("...")
    return ", ".join(parts) or builder.choose(["...", "()", "None"])


def new_array(builder: Builder, shape: Shape, dtype: DType | None = None) -> Value:
    """A new argument or constant, in any layout."""
    require(math.prod(shape) <= builder.max_elements)
    dtype = any_dtype(builder) if dtype is None else dtype
    if builder.arguments and 0 < math.prod(shape) <= MOST_LITERALS and builder.one_in(5):
        is_transposed = builder.one_in(4)
        return _literal(builder, shape[:: 1 - 2 * is_transposed], dtype, ".T" * is_transposed)
    options = [spell(dtype), repr(builder.choose(["small"] * 4 + ["noise", "edges"]))]
    if shape and builder.one_in(20):
        options.append("'b'")
    elif shape:
        first = builder.choose(LAYOUTS)
        last = builder.choose(LAYOUTS) if builder.one_in(3) else first
        options.append(repr(first) if first == last else f"{first!r} if call < 3 else {last!r}")
    array = f"sample([call, {len(builder.arguments)}], {sized(shape)}, {', '.join(options)})"
    return builder.argument(array + "[()]" * (not shape and builder.one_in(3)))


def sized(shape: Shape) -> str:
    """The shape in the first call, as text that gives the shape in any."""
    return f"sized(call, {', '.join(map(str, shape))})" if shape else "()"


def _literal(builder: Builder, shape: Shape, dtype: DType, view: str) -> Value:
    """An array that is known while tracing, which takes other paths than an argument."""
    numbers = np.random.default_rng(builder.below(100)).integers(-3 * (dtype.kind != "u"), 6, shape)
    return builder.define(f"np.array({numbers.tolist()}, {spell(dtype)}){view}")


def new_indices(builder: Builder, shape: Shape, base: Value, axis: int) -> Value:
    """A new argument of positions on this axis, which may repeat."""
    size = min(array.shape[axis] for array in base.arrays)
    require(size)
    dtypes = [dtype for dtype in INTEGERS if np.iinfo(dtype).max > size]
    dtype = builder.choose([INTEGERS[0], *dtypes])
    random = f"np.random.default_rng([call, {len(builder.arguments)}])"
    low = -size if dtype.kind == "i" else 0
    return builder.argument(f"{random}.integers({low}, {size}, {sized(shape)}, {spell(dtype)})")


def scalar(builder: Builder, negatives: bool = True) -> Value:
    """A Python scalar: a literal, or an argument that changes from call to call."""
    if builder.one_in(4):
        return builder.argument(builder.choose(["call / 2", "call + 1", "call / 10", "call == 3"]))
    literals = ["1", "2", "0", "3", "0.5", "2.0", "0.1", "True"]
    return builder.evaluate(builder.choose(literals + (["-1", "-1.5"] if negatives else [])))


def variable(builder: Builder, suits: Callable[[Value], object] = lambda value: True) -> Value:
    """An existing variable, more often a recent one, so that statements form chains."""
    suitable = [value for value in reversed(builder.variables) if suits(value)]
    return builder.choose(suitable[:1] * 3 + suitable[:3] + suitable)


def exact_variable(builder: Builder, rank: int = 0) -> Value:
    return variable(builder, lambda value: value.exact and value.ndim >= rank)


def joint_shape(shapes: Sequence[Shape]) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def partner(
    builder: Builder, shape: Shape, *, grow: bool = False, exact: bool = True, like: Value
) -> Value:
    """An operand that broadcasts to `shape`, or with it if it may `grow`."""

    def fits(value: Value) -> bool:
        joint = joint_shape([shape, value.shape])
        if joint is None or (exact and not value.exact):
            return False
        return math.prod(joint) <= builder.max_elements if grow else joint == shape

    existing = [value for value in builder.variables if fits(value)]
    others = [value for value in existing if value is not like]
    match builder.below(8):
        case 0 | 1:
            return scalar(builder, negatives=like.dtype.kind != "u")
        case 2 | 3 | 4 if others:
            return builder.choose(others[::-1])
        case 5 if existing:
            return builder.choose(existing[::-1])
    sizes = shape[builder.choose([0, 0, 1]) :]
    sizes = tuple(1 if builder.one_in(5) else size for size in sizes)
    return new_array(builder, sizes, None if builder.one_in(3) else like.dtype)
