"""Integer expressions for sizes, loop indices and addresses.

An `Affine` is a constant plus multiples of atoms. An atom is a kernel's loop index, a run-time
variable, or what sums cannot express: a product, a quotient, a remainder, a minimum or a maximum.
Arithmetic keeps one canonical form, so equal addresses compare equal, and a constant is always a
plain `int`. `==` compares forms, and there is no `<`: ask `proofs` or the `environment`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

LEAST, GREATEST = -(2**63), 2**63 - 1

_serials = itertools.count()


class Atom:
    """An integer that affine arithmetic cannot see into."""

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        raise NotImplementedError

    @property
    def parts(self) -> tuple[Size, ...]:
        """What it is computed from. `with_parts` computes the same from others."""
        return ()

    def with_parts(self, *parts: Size) -> Size:
        raise NotImplementedError

    @functools.cached_property
    def sort_key(self) -> str:
        return f"({type(self).__name__} {' '.join(spell(p, _sort_key) for p in self.parts)})"

    def __str__(self) -> str:
        return spell_compound(self, str)


def _sort_key(atom: Atom) -> str:
    return atom.sort_key


@dataclass(frozen=True)
class Symbol(Atom):
    """The index of a kernel's loop: an unknown integer in `range(extent)`."""

    name: str
    extent: Size

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, max(bounds(self.extent)[1] - 1, 0)

    @functools.cached_property
    def sort_key(self) -> str:
        return f"{self.name} {self.extent}"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Variable(Atom):
    """An integer of the running program, from `low` to `high`. No two are equal.

    A backed one is read from the arguments, at `origin`, and was `hint` in the traced call. An
    unbacked one is computed from the data, or counts the turns of a loop.
    """

    name: str
    low: Size = LEAST
    high: Size = GREATEST
    hint: int | None = None
    origin: str = ""
    least: int = LEAST  # a number that it is no less than, where `low` does not show one
    serial: int = field(default_factory=_serials.__next__)

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        low = max(bounds(self.low)[0], self.least)
        return low, max(min(bounds(self.high)[1], GREATEST), low)

    @functools.cached_property
    def sort_key(self) -> str:
        return f"~ {self.serial:012}"

    def twin(self, low: Size, high: Size) -> Variable:
        """Another one, for a copy of the graph that defines this one."""
        return Variable(self.name, low, high, least=self.bounds[0])

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


@dataclass(frozen=True)
class Product(Atom):
    factors: tuple[Atom, ...]  # two or more, in order, and none a product

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [math.prod(each) for each in itertools.product(*(f.bounds for f in self.factors))]
        return min(ends), max(ends)

    @property
    def parts(self) -> tuple[Size, ...]:
        return tuple(map(Affine.of, self.factors))

    def with_parts(self, *parts: Size) -> Size:
        return product(parts)


@dataclass(frozen=True)
class Division(Atom):
    """Python's rounding: down. The divisor is positive wherever the result is used."""

    dividend: Size
    divisor: Size

    @property
    def parts(self) -> tuple[Size, ...]:
        return self.dividend, self.divisor

    @property
    def truncates(self) -> bool:
        """Whether C's `/` and `%` are safe and give the same."""
        return bounds(self.dividend)[0] >= 0 and bounds(self.divisor)[0] > 0


@dataclass(frozen=True)
class Quotient(Division):
    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [a // max(b, 1) for a in bounds(self.dividend) for b in bounds(self.divisor)]
        return min(ends), max(ends)

    def with_parts(self, *parts: Size) -> Size:
        return parts[0] // parts[1] if parts[1] else 0


@dataclass(frozen=True)
class Remainder(Division):
    @property
    def bounds(self) -> tuple[int, int]:
        return 0, max(bounds(self.divisor)[1] - 1, 0)

    def with_parts(self, *parts: Size) -> Size:
        return parts[0] % parts[1] if parts[1] else 0


@dataclass(frozen=True)
class Extremum(Atom):
    function: Callable[..., int]  # min or max
    a: Size
    b: Size

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = map(self.function, bounds(self.a), bounds(self.b))
        return low, high

    @property
    def parts(self) -> tuple[Size, ...]:
        return self.a, self.b

    def with_parts(self, *parts: Size) -> Size:
        return _extremum(self.function, *parts)

    @functools.cached_property
    def sort_key(self) -> str:
        return f"({spell_compound(self, _sort_key)})"


class Affine:
    """`constant + sum(coefficient * atom)`, with at least one term. Build it by arithmetic."""

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self._hash = hash((terms, constant))

    @staticmethod
    def of(atom: Atom) -> Affine:
        return Affine(((atom, 1),), 0)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Affine):
            return False
        return self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other) if other else self
        return _collect(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: Size) -> Size:
        if isinstance(factor, Affine):
            crossed = [(_times(a, b), c * d) for a, c in self.terms for b, d in factor.terms]
            rest = self * factor.constant + (factor - factor.constant) * self.constant
            return _collect(crossed, 0) + rest
        if factor in (0, 1):
            return self if factor else 0
        return Affine(tuple((a, c * factor) for a, c in self.terms), self.constant * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: int) -> Size:
        return self * -1 + other

    def __floordiv__(self, divisor: Size) -> Size:
        return _divide(self, divisor)[0]

    def __rfloordiv__(self, dividend: int) -> Size:
        return _divide(dividend, self)[0]

    def __mod__(self, divisor: Size) -> Size:
        return _divide(self, divisor)[1]

    def __rmod__(self, dividend: int) -> Size:
        return _divide(dividend, self)[1]

    def __str__(self) -> str:
        return spell(self, str)

    __repr__ = __str__


