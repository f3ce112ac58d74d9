"""The programs that are timed, as a NumPy user would write them.

Each takes its array module first, so that the same text runs on torch and JAX. JAX cannot write in
place, so a program that does has a second, functional form.
"""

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


class Data:
    """Seeded inputs, whose leading sizes follow a scale."""

    def __init__(self, scale):
        self.scale, self.random = scale, np.random.default_rng(0)

    def rows(self, count):
        return max(4, round(count * self.scale))

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def batch(self, rows, *rest):
        return self.normal(self.rows(rows), *rest)

    def weights(self, inputs, outputs):
        return self.normal(inputs, outputs) / inputs**0.5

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

    @property
    def name(self):
        return self.function.__name__


def adam_inputs(data):
    weights, mean, square, gradient = (data.batch(4_000_000) for _ in range(4))
    return [weights, mean, abs(square), gradient]


def transformer_inputs(data):
    shapes = [(512, 1536), (512, 512), (512, 2048), (2048, 512)]
    return [data.batch(512, 512), *(data.weights(*shape) for shape in shapes)]


PROGRAMS = [
    Program(activation_chain, lambda data: [data.batch(4096, 1024), data.normal(1024)]),
    Program(softmax, lambda data: [data.batch(4096, 1000)]),
    Program(layer_norm, lambda data: [data.batch(8192, 512), data.normal(512), data.normal(512)]),
    Program(column_variance, lambda data: [data.batch(16_384, 300)]),
    Program(great_circle, lambda data: [data.angles(2_000_000), data.angles(2_000_000)]),
    Program(stencil, lambda data: [data.batch(2000, 2000)], 1, functional_stencil),
    Program(n_body, lambda data: [data.batch(1500, 3), abs(data.batch(1500))]),
    Program(
        nearest_centre,
        lambda data: [data.grid_points(data.rows(30_000), 16), data.grid_points(48, 16)],
    ),
    Program(adam, adam_inputs, updates=3),
    Program(matmul, lambda data: [data.batch(1024, 1024), data.weights(1024, 1024)]),
    Program(transformer_block, transformer_inputs),
    Program(tiny_call, lambda data: [data.normal(8), data.normal(8)]),
]
