"""Whether two accesses to one buffer can touch the same element."""

from __future__ import annotations

import math
from collections.abc import Iterable

from refcomp.schedule.loops import Indirect, Load, Store, symbols
from refcomp.shapes.affine import (
    Affine,
    Atom,
    Size,
    Symbol,
    atoms,
    bounds,
    coefficient_of,
    constant_part,
    exact_quotient,
    is_static,
    substitute,
    terms,
    variables,
)
from refcomp.shapes.proofs import is_nonnegative


def are_disjoint(a: Size, b: Size) -> bool:
    """True only if no values of the loop indices, chosen freely for each, make them equal."""
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if a_high < b_low or b_high < a_low:
        return True
    if variables(a, b) or not is_static(*(axis.extent for axis in symbols(a) | symbols(b))):
        return _are_provably_apart(a, b)
    # Different columns of a matrix, or even and odd elements: apart modulo some stride.
    strides = {abs(coefficient) for _, coefficient in terms(a) + terms(b)}
    for modulus in {*strides, math.gcd(*strides)} - {0, 1}:
        (a_low, a_high), (b_low, b_high) = _residues(a, modulus), _residues(b, modulus)
        gap = (b_low - a_low) % modulus
        if a_high - a_low < gap and gap + b_high - b_low < modulus:
            return True
    return False


def _are_provably_apart(a: Size, b: Size) -> bool:
    """The same two tests, for rows and columns that variables choose."""

    def twin(atom: Atom) -> Size | None:
        return Affine.of(Symbol(f"{atom.name}'", atom.extent)) if isinstance(atom, Symbol) else None

    if any(isinstance(atom, Indirect) for index in (a, b) for atom in atoms(index)):
        return False
    gap = substitute(a, twin) - b
    if is_nonnegative(gap - 1) or is_nonnegative(-gap - 1):
        return True
    for modulus in {coefficient_of(gap, axis) for axis in symbols(gap)} - {0, 1, -1}:
        parts = (Affine.of(atom) * coefficient for atom, coefficient in terms(gap))
        rest = gap - sum(part for part in parts if exact_quotient(part, modulus) is not None)
        if any(is_nonnegative(r - 1) and is_nonnegative(modulus - 1 - r) for r in (rest, -rest)):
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
