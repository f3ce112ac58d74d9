"""Run-time numbers in the message of an exception: `raise ValueError(f"bad value {x[i]}")`.

While the exception is being made, such a number is formatted as a mark. The marks are replaced
when it is raised.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from refcomp.ir import ops
from refcomp.ir.graph import Value
from refcomp.ir.ops.effects import bare_copy
from refcomp.ir.types import Kind
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import HostScalar, Traced

_MARK = re.compile("\ue000([0-9]+)\ue001")  # from Unicode's area for private use
_NUMBERS = "_refcomp_numbers"


@dataclass(frozen=True)
class _Number:
    value: Value
    is_python: bool
    convert: Callable[[Any], Any]


@contextlib.contextmanager
def making_exception(recorder: Recorder) -> Iterator[list[Any]]:
    """Not inside `try`, where a handler could read the message."""
    before = recorder.deferred
    numbers: list[Any] = []
    recorder.deferred = None if recorder.uncatchable else numbers
    try:
        yield numbers
    finally:
        recorder.deferred = before


def mark(x: Any, convert: Callable[[Any], Any]) -> str | None:
    """What stands for `convert(x)`, if that can wait."""
    if not isinstance(x, Traced) or x.recorder.deferred is None or x.sizes:
        return None
    if x.is_known() and type(x) in (Traced, HostScalar):
        return None
    x.recorder.deferred.append(_Number(x.term.value, x.kind is Kind.PYTHON, convert))
    return f"\ue000{len(x.recorder.deferred) - 1}\ue001"


def with_numbers(error: Any, numbers: list[Any]) -> Any:
    if numbers and isinstance(error, BaseException):
        vars(error)[_NUMBERS] = numbers
    return error


def record_raise(recorder: Recorder, error: BaseException) -> None:
    numbers = vars(error).pop(_NUMBERS, [])
    error = bare_copy(error)
    make = functools.partial(_filled_in, error, numbers) if numbers else None
    recorder.add_effect(ops.Raise(error, make), *(number.value for number in numbers))


def _filled_in(template: BaseException, numbers: list[_Number], *given: Any) -> BaseException:
    values = [n.convert(x.item() if n.is_python else x) for n, x in zip(numbers, given)]

    def filled(x: Any) -> Any:
        if not isinstance(x, str):
            return x
        whole = _MARK.fullmatch(x)
        return values[int(whole[1])] if whole else _MARK.sub(lambda m: str(values[int(m[1])]), x)

    error = bare_copy(template)
    error.args = tuple(map(filled, error.args))
    vars(error).update({name: filled(x) for name, x in vars(error).items()})
    return error
