"""Builds a module, and wraps its entry point as a Python function."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from emitters.c import callback, interface, runtime, toolchain
from emitters.c.cores import at_once
from refcomp.emitter import Executable
from refcomp.ir.layout import Layout
from refcomp.ir.types import INT64, Array, is_half
from refcomp.runtime.callouts import FIRST_ADDRESS, Serve, Server
from refcomp.runtime.clocks import Clocks
from refcomp.runtime.constants import shared_copy
from refcomp.runtime.direct_callouts import direct_server
from refcomp.runtime.transfers import transfer_server
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Callout, Place, Program, Transfer
from refcomp.shapes.affine import Atom, Shape, as_python, bounds

# Written out for each program, because loops over the arguments would double a call's cost.
_RUN = """
def run({inputs}):
    {early_outputs} = {allocations}
    detail = {new_detail}
{call}
    return {outputs}
"""
_CALL = """\
    if status := call({arguments}):
        raise failure(status, detail)
"""
_CALL_THAT_ASKS = """\
    caller = new_caller({first})
    caller.details, caller.arrays, caller.pending, caller.owners = detail, {{}}, [], {owners}
    number = id(caller)
    try:
        callers[number] = caller
        if status := call({arguments}):
            raise failure(status, detail)
    finally:
        callers.pop(number, None)
"""


# A smaller result gains nothing from the pool, as malloc finds its pages still mapped.
_POOLED_BYTES = 64 << 10
_ALIGNMENT = 64


def load(program: Program, source: str, clocks: Clocks | None = None) -> Executable:
    jobs: list[Callable[[], Any]] = [functools.partial(toolchain.build, source), runtime.address]
    jobs += interface.libraries(program).values()
    library, *addresses = at_once(jobs)
    entry = toolchain.load(library, interface.ENTRY)
    values, arrays = interface.passed_values(program), interface.passed_arrays(program)
    inputs, late = [place.buffer for place in program.inputs], interface.late_outputs(program)
    names = {buffer: f"v{k}" for k, buffer in enumerate([*values, *arrays])}
    names |= {place.buffer: f"caller.arrays[{k}]" for k, place in late.items()}
    callouts = interface.callouts(program)
    asks = bool(late or callouts)
    fields = [("P", str(address)) for address in (toolchain.address(entry), *addresses)]
    fields += [("P", str(clocks.readings.ctypes.data))] if clocks else []
    if interface.calls_back(program):
        fields += [("P", str(callback.address())), ("P", "number" if asks else "0")]
    fields += [_field(buffer, names[buffer]) for buffer in values]

    namespace: dict[str, Any] = {
        names[b]: shared_copy(x, _aligned) for b, x in program.constants.items()
    }
    services = {
        "servers": list(map(_server, callouts)),
        "allocators": {k: _late_allocator(place) for k, place in late.items()},
    }
    caller: Any = type("Caller", (callback.Caller,), {"__slots__": (), **services})
    namespace.update(
        entry=entry,  # which keeps the library loaded
        clocks=clocks,
        call=runtime.caller(),
        pack=struct.Struct("".join(code for code, _ in fields)).pack,
        failure=functools.partial(_failure, program.without_constants()),
        zeros=np.zeros,
        int64=INT64,
        new_caller=caller.from_address,
        callers=callback.callers,
    )
    packed = f"pack({', '.join(text for _, text in fields)})"
    if not (values or asks):
        namespace["packed"], packed = eval(packed, namespace), "packed"
    early = [place for place in program.outputs if not place.buffer.grows]
    sizes: dict[Atom, str] = {b.variable: names[b] for b in inputs if b.variable}
    slots = _detail_slots(program)
    passed = [names[buffer] for buffer in arrays]
    if callouts:
        room = Layout.dense((program.scratch_bytes + _ALIGNMENT,))
        scratch = Place(Buffer("scratch", np.dtype(np.uint8), room.size, Role.TEMPORARY), room)
        early.append(scratch)
        passed.append(names.setdefault(scratch.buffer, "scratch"))
    text = _RUN.format(
        inputs=", ".join(names[buffer] for buffer in inputs),
        early_outputs=_tuple([names[place.buffer] for place in early]),
        allocations=_tuple([_allocation(place, sizes, namespace) for place in early]),
        new_detail=f"zeros({slots}, int64)" if slots else "None",
        call=(_CALL_THAT_ASKS if asks else _CALL).format(
            arguments=", ".join([packed, "detail", *passed]),
            first=FIRST_ADDRESS,
            owners=_tuple(passed),
        ),
        outputs=_tuple([names[place.buffer] for place in program.outputs]),
    )
    exec(compile(text, "<refcomp>", "exec"), namespace)
    return Executable(namespace["run"], library.was_cached, runtime.array_test)


def _server(step: Callout) -> Serve:
    return (
        transfer_server(step) if isinstance(step, Transfer) else direct_server(step) or Server(step)
    )


def _tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _field(buffer: Buffer, name: str) -> tuple[str, str]:
    """Its format for `struct`, and the Python for its value."""
    return ("H", f"{name}.view('u2')") if is_half(buffer.dtype) else (buffer.dtype.char, name)


def _aligned(constant: Array) -> Array:
    room = np.empty(constant.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    copy = room[start : start + constant.nbytes].view(constant.dtype)
    copy[:] = constant.reshape(-1)
    return copy


def _allocation(place: Place, sizes: Mapping[Atom, str], namespace: dict[str, Any]) -> str:
    """Python that gives a new array for an output. What that calls is put in `namespace`."""
    layout, dtype, new = place.layout, place.buffer.dtype, f"new{len(namespace)}"

    def spelled(shape: Shape, template: str = "{}") -> str:
        return _tuple([template.format(as_python(size, sizes.__getitem__)) for size in shape])

    namespace[new], namespace[f"{new}_dtype"] = np.empty if layout.is_dense() else np.ndarray, dtype
    # Memory is allocated as soon as its size is known, which can be before the check on that size.
    arguments = (
        f"{spelled(layout.shape, 'max({}, 0)' if place.buffer.grows else '{}')}, {new}_dtype"
    )
    if not layout.is_dense():
        arguments += f", strides={spelled(layout.byte_strides(dtype.itemsize))}"
    if bounds(layout.size)[1] * dtype.itemsize < _POOLED_BYTES:
        return f"{new}({arguments})"
    namespace["pooled"] = runtime.pooled().copy  # a context serves one thread at a time
    return f"pooled().run({new}, {arguments})"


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
    counts += [len(step.places) + len(step.variables) for step in interface.callouts(program)]
    return max([0, *counts, *(1 + len(interface.layout_variables(place)) for place in late)])


def _failure(program: Program, status: int, details: Array) -> BaseException:
    if status == interface.PYTHON_RAISED:
        return callback.take_error()
    if status == interface.OUT_OF_MEMORY:
        is_known = isinstance(program.scratch_bytes, int) and not program.growing
        is_known = is_known and not interface.libraries(program)  # which take some too
        amount = f"{program.scratch_bytes:,} bytes of" if is_known else "memory for"
        return MemoryError(f"Unable to allocate {amount} temporaries")
    stop = interface.stops(program)[status - 1]
    more = (details[k : k + 1].view(buffer.dtype)[0] for k, buffer in enumerate(stop.more, 1))
    return stop.exception(int(details[0]), *more)
