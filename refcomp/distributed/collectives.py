"""The collectives that users call. Each takes a tree, whose arrays travel together."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refcomp import trees
from refcomp.capture.intrinsics import INTRINSICS
from refcomp.distributed.modes import Now, Tracing, callers_line, is_on_device
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.types import is_half
from refcomp.runtime.transforms import implicitly_compiled
from refcomp.shapes.affine import Shape
from refcomp.world import world
from refcomp.world.exchange import Pattern, share

# MPI and NCCL leave open what these do with NaN, and lack them for some dtypes.
_BY_GATHERING = {"max": np.maximum, "min": np.minimum, "prod": np.multiply}


def rank() -> int:
    """This process's number, from 0."""
    return world().rank


def world_size() -> int:
    """The number of processes."""
    return world().size


def all_reduce(x: Any, op: str = "sum") -> Any:
    """On every rank, the "sum", "mean", "max", "min" or "prod" of all the ranks' `x`."""
    return _now(all_reduce, _all_reduce, x, op)


def all_gather(x: Any, axis: int = 0) -> Any:
    """On every rank, all the ranks' `x` concatenated along `axis`. A scalar is one element."""
    return _now(all_gather, _all_gather, x, axis)


def reduce_scatter(x: Any, axis: int = 0) -> Any:
    """This rank's part of the sum of all the ranks' `x`, split along `axis` as by `array_split`."""
    return _now(reduce_scatter, _reduce_scatter, x, axis)


def broadcast(x: Any, root: int = 0) -> Any:
    """On every rank, the `x` of the rank `root`. The others' give only the shapes and dtypes."""
    return _now(broadcast, _broadcast, x, root)


def _now(public: Callable[..., Any], body: Callable[..., Any], x: Any, setting: Any) -> Any:
    if any(map(is_on_device, trees.tree_leaves(x))):
        return implicitly_compiled(public)(x, setting)
    try:
        return body(Now(), x, setting)
    except RefcompError as error:
        error.location = error.location or callers_line()
        raise


def _all_reduce(mode: Now, x: Any, op: Any = "sum") -> Any:
    if not isinstance(op := mode.setting(op), str) or op not in ("sum", "mean", *_BY_GATHERING):
        raise ValueError(f"op must be 'sum', 'mean', 'max', 'min' or 'prod', not {op!r}")
    label = f"all_reduce(op={op!r})"
    if combine := _BY_GATHERING.get(op):

        def folded(stack: Any, like: Any) -> Any:
            return combine.reduce(stack, axis=0, dtype=like.dtype)

        return _exchanged(mode, Pattern.ALL_GATHER, label, x, lambda y: y[None], folded)
    if op == "sum":
        return _exchanged(mode, Pattern.ALL_REDUCE, label, x, _addable, _as_sum_of)

    def widened(y: Any) -> Any:
        return y.astype(float if y.dtype.kind in "biu" else "f") if _is_narrow(y.dtype) else y

    def divided(total: Any, like: Any) -> Any:
        mean = total / world().size
        return mean.astype(like.dtype) if is_half(like.dtype) else mean

    return _exchanged(mode, Pattern.ALL_REDUCE, label, x, widened, divided)


def _all_gather(mode: Now, x: Any, axis: Any = 0) -> Any:
    axis = operator.index(mode.setting(axis))
    return _exchanged(
        mode,
        Pattern.ALL_GATHER,
        f"all_gather(axis={axis})",
        x,
        lambda y: _axis_first(y if y.ndim else y[None], axis),
        lambda y, _: np.moveaxis(y, 0, axis),
    )


def _reduce_scatter(mode: Now, x: Any, axis: Any = 0) -> Any:
    axis = operator.index(mode.setting(axis))
    return _exchanged(
        mode,
        Pattern.REDUCE_SCATTER,
        f"reduce_scatter(axis={axis})",
        x,
        lambda y: _axis_first(_addable(y), axis),
        lambda y, like: np.moveaxis(_as_sum_of(y, like), 0, axis),
    )


def _broadcast(mode: Now, x: Any, root: Any = 0) -> Any:
    if not 0 <= (root := operator.index(mode.setting(root))) < world().size:
        raise ValueError(f"root is {root}, but the ranks go from 0 to {world().size - 1}")
    label = f"broadcast(root={root})"
    return _exchanged(mode, Pattern.BROADCAST, label, x, lambda y: y, lambda y, _: y, root)


def _axis_first(x: Any, axis: int) -> Any:
    return np.moveaxis(x, normalize_axis_index(axis, x.ndim), 0)


def _is_narrow(dtype: Any) -> bool:
    return dtype.kind in "biu" or is_half(dtype)


def _addable(x: Any) -> Any:
    """Bools are counted. NCCL has no integers of 16 bits."""
    if x.dtype.kind == "b":
        return x.astype(np.int64)
    return x.astype(np.int32) if x.dtype.kind in "iu" and x.dtype.itemsize == 2 else x


def _as_sum_of(total: Any, like: Any) -> Any:
    return total if like.dtype in (total.dtype, bool) else total.astype(like.dtype)


def _exchanged(
    mode: Now,
    pattern: Pattern,
    label: str,
    tree: Any,
    before: Callable[[Any], Any],
    after: Callable[[Any, Any], Any],
    root: int = 0,
) -> Any:
    """`after(result, array)` for each array of the tree, of which `before(array)` is sent."""
    arrays: dict[str, Any] = {}

    def noted(path: str, leaf: Any) -> Any:
        if mode.opened(leaf):
            raise RefcompError(
                f"{label} is given a sharded array, which all the ranks hold together already.",
                "Its gradient is summed for you. Use its .shard, or np.asarray for the whole.",
            )
        arrays[path] = mode.array(leaf)
        return leaf

    mode.mapped(noted, tree)
    names, ranks = tuple(sorted(arrays)), world()  # so that the order of a dict does not matter
    sent = [before(arrays[name]) for name in names]
    shapes: list[Shape] = list(map(mode.shape, sent))
    wholes = results = shapes
    if pattern is Pattern.ALL_GATHER:
        wholes = results = [(rows * ranks.size, *rest) for rows, *rest in shapes]
    elif pattern is Pattern.REDUCE_SCATTER:
        results = [(share(rows, ranks.rank, ranks.size), *rest) for rows, *rest in shapes]
    op = ops.Collective(pattern, label, names, tuple(wholes), root, root == ranks.rank)
    received = dict(zip(names, mode.exchange(op, sent, results) if sent else ()))
    return mode.mapped(lambda path, _: after(received[path], arrays[path]), tree)


def _traced(body: Callable[..., Any], tracer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return body(Tracing(tracer), *args, **kwargs)


INTRINSICS[rank] = lambda tracer: rank()
INTRINSICS[world_size] = lambda tracer: world_size()
INTRINSICS[all_reduce] = functools.partial(_traced, _all_reduce)
INTRINSICS[all_gather] = functools.partial(_traced, _all_gather)
INTRINSICS[reduce_scatter] = functools.partial(_traced, _reduce_scatter)
INTRINSICS[broadcast] = functools.partial(_traced, _broadcast)
