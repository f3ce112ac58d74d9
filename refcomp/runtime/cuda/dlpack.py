"""DLPack capsules: making one for device memory, and reading another library's."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.runtime.cuda.driver import ordinal

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
VERSION = (1, 0)
_READ_ONLY = 1

# DLPack's type code and width in bits, for every dtype that a device array can have.
_TYPES = {
    "bool": (6, 8),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those on ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(slots=True)
class Description:
    """An array in device memory. Strides are in bytes, and None stands for C order."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None
    writeable: bool


@functools.cache
def type_code(dtype: np.dtype[Any]) -> int:
    """DLPack's code for a dtype. One that the GPU cannot hold is refused."""
    if dtype.name not in _TYPES or not dtype.isnative:
        raise RefcompError(
            f"An array of dtype {dtype} cannot be put on the GPU.",
            f"Convert it with astype to one of {', '.join(_TYPES)}, in native byte order.",
        )
    return _TYPES[dtype.name][0]


def make_capsule(
    array: Description, keeper: object, versioned: bool, device: tuple[int, int] = (CUDA, 0)
) -> Any:
    """A capsule for `array` that holds a reference to `keeper` until its consumer is done.

    NumPy makes it, for an array at the same address that is never read, and we correct the device
    and the type. That gives a deleter written in C. One written with ctypes would crash when
    called during shutdown, and would lose an exception that is being raised.
    """
    interface = {
        "version": 3,
        "data": (array.pointer, not array.writeable),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": "c16" if array.dtype.itemsize == 16 else f"u{array.dtype.itemsize}",
    }
    if 0 in array.shape:
        stand_in = np.empty(array.shape, str(interface["typestr"]))
    else:
        stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, keeper=keeper))
    capsule = stand_in.__dlpack__(max_version=VERSION) if versioned else stand_in.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.data = array.pointer
    tensor.device_type, tensor.device_id = device
    tensor.code = type_code(array.dtype)
    return capsule


def read_capsule(capsule: object) -> Description:
    """The array in a capsule. It is left unconsumed, so dropping it calls the deleter."""
    tensor, flags = _open(capsule)
    if tensor.device_type not in (CUDA, CUDA_MANAGED) or tensor.device_id != ordinal():
        raise RefcompError(
            f"This array is not on CUDA device {ordinal()}, which is the one that refcomp uses.",
            "Move it there, or choose the device with CUDA_VISIBLE_DEVICES.",
        )
    dtype, ndim = _dtype(tensor.code, tensor.bits, tensor.lanes), tensor.ndim
    strides = None
    if tensor.strides:
        # CuPy divides a negative stride by the item size as if unsigned. Wrapping undoes that.
        strides = tuple(ctypes.c_int64(s * dtype.itemsize).value for s in tensor.strides[:ndim])
    pointer = (tensor.data or 0) + tensor.byte_offset
    shape = tuple(tensor.shape[:ndim]) if ndim else ()
    return Description(pointer, shape, dtype, strides, not flags & _READ_ONLY)


def _open(capsule: object) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        return versioned.tensor, versioned.flags
    return _Tensor.from_address(address), 0


@functools.cache
def _dtype(code: int, bits: int, lanes: int) -> np.dtype[Any]:
    name = next((name for name, pair in _TYPES.items() if pair == (code, bits)), None)
    if name is None or lanes != 1:
        raise RefcompError(
            f"refcomp has no dtype for this array's {bits}-bit elements (DLPack type {code}).",
            f"Convert it to one of {', '.join(_TYPES)}.",
        )
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise RefcompError(
            "bfloat16 arrays need the package ml_dtypes.", "Run pip install ml_dtypes."
        ) from error
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16
