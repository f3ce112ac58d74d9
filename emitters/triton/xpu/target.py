"""What the schedule and the products need to know about an Intel GPU.

None of it was timed, since no such GPU was at hand. The numbers follow from the hardware's sizes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from emitters.triton import target as cuda
from emitters.triton.matmul_plan import Hardware, Tiles
from refcomp.ir.types import DType

# The Xe cores in one stack of a Data Center GPU Max 1550. Arc cards have 32 or fewer.
CORES = 64


def is_library_product(dtype: DType, m: int, n: int, k: int) -> bool:
    """This Triton's `tl.dot` takes no float64, which is therefore a sum of products."""
    return dtype.itemsize < 8 and cuda.is_library_product(dtype, m, n, k)


def is_atomic(combine: np.ufunc, dtype: DType) -> bool:
    """Only what one instruction does. The prelude's loop for the rest might never end here.

    Where several threads hold one element, this Triton gives an atomic's result to only one.
    """
    is_native = combine is np.add or (dtype.kind in "iu" and combine is not np.multiply)
    return is_native and cuda.is_atomic(combine, dtype)


TARGET = replace(
    cuda.TARGET,
    parallel_pieces=2 * CORES,
    is_library_product=is_library_product,
    is_atomic=is_atomic,
)

# Small, since without matrix hardware each multiplication of a thread is an instruction to compile.
PRODUCTS = Hardware(
    CORES, tiles=(Tiles(32, 32, 16, 4, 1), Tiles(16, 16, 16, 4, 1)), has_descriptors=False
)
