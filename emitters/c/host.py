"""Writes the host program as one C function, so that a call from Python is one call."""

from __future__ import annotations

import math
from collections.abc import Mapping

from emitters.c.code import Code
from emitters.c.kernels import WrittenKernel
from emitters.c.spelling import CNamer, stored_type
from refcomp.schedule.loops import Buffer, Kernel, Role
from refcomp.schedule.program import Launch, Place, Product, Program, Stop

ENTRY = "rc_run"
OUT_OF_MEMORY = -1  # any other status is 0, or one more than the position of the step that stopped

# In estimated instructions. Waking the pool takes about 16 µs, so it is left asleep for less than
# about 40 µs of work.
_PARALLEL_COST, _CHUNK_COST = 200_000, 30_000
_STACK_BYTES = 16 * 1024


def passed_buffers(program: Program) -> list[Buffer]:
    """What the packed arguments hold, after the runtime and the place for an error's detail."""
    return [*(place.buffer for place in program.inputs + program.outputs), *program.constants]


def write_host(program: Program, kernels: Mapping[Kernel, WrittenKernel]) -> str:
    code = Code()
    namer = CNamer(
        "given",
        "runtime",
        "detail",
        "scratch",
        "status",
        "done",
        "arguments",
        *(k.name for k in kernels),
    )
    passed = passed_buffers(program)
    names = {buffer: namer.fresh(buffer.name) for buffer in [*passed, *program.temporaries]}

    with code.block("struct rc_arguments", closing="};"):
        code.line("const rc_runtime *runtime;")
        code.line("void *detail;")
        for buffer in passed:
            kind = f"{stored_type(buffer.dtype)} " if buffer.role is Role.SCALAR else "void *"
            code.line(f"{kind}{names[buffer]};")
    code.line("")
    with code.block(f"int {ENTRY}(const struct rc_arguments *given)"):
        code.line("const rc_runtime *runtime = given->runtime;")
        for buffer in passed:
            name, element = names[buffer], stored_type(buffer.dtype)
            if buffer.role is Role.SCALAR:
                code.line(f"const {element} *{name} = &given->{name};")
            else:
                code.line(f"{element} *{name} = {_data(name)};")
        is_allocated = program.scratch_bytes > _STACK_BYTES
        if is_allocated:
            code.line(f"char *scratch = runtime->allocate({program.scratch_bytes});")
            code.line(f"if (!scratch) return {OUT_OF_MEMORY};")
        elif program.temporaries:
            code.line(f"_Alignas(64) char scratch[{max(program.scratch_bytes, 1)}];")
        for buffer, offset in program.temporaries.items():
            element = stored_type(buffer.dtype)
            code.line(f"{element} *{names[buffer]} = ({element} *)(scratch + {offset});")
        code.line("int status = 0;")
        for position, step in enumerate(program.steps):
            code.mention(step.location)
            if isinstance(step, Launch):
                code.line(_launch(step, kernels[step.kernel], names))
            elif isinstance(step, Product):
                code.line(_product(step, names))
            else:
                _stop(step, position, names, code)
        code.line("done:")
        if is_allocated:
            code.line("runtime->release(scratch);")
        code.line("return status;")
    return str(code)


def _data(field: str) -> str:
    return f"RC_DATA(given->{field}, {object.__basicsize__})"


def _pointer(name: str, offset: int) -> str:
    return f"{name} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else name


def _launch(step: Launch, kernel: WrittenKernel, names: dict[Buffer, str]) -> str:
    arguments = ", ".join(_pointer(names[buffer], offset) for buffer, offset in step.arguments)
    if kernel.cost < _PARALLEL_COST or kernel.items == 1:
        return f"RC_RUN({step.kernel.name}, {kernel.items}, {arguments});"
    grain = math.ceil(_CHUNK_COST * kernel.items / kernel.cost)
    return f"RC_RUN_PARALLEL(runtime, {step.kernel.name}, {kernel.items}, {grain}, {arguments});"


def _product(step: Product, names: dict[Buffer, str]) -> str:
    def matrix(place: Place) -> str:
        down, across = place.layout.strides[-2:]
        return (
            f"(rc_matrix){{{_pointer(names[place.buffer], place.layout.offset)}, {down}, {across}}}"
        )

    a, b, c = step.a.layout, step.b.layout, step.c.layout
    (*batch, m, n), k = c.shape, a.shape[-1]
    rows = [number for row in zip(batch, a.strides, b.strides, c.strides) for number in row]
    table = f"(const i64[]){{{', '.join(map(str, rows))}}}" if rows else "0"
    sizes = f"{step.c.buffer.dtype.itemsize}, {m}, {n}, {k}"
    result = f"{names[step.c.buffer]}, {c.strides[-2]}"
    arguments = [sizes, matrix(step.a), matrix(step.b), result, str(len(batch)), table]
    return f"runtime->matmul({', '.join(arguments)});"


def _stop(step: Stop, position: int, names: dict[Buffer, str], code: Code) -> None:
    with code.block(f"if (!*{names[step.holds]})" if step.holds else ""):
        if step.detail:
            code.line(f"*(i64 *){_data('detail')} = *{names[step.detail]};")
        code.line(f"status = {position + 1};")
        code.line("goto done;")
