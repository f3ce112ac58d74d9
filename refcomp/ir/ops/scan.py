"""A running combination along an axis, by a function of the user's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refcomp.ir.graph import Graph, Op
from refcomp.ir.types import Type


@dataclass(frozen=True)
class AssociativeScan(Op):
    """Leaf `output` of `y[0] = x[0]`, `y[t] = combine(y[t - 1], x[t])`, which may be regrouped.

    The operands are the leaves of `x`, all of one shape. `combine` takes the earlier leaves and
    then the later ones, as scalars, and holds only constants and pointwise ops.
    """

    combine: Graph
    axis: int
    reverse: bool
    output: int

    @property
    def name(self) -> str:
        return "associative_scan"

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.combine,)

    def with_subgraphs(self, *subgraphs: Graph) -> AssociativeScan:
        return replace(self, combine=subgraphs[0])

    def infer(self, *operands: Type) -> Type:
        dtypes = [operand.dtype for operand in operands]
        assert [x.dtype for x in self.combine.inputs + self.combine.outputs] == dtypes * 3
        assert len({operand.shape for operand in operands}) == 1
        return Type(dtypes[self.output], operands[0].shape)

    def evaluate(self, *operands: Any) -> Any:
        results = [np.array(operand) for operand in operands]
        lines = [np.moveaxis(x, self.axis, 0)[:: -1 if self.reverse else 1] for x in results]
        for t in range(1, len(lines[0])):
            known = dict(zip(self.combine.inputs, (x[k, ...] for k in (t - 1, t) for x in lines)))
            for node in self.combine.nodes:
                known[node.result] = np.asarray(node.op.evaluate(*map(known.get, node.operands)))
            for line, new in zip(lines, [np.array(known[x]) for x in self.combine.outputs]):
                line[t] = new
        return results[self.output]

    def spell(self, *operands: str) -> str:
        direction = ", reverse" * self.reverse
        return f"{self.name}({', '.join(operands)}, axis={self.axis}{direction})[{self.output}]"
