"""Reductions and scans for Triton's interpreter that combine whole arrays at a time.

Its own call the combining function for each element, at 0.25 ms each.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from triton.runtime import interpreter

from emitters.triton.interpreter_numerics import Array


def speed_up_combining(patches: Any) -> None:
    patches.set_attr(interpreter.ReduceOps, "generic_reduce", _reduce)
    patches.set_attr(interpreter.ScanOps, "generic_scan", _scan)


def _combine(op: Any, tensors: Any, left: list[Array], right: list[Array]) -> list[Array]:
    kinds = [tensor.dtype for tensor in tensors] * 2
    results = op.combine_fn(*map(op.to_tensor, left + right, kinds))
    results = results if isinstance(results, tuple) else [results]
    # A result that is a constant has no lanes.
    return [np.broadcast_to(each.handle.data, left[0].shape).copy() for each in results]


def _reduce(op: Any, tensors: Any) -> list[Any]:
    """Combine neighbours until one is left. Every length is a power of two."""
    rank = len(tensors[0].shape)
    tensors, axis = op.unravel(tensors, op.axis)
    arrays = [np.moveaxis(tensor.handle.data, axis, 0) for tensor in tensors]
    while len(arrays[0]) > 1:
        arrays = _combine(op, tensors, [a[::2] for a in arrays], [a[1::2] for a in arrays])
    kept = (tuple(range(rank)) if op.axis is None else axis) if op.keep_dims else ()
    return [op.to_tensor(np.expand_dims(a[0], kept), t.dtype) for a, t in zip(arrays, tensors)]


def _scan(op: Any, tensors: Any) -> list[Any]:
    """Combine each element with the one 1, 2, 4, ... places before it."""
    arrays = [np.moveaxis(tensor.handle.data, op.axis, 0) for tensor in tensors]
    gap = 1
    while gap < len(arrays[0]):
        # Rolled and not sliced, since a tensor's length must be a power of two.
        combined = _combine(op, tensors, [np.roll(a, gap, 0) for a in arrays], arrays)
        arrays = [np.concatenate([a[:gap], new[gap:]]) for a, new in zip(arrays, combined)]
        gap *= 2
    results = [np.ascontiguousarray(np.moveaxis(a, 0, op.axis)) for a in arrays]
    return [op.to_tensor(result, tensor.dtype) for result, tensor in zip(results, tensors)]
