"""The data that the table's ops run on, and the ways it is laid out in memory."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from conformance.dtypes import BOOL, Array, DType, defined_casts, edge_values, float_info, is_float

Shape: TypeAlias = tuple[int, ...]
Fill: TypeAlias = Callable[[Generator, DType, Shape], Array]
Operands: TypeAlias = Callable[[Generator, DType], tuple[Array, ...]]

# Odd, and longer than the widest vector of bytes, so that a row has a body and a tail.
ROW = 67
MATRIX = (5, ROW)


def anything(random: Generator, dtype: DType, shape: Shape) -> Array:
    """Every edge value that fits, among values from the whole range that use every bit."""
    size = int(np.prod(shape))
    values: Array
    if dtype == BOOL:
        values = random.random(size) < 0.5
    elif is_float(dtype):
        reach = random.choice([2, 7, float_info(dtype).maxexp - 1], size)
        exponents = reach * random.uniform(-1, 1, size)
        values = (random.choice([-1, 1], size) * 2.0**exponents).astype(dtype)
    else:
        limits = np.iinfo(dtype)
        values = random.integers(limits.min, limits.max, size, dtype, endpoint=True)
        values >>= random.integers(0, limits.bits, size, dtype)
    edges = edge_values(dtype)[:size]
    values[: len(edges)] = edges
    return random.permutation(values).reshape(shape)


def small(random: Generator, dtype: DType, shape: Shape) -> Array:
    """Whole numbers, with many ties, whose sums are exact in any order."""
    low, high = (0, 2) if dtype == BOOL else (0, 5) if dtype.kind == "u" else (-3, 4)
    return random.integers(low, high, shape).astype(dtype)


def summable(random: Generator, dtype: DType, shape: Shape) -> Array:
    """Integer sums wrap alike in any order, so only floats need to be small."""
    return (small if is_float(dtype) else anything)(random, dtype, shape)


def with_specials(fill: Fill) -> Fill:
    """Put NaN and infinities in some rows and columns, alone and together, and spare the rest."""

    def sprinkled(random: Generator, dtype: DType, shape: Shape) -> Array:
        values = fill(random, dtype, shape)
        if is_float(dtype):
            values[0, [3, -1]] = values[2, -1] = np.nan
            values[1, [0, 9]] = values[3, 20] = np.inf
            values[3, 9] = -np.inf
        return values

    return sprinkled


def factors(random: Generator, dtype: DType, shape: Shape) -> Array:
    """Values whose products are exact in any order."""
    if not is_float(dtype):
        return np.asarray(anything(random, dtype, shape) | np.ones((), dtype))
    values = random.choice([-1.0, 1.0], shape)
    values.flat[random.choice(values.size, 8, replace=False)] = [2, 2, 2, 3, 0.5, 0.5, -2, 3]
    return np.asarray(values.astype(dtype))


def sparse(random: Generator, dtype: DType, shape: Shape) -> Array:
    """Rows and columns that are all zero, all non-zero and mixed."""
    values = anything(random, dtype, shape)
    values[0], values[1], values[1:, -1] = 0, 1, 1
    values[2:, :2] = 0
    return values


def noise(random: Generator, dtype: DType, shape: Shape) -> Array:
    """Positive floats that use every bit, so that a careless long sum drifts."""
    return random.uniform(0.5, 1.5, shape).astype(dtype)


def far_from_zero(random: Generator, dtype: DType, shape: Shape) -> Array:
    """A mean so large that the mean square less the squared mean loses the variance."""
    return np.asarray(small(random, dtype, shape) + 1000, dtype)


def apart(*shapes: Shape) -> Operands:
    """Between 0.25 and 0.8 and all different, so that a finite difference crosses no kink."""

    def operands(random: Generator, dtype: DType) -> tuple[Array, ...]:
        values = iter((65 + 2 * random.permutation(70)) / 256)
        drawn = (np.fromiter(values, np.float64, int(np.prod(shape))) for shape in shapes)
        return tuple(array.reshape(shape).astype(dtype) for array, shape in zip(drawn, shapes))

    return operands


def not_zero(random: Generator, dtype: DType, shape: Shape) -> Array:
    """NumPy finds an integer's reciprocal by casting a float, which for zero is undefined."""
    values = anything(random, dtype, shape)
    return values if is_float(dtype) else np.where(values, values, np.ones((), dtype))


def castable(target: DType) -> Fill:
    def fill(random: Generator, dtype: DType, shape: Shape) -> Array:
        values = anything(random, dtype, shape)
        return np.where(defined_casts(values, target), values, np.ones((), dtype))

    return fill


def arrays(*shapes: Shape, fill: Fill = anything) -> Operands:
    return lambda random, dtype: tuple(fill(random, dtype, shape) for shape in shapes)


def pairs(random: Generator, dtype: DType) -> tuple[Array, ...]:
    """Every edge value against every other."""
    grids = np.meshgrid(anything(random, dtype, (ROW,)), anything(random, dtype, (37,)))
    return tuple(grids)


def powers(random: Generator, dtype: DType) -> tuple[Array, ...]:
    """Pairs, less the negative integer exponents, for which NumPy raises."""
    base, exponent = pairs(random, dtype)
    return base, np.maximum(exponent, 0) if dtype.kind == "i" else exponent


def against(other: str) -> Operands:
    """Pairs in which the second operand keeps one dtype, to exercise promotion."""
    return lambda random, dtype: (pairs(random, dtype)[0], pairs(random, np.dtype(other))[1])


def masked(random: Generator, dtype: DType) -> tuple[Array, ...]:
    return *arrays(MATRIX, MATRIX)(random, dtype), random.random(MATRIX) < 0.5


def indexed(values: Shape, *, fill: Fill = anything, low: int = -5, high: int = 5) -> Operands:
    """A matrix, values to store, and seven row numbers that repeat and reach both bounds."""

    def operands(random: Generator, dtype: DType) -> tuple[Array, ...]:
        rows = np.array([1, low, 3, high - 1, 1, -2, 1])
        return fill(random, dtype, MATRIX), fill(random, dtype, values), rows

    return operands


def contiguous(array: Array) -> Array:
    return array.copy()


def fortran(array: Array) -> Array:
    return array.copy(order="F")


def backwards(array: Array) -> Array:
    return np.flip(np.flip(array).copy())


def stepped(array: Array) -> Array:
    """A view with gaps and margins, which a stray store would land in."""
    buffer = np.ones([2 * size + 1 for size in array.shape], array.dtype)
    view = buffer[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


def broadcast(array: Array) -> Array:
    return np.broadcast_to(array[:1].copy(), array.shape)


def empty(array: Array) -> Array:
    return array[:0].copy()


def zero_dimensional(array: Array) -> Array:
    return np.array(array.flat[0])
