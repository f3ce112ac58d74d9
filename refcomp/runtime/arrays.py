"""Host arrays for results."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from refcomp.ir.layout import Layout
from refcomp.ir.types import Array, DType


def host_allocator(dtype: DType, layout: Layout) -> Callable[[], Array]:
    """A function that gives a new array, owning its memory, in this dense layout."""
    if layout.is_dense():
        return functools.partial(np.empty, layout.shape, dtype)
    strides = layout.byte_strides(dtype.itemsize)
    return lambda: np.ndarray(layout.shape, dtype, strides=strides)
