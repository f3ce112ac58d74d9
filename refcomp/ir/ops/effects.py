"""Primitives that do something rather than give something. Their order is kept."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.errors import Location
from refcomp.ir.graph import Op
from refcomp.ir.ops.indexing import assert_assignable, indexed_shape, write_at
from refcomp.ir.types import BOOL, INT64, Type


class Effect(Op):
    has_effect = True


@dataclass(frozen=True)
class Write(Effect):
    """`target[...] = value`, seen by every view of the target. Functionalization removes it."""

    def infer(self, *operands: Type) -> None:
        assert_assignable(operands[1], operands[0])

    def evaluate(self, *operands: Any) -> None:
        operands[0][...] = np.array(operands[1])


@dataclass(frozen=True)
class WriteAt(Effect):
    """`target[indices] = values`, or `combine.at`. Functionalization removes it."""

    combine: np.ufunc | None

    def infer(self, *operands: Type) -> None:
        target, values = operands[:2]
        assert_assignable(values, Type(target.dtype, indexed_shape(target, operands[2:])))

    def evaluate(self, *operands: Any) -> None:
        write_at(operands[0], operands[1], operands[2:], self.combine)

    def spell(self, *operands: str) -> str:
        how = f", {self.combine.__name__}" if self.combine else ""
        return f"write_at({', '.join(operands)}{how})"


@dataclass(frozen=True)
class Commit(Effect):
    """`commit(input, value)`: the caller's array now holds `value`. The input is not read again."""

    def infer(self, *operands: Type) -> None:
        target, value = operands
        assert (target.dtype, target.shape) == (value.dtype, value.shape)

    def evaluate(self, *operands: Any) -> None:
        operands[0][...] = operands[1]


@dataclass(frozen=True)
class Check(Effect):
    """`check(holds, detail)`: unless `holds`, raise `error`, with `detail` put in the message."""

    error: type[Exception]
    message: str

    def infer(self, *operands: Type) -> None:
        assert [(v.dtype, v.shape) for v in operands] == [(BOOL, ()), (INT64, ())]

    def evaluate(self, *operands: Any) -> None:
        if not operands[0]:
            raise self.exception(int(operands[1]))

    def exception(self, detail: int) -> Exception:
        return self.error(self.message.format(detail))

    def spell(self, *operands: str) -> str:
        return f"check({', '.join(operands)}, {self.error.__name__})"


@dataclass(frozen=True, eq=False)
class Raise(Effect):
    """An exception that tracing met. The writes before it still happen, as they do in NumPy."""

    error: Exception

    def infer(self, *operands: Type) -> None:
        assert not operands

    def evaluate(self, *operands: Any) -> None:
        raise self.exception(0)

    def exception(self, detail: int) -> Exception:
        """A new object for each call: an exception gathers a traceback and notes as it goes."""
        original = self.error
        fresh = type(original).__new__(type(original))
        fresh.args = original.args
        slots = [n for cls in type(original).__mro__ for n in vars(cls).get("__slots__", ())]
        for name in [*vars(original), *slots]:
            if name != "__notes__" and hasattr(original, name):
                object.__setattr__(fresh, name, getattr(original, name))
        return fresh

    def spell(self, *operands: str) -> str:
        return f"raise {type(self.error).__name__}"


def noted(error: Exception, location: Location) -> Exception:
    """The error with the user's line attached, since no frame of theirs is on the stack."""
    error.add_note(location.describe())
    return error
