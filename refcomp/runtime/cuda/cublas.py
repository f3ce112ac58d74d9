"""cuBLAS through ctypes, where it is installed. Its matrices are column-major."""

from __future__ import annotations

import functools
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

# By itemsize: the values of cudaDataType and cublasComputeType_t, and the type of a factor.
_TYPES = {4: (0, 68, c_float), 8: (1, 70, c_double)}
_COMPUTE_TF32, _DEFAULT_ALGORITHM = 77, -1

# A product can be several kernels that share the workspace, and no other may come between them.
_queueing = threading.RLock()


class Operand(NamedTuple):
    """Both distances count elements."""

    is_transposed: bool
    pitch: int
    batch_stride: int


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


class Gemm:
    """`c = a @ b` for `count` matrices of float32 or float64."""

    def __init__(
        self,
        sizes: tuple[int, int, int],
        operands: Sequence[Operand],
        count: int,
        dtype: DType,
        uses_tf32: bool,
        has_tables: bool,
    ) -> None:
        """With `has_tables`, each address is that of the matrices' addresses, on the GPU."""
        kind, compute, factor = _TYPES[dtype.itemsize]
        is_strided = count > 1 and not has_tables
        self._name = f"cublasGemm{'Strided' * is_strided}{'Batched' * (count > 1)}Ex"
        a, b, c = ((kind, x.pitch, *[c_int64(x.batch_stride)] * is_strided) for x in operands)
        self._start = (*(int(x.is_transposed) for x in operands[:2]), *sizes, byref(factor(1)))
        self._after_a, self._after_b = a, (*b, byref(factor(0)))
        compute = _COMPUTE_TF32 if uses_tf32 else compute
        self._after_c = (*c, *[c_int(count)] * (count > 1), compute, _DEFAULT_ALGORITHM)

    def queue(self, stream: Any, a: int, b: int, c: int) -> None:
        with _queueing:
            _call(
                self._name, _handle(int(stream))[0], *self._start, c_void_p(a), *self._after_a,
                c_void_p(b), *self._after_b, c_void_p(c), *self._after_c,
            )  # fmt: skip


def prepare(stream: Any) -> None:
    """Do now what the first product on the stream would, and a capture does not allow."""
    with _queueing:
        _handle(int(stream))


@functools.cache
def _handle(stream: int) -> tuple[c_void_p, Block]:
    gpu()
    handle, workspace = c_void_p(), Block(_WORKSPACE_BYTES)
    _call("cublasCreate_v2", byref(handle))
    _call("cublasSetStream_v2", handle, c_void_p(stream))
    _call("cublasSetWorkspace_v2", handle, c_void_p(workspace.pointer), c_size_t(_WORKSPACE_BYTES))
    return handle, workspace


def _call(name: str, *arguments: Any) -> None:
    functions: Any = library()
    if status := getattr(functions, name)(*arguments):
        raise RefcompError(
            f"cuBLAS reported {functions.cublasGetStatusName(status).decode()} in {name}.",
            "Check that the GPU has free memory, and that this cuBLAS suits the driver. "
            "With REFCOMP_CUBLAS=0, products are Triton kernels.",
        )
