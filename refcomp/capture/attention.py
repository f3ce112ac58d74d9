"""`rc.flex_attention` and `rc.create_block_mask` while tracing."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.mods import ModTracer
from refcomp.capture.objects import Instance
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.dense_attention import attend, positions
from refcomp.ir.steps import Slice
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import FLOAT32, INT32, is_float, widened
from refcomp.numpy_api.broadcasting import are_equal
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    Traced,
    as_array,
    concrete,
    extent_of,
    new,
    operand,
    specialised,
)
from refcomp.shapes.affine import Size, minimum
from refcomp.shapes.environment import Relation

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

LONGEST = 2**30  # so that the kernels can count positions in 32 bits


def _require_same(recorder: Recorder, a: Size, b: Size, what: str, advice: str) -> None:
    if not are_equal(recorder, (a,), (b,), RefcompError, what):
        first, second = (recorder.shapes.specialise(n) for n in (a, b))
        raise RefcompError(f"{what}: {first} and {second}.", advice)


def _arrays(recorder: Recorder, given: Any, enable_gqa: bool, is_paged: bool) -> list[Term]:
    """q, k and v, with the sizes that they share made the same."""
    q, k, v = (as_array(recorder, x) for x in given)
    advice = "Each is [batch, heads, length, head_dim], of one float dtype."
    if any(x.ndim != 4 or x.dtype != q.dtype or not is_float(x.dtype) for x in (q, k, v)):
        found = ", ".join(f"{x.dtype} with {x.ndim} axes" for x in (q, k, v))
        raise RefcompError(f"rc.flex_attention cannot take q, k and v that are {found}.", advice)
    for axis, name in enumerate(("batch sizes", "numbers of heads", "lengths")):
        _require_same(
            recorder, k.sizes[axis], v.sizes[axis], f"k and v have different {name}", advice
        )
    _require_same(recorder, q.sizes[3], k.sizes[3], "q and k have different head sizes", advice)
    heads, shared, width, value_width = (
        specialised(recorder, n) for n in (q.sizes[1], k.sizes[1], q.sizes[3], v.sizes[3])
    )
    if heads != shared and not (enable_gqa and shared and heads % shared == 0):
        raise RefcompError(
            f"q has {heads} heads, but k and v have {shared}.",
            "With enable_gqa=True, the first may be a multiple of the second.",
        )
    if not (width and value_width):
        raise RefcompError("A head size is 0.", advice)
    batch, is_shared = q.sizes[0], not is_paged and k.sizes[0] == 1
    if not (is_paged or is_shared):
        _require_same(recorder, batch, k.sizes[0], "q and k have different batch sizes", advice)
    limits = [Relation(x.sizes[2], "<=", LONGEST) for x in (q, k)]
    recorder.require(limits, RefcompError, f"A sequence is longer than {LONGEST:,}.")
    own = (k.sizes[0] if is_paged or is_shared else batch, shared, k.sizes[2])
    keys, values = retyped(k.term, (*own, width)), retyped(v.term, (*own, value_width))
    if is_shared:
        keys, values = (x.broadcast_to((batch, *x.shape[1:])) for x in (keys, values))
    return [retyped(q.term, (batch, heads, q.sizes[2], width)), keys, values]


def flex_attention(
    tracer: Tracer,
    q: Any,
    k: Any,
    v: Any,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: Any = None,
    enable_gqa: Any = False,
    return_lse: Any = False,
    *,
    pages: Any = None,
    is_settled: bool = False,
) -> Any:
    """`is_settled` promises that the mask's mod does the same for as long as it is that object."""
    recorder, is_paged = tracer.recorder, pages is not None
    given = _arrays(recorder, (q, k, v), concrete(enable_gqa), is_paged)
    (*rows, width), dtype = given[0].shape, given[0].dtype
    extents = (*rows, pages.sizes[1] * given[1].shape[2] if is_paged else given[1].shape[2])
    scale = 1 / math.sqrt(specialised(recorder, width)) if scale is None else scale
    settings = score_mod, block_mask, scale, extents, dtype, is_paged
    if is_settled and type(scale) is float:  # so that the layers of a model trace it only once
        op, tables, captures = recorder.remembered(
            (id(block_mask), *settings[2:]), lambda: _with_mods(tracer, *settings), per_turn=True
        )
    else:
        op, tables, captures = _with_mods(tracer, *settings)
    given += [*tables, *([pages.term] if is_paged else []), *captures]
    out, lse = (new(x.emit(ops.Copy(), x)) for x in attend(op, given)[:2])
    return (out, lse) if concrete(return_lse) else out


def _with_mods(
    tracer: Tracer,
    score_mod: Any,
    block_mask: Any,
    scale: Any,
    extents: tuple[Size, ...],
    dtype: Any,
    is_paged: bool,
) -> tuple[ops.Attention, list[Term], list[Term]]:
    """The op, the tables of its mask, and what its mods capture."""
    recorder, mods = tracer.recorder, ModTracer(tracer, widened(dtype), extents)
    elements, keep, block, tables = mods.elements, None, 0, list[Term]()
    if block_mask is not None:
        block, tables = _tables(tracer, block_mask, extents)
        keep = mods.mask(mask_mod := tracer.attribute(block_mask, "mask_mod"))
        if _is_too_coarse(tracer, block_mask, mods, keep):
            tables = [x.term for x in _block_tables(tracer, mask_mod, extents, block)]
    score = raw = elements.score
    if not (type(scale) is float and 0 < scale < math.inf):
        if (factor := operand(recorder, scale)).sizes:
            raise RefcompError("The scale of rc.flex_attention is an array.", "Give a number.")
        score, scale = raw * elements.at(factor.converted(raw.dtype).value), 1.0
    if score_mod is not None:
        score = mods.score(score_mod, score)
        mods.check(keep)
    mod = elements.mod(score, keep or raw.constant(True, np.dtype(bool)))
    counts = tuple(elements.numbers), len(elements.captures)
    op = ops.Attention(mod, *counts, scale, dtype, block, is_paged)
    return op, tables, [Term(recorder, x) for x in elements.captures]


