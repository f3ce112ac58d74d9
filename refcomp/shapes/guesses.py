"""Numbers that stand in for symbolic sizes where any answer is right and a good one is fast.

They ignore the sizes of the traced call. So a small first call does not slow a large one down, and
the generated code, with its cache entry, is the same whichever call comes first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from refcomp.shapes.affine import (
    Atom,
    Product,
    Size,
    Variable,
    bounds,
    constant_part,
    product,
    substitute,
    terms,
)

_TYPICAL = 1024
_SMALLEST = 64  # for a difference of two unknowns, such as the length of a sparse row
_HUGE = 2**20


def typical(size: Size) -> int:
    """A likely value of a size. Estimates divide by it, so a guess is never 0."""
    if isinstance(size, int):
        return size
    guess = constant_part(substitute(size, _typical_atom))
    return max(min(max(guess, _SMALLEST), bounds(size)[1]), 1)


def typical_count(shape: Iterable[Size]) -> int:
    return math.prod(map(typical, shape))


def largest_count(shape: Iterable[Size]) -> int:
    return math.prod(max(bounds(size)[1], 0) for size in shape)


def _typical_atom(atom: Atom) -> int:
    low, high = atom.bounds
    return max(low, min(high, _TYPICAL))


def magnitude(stride: Size) -> int:
    """A key that orders the strides of one array as their absolute values are ordered.

    In an array that does not overlap itself, each stride is a multiple of the next smaller one, or
    a variable whose `low` is beyond that one's reach.
    """
    return abs(constant_part(stride)) + sum(abs(c) * _magnitude(a) for a, c in terms(stride))


def _magnitude(atom: Atom) -> int:
    if isinstance(atom, Product):
        return constant_part(product(map(_magnitude, atom.factors)))
    if isinstance(atom, Variable) and atom.bounds[0] > 0:
        return max(_HUGE, 2 * magnitude(atom.low))
    return _HUGE
