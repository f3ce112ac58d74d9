"""The programs that are timed, as a NumPy user would write them.

Each takes its array module first, so that the same text runs on torch and JAX. JAX cannot write in
place, so a program that does has a second, functional form.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


def activation_chain(xp, x, bias):
    y = x + bias
    return xp.tanh(y / (1 + xp.exp(-y))) * 0.5 + y


def softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer_norm(xp, x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * gain + bias


def column_variance(xp, x):
    return ((x - x.mean(axis=0)) ** 2).mean(axis=0)


def great_circle(xp, latitude, longitude):
    """Kilometres from one fixed place, with angles in radians."""
    north = xp.sin((latitude - 0.9) / 2)
    east = xp.sin((longitude - 0.2) / 2)
    return 12742 * xp.arcsin(xp.sqrt(north**2 + 0.6216 * xp.cos(latitude) * east**2))


def heat_flow(u):
    return 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])


def stencil(xp, u):
    u[1:-1, 1:-1] += heat_flow(u)
    return u


def functional_stencil(xp, u):
    return u.at[1:-1, 1:-1].add(heat_flow(u))


def n_body(xp, positions, masses):
    offsets = positions[None] - positions[:, None]
    squared = (offsets * offsets).sum(axis=-1) + 0.01
    pull = masses / (squared * xp.sqrt(squared))
    return (offsets * pull[..., None]).sum(axis=1)


def nearest_centre(xp, points, centres):
    return ((points[:, None] - centres) ** 2).sum(axis=-1).argmin(axis=1)


def adam(xp, weights, mean, square, gradient):
    """On JAX, `+=` rebinds, so this text is its own functional form."""
    mean += 0.1 * (gradient - mean)
    square += 0.001 * (gradient * gradient - square)
    weights -= 0.001 * mean / (xp.sqrt(square) + 1e-8)
    return weights, mean, square


def matmul(xp, left, right):
    return left @ right


def transformer_block(xp, x, attend, project, expand, contract):
    length, width = x.shape
    heads = (layer_norm(xp, x, 1.0, 0.0) @ attend).reshape(length, -1, 64).swapaxes(0, 1)
    count = width // 64
    queries, keys, values = heads[:count], heads[count : 2 * count], heads[2 * count :]
    mixed = softmax(xp, queries @ keys.swapaxes(1, 2) / 8) @ values
    x = x + mixed.swapaxes(0, 1).reshape(length, width) @ project
    hidden = layer_norm(xp, x, 1.0, 0.0) @ expand
    return x + (hidden / (1 + xp.exp(-1.702 * hidden))) @ contract


def tiny_call(xp, x, y):
    return 2 * x + y


def add_transposed(xp, x, y):
    return x + y.T


def running_sum(xp, x):
    return xp.cumsum(x, axis=1)


def cosine(xp, x, y):
    return (x * y).sum() / xp.sqrt((x * x).sum() * (y * y).sum())


def log_sum_exp(xp, x):
    peak = x.max()
    return peak + xp.log(xp.exp(x - peak).sum())


def column_range(xp, x):
    return xp.amax(x, axis=0) - xp.amin(x, axis=0)


def matrix_vector(xp, matrix, vector):
    return matrix @ vector


def vector_matrix(xp, vector, matrix):
    return xp.tanh(vector @ matrix)


def small_products(xp, left, right):
    return left @ right


def dense_layer(xp, x, weights, bias):
    y = x @ weights.T + bias
    return xp.where(y > 0, y, 0.01 * y)


def shortest_paths(xp, lengths):
    """Of two edges at most: a product in the min-plus algebra."""
    return xp.amin(lengths[:, :, None] + lengths[None], axis=1)


def embedding_bags(xp, table, words):
    return table[words].mean(axis=1)


def life(xp, cells):
    rows = cells[:-2] + cells[1:-1] + cells[2:]
    around = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    return (around == 3) | ((around == 4) & (cells[1:-1, 1:-1] == 1))


def max_pool(xp, images):
    count, height, width = images.shape
    return xp.amax(images.reshape(count, height // 2, 2, width // 2, 2), axis=(2, 4))


def fir_filter(xp, signal, taps):
    length = signal.shape[0] - taps.shape[0] + 1
    return sum(taps[k] * signal[k : k + length] for k in range(taps.shape[0]))


def luminance(xp, pixels):
    return 0.2126 * pixels[..., 0] + 0.7152 * pixels[..., 1] + 0.0722 * pixels[..., 2]


def rotary(xp, x, cosines, sines):
    first, second = x[..., :32], x[..., 32:]
    halves = [first * cosines - second * sines, first * sines + second * cosines]
    return xp.concatenate(halves, axis=-1)


def minkowski(xp, x, y):
    return (abs(x - y) ** 2.7).sum(axis=1) ** (1 / 2.7)


class Data:
    """Seeded inputs. The leading sizes follow `scale`, and the other long ones `breadth`."""

    def __init__(self, scale, breadth=1.0):
        self.scale, self.breadth, self.random = scale, breadth, np.random.default_rng(0)

    def rows(self, count):
        return max(4, round(count * self.scale))

    def columns(self, count):
        return count if count <= 64 else max(4, 2 * round(count * self.breadth / 2))

    def exactly(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def normal(self, *shape):
        return self.exactly(*map(self.columns, shape))

    def batch(self, rows, *rest):
        return self.exactly(self.rows(rows), *map(self.columns, rest))

    def weights(self, inputs, outputs):
        return self.normal(inputs, outputs) / self.columns(inputs) ** 0.5

    def angles(self, count):
        return self.random.uniform(-1.4, 1.4, self.rows(count))

    def grid_points(self, count, width):
        """Whole coordinates, so that no order of summation changes which distance is least."""
        return self.random.integers(-50, 50, (count, width)).astype(np.float32)


@dataclass(frozen=True)
class Program:
    function: Callable
    inputs: Callable[[Data], list[np.ndarray]]
    # How many of the leading arguments it updates and returns.
    updates: int = 0
    functional: Callable | None = None
    # From the inputs: the additions and multiplications, where those and not memory are the limit.
    operations: Callable[..., int] = lambda *inputs: 0
    # From the inputs: the size of the largest array that NumPy works on.
    elements: Callable[..., int] = lambda *inputs: max(x.size for x in inputs)

    @property
    def name(self):
        return self.function.__name__


def adam_inputs(data):
    weights, mean, spread, gradient = (data.batch(4_000_000) for _ in range(4))
    return [weights, mean, abs(spread), gradient]


def transformer_inputs(data):
    width = 64 * math.ceil(data.columns(512) / 64)
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    weights = (data.exactly(*shape) / shape[0] ** 0.5 for shape in shapes)
    return [data.exactly(data.rows(512), width), *weights]


def square(data, side):
    return data.exactly(data.rows(side), data.rows(side))


def product_operations(left, right, *_):
    return 2 * left.size * right.size // left.shape[-1] // math.prod(left.shape[:-2])


def transformer_operations(x, *weights):
    return 2 * len(x) * (sum(each.size for each in weights) + 2 * x.size)


PROGRAMS = [
    Program(activation_chain, lambda data: [data.batch(4096, 1024), data.normal(1024)]),
    Program(softmax, lambda data: [data.batch(4096, 1000)]),
    Program(layer_norm, lambda data: [data.batch(8192, 512), data.normal(512), data.normal(512)]),
    Program(column_variance, lambda data: [data.batch(16_384, 300)]),
    Program(great_circle, lambda data: [data.angles(2_000_000), data.angles(2_000_000)]),
    Program(stencil, lambda data: [data.batch(2000, 2000)], 1, functional_stencil),
    Program(
        n_body,
        lambda data: [data.batch(1500, 3), abs(data.batch(1500))],
        operations=lambda _, masses: 18 * len(masses) ** 2,
        elements=lambda positions, masses: positions.size * len(masses),
    ),
    Program(
        nearest_centre,
        lambda data: [data.grid_points(data.rows(30_000), 16), data.grid_points(48, 16)],
        operations=lambda points, centres: 3 * points.size * len(centres),
        elements=lambda points, centres: points.size * len(centres),
    ),
    Program(adam, adam_inputs, updates=3),
    Program(
        matmul,
        lambda data: [data.batch(1024, 1024), data.weights(1024, 1024)],
        operations=product_operations,
    ),
    Program(
        transformer_block,
        transformer_inputs,
        operations=transformer_operations,
        elements=lambda x, *weights: max(weights[-1].size, x.size * len(x) // 64),
    ),
    Program(tiny_call, lambda data: [data.batch(8), data.batch(8)]),
    Program(add_transposed, lambda data: [data.batch(2048, 2000), data.batch(2048, 2000).T.copy()]),
    Program(running_sum, lambda data: [data.batch(512, 8000)]),
    Program(cosine, lambda data: [abs(data.batch(8_000_000)), abs(data.batch(8_000_000))]),
    Program(log_sum_exp, lambda data: [data.batch(16_000_000)]),
    Program(column_range, lambda data: [data.batch(4096, 4000)]),
    Program(matrix_vector, lambda data: [data.batch(4096, 4096), data.normal(4096)]),
    Program(vector_matrix, lambda data: [data.batch(4096) / 64, data.batch(4096, 4096)]),
    Program(small_products, lambda data: [data.batch(20_000, 8, 8), data.batch(20_000, 8, 8)]),
    Program(
        dense_layer,
        lambda data: [data.batch(4096, 128), data.weights(1024, 128), data.normal(1024)],
        operations=product_operations,
    ),
    Program(
        shortest_paths,
        lambda data: [abs(square(data, 320))],
        operations=lambda lengths: 2 * len(lengths) ** 3,
        elements=lambda lengths: len(lengths) ** 3,
    ),
    Program(
        embedding_bags,
        lambda data: [
            data.normal(20_000, 128),
            data.random.integers(0, data.columns(20_000), (data.rows(4096), 32)),
        ],
        elements=lambda table, words: words.size * table.shape[1],
    ),
    Program(life, lambda data: [(data.batch(4096, 4096) > 0).astype(np.uint8)]),
    Program(max_pool, lambda data: [data.batch(256, 128, 128)]),
    Program(
        fir_filter,
        lambda data: [data.exactly(data.rows(2_000_000) + 23), data.normal(24)],
        operations=lambda signal, taps: 2 * signal.size * taps.size,
    ),
    Program(luminance, lambda data: [data.batch(1080, 1920, 3)]),
    Program(rotary, lambda data: [data.batch(64, 1024, 64), *data.normal(2, 1024, 32)]),
    Program(minkowski, lambda data: [data.batch(4096, 256).astype(np.float64) for _ in "xy"]),
]
