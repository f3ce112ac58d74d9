"""Hands a matrix product to cuBLAS, if that can take it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emitters.triton.matmul_plan import Problem
from refcomp.ir.types import DType
from refcomp.runtime.cuda import cublas
from refcomp.runtime.cuda.driver import gpu
from refcomp.runtime.cuda.memory import Block
from refcomp.runtime.cuda.nodes import LibraryNode, Recordable
from refcomp.runtime.executor import ALIGNMENT, Routine
from refcomp.shapes.affine import Variable, evaluate, static

# Of m n k, over the whole batch. Less than this takes no longer than a launch, and a call of cuBLAS
# costs the host as much as three launches.
_LEAST_WORK = 2**20
# Enough for addresses that alternate from call to call.
_TABLES_KEPT = 4
# Describing a product to cuBLAS takes a tenth of a millisecond, so it is kept for this many sizes.
_REMEMBERED = 1024

# An extent, and its strides in a, b and c.
_BatchAxis = tuple[int, ...]


def takes_dtypes(problem: Problem) -> bool:
    return (
        not problem.has_bytes
        and cublas.is_wanted()
        and cublas.can_give(problem.dtype, problem.result_dtype)
    )


def symbolic_product(
    problem: Problem, variables: Sequence[Variable], otherwise: Routine
) -> Routine:
    """Each call goes to cuBLAS if that takes its sizes."""

    @functools.lru_cache(_REMEMBERED)
    def pick(is_aligned: bool, *sizes: int) -> Routine | None:
        values = dict(zip(variables, sizes))
        return library_product(problem.map_sizes(lambda size: evaluate(size, values)), is_aligned)

    def routine(a: int, b: int, c: int, *sizes: int) -> None:
        if by_library := pick(not (a | b | c) % ALIGNMENT, *sizes):
            by_library(a, b, c)
        else:
            otherwise(a, b, c, *sizes)

    return routine


def library_product(problem: Problem, is_aligned: bool) -> Routine | None:
    """For static sizes."""
    if not takes_dtypes(problem):
        return None
    m, n, k = static([problem.m, problem.n, problem.k])
    batch = _joined([tuple(static(axis)) for axis in problem.batch])
    count = math.prod(axis[0] for axis in batch)
    if count * m * n * k < _LEAST_WORK or max(count, m, n, k) >= 2**31:
        return None
    steps = batch[0][1:] if len(batch) == 1 else (0, 0, 0)
    dtypes = problem.dtype, problem.dtype, problem.result_dtype
    a, b, c = map(_operand, dtypes, [(m, k), (k, n), (m, n)], map(static, problem.strides), steps)
    if a is None or b is None or c is None or c.is_transposed:
        return None
    offsets = _offsets(batch) * [[x.itemsize] for x in dtypes] if len(batch) > 1 else None
    # cuBLAS cannot see the addresses in a table, and takes them to be aligned.
    if offsets is not None and (not is_aligned or (offsets % ALIGNMENT).any()):
        return None
    if cublas.library() is None:
        return None
    # A row-major matrix is its transpose to cuBLAS, which therefore computes c.T = b.T @ a.T.
    gemm = cublas.Gemm((n, m, k), (b, a, c), count, problem.uses_tf32, offsets is not None)
    product = _Product(gemm, offsets)
    return Recordable(product.launch).with_node(functools.partial(LibraryNode, product.bind))


def _joined(batch: list[_BatchAxis]) -> list[_BatchAxis]:
    """As few axes as reach the same matrices."""
    joined: list[_BatchAxis] = []
    for extent, *strides in sorted((x for x in batch if x[0] != 1), key=lambda axis: axis[3]):
        if joined and strides == [joined[-1][0] * stride for stride in joined[-1][1:]]:
            joined[-1] = (joined[-1][0] * extent, *joined[-1][1:])
        else:
            joined.append((extent, *strides))
    return joined


def _operand(
    dtype: DType, shape: Sequence[int], strides: Sequence[int], step: int
) -> cublas.Operand | None:
    (rows, columns), (down, across) = shape, strides
    if step >= 0 and across == 1 and columns <= down < 2**31:
        return cublas.Operand(dtype, False, down, step)
    if step >= 0 and down == 1 and rows <= across < 2**31:
        return cublas.Operand(dtype, True, across, step)
    return None


def _offsets(batch: list[_BatchAxis]) -> np.ndarray[Any, Any]:
    """A row for each of a, b and c, with the start of each matrix."""
    axes = np.array(batch[::-1], np.int64)
    indices = np.indices(axes[:, 0].tolist()).reshape(len(axes), -1)
    return np.asarray(axes[:, 1:].T @ indices)


class _Product:
    """A batch that no single stride describes, such as attention's heads, goes by a table."""

    def __init__(self, gemm: cublas.Gemm, offsets: np.ndarray[Any, Any] | None) -> None:
        self._gemm, self._offsets = gemm, offsets
        self._table = functools.lru_cache(_TABLES_KEPT)(functools.partial(_table, offsets))

    def launch(self, a: int, b: int, c: int) -> None:
        self.bind(0, a, b, c)(gpu().stream)

    def bind(self, lane: int, a: int, b: int, c: int) -> Callable[[Any], None]:
        table, workspace = None, cublas.workspace_of(lane)
        if self._offsets is not None:
            table, row_bytes = self._table(a, b, c), self._offsets[0].nbytes
            a, b, c = (table.pointer + row * row_bytes for row in range(3))

        def queue(stream: Any, keeps_alive: object = table) -> None:
            self._gemm.queue(workspace, b, a, c, stream)

        return queue


def _table(offsets: Any, *addresses: int) -> Block:
    entries = np.ascontiguousarray(offsets + np.array(addresses)[:, None])
    block, device = Block(entries.nbytes), gpu()
    # The driver has taken pageable memory by the time it returns, so there is no need to wait.
    device.call(
        "cuMemcpyHtoDAsync", block.pointer, entries.ctypes.data, entries.nbytes, device.stream
    )
    return block
