"""The shape environment: the variables of one compilation, and what is known about them.

There are three ways to ask. `known` only proves. `decide` may also add a guard, if the answer
follows from the arguments. `ensure` looks for a guard that makes a run-time check needless.
"""

from __future__ import annotations

import contextlib
import operator
import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from refcomp.names import identifier
from refcomp.shapes import algebra
from refcomp.shapes.affine import (
    GREATEST,
    LEAST,
    Affine,
    Size,
    Variable,
    bounds,
    coefficient_of,
    constant_part,
    hint,
    is_backed,
    terms,
    variables,
)
from refcomp.shapes.proofs import is_nonnegative

MAX_SIZE = 2**48  # elements in an array: more than any address space holds

COMPARE = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


@dataclass(frozen=True)
class Relation:
    left: Size
    sign: str  # a key of COMPARE
    right: Size

    def __invert__(self) -> Relation:
        return Relation(self.left, _OPPOSITE[self.sign], self.right)

    @property
    def slack(self) -> list[Size]:
        """Expressions that are all `>= 0` exactly if this holds. `!=` has none."""
        gap = self.left - self.right
        by_sign = {"<": [-gap - 1], "<=": [-gap], ">": [gap - 1], ">=": [gap], "==": [gap, -gap]}
        return by_sign.get(self.sign, [])

    @property
    def held(self) -> bool | None:
        """Whether it was so in the traced call."""
        gap = hint(self.left - self.right)
        return None if gap is None else bool(COMPARE[self.sign](gap, 0))

    def tidied(self) -> Relation:
        """The same with nothing on both sides, and a variable on the left."""
        gap = self.left - self.right
        right = sum((Affine.of(a) * -c for a, c in terms(gap) if c < 0), -constant_part(gap))
        if gap + right == 0:
            mirrored = self.sign.translate(str.maketrans("<>", "><"))
            return Relation(right + constant_part(gap), mirrored, constant_part(gap))
        return Relation(gap + right, self.sign, right)


@dataclass
class Facts:
    nonnegative: list[Size] = field(default_factory=list)
    nonzero: list[Size] = field(default_factory=list)

    def add(self, relation: Relation) -> None:
        self.nonnegative += [size for size in relation.slack if not isinstance(size, int)]
        if relation.sign == "!=":
            self.nonzero += [relation.left - relation.right, relation.right - relation.left]

    def extend(self, other: Facts) -> None:
        self.nonnegative += other.nonnegative
        self.nonzero += other.nonzero


