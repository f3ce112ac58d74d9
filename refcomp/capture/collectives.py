"""Records collectives, and the uses of sharded arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from refcomp.capture.callouts import snapshot
from refcomp.capture.strategy import Retrace, Strategy
from refcomp.ir import ops
from refcomp.ir.graph import Value
from refcomp.ir.layout import Layout
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import Type
from refcomp.numpy_api.recorder import Region
from refcomp.numpy_api.traced import Storage, Traced, new, specialised
from refcomp.shapes.affine import Shape

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def record(
    tracer: Tracer, op: ops.Collective | ops.Unshard, given: Sequence[Term], shapes: Sequence[Shape]
) -> list[Term]:
    results = [Value(Type(x.dtype, shape)) for x, shape in zip(given, shapes)]
    tracer.recorder.add_node(op, [x.value for x in given], results)
    return [Term(tracer.recorder, x) for x in results]


class _Gathered(Storage):
    """A write to this would be lost."""

    def is_writeable(self) -> bool:
        return False


class Parameter:
    """What is sharded. Its gradient and its optimiser's state have the same one, so one guard on
    its identity does for each. It is no dataclass, since that would be a tree."""

    def __init__(self, name: str, layer: str, shape: tuple[int, ...]) -> None:
        self.name, self.layer, self.shape = name, layer, shape

    def unshard(self) -> ops.Unshard:
        return ops.Unshard(self.name, self.layer, math.prod(self.shape))


@dataclass(eq=False)
class _Formula:
    """Each operand is a number, another formula, or a shard as it was with its parameter."""

    function: Any
    operands: list[Any]
    settings: dict[str, Any]


@dataclass(eq=False, kw_only=True)
class _Computed(Storage):
    """A shard that comes from others, element by element. If it is wanted whole, it is computed
    again from those. So the numbers in it may differ between the ranks, as in `x.mean() * w`."""

    formula: _Formula
    regions: list[Region]  # where it was made
    strategy: Strategy
    is_used_in_a_loop: bool = False

    def before_write(self, view: Traced, write: Any) -> set[Storage]:
        if self.is_used_in_a_loop:  # the next turn would use the formula again
            self.strategy.trusts_formulas_in_loops = False
            raise Retrace
        return super().before_write(view, write)


def _formula_of(tracer: Tracer, shard: Traced) -> _Formula | None:
    if not isinstance(storage := shard.storage, _Computed) or storage.writes or shard.steps:
        return None
    if any(each.is_loop and each not in storage.regions for each in tracer.recorder.regions):
        if not tracer.strategy.trusts_formulas_in_loops:
            return None
        storage.is_used_in_a_loop = True
    return storage.formula


def elementwise(
    tracer: Tracer, function: Any, operands: Sequence[tuple[Any, Parameter | None]], settings: Any
) -> Traced:
    """`function` of shards, each with its parameter, and of numbers."""
    result = tracer.call(function, tuple(x for x, _ in operands), settings)
    kept = [
        (_formula_of(tracer, x) or (snapshot(x), parameter)) if parameter else snapshot(x)
        for x, parameter in operands
    ]
    made, recorder = new(result.term), tracer.recorder
    storage = _Computed(
        made.storage.root,
        made.layout,
        formula=_Formula(function, kept, settings),
        regions=list(recorder.regions),
        strategy=tracer.strategy,
    )
    return Traced(recorder, storage)


def gathered(tracer: Tracer, shard: Traced, parameter: Parameter) -> Traced:
    recorder, known = tracer.recorder, dict[_Formula, Traced]()

    def whole(x: Any) -> Any:
        if isinstance(x, _Formula):
            if x not in known:
                known[x] = tracer.call(x.function, tuple(map(whole, x.operands)), x.settings)
            return known[x]
        return new(_unsharded(tracer, *x)) if isinstance(x, tuple) else x

    formula = _formula_of(tracer, shard)
    term = whole(formula).term if formula else _unsharded(tracer, shard, parameter)
    root = recorder.claim(term, layout := Layout.dense(parameter.shape))
    return Traced(recorder, _Gathered(root, layout))


def _unsharded(tracer: Tracer, shard: Traced, parameter: Parameter) -> Term:
    op = parameter.unshard()
    own = retyped(shard.term, [specialised(tracer.recorder, shard.count)])
    (flat,) = record(tracer, op, [own], [(op.size,)])
    flat.value.name = shard.storage.root.name
    return flat.reshape(parameter.shape)
