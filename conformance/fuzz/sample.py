"""The data of fuzzed programs. Their scripts quote this function, so it needs only NumPy."""

from typing import Any

import numpy as np


def sample(seed: Any, shape: Any, dtype: Any, kind: str = "small", layout: str = "c") -> Any:
    """The layout is contiguous, transposed, reversed, stepped, padded or broadcast."""
    if layout == "t":
        return sample(seed, shape[::-1], dtype, kind).T
    if layout == "r":
        return sample(seed, shape, dtype, kind)[::-1]
    if layout == "s":
        return sample(seed, (*shape[:-1], 2 * shape[-1] + 1), dtype, kind)[..., 1::2]
    if layout == "p":
        return sample(seed, (*shape[:-1], shape[-1] + 3), dtype, kind)[..., 1:-2]
    if layout == "b":
        return np.broadcast_to(sample(seed, (1, *shape[1:]), dtype, kind), shape)
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    values = random.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, shape)
    if kind != "small" and dtype.kind in "iu":
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    elif kind == "noise" and dtype.kind != "b":
        values = random.uniform(0.25, 4, shape)
    elif kind == "edges" and dtype.kind != "b":
        edges = random.choice([np.nan, np.inf, -np.inf, -0.0, 0.5, 1e-40, 6e4], shape)
        values = np.where(random.random(shape) < 0.2, edges, values)
    return np.array(values).astype(dtype)
