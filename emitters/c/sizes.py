"""How sizes and addresses are written in C."""

from __future__ import annotations

from collections.abc import Callable

from refcomp.shapes.affine import (
    Affine,
    Atom,
    Division,
    Extremum,
    Quotient,
    Size,
    Symbol,
    bounds,
    maximum,
    spell,
)

Leaves = Callable[[Atom], str]  # the text for each atom that has no parts

_MOST_BYTES = 2**62  # RC_CHECKED has the same limit


def extent_of(axis: Symbol) -> Size:
    """Work that was moved out of a loop that makes no turn can have a negative extent."""
    return maximum(axis.extent, 0)


def most_turns(axis: Symbol) -> int:
    return bounds(axis.extent)[1]


def grouped(text: str) -> str:
    """Safe as the operand of any operator."""
    return text if text.isidentifier() or text.isdecimal() else f"({text})"


def as_c(size: Size, leaves: Leaves) -> str:
    def atom(part: Atom) -> str:
        if not part.parts:
            return leaves(part)
        a, b = (spell(each, atom) for each in part.parts)
        if isinstance(part, Extremum):
            return f"rc_{part.function.__name__}({a}, {b})"
        assert isinstance(part, Division)
        is_quotient = isinstance(part, Quotient)
        if part.truncates:
            return f"(i64)((u64)({a}) {'/' if is_quotient else '%'} {grouped(b)})"
        return f"rc_{'quotient' if is_quotient else 'remainder'}({a}, {b})"

    return spell(size, atom)


def as_checked_c(size: Size, leaves: Leaves) -> str:
    """For a number of bytes: where it overflows, it is more than can be allocated."""

    def roughly(part: Atom) -> str:
        if isinstance(part, Extremum | Quotient):
            a, b = (spell(each, roughly) for each in part.parts)
            if isinstance(part, Extremum):
                return f"RC_{part.function.__name__.upper()}({a}, {b})"
            return f"(({a}) / RC_MAX({b}, 1.0))"
        return f"(f64){as_c(Affine.of(part), leaves)}"

    exact = as_c(size, leaves)
    if bounds(size)[1] < _MOST_BYTES:
        return exact
    if isinstance(size, int):
        return str(_MOST_BYTES)
    return f"RC_CHECKED({exact}, {spell(size, roughly)})"
