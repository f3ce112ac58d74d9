"""How far a right program may be from the oracle.

The oracle runs again with each liberty that a back end has taken at random.
Where the results then scatter, the program itself is that uncertain. Elsewhere nothing is allowed.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.types import (
    FLOAT64,
    Array,
    DType,
    is_bfloat16,
    is_complex,
    is_float,
    is_half,
    is_inexact,
    part_of,
    widened,
)
from refcomp.verify.oracle import Walk

# Runs are added only while an element is unexplained, so a right call takes two or three.
MAX_RUNS = 48
_SCALES = (
    1,
    1 / 8,
    1 / 4,
    1 / 2,
    1,
    1,
)  # each for four runs: near a pole, a small move matters most
MARGIN = 1.5  # on each side of the runs' range, as a share of its width
FUNCTION_ULPS = 5  # the 4 that are documented, and one for NumPy's own error
LONGEST_CHAIN = 1024  # of additions in a row: kernels and BLAS add in blocks below this
TF32_EPSILON = 2.0**-10
MAX_GAP_BYTES = 2**28  # a long loop would otherwise keep an array for each turn

_ROUNDING = "add subtract multiply divide sqrt square reciprocal".split()
_POLE_AT_ZERO = "divide reciprocal power float_power log log2 log10".split()
_EXTREMA = "maximum minimum fmax fmin".split()
_EXACT = """negative positive absolute fabs sign copysign conjugate floor ceil trunc rint fmod
    remainder floor_divide divmod modf frexp ldexp nextafter spacing heaviside""".split()
_EXACT_IN_PARTS = ["add", "subtract", "negative", "positive", "conjugate", "rint", *_EXTREMA]


def epsilon(dtype: DType) -> float:
    return 2.0**-7 if is_bfloat16(dtype) else float(np.finfo(dtype).eps)


def _ulp(x: Array) -> Any:
    """One or two units in the last place."""
    tiny = 2.0**-133 if is_bfloat16(x.dtype) else float(np.finfo(x.dtype).smallest_subnormal)
    return np.maximum(abs(x.astype(FLOAT64)) * epsilon(x.dtype), tiny)


def _special_point(op: Any, operands: list[Array]) -> tuple[int, Any] | None:
    """An operand's position, and a value of it whose result is unlike those on either side."""
    if not (operands and is_float(operands[0].dtype)):
        return None
    if op.name in ("equal", "not_equal"):
        return 1, operands[0]
    if op.name in ("arctanh", "log1p"):
        return 0, np.sign(operands[0]) if op.name == "arctanh" else -1
    if op.name in _POLE_AT_ZERO or (isinstance(op, ops.Cast) and op.dtype == bool):
        return int(op.name == "divide"), 0
    return None


class Undisturbed(Walk):
    """Notes how far each operand was from its op's special point, each time."""

    def __init__(self) -> None:
        super().__init__()
        self.gaps: dict[Node, list[Array]] = defaultdict(list)
        self._room = MAX_GAP_BYTES

    def evaluate(self, node: Node, op: Any, operands: list[Array]) -> list[Any]:
        if self._room > 0 and (special := _special_point(op, operands)):
            self.gaps[node].append(operands[special[0]] - special[1])
            self._room -= self.gaps[node][-1].nbytes
        return super().evaluate(node, op, operands)


