"""What this CPU can do at best, measured on all the cores that refcomp uses."""

import functools
import struct
import timeit
from pathlib import Path

import numpy as np

from emitters.c import headers, toolchain
from emitters.c.cores import at_once, thread_count

_BYTES_PER_PROBE = 1 << 30


def _seconds(name, vectors, repeats):
    """For each core to run a loop of limits.c on memory of its own. The best of three."""
    width = toolchain.vector_bytes()
    lanes = width // 4
    source = headers.preamble([("multiply_add", "f32", lanes)], [lanes])
    source += f"typedef f32x{lanes} V;\n#define MULTIPLY_ADD multiply_add_f32x{lanes}\n"
    source += Path(__file__).with_suffix(".c").read_text()
    loop = toolchain.load(toolchain.build(source), name)
    blocks = [np.full((vectors + 1) * lanes, 0, np.float32) for _ in range(thread_count())]
    starts = [block.ctypes.data + -block.ctypes.data % width for block in blocks]
    jobs = [functools.partial(loop, struct.pack("Pqq", at, vectors, repeats)) for at in starts]
    return min(timeit.repeat(lambda: at_once(jobs), number=1, repeat=3))


def bytes_per_second(footprint, written_share):
    """For a working set of this size, which may fit in a cache, and which is partly updated."""
    width, cores = toolchain.vector_bytes(), thread_count()
    vectors = max(footprint // (4 * width * cores), 16) * 4 + 36  # the streams must not collide
    repeats = max(_BYTES_PER_PROBE // (vectors * width * cores), 1)
    moved = vectors * width * cores * repeats
    read, updated = (_seconds(name, vectors, repeats) for name in ("only_read", "read_and_write"))
    return moved / ((1 - written_share) * read + written_share * updated)


@functools.cache
def operations_per_second():
    """In float32, where a fused multiply-add counts as two."""
    repeats, lanes = 10**7, toolchain.vector_bytes() // 4
    return 2 * 12 * lanes * repeats * thread_count() / _seconds("multiply_and_add", 16, repeats)


def least_seconds(program, inputs, outputs):
    """The time that the tighter limit allows, and its name."""
    written = sum(x.nbytes for x in outputs)
    footprint = sum(x.nbytes for x in inputs) + (0 if program.updates else written)
    moving = footprint / bytes_per_second(footprint, written / footprint)
    return max((moving, "memory"), (program.operations(*inputs) / operations_per_second(), "FLOP"))
