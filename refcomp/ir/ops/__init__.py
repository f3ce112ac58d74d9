"""The primitives, one file for each family. Each has its type rule and its oracle side by side."""

from refcomp.ir.ops.attention import Attention, AttentionGradient, Lookup, Number
from refcomp.ir.ops.calls import Call, Rethrow
from refcomp.ir.ops.collectives import Agreed, Collective, Reacquire, Release, Residence, Unshard
from refcomp.ir.ops.control import Bind, Cond, Control, Loop, Opaque
from refcomp.ir.ops.creation import Constant, Empty, Iota, SizeOf
from refcomp.ir.ops.effects import Check, Commit, Raise, Write, WriteAt
from refcomp.ir.ops.elementwise import (
    Bitcast,
    Cast,
    Complex,
    Copy,
    Erf,
    Hold,
    Imaginary,
    Pointwise,
    Select,
    Ufunc,
)
from refcomp.ir.ops.indexing import Gather, Nonzero, Scatter, Update, View
from refcomp.ir.ops.markers import Again, Checkpoint, Hook, OnGrad, RunHook, StopGradient
from refcomp.ir.ops.matmul import Matmul
from refcomp.ir.ops.reductions import Accumulate, ArgReduce, Reduce, SquaredDeviations
from refcomp.ir.ops.scan import AssociativeScan

__all__ = [
    "Accumulate",
    "AssociativeScan",
    "Attention",
    "AttentionGradient",
    "Lookup",
    "Number",
    "Opaque",
    "Bind",
    "Again",
    "Checkpoint",
    "Hook",
    "OnGrad",
    "RunHook",
    "StopGradient",
    "Cond",
    "Control",
    "Loop",
    "SizeOf",
    "ArgReduce",
    "Bitcast",
    "Call",
    "Cast",
    "Check",
    "Agreed",
    "Collective",
    "Reacquire",
    "Release",
    "Residence",
    "Unshard",
    "Commit",
    "Complex",
    "Constant",
    "Imaginary",
    "Copy",
    "Empty",
    "Erf",
    "Gather",
    "Hold",
    "Iota",
    "Matmul",
    "Nonzero",
    "Pointwise",
    "Raise",
    "Reduce",
    "Rethrow",
    "Scatter",
    "Select",
    "SquaredDeviations",
    "Ufunc",
    "Update",
    "View",
    "Write",
    "WriteAt",
]
