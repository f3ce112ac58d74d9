"""Programs that are large enough to fill a GPU. Each takes its array module first."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

BF16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)


@dataclass(frozen=True)
class Large:
    function: Callable
    shapes: tuple[tuple[int, ...], ...]
    dtype: np.dtype = F32
    multiplications: int = 0  # if those set the limit, and not memory


def activation(xp, x, bias):
    y = x + bias
    return y / (1 + xp.exp(-y))


def softmax(xp, x):
    e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def log_sum_exp(xp, x):
    peak = xp.amax(x, axis=-1, keepdims=True)
    return xp.log(xp.sum(xp.exp(x - peak), axis=-1, keepdims=True)) + peak


def variance(xp, x, axis):
    return xp.var(x, axis=axis, correction=0)


def layer_norm(xp, x, scale):
    return (
        (x - xp.mean(x, axis=-1, keepdims=True))
        / xp.sqrt(variance(xp, x, -1)[:, None] + 1e-5)
        * scale
    )


def stencil(xp, u):
    return 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def product(xp, a, b):
    """NumPy widens a product of bfloat16s, and the peers do not."""
    return (a @ b).astype(a.dtype) if xp is np else a @ b


def dense_layer(xp, a, b, bias):
    y = product(xp, a, b) + bias
    return xp.where(y > 0, y, xp.zeros_like(y))


def products(function, *sizes, dtype=BF16):
    *batch, m, k, n = sizes
    shapes = (*batch, m, k), (*batch, k, n), *[(n,)] * (function is dense_layer)
    return Large(function, shapes, dtype, math.prod(sizes))


SQUARE = 8192, 8192
LARGE = {
    "activation": Large(activation, (SQUARE, (8192,))),
    "softmax": Large(softmax, ((32768, 2048),)),
    "softmax, rows of 65,536": Large(softmax, ((1024, 65536),)),
    "log_sum_exp, rows of 50,257": Large(log_sum_exp, ((2048, 50257),)),
    "layer_norm": Large(layer_norm, ((16384, 4096), (4096,))),
    "row variance, rows of 65,536": Large(lambda xp, x: variance(xp, x, 1), ((1024, 65536),)),
    "column variance": Large(lambda xp, x: variance(xp, x, 0), (SQUARE,)),
    "sum of squares": Large(lambda xp, x: xp.sum(x * x), (SQUARE,)),
    "add transposed": Large(lambda xp, x, y: x + y.T, (SQUARE, SQUARE)),
    "stencil": Large(stencil, (SQUARE,)),
    "1-D cumsum": Large(lambda xp, x: xp.cumsum(abs(x), axis=0), ((2**26,),)),
    "matrix_vector": Large(product, (SQUARE, (8192,))),
    "vector_matrix": Large(product, ((8192,), SQUARE)),
    "matrix_vector, bfloat16": Large(product, ((16384, 8192), (8192,)), BF16),
    "vector_matrix, bfloat16": Large(product, ((8192,), (8192, 16384)), BF16),
    "four vectors by a matrix": Large(product, ((4, 8192), SQUARE)),
    "matmul, float32": products(product, 4096, 4096, 4096, dtype=F32),
    "matmul": products(product, 4096, 4096, 8192),
    "matmul, K of 4,097": products(product, 4096, 4097, 4096),
    "batched matmul": products(product, 64, 1024, 512, 1024),
    "batched matmul, N of 1,001": products(product, 64, 1024, 512, 1001),
    "dense_layer": products(dense_layer, 16384, 768, 3072),
    "dense_layer, N of 10,001": products(dense_layer, 8192, 1024, 10001),
}
