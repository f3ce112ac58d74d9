"""Questions about products of sizes, which sympy answers by factoring.

sympy takes half a second to import, so it loads with the first such question. Most programs have
none: `proofs` settles what is linear.
"""

from __future__ import annotations

import functools
from typing import Any

from refcomp.shapes.affine import (
    Affine,
    Atom,
    Size,
    constant_part,
    exact_quotient,
    factors,
    product,
    terms,
)


def is_linear(size: Size) -> bool:
    return all(len(factors(atom)) == 1 for atom, _ in terms(size))


def divided(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is a polynomial with whole coefficients."""
    quick = exact_quotient(size, divisor)
    if quick is not None or len(terms(divisor)) + bool(constant_part(divisor)) < 2:
        return quick
    if is_linear(size):
        return None
    bridge = _Bridge(size, divisor)
    quotient, remainder = bridge.polynomial(size).div(bridge.polynomial(divisor), auto=False)
    return None if remainder else bridge.size(quotient)


@functools.lru_cache(256)
def factorised(size: Size) -> list[tuple[Size, int]]:
    """Factors that cannot be split further, with their powers. The first is a number."""
    bridge = _Bridge(size)
    number, found = bridge.polynomial(size).factor_list()
    return [(int(number), 1), *((bridge.size(each), power) for each, power in found)]


class _Bridge:
    """Translates to sympy's polynomials and back. Each atom is one of their generators."""

    def __init__(self, *sizes: Size) -> None:
        found = (f for size in sizes for atom, _ in terms(size) for f in factors(atom))
        self.atoms: list[Atom] = list(dict.fromkeys(found))

    def polynomial(self, size: Size) -> Any:
        import sympy

        powers = {tuple(map(factors(a).count, self.atoms)): c for a, c in terms(size)}
        powers[(0,) * len(self.atoms)] = constant_part(size)
        return sympy.Poly.from_dict(powers, sympy.symbols(f"s:{len(self.atoms)}"), domain="ZZ")

    def size(self, polynomial: Any) -> Size:
        result: Size = 0
        for powers, number in polynomial.terms():
            repeated = (Affine.of(a) for a, power in zip(self.atoms, powers) for _ in range(power))
            result += product(repeated) * int(number)
        return result
