"""Matrix products: the library for each type, and constant operands packed for it once."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from emitters.c import headers, toolchain
from refcomp.ir.layout import Layout
from refcomp.ir.types import Array, DType, is_half, short_name, widened
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import (
    Place,
    Product,
    Program,
    Step,
    Steps,
    all_steps,
    buffers_of,
    map_blocks,
)
from refcomp.shapes.affine import is_static, static


def dtypes_of(step: Product) -> tuple[DType, DType]:
    """Of the operands, as they were before any packing."""
    a, b = step.a.buffer.dtype, step.b.buffer.dtype
    return a, b if b.kind == "i" else a


def operand_dtypes(program: Program) -> list[tuple[DType, DType]]:
    products = (step for step in all_steps(program.steps) if isinstance(step, Product))
    return list(dict.fromkeys(map(dtypes_of, products)))


def name(a: DType, b: DType) -> str:
    """Of the `rc_multiply` for these operands, among a module's arguments."""
    return f"multiply_{short_name(a)}" + f"_by_{short_name(b)}" * (a != b)


def _panel(dtype: DType) -> tuple[int, int]:
    """Its width in vectors, and their lanes. With 64 bytes to a register come 32 registers."""
    width = toolchain.vector_bytes()
    return 4 if width == 64 else 2, width // widened(dtype).itemsize


def source(a: DType, b: DType | None = None) -> str:
    return tile_source(a, b or a) + toolchain.native_source(["matmul.c"])


def tile_source(a: DType, b: DType, others: Sequence[str] = ()) -> str:
    """tiles.c, packing.c for both types, and these other functions of the headers."""
    wide, (vectors, lanes) = short_name(widened(a)), _panel(a)
    functions, packers = [(each, wide, lanes) for each in ("multiply_add", *others)], []
    for dtype in dict.fromkeys([a, b]):
        stored, widen = short_name(dtype), "(x)"
        functions.append(("load", stored, lanes))
        if is_half(dtype):
            functions.append(("widen", stored, lanes))
            widen = f"widen_{stored}x{lanes}(x)"
        elif dtype.kind == "i":
            widen = f"CONVERT(V, ((i32x{lanes}){{RC_LANES_{lanes}(0, (x)[lane])}}))"
        packers.append(
            _defining({"S": stored, "WIDEN(x)": widen}) + toolchain.native_source(["packing.c"])
        )
    return "".join(
        [
            headers.preamble(functions, [lanes]),
            _defining(
                {"T": wide, "A": short_name(a), "B": short_name(b), "L": lanes, "VECTORS": vectors}
            ),
            '#include "begin.h"\n',
            toolchain.native_source(["tiles.c"]),
            *packers,
        ]
    )


def _defining(words: dict[str, object]) -> str:
    return "".join(f"\n#define {word} {meaning}" for word, meaning in words.items()) + "\n"


@functools.cache
def address(a: DType, b: DType | None = None) -> int:
    entry = toolchain.build(source(a, b))
    return toolchain.address(toolchain.load(entry, "rc_multiply_matrices", for_good=True))


def packed(b: Array, a: DType | None = None) -> Array:
    """As packing.c packs it: `[panel, row, column]`, with zeros after the last column."""
    (rows, columns), (vectors, lanes) = b.shape, _panel(a or b.dtype)
    width, whole = vectors * lanes, columns // (vectors * lanes)
    panels = np.zeros((-(-columns // width), rows, width), widened(b.dtype))
    panels[:whole] = b[:, : whole * width].reshape(rows, whole, width).swapaxes(0, 1)
    panels[whole:, :, : columns - whole * width] = b[:, whole * width :]
    return panels


def with_packed_constants(program: Program) -> Program:
    """Afterwards a constant right operand is in panels, which `is_packed` tells by its place.

    One that is also needed in another form stays as it is, since it would be in memory twice.
    """
    forms: dict[Buffer, set[object]] = defaultdict(set)
    for step in all_steps(program.steps):
        own = step.b if isinstance(step, Product) and _is_one_constant(step.b) else None
        others = buffers_of(step)
        if own:
            others.remove(own.buffer)
            forms[own.buffer].add(
                (own.layout.shape[-2:], own.layout.strides[-2:], step.a.buffer.dtype)
            )
        for buffer in others:
            forms[buffer].add(None)
    constants, done = dict(program.constants), dict[Place, Place]()

    def pack(b: Place, a: DType) -> Place:
        if b not in done:
            flat, layout = constants[b.buffer].reshape(-1), b.layout
            shape, strides = layout.shape[-2:], layout.byte_strides(flat.itemsize)[-2:]
            first = flat[static([layout.offset])[0] :]
            panels = packed(
                np.lib.stride_tricks.as_strided(first, static(shape), static(strides)), a
            )
            buffer = Buffer(f"{b.buffer.name}_panels", panels.dtype, panels.size, Role.CONSTANT)
            constants[buffer] = panels
            done[b] = Place(buffer, Layout(layout.shape, (0,) * len(layout.shape)))
        return done[b]

    def rewritten(steps: Steps) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Product) and len(forms[step.b.buffer]) == 1:
                step = (
                    replace(step, b=pack(step.b, step.a.buffer.dtype))
                    if _is_one_constant(step.b)
                    else step
                )
            yield map_blocks(step, rewritten)

    steps = tuple(rewritten(program.steps))
    used = {buffer for step in all_steps(steps) for buffer in buffers_of(step)}
    gone = {b.buffer for b in done} - used
    return replace(
        program, steps=steps, constants={b: x for b, x in constants.items() if b not in gone}
    )


def _is_one_constant(b: Place) -> bool:
    layout = b.layout
    is_fixed = is_static(*layout.shape[-2:], *layout.strides[-2:], layout.offset)
    is_shared = all(n == 1 or step == 0 for n, step in zip(layout.shape[:-2], layout.strides))
    return b.buffer.role is Role.CONSTANT and is_fixed and is_shared


def is_packed(b: Place) -> bool:
    return b.buffer.role is Role.CONSTANT and not any(b.layout.strides)
