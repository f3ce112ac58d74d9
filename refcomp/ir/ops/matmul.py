"""The matrix product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.ir.graph import Op
from refcomp.ir.ops.elementwise import broadcast
from refcomp.ir.types import DType, Type, widened


@dataclass(frozen=True)
class Matmul(Op):
    """`[..., m, k] @ [..., k, n]`, rounded to `dtype`. 16-bit floats are summed in float32."""

    dtype: DType

    def infer(self, *operands: Type) -> Type:
        a, b = operands
        assert a.dtype == b.dtype and a.shape[-1] == b.shape[-2]
        return Type(self.dtype, (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def evaluate(self, *operands: Any) -> Any:
        a, b = (operand.astype(widened(operand.dtype), copy=False) for operand in operands)
        return np.matmul(a, b).astype(self.dtype, copy=False)

    def spell(self, *operands: str) -> str:
        return f"matmul({', '.join(operands)})"
