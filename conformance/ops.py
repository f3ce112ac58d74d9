"""An entry of the table, and how it becomes one function that covers all its dtypes."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance import operands as data
from conformance.dtypes import DTYPES, FULL_FLOATS, Array, DType, is_float, wider
from conformance.judge import (
    Call,
    Engine,
    Function,
    Verdict,
    judge,
    leaves,
    observe,
    public_type,
    quiet,
)
from conformance.source import IMPORTS, load
from conformance.tolerance import EXACT, Tolerance

# These keep every element, so one of them can stand in for contiguous data at no loss.
LAYOUTS = (data.contiguous, data.fortran, data.backwards, data.stepped)
DEGENERATE_LAYOUTS = (data.broadcast, data.empty, data.zero_dimensional)
# What each size becomes in later calls: it shrinks a little, then all are equal, then all are 1.
RESIZINGS: tuple[Callable[[int], int], ...] = (
    lambda size: size - 3 if size > 8 else size,
    lambda size: size - 1 if size > 2 else size,
    lambda size: min(size, 4),
    lambda size: min(size, 1),
)


@dataclass(frozen=True)
class Op:
    """`code` is statements separated by "; " and then the result, in operands `x`, `y` and `z`."""

    code: str
    operands: data.Operands
    tolerance: Tolerance = EXACT
    dtypes: tuple[DType, ...] = DTYPES


@dataclass(frozen=True)
class Case:
    dtype: DType
    layout: Callable[[Array], Array]
    values: tuple[Array, ...]

    def arguments(self) -> tuple[Array, ...]:
        return tuple(self.layout(array) for array in self.values)

    def cropped(self, resize: Callable[[int], int]) -> "Case":
        def crop(array: Array) -> Array:
            return array[tuple(slice(resize(n)) for n in array.shape)] if array.ndim else array

        return replace(self, values=tuple(map(crop, self.values)))

    def __str__(self) -> str:
        return f"{self.dtype} {self.layout.__name__}"


def check(op: Op, engine: Engine, *, resizes: bool = False) -> Verdict:
    """With `resizes`, the compiled function is called again with other sizes."""
    cases = list(_cases(op))
    namespace = load(_source(op, arity=len(cases[0].values)))
    batches = _batches(namespace["op"], cases)
    for resize in RESIZINGS if resizes else ():
        batches += _batches(namespace["op"], [case.cropped(resize) for case in cases])
    calls = [_call(op, namespace["op"], batch) for batch in batches]
    verdict = judge(namespace["each_case"], calls, engine)
    if verdict.passed:
        return verdict
    return Verdict(verdict.outcome, f"{verdict.detail}\n{_legend(batches)}")


def _batches(function: Function, cases: list[Case]) -> list[list[Case]]:
    """All the cases that return go in one call, as compiling is what takes the time."""
    returning: list[Case] = []
    raising: dict[type, Case] = {}
    for case in cases:
        if error := observe(function, case.arguments()).error:
            raising.setdefault(public_type(error), case)
        else:
            returning.append(case)
    # An exception ends a call, so each kind needs a call of its own.
    return [returning, *([case] for case in raising.values())]


def _cases(op: Op) -> Iterator[Case]:
    """Every dtype and every layout. Which meets which varies by op, to keep the kernels few."""
    seed = zlib.crc32(op.code.encode())
    random = np.random.default_rng(seed)
    common = [dtype for dtype in op.dtypes if dtype in FULL_FLOATS]
    # Vector code for the common floats runs on contiguous data, so that pairing is always made.
    pairings = [(dtype, LAYOUTS[0]) for dtype in common]
    others = [dtype for dtype in op.dtypes if dtype not in common] + common[-1:]
    pairings += [(dtype, LAYOUTS[(seed + i) % len(LAYOUTS)]) for i, dtype in enumerate(others)]
    for i, layout in enumerate(DEGENERATE_LAYOUTS):
        pairings.append((op.dtypes[(seed + i) % len(op.dtypes)], layout))
    for dtype, pairing_layout in dict.fromkeys(pairings):
        with quiet():
            values = op.operands(random, dtype)
        yield Case(dtype, pairing_layout, values)


def _source(op: Op, arity: int) -> str:
    *statements, result = op.code.split("; ")
    parameters = ", ".join("xyz"[:arity])
    body = "".join(f"    {line}\n" for line in [*statements, f"return {result}"])
    return (
        f"{IMPORTS}\n\ndef op({parameters}):\n{body}\n\n"
        "def each_case(cases):\n    return [op(*operands) for operands in cases]\n"
    )


def _call(op: Op, function: Function, cases: list[Case]) -> Call:
    precise = [_precise(function, case) for case in cases] if op.tolerance.ulps else None
    return Call(
        arguments=lambda: [[case.arguments() for case in cases]],
        tolerance=op.tolerance,
        buffer_tolerance=Tolerance(signed_zeros=op.tolerance.signed_zeros),
        precise=precise,
    )


def _precise(function: Function, case: Case) -> Any:
    """The result in a higher precision, from operands first rounded as NumPy rounds them."""
    first = next(iter(leaves(observe(function, case.arguments()).result).values()))
    dtype = np.asarray(first).dtype
    if not is_float(dtype):
        return None
    with quiet():
        return function(*(array.astype(dtype).astype(wider(dtype)) for array in case.arguments()))


def _legend(batches: list[list[Case]]) -> str:
    return "; ".join(
        f"call {number}: " + ", ".join(f"[{i}] {case}" for i, case in enumerate(batch))
        for number, batch in enumerate(batches, start=1)
    )