class Disturbed(Walk):
    """`like_numpy` also allows for NumPy's sums: one term after another, and in 16 bits."""

    def __init__(self, seed: int, plain: Undisturbed, like_numpy: bool, allow_tf32: bool) -> None:
        super().__init__()
        self.seed, self.plain, self.random = seed, plain, np.random.default_rng(seed)
        self.like_numpy, self.allow_tf32 = like_numpy, allow_tf32
        self.inexact: set[Value] = set()
        self.has_choices = False
        self._gaps = {node: iter(gaps) for node, gaps in plain.gaps.items()}
        self._halves: dict[Value, DType] = {}  # what each was widened from
        # The first runs lean all ops alike.
        self._signs: dict[Node, int] = defaultdict(
            lambda: self.random.choice([-1, 1]) if seed > 15 else 1
        )

    def enter(self, node: Node, graph: Graph, inputs: list[Any]) -> list[Array]:
        if not self.inexact.isdisjoint([*node.operands, *graph.outputs]):
            self.inexact.update(graph.inputs)
        outputs = super().enter(node, graph, inputs)
        if not self.inexact.isdisjoint([*node.operands, *graph.outputs]):
            self.inexact.update(node.results)
        # Disturbed, an iteration may never reach its tolerance.
        is_endless = isinstance(node.op, ops.Loop) and node.op.stop is None
        if is_endless and self.turns[node] > 2 * self.plain.turns[node] + 16:
            outputs[0] = np.array(False)
        return outputs

    def evaluate(self, node: Node, op: Any, operands: list[Array]) -> list[Any]:
        if op.name in ("signbit", "copysign") and (nan := operands[-1] != operands[-1]).any():
            operands = [*operands[:-1], self._either_sign(operands[-1], nan)]
        operands = self._snapped(node, op, operands)
        results = super().evaluate(node, op, operands)
        if isinstance(op, ops.Control) or not node.results:
            return results
        if not self.inexact.isdisjoint(node.operands):
            self.inexact.add(node.result)
        if isinstance(op, ops.Cast) and is_half(operands[0].dtype):
            self._halves[node.result] = operands[0].dtype
        return [self._disturbed(node, op, operands, np.asarray(results[0]))]

    def _disturbed(self, node: Node, op: Any, operands: list[Array], result: Array) -> Array:
        if isinstance(op, ops.Empty):
            return self._undefined(result, True)
        is_cast = isinstance(op, ops.Cast) and is_float(operands[0].dtype)
        if is_cast and result.dtype.kind in "iu":
            return self._undefined(result, np.trunc(operands[0].astype(FLOAT64)) != result)
        if any(is_complex(x.dtype) for x in (result, *operands)):
            return self._disturbed_complex(node, op, operands, result)
        if not (is_float(result.dtype) and result.size):
            return result
        combine = getattr(op, "combine", getattr(op, "ufunc", None))
        if isinstance(combine, np.ufunc) and combine.__name__ in _EXTREMA:
            is_tie = operands[0] == operands[1] if isinstance(op, ops.Ufunc) else True
            return self._either_sign(result, (result == 0) & is_tie)
        if op.name in _ROUNDING or (is_cast and result.itemsize < operands[0].itemsize):
            # These are exact, but of another operand they may round the other way.
            is_open = node.result in self.inexact
            return self._moved(None, result, _ulp(result) * (result != 0)) if is_open else result
        match op:
            case ops.Ufunc() | ops.Erf() if op.name not in _EXACT:
                error = FUNCTION_ULPS * _ulp(result)
            case ops.SquaredDeviations():
                error = self._deviations_error(op, operands[0], result)
            case ops.AssociativeScan():
                error = _scan_error(op, operands, result)
            case ops.Matmul() | ops.Reduce() | ops.Accumulate() | ops.Scatter(combine=np.ufunc()):
                error = self._sum_error(op, operands, result, self._halves.get(node.operands[0]))
            case _:
                return result
        self.inexact.add(node.result)
        return self._moved(node, result, error)

    def _disturbed_complex(self, node: Node, op: Any, given: list[Array], result: Array) -> Array:
        """The error of each part is a share of the whole number's length."""
        if not (is_inexact(result.dtype) and result.size):
            return result
        lengths, real = [abs(x) if is_complex(x.dtype) else x for x in given], part_of(result.dtype)
        error = 2 * FUNCTION_ULPS * _ulp(abs(result))
        if op.name in ("power", "float_power"):
            error = error * (1 + abs(given[1]) * (1 + abs(np.log(given[0]))))
        elif isinstance(op, ops.AssociativeScan) or getattr(op, "combine", None) is np.multiply:
            error = error * math.sqrt(min(given[0].size, LONGEST_CHAIN))
        elif isinstance(op, ops.Matmul) or getattr(op, "combine", None) is np.add:
            op = replace(op, dtype=real) if isinstance(op, ops.Matmul) else op
            error = 2 * self._sum_error(op, lengths, op.evaluate(*lengths), None)
        elif op.name in _EXACT_IN_PARTS or not isinstance(op, ops.Ufunc | ops.Cast):
            if op.name not in ("add", "subtract") or node.result not in self.inexact:
                return result
        elif isinstance(op, ops.Cast) and node.result not in self.inexact:
            return result
        self.inexact.add(node.result)
        moved = result.copy()
        for part in (moved.real, moved.imag) if is_complex(result.dtype) else (moved,):
            part[...] = self._moved(None, part, error)
        return moved

    def _sum_error(self, op: Any, given: list[Array], result: Array, half: DType | None) -> Any:
        """For a sum or a product of many terms, in any order that is as good as NumPy's."""

        def of(change: Callable[[Array], Array], op: Any = op) -> Any:
            operands = [change(x.astype(FLOAT64)) if is_float(x.dtype) else x for x in given]
            return np.matmul(*operands) if isinstance(op, ops.Matmul) else op.evaluate(*operands)

        is_matmul, dtype = isinstance(op, ops.Matmul), widened(given[0].dtype)
        count = given[0].shape[-1] if is_matmul else of(np.ones_like, replace(op, combine=np.add))
        size = of(abs) * (1 if is_matmul or op.combine is np.add else np.sqrt(count))
        if dtype == FLOAT64:  # the worst case, which is still small
            return (count > 1) * (count * size * epsilon(dtype) / 2 + _ulp(result))
        precise, chain = of(np.asarray), np.minimum(count, LONGEST_CHAIN)
        error = _ulp(result) + 2 * abs(result.astype(FLOAT64) - precise)
        if is_matmul and self.allow_tf32:
            error += 2 * TF32_EPSILON * size
        if self.like_numpy:
            chain = count
            if isinstance(op, ops.Reduce | ops.Accumulate) and given[0].size:
                dtype = half or dtype
                error += 2 * abs(_in_turn(op, given[0].astype(dtype)).astype(FLOAT64) - precise)
        error += epsilon(dtype) * (size + np.sqrt(chain) / 2 * abs(precise))
        return error * (is_matmul or count > 1)

    def _deviations_error(self, op: ops.SquaredDeviations, x: Array, result: Array) -> Any:
        total, count = ops.Reduce(np.add, op.axes), x.size // result.size
        deviations = x - x.mean(op.axes, FLOAT64, keepdims=True).astype(x.dtype) if count else x
        of_total = self._sum_error(total, [x], total.evaluate(x), None)
        of_squares = self._sum_error(total, [deviations * deviations], result, None)
        of_merging = epsilon(x.dtype) * abs(x.astype(FLOAT64) * deviations).sum(op.axes)
        return of_total**2 / max(count, 1) + of_squares + of_merging

    def _moved(self, node: Node | None, x: Array, error: Any) -> Array:
        """An op's errors may all lean one way, so in every other run they do."""
        self.has_choices = True
        share = self.random.uniform(-0.5, 0.5, x.shape)
        share = share + np.copysign(0.5, share)
        if node and self.seed % 2 == 0:
            share = abs(share) * (1 if self.seed % 4 else -1) * self._signs[node]
        if node:
            share = share * _SCALES[self.seed // 4 % len(_SCALES)]
        moved = x.astype(FLOAT64) + share * error
        return np.where(np.isnan(moved), x, moved.astype(x.dtype))

    def _snapped(self, node: Node, op: Any, operands: list[Array]) -> list[Array]:
        """Chance would step over a point, as in `tanh(x) == 1`, so what could reach it does."""
        gap = next(self._gaps[node], None) if node in self._gaps else None
        if gap is None or self.seed % 4 < 2 or not (special := _special_point(op, operands)):
            return operands
        x, point = operands[k := special[0]], special[1]
        if np.shape(x - point) == gap.shape:
            could_reach = (abs(x - point - gap) >= abs(gap)) & (gap != 0) & np.isfinite(gap)
            x = np.where(could_reach, point, x).astype(x.dtype)
        return [*operands[:k], x, *operands[k + 1 :]]

    def _either_sign(self, x: Array, where: Any) -> Array:
        self.has_choices |= bool(np.any(where))
        return np.where(where & (self.random.random(x.shape) < 0.5), -x, x)

    def _undefined(self, x: Array, where: Any) -> Array:
        self.has_choices |= bool(np.any(where))
        if is_inexact(x.dtype):
            ends: Any = -np.inf, np.inf, np.nan
        else:
            ends = (0, 1) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        noise = np.frombuffer(self.random.bytes(x.nbytes), x.dtype).reshape(x.shape)
        is_end = self.seed < len(ends) or x.dtype == bool
        return np.where(
            where, np.array(ends[self.seed % len(ends)], x.dtype) if is_end else noise, x
        )


def _in_turn(op: ops.Reduce | ops.Accumulate, x: Array) -> Any:
    if isinstance(op, ops.Accumulate):
        return op.evaluate(x)
    terms = np.moveaxis(x, op.axes, range(len(op.axes)))
    return op.combine.accumulate(terms.reshape(-1, *terms.shape[len(op.axes) :]), 0, x.dtype)[-1]


def _scan_error(op: ops.AssociativeScan, operands: list[Array], result: Array) -> Any:
    wide = [x.astype(FLOAT64).astype(np.longdouble) if is_float(x.dtype) else x for x in operands]
    precise, turn = op.evaluate(*wide), (op.axis,) * op.reverse
    largest = np.flip(np.fmax.accumulate(np.flip(abs(precise), turn), op.axis), turn)
    drift = FUNCTION_ULPS + math.sqrt(min(result.shape[op.axis], LONGEST_CHAIN))
    error = 2 * abs(result.astype(FLOAT64) - precise) + drift * epsilon(result.dtype) * largest
    return error.astype(FLOAT64)


def same(a: Array, b: Array) -> Array:
    """For each element, whether it is the same number. Zeros have signs, and NaN has none."""
    if is_complex(a.dtype):
        return np.asarray(same(a.real, b.real) & same(a.imag, b.imag))
    if not is_float(a.dtype):
        return np.asarray(a == b)
    bits = f"u{a.itemsize}"
    return np.asarray((a.view(bits) == b.view(bits)) | ((a != a) & (b != b)))


def _numbers(x: Array) -> Array:
    """As float64, with the parts along a new first axis."""
    return np.array([x.real, x.imag] if is_complex(x.dtype) else [x], FLOAT64)


class Spread:
    """What `run(walk)` gives, which is arrays and texts by any keys, over many disturbed walks."""

    def __init__(
        self, run: Callable[[Walk], Mapping[Any, Any]], like_numpy: bool, allow_tf32: bool
    ) -> None:
        self._run, self._plain, self._settings = run, Undisturbed(), (like_numpy, allow_tf32)
        self.centre, self._runs = run(self._plain), 0
        # For each element: the least, the greatest, any NaN, and any change of sign.
        self._ranges: dict[Any, tuple[Any, ...]] = {}
        self._unsettled: set[Any] = set()  # a text or a shape that differs between runs

    def outliers(self, key: Any, found: Any, among: Any = True) -> Any:
        """A mask of the elements `among` those of `found` that no run explains."""
        while True:
            among = among & ~self._explained(key, found)
            if not np.any(among) or self._runs == MAX_RUNS:
                return among
            self._add_run()

    def _explained(self, key: Any, found: Any) -> Any:
        centre: Any = self.centre.get(key)
        if key in self._unsettled or form(found) != form(centre):
            return np.bool_(key in self._unsettled)
        if not isinstance(found, np.ndarray):
            return np.True_
        if key not in self._ranges:
            return same(found, centre)
        (low, high, has_nan, has_signs), x = self._ranges[key], _numbers(found)
        margin = MARGIN * (high - low)
        is_inside = (high > low) & ((low - margin <= x) & (x <= high + margin) | np.isinf(margin))
        is_zero = (x == 0) & (low == 0) & (high == 0) & has_signs
        is_same = same(x, _numbers(centre)) if is_complex(found.dtype) else False
        return same(found, centre) | (is_same | is_inside | np.isnan(x) & has_nan | is_zero).all(0)

    def _add_run(self) -> None:
        walk = Disturbed(self._runs, self._plain, *self._settings)
        try:
            drawn = self._run(walk)
        except Exception:  # a check of the program's, which the disturbance has made fail
            drawn = {}
        self._runs = self._runs + 1 if walk.has_choices else MAX_RUNS
        for key, x in drawn.items():  # a run that raises says nothing of the results
            centre = self.centre.get(key)
            if form(x) != form(centre):
                self._unsettled.add(key)
            elif isinstance(x, np.ndarray) and isinstance(centre, np.ndarray):
                x, centre = _numbers(x), _numbers(centre)
                low, high, nan, signs = self._ranges.get(key, (centre, centre, False, False))
                signs = signs | (np.signbit(x) != np.signbit(centre))
                self._ranges[key] = np.fmin(low, x), np.fmax(high, x), nan | np.isnan(x), signs


def form(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else str(x)