Size: TypeAlias = int | Affine
Shape: TypeAlias = tuple[Size, ...]


def _collect(terms: Iterable[tuple[Atom, int]], constant: int) -> Size:
    coefficients: dict[Atom, int] = {}
    for atom, coefficient in terms:
        coefficients[atom] = coefficients.get(atom, 0) + coefficient
    kept = sorted(((a, c) for a, c in coefficients.items() if c), key=lambda t: t[0].sort_key)
    return Affine(tuple(kept), constant) if kept else constant


def factors(atom: Atom) -> tuple[Atom, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def _times(a: Atom, b: Atom) -> Atom:
    return Product(tuple(sorted(factors(a) + factors(b), key=_sort_key)))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def coefficient_of(size: Size, atom: Atom) -> Size:
    """What `atom` is multiplied by: the terms that have it as a factor, with it taken out once."""
    result: Size = 0
    for term, coefficient in terms(size):
        if term == atom:
            result += coefficient
        elif isinstance(term, Product) and atom in term.factors:
            others = list(term.factors)
            others.remove(atom)
            result += product(map(Affine.of, others)) * coefficient
    return result


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, where the forms show that nothing remains."""
    if isinstance(divisor, int):
        numbers = [constant_part(size), *(c for _, c in terms(size))]
        if not divisor or any(number % divisor for number in numbers):
            return None
        return _collect([(a, c // divisor) for a, c in terms(size)], numbers[0] // divisor)
    leading, scale = max(divisor.terms, key=lambda term: len(factors(term[0])))
    guess = exact_quotient(functools.reduce(coefficient_of, factors(leading), size), scale)
    return guess if guess is not None and guess * divisor == size else None


def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact, 0
    whole: Size = 0
    for atom, coefficient in terms(dividend):
        whole += exact_quotient(Affine.of(atom) * coefficient, divisor) or 0
    rest = dividend - whole * divisor
    if isinstance(divisor, int):
        # An address starts in [0, divisor), so that C's rounding will do.
        low, high = bounds(rest)
        is_tight = low // divisor == high // divisor or (low > -(2**48) and not variables(rest))
        shift = (low if is_tight else constant_part(rest)) // divisor
        whole, rest = whole + shift, rest - shift * divisor
    if bounds(rest)[0] >= 0 and bounds(divisor - _highest(rest))[0] > 0:
        return whole, rest
    remainder = Affine.of(Remainder(rest, divisor))
    if isinstance(inner := lone_atom(rest), Quotient):
        return whole + inner.dividend // (inner.divisor * divisor), remainder
    return whole + Affine.of(Quotient(rest, divisor)), remainder


def _highest(size: Size) -> Size:
    """No less than `size`: each loop index that only adds to it is at its last value."""
    for atom, _ in terms(size):
        for axis in (factor for factor in factors(atom) if isinstance(factor, Symbol)):
            if bounds(step := coefficient_of(size, axis))[0] >= 0:
                size += step * (axis.extent - 1 - Affine.of(axis))
    return size


def _extremum(function: Callable[..., int], a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (function is max) else b
    return Affine.of(Extremum(function, *sorted([a, b], key=lambda s: spell(s, _sort_key))[::-1]))


def minimum(a: Size, b: Size) -> Size:
    return _extremum(min, a, b)


def maximum(a: Size, b: Size) -> Size:
    return _extremum(max, a, b)


def dot(index: Iterable[Size], strides: Iterable[Size]) -> Size:
    """The address of `index`. Digits that a reshape took apart are put together again."""
    address: Size = 0
    for position, stride in zip(index, strides):
        address = address + position * stride
    return _rejoin(address)


def _rejoin(size: Size) -> Size:
    """Use `(e // n) * n + e % n == e`."""
    for atom in (f for term, _ in terms(size) for f in factors(term) if isinstance(f, Remainder)):
        scale = coefficient_of(size, atom)
        upper = (atom.dividend // atom.divisor) * atom.divisor
        if all(term in terms(size) for term in terms(upper * scale)):
            return _rejoin(size + (atom.dividend - upper - Affine.of(atom)) * scale)
    return size


def terms(size: Size) -> tuple[tuple[Atom, int], ...]:
    return () if isinstance(size, int) else size.terms


def constant_part(size: Size) -> int:
    return size if isinstance(size, int) else size.constant


def lone_atom(size: Size) -> Atom | None:
    """The atom, if that is all there is to `size`."""
    is_lone = isinstance(size, Affine) and not size.constant and len(size.terms) == 1
    return terms(size)[0][0] if is_lone and terms(size)[0][1] == 1 else None


def bounds(size: Size) -> tuple[int, int]:
    low = high = constant_part(size)
    for atom, coefficient in terms(size):
        least, greatest = atom.bounds
        low += coefficient * (least if coefficient > 0 else greatest)
        high += coefficient * (greatest if coefficient > 0 else least)
    return low, high


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom, those inside other atoms too."""
    for atom, _ in terms(size):
        yield atom
        for part in atom.parts:
            yield from atoms(part)


def variables(*sizes: Size) -> set[Variable]:
    symbolic = (size for size in sizes if not isinstance(size, int))
    return {atom for size in symbolic for atom in atoms(size) if isinstance(atom, Variable)}


def substitute(size: Size, replace: Callable[[Atom], Size | None]) -> Size:
    """Put `replace(atom)` for each innermost atom, where that is not None."""
    result: Size = constant_part(size)
    for atom, coefficient in terms(size):
        if parts := atom.parts:
            new: Size | None = atom.with_parts(*(substitute(part, replace) for part in parts))
        else:
            new = replace(atom)
        result = result + (Affine.of(atom) if new is None else new) * coefficient
    return _rejoin(result)


def evaluate(size: Size, values: Mapping[Variable, int]) -> int:
    (result,) = static((substitute(size, values.get),))  # type: ignore[arg-type]
    return result


def hint(size: Size) -> int | None:
    """The value in the traced call; None if it depends on the data."""
    result = substitute(size, lambda atom: atom.hint if isinstance(atom, Variable) else None)
    return result if isinstance(result, int) and is_backed(size) else None


def is_backed(*sizes: Size) -> bool:
    return all(variable.hint is not None for variable in variables(*sizes))


def spell(size: Size, spell_atom: Callable[[Atom], str]) -> str:
    """The expression as text that C and Python both read, largest stride first."""
    ordered = sorted(terms(size), key=lambda t: (t[1] < 0, -len(factors(t[0])), -abs(t[1])))
    parts = [
        (c, " * ".join([*map(spell_atom, factors(a)), *[str(abs(c))] * (abs(c) != 1)]))
        for a, c in ordered
    ]
    if (constant := constant_part(size)) or not parts:
        parts.append((constant, str(abs(constant))))
    text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
    return text[3:] if text.startswith(" + ") else "-" + text[3:]


def spell_compound(atom: Atom, spell_atom: Callable[[Atom], str]) -> str:
    """An atom that has parts, as Python."""
    texts = [spell(part, spell_atom) for part in atom.parts]
    if isinstance(atom, Extremum):
        return f"{atom.function.__name__}({', '.join(texts)})"
    if isinstance(atom, Product):
        return " * ".join(texts)
    a, b = (f"({text})" if " " in text else text for text in texts)
    return f"({a} {'//' if isinstance(atom, Quotient) else '%'} {b})"


def as_python(size: Size, name: Callable[[Atom], str]) -> str:
    """Python that computes `size`, given the text for each innermost atom."""

    def spell_atom(atom: Atom) -> str:
        if isinstance(atom, Division) and bounds(atom.divisor)[0] <= 0:
            atom = type(atom)(atom.dividend, maximum(atom.divisor, 1))
        return spell_compound(atom, spell_atom) if atom.parts else name(atom)

    return spell(size, spell_atom)


def static(shape: Iterable[Size]) -> tuple[int, ...]:
    """The shape as numbers. Each caller is a place that takes sizes to be known."""
    shape = tuple(shape)
    assert is_static(*shape), f"{shape} is not static"
    return shape  # type: ignore[return-value]


def is_static(*sizes: Size) -> bool:
    return not any(isinstance(size, Affine) for size in sizes)