def _tables(tracer: Tracer, mask: Any, extents: tuple[Size, ...]) -> tuple[int, list[Term]]:
    if not (isinstance(mask, Instance) and hasattr(mask._class, "tables_on")):
        kind = tracer.type_of(mask).__name__
        raise RefcompError(f"block_mask is a {kind}.", "Make it with rc.create_block_mask.")
    names = ("batch size", "number of heads", "number of queries", "number of keys")
    for axis, (made, n) in enumerate(zip(tracer.attribute(mask, "shape"), extents)):
        size = n if made is None else extent_of(tracer.recorder, made)
        if axis >= 2 or size != 1:
            what = f"The block mask was made for another {names[axis]} than these arrays have"
            _require_same(tracer.recorder, size, n, what, "Make one for these.")
    outside = tracer.outside
    if mask._source and outside.device:
        source = outside.source("{}.tables_on({})", mask._source, outside.device)
        tables = outside.lift(mask._real.tables_on(outside.device), source)
    else:
        tables = tracer.attribute(mask, "tables")
    return concrete(tracer.attribute(mask, "block_size")), [x.term for x in tables]


def _is_too_coarse(tracer: Tracer, mask: Any, mods: ModTracer, keep: Term) -> bool:
    """Whether it was made for any batch size or heads, though its mod tells them apart."""
    made, graph = tracer.attribute(mask, "shape"), mods.elements.mod(keep).graph
    read = {*graph.outputs, *(x for node in graph.nodes for x in node.operands)}
    return any(
        graph.inputs[1 + axis] in read and mods.extents[axis] != 1
        for axis in (0, 1)
        if made[axis] is None or extent_of(tracer.recorder, made[axis]) == 1
    )


def block_tables(tracer: Tracer, mask_mod: Any, shape: Any, block_size: Any) -> tuple[Traced, ...]:
    recorder, block = tracer.recorder, concrete(block_size)
    if shape[2] is None or shape[3] is None:
        raise RefcompError("Q_LEN or KV_LEN of a block mask is None.", "Give the lengths.")
    extents = tuple(1 if n is None else extent_of(recorder, n) for n in shape)
    if not isinstance(block, int | np.integer) or block < 1:
        raise RefcompError(f"block_size is {block!r}.", "Give a positive int.")
    limits = [Relation(n, sign, end) for n in extents for sign, end in ((">=", 0), ("<=", LONGEST))]
    recorder.require(limits, RefcompError, f"A size of a block mask is not from 0 to {LONGEST:,}.")
    return _block_tables(tracer, mask_mod, extents, int(block))


def _block_tables(
    tracer: Tracer, mask_mod: Any, extents: tuple[Size, ...], block: int
) -> tuple[Traced, ...]:
    """The mask is summed over each block as it is computed, so it is never stored."""
    recorder, mods, lengths = tracer.recorder, ModTracer(tracer, FLOAT32, extents), extents[2:]
    keep = mods.mask(mask_mod)
    mods.check()
    counts, within = (
        [(n + block - 1) // block for n in lengths],
        [minimum(n, block) for n in lengths],
    )
    b, h, *blocks, down, across = positions(recorder.size_term(0), (*extents[:2], *counts, *within))
    at = [
        b.call(np.minimum, i * block + j, n - 1) for i, j, n in zip(blocks, (down, across), lengths)
    ]
    (kept,) = mods.spread([keep], [b, h, *at])
    kept = kept.astype(INT32).broadcast_to((*(kept.shape[:2] or (1, 1)), *counts, *within))
    total = kept.reduce(np.add, [4, 5])
    is_any, is_all = total > 0, total.equals(within[0] * within[1])
    by_row = _runs(is_any, is_all, lengths[1] // block)
    is_any, is_all = (x.transpose([0, 1, 3, 2]) for x in (is_any, is_all))
    return new(by_row), new(_runs(is_any, is_all, lengths[0] // block))


def _runs(is_any: Term, is_all: Term, whole_blocks: Size) -> Term:
    """A last block that is cut short counts as partial, so that a full one needs no bounds."""
    *rows, count = is_any.shape
    is_full = (is_all & (is_all.emit(ops.Iota(count)) < whole_blocks)).unsqueeze([3])
    is_partial_row = is_all.emit(ops.Iota(2)).unsqueeze([1]) > 0
    chosen = is_partial_row.select(is_any.unsqueeze([3]) & ~is_full, is_full)
    blank = chosen.constant(False).broadcast_to((*rows, 2, count + 2))
    padded = chosen.emit(ops.Update((Slice.along(blank.shape, 4, 1, count + 1),)), blank, chosen)
    is_edge = padded.slice(4, 1, count + 2).differs(padded.slice(4, 0, count + 1))
    edges_so_far = chosen.emit(ops.Accumulate(np.add, 4), is_edge.astype(INT32))
    # The nth edge comes after all the places at which fewer than n have been passed.
    nth = chosen.emit(ops.Iota(count + 2)).astype(INT32)
    places = (edges_so_far.unsqueeze([4]) < nth.unsqueeze([1])).astype(INT32).reduce(np.add, [5])
    return nth.equals(0).select(edges_so_far.slice(4, count, count + 1), places)
