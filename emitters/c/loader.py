"""Builds a module, and wraps its entry point as a Python function."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from emitters.c import callback, interface, runtime, toolchain
from refcomp.emitter import Executable
from refcomp.ir.types import Array, is_half
from refcomp.runtime.arrays import host_allocator
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Place, Product, Program, all_steps
from refcomp.shapes.affine import Atom, Shape, as_python

# Written out for each program, because loops over the arguments would double a call's cost. Arrays
# are passed by their id: C reads the data pointer from the object, which the caller keeps alive.
_RUN = """
def run({inputs}):
    {early_outputs} = {allocations}
    detail = {new_detail}
{call}
    return {outputs}
"""
_CALL = """\
    if status := call(pack({arguments})):
        raise failure(status, detail)
"""
_CALL_THAT_ALLOCATES = """\
    caller = Caller(allocators, detail)
    try:
        callers[id(caller)] = caller
        if status := call(pack({arguments})):
            raise failure(status, detail)
    finally:
        callers.pop(id(caller), None)
"""


def load(program: Program, source: str) -> Executable:
    library = toolchain.build(source)
    buffers, late = interface.passed_buffers(program), interface.late_outputs(program)
    inputs = [place.buffer for place in program.inputs]
    names = {buffer: f"v{k}" for k, buffer in enumerate(buffers)}
    names |= {place.buffer: f"caller.arrays[{k}]" for k, place in late.items()}
    needs_blas = any(isinstance(step, Product) for step in all_steps(program.steps))
    fields = [("P", str(runtime.address(needs_blas))), ("P", "id(detail)")]
    if interface.calls_back(program):
        fields += [("P", str(callback.address())), ("P", "id(caller)" if late else "0")]
    fields += [_field(b, names[b], b.role is Role.SCALAR and b in inputs) for b in buffers]

    namespace: dict[str, Any] = {names[b]: array.copy() for b, array in program.constants.items()}
    namespace.update(
        call=toolchain.load(library, interface.ENTRY),
        pack=struct.Struct("".join(code for code, _ in fields)).pack,
        failure=functools.partial(_failure, program),
        zeros=np.zeros,
        Caller=callback.Caller,
        callers=callback.callers,
        allocators={k: _late_allocator(place) for k, place in late.items()},
    )
    early = [place for place in program.outputs if not place.buffer.grows]
    sizes: dict[Atom, str] = {b.variable: names[b] for b in inputs if b.variable}
    slots = _detail_slots(program)
    text = _RUN.format(
        inputs=", ".join(names[buffer] for buffer in inputs),
        early_outputs=_tuple([names[place.buffer] for place in early]),
        allocations=_tuple([_allocation(place, sizes, namespace) for place in early]),
        new_detail=f"zeros({slots}, 'i8')" if slots else "None",
        call=(_CALL_THAT_ALLOCATES if late else _CALL).format(
            arguments=", ".join(text for _, text in fields)
        ),
        outputs=_tuple([names[place.buffer] for place in program.outputs]),
    )
    exec(compile(text, "<refcomp>", "exec"), namespace)
    return Executable(namespace["run"], library.was_cached)


def _tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _field(buffer: Buffer, name: str, is_by_value: bool) -> tuple[str, str]:
    """Its format for `struct`, and the Python for its value."""
    if not is_by_value:
        return "P", f"id({name})"
    return ("H", f"{name}.view('u2')") if is_half(buffer.dtype) else (buffer.dtype.char, name)


def _allocation(place: Place, sizes: Mapping[Atom, str], namespace: dict[str, Any]) -> str:
    """Python that gives a new array for an output. What that calls is put in `namespace`."""
    layout, dtype, new = place.layout, place.buffer.dtype, f"new{len(namespace)}"
    if layout.is_static:
        namespace[new] = host_allocator(dtype, layout)
        return f"{new}()"

    def spelled(shape: Shape, template: str = "{}") -> str:
        return _tuple([template.format(as_python(size, sizes.__getitem__)) for size in shape])

    namespace[new], namespace[f"{new}_dtype"] = np.empty if layout.is_dense() else np.ndarray, dtype
    # Memory is allocated as soon as its size is known, which can be before the check on that size.
    shape = spelled(layout.shape, "max({}, 0)" if place.buffer.grows else "{}")
    if layout.is_dense():
        return f"{new}({shape}, {new}_dtype)"
    return f"{new}({shape}, {new}_dtype, strides={spelled(layout.byte_strides(dtype.itemsize))})"


def _late_allocator(place: Place) -> Any:
    """A function from the details to a new array."""
    sizes: dict[Atom, str] = {v: f"n{k}" for k, v in enumerate(interface.layout_variables(place))}
    namespace: dict[str, Any] = {}
    parameters = ", ".join([*sizes.values(), "*_"])
    text = f"lambda {parameters}: {_allocation(place, sizes, namespace)}"
    return eval(compile(text, "<refcomp>", "eval"), namespace)


def _detail_slots(program: Program) -> int:
    late = interface.late_outputs(program).values()
    counts = [1 + len(stop.more) for stop in interface.stops(program)]
    return max([0, *counts, *(1 + len(interface.layout_variables(place)) for place in late)])


def _failure(program: Program, status: int, details: Array) -> BaseException:
    if status == interface.PYTHON_RAISED:
        return callback.take_error()
    if status == interface.OUT_OF_MEMORY:
        is_known = isinstance(program.scratch_bytes, int) and not program.growing
        amount = f"{program.scratch_bytes:,} bytes of" if is_known else "memory for"
        return MemoryError(f"Unable to allocate {amount} temporaries")
    stop = interface.stops(program)[status - 1]
    more = (details[k : k + 1].view(buffer.dtype)[0] for k, buffer in enumerate(stop.more, 1))
    return stop.exception(int(details[0]), *more)
