"""Attention and its gradient, as ops that never store the scores. See `dense_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from refcomp.ir.graph import Graph, Node, Op, Value
from refcomp.ir.ops.control import Opaque
from refcomp.ir.types import INT64, DType, Type, widened
from refcomp.shapes.affine import Shape, Size

T = TypeVar("T")

# Positions among a mod's outputs. For each tap, a gradient and its indices follow.
SCORE, KEEP, SCORE_GRADIENT = range(3)


@dataclass(frozen=True)
class Lookup(Op):
    """In a mod: the element of the op's capture of this number, at indices that are in range."""

    number: int
    dtype: DType

    def infer(self, *operands: Type) -> Type:
        return Type(self.dtype, ())


@dataclass(frozen=True)
class Number(Op):
    """In a mod: one of the op's `numbers`."""

    number: int

    def infer(self, *operands: Type) -> Type:
        return Type(INT64, ())


@dataclass(frozen=True, eq=False)
class Mod:
    """A graph of scalars, from `(score, b, h, q, kv)` to the new score and whether it is kept.

    That of a gradient also takes the new score's gradient, and gives the old one's. Each of its
    `taps` is the number of a capture, to an element of which it adds.
    """

    graph: Graph
    taps: tuple[int, ...] = ()

    def nodes_for(self, outputs: Sequence[Value]) -> list[Node]:
        needed, found = set(outputs), []
        for node in reversed(self.graph.nodes):
            if node.result in needed:
                needed.update(node.operands)
                found.append(node)
        return found[::-1]

    @property
    def changes_scores(self) -> bool:
        return self.graph.outputs[SCORE] is not self.graph.inputs[0]

    def tapped(self, ranks: Sequence[int]) -> list[tuple[int, Value, list[Value]]]:
        """Each tap with its gradient and its indices, given the captures' ranks."""
        rest = iter(self.graph.outputs[SCORE_GRADIENT + 1 :])
        return [(k, next(rest), [next(rest) for _ in range(ranks[k])]) for k in self.taps]


class Parts(NamedTuple, Generic[T]):
    """The operands by name.

    `runs` are the tables of a block mask: by rows of blocks, and by columns. In each,
    `[b, h, block, is_partial]` is a count, and then where each run of such blocks starts and stops.
    With `pages`, k and v have pages for their first axis, and each page is one block.
    """

    q: T
    k: T
    v: T
    runs: Sequence[T]
    pages: T | None
    captures: Sequence[T]
    rest: Sequence[T]  # for a gradient: the lse, the rows' `sum(out * g) - g_lse`, and g


@dataclass(frozen=True, eq=False)
class Attention(Opaque):
    """Gives `(out, lse, lost)`. With `splits`, each row has those for each share of the keys.

    `lost` is what rounding took from the lse. In a row that is masked by -1e9, that is all of the
    logarithm of the sum.
    """

    mod: Mod
    numbers: tuple[Size, ...]
    captures: int
    scale: float  # positive
    dtype: DType
    block: int = 0  # without a block mask
    is_paged: bool = False
    keeps_nan: bool = False  # whether a row with nothing in it gives NaN, and not zeros
    splits: int = 1

    def parts(self, operands: Sequence[T]) -> Parts[T]:
        first = 3 + 2 * bool(self.block) + self.is_paged
        q, k, v = operands[:3]
        pages = operands[first - 1] if self.is_paged else None
        captures, rest = operands[first : first + self.captures], operands[first + self.captures :]
        return Parts(q, k, v, operands[3 : 3 + 2 * bool(self.block)], pages, captures, rest)

    def key_count(self, shapes: Parts[Shape]) -> Size:
        return shapes.k[2] if shapes.pages is None else shapes.pages[1] * self.block

    def result_types(self, operands: Sequence[Value]) -> list[Type]:
        q, _, v = operands[:3]
        rows = q.shape[:3] + (self.splits,) * (self.splits > 1)
        return [Type(self.dtype, (*rows, v.shape[3])), *[Type(widened(q.dtype), rows)] * 2]

    def assert_fits(self, operands: Sequence[Value], results: Sequence[Value]) -> None:
        q, k, v = operands[:3]
        assert q.dtype == k.dtype == v.dtype and len(q.shape) == len(k.shape) == len(v.shape) == 4
        wanted = [(x.dtype, x.shape) for x in self.result_types(operands)]
        assert wanted == [(x.dtype, x.shape) for x in results]

    def evaluate(self, *operands: Any) -> list[Any]:
        from refcomp.ir.dense_attention import evaluate

        return evaluate(self, operands)

    def spell(self, *operands: str) -> str:
        flags = {"block": self.block, "splits": self.splits * (self.splits > 1)}
        settings = [f"scale={self.scale:.6g}", *(f"{k}={x}" for k, x in flags.items() if x)]
        return f"{self.name}({', '.join([*operands, *settings])})"


@dataclass(frozen=True, eq=False)
class AttentionGradient(Attention):
    """Gives the gradients of q, k and v, and then those of the captures that have taps."""

    sum_dtype: DType | None = None  # of the latter

    @property
    def name(self) -> str:
        return "attention_gradient"

    @property
    def wanted(self) -> list[int]:
        return sorted(set(self.mod.taps))

    def result_types(self, operands: Sequence[Value]) -> list[Type]:
        assert self.sum_dtype
        captures = self.parts(operands).captures
        own = [Type(self.dtype, x.shape) for x in operands[:3]]
        return own + [Type(self.sum_dtype, captures[k].shape) for k in self.wanted]
