"""The matrix product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.ir.graph import Op
from refcomp.ir.ops.elementwise import broadcast
from refcomp.ir.types import INT8, DType, Type, widened


@dataclass(frozen=True)
class Matmul(Op):
    """`[..., m, k] @ [..., k, n]`, rounded to `dtype`. 16-bit floats are summed in float32.

    For a target that asks for it, the right operand may be int8.
    """

    dtype: DType

    def infer(self, *operands: Type) -> Type:
        a, b = operands
        assert b.dtype in (a.dtype, INT8) and a.shape[-1] == b.shape[-2]
        return Type(self.dtype, (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def evaluate(self, *operands: Any) -> Any:
        a, b = (x.astype(widened(operands[0].dtype), copy=False) for x in operands)
        return np.matmul(a, b).astype(self.dtype, copy=False)

    def spell(self, *operands: str) -> str:
        return f"matmul({', '.join(operands)})"
