"""Integer expressions for sizes, loop indices and addresses.

An `Affine` is a constant plus multiples of atoms. An atom is a symbol, or the quotient or
remainder of another expression by a constant. Arithmetic keeps one canonical form, so equal
addresses compare equal, and a constant is always a plain `int`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias


class Atom:
    """An integer that affine arithmetic cannot see into."""

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        raise NotImplementedError

    @property
    def sort_key(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Symbol(Atom):
    """An unknown integer in `range(extent)`."""

    name: str
    extent: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    @property
    def sort_key(self) -> str:
        return f"{self.name} {self.extent}"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient(Atom):
    """`dividend // divisor`. The dividend is never negative, so C's `/` gives the same."""

    dividend: Affine
    divisor: int

    @property
    def bounds(self) -> tuple[int, int]:
        low, high = bounds(self.dividend)
        return low // self.divisor, high // self.divisor

    def __str__(self) -> str:
        return f"(({self.dividend}) // {self.divisor})"


@dataclass(frozen=True)
class Remainder(Atom):
    """`dividend % divisor`, of a dividend that is never negative."""

    dividend: Affine
    divisor: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.divisor - 1

    def __str__(self) -> str:
        return f"(({self.dividend}) % {self.divisor})"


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

    def __mul__(self, factor: int) -> Size:
        if factor in (0, 1):
            return self if factor else 0
        return Affine(tuple((a, c * factor) for a, c in self.terms), self.constant * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: int) -> Size:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Size:
        whole, rest = self._split(divisor)
        if isinstance(rest, int) or bounds(rest)[1] < divisor:
            return whole
        if rest.constant == 0 and len(rest.terms) == 1:
            atom, coefficient = rest.terms[0]
            if coefficient == 1 and isinstance(atom, Quotient):
                return whole + atom.dividend // (atom.divisor * divisor)
        return whole + Affine.of(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Size:
        _, rest = self._split(divisor)
        if isinstance(rest, int) or bounds(rest)[1] < divisor:
            return rest
        return Affine.of(Remainder(rest, divisor))

    def _split(self, divisor: int) -> tuple[Size, Size]:
        """`whole, rest` with `self == whole * divisor + rest`; `rest` starts in [0, divisor)."""
        rest = _collect([(a, c) for a, c in self.terms if c % divisor], self.constant)
        shift = bounds(rest)[0] // divisor
        whole = _collect([(a, c // divisor) for a, c in self.terms if c % divisor == 0], shift)
        return whole, rest - shift * divisor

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


def dot(index: Iterable[Size], strides: Iterable[int]) -> Size:
    """The address of `index`. Digits that a reshape took apart are put together again."""
    address: Size = 0
    for position, stride in zip(index, strides):
        address = address + position * stride
    return _rejoin(address)


def _rejoin(size: Size) -> Size:
    """Use `(e // n) * n + e % n == e`."""
    for atom, coefficient in terms(size):
        if isinstance(atom, Remainder):
            upper = terms(atom.dividend // atom.divisor)
            if all((a, c * coefficient * atom.divisor) in terms(size) for a, c in upper):
                rest = atom.dividend - (atom.dividend // atom.divisor) * atom.divisor
                return _rejoin(size + (rest - Affine.of(atom)) * coefficient)
    return size


def terms(size: Size) -> tuple[tuple[Atom, int], ...]:
    return () if isinstance(size, int) else size.terms


def constant_part(size: Size) -> int:
    return size if isinstance(size, int) else size.constant


def bounds(size: Size) -> tuple[int, int]:
    low = high = constant_part(size)
    for atom, coefficient in terms(size):
        least, greatest = atom.bounds
        low += coefficient * (least if coefficient > 0 else greatest)
        high += coefficient * (greatest if coefficient > 0 else least)
    return low, high


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom, those inside quotients and remainders too."""
    for atom, _ in terms(size):
        yield atom
        if isinstance(atom, Quotient | Remainder):
            yield from atoms(atom.dividend)


def substitute(size: Size, replace: Callable[[Atom], Size | None]) -> Size:
    """Put `replace(atom)` for each innermost atom, where that is not None."""
    result: Size = constant_part(size)
    for atom, coefficient in terms(size):
        match atom:
            case Quotient(dividend, divisor):
                new: Size | None = substitute(dividend, replace) // divisor
            case Remainder(dividend, divisor):
                new = substitute(dividend, replace) % divisor
            case _:
                new = replace(atom)
        result = result + (Affine.of(atom) if new is None else new) * coefficient
    return _rejoin(result)


def spell(size: Size, spell_atom: Callable[[Atom], str]) -> str:
    """The expression as text that C and Python both read, largest stride first."""
    ordered = sorted(terms(size), key=lambda term: -abs(term[1]))
    parts = [(c, spell_atom(a) + (f" * {abs(c)}" if abs(c) != 1 else "")) for a, c in ordered]
    if (constant := constant_part(size)) or not parts:
        parts.append((constant, str(abs(constant))))
    text = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
    return text[3:] if text.startswith(" + ") else "-" + text[3:]


def static(shape: Shape) -> tuple[int, ...]:
    """The shape as numbers. Each caller is a place that takes sizes to be known."""
    assert all(type(size) is int for size in shape), f"{shape} is not static"
    return shape  # type: ignore[return-value]
