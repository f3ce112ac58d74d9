"""Chooses the headers that a generated module needs. include/begin.h explains the templates."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from emitters.c import toolchain

_FLOATS = ("f32", "f64")
_SIGNED = ("i8", "i16", "i32", "i64")
_INTEGERS = (*_SIGNED, "u8", "u16", "u32", "u64")
_HALVES = ("f16", "bf16")
_LANE_COUNTS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class _Family:
    """A template header. Its unary and binary functions take and give only its own type."""

    header: str
    types: tuple[str, ...]
    unary: str = ""
    binary: str = ""
    others: str = ""
    needs: tuple[str, ...] = ()
    has_scalars: bool = True


# A family comes after those that it needs. Every vector instance also needs "vector".
_FAMILIES = (
    _Family(
        "vector",
        _FLOATS + _INTEGERS + _HALVES,
        others="load store load_part store_part splat select iota any",
        has_scalars=False,
    ),
    _Family("boolean", _SIGNED, others="from_bool to_bool", has_scalars=False),
    _Family("integer", _INTEGERS, binary="maximum minimum power gcd"),
    _Family(
        "floating",
        _FLOATS,
        unary="sqrt absolute floor ceil trunc rint",
        binary="copysign fmod maximum minimum hypot",
        others="multiply_add",
    ),
    _Family("exponential", _FLOATS, unary="exp exp2 expm1 sinh cosh tanh", needs=("floating",)),
    _Family(
        "logarithm",
        _FLOATS,
        unary="log log2 log10 log1p arcsinh arccosh arctanh",
        needs=("floating",),
    ),
    _Family("trigonometric", _FLOATS, unary="sin cos tan", needs=("floating",)),
    _Family(
        "inverse_trigonometric",
        _FLOATS,
        unary="arcsin arccos arctan",
        binary="arctan2",
        needs=("floating",),
    ),
    _Family("cube_root", _FLOATS, unary="cbrt", needs=("floating", "exponential", "logarithm")),
    _Family("power", _FLOATS, binary="power", needs=("floating", "exponential", "logarithm")),
    _Family("ldexp", _FLOATS, others="ldexp"),
    _Family("half", _HALVES, others="widen narrow"),
)

_FAMILY_OF = {
    (op, type_name): family
    for family in _FAMILIES
    for op in f"{family.unary} {family.binary} {family.others}".split()
    for type_name in family.types
}

# Calls from a template to functions of another type, with the same number of lanes.
_CALLS = {
    ("power", "f32"): (("log2", "f64"), ("exp2", "f64")),
    ("ldexp", "f32"): (("maximum", "i32"), ("minimum", "i32")),
    ("ldexp", "f64"): (("maximum", "i32"), ("minimum", "i32")),
}


def is_vectorised(op: str) -> bool:
    """False if the vector form of this function only loops over its lanes."""
    return op not in ("fmod", "gcd")


def preamble(functions: Iterable[tuple[str, str, int]], lanes: Iterable[int]) -> str:
    """The lines that provide each (op, type name, lanes), and the vector types of `lanes`.

    One lane means the scalar function.
    """
    plan = _Plan(toolchain.vector_bytes())
    for function in functions:
        plan.add(*function)
    lines = ['#include "kernel.h"', '#include "host.h"']
    counts = {*lanes, *(count for _, count in plan.instances)} - {1}
    lines += [f"RC_VECTOR_TYPES({count})" for count in sorted(counts)]
    for type_name, count in sorted(plan.instances, key=_callees_first):
        headers = plan.instances[type_name, count]
        if headers:
            lines += [f"#define T {type_name}", f"#define L {count}", '#include "begin.h"']
            lines += [f'#include "{each.header}.h"' for each in _FAMILIES if each.header in headers]
            lines += ['#include "end.h"']
        lines += [
            line
            for op, line in sorted(plan.in_pieces.get((type_name, count), {}).items())
            # If another function needed the whole header, that has defined this one already.
            if _FAMILY_OF[op, type_name].header not in headers
        ]
    return "\n".join(lines) + "\n"


def _callees_first(instance: tuple[str, int]) -> tuple[int, int]:
    type_name, lanes = instance
    return (*_INTEGERS, *_HALVES, "f64", "f32").index(type_name), lanes


class _Plan:
    """For each type and lane count: the headers to include, and the functions made of pieces."""

    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes
        self.instances: dict[tuple[str, int], set[str]] = {}
        self.in_pieces: dict[tuple[str, int], dict[str, str]] = {}

    def add(self, op: str, type_name: str, lanes: int) -> None:
        family = _FAMILY_OF.get((op, type_name))
        if not family or lanes not in _LANE_COUNTS or (lanes == 1 and not family.has_scalars):
            raise ValueError(f"No header defines {op} for {lanes} lanes of {type_name}.")
        instance = ("f32" if family.header == "half" else type_name, lanes)
        headers = self.instances.setdefault(instance, set())
        native = self.vector_bytes * 8 // int(type_name.lstrip("biuf"))
        if lanes > native and op not in family.others.split():
            arity = "UNARY" if op in family.unary.split() else "BINARY"
            line = f"RC_{arity}_IN_PIECES({op}, {type_name}, {lanes}, {native})"
            self.in_pieces.setdefault(instance, {})[op] = line
            self.add(op, type_name, native)
            return
        headers.update([family.header, *family.needs], ["vector"] if lanes > 1 else [])
        for callee, callee_type in _CALLS.get((op, type_name), ()):
            self.add(callee, callee_type, lanes)
