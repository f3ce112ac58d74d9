"""The variables that a statement can see, and what it may do where it stands."""

import enum
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import TypeAlias, TypeVar

from conformance.fuzz.builder import indent, require

T = TypeVar("T")
Statement: TypeAlias = Callable[["Scope"], str]

# A type is one of these, or a shape in the program's two sizes: "n", "m", "nm" or "mn".
SCALAR, INT, RAGGED = "scalar", "int", "ragged"
SHAPES = ("n", "n", "m", "nm")


class Role(enum.Enum):
    FIXED = "is never rebound"
    OWNER = "is rebound only to memory that no other owner has"
    VIEW = "may be another variable's memory"


@dataclass(eq=False)
class Variable:
    name: str
    type: str
    role: Role = Role.OWNER
    indexes: str = ""  # the size that this int is known to be below
    is_shared: bool = False  # whether a view may hold its memory

    def __str__(self) -> str:
        return self.name

    @property
    def is_array(self) -> bool:
        return self.type not in (SCALAR, INT)


@dataclass(frozen=True)
class Grammar:
    """Templates of expressions, as `expressions.fill` reads them."""

    # For each kind of hole: the forms that depend on sizes alone, and those that depend on values.
    forms: Mapping[str, tuple[tuple[str, ...], tuple[str, ...]]]
    elementwise: tuple[str, ...]
    vectors: tuple[str, ...]
    matrices: tuple[str, ...]


@dataclass
class Scope:
    random: Random
    grammar: Grammar
    statements: Sequence[Statement]
    by_value: bool  # whether array values may decide sizes, indices and branches
    is_terse: bool = False  # whether expressions are kept to one operation
    variables: list[Variable] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    depth: int = 0
    in_loop: bool = False
    # How many of the variables belong to enclosing functions, and whether those can be written.
    outer: int = 0
    writes_outer: bool = True
    # Gives a return statement of the function at hand.
    returns: Statement | None = None

    def choose(self, options: Sequence[T]) -> T:
        require(options)
        return self.random.choice(options)

    def one_in(self, count: int) -> bool:
        return not self.random.randrange(count)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self.numbers)}"

    def declare(self, type: str, role: Role = Role.OWNER, indexes: str = "") -> Variable:
        prefix = {SCALAR: "s", INT: "i", RAGGED: "r"}.get(type, "v")
        self.variables.append(Variable(self.name(prefix), type, role, indexes))
        return self.variables[-1]

    def readable(self, *types: str) -> Variable:
        """More often a recent one, so that statements form chains."""
        found = [each for each in self.variables if each.type in types]
        return self.choose(found + found[-2:] + found[-1:])

    def writable(self, *types: str) -> Variable:
        candidates = self.variables[0 if self.writes_outer else self.outer :]
        return self.choose(
            [
                each
                for each in candidates
                if each.type in types and (self.writes_outer or each.role is Role.OWNER)
            ]
        )

    def rebindable(self, role: Role = Role.OWNER) -> list[Variable]:
        return [each for each in self.variables[self.outer :] if each.role is role]

    def nested(self, *, is_loop: bool = False) -> "Scope":
        """What is declared in it is not seen afterwards."""
        return replace(
            self,
            variables=list(self.variables),
            depth=self.depth + 1,
            in_loop=self.in_loop or is_loop,
        )

    def function(self, returns: Statement | None = None) -> "Scope":
        return replace(self.nested(), in_loop=False, outer=len(self.variables), returns=returns)


def suite(header: str, *blocks: str) -> str:
    return f"{header}:\n" + indent("\n".join(filter(None, blocks)) or "pass")
