"""The steps from a functional graph to a host program."""

from __future__ import annotations

from refcomp.ir.graph import Graph
from refcomp.ir.verifier import verify
from refcomp.passes.decompose import decompose
from refcomp.passes.product_casts import fuse_product_casts
from refcomp.passes.simplify import simplify
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.fusion import plan_fusion
from refcomp.schedule.kernels import Kernels
from refcomp.schedule.loops import Role
from refcomp.schedule.lowering import Lowering
from refcomp.schedule.memory_plan import plan_memory
from refcomp.schedule.merging import Group, merge_stores
from refcomp.schedule.ownership import give_ownership
from refcomp.schedule.program import Program
from refcomp.schedule.split_reductions import split_reductions
from refcomp.schedule.target import Target


def prepare(graph: Graph, target: Target) -> Graph:
    """The last graph: core ops only, long reductions split, and every update able to be a store."""
    if target.product_converts:
        graph = fuse_product_casts(graph)
    graph = simplify(split_reductions(decompose(graph, target.is_library_product), target))
    verify(graph := give_ownership(graph))
    return graph


def schedule(prepared: Graph, target: Target) -> Program:
    exprs = Expressions()
    lowered = Lowering(prepared, plan_fusion(prepared, target), target, exprs)
    inputs = tuple(lowered.places[value] for value in prepared.inputs)
    outputs = tuple(lowered.places[value] for value in prepared.outputs)
    for place in outputs:
        place.buffer.role, place.buffer.name = Role.OUTPUT, place.buffer.name or "out"

    merged = merge_stores(lowered.work, target, exprs)
    stored = {store.buffer for work in merged if isinstance(work, Group) for store in work.stores}
    kernels = Kernels(prepared.name, exprs)
    steps = tuple(
        kernels.launch(work.stores) if isinstance(work, Group) else work for work in merged
    )
    temporaries, scratch_bytes = plan_memory(steps)
    return Program(
        name=prepared.name,
        inputs=inputs,
        outputs=outputs,
        constants=lowered.constants,
        temporaries=temporaries,
        scratch_bytes=scratch_bytes,
        kernels=tuple(kernels.distinct.values()),
        steps=steps,
        written=frozenset(buffer for buffer in stored if buffer.role is Role.INPUT),
    )
