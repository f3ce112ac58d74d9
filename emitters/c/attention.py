"""Attention: the library for each type, and how a module calls it with the mods that it has."""

from __future__ import annotations

import functools
from collections.abc import Callable

from emitters.c import products, toolchain
from emitters.c.mods import ModWriter
from emitters.c.spelling import Needs
from refcomp.ir import ops
from refcomp.ir.types import DType, short_name, widened
from refcomp.schedule.loops import Buffer
from refcomp.schedule.program import Attend, Place
from refcomp.shapes.affine import Affine, Size

# With more queries, a vector of them does better than a vector of keys.
MOST_DECODED = 4


def kind_of(step: Attend) -> tuple[DType, bool]:
    """The type of q, and whether it is a gradient."""
    return step.arguments[0].buffer.dtype, isinstance(step.op, ops.AttentionGradient)


def name(dtype: DType, is_gradient: bool) -> str:
    return f"{'derive' if is_gradient else 'attend'}_{short_name(dtype)}"


def source(dtype: DType, is_gradient: bool) -> str:
    own = "attention_gradient.c" if is_gradient else "attention.c"
    tiles = products.tile_source(dtype, widened(dtype), ["exp", "log"])
    return tiles + toolchain.native_source(["attention_parts.c", own])


@functools.cache
def address(dtype: DType, is_gradient: bool) -> int:
    entry = toolchain.build(source(dtype, is_gradient))
    return toolchain.address(toolchain.load(entry, "rc_entry", for_good=True))


def call(
    step: Attend, needs: Needs, size: Callable[[Size], str], pointer: Callable[[Buffer, Size], str]
) -> str:
    """The statement. Its fields are those of attention.h."""

    def data(place: Place) -> str:
        return pointer(place.buffer, place.layout.offset)

    def heads(place: Place) -> str:
        steps = (0 if n == 1 else step for n, step in zip(place.layout.shape, place.layout.strides))
        return f"{{{data(place)}, {', '.join(map(size, list(steps)[:3]))}}}"

    op, parts = step.op, step.parts
    q, k, v = (x.layout.shape for x in parts[:3])
    is_decoding = not parts.rest and isinstance(q[2], int) and q[2] <= MOST_DECODED
    fields = [*map(size, (*q[:2], k[1], q[2], step.key_count, q[3], v[3])), repr(op.scale)]
    fields += [*map(heads, step.arguments[:3]), f"{{{', '.join(map(data, step.results[:3]))}}}"]
    named = {"splits": str(op.splits), "is_decoding": "1" * is_decoding}
    named |= {"keeps_nan": "1" * op.keeps_nan, "has_taps": "1" * bool(op.mod.taps)}
    if op.block:
        named |= {"block": str(op.block), "runs": heads(parts.runs[0])}
        named["list_length"] = size(parts.runs[0].layout.strides[3])
    if parts.pages:
        named |= {"pages": data(parts.pages), "pages_stride": size(parts.pages.layout.strides[0])}
    if parts.rest:
        named |= {
            "lse": data(parts.rest[0]),
            "delta": data(parts.rest[1]),
            "g": heads(parts.rest[2]),
        }
    writer = ModWriter(step, needs, is_decoding)
    named |= writer.functions()
    context = [f"(i64)({data(place)})" for place in writer.places]
    context += [size(Affine.of(variable)) for variable in writer.variables]
    named["context"] = f"(const i64[]){{{', '.join(context)}}}" * bool(context)
    fields += [f".{field} = {text}" for field, text in named.items() if text]
    return f"RC_ATTEND(given->{name(*kind_of(step))}, {', '.join(fields)});"
