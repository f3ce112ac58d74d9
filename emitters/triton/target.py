"""What the schedule needs to know about a GPU."""

from __future__ import annotations

import numpy as np

from refcomp.ir.layout import Layout
from refcomp.ir.ops.reductions import must_keep_order
from refcomp.ir.types import DType, is_float
from refcomp.passes.attention import AttentionKernels
from refcomp.schedule.target import Target

# tl.dot pads every size to 16. Below half of that, a sum of products wastes less, and it fuses.
_LEAST_PRODUCT_SIZE = 8
# But a sum of products reads the matrix once for each vector, and this one leaves the cache.
_LARGE_MATRIX = 2**22
# A product with one tile of results runs on one multiprocessor, where a long sum is split.
_ONE_TILE, _LONG_SUM = 32 * 32, 16384


# An H100's. They only settle what is worth timing.
BYTES_A_SECOND, LAUNCH_SECONDS = 3e12, 2e-6


def multiplications_a_second(dtype: DType, allow_tf32: bool) -> float:
    return {2: 400e12, 4: 200e12 if allow_tf32 else 25e12, 8: 30e12}[dtype.itemsize]


def is_library_product(dtype: DType, m: int, n: int, k: int) -> bool:
    is_one_long_sum = m * n <= _ONE_TILE and k >= _LONG_SUM
    least = (
        2 if max(m, n) * k >= _LARGE_MATRIX and k >= _LEAST_PRODUCT_SIZE else _LEAST_PRODUCT_SIZE
    )
    return is_float(dtype) and min(m, n, k) >= least and not is_one_long_sum


def is_product_operand(layout: Layout) -> bool:
    """The kernel takes any strides, but it reads an operand many times, so they had better be 1."""
    return 1 in layout.strides[-2:]


def is_atomic(combine: np.ufunc, dtype: DType) -> bool:
    """Words can be exchanged atomically, and the prelude builds any update from that."""
    return dtype.itemsize >= 4 and not must_keep_order(combine, dtype)


# Times are an H100's, for 16384 x 4096 float32s.
TARGET = Target(
    # About two programs for each multiprocessor, unless each piece fits in one tile.
    parallel_pieces=256,
    serial_elements=16384,
    # A sum takes 92 µs with pieces of 4096, 8192 or 16384.
    row_piece=8192,
    # A variance takes 121 µs with pieces of 64, 104 with 128 and 101 with 256.
    column_piece=256,
    # Written out, longer rows would be read with a stride.
    unrolled_length=4,
    is_library_product=is_library_product,
    is_product_operand=is_product_operand,
    product_converts=True,
    widens_bytes_to=4,  # Triton 3.6 cannot compile that for float64
    is_atomic=is_atomic,
    has_epilogues=True,
    has_online_softmax=True,
    launches_users=True,
    splits_scans=True,
    splits_long_rows=True,
    # Tensor cores take no float64, and a wider head would not leave room for two tiles.
    attention=AttentionKernels(lambda dtype: dtype.itemsize < 8, 256, most_decoded=16, pieces=264),
)
