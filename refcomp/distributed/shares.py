"""The few things that a sharded array cannot do in plain NumPy, each with its traced form."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture import collectives
from refcomp.capture.collectives import Parameter
from refcomp.capture.intrinsics import INTRINSICS
from refcomp.distributed.modes import callers_line, is_on_device, traced_as
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.types import Kind
from refcomp.numpy_api.traced import Traced, concrete, specialised
from refcomp.runtime.devices import to_numpy
from refcomp.world import world
from refcomp.world.exchange import Pattern, share, start_of_share

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

Described = list[tuple[Any, Any]]  # a shard with `(name, layer, shape)`, or a number with None


def own_part(array: Any) -> Any:
    size, ranks = int(array.size), world()
    start = start_of_share(size, ranks.rank, ranks.size)
    return array.reshape(-1)[start : start + share(size, ranks.rank, ranks.size)]


INTRINSICS[own_part] = lambda tracer, array: own_part(array)


def is_view_of(x: Any, base: Any) -> bool:
    return isinstance(x, np.ndarray) and x.base is base


@traced_as(is_view_of)
def _is_view_of(tracer: Tracer, x: Traced, base: Traced) -> bool:
    return x.kind is Kind.ARRAY and x.storage is base.storage


def _require_share(found: tuple[int, ...], name: str, shape: tuple[int, ...]) -> None:
    ranks = world()
    if found != (count := share(math.prod(shape), ranks.rank, ranks.size),):
        raise RefcompError(
            f"Rank {ranks.rank} of {ranks.size} should hold {count} elements of {name}, of shape "
            f"{shape}, but its shard has shape {found}.",
            "To scan or map over a sharded array, gather it with np.asarray. To take one to "
            "another world, save its `unshard`.",
        )


def gathered(shard: Any, name: str, layer: str, shape: tuple[int, ...]) -> Any:
    _require_share(shard.shape, name, shape)
    op = ops.Collective.of_parameters([ops.Unshard(name, layer, math.prod(shape))])
    (flat,) = op.evaluate(to_numpy(shard), location=callers_line())
    flat.setflags(write=False)
    return flat.reshape(shape)


@traced_as(gathered)
def _gathered(tracer: Tracer, shard: Traced, *description: Any) -> Traced:
    return collectives.gathered(tracer, shard, _parameter(tracer, shard, description))


def _parameter(tracer: Tracer, shard: Traced, description: Any) -> Parameter:
    parameter = Parameter(*concrete(description))
    found = tuple(specialised(tracer.recorder, size) for size in shard.sizes)
    _require_share(found, parameter.name, parameter.shape)
    return parameter


def elementwise(function: Any, operands: Described, settings: dict[str, Any]) -> Any:
    """The shard of the result. It has none if the numbers differ between the ranks."""
    for shard, description in (pair for pair in operands if pair[1]):
        _require_share(shard.shape, description[0], description[2])
        if is_on_device(shard):
            raise TypeError("Only a compiled function can compute with shards on a GPU.")
    given = [*(x for x, description in operands if not description), *settings.values()]
    numbers = [x for x in given if isinstance(x, int | float | complex | np.generic | np.ndarray)]
    if numbers and world().size > 1:
        label, shape = "arithmetic on a sharded array", (world().size, len(numbers))
        op = ops.Collective(Pattern.ALL_GATHER, label, ("numbers",), (shape,))
        (seen,) = op.evaluate(np.array([numbers], complex), location=callers_line())
        if len({row.tobytes() for row in seen}) > 1:
            return None
    return function(*(x for x, _ in operands), **settings)


@traced_as(elementwise)
def _elementwise(tracer: Tracer, function: Any, operands: Described, settings: Any) -> Traced:
    pairs = [(x, each and _parameter(tracer, x, each)) for x, each in operands]
    return collectives.elementwise(tracer, function, pairs, settings)
