"""Arithmetic that Triton's interpreter lacks or gets wrong: libdevice and bfloat16."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

Array = NDArray[Any]


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _power(x: Array, y: Array) -> Any:
    """Given one exponent of 0.5, NumPy takes a square root, which differs at -0.0 and -inf."""
    x, y = (np.stack([each, each]) for each in np.broadcast_arrays(x, y))
    return np.power(x, y)[0]


def _count_bits(x: Array) -> Any:
    return np.bitwise_count(x.view(f"u{x.itemsize}"))


_SAME_NAME_IN_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh "
    "acosh atanh sqrt cbrt hypot fmod floor ceil trunc rint copysign ldexp nextafter"
)
# These return the type of their first operand.
_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME_IN_NUMPY.split()},
    "abs": np.abs,
    "pow": _power,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "rcp_rn": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: np.power(10, x),
    "nearbyint": np.rint,
    "round": _round_half_away,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
}
_OTHER_FUNCTIONS: dict[str, tuple[Callable[..., Any], Any]] = {
    "isnan": (np.isnan, tl.int1),
    "isinf": (np.isinf, tl.int1),
    "signbit": (np.signbit, tl.int32),
    "popc": (_count_bits, tl.int32),
}


def _check_operand_types(name: str, kinds: list[Any]) -> None:
    """Refuse what the real libdevice has no function for, as compiling would."""
    first, *others = kinds
    firsts = (tl.int32, tl.int64) if name == "popc" else (tl.float32, tl.float64)
    seconds = {"ldexp": (tl.int32,), "pow": (first, tl.int32)}.get(name, (first,))
    if first not in firsts or any(kind not in seconds for kind in others):
        raise TypeError(f"libdevice.{name} does not take ({', '.join(map(str, kinds))})")


def _call_numpy(name: str, function: Callable[..., Any], kind: Any, *operands: Any) -> Any:
    tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
    _check_operand_types(name, [tensor.dtype for tensor in tensors])
    kind = tensors[0].dtype if kind is None else kind
    data = function(*(tensor.handle.data for tensor in tensors))
    handle = TensorHandle(data.astype(interpreter._get_np_dtype(kind)), kind)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return tl.tensor(handle, tl.block_type(kind, list(data.shape)) if is_block else kind)


def _make_libdevice() -> ModuleType:
    module = ModuleType("libdevice")
    functions = {name: (function, None) for name, function in _FLOAT_FUNCTIONS.items()}
    for name, (function, kind) in (functions | _OTHER_FUNCTIONS).items():
        setattr(module, name, functools.partial(_call_numpy, name, function, kind))
    vars(module)["fma"] = lambda x, y, z: tl.fma(x, y, z)
    return module


LIBDEVICE = _make_libdevice()


def _is_bfloat16(handle: Any) -> bool:
    return isinstance(handle, TensorHandle) and handle.dtype.scalar == tl.bfloat16


def _widen(handle: Any) -> Any:
    """bfloat16, which the interpreter holds as its bits, as float32. Anything else as it is."""
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values: Array) -> Any:
    """The nearest bfloat16, ties to even."""
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


def _in_float32(operation: Callable[..., Any], *operands: Any) -> Any:
    result = operation(*map(_widen, operands))
    if result.data.dtype == np.bool_:
        # The interpreter labels a comparison with its operands' type, and later broadcasts it so.
        return TensorHandle(result.data, tl.int1)
    return _narrow(result.data) if _is_bfloat16(operands[0]) else result


def correct_builder(patches: Any) -> None:
    """Make the interpreter's arithmetic that of a GPU, until `patches` are restored."""
    builder = interpreter.interpreter_builder
    cast, convert, dot = builder.cast_impl, builder.create_fp_to_fp, builder.create_dot

    def correct_cast(source: Any, kind: Any) -> Any:
        source = _widen(source)
        return _narrow(source.data) if kind.scalar == tl.bfloat16 else cast(source, kind)

    def correct_conversion(source: Any, kind: Any, rounding: Any) -> Any:
        towards_zero = rounding == interpreter._ir.ROUNDING_MODE.RTZ
        if towards_zero or source.dtype.scalar.is_fp8() or kind.scalar.is_fp8():
            return convert(source, kind, rounding)
        return correct_cast(source, kind)

    corrections: dict[str, Callable[..., Any]] = {
        "cast_impl": correct_cast,
        "create_fp_to_fp": correct_conversion,
        "create_dot": lambda *operands: dot(*map(_widen, operands)),
        "get_bf16": lambda value: _narrow(np.array([value])),
        # Triton 3.6 propagates NaN here, and a GPU does not.
        "create_minnumf": lambda x, y: builder.binary_op(x, y, np.fmin),
        "create_maxnumf": lambda x, y: builder.binary_op(x, y, np.fmax),
    }
    for name in ("unary_op", "binary_op", "create_fma"):
        corrections[name] = functools.partial(_in_float32, getattr(builder, name))
    for name, correction in corrections.items():
        patches.set_attr(builder, name, correction)
    # Integers wrap, and looking for overflow only to ignore it is slow.
    patches.set_attr(
        builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
    )
