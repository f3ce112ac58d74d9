"""Host arrays for results."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from refcomp.ir.layout import Layout
from refcomp.ir.types import Array, DType
from refcomp.shapes.affine import static


def host_allocator(dtype: DType, layout: Layout) -> Callable[[], Array]:
    """A function that gives a new array, owning its memory, in this dense layout."""
    shape, strides = static(layout.shape), static(layout.byte_strides(dtype.itemsize))
    if layout.is_dense():
        return functools.partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, strides=strides)
