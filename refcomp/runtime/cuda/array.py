"""The device array, and its ways to and from NumPy and other libraries."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from refcomp.errors import RefcompError
from refcomp.runtime.cuda import dlpack
from refcomp.runtime.cuda.driver import gpu, ordinal
from refcomp.runtime.cuda.memory import Block, Borrowed, Lent, copy_to_device, copy_to_host

# DLPack's special values for a consumer's stream. Torch has used 0 for the legacy default one.
_UNORDERED_STREAM = -1
_LEGACY_STREAM = (None, 0, 1)


class DeviceArray:
    """A strided array in GPU memory. Compiled functions compute with it; it only holds data.

    `pointer` is the address of element 0, `strides` are in bytes, and `base` is the array that
    owns the memory, or None where this one does. This class is CUDA's, and a subclass serves
    another device.
    """

    __slots__ = ("__weakref__", "_memory", "base", "dtype", "pointer", "shape", "strides",
                 "writeable")  # fmt: skip

    device = "cuda"
    allocate: Callable[[int], Any] = staticmethod(Block)
    copy_in: Callable[[int, int, int], None] = staticmethod(copy_to_device)
    copy_out: Callable[[int, int, int], None] = staticmethod(copy_to_host)

    def __init__(
        self,
        memory: object,
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...],
        writeable: bool = True,
        base: object = None,
    ) -> None:
        self._memory = memory
        self.pointer = pointer
        self.shape = shape
        self.dtype = dtype
        self.strides = strides
        self.writeable = writeable
        self.base = base

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_padded(self) -> bool:
        """Whether this is, or is a view of, a result with gaps that NumPy's would not have."""
        owner = self if self.base is None else self.base
        if not isinstance(owner, DeviceArray) or owner.base is not None or not owner.size:
            return False
        return not _is_dense(owner.shape, owner.strides, owner.itemsize)

    def restride(
        self,
        offset_bytes: int,
        shape: Sequence[int],
        strides: Sequence[int],
        writeable: bool = True,
    ) -> DeviceArray:
        """A view that starts `offset_bytes` after element 0. Its bounds are the caller's care."""
        return type(self)(
            self._memory,
            self.pointer + offset_bytes,
            tuple(shape),
            self.dtype,
            tuple(strides),
            writeable and self.writeable,
            self if self.base is None else self.base,
        )

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        return download(self).item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"The truth value of an array with {self.size} elements is ambiguous")
        return bool(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __repr__(self) -> str:
        # Without the values: a traceback or a debugger must not wait for the GPU.
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A pointer means nothing in another process, and a copy of a Block would be freed twice.
        return upload, (download(self), type(self))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A device array cannot become a NumPy array without a copy")
        return np.asarray(download(self), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # Torch ignores the interface's stream and JAX rejects it, so we wait here and name none.
        gpu().synchronize()
        is_c_order = self.strides == c_strides(self.shape, self.itemsize)
        return {
            "version": 3,
            "data": (self.pointer if self.size else 0, not self.writeable),
            "shape": self.shape,
            "strides": None if is_c_order else self.strides,
            "typestr": self.dtype.str,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, ordinal()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"A device array cannot be shared with device {dl_device}")
            return download(self).__dlpack__(max_version=max_version)
        versioned = max_version is not None and max_version >= dlpack.VERSION
        # Torch aborts on a negative stride, and only a versioned capsule can say read-only.
        is_reversed = any(stride < 0 and size > 1 for size, stride in zip(self.shape, self.strides))
        can_share = not is_reversed and (self.writeable or versioned)
        if copy is False and not can_share:
            raise BufferError("This reversed or read-only array cannot be exported without a copy")
        array = self if can_share and not copy else upload(download(self), type(self))
        keeper = array._lend(stream)
        # A negative stride that remains is on an axis of one element, where it has no meaning.
        strides = tuple(abs(stride) for stride in array.strides)
        described = dlpack.Description(
            array.pointer, array.shape, array.dtype, strides, array.writeable
        )
        return dlpack.make_capsule(described, keeper, versioned, self.__dlpack_device__())

    def _lend(self, stream: Any) -> object:
        """Order the consumer's stream after our work, and give what it must keep alive."""
        device = gpu()
        if stream in _LEGACY_STREAM:
            return self
        if stream != _UNORDERED_STREAM:
            device.hold_back(stream)
        return Lent(self)


def c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size or 1
    return tuple(strides[::-1])


def empty(
    shape: Sequence[int],
    dtype: DTypeLike,
    strides: Sequence[int] | None = None,
    kind: type[DeviceArray] = DeviceArray,
) -> DeviceArray:
    """An uninitialised array. `strides`, in bytes, lay its axes out densely in some order."""
    shape, dtype = tuple(map(operator.index, shape)), np.dtype(dtype)
    dlpack.type_code(dtype)
    if shape and min(shape) < 0:
        raise ValueError("negative dimensions are not allowed")
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= 2**63:
        raise ValueError("array is too big")
    strides = c_strides(shape, dtype.itemsize) if strides is None else tuple(strides)
    block = kind.allocate(nbytes)
    return kind(block, block.pointer, shape, dtype, strides)


def upload(array: NDArray[Any], kind: type[DeviceArray] = DeviceArray) -> DeviceArray:
    """A dense copy on the GPU, with its axes in the same order in memory."""
    if type(array) is not np.ndarray:
        raise RefcompError(
            f"A {type(array).__name__} cannot be put on the GPU, which holds only plain arrays.",
            "Pass np.asarray(x) if its elements are all that matters.",
        )
    if not _is_dense(array.shape, array.strides, array.itemsize):
        array = _compact(array)
    result = empty(array.shape, array.dtype, array.strides if array.size else None, kind)
    kind.copy_in(result.pointer, array.ctypes.data, array.nbytes)
    return result


def download(array: DeviceArray) -> NDArray[Any]:
    """A dense copy on the host, with its axes in the same order in memory."""
    shape, strides = array.shape, array.strides
    if array.size == 0:
        return np.empty(shape, array.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    before = -sum(reach for reach in reaches if reach < 0)
    span = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    array.copy_out(span.ctypes.data, array.pointer - before, span.nbytes)
    view: NDArray[Any] = np.ndarray(shape, array.dtype, span, before, strides)
    return view if _is_dense(shape, strides, array.itemsize) else _compact(view)


def is_foreign(value: object) -> bool:
    """Whether this is another library's array on a CUDA device."""
    locate = getattr(type(value), "__dlpack_device__", None)
    if locate is None or isinstance(value, (np.ndarray, DeviceArray)):
        return False
    try:
        return locate(value)[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    except (BufferError, ValueError):
        # It is on no one device: a meta tensor, or a sharded array.
        return False


def adopt(foreign: Any) -> DeviceArray:
    """Another library's array, without a copy. Our later work waits for what it has queued."""
    stream = int(gpu().stream)
    try:
        try:
            capsule = foreign.__dlpack__(stream=stream, max_version=dlpack.VERSION)
        except TypeError:
            capsule = foreign.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise RefcompError(
            f"This {type(foreign).__name__} cannot be shared with refcomp: {error}",
            "Pass a dense array on one GPU; for a tensor that requires a gradient, x.detach().",
        ) from error
    found = dlpack.read_capsule(capsule)
    # JAX's arrays are immutable, but its capsules do not say so.
    writeable = found.writeable and not type(foreign).__module__.startswith(("jax.", "jaxlib."))
    strides = found.strides or c_strides(found.shape, found.dtype.itemsize)
    return DeviceArray(
        Borrowed(capsule), found.pointer, found.shape, found.dtype, strides, writeable, foreign
    )


def _is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether the elements fill one stretch of memory, starting with element 0."""
    for stride, size in sorted(zip(strides, shape)):
        if size != 1 and stride != itemsize:
            return False
        itemsize *= size
    return True


def _compact(array: NDArray[Any]) -> NDArray[Any]:
    # Keeping the order would make a broadcast axis the innermost one.
    return array.copy(order="C" if 0 in array.strides else "K")
