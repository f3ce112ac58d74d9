"""Runs three NumPy functions plain and compiled, compares them, and prints the speed-up."""

import time
import timeit

import numpy as np

import refcomp as rc


def diffuse(u, dt):
    for _ in range(10):
        u[1:-1] += dt * (u[2:] - 2 * u[1:-1] + u[:-2])
    return np.abs(u).max()


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def nearest_centre(points, centres):
    return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)


def seconds(function, arguments):
    return min(timeit.repeat(lambda: function(*arguments), number=1, repeat=7))


def main():
    random = np.random.default_rng(0)
    logits, points = random.standard_normal((2048, 1024), np.float32), random.random((50_000, 8))
    programs = [
        (diffuse, lambda: (np.sin(np.arange(1e6)), 0.1)),
        (softmax, lambda: (logits,)),
        (nearest_centre, lambda: (points, points[:32])),
    ]
    print(f"{'':16}{'NumPy':>10}{'refcomp':>10}{'speed-up':>10}{'first call':>12}")
    for function, make_arguments in programs:
        compiled = rc.compile(function)
        arguments, start = make_arguments(), time.perf_counter()
        result = compiled(*arguments)
        first = time.perf_counter() - start
        np.testing.assert_allclose(result, function(*make_arguments()), rtol=1e-5)
        plain, fast = (seconds(f, make_arguments()) for f in (function, compiled))
        times = f"{plain * 1e3:7.1f} ms{fast * 1e3:7.1f} ms{plain / fast:9.1f}x{first:10.2f} s"
        print(f"{function.__name__:16}{times}")


if __name__ == "__main__":
    main()
