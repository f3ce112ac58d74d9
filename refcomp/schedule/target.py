"""What the schedule needs to know about a machine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.ir.layout import Layout
from refcomp.ir.types import DType
from refcomp.passes.attention import AttentionKernels


@dataclass(frozen=True)
class Target:
    # A kernel must offer this many independent pieces of work, unless each has at most
    # `serial_elements` elements.
    parallel_pieces: int
    serial_elements: int
    # A long reduction is split into pieces of this length: along the fastest axis in memory, and
    # across it.
    row_piece: int
    column_piece: int
    # A reduction of at most this length is written out as a chain of operations.
    unrolled_length: int
    # Whether `[m, k] @ [k, n]` of a dtype is a `Product` step, given (dtype, m, n, k), and whether
    # that step can read an operand where it lies.
    is_library_product: Callable[[DType, int, int, int], bool]
    is_product_operand: Callable[[Layout], bool]
    # Whether a `Product` can round its result to another float dtype.
    product_converts: bool
    # Whether a store can combine atomically. Without that, a scatter runs in order.
    is_atomic: Callable[[np.ufunc, DType], bool]
    # Whether the host program can load from the kernels' memory without waiting.
    host_loads: bool = False
    # Whether a `Product` can run the elementwise kernel that follows it.
    has_epilogues: bool = False
    # Whether a `Product` of 16-bit floats always gives float32.
    product_widens: bool = False
    # A `Product` of floats of up to this many bytes may have a right operand of int8.
    widens_bytes_to: int = 0
    # For rows of this many bytes or more the emitter keeps a row of totals, and so takes a longer
    # piece. A `column_piece` of them could also compete for one set of the cache.
    wide_row_bytes: int | None = None
    wide_piece: int = 0
    # Whether a long `sum(exp(x - max(x)))` is worth a second exponential to save a pass.
    has_online_softmax: bool = False
    # How many long rows one loop should reduce at a time.
    row_streams: int = 1
    # Whether a running maximum or minimum is better as a `Recurrence`.
    regroups_scans: bool = False
    # Whether the device can be handed a series of steps, decide its branches and loops, and run
    # independent ones side by side.
    steers_itself: bool = False
    # Whether a few long scans are better as many short ones, for another pass over memory.
    splits_scans: bool = False
    # Whether to split each long row of a softmax or a variance, even if there are many.
    splits_long_rows: bool = False
    # Whether a user's Triton kernel is a `UserLaunch`, and not a call of Python.
    launches_users: bool = False
    # Without these, attention is written out in ordinary ops.
    attention: AttentionKernels | None = None
    # Given a `pad_products.Trial`, whether that product is better padded.
    pays_to_pad: Callable[[Any], bool] | None = None

    def is_parallel_enough(self, pieces: int, elements: int) -> bool:
        return pieces >= self.parallel_pieces or elements <= pieces * self.serial_elements

    def is_wide(self, row_bytes: int) -> bool:
        return self.wide_row_bytes is not None and abs(row_bytes) >= self.wide_row_bytes
