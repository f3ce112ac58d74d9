"""Primitives that do something rather than give something. Their order is kept."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.errors import Location
from refcomp.ir.graph import Op
from refcomp.ir.ops.indexing import assert_assignable, indexed_shape, write_at
from refcomp.ir.types import BOOL, INT64, Type


class Effect(Op):
    @property
    def has_effect(self) -> bool:
        return True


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
    """`check(holds, *details)`: unless `holds`, raise `error` with the details in its message.

    The details are scalars, and the first is an int64.
    """

    error: type[Exception]
    message: str

    def infer(self, *operands: Type) -> None:
        assert [v.dtype for v in operands[:2]] == [BOOL, INT64]
        assert not any(v.shape for v in operands)

    def evaluate(self, *operands: Any) -> None:
        if not operands[0]:
            raise self.exception(int(operands[1]), *(x[()] for x in operands[2:]))

    def exception(self, detail: int, *more: Any) -> Exception:
        return self.error(self.message.format(detail, *more))

    def spell(self, *operands: str) -> str:
        return f"check({', '.join(operands)}, {self.error.__name__})"


@dataclass(frozen=True, eq=False)
class Raise(Effect):
    """An exception that tracing met. The writes before it still happen, as they do in NumPy.

    If it is made from run-time scalars, those are the operands, and `make` takes them.
    """

    error: BaseException
    make: Callable[..., BaseException] | None = None

    def infer(self, *operands: Type) -> None:
        assert not any(v.shape for v in operands)

    def evaluate(self, *operands: Any) -> None:
        raise self.exception(0, *(x[()] for x in operands))

    def exception(self, detail: int, *more: Any) -> BaseException:
        return self.make(*more) if self.make else bare_copy(self.error)

    def spell(self, *operands: str) -> str:
        return f"raise {type(self.error).__name__}({', '.join(operands)})".removesuffix("()")


def bare_copy(error: BaseException) -> BaseException:
    """The exception without the frames and notes that it has gathered, which hold on to arrays."""
    cls = type(error)
    fresh = cls.__new__(cls)
    members = (item for base in cls.__mro__[:-2] for item in vars(base).items())
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    for name in ["args", *vars(error), *slots]:
        is_set = hasattr(error, name) and (
            getattr(error, name) is not None or not hasattr(fresh, name)
        )
        if is_set and name not in ("__notes__", "obj"):
            object.__setattr__(fresh, name, getattr(error, name))
    if error.__cause__:
        fresh.__cause__ = bare_copy(error.__cause__)
    return fresh


def noted(error: BaseException, location: Location) -> BaseException:
    """The error with the user's line attached, since no frame of theirs is on the stack."""
    error.add_note(location.describe())
    return error
