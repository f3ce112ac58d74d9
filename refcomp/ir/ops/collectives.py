"""Ops that all the ranks of a job run together.

Each has an effect, since another rank may need it where this one does not. So no pass drops one,
merges two or changes their order, whatever the rest of a rank's graph is like.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from refcomp.errors import Location
from refcomp.ir.graph import Node, Value
from refcomp.ir.ops.control import Control, Opaque
from refcomp.ir.ops.effects import Effect
from refcomp.ir.types import DType, Type, is_complex, part_of
from refcomp.shapes.affine import Shape, static
from refcomp.world import world
from refcomp.world.exchange import Exchange, Part, Pattern


@dataclass(frozen=True, eq=False)
class Collective(Opaque):
    """It has one result for each operand. The schedule makes a start and a wait of it."""

    pattern: Pattern
    label: str
    names: tuple[str, ...]
    shapes: tuple[Shape, ...]  # of the whole arrays
    root: int = 0
    is_root: bool = False
    # If so, every rank differentiates the same operands.
    is_of_parameters: bool = False

    @staticmethod
    def of_parameters(markers: Sequence[Unshard]) -> Collective:
        names, shapes = tuple(x.parameter for x in markers), tuple((x.size,) for x in markers)
        label = "a gather of parameters"
        return Collective(Pattern.ALL_GATHER, label, names, shapes, is_of_parameters=True)

    @property
    def gathers_parameters(self) -> bool:
        return self.is_of_parameters and self.pattern is Pattern.ALL_GATHER

    @property
    def name(self) -> str:
        return self.pattern.value

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def own_operands(self) -> int:
        return len(self.shapes)

    def assert_fits(self, operands: Sequence[Value], results: Sequence[Value]) -> None:
        for x, y, shape in zip(operands, results, self.shapes, strict=True):
            whole = y if self.pattern is Pattern.ALL_GATHER else x
            assert (x.dtype, x.shape[1:], whole.shape) == (y.dtype, y.shape[1:], shape)

    def exchange(self, dtypes: Sequence[DType], location: Location | None = None) -> Exchange:
        """Once its sizes are numbers."""
        parts = map(Part, self.names, dtypes, (tuple(static(shape)) for shape in self.shapes))
        return Exchange(self.pattern, self.label, tuple(parts), self.root, location)

    def evaluate(self, *operands: Any, location: Location | None = None) -> list[Any]:
        """A complex array travels as a real one with a last axis of 2, as in compiled code."""
        real = [x[..., None].view(part_of(x.dtype)) if is_complex(x.dtype) else x for x in operands]
        exchange = self.packed([x.dtype for x in operands]).exchange(
            [x.dtype for x in real], location
        )
        pairs = zip(operands, world().run(exchange, real))
        return [y.view(x.dtype)[..., 0] if is_complex(x.dtype) else y for x, y in pairs]

    def packed(self, dtypes: Sequence[DType]) -> Collective:
        shapes = ((*x, 2) if is_complex(dtype) else x for x, dtype in zip(self.shapes, dtypes))
        return Collective(**{**vars(self), "shapes": tuple(shapes)})

    def spell(self, *operands: str) -> str:
        root = [f"root={self.root}"] * (self.pattern is Pattern.BROADCAST)
        return f"{self.name}({', '.join([*operands, *root])})"


@dataclass(frozen=True, eq=False)
class Unshard(Opaque):
    """At each use of a sharded array: all its elements, flat. `passes.gathers` makes few of these
    into collectives, and lets the other uses read those."""

    parameter: str
    layer: str
    size: int

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def own_operands(self) -> int:
        return 1

    def evaluate(self, *operands: Any) -> list[Any]:
        return Collective.of_parameters([self]).evaluate(*operands)

    def spell(self, *operands: str) -> str:
        return f"unshard({operands[0]})"


# Two ranks may round differently, with other sizes or on other processors.
TOLERANCE = 1e-5
UNEQUAL = (
    "Rank {} computes or writes a sharded array with other values than rank 0, so its shares no "
    "longer make one array. For values of a rank's own, work on np.array(w)."
)


@dataclass(frozen=True)
class Agreed(Opaque):
    """At each piece of work on shards: every rank must do it, with equal operands.

    `passes.agreements` makes one check of many.
    """

    what: str
    count: int
    ranks: int

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def own_operands(self) -> int:
        return self.count

    def evaluate(self, *operands: Any) -> list[Any]:
        return []


class Residence(Effect):
    """A note for the gradient on where gathered parameters are at hand. It does nothing."""

    def infer(self, *operands: Type) -> None:
        pass

    def evaluate(self, *operands: Any) -> None:
        pass


@dataclass(frozen=True)
class Release(Residence):
    """`release(*gathered)`: the forward pass is done with the results of one gather."""


@dataclass(frozen=True)
class Reacquire(Residence):
    """`reacquire(*gathered, *again)`: from here on, the backward pass has the latter for the
    former. One without operands stands where the backward pass begins."""


def communicates(node: Node) -> bool:
    if not (isinstance(op := node.op, Control) and op.has_effect):
        return False
    inner = (each for graph in op.subgraphs for each in graph.nodes)
    return isinstance(op, Collective | Unshard | Agreed) or any(map(communicates, inner))