class ShapeEnvironment:
    def __init__(self, on_guard: Callable[[Relation], None] = lambda _: None) -> None:
        self.backed: list[Variable] = []
        self.guarded: list[Relation] = []  # the conditions that tracing met
        self.on_guard = on_guard
        # Guards hold everywhere. What is checked holds from there to the end of its block.
        self._facts = [Facts(), Facts()]
        self.names: list[str] = []  # of the unbacked variables

    def new_backed(self, origin: str, value: int, low: Size, high: Size) -> Variable:
        """If `low` is symbolic, it must be positive."""
        least = low if isinstance(low, int) else 1
        self.backed.append(Variable(f"s{len(self.backed)}", low, high, value, origin, least))
        return self.backed[-1]

    def new_unbacked(self, low: Size = LEAST, high: Size = GREATEST, name: str = "") -> Variable:
        """u0, u1 and so on, unless the user has a name for it."""
        name = identifier(name) if name else ""
        if not name or name in self.names or re.fullmatch(r"[su]\d+", name):
            stem = f"{name}_" if name else "u"
            name = f"{stem}{sum(each.rstrip(string.digits) == stem for each in self.names)}"
        self.names.append(name)
        return Variable(name, low, high)

    @contextlib.contextmanager
    def scope(self, facts: Facts) -> Iterator[None]:
        """What is assumed inside goes into `facts`, and is forgotten afterwards."""
        self._facts.append(facts)
        try:
            yield
        finally:
            self._facts.pop()

    @property
    def facts(self) -> Facts:
        """Those of the innermost scope."""
        return self._facts[-1]

    def assume(self, relation: Relation, everywhere: bool = False) -> None:
        if relation.sign == "!=":  # at the end of a range, it moves that end
            for weak, strict in ((">=", ">"), ("<=", "<")):
                if self.proves(Relation(relation.left, weak, relation.right)):
                    relation = Relation(relation.left, strict, relation.right)
                    break
        self._facts[0 if everywhere else -1].add(relation)

    def proves(self, relation: Relation) -> bool:
        gap = relation.left - relation.right
        if isinstance(gap, int):
            return bool(COMPARE[relation.sign](gap, 0))
        if relation.held is False:
            return False
        if relation.sign != "!=":
            return all(map(self._is_nonnegative, relation.slack))
        if any(gap in facts.nonzero for facts in self._facts):
            return True
        odd = (gap % abs(c) for _, c in gap.terms)  # 2 * n + 1 is never 0
        return any(isinstance(rest, int) and rest for rest in odd) or any(
            map(self._is_nonnegative, (gap - 1, -gap - 1))
        )

    def _is_nonnegative(self, size: Size) -> bool:
        return is_nonnegative(size, [f for facts in self._facts for f in facts.nonnegative])

    def known(self, relation: Relation) -> bool | None:
        return True if self.proves(relation) else False if self.proves(~relation) else None

    def decide(self, relation: Relation) -> bool | None:
        """None only if the answer depends on the data."""
        if (answer := self.known(relation)) is None and (answer := relation.held) is not None:
            self._guard(relation if answer else ~relation)
        return answer

    def _guard(self, relation: Relation) -> None:
        scoped, self._facts = self._facts, self._facts[:1]  # a guard holds outside the block too
        try:
            if not self._follows_from_factors(relation):
                self.guarded.append(relation)
                self.on_guard(relation.tidied())
            self.assume(relation)
        finally:
            self._facts = scoped

    def _follows_from_factors(self, relation: Relation) -> bool:
        """`n * n - 2 * n * m + m * m >= 0` needs no guard."""
        if len(relation.slack) != 1 or algebra.is_linear(size := relation.slack[0]):
            return False
        if sum(not algebra.is_linear(Affine.of(atom)) for atom, _ in terms(size)) < 2:
            return False
        odd = [factor for factor, power in algebra.factorised(size) if power % 2]
        negative = [factor for factor in odd if not self._is_nonnegative(factor)]
        return len(negative) % 2 == 0 and all(self._is_nonnegative(-f) for f in negative)

    def ensure(self, relation: Relation) -> bool:
        """Whether it is sure to hold, perhaps by a guard on the whole range of a loop's index."""
        if (answer := self.decide(relation)) is not None or len(relation.slack) != 1:
            return bool(answer)
        enough = Relation(_at_worst(relation.slack[0]), ">=", 0)
        return bool(enough.held and self.decide(enough))

    def specialise(self, size: Size) -> int | None:
        """The number that `size` is from now on; None if it depends on the data."""
        if (value := hint(size)) is not None:
            self.decide(Relation(size, "==", value))
        return value

    def range_of(self, size: Size) -> tuple[int, int]:
        """Its bounds, of which the lower is raised to 0 where the facts allow."""
        low, high = bounds(size)
        return 0 if low < 0 and self._is_nonnegative(size) else max(low, LEAST), min(high, GREATEST)


def _at_worst(size: Size) -> Size:
    """A lower bound, without the unbacked variables as far as their ranges allow."""
    while not is_backed(size):
        newest = max((v for v in variables(size) if v.hint is None), key=lambda v: v.serial)
        low, high = bounds(slope := coefficient_of(size, newest))
        rest = size - slope * Affine.of(newest)
        if low < 0 < high or newest in variables(rest, slope):
            break
        size = rest + slope * (newest.low if low >= 0 else newest.high)
    return size
