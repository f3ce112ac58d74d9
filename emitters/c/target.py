"""The CPU, as the schedule sees it. The thread count has no say here, and so none in results."""

from __future__ import annotations

from emitters.c.attention import MOST_DECODED
from refcomp.ir.layout import Layout
from refcomp.ir.types import DType, is_float
from refcomp.passes.attention import AttentionKernels
from refcomp.schedule.target import Target
from refcomp.shapes.affine import GREATEST
from refcomp.shapes.proofs import is_nonnegative

_SMALL_PRODUCT = 1024  # multiply-adds; below this, a call costs more than the work


def is_tiled_product(dtype: DType, m: int, n: int, k: int) -> bool:
    """One with a vector, or over a few coordinates, is better fused with its neighbours."""
    is_thin = min(m, n) == 1 or max(k, min(m, n)) <= 4
    return is_float(dtype) and m * n * k >= _SMALL_PRODUCT and not is_thin


def has_dense_lines(layout: Layout) -> bool:
    (rows, columns), (down, across) = layout.shape[-2:], layout.strides[-2:]
    by_rows = (across == 1 or columns == 1) and (is_nonnegative(down - columns) or rows == 1)
    by_columns = (down == 1 or rows == 1) and (is_nonnegative(across - rows) or columns == 1)
    return by_rows or by_columns


CPU = Target(
    parallel_pieces=32,
    serial_elements=65_536,  # about 30 µs, which is what waking a thread costs
    row_piece=8192,
    column_piece=16,  # each row of a piece is a stream for the prefetcher
    unrolled_length=16,
    is_library_product=is_tiled_product,
    is_product_operand=has_dense_lines,
    product_converts=False,
    is_atomic=lambda combine, dtype: False,
    host_loads=True,
    has_epilogues=True,
    product_widens=True,
    widens_bytes_to=8,
    wide_row_bytes=2048,
    wide_piece=64,
    has_online_softmax=True,
    row_streams=4,  # a matrix times a vector is 1.35 times as fast as with one
    regroups_scans=True,
    attention=AttentionKernels(is_float, GREATEST, MOST_DECODED, pieces=32, gives_wide=True),
)
