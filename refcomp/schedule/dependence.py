"""Whether two accesses to one buffer can touch the same element."""

from __future__ import annotations

import math
from collections.abc import Iterable

from refcomp.schedule.loops import Load, Store
from refcomp.shapes.affine import Affine, Size, bounds, constant_part, terms


def are_disjoint(a: Size, b: Size) -> bool:
    """True only if no values of the loop indices, chosen freely for each, make them equal."""
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if a_high < b_low or b_high < a_low:
        return True
    # Different columns of a matrix, or even and odd elements: apart modulo some stride.
    strides = {abs(coefficient) for _, coefficient in terms(a) + terms(b)}
    for modulus in {*strides, math.gcd(*strides)} - {0, 1}:
        (a_low, a_high), (b_low, b_high) = _residues(a, modulus), _residues(b, modulus)
        gap = (b_low - a_low) % modulus
        if a_high - a_low < gap and gap + b_high - b_low < modulus:
            return True
    return False


def _residues(index: Size, modulus: int) -> tuple[int, int]:
    rest = tuple(term for term in terms(index) if term[1] % modulus)
    return bounds(Affine(rest, constant_part(index)) if rest else constant_part(index))


def clashes(store: Store, loads: Iterable[Load]) -> bool:
    """Whether one of the loads could see what another turn of the store's loops has written."""
    return any(
        load.index != store.index and not are_disjoint(load.index, store.index)
        for load in loads
        if load.buffer is store.buffer
    )
