"""The language that a back end of the kit spells: scalars, loads, stores and counted loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from refcomp.ir.ops.elementwise import COMPARISONS
from refcomp.ir.types import DType

# Every back end has these. Their two operands are of one dtype, and integers wrap. The operands of
# `floor_divide` are integers that C's `/` can take, and a shift's count is within the width.
OPERATORS = frozenset(
    [np.add, np.subtract, np.multiply, np.divide, np.floor_divide, *COMPARISONS]
    + [np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift]
)


@dataclass(frozen=True)
class Variable:
    name: str  # unique in its function, and a keyword in no language
    dtype: DType
    is_pointer: bool = False  # to elements of `dtype`


@dataclass(frozen=True)
class Number:
    value: int | float  # finite; a bool is 0 or 1
    dtype: DType


@dataclass(frozen=True)
class Load:
    pointer: Variable
    index: Expression  # an int64 that counts elements, and can be negative
    dtype: DType


@dataclass(frozen=True)
class Call:
    function: str  # NumPy's name for one of `OPERATORS`, or for a declared function
    operands: tuple[Expression, ...]
    dtype: DType


@dataclass(frozen=True)
class Select:
    condition: Expression
    if_true: Expression
    if_false: Expression
    dtype: DType


@dataclass(frozen=True)
class Cast:
    """As in C. It is never to bool, and a float that does not fit may give any integer."""

    operand: Expression
    dtype: DType


@dataclass(frozen=True)
class Bitcast:
    operand: Expression
    dtype: DType


Expression: TypeAlias = Variable | Number | Load | Call | Select | Cast | Bitcast


@dataclass(frozen=True)
class Let:
    """Declares a variable, to the end of its block."""

    variable: Variable
    value: Expression


@dataclass(frozen=True)
class Set:
    variable: Variable
    value: Expression


@dataclass(frozen=True)
class Store:
    pointer: Variable
    index: Expression
    value: Expression


@dataclass(frozen=True)
class For:
    """`for index in range(count): body`"""

    index: Variable
    count: Expression
    body: tuple[Statement, ...]
    is_parallel: bool = False  # the turns may run in any order, or at once


@dataclass(frozen=True)
class Comment:
    text: str  # the user's line, safe in a comment that runs to the end of the line


Statement: TypeAlias = Let | Set | Store | For | Comment


@dataclass(frozen=True)
class Function:
    """One kernel. Two of its pointers may reach the same memory."""

    name: str
    parameters: tuple[Variable, ...]
    body: tuple[Statement, ...]
