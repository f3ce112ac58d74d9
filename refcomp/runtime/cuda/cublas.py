"""cuBLAS through ctypes, where it is installed. Its matrices are column-major."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from ctypes import CDLL, byref, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

from refcomp.errors import RefcompError
from refcomp.ir.types import DType
from refcomp.runtime.cuda.driver import gpu
from refcomp.runtime.cuda.memory import Block

# What NVIDIA advises for Hopper. Without a workspace, cuBLAS allocates inside a CUDA graph.
_WORKSPACE_BYTES = 32 * 2**20

# So many products of one CUDA graph can run side by side, each with a workspace of its own.
LANES = 3

# The values of cudaDataType, cublasComputeType_t and cublasMath_t.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_FLOAT32, _COMPUTE_FLOAT64, _COMPUTE_TF32, _DEFAULT_ALGORITHM = 68, 70, 77, -1
_FULL_PRECISION_SUMS = 16

# A product can be several kernels that share the workspace, and no other may come between them.
_queueing = threading.RLock()


class Operand(NamedTuple):
    """Both distances count elements."""

    dtype: DType
    is_transposed: bool
    pitch: int
    batch_stride: int


def is_wanted() -> bool:
    return os.environ.get("REFCOMP_CUBLAS") != "0"


@functools.cache
def library() -> CDLL | None:
    """From the nvidia-cublas wheel or a CUDA toolkit, or the one that the process has loaded."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        found = CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (ImportError, OSError, RuntimeError):
        return None
    found.cublasGetStatusName.restype = c_char_p
    return found


def can_give(dtype: DType, result_dtype: DType) -> bool:
    return dtype == result_dtype or (dtype.itemsize, result_dtype.itemsize) == (2, 4)


class Gemm:
    """`c = a @ b` for `count` matrices."""

    def __init__(
        self,
        sizes: tuple[int, int, int],
        operands: Sequence[Operand],
        count: int,
        uses_tf32: bool,
        has_tables: bool,
    ) -> None:
        """With `has_tables`, each address is that of the matrices' addresses, on the GPU."""
        is_double = operands[0].dtype.itemsize == 8
        compute, factor = (_COMPUTE_FLOAT64, c_double) if is_double else (_COMPUTE_FLOAT32, c_float)
        is_strided = count > 1 and not has_tables
        self._name = f"cublasGemm{'Strided' * is_strided}{'Batched' * (count > 1)}Ex"
        a, b, c = (
            (_TYPES[x.dtype.name], x.pitch, *[c_int64(x.batch_stride)] * is_strided)
            for x in operands
        )
        self._start = (*(int(x.is_transposed) for x in operands[:2]), *sizes, byref(factor(1)))
        self._after_a, self._after_b = a, (*b, byref(factor(0)))
        compute = _COMPUTE_TF32 if uses_tf32 else compute
        self._after_c = (*c, *[c_int(count)] * (count > 1), compute, _DEFAULT_ALGORITHM)

    def queue(self, workspace: Block, a: int, b: int, c: int, stream: Any) -> None:
        with _queueing:
            _call(
                self._name, _handle().on(int(stream), workspace), *self._start,
                c_void_p(a), *self._after_a, c_void_p(b), *self._after_b,
                c_void_p(c), *self._after_c,
            )  # fmt: skip


def workspace_of(lane: int) -> Block:
    """This also does what the first product would, and a capture does not allow."""
    with _queueing:
        _handle()
        return _workspace(lane)


@functools.cache
def _workspace(lane: int) -> Block:
    return Block(_WORKSPACE_BYTES)


class _Handle:
    def __init__(self) -> None:
        gpu()
        self._handle = c_void_p()
        self._setting: tuple[int, Block] | None = None
        _call("cublasCreate_v2", byref(self._handle))
        _call("cublasSetMathMode", self._handle, _FULL_PRECISION_SUMS)

    def on(self, stream: int, workspace: Block) -> c_void_p:
        if self._setting != (stream, workspace):
            self._setting, handle = None, self._handle
            _call("cublasSetStream_v2", handle, c_void_p(stream))
            _call(
                "cublasSetWorkspace_v2",
                handle,
                c_void_p(workspace.pointer),
                c_size_t(_WORKSPACE_BYTES),
            )
            self._setting = stream, workspace
        return self._handle


_handle = functools.cache(_Handle)


def _call(name: str, *arguments: Any) -> None:
    functions: Any = library()
    if status := getattr(functions, name)(*arguments):
        raise RefcompError(
            f"cuBLAS reported {functions.cublasGetStatusName(status).decode()} in {name}.",
            "Check that the GPU has free memory, and that this cuBLAS suits the driver. "
            "With REFCOMP_CUBLAS=0, products are Triton kernels.",
        )
