"""How each operation is written in C, on scalars and on vectors.

A scalar bool is 0 or 1. A vector of bools is a mask: signed integers that are 0 or -1.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emitters.c.toolchain import vector_bytes
from emitters.c.vectorise import Lanes
from refcomp.ir import ops
from refcomp.ir.ops.elementwise import COMPARISONS
from refcomp.ir.types import BOOL, DType, is_half, short_name
from refcomp.names import Namer, identifier

# Any other core ufunc is a function in include/, by NumPy's name.
_OPERATORS = {
    np.add: "{} + {}",
    np.subtract: "{} - {}",
    np.multiply: "{} * {}",
    np.divide: "{} / {}",
    np.floor_divide: "{} / {}",
    np.negative: "-{}",
    np.invert: "~{}",
    np.bitwise_and: "{} & {}",
    np.bitwise_or: "{} | {}",
    np.bitwise_xor: "{} ^ {}",
    np.left_shift: "{} << {}",
    np.right_shift: "{} >> {}",
    np.less: "{} < {}",
    np.less_equal: "{} <= {}",
    np.greater: "{} > {}",
    np.greater_equal: "{} >= {}",
    np.equal: "{} == {}",
    np.not_equal: "{} != {}",
}

_KEYWORDS = """asm auto bool break case char const continue default do double else enum extern
    float for goto if inline int linux long register restrict return short signed sizeof static
    struct switch typedef typeof union unix unsigned void volatile while lane"""
_HEADER_NAME = re.compile(r"(RC|rc)_.*|(.*_)?(b?f|[iu])(8|16|32|64|386)(x\d+)?")


class CNamer(Namer):
    def __init__(self, *reserved: str) -> None:
        super().__init__([*_KEYWORDS.split(), *reserved])

    def fresh(self, hint: str) -> str:
        return super().fresh(f"v_{hint}_v" if _HEADER_NAME.fullmatch(identifier(hint)) else hint)


@dataclass
class Needs:
    """What a module uses of the headers."""

    functions: set[tuple[str, str, int]] = field(default_factory=set)
    lanes: set[int] = field(default_factory=set)
    wrappers: dict[str, str] = field(default_factory=dict)  # the definition of each, by name


def stored_type(dtype: DType) -> str:
    return "u8" if dtype == BOOL else short_name(dtype)


def literal(value: Any) -> str:
    dtype = value.dtype
    if is_half(dtype):
        return f"{value.view(np.uint16):#06x} /* {value} */"
    if dtype.kind == "f":
        suffix = "f" * (dtype.itemsize == 4)
        special = f"__builtin_inf{suffix}()" if np.isinf(value) else f'__builtin_nan{suffix}("")'
        text = f"{abs(value)!s}{suffix}" if np.isfinite(value) else special
        return f"(-{text})" if np.signbit(value) else text
    number = int(value)
    if dtype.itemsize < 8 and -(2**31) < number < 2**31 and dtype != np.uint32:
        return f"({number})" if number < 0 else str(number)
    return f"({short_name(dtype)}){number}" + "ull" * (abs(number) >= 2**63)


@dataclass(frozen=True)
class Spelling:
    """Spells for scalars if `lanes` is None, and else for vectors."""

    needs: Needs
    lanes: Lanes | None = None

    @property
    def count(self) -> int:
        return self.lanes.count if self.lanes else 1

    @property
    def mask_bits(self) -> int:
        assert self.lanes
        return self.lanes.bits

    def of(self, element: str) -> str:
        self.needs.lanes.add(self.count)
        return f"{element}x{self.count}" if self.lanes else element

    def type(self, dtype: DType) -> str:
        return self.of(f"i{self.mask_bits}" if dtype == BOOL and self.lanes else short_name(dtype))

    def call(self, function: str, element: str, *arguments: str) -> str:
        self.needs.functions.add((function, element, self.count))
        return f"{function}_{self.of(element)}({', '.join(arguments)})"

    def outlined(self, ufunc: np.ufunc, dtype: DType, operands: list[str]) -> str:
        """A real call, where `ufunc` would put a copy of the function's body."""
        kind, parameters = self.type(dtype), "ab"[: len(operands)]
        name, body = f"call_{ufunc.__name__}_{kind}", self.ufunc(ufunc, dtype, *parameters)
        declared = ", ".join(f"{kind} {parameter}" for parameter in parameters)
        self.needs.wrappers[name] = f"RC_OUTLINED {kind} {name}({declared}) {{ return {body}; }}"
        return f"{name}({', '.join(operands)})"

    def splat(self, scalar: str, dtype: DType) -> str:
        if not self.lanes:
            return scalar
        if dtype == BOOL:
            return self.call("splat", f"i{self.mask_bits}", f"-{scalar}")
        return self.call("splat", short_name(dtype), scalar)

    def mask(self, text: str, bits: int, wanted: int) -> str:
        return self._converted(text, f"i{bits}", f"i{wanted}")

    def apply(self, op: ops.Pointwise, dtypes: list[DType], operands: list[str]) -> str:
        match op:
            case ops.Ufunc(ufunc):
                return self.ufunc(ufunc, dtypes[0], *operands)
            case ops.Cast(dtype):
                return self.cast(operands[0], dtypes[0], dtype)
            case ops.Bitcast(dtype):
                source = f"({self.type(dtypes[0])}){operands[0]}"
                return f"RC_REINTERPRET({self.type(dtype)}, {source})"
        assert isinstance(op, ops.Select)
        return self.select(dtypes[1], *operands)

    def without_traps(self, op: ops.Pointwise, dtype: DType, operands: list[str]) -> list[str]:
        """The operands, for vectors whose idle lanes may hold a divisor of 0."""
        if not self.lanes or op != ops.Ufunc(np.floor_divide):
            return operands
        dividend, divisor = operands
        return [dividend, f"({divisor} | ({self.type(dtype)})({divisor} == 0))"]

    def ufunc(self, ufunc: np.ufunc, dtype: DType, *operands: str) -> str:
        if ufunc not in _OPERATORS:
            return self.call(ufunc.__name__, short_name(dtype), *operands)
        if ufunc is np.invert and dtype == BOOL and not self.lanes:
            return f"!{operands[0]}"
        text = _OPERATORS[ufunc].format(*operands)
        if ufunc is np.multiply and dtype.kind == "f" and not self.lanes:
            return f"RC_ROUNDED({text})"
        if ufunc in COMPARISONS and self.lanes:
            return self.mask(
                f"({self.of(f'i{8 * dtype.itemsize}')})({text})", 8 * dtype.itemsize, self.mask_bits
            )
        return text

    def select(self, dtype: DType, condition: str, a: str, b: str) -> str:
        if not self.lanes:
            return f"{condition} ? {a} : {b}"
        if dtype == BOOL:
            return self.call("select", f"i{self.mask_bits}", condition, a, b)
        mask = self.mask(condition, self.mask_bits, 8 * dtype.itemsize)
        return self.call("select", short_name(dtype), mask, a, b)

    def cast(self, text: str, source: DType, target: DType) -> str:
        if is_half(source):
            return self.call("widen", short_name(source), text)
        if is_half(target):
            return self.call("narrow", short_name(target), text)
        if not self.lanes:
            return f"({short_name(target)}){text}"
        if source == BOOL:
            return self.select(target, text, *(self.splat(n, target) for n in "10"))
        return self._converted(text, short_name(source), short_name(target))

    def _converted(self, text: str, source: str, target: str) -> str:
        """GCC converts lane by lane unless each step at most halves or doubles the width."""
        while source != target:
            bits, wanted = int(source[1:]), int(target[1:])
            if source[0] != "f" and bits < 32 <= wanted and 4 * self.count <= vector_bytes():
                # This is one instruction, where GCC would convert each half of the vector in turn.
                text, source = self.gather("i32", f"({text})[lane]"), "i32"
                continue
            if source[0] != "f" and target[0] == "f" and bits < 32:
                step = "i32" if bits == 16 else "i16"
            elif "f" not in (source[0], target[0]) and not bits // 2 <= wanted <= bits * 2:
                step = f"{source[0]}{bits * 2 if wanted > bits else bits // 2}"
            else:
                step = target
            text, source = f"__builtin_convertvector({text}, {self.of(step)})", step
        return text

    def loaded(self, text: str, dtype: DType) -> str:
        """From the type in memory to the type in registers."""
        if dtype != BOOL:
            return text
        return self.call("from_bool", f"i{self.mask_bits}", text) if self.lanes else f"{text} != 0"

    def storable(self, text: str, dtype: DType) -> str:
        return (
            self.call("to_bool", f"i{self.mask_bits}", text)
            if dtype == BOOL and self.lanes
            else text
        )

    def shuffle(self, dtype: DType, vector: str, source: str) -> str:
        """Each lane gets the one numbered `source`, which is C in terms of `lane`."""
        return f"({self.type(dtype)}){{RC_LANES_{self.count}(0, {vector}[{source}])}}"

    def gather(self, element: str, of_lane: str) -> str:
        """A vector made lane by lane. `of_lane` is C in which `lane` is the lane's number."""
        return f"({self.of(element)}){{RC_LANES_{self.count}(0, {of_lane})}}"
