"""How Triton spells each dtype, constant and scalar operation, so as to give NumPy's numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.types import BOOL, FLOAT32, DType, integer_like, is_float, is_half, short_name

_FOR_EVERY_KIND: dict[np.ufunc, str] = {
    np.add: "{} + {}",
    np.subtract: "{} - {}",
    np.multiply: "{} * {}",
    np.maximum: "maximum({}, {})",
    np.minimum: "minimum({}, {})",
    np.less: "{} < {}",
    np.less_equal: "{} <= {}",
    np.greater: "{} > {}",
    np.greater_equal: "{} >= {}",
    np.equal: "{} == {}",
    np.not_equal: "{} != {}",
}
_INTEGER: dict[np.ufunc, str] = {
    **_FOR_EVERY_KIND,
    np.negative: "-{}",
    np.invert: "~{}",
    np.bitwise_and: "{} & {}",
    np.bitwise_or: "{} | {}",
    np.bitwise_xor: "{} ^ {}",
    np.left_shift: "{} << {}",
    np.right_shift: "{} >> {}",
    np.floor_divide: "{} // {}",
    np.power: "integer_power({}, {})",
    np.gcd: "gcd({}, {})",
}
_IN_LIBDEVICE = (
    "sqrt cbrt fmod copysign ldexp floor ceil trunc rint exp exp2 expm1 log log2 log10 log1p "
    "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh"
)
_FLOAT64: dict[np.ufunc, str] = {
    **_FOR_EVERY_KIND,
    **{
        ufunc: f"libdevice.{ufunc.__name__.replace('arc', 'a')}({', '.join(['{}'] * ufunc.nin)})"
        for ufunc in (getattr(np, name) for name in _IN_LIBDEVICE.split())
    },
    np.negative: "flip_sign({})",
    np.absolute: "tl.abs({})",
    np.divide: "{} / {}",
    np.power: "libdevice.pow({}, {})",
    np.hypot: "hypot({}, {})",
}
# The plain forms are approximate in float32.
_FLOAT32 = {**_FLOAT64, np.divide: "tl.div_rn({}, {})", np.sqrt: "tl.sqrt_rn({})"}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def pointer_type(dtype: DType) -> str:
    """In a signature. A bool is a byte."""
    return "*" + (
        "u8" if dtype == BOOL else short_name(dtype).replace("f", "fp").replace("bfp", "bf")
    )


def scalar_type(dtype: DType) -> str:
    """In a signature. Triton has no bfloat16 parameters, and float32 holds any 16-bit float."""
    return pointer_type(FLOAT32 if is_half(dtype) else dtype)[1:]


def from_parameter(name: str, dtype: DType) -> str:
    return f"{name}.to({type_name(dtype)})" if is_half(dtype) else from_memory(name, dtype)


def from_memory(text: str, dtype: DType) -> str:
    return f"{text} != 0" if dtype == BOOL else text


def to_memory(name: str, dtype: DType) -> str:
    return f"{name}.to(tl.uint8)" if dtype == BOOL else name


def constant(value: Any, shape: Sequence[int] = ()) -> str:
    """A NumPy scalar, exactly. A bare literal would be rounded to float32 on its way."""
    dtype = value.dtype
    if not is_float(dtype):
        return f"tl.full({list(shape)}, {int(value)}, {type_name(dtype)})"
    number = float(value)
    if is_half(dtype) or np.isnan(number) or (number == 0 and np.signbit(number)):
        unsigned = integer_like(dtype, signed=False)
        bits = f"tl.full({list(shape)}, {int(value.view(unsigned)):#x}, {type_name(unsigned)})"
        return f"{bits}.to({type_name(dtype)}, bitcast=True)"
    if np.isinf(number):
        text = f'float("{number}")'
    else:
        shortest = float(np.format_float_scientific(value))
        text = repr(shortest if dtype.type(shortest) == value else number)
    return f"tl.full({list(shape)}, {text}, {type_name(dtype)})"


def operation(op: ops.Pointwise, dtype: DType, operands: Sequence[str]) -> str:
    """`op` of the named operands, of which the first has `dtype`."""
    match op:
        case ops.Select():
            return f"tl.where({', '.join(operands)})"
        case ops.Bitcast(result) if result == BOOL:
            return f"{operands[0]} != 0"
        case ops.Bitcast(result) if dtype != BOOL:
            return f"{operands[0]}.to({type_name(result)}, bitcast=True)"
        case ops.Cast(result) | ops.Bitcast(result):
            return f"{operands[0]}.to({type_name(result)})"
    assert isinstance(op, ops.Ufunc)
    return ufunc_of(op.ufunc, dtype, *operands)


def ufunc_of(ufunc: np.ufunc, dtype: DType, *operands: str) -> str:
    if dtype.kind == "f":
        return (_FLOAT32 if dtype == FLOAT32 else _FLOAT64)[ufunc].format(*operands)
    if ufunc is np.invert and dtype.kind == "u":  # the interpreter's `~` knows only signed ones
        return f"{operands[0]} ^ {np.iinfo(dtype).max:#x}"
    return _INTEGER[ufunc].format(*operands)
