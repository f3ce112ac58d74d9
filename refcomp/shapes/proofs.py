"""Proves that an integer expression is never negative, from ranges and from other such facts.

It eliminates one atom at a time, newest first, by putting a bound in its place. That settles
`i - 1 < n` for a loop's index in microseconds. A failure to prove says nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from refcomp.shapes.affine import (
    Affine,
    Atom,
    Extremum,
    Quotient,
    Remainder,
    Size,
    Symbol,
    Variable,
    bounds,
    coefficient_of,
    factors,
    terms,
)

_MAX_STEPS = 200  # a failed search then takes a few milliseconds
_MAX_DEPTH = 10


def is_nonnegative(size: Size, facts: Sequence[Size] = ()) -> bool:
    """Whether `size >= 0` follows, given that each of `facts` is `>= 0`."""
    return _Search().proves(size, tuple(facts), _MAX_DEPTH)


class _Search:
    steps = 0

    def proves(self, goal: Size, facts: tuple[Size, ...], depth: int) -> bool:
        low, high = bounds(goal)
        if low >= 0 or high < 0:
            return low >= 0
        self.steps += 1
        if not depth or self.steps > _MAX_STEPS:
            return False
        goal //= math.gcd(*(coefficient for _, coefficient in terms(goal)))
        near = [fact for fact in facts if terms(fact)[-1:] == terms(goal)[-1:]]
        if any(bounds(goal - fact)[0] >= 0 for fact in near):
            return True
        atom = max((f for term, _ in terms(goal) for f in factors(term)), key=_age)
        slope = coefficient_of(goal, atom)
        sign = next((s for s in (1, -1) if self.proves(slope * s, facts, depth - 1)), 0)
        for fact in (*facts, *_own_facts(atom)) if sign else ():
            scale = coefficient_of(fact, atom) * sign
            if isinstance(scale, int) and scale > 0:
                # For integers, `scale * goal > -scale` is enough.
                rest = goal * scale - fact * slope * sign + (scale - 1)
                if self.proves(rest, tuple(f for f in facts if f is not fact), depth - 1):
                    return True
        return isinstance(atom, Extremum) and all(
            self.proves(
                goal + (this - Affine.of(atom)) * slope,
                (*facts, this - other if atom.function is max else other - this),
                depth - 1,
            )
            for this, other in ((atom.a, atom.b), (atom.b, atom.a))
        )


def _age(atom: Atom) -> tuple[float, int]:
    """An atom's bounds are in terms of older atoms."""
    if isinstance(atom, Variable):
        return atom.serial, 0
    inner = [_age(f) for part in atom.parts for term, _ in terms(part) for f in factors(term)]
    serial, height = max(inner, default=(math.inf, 0))
    return serial, height + 1


def _own_facts(atom: Atom) -> Iterator[Size]:
    it = Affine.of(atom)
    match atom:
        case Variable():
            yield from (it - atom.low, atom.high - it)
            return
        case Symbol(_, extent):
            yield extent - 1 - it
        case Quotient(dividend, int(divisor)):
            yield from (dividend - it * divisor, it * divisor + divisor - 1 - dividend)
        case Quotient(dividend) if bounds(dividend)[0] >= 0:
            yield dividend - it
        case Remainder(dividend, divisor):
            yield divisor - 1 - it
            yield from [dividend - it] * (bounds(dividend)[0] >= 0)
        case Extremum(function, a, b):
            yield from (it - part if function is max else part - it for part in (a, b))
    low, high = atom.bounds
    yield from (it - low, high - it)
