"""What a sharded array does with its share, as it runs and as it is traced.

These are intrinsics also for speed: interpreted, an optimiser took five times as long to trace.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture import collectives, parts
from refcomp.capture.collectives import Parameter
from refcomp.capture.objects import Instance
from refcomp.distributed.modes import callers_line, is_on_device, traced_as
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.types import Kind
from refcomp.numpy_api.traced import Traced, specialised
from refcomp.runtime.devices import to_numpy
from refcomp.world import world
from refcomp.world.exchange import Pattern, share, start_of_share

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_NUMBERS = (int, float, complex, np.generic, np.ndarray)


class Share:
    """`shard` is this rank's stretch of the flattened array."""

    __slots__ = ("shard", "parameter")

    def __init__(self, shard: Any, parameter: Parameter) -> None:
        self.shard, self.parameter = shard, parameter


def _checked(parameter: Parameter, found: tuple[int, ...]) -> Parameter:
    ranks = world()
    if found != (count := share(math.prod(parameter.shape), ranks.rank, ranks.size),):
        raise RefcompError(
            f"The shard of {parameter.name} has shape {found}, not ({count},). So rc.vmap or "
            "rc.scan has gone along its elements, or has stacked several.",
            "To scan or map over a sharded array, gather it with np.asarray.",
        )
    return parameter


def _parameter(tracer: Tracer, x: Instance) -> Parameter:
    stand_in = tracer.attribute(x, "parameter")
    tracer.outside.guard("{} is {}", stand_in._source, stand_in._real)
    return stand_in._real  # type: ignore[no-any-return]


def _opened(tracer: Tracer, x: Instance) -> tuple[Traced, Parameter]:
    shard = tracer.attribute(x, "shard")
    sizes = tuple(specialised(tracer.recorder, size) for size in shard.sizes)
    return shard, _checked(_parameter(tracer, x), sizes)


def shape_of(x: Share) -> tuple[int, ...]:
    return x.parameter.shape


traced_as(shape_of)(lambda tracer, x: _parameter(tracer, x).shape)


def own_part(array: Any) -> Any:
    size, ranks = int(array.size), world()
    start = start_of_share(size, ranks.rank, ranks.size)
    return array.reshape(-1)[start : start + share(size, ranks.rank, ranks.size)]


traced_as(own_part)(lambda tracer, array: own_part(array))


def is_view_of(x: Any, base: Any) -> bool:
    return isinstance(x, np.ndarray) and x.base is base


traced_as(is_view_of)(lambda tracer, x, base: x.kind is Kind.ARRAY and x.storage is base.storage)


def gathered(x: Share) -> Any:
    parameter = _checked(x.parameter, x.shard.shape)
    op = ops.Collective.of_parameters([parameter.unshard()])
    (flat,) = op.evaluate(to_numpy(x.shard), location=callers_line())
    flat.setflags(write=False)
    return flat.reshape(parameter.shape)


traced_as(gathered)(lambda tracer, x: collectives.gathered(tracer, *_opened(tracer, x)))


def _are_alike(shapes: Sequence[Any], others: Sequence[Any], type_of: Any) -> bool:
    """Whether there are sharded arrays of one shape, and only numbers and settings besides."""
    for x in others:
        cls = type_of(x)
        if cls in (list, tuple, range) or (hasattr(cls, "__array__") and not _is_number(x, cls)):
            return False
    return len(set(shapes)) == 1


def _is_number(x: Any, cls: type) -> bool:
    return issubclass(cls, _NUMBERS) and not getattr(x, "ndim", 0)


def elementwise(function: Any, operands: Sequence[Any], settings: Any, out: Any = None) -> Any:
    """`function` of the shares. NotImplemented if it needs the whole arrays, as it does if its
    numbers differ between the ranks."""
    shares = [x for x in (out, *operands) if isinstance(x, Share)]
    others = [x for x in (*operands, *settings.values()) if not isinstance(x, Share)]
    if any(isinstance(x, Share) for x in settings.values()):
        return NotImplemented
    if not _are_alike([_checked(x.parameter, x.shard.shape).shape for x in shares], others, type):
        return NotImplemented
    if any(is_on_device(x.shard) for x in shares):
        raise TypeError("Only a compiled function can compute with shards that are on a GPU.")
    own = [x.shard if isinstance(x, Share) else x for x in operands]
    if out is not None:
        function(*own, **settings, out=out.shard)
        return out
    if not _are_common([x for x in others if _is_number(x, type(x))]):
        return NotImplemented
    return type(shares[0])(function(*own, **settings), shares[0].parameter)


def _are_common(numbers: list[Any]) -> bool:
    if not numbers or world().size == 1:
        return True
    label, shape = "arithmetic on a sharded array", (world().size, len(numbers))
    op = ops.Collective(Pattern.ALL_GATHER, label, ("numbers",), (shape,))
    (seen,) = op.evaluate(np.array([numbers], complex), location=callers_line())
    return len({row.tobytes() for row in seen}) == 1


@traced_as(elementwise)
def _elementwise(
    tracer: Tracer, function: Any, operands: Any, settings: Any, out: Any = None
) -> Any:
    is_share = functools.partial(_is_share, tracer)
    shares = [x for x in (out, *operands) if is_share(x)]
    others = [x for x in (*operands, *settings.values()) if not is_share(x)]
    shapes = [_opened(tracer, x)[1].shape for x in shares]
    if any(map(is_share, settings.values())) or not _are_alike(shapes, others, tracer.type_of):
        return NotImplemented
    pairs = [_opened(tracer, x) if is_share(x) else (x, None) for x in operands]
    if out is not None:
        tracer.call(
            function, tuple(x for x, _ in pairs), {**settings, "out": _opened(tracer, out)[0]}
        )
        return out
    shard = collectives.elementwise(tracer, function, pairs, settings)
    fields = {"shard": shard, "parameter": tracer.attribute(shares[0], "parameter")}
    return parts.rebuilt(tracer, tracer.type_of(shares[0]), fields)


def _is_share(tracer: Tracer, x: Any) -> bool:
    return isinstance(x, Instance) and issubclass(x._class, Share)
