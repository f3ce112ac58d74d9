"""`fully_shard`, which shares out the arrays of a tree, and `unshard`."""

from __future__ import annotations

import itertools
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from refcomp import trees
from refcomp.capture.collectives import map_sharded
from refcomp.capture.intrinsics import INTRINSICS
from refcomp.distributed import shares
from refcomp.distributed.modes import callers_line, is_on_device
from refcomp.distributed.sharded import Sharded, Spread
from refcomp.distributed.shares import Parameter
from refcomp.errors import RefcompError
from refcomp.ir.types import is_supported
from refcomp.runtime.devices import to_device, to_numpy

_calls = itertools.count()


def fully_shard(tree: Any) -> Any:
    """The tree with a `Sharded` for each array. That is a copy of this rank's share of it.

    The arrays of one dict, tuple or object are a layer, and are gathered together. Each array of a
    list is a layer, and so are keys that agree up to their last dot. Nothing is sent, so every rank
    must pass the same values. Passing one layer at a time never needs the whole model.
    """
    made: dict[int, tuple[Any, Sharded]] = {}

    def shared_out(x: Any, name: str, layer: str) -> Any:
        x = np.asarray(x) if isinstance(x, np.inexact) else x  # a scalar met twice is not tied
        if isinstance(x, np.ndarray) or is_on_device(x):
            if id(x) not in made:
                made[id(x)] = x, Sharded(_shard_of(x, name), Parameter(name, layer, tuple(x.shape)))
            return made[id(x)][1]
        if isinstance(x, Spread) or (found := trees.opened(x)) is None:
            return _without_arrays(x, name)
        cls, children, static = found
        for key, child in children.items():
            path, prefix = f"{name}[{key!r}]", str(key).rpartition(".")[0]
            children[key] = shared_out(child, path, path if cls is list else f"{name}{prefix}")
        return trees.with_children(x, children, static)

    # The number keeps apart the trees of several calls, in the ranks' agreement too.
    result = shared_out(tree, name := f"shards{next(_calls)}", name)
    _refuse_overlap([pair for pair in made.values() if isinstance(pair[0], np.ndarray)])
    made.clear()  # `shared_out` refers to itself, so the whole arrays would wait for the collector
    return result


def _without_arrays(leaf: Any, name: str) -> Any:
    if _reaches_an_array(leaf, set()):
        raise RefcompError(
            f"{name} is a {type(leaf).__name__}, which holds arrays but is not a tree.",
            "Make it a dataclass, or use rc.register_pytree.",
            callers_line(),
        )
    return leaf


def _reaches_an_array(x: Any, seen: set[int]) -> bool:
    if id(x) in seen or isinstance(x, Spread | type | ModuleType | FunctionType):
        return False
    seen.add(id(x))
    children = found[1] if (found := trees.opened(x)) else trees.fields_of(x)
    is_array = isinstance(x, np.ndarray) or is_on_device(x)
    return is_array or any(_reaches_an_array(child, seen) for child in children.values())


def _shard_of(x: Any, name: str) -> Any:
    array = to_numpy(x)
    if type(array) is not np.ndarray or not is_supported(array.dtype):
        what = f"has dtype {array.dtype}" if type(array) is np.ndarray else "is of a subclass"
        raise RefcompError(
            f"{name} cannot be sharded, because it {what}.",
            "Pass plain arrays of numbers.",
            callers_line(),
        )
    shard = shares.own_part(array).copy()
    return shard if array is x else to_device(shard, "xpu" if x.device == "xpu" else "cuda")


def _refuse_overlap(pairs: list[tuple[Any, Sharded]]) -> None:
    """As copies, they would part ways."""
    open_spans: list[tuple[Any, Sharded]] = []
    for array, sharded in sorted(pairs, key=lambda pair: byte_bounds(pair[0])):
        start = byte_bounds(array)[0]
        open_spans = [pair for pair in open_spans if byte_bounds(pair[0])[1] > start]
        for other, earlier in open_spans:
            if np.shares_memory(array, other):
                raise RefcompError(
                    f"{earlier.parameter.name} and {sharded.parameter.name} share memory, and are "
                    "not the same array.",
                    "Shard one of them, and take the other as a view of the sharded array.",
                    callers_line(),
                )
        open_spans.append((array, sharded))


def unshard(tree: Any) -> Any:
    """The tree with a whole copy of each sharded array, on every rank. Outside a compiled
    function, those are NumPy's."""
    return trees.tree_map(lambda x: np.array(x) if isinstance(x, Spread) else x, tree)


def _unshard(tracer: Any, tree: Any) -> Any:
    return map_sharded(tracer, tree, lambda x: tracer.call(tracer.handle(np.array), (x,), {}))


def _fully_shard(tracer: Any, tree: Any) -> Any:
    raise RefcompError(
        "fully_shard cannot be called in a compiled function.",
        "Call it beforehand. np.zeros_like of a sharded array is sharded too.",
    )


INTRINSICS.update({unshard: _unshard, fully_shard: _fully_shard})
