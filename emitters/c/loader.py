"""Builds a module, and wraps its entry point as a Python function."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from emitters.c import runtime, toolchain
from emitters.c.host import ENTRY, OUT_OF_MEMORY, passed_buffers
from refcomp.emitter import Executable
from refcomp.ir.types import is_half
from refcomp.runtime.arrays import host_allocator
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Product, Program, Stop

# Written out for each program, because loops over the arguments would double a call's cost. Arrays
# are passed by their id: C reads the data pointer from the object, which the caller keeps alive.
_RUN = """
def run({inputs}):
    {outputs} = {allocations}
    detail = {new_detail}
    if status := call(pack({runtime}, id(detail), {arguments})):
        raise failure(status, detail)
    return {outputs}
"""


def load(program: Program, source: str) -> Executable:
    library = toolchain.build(source)
    buffers = passed_buffers(program)
    names = {buffer: f"v{k}" for k, buffer in enumerate(buffers)}
    namespace: dict[str, Any] = {names[b]: array.copy() for b, array in program.constants.items()}
    for place in program.outputs:
        namespace[f"new_{names[place.buffer]}"] = host_allocator(place.buffer.dtype, place.layout)

    def failure(status: int, detail: Any) -> BaseException:
        if status == OUT_OF_MEMORY:
            return MemoryError(f"Unable to allocate {program.scratch_bytes:,} bytes of temporaries")
        step = program.steps[status - 1]
        assert isinstance(step, Stop)
        return step.exception(int(detail))

    pack = struct.Struct("PP" + "".join(map(_format, buffers))).pack
    namespace.update(
        call=toolchain.load(library, ENTRY), pack=pack, failure=failure, zeros=np.zeros
    )
    outputs = [names[place.buffer] for place in program.outputs]
    can_stop = any(isinstance(step, Stop) for step in program.steps)
    text = _RUN.format(
        inputs=", ".join(names[place.buffer] for place in program.inputs),
        outputs=f"({''.join(f'{name}, ' for name in outputs)})",
        allocations=f"({''.join(f'new_{name}(), ' for name in outputs)})",
        new_detail="zeros((), 'i8')" if can_stop else "None",
        runtime=runtime.address(
            needs_blas=any(isinstance(step, Product) for step in program.steps)
        ),
        arguments=", ".join(_argument(buffer, names[buffer]) for buffer in buffers),
    )
    exec(compile(text, "<refcomp>", "exec"), namespace)
    return Executable(namespace["run"], library.was_cached)


def _format(buffer: Buffer) -> str:
    if buffer.role is not Role.SCALAR:
        return "P"
    return "H" if is_half(buffer.dtype) else buffer.dtype.char


def _argument(buffer: Buffer, name: str) -> str:
    if buffer.role is not Role.SCALAR:
        return f"id({name})"
    return f"{name}.view('u2')" if is_half(buffer.dtype) else name
