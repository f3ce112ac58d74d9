"""Separates what moves in an index from what stays the same throughout a launch.

The host computes the latter, so each symbolic extent, stride or divisor is one parameter.
"""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.schedule.loops import Indexed, Indirect, Kernel, Store, statements
from refcomp.shapes.affine import (
    Affine,
    Atom,
    Quotient,
    Remainder,
    Size,
    Symbol,
    constant_part,
    factors,
    maximum,
    product,
    terms,
)


def extent_of(axis: Symbol) -> Size:
    return maximum(axis.extent, 0)


def is_symbolic(kernel: Kernel) -> bool:
    return any(parameter.variable for parameter in kernel.parameters)


def indexed(kernel: Kernel) -> list[Indexed | Store]:
    return [item for item in statements(kernel.body) if isinstance(item, Indexed | Store)]


def strides(index: Size) -> dict[tuple[Atom, ...], Size]:
    """For each product of atoms that move, what it is multiplied by. The empty one has the rest."""
    found: dict[tuple[Atom, ...], Size] = {(): constant_part(index)}
    for term, coefficient in terms(index):
        moving = tuple(filter(_moves, factors(term)))
        fixed = product(Affine.of(factor) for factor in factors(term) if factor not in moving)
        found[moving] = found.get(moving, 0) + fixed * coefficient
    return found


def _moves(atom: Atom) -> bool:
    inner = (term for part in atom.parts for term, _ in terms(part))
    return isinstance(atom, Symbol | Indirect) or any(map(_moves, inner))


def reaches(index: Size) -> Iterator[Size]:
    """Bounds on the size of the index, and of all that is computed on the way to it."""
    yield _reach(index)
    for atom in (atom for moving in strides(index) for atom in moving):
        for part in atom.parts:
            yield from reaches(part)


def _reach(index: Size) -> Size:
    return sum(
        maximum(stride, -stride) * product(_greatest(atom) + 1 for atom in moving)
        for moving, stride in strides(index).items()
    )


def _greatest(atom: Atom) -> Size:
    """An indirect index counts for nothing, since it has 64 bits anyway."""
    match atom:
        case Symbol():
            return extent_of(atom)
        case Quotient(dividend, divisor) if len(strides(divisor)) == 1:
            return _reach(dividend) // maximum(divisor, 1)
        case Remainder(_, divisor):
            return _reach(divisor)
    return sum(map(_reach, atom.parts))
