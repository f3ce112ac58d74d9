"""The state of an associative scan: how it starts, and takes in the elements of one turn."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from emitters.c.code import Code
from emitters.c.spelling import CNamer, Spelling, literal
from refcomp.ir.types import DType
from refcomp.schedule.loops import Apply, Const, Expr, Leaf, Recurrence, walk


class Scan:
    """One state for recurrences that differ only in their output.

    If `shares_axis`, the lanes hold neighbouring elements. They are scanned among themselves by
    doubling, which does not wait for the state, and then all take in the state at once.
    """

    def __init__(
        self,
        members: Sequence[Recurrence],
        spelling: Spelling,
        shares_axis: bool,
        code: Code,
        namer: CNamer,
    ) -> None:
        self.members, self.spelling, self.shares_axis = members, spelling, shares_axis
        self.code, self.namer, self.steps = code, namer, members[0].steps
        self.dtypes = [operand.dtype for operand in members[0].operands]
        self.state: dict[int, str] = {}
        for k in _carried(self.steps, (member.output for member in members)):
            self.state[k] = namer.fresh("so_far")
            code.line(f"{spelling.type(self.dtypes[k])} {self.state[k]} = {{0}};")

    def take(self, element: Sequence[str], position: str) -> None:
        """Afterwards `state` holds the results for this turn."""
        later = dict(enumerate(element))
        if self.shares_axis:
            later = self._scanned_among_lanes(later)
        with self.code.block(f"if (RC_UNLIKELY({position} == 0))"):
            self._set(later)
        with self.code.block("else"):
            earlier = self.state
            if self.shares_axis:
                earlier = self._shuffled(earlier, str(self.spelling.count - 1))
            self._set(self._combined(earlier, later))

    def _set(self, values: dict[int, str]) -> None:
        for k, name in self.state.items():
            self.code.line(f"{name} = {values[k]};")

    def _declare(self, dtype: DType, text: str, hint: str = "") -> str:
        name = self.namer.fresh(hint)
        self.code.line(f"const {self.spelling.type(dtype)} {name} = {text};")
        return name

    def _shuffled(self, parts: dict[int, str], source: str) -> dict[int, str]:
        return {
            k: self._declare(
                self.dtypes[k], self.spelling.shuffle(self.dtypes[k], name, source), "earlier"
            )
            for k, name in parts.items()
        }

    def _scanned_among_lanes(self, element: dict[int, str]) -> dict[int, str]:
        spelling, dtypes = self.spelling, self.dtypes
        parts = {k: self._declare(dtypes[k], text, "part") for k, text in element.items()}
        for level in range(spelling.count.bit_length() - 1):
            # The upper half of each group of lanes takes in the last lane of the lower half.
            half = 1 << level
            earlier = self._shuffled(parts, f"(lane & -{2 * half}) + {half - 1}")
            combined = self._combined(earlier, parts)
            bits = f"i{spelling.mask_bits}"
            is_upper = spelling.gather(bits, f"lane & {half} ? -1 : 0")
            parts = {
                k: self._declare(
                    dtypes[k], spelling.select(dtypes[k], is_upper, combined[k], name), "part"
                )
                for k, name in parts.items()
            }
        return parts

    def _combined(self, earlier: dict[int, str], later: dict[int, str]) -> dict[int, str]:
        """The parts that `earlier` has."""
        names: dict[Expr, str] = {}
        for expr in walk(self.steps[k] for k in earlier):
            if isinstance(expr, Leaf):  # a copy, since the state is about to change
                name = (later if expr.is_later else earlier)[expr.position]
                is_state = name in self.state.values()
                names[expr] = self._declare(expr.dtype, name, "earlier") if is_state else name
            elif isinstance(expr, Const):
                names[expr] = self.spelling.splat(literal(expr.value), expr.dtype)
            else:
                assert isinstance(expr, Apply)
                values = [names[operand] for operand in expr.operands]
                values = self.spelling.without_traps(expr.op, expr.dtype, values)
                text = self.spelling.apply(expr.op, [x.dtype for x in expr.operands], values)
                names[expr] = self._declare(expr.dtype, text)
        return {k: names[self.steps[k]] for k in earlier}


def _carried(steps: Sequence[Expr], wanted: Iterable[int]) -> list[int]:
    """The parts that the wanted ones depend on. Another could sink into slow denormal numbers."""
    found = set(wanted)
    while True:
        leaves = (x for x in walk(steps[k] for k in found) if isinstance(x, Leaf))
        if (needed := {leaf.position for leaf in leaves if not leaf.is_later}) <= found:
            return sorted(found)
        found |= needed
