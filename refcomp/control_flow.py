"""`cond`, the loops, the scans and `check`, as they run outside a compiled function.

These definitions are the meaning. Inside one, the tracer records the same as graph nodes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refcomp.errors import RefcompError
from refcomp.trees import is_sharded, tree_leaves, tree_map

Function = Callable[..., Any]


def cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()) -> Any:
    """`true_fn(*operands)` if `pred`, or else `false_fn(*operands)`."""
    return (true_fn if pred else false_fn)(*as_tuple(operands, "operands"))


def while_loop(cond_fn: Function, body_fn: Function, carry: Sequence[Any]) -> tuple[Any, ...]:
    """`while cond_fn(*carry): carry = body_fn(*carry)`, and then `carry`, which is a tuple."""
    carry = as_tuple(carry, "carry")
    while cond_fn(*carry):
        carry = next_carry(body_fn(*carry), carry)
    return carry


def fori_loop(lower: Any, upper: Any, body_fn: Function, carry: Sequence[Any]) -> tuple[Any, ...]:
    """`for i in range(lower, upper): carry = body_fn(i, *carry)`, and then `carry`, a tuple."""
    carry = as_tuple(carry, "carry")
    for i in range(lower, upper):
        carry = next_carry(body_fn(i, *carry), carry)
    return carry


def scan(fn: Function, init: Any, xs: Any) -> tuple[Any, Any]:
    """`carry, y = fn(carry, x)` for each `x` along the first axis of the tree `xs`.

    Gives the last carry, and the `y`s stacked. If `xs` is empty, `fn` is called once on zeros to
    learn their shapes.
    """
    xs = tree_map(_unless_none(np.asarray), xs)
    length, carry, ys = _length(xs, 0, "rc.scan"), init, []
    for t in range(length):
        carry, y = as_pair(fn(carry, tree_map(_unless_none(lambda x, t=t: x[t]), xs)))
        ys.append(_copied(y))
    if not length:
        zeros = tree_map(_unless_none(lambda x: np.zeros(x.shape[1:], x.dtype)[()]), xs)
        with np.errstate(all="ignore"):
            _, y = as_pair(fn(_copied(init), zeros))
        return init, tree_map(_unless_none(lambda x: np.asarray(x)[None][:0].copy()), y)
    return carry, _stacked(ys, 0)


def associative_scan(
    fn: Function, xs: Any, axis: int = 0, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    """`y[0] = x[0]` and `y[t] = fn(y[t - 1], x[t])` along `axis` of each array in the tree `xs`.

    `fn` must be associative, as compiled code regroups it. It is given trees without that axis.
    With `reverse`, the scan starts from the end. A "pointwise" `fn` works element by element, and
    becomes one kernel. A "generic" one may do anything, such as multiply matrices.
    """
    require_combine_mode(combine_mode)
    xs = tree_map(np.asarray, xs)
    if not (length := _length(xs, axis, "rc.associative_scan")):
        return tree_map(np.array, xs)
    order = range(length)[:: -1 if reverse else 1]
    elements = (tree_map(lambda x, t=t: np.take(x, t, axis), xs) for t in order)
    return _stacked(list(itertools.accumulate(elements, fn))[:: -1 if reverse else 1], axis)


def check(condition: Any, message: str = "") -> None:
    """Raise AssertionError unless `condition`. A compiled function relies on it from there on."""
    if not condition:
        raise AssertionError(message or CHECK_FAILED)


CHECK_FAILED = "rc.check failed"


def as_tuple(given: Any, what: str) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list):
        raise RefcompError(f"The {what} must be a tuple.", "For a single value, write (x,).")
    return given if isinstance(given, tuple) else tuple(given)


def next_carry(given: Any, before: tuple[Any, ...]) -> tuple[Any, ...]:
    carry = as_tuple(given, "carry that the body returns")
    if len(carry) != len(before):
        raise RefcompError(
            f"The carry has {len(before)} items, but the body returns {len(carry)}.",
            "Return a value for each item of the carry.",
        )
    return carry


def as_pair(given: Any) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise RefcompError("The function of rc.scan must return (carry, y).", "y may be None.")
    return given[0], given[1]


def require_combine_mode(combine_mode: Any) -> None:
    if combine_mode not in ("pointwise", "generic"):
        raise RefcompError(
            f"There is no combine_mode {combine_mode!r}.", 'Use "pointwise" or "generic".'
        )


def nothing_to_scan(name: str) -> RefcompError:
    return RefcompError(
        f"{name} needs at least one array, and each must have the axis to scan along.",
        "To repeat a step without inputs, use rc.fori_loop.",
    )


UNEQUAL_LENGTHS = "the arrays to scan must have the same length"


def _length(xs: Any, axis: int, name: str) -> int:
    arrays = [x for x in tree_leaves(xs) if x is not None]
    if not arrays or not all(x.ndim for x in arrays):
        raise nothing_to_scan(name)
    lengths: set[int] = {x.shape[normalize_axis_index(axis, x.ndim)] for x in arrays}
    if len(lengths) > 1:
        raise ValueError(f"{UNEQUAL_LENGTHS}, but they have {sorted(lengths)}")
    return lengths.pop()


def _unless_none(function: Function) -> Function:
    return lambda leaf: None if leaf is None else function(leaf)


def _copied(tree: Any) -> Any:
    def copied(x: Any) -> Any:
        return np.array(x) if is_sharded(type(x)) else x.copy() if isinstance(x, np.ndarray) else x

    return tree_map(copied, tree)


def _stacked(trees: list[Any], axis: int) -> Any:
    def stack(*leaves: Any) -> Any:
        if leaves[0] is None:
            return None
        dtype = functools.reduce(np.result_type, leaves[::-1], np.result_type(leaves[-1]))
        return np.ascontiguousarray(np.stack(leaves, axis), dtype)  # a Python scalar is weak

    return tree_map(stack, *trees)
