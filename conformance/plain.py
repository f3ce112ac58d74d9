"""What `rc` is to an entry of the table when it gives the right result: no compiler.

A derivative is a finite difference in the widest float, and `vmap` is a loop. Arguments and
results are arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.dtypes import Array
from refcomp.control_flow import associative_scan, check, cond, fori_loop, scan, while_loop
from refcomp.custom import debug_print

__all__ = ["associative_scan", "check", "cond", "debug_print", "fori_loop", "scan", "while_loop"]

Function = Callable[..., Any]

# With these weights, of the eighth order, the error is about 1 ulp of float64 where a long double
# has 64 bits or more. The furthest point is half the gap between the values of `operands.apart`.
_STEP = 2.0**-10
_WEIGHTS = np.array([672, -168, 32, -3], np.longdouble) / 840


def _slope(function: Function, primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    def at(distance: float) -> Any:
        moved = (x.astype(np.longdouble) + distance * t for x, t in zip(primals, tangents))
        return np.asarray(function(*map(np.asarray, moved)), np.longdouble)

    return sum(w * (at(k * _STEP) - at(-k * _STEP)) for k, w in enumerate(_WEIGHTS, 1)) / _STEP


def _like(values: Any, model: Any) -> Any:
    array = np.array(values).astype(model.dtype)
    return array if isinstance(model, np.ndarray) else array[()]


def jvp(function: Function, primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    result = function(*map(np.array, primals))
    slope = _slope(function, primals, [t.astype(np.longdouble) for t in tangents])
    return result, _like(slope, result)


def vjp(function: Function, *primals: Array) -> Any:
    def gradient(position: int, cotangent: Any) -> Any:
        values = np.zeros(primals[position].shape, np.longdouble)
        for index in np.ndindex(values.shape):
            tangents = [np.zeros(x.shape) for x in primals]
            tangents[position][index] = 1
            values[index] = np.sum(_slope(function, primals, tangents) * cotangent)
        return _like(values, primals[position])

    result = function(*map(np.array, primals))
    return result, lambda cotangent: tuple(gradient(k, cotangent) for k in range(len(primals)))


def value_and_grad(function: Function) -> Function:
    def both(x: Array, *others: Array) -> Any:
        value, pullback = vjp(lambda x: function(x, *others), x)
        return value, pullback(1)[0]

    return both


def grad(function: Function) -> Function:
    return lambda *arguments: value_and_grad(function)(*arguments)[1]


def checkpoint(function: Function) -> Function:
    return function


def vmap(function: Function, in_axes: Sequence[int | None] = (), out_axes: int = 0) -> Function:
    def looped(*arguments: Array) -> Any:
        axes = in_axes or [0] * len(arguments)
        moved = [None if a is None else np.moveaxis(x, a, 0) for x, a in zip(arguments, axes)]
        (count,) = {len(x) for x in moved if x is not None}

        def example(take: Callable[[Array], Any]) -> Any:
            return function(
                *(x if rows is None else take(rows) for x, rows in zip(arguments, moved))
            )

        results = [example(lambda rows, k=k: rows[k]) for k in range(count)]  # type: ignore[misc]
        # With no examples, one that is made up gives the shape.
        results = results or [example(lambda rows: np.ones(rows.shape[1:], rows.dtype)[()])]
        return np.moveaxis(np.stack(results)[:count], 0, out_axes)

    return looped


def create_block_mask(mask_mod: Function, *sizes: Any) -> Function:
    return mask_mod


def flex_attention(q: Array, k: Array, v: Array, score_mod: Function, mask_mod: Function) -> Any:
    wide = np.result_type(q.dtype, np.float64)
    scores = q.astype(wide) @ k.astype(wide).mT / np.sqrt(wide.type(q.shape[3]))
    at = np.indices(scores.shape)
    scores = np.where(mask_mod(*at), score_mod(scores, *at), -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-1e30))
    total = weights.sum(axis=3, keepdims=True)
    return (weights / np.where(total == 0, 1, total) @ v.astype(wide)).astype(q.dtype)
