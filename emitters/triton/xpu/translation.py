"""Prepares a kernel's LLVM IR for the translator to SPIR-V, whatever the device."""

from __future__ import annotations

import re

# Bits in all, and in the mantissa.
FLOATS = {"half": (16, 10), "bfloat": (16, 7), "float": (32, 23), "double": (64, 52)}

_CLASS_TEST = re.compile(rf"call i1 @llvm\.is\.fpclass\.\w+\(({'|'.join(FLOATS)}) ")
# It needs an extension that not every driver has.
_SIZE_HINT = re.compile(r" !max_work_group_size !\d+")


def prepared(module: str) -> str:
    """LLVM joins comparisons into `is.fpclass`, whose translation misses subnormal numbers."""
    definitions = map(_class_test, sorted(set(_CLASS_TEST.findall(module))))
    module = _CLASS_TEST.sub(r"call spir_func i1 @is_in_classes_\1(\1 ", module)
    return "\n".join([_SIZE_HINT.sub("", module), *definitions])


def _class_test(kind: str) -> str:
    """The mask has a bit for each kind of NaN, and then for the classes from -inf to inf."""
    bits, mantissa = FLOATS[kind]
    word, least_normal = f"i{bits}", 2**mantissa
    infinity = 2 ** (bits - 1) - least_normal
    return f"""
define internal spir_func i1 @is_in_classes_{kind}({kind} %x, i32 %mask) {{
%bits = bitcast {kind} %x to {word}
%size = and {word} %bits, {2 ** (bits - 1) - 1}
%is_zero = icmp eq {word} %size, 0
%is_small = icmp ult {word} %size, {least_normal}
%is_finite = icmp ult {word} %size, {infinity}
%is_nan = icmp ugt {word} %size, {infinity}
%is_quiet = icmp uge {word} %size, {infinity + least_normal // 2}
%is_negative = icmp slt {word} %bits, 0
%small = select i1 %is_zero, i32 0, i32 1
%large = select i1 %is_finite, i32 2, i32 3
%rank = select i1 %is_small, i32 %small, i32 %large
%below = sub i32 5, %rank
%above = add i32 6, %rank
%number = select i1 %is_negative, i32 %below, i32 %above
%nan = zext i1 %is_quiet to i32
%class = select i1 %is_nan, i32 %nan, i32 %number
%bit = shl i32 1, %class
%common = and i32 %bit, %mask
%result = icmp ne i32 %common, 0
ret i1 %result
}}
"""
