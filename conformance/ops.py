"""An entry of the table, and how it becomes one function that covers all its dtypes."""

import enum
import functools
import itertools
import textwrap
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformance import operands as data
from conformance import plain
from conformance.dtypes import DTYPES, FULL_FLOATS, Array, DType, is_float, wider
from conformance.judge import (
    Call,
    Engine,
    Function,
    Observation,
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
    """`code` is statements separated by "; " and then the result, in operands `x`, `y` and `z`.

    Code of several lines is a function's body as it stands, and has a `name`.
    """

    code: str
    operands: data.Operands
    tolerance: Tolerance = EXACT
    dtypes: tuple[DType, ...] = DTYPES
    quick: tuple[DType, ...] = ()  # the dtypes of a quick run, if not all
    name: str = ""
    expected: str = ""  # code for the right result, if `conformance.plain` cannot run `code`
    symbolic: bool = False  # compiled with dynamic=True, and called again with other sizes
    needs_axis: bool = False  # means nothing for a 0-d array, not even an error of NumPy's

    @property
    def label(self) -> str:
        return self.name or self.code


class Depth(enum.Enum):
    QUICK = "quick"  # the op's `quick` dtypes, and of those that raise alike only the first
    FULL = "full"  # every dtype and every layout
    EXHAUSTIVE = "exhaustive"  # every dtype in every layout


@dataclass(frozen=True)
class Case:
    dtype: DType
    layout: Callable[[Array], Array]
    values: tuple[Array, ...]
    reference: Function  # gives the right result, with no compiler in it

    @functools.cached_property
    def trial(self) -> Observation:
        return observe(self.reference, self.arguments())

    def arguments(self) -> tuple[Array, ...]:
        return tuple(self.layout(array) for array in self.values)

    def cropped(self, resize: Callable[[int], int]) -> "Case":
        def crop(array: Array) -> Array:
            return array[tuple(slice(resize(n)) for n in array.shape)] if array.ndim else array

        return replace(self, values=tuple(map(crop, self.values)))

    def __str__(self) -> str:
        return f"{self.dtype} {self.layout.__name__}"


def check(op: Op, engine: Engine, *, resizes: bool = False) -> Verdict:
    """One verdict on a quick run. With `resizes`, the op is called again with other sizes."""
    return check_cases(op, cases_of(op, Depth.QUICK), engine, resizes)


def check_cases(op: Op, cases: Sequence[Case], engine: Engine, resizes: bool = False) -> Verdict:
    batches = _batches(cases)
    for resize in RESIZINGS if resizes or op.symbolic else ():
        batches += _batches(_few([case.cropped(resize) for case in cases]))
    calls = [_call(op, batch) for batch in batches]
    function = functions(op.code, len(cases[0].values))["each_case"]
    verdict = judge(function, calls, engine, lambda batch: [cases[0].reference(*x) for x in batch])
    if verdict.is_allowed:
        return verdict
    return Verdict(verdict.outcome, f"{verdict.detail}\n{_legend(batches)}")


def cases_of(op: Op, depth: Depth) -> list[Case]:
    """The same on every run, and in the order of the dtypes."""
    seed = zlib.crc32(op.code.encode())
    random = np.random.default_rng(seed)
    dtypes = (op.quick or op.dtypes) if depth is Depth.QUICK else op.dtypes
    pairings = _pairings(dtypes, seed)
    if depth is Depth.FULL:  # an op with few dtypes has not met every layout yet
        met = {layout for _, layout in pairings}
        pairings += [(dtypes[0], layout) for layout in LAYOUTS if layout not in met]
    if depth is Depth.EXHAUSTIVE:
        pairings = list(itertools.product(dtypes, LAYOUTS + DEGENERATE_LAYOUTS))
    if op.needs_axis:
        pairings = [pair for pair in pairings if pair[1] is not data.zero_dimensional]
    with quiet():
        drawn = [op.operands(random, dtype) for dtype, _ in pairings]
    module = functions(op.expected or op.code, len(drawn[0]))
    module["rc"] = plain
    cases = [Case(*pairing, values, module["op"]) for pairing, values in zip(pairings, drawn)]
    cases = _few(cases) if depth is Depth.QUICK else cases
    return sorted(cases, key=lambda case: dtypes.index(case.dtype))


def _pairings(dtypes: tuple[DType, ...], seed: int) -> list[tuple[DType, Callable[[Array], Array]]]:
    """Which dtype meets which layout varies by op, to keep the kernels few."""
    common = [dtype for dtype in dtypes if dtype in FULL_FLOATS]
    # Vector code for the common floats runs on contiguous data, so that pairing is always made.
    pairings = [(dtype, LAYOUTS[0]) for dtype in common]
    others = [dtype for dtype in dtypes if dtype not in common] + common[-1:]
    pairings += [(dtype, LAYOUTS[(seed + i) % len(LAYOUTS)]) for i, dtype in enumerate(others)]
    for i, layout in enumerate(DEGENERATE_LAYOUTS):
        pairings.append((dtypes[(seed + i) % len(dtypes)], layout))
    return list(dict.fromkeys(pairings))


def _few(cases: Sequence[Case]) -> list[Case]:
    """The cases that return, and one for each kind of exception."""
    kept: dict[object, Case] = {}
    for number, case in enumerate(cases):
        error = case.trial.error
        kept.setdefault(public_type(error) if error else number, case)
    return list(kept.values())


def _batches(cases: Sequence[Case]) -> list[list[Case]]:
    """All the cases that return go in one call, as compiling is what takes the time."""
    returning: list[Case] = []
    raising: list[Case] = []
    for case in cases:
        (raising if case.trial.error else returning).append(case)
    # An exception ends a call, so each needs a call of its own.
    return [batch for batch in (returning, *([case] for case in raising)) if batch]


def functions(code: str, arity: int) -> dict[str, Any]:
    """A module with `op`, for one case, and `each_case`, for a list of them."""
    *statements, result = code.split("; ")
    body = code if "\n" in code else "\n".join([*statements, f"return {result}"])
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    imports = IMPORTS + "import scipy.special\n" * ("scipy." in code)
    imports += "from conformance.table_ranks import sharded\n" * ("sharded(" in code)
    return load(
        f"{imports}import refcomp as rc\n\n\ndef op({', '.join('xyz'[:arity])}):\n{body}\n\n\n"
        "def each_case(cases):\n    return [op(*operands) for operands in cases]\n"
    )


def _call(op: Op, cases: list[Case]) -> Call:
    precise = [_precise(case) for case in cases] if op.tolerance.ulps else None
    return Call(
        arguments=lambda: [[case.arguments() for case in cases]],
        tolerance=op.tolerance,
        buffer_tolerance=Tolerance(signed_zeros=op.tolerance.signed_zeros),
        precise=precise,
    )


def _precise(case: Case) -> Any:
    """The result in a higher precision, from operands first rounded as NumPy rounds them."""
    first = next(iter(leaves(case.trial.result).values()))
    dtype = np.asarray(first).dtype
    if not is_float(dtype):
        return None
    with quiet():
        return case.reference(*(x.astype(dtype).astype(wider(dtype)) for x in case.arguments()))


def _legend(batches: list[list[Case]]) -> str:
    return "; ".join(
        f"call {number}: " + ", ".join(f"[{i}] {case}" for i, case in enumerate(batch))
        for number, batch in enumerate(batches, start=1)
    )
