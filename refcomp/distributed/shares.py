"""What a sharded array does with its share, as it runs and as it is traced.

These are intrinsics also for speed: interpreted, an optimiser took five times as long to trace.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture import collectives, parts
from refcomp.capture.objects import Instance
from refcomp.distributed.modes import callers_line, is_on_device, traced_as
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.ops.collectives import TOLERANCE, UNEQUAL
from refcomp.ir.types import Kind
from refcomp.numpy_api.traced import Traced, operand, specialised
from refcomp.runtime.devices import to_numpy
from refcomp.world import world
from refcomp.world.exchange import Pattern, share, start_of_share

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_NUMBERS = (int, float, complex, np.generic, np.ndarray)


class Parameter:
    """What is sharded. Its gradient and its optimiser's state have the same one, so one guard on
    its identity does for each. It is no dataclass, since that would be a tree."""

    def __init__(self, name: str, layer: str, shape: tuple[int, ...]) -> None:
        self.name, self.layer, self.shape = name, layer, shape

    def __deepcopy__(self, memo: Any) -> Parameter:
        return self

    def unshard(self) -> ops.Unshard:
        return ops.Unshard(self.name, self.layer, math.prod(self.shape))

    def with_shard_of(self, found: tuple[int, ...]) -> Parameter:
        if found != (count := share(math.prod(self.shape), world().rank, world().size),):
            raise RefcompError(
                f"The shard of {self.name} has shape {found}, not ({count},).",
                "Write into a shard, and do not replace it by an array of another shape.",
            )
        return self


class Share:
    """`shard` is this rank's stretch of the flattened array."""

    __slots__ = ("parameter", "shard")

    def __init__(self, shard: Any, parameter: Parameter) -> None:
        self.parameter, self.shard = parameter, shard


def _parameter(tracer: Tracer, x: Instance) -> Parameter:
    stand_in = tracer.attribute(x, "parameter")
    tracer.outside.guard("{} is {}", stand_in._source, stand_in._real)
    return stand_in._real  # type: ignore[no-any-return]


def _opened(tracer: Tracer, x: Instance) -> tuple[Traced, Parameter]:
    shard = tracer.attribute(x, "shard")
    sizes = tuple(specialised(tracer.recorder, size) for size in shard.sizes)
    return shard, _parameter(tracer, x).with_shard_of(sizes)


def shape_of(x: Share) -> tuple[int, ...]:
    return x.parameter.shape


traced_as(shape_of)(lambda tracer, x: _parameter(tracer, x).shape)


def is_differentiated() -> bool:
    """There the ranks work on their own data, so nothing that is computed stays sharded."""
    return False


traced_as(is_differentiated)(lambda tracer: bool(tracer.differentiating))


def is_view_of(x: Any, base: Any) -> bool:
    return isinstance(x, np.ndarray) and x.base is base


traced_as(is_view_of)(lambda tracer, x, base: x.kind is Kind.ARRAY and x.storage is base.storage)


def gathered(x: Share) -> Any:
    parameter = x.parameter.with_shard_of(x.shard.shape)
    op = ops.Collective.of_parameters([parameter.unshard()])
    (flat,) = op.evaluate(to_numpy(x.shard), location=callers_line())
    flat.setflags(write=False)
    return flat.reshape(parameter.shape)


@traced_as(gathered)
def _gathered(tracer: Tracer, x: Instance) -> Traced:
    shard, parameter = _opened(tracer, x)
    return collectives.gathered(tracer, parameter.unshard(), shard, parameter.shape)


def own_part(array: Any) -> Any:
    size, ranks = int(array.size), world()
    start = start_of_share(size, ranks.rank, ranks.size)
    return array.reshape(-1)[start : start + share(size, ranks.rank, ranks.size)]


def common_part(array: Any) -> Any:
    """`own_part`, of an array that must be the same on all the ranks."""
    _agree([array])
    return own_part(array)


@traced_as(common_part)
def _common_part(tracer: Tracer, array: Traced) -> Any:
    _record_agreement(tracer, "write", [array])
    return own_part(array)


def _agree(given: Sequence[Any]) -> None:
    """What `passes.agreements` does for a whole block."""
    if (ranks := world().size) > 1:
        values = [np.real(x).astype(float) for x in map(np.asarray, given)]
        sums = np.array([(x.sum(), abs(x).sum()) for x in values]).reshape(1, -1, 2)
        shapes = ((ranks, len(values), 2),)
        op = ops.Collective(Pattern.ALL_GATHER, "work on a shard", ("sums",), shapes)
        (every,) = op.evaluate(sums, location=callers_line())
        with np.errstate(all="ignore"):
            is_far = abs(every - every[0]) > every[0, :, 1:] * TOLERANCE
        for rank in np.flatnonzero((is_far | (np.isnan(every) ^ np.isnan(every[0]))).any((1, 2))):
            raise ValueError(UNEQUAL.format(rank))


def _record_agreement(tracer: Tracer, what: str, given: Sequence[Any]) -> None:
    terms = [operand(tracer.recorder, x).term for x in given]
    collectives.record(tracer, ops.Agreed(what, len(terms), world().size), terms, ())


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
    """`function` of the shares, or NotImplemented if it needs the whole arrays."""
    shares = [x for x in (out, *operands) if isinstance(x, Share)]
    others = [*(x for x in operands if not isinstance(x, Share)), *settings.values()]
    shapes = [x.parameter.with_shard_of(x.shard.shape).shape for x in shares]
    if not _are_alike(shapes, others, type):
        return NotImplemented
    if any(is_on_device(x.shard) for x in shares):
        raise TypeError("Only a compiled function can compute with shards that are on a GPU.")
    _agree([x for x in others if _is_number(x, type(x))])
    own = [x.shard if isinstance(x, Share) else x for x in operands]
    if out is not None:
        function(*own, **settings, out=out.shard)
        return out
    return type(shares[0])(function(*own, **settings), shares[0].parameter)


@traced_as(elementwise)
def _elementwise(
    tracer: Tracer, function: Any, operands: Any, settings: Any, out: Any = None
) -> Any:
    shares = [x for x in (out, *operands) if _is_share(x)]
    others = [*(x for x in operands if not _is_share(x)), *settings.values()]
    found = {id(x): _opened(tracer, x) for x in shares}
    shapes = [parameter.shape for _, parameter in found.values()]
    if tracer.differentiating or not _are_alike(shapes, others, tracer.type_of):
        return NotImplemented
    numbers = [x for x in others if _is_number(x, tracer.type_of(x))]
    _record_agreement(tracer, getattr(function, "__name__", ""), numbers)
    own = tuple(found[id(x)][0] if id(x) in found else x for x in operands)
    if out is not None:
        tracer.call(function, own, {**settings, "out": found[id(out)][0]})
        return out
    parameter = tracer.attribute(shares[0], "parameter")
    fields = {"parameter": parameter, "shard": tracer.call(function, own, settings)}
    return parts.rebuilt(tracer, tracer.type_of(shares[0]), fields)


def _is_share(x: Any) -> bool:
    return isinstance(x, Instance) and issubclass(x._class, Share)
