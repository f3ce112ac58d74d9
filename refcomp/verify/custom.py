"""`rc.check_op`: tests what has been declared about a custom op against its body."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import numpy as np

from refcomp.custom import CustomOp
from refcomp.errors import RefcompError, VerificationError
from refcomp.ir.types import is_complex, is_inexact, part_of
from refcomp.runtime.compiled import compile
from refcomp.runtime.transforms import vjp, vmap
from refcomp.trees import tree_leaves, tree_map

_EXAMPLES = 3


def check(op: CustomOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not isinstance(op, CustomOp):
        raise RefcompError("rc.check_op takes a custom op.", "Decorate it with rc.custom_op.")
    args = op.definition.bound(args, kwargs)[0]
    _check_declarations(op, args)
    if op.definition.vjp:
        _check_gradient(op, args)
    if op.definition.vmap:
        _check_batching(op, args)


def _numbers(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if isinstance(x, np.ndarray | np.generic | float | int)]


def _floats(tree: Any) -> list[Any]:
    arrays = (x for x in tree_leaves(tree) if isinstance(x, np.ndarray | np.generic))
    return [x for x in arrays if is_inexact(x.dtype)]


def _epsilon(*arrays: Any) -> float:
    """bfloat16 is not known to np.finfo."""
    return max([0.0, *(float(np.spacing(part_of(x.dtype).type(1))) for x in _floats(arrays))])


def _agree(found: Any, expected: Any, tolerance: float) -> bool:
    pairs = zip(_numbers(found), _numbers(expected), strict=True)
    for x, y in (map(np.asarray, pair) for pair in pairs):
        if x.shape != y.shape:
            return False
        if not is_inexact(y.dtype):
            if (x != y).any():
                return False
            continue
        x, y = x.astype(complex), y.astype(complex)
        scale = np.abs(y[np.isfinite(y)]).max(initial=0)
        if not np.allclose(x, y, tolerance, tolerance * scale, equal_nan=True):
            return False
    return True


def _fails(op: CustomOp, problem: str, advice: str) -> VerificationError:
    return VerificationError(f"The op {op.definition.name} {problem}.", advice)


def _check_declarations(op: CustomOp, args: tuple[Any, ...]) -> None:
    """A compiled call checks the shapes, the writes and the sharing of memory by itself."""
    plain, compiled = copy.deepcopy(args), copy.deepcopy(args)
    expected = op(*plain)
    found = compile(lambda *given: op(*given), backend="numpy")(*compiled)
    for x, before, is_declared in zip(plain, args, op.definition.bound(args, {})[1]):
        if not is_declared and not _agree(x, before, 0):
            raise _fails(op, "writes to an argument that it does not declare", "Use `mutates`.")
    if not op.definition.is_effectful and not _agree((found, compiled), (expected, plain), 0):
        raise _fails(op, "gives other values when it is called again", "Declare effectful=True.")


def _check_gradient(op: CustomOp, args: tuple[Any, ...]) -> None:
    """Against central differences, along one random direction for each array."""
    random = np.random.default_rng(0)

    def noise(x: Any) -> Any:
        re, im = random.standard_normal((2, *np.shape(x)))
        return np.asarray(re + 1j * im if is_complex(x.dtype) else re).astype(x.dtype)[()]

    for number, x in enumerate(_floats(args)):

        def with_other(other: Any, x: Any = x) -> list[Any]:
            return _floats(op(*tree_map(lambda leaf: other if leaf is x else leaf, args)))

        weights, direction = list(map(noise, with_other(x))), noise(x)
        found = _dot(_gradient(op, args, x, weights), direction)
        epsilon = _epsilon(x, *weights)
        step = epsilon ** (1 / 3) * (float(np.abs(x).mean()) or 1 if np.size(x) else 1)
        up, down = (with_other((x + h * direction).astype(x.dtype)) for h in (step, -step))
        changes = [(a.astype(complex) - b.astype(complex)) / (2 * step) for a, b in zip(up, down)]
        expected = sum(map(_dot, changes, weights))
        scale = sum(_dot(change, change.conj()) for change in changes) ** 0.5
        if not abs(found - expected) <= epsilon ** (1 / 3) * max(scale, abs(expected)) * 4:
            raise _fails(
                op,
                f"has a gradient rule that gives {found:.6g} along a direction of its float array "
                f"{number}, where differences give {expected:.6g}",
                "Correct the rule. Near a kink or a jump, try other arguments.",
            )


def _dot(x: Any, y: Any) -> float:
    return float(np.sum(np.asarray(x, complex) * np.asarray(y, complex)).real)


def _gradient(op: CustomOp, args: tuple[Any, ...], x: Any, weights: list[Any]) -> Any:
    def pulled(x: Any, args: Any, weights: Any) -> Any:
        def call(formal: Any) -> Any:
            return _floats(op(*tree_map(lambda leaf: formal if leaf is x else leaf, args)))

        return vjp(call, x)[1](weights)[0]

    return compile(pulled, backend="numpy")(x, args, weights)


def _check_batching(op: CustomOp, args: tuple[Any, ...]) -> None:
    """Against a loop, with each array batched by itself and then with all of them."""
    places = [k for k, x in enumerate(args) if isinstance(x, np.ndarray | np.generic)]
    for chosen in itertools.chain(([k] for k in places), [places] * (len(places) > 1)):
        examples = [
            [_varied(x, turn) if k in chosen else x for k, x in enumerate(args)]
            for turn in range(_EXAMPLES)
        ]
        expected = [op(*copy.deepcopy(each)) for each in examples]
        axes = tuple(0 if k in chosen else None for k in range(len(args)))
        batch = [
            np.stack(column) if k in chosen else column[0]
            for k, column in enumerate(zip(*examples))
        ]
        found = compile(vmap(op, in_axes=axes), backend="numpy")(*batch)
        stacked = [np.stack(column) for column in zip(*map(_numbers, expected))]
        if not _agree(found, stacked, _epsilon(*stacked) ** 0.5):
            raise _fails(
                op,
                f"has a batching rule that differs from a loop for in_axes={axes}",
                "Correct the rule.",
            )


def _varied(x: Any, turn: int) -> Any:
    """Another example, with elements of the same sign and kind, which the op should accept."""
    return (x * (1 - turn / 8)).astype(x.dtype) if is_inexact(x.dtype) else np.roll(x, turn)[()]
