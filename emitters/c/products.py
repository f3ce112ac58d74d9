"""Matrix products: the library for each type, and constant operands packed for it once."""

from __future__ import annotations

import functools
from collections.abc import Iterator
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


def operand_dtypes(program: Program) -> list[DType]:
    products = (step for step in all_steps(program.steps) if isinstance(step, Product))
    return list(dict.fromkeys(step.a.buffer.dtype for step in products))


def name(dtype: DType) -> str:
    """Of the `rc_multiply` for these operands, among a module's arguments."""
    return f"multiply_{short_name(dtype)}"


def _panel(dtype: DType) -> tuple[int, int]:
    """Its width in vectors, and their lanes. With 64 bytes to a register come 32 registers."""
    width = toolchain.vector_bytes()
    return 4 if width == 64 else 2, width // widened(dtype).itemsize


def source(dtype: DType) -> str:
    stored, wide, (vectors, lanes) = short_name(dtype), short_name(widened(dtype)), _panel(dtype)
    functions = [("multiply_add", wide, lanes), ("load", stored, lanes)]
    functions += [("widen", stored, lanes)] * is_half(dtype)
    widen = f"widen_{stored}x{lanes}(x)" if is_half(dtype) else "(x)"
    words = {"T": wide, "S": stored, "L": lanes, "VECTORS": vectors, "WIDEN(x)": widen}
    return "".join(
        [
            headers.preamble(functions, [lanes]),
            *(f"#define {word} {meaning}\n" for word, meaning in words.items()),
            '#include "begin.h"\n',
            toolchain.native_source(["tiles.c", "matmul.c"]),
        ]
    )


@functools.cache
def address(dtype: DType) -> int:
    entry = toolchain.build(source(dtype))
    return toolchain.address(toolchain.load(entry, "rc_multiply_matrices", for_good=True))


def packed(b: Array) -> Array:
    """As tiles.c packs it: `[panel, row, column]`, with zeros after the last column."""
    (rows, columns), (vectors, lanes) = b.shape, _panel(b.dtype)
    padded = np.zeros((rows, columns + -columns % (vectors * lanes)), widened(b.dtype))
    padded[:, :columns] = b
    return np.ascontiguousarray(padded.reshape(rows, -1, vectors * lanes).swapaxes(0, 1))


def with_packed_constants(program: Program) -> Program:
    """Afterwards a constant right operand is in panels, which `is_packed` tells by its place."""
    constants, done = dict(program.constants), dict[Place, Place]()

    def pack(b: Place) -> Place:
        if b not in done:
            flat, layout = constants[b.buffer].reshape(-1), b.layout
            shape, strides = layout.shape[-2:], layout.byte_strides(flat.itemsize)[-2:]
            first = flat[static([layout.offset])[0] :]
            panels = packed(np.lib.stride_tricks.as_strided(first, static(shape), static(strides)))
            buffer = Buffer(f"{b.buffer.name}_panels", panels.dtype, panels.size, Role.CONSTANT)
            constants[buffer] = panels
            done[b] = Place(buffer, Layout(layout.shape, (0,) * len(layout.shape)))
        return done[b]

    def rewritten(steps: Steps) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Product) and _is_one_constant(step.b):
                step = replace(step, b=pack(step.b))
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
