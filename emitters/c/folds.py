"""The accumulators of reductions: how each starts, takes in a value, and ends."""

from __future__ import annotations

import numpy as np

from emitters.c.code import Code
from emitters.c.sizes import most_turns
from emitters.c.spelling import CNamer, Spelling, literal
from emitters.c.toolchain import vector_bytes
from refcomp.ir import ops
from refcomp.ir.ops.reductions import identity
from refcomp.ir.types import BOOL, INT8, INT32, INT64, DType, short_name
from refcomp.schedule.loops import Apply, ArgFold, Expr, Fold

# A loop is cut into blocks of this many turns, each with an accumulator of its own. The CPU then
# overlaps neighbouring blocks, and a sum gets the shape of NumPy's pairwise one.
BLOCK_TURNS = 16
PLAIN_TURNS = BLOCK_TURNS**2  # a longer sum also gathers what adding up its blocks rounds away


class Accumulator:
    """`spelling` is for vectors if each lane has its own result, or if lanes share the axis."""

    position_dtype: DType | None = None  # for one that needs to be told where each value is

    def __init__(
        self, fold: Fold, spelling: Spelling, code: Code, namer: CNamer, turns: int
    ) -> None:
        self.fold, self.spelling, self.code, self.namer = fold, spelling, code, namer
        self.dtype = fold.operand.dtype
        self.start = spelling.splat(literal(identity(fold.combine, self.dtype)), self.dtype)
        self.total = self.current = self.declare("total", self.start)
        is_long_sum = fold.combine is np.add and self.dtype.kind == "f" and turns > PLAIN_TURNS
        self.lost = self.declare("lost", self.start) if is_long_sum else None

    def declare(self, hint: str, value: str) -> str:
        name = self.namer.fresh(hint)
        self.code.line(f"{self.spelling.type(self.dtype)} {name} = {value};")
        return name

    def combined(self, a: str, b: str) -> str:
        return self.spelling.ufunc(self.fold.combine, self.dtype, a, b)

    def begin_block(self) -> None:
        self.current = self.declare("part", self.start)

    def take(self, value: str, position: str) -> None:
        self.code.line(f"{self.current} = {self.combined(self.current, value)};")

    @property
    def fuses(self) -> bool:
        """A sum over int8 weights waits for arithmetic and not for memory, so FMA pays."""
        product, width = self.fold.operand, self.spelling.count * self.dtype.itemsize
        is_product = isinstance(product, Apply) and product.op == ops.Ufunc(np.multiply)
        is_sum = self.fold.combine is np.add and self.dtype.kind == "f" and width <= vector_bytes()
        return is_sum and is_product and any(_is_cast_from(INT8, x) for x in product.inputs)

    def take_product(self, a: str, b: str) -> None:
        total = self.spelling.call("multiply_add", short_name(self.dtype), a, b, self.current)
        self.code.line(f"{self.current} = {total};")

    def end_block(self) -> None:
        part, total, self.current = self.current, self.total, self.total
        if self.lost:
            self.code.line(f"{self.lost} += {total} - ({total} + {part}) + {part};")
        self.take(part, "")

    def is_settled(self, across_lanes: bool) -> str | None:
        """For `any` and `all`: the condition under which no further value can change the result.

        Bools are reduced as integers.
        """
        combine, spelling = self.fold.combine, self.spelling
        if combine not in (np.bitwise_or, np.bitwise_and) or not _is_cast_from(
            BOOL, self.fold.operand
        ):
            return None
        decided, undecided = (np.not_equal, np.equal)[:: 1 if combine is np.bitwise_or else -1]
        zero = spelling.splat("0", self.dtype)
        if not spelling.lanes:
            return spelling.ufunc(decided, self.dtype, self.total, zero)
        mask = spelling.ufunc(decided if across_lanes else undecided, self.dtype, self.total, zero)
        return "!" * (not across_lanes) + spelling.call("any", f"i{spelling.mask_bits}", mask)

    def add_lost(self) -> None:
        spelling = self.spelling
        if self.lost:  # an infinite total has lost NaN
            is_number = spelling.ufunc(
                np.equal, self.dtype, f"{self.lost} - {self.lost}", self.start
            )
            self.code.line(
                f"{self.total} += {spelling.select(self.dtype, is_number, self.lost, self.start)};"
            )

    def result(self, across_lanes: bool) -> str:
        spelling, total = self.spelling, self.total
        if not across_lanes:
            return total
        for distance in _halvings(spelling.count):
            self.take(spelling.gather(short_name(self.dtype), f"{total}[lane ^ {distance}]"), "")
        return f"{total}[0]"


class PositionAccumulator(Accumulator):
    """Keeps the best value so far, and where it was."""

    position_dtype: DType

    def __init__(
        self, fold: Fold, spelling: Spelling, code: Code, namer: CNamer, turns: int
    ) -> None:
        super().__init__(fold, spelling, code, namer, turns)
        is_short = most_turns(fold.axes[0]) < 2**31 and self.dtype.itemsize < 8
        self.position_dtype = INT32 if is_short else INT64
        self.place = namer.fresh("place")
        zero = spelling.splat("0", self.position_dtype)
        code.line(f"{spelling.type(self.position_dtype)} {self.place} = {zero};")

    def begin_block(self) -> None:
        pass

    def end_block(self) -> None:
        pass

    def _beats(self, spelling: Spelling, a: str, b: str) -> str:
        """A NaN beats any number, and nothing beats a NaN."""
        no_better = np.less_equal if self.fold.combine is np.maximum else np.greater_equal
        better = spelling.ufunc(np.invert, BOOL, f"({spelling.ufunc(no_better, self.dtype, a, b)})")
        if self.dtype.kind != "f":
            return better
        return f"{better} & ({spelling.ufunc(np.equal, self.dtype, b, b)})"

    def take(self, value: str, position: str) -> None:
        spelling, wins = self.spelling, self.namer.fresh("wins")
        self.code.line(
            f"{spelling.type(BOOL)} {wins} = {self._beats(spelling, value, self.total)};"
        )
        self.code.line(f"{self.total} = {spelling.select(self.dtype, wins, value, self.total)};")
        self.code.line(
            f"{self.place} = {spelling.select(self.position_dtype, wins, position, self.place)};"
        )

    def result(self, across_lanes: bool) -> str:
        if not across_lanes:
            return self.spelling.cast(self.place, self.position_dtype, INT64)
        scalar, best = Spelling(self.spelling.needs), self.namer.fresh("best")
        this, other = f"{self.total}[lane]", f"{self.total}[{best}]"
        is_earlier = (
            f"!({self._beats(scalar, other, this)}) && {self.place}[lane] < {self.place}[{best}]"
        )
        self.code.line(f"int {best} = 0;")
        with self.code.block(f"for (int lane = 1; lane < {self.spelling.count}; lane++)"):
            self.code.line(
                f"if (({self._beats(scalar, this, other)}) || ({is_earlier})) {best} = lane;"
            )
        return f"{self.place}[{best}]"


def accumulator(
    fold: Fold, spelling: Spelling, code: Code, namer: CNamer, turns: int
) -> Accumulator:
    cls = PositionAccumulator if isinstance(fold, ArgFold) else Accumulator
    return cls(fold, spelling, code, namer, turns)


def _is_cast_from(dtype: DType, expr: Expr) -> bool:
    is_cast = isinstance(expr, Apply) and isinstance(expr.op, ops.Cast)
    return is_cast and expr.inputs[0].dtype == dtype


def _halvings(count: int) -> list[int]:
    return [count >> k for k in range(1, count.bit_length())]
