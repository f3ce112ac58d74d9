"""The steps from a functional graph to a host program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from refcomp.events import stage
from refcomp.ir.graph import Graph
from refcomp.ir.layout import Layout
from refcomp.ir.verifier import verify
from refcomp.passes.attention import fit_attention
from refcomp.passes.byte_products import narrow_products
from refcomp.passes.decompose import decompose
from refcomp.passes.markers import remove_barriers
from refcomp.passes.product_casts import fuse_product_casts, split_product_casts
from refcomp.passes.rotate_loops import rotate_loops
from refcomp.passes.simplify import Pass, simplify
from refcomp.schedule.blocks import lower_program
from refcomp.schedule.epilogues import with_epilogues
from refcomp.schedule.in_flight import with_waits
from refcomp.schedule.kernels import Kernels
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.lowering import Shared
from refcomp.schedule.memory_plan import plan_memory, swap_groups
from refcomp.schedule.merging import Group, merge_stores, writes_of
from refcomp.schedule.moves import Mover
from refcomp.schedule.ownership import give_ownership
from refcomp.schedule.pad_products import pad_products
from refcomp.schedule.program import (
    Assign,
    Homecoming,
    Place,
    Product,
    Program,
    Start,
    all_steps,
    blocks_of,
    buffers_of,
    map_blocks,
)
from refcomp.schedule.registers import with_registers
from refcomp.schedule.residence import with_residents
from refcomp.schedule.split_reductions import split_reductions
from refcomp.schedule.split_scans import split_scans
from refcomp.schedule.target import Target


def prepare(graph: Graph, target: Target) -> Graph:
    """The last graph: core ops only, long reductions split, and every update able to be a store."""
    with stage("prepare"):
        for name, each in preparations(target).items():
            with stage(name):
                graph = each(graph)
        verify(graph)
    return graph


def preparations(target: Target) -> dict[str, Pass]:
    pays, widest = target.pays_to_pad, target.widens_bytes_to
    return {
        "fit_attention": lambda graph: fit_attention(graph, target.attention),
        **({"narrow_products": lambda x: narrow_products(x, widest)} if widest else {}),
        **({"fuse_product_casts": fuse_product_casts} if target.product_converts else {}),
        **({"split_product_casts": split_product_casts} if target.product_widens else {}),
        **({"rotate_loops": rotate_loops} if target.steers_itself else {}),
        "decompose": lambda graph: decompose(graph, target.is_library_product),
        **({"pad_products": lambda graph: pad_products(graph, pays)} if pays else {}),
        **({"split_scans": lambda x: split_scans(x, target)} if target.splits_scans else {}),
        "split_reductions": lambda graph: split_reductions(graph, target),
        "the second simplify": simplify,
        "remove_barriers": remove_barriers,
        "give_ownership": give_ownership,
    }


@stage("schedule")
def schedule(prepared: Graph, target: Target) -> Program:
    shared = Shared(target)
    inputs, outputs, work = lower_program(prepared, shared)
    if shared.registers or any(blocks_of(item) or isinstance(item, Assign) for item in work):
        work = with_registers(work, shared)
    mover = Mover(shared)
    kernels = Kernels(prepared.name, shared.exprs, shared.registers, target.row_streams)
    stored: set[Buffer] = set()

    def merged(block: Sequence[Any]) -> list[Any]:
        items = [map_blocks(item, merged) for item in block]
        return mover.resolved(merge_stores(items, target, shared.exprs))

    def attached(block: Sequence[Any]) -> list[Any]:
        return [map_blocks(item, attached) for item in with_epilogues(block, shared.exprs)]

    def launched(block: Sequence[Any]) -> Iterator[Any]:
        for item in block:
            stored.update(writes_of(item))
            if isinstance(item, Group):
                yield kernels.launch(item.stores)
            elif isinstance(item, Product) and item.epilogue:
                yield replace(item, epilogue=kernels.launch(item.epilogue.stores, is_tiled=True))
            else:
                yield map_blocks(item, launched)

    work = merged(work)
    if target.has_epilogues:
        work = attached(work)
    if any(isinstance(item, Start) for item in all_steps(work)):
        work = with_waits(work)
    if target.steers_itself and any(map(blocks_of, work)):
        work = with_residents(work, outputs, shared)
    steps = tuple(launched(work))
    swapped = frozenset().union(*swap_groups(list(all_steps(steps))))
    homecomings = []
    for buffer in (each for each in mover.away if each in swapped):
        home, flat = replace(buffer), Layout.dense((buffer.size,))
        copy = shared.copy(Place(home, flat), Place(buffer, flat), prepared.location)
        homecomings.append(Homecoming(buffer, home, kernels.launch(copy)))
    temporaries, scratch_bytes = plan_memory(steps, overlaps=target.steers_itself)
    own = dict.fromkeys(buffer for step in all_steps(steps) for buffer in buffers_of(step))
    given = {place.buffer for place in inputs}
    return Program(
        name=prepared.name,
        inputs=inputs,
        outputs=outputs,
        constants=shared.constants,
        temporaries=temporaries,
        scratch_bytes=scratch_bytes,
        kernels=tuple(kernels.distinct.values()),
        steps=steps,
        written=frozenset(given & {*stored, *mover.away}),
        registers=tuple(b for b in own if b.role is Role.SCALAR and b not in given),
        growing=tuple(b for b in own if b.grows and b.role is Role.TEMPORARY),
        homecomings=tuple(homecomings),
    )
