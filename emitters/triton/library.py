"""Hands a matrix product to cuBLAS, if that can take it and is the faster."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from emitters.triton.matmul import Problem
from refcomp.runtime.cuda import cublas
from refcomp.runtime.cuda.driver import gpu
from refcomp.runtime.cuda.graphs import Recordable
from refcomp.runtime.cuda.memory import Block
from refcomp.runtime.executor import ALIGNMENT, Routine
from refcomp.shapes.affine import is_static, static

# Of m n k, over the whole batch. Less than this takes no longer than a launch, and a call of cuBLAS
# costs the host as much as three launches.
_LEAST_WORK = 2**20
# Enough for addresses that alternate from call to call.
_TABLES_KEPT = 4

# An extent, and its strides in a, b and c.
_BatchAxis = tuple[int, ...]


def library_product(problem: Problem, is_aligned: bool) -> Routine | None:
    """Only for float32 and float64: in 16 bits, the Triton kernel is as fast."""
    sizes = [size for _, size in problem.labelled_sizes()]
    if problem.dtype.itemsize < 4 or problem.result_dtype != problem.dtype or not is_static(*sizes):
        return None
    m, n, k = static([problem.m, problem.n, problem.k])
    batch = _joined([tuple(static(axis)) for axis in problem.batch])
    count = math.prod(axis[0] for axis in batch)
    if count * m * n * k < _LEAST_WORK or max(count, m, n, k) >= 2**31:
        return None
    steps = batch[0][1:] if len(batch) == 1 else (0, 0, 0)
    a, b, c = (
        _operand(shape, static(strides), step)
        for shape, strides, step in zip([(m, k), (k, n), (m, n)], problem.strides, steps)
    )
    if a is None or b is None or c is None or c.is_transposed:
        return None
    offsets = _offsets(batch) * problem.dtype.itemsize if len(batch) > 1 else None
    # cuBLAS cannot see the addresses in a table, and takes them to be aligned.
    if offsets is not None and (not is_aligned or (offsets % ALIGNMENT).any()):
        return None
    if os.environ.get("REFCOMP_CUBLAS") == "0" or cublas.library() is None:
        return None
    # A row-major matrix is its transpose to cuBLAS, which therefore computes c.T = b.T @ a.T.
    gemm = cublas.Gemm(
        (n, m, k), (b, a, c), count, problem.dtype, problem.uses_tf32, offsets is not None
    )
    return _Product(gemm, offsets)


def _joined(batch: list[_BatchAxis]) -> list[_BatchAxis]:
    """As few axes as reach the same matrices."""
    joined: list[_BatchAxis] = []
    for extent, *strides in sorted((x for x in batch if x[0] != 1), key=lambda axis: axis[3]):
        if joined and strides == [joined[-1][0] * stride for stride in joined[-1][1:]]:
            joined[-1] = (joined[-1][0] * extent, *joined[-1][1:])
        else:
            joined.append((extent, *strides))
    return joined


def _operand(shape: Sequence[int], strides: Sequence[int], step: int) -> cublas.Operand | None:
    (rows, columns), (down, across) = shape, strides
    if step >= 0 and across == 1 and columns <= down < 2**31:
        return cublas.Operand(False, down, step)
    if step >= 0 and down == 1 and rows <= across < 2**31:
        return cublas.Operand(True, across, step)
    return None


def _offsets(batch: list[_BatchAxis]) -> np.ndarray[Any, Any]:
    """A row for each of a, b and c, with the start of each matrix."""
    axes = np.array(batch[::-1], np.int64)
    indices = np.indices(axes[:, 0].tolist()).reshape(len(axes), -1)
    return np.asarray(axes[:, 1:].T @ indices)


class _Product(Recordable):
    """A batch that no single stride describes, such as attention's heads, goes by a table."""

    def __init__(self, gemm: cublas.Gemm, offsets: np.ndarray[Any, Any] | None) -> None:
        self._gemm, self._offsets = gemm, offsets
        self._table = functools.lru_cache(_TABLES_KEPT)(functools.partial(_table, offsets))

    def __call__(self, *addresses: int) -> None:
        self.record(gpu().stream, addresses)

    def prepare(self, stream: Any) -> None:
        cublas.prepare(stream)

    def record(self, stream: Any, arguments: tuple[Any, ...]) -> object:
        table, (a, b, c) = None, arguments
        if self._offsets is not None:
            table, row_bytes = self._table(a, b, c), self._offsets[0].nbytes
            a, b, c = (table.pointer + row * row_bytes for row in range(3))
        self._gemm.queue(stream, b, a, c)
        return table


def _table(offsets: Any, *addresses: int) -> Block:
    entries = np.ascontiguousarray(offsets + np.array(addresses)[:, None])
    block, device = Block(entries.nbytes), gpu()
    # The driver has taken pageable memory by the time it returns, so there is no need to wait.
    device.call(
        "cuMemcpyHtoDAsync", block.pointer, entries.ctypes.data, entries.nbytes, device.stream
    )
    return block
