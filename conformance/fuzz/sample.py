"""The data of fuzzed programs. Their scripts quote this function, so it needs only NumPy."""

from typing import Any

import numpy as np


def sample(seed: Any, shape: Any, dtype: Any, kind: str = "small") -> Any:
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
