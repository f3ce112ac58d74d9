"""The emitter kit: all that a new back end imports. docs/emitters.md is its manual.

A back end spells the small language of `code`, and loads the result. The kit does the rest.
"""

from refcomp.errors import RefcompError, UnsupportedError
from refcomp.ir.types import DType
from refcomp.kit.backend import Backend
from refcomp.kit.code import (
    Bitcast,
    Call,
    Cast,
    Comment,
    Expression,
    For,
    Function,
    Let,
    Load,
    Number,
    Select,
    Set,
    Statement,
    Store,
    Variable,
)
from refcomp.runtime.executor import Machine, Routine

__all__ = [
    "Backend",
    "Bitcast",
    "Call",
    "Cast",
    "Comment",
    "DType",
    "Expression",
    "For",
    "Function",
    "Let",
    "Load",
    "Machine",
    "Number",
    "RefcompError",
    "Routine",
    "Select",
    "Set",
    "Statement",
    "Store",
    "UnsupportedError",
    "Variable",
]
