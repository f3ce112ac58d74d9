"""Writes the host program as one C function, so that a call from Python is one call.

This file has the function's frame: its arguments, its memory, and its one way out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from emitters.c import interface
from emitters.c.kernels import WrittenKernel
from emitters.c.launches import THRESHOLDS
from emitters.c.sizes import as_checked_c
from emitters.c.spelling import Needs, stored_type
from emitters.c.steps import StepWriter, array_data
from refcomp.ir.types import short_name
from refcomp.schedule.loops import Kernel, Role
from refcomp.schedule.program import Assign, Launch, Program, Repeat, all_steps
from refcomp.shapes.affine import bounds, is_static

_STACK_BYTES = 16 * 1024
# The optimiser is quadratic in a function's length: it took 14 s over 3,600 launches and products.
_OPTIMISED_STEPS = 200


def write_host(
    program: Program,
    kernels: Mapping[Kernel, WrittenKernel],
    needs: Needs,
    timed: Sequence[object] | None,
) -> str:
    """A kernel that is not among `kernels` has no loop, and is written where it is launched."""
    writer = _HostWriter(program, kernels, needs)
    writer.clocks = None if timed is None else {id(step): k for k, step in enumerate(timed)}
    return writer.write()


class _HostWriter(StepWriter):
    def write(self) -> str:
        code, program = self.code, self.program
        if not all(is_static(kernel.work) for kernel in self.kernels.values()):
            code.line(THRESHOLDS)
        self._arguments()
        code.line("")
        if self._is_long_list_of_calls():
            code.line("RC_UNOPTIMISED")
        elif interface.has_loops(program):
            code.line("RC_VECTORISED")
        with code.block(
            f"int {interface.ENTRY}(const struct rc_values *given, const struct rc_arrays *arrays)"
        ):
            code.line("const rc_runtime *runtime = given->runtime;")
            self._unpack()
            is_large = bounds(program.scratch_bytes)[1] > _STACK_BYTES
            is_allocated = is_large and not interface.callouts(program)
            self._scratch(is_allocated)
            self._locals()
            self.steps(program.steps)
            code.line("done:")
            self._hand_back()
            if is_allocated:
                code.line("runtime->release(scratch);")
            code.line("return status;")
        return str(code)

    def _is_long_list_of_calls(self) -> bool:
        steps = list(all_steps(self.program.steps))
        return len(steps) > _OPTIMISED_STEPS and all(
            self._is_call(x) for x in steps if isinstance(x, Repeat | Assign | Launch)
        )

    def _arguments(self) -> None:
        code, program = self.code, self.program
        with code.block("struct rc_values", closing="};"):
            code.line("void *entry;")
            code.line("const rc_runtime *runtime;")
            for declaration in interface.libraries(program):
                code.line(f"{declaration};")
            if self.clocks is not None:
                code.line("i64 (*rc_clocks)[2];")
            if interface.calls_back(program):
                code.line("rc_callback callback;")
                code.line("void *caller;")
            for buffer in interface.passed_values(program):
                code.line(f"{stored_type(buffer.dtype)} {self.names[buffer]};")
        with code.block("struct rc_arrays", closing="};"):
            for name in ["detail", *(self.names[b] for b in interface.passed_arrays(program))]:
                code.line(f"void *{name};")
            if interface.callouts(program):
                code.line("void *scratch;")

    def _unpack(self) -> None:
        for buffer in interface.passed_values(self.program):
            name = self.names[buffer]
            self.code.line(f"{stored_type(buffer.dtype)} {name} = given->{name};")
        for buffer in interface.passed_arrays(self.program):
            name, element = self.names[buffer], stored_type(buffer.dtype)
            if buffer.role is not Role.SCALAR:
                self.code.line(f"{element} *{name} = {array_data(f'arrays->{name}')};")

    def _scratch(self, is_allocated: bool) -> None:
        code, program = self.code, self.program
        if is_allocated:
            size = as_checked_c(program.scratch_bytes, self.leaf)
            code.line(f"char *scratch = runtime->allocate({size});")
            code.line("if (!scratch) return RC_OUT_OF_MEMORY;")
        elif interface.callouts(program):
            code.line(f"char *scratch = {array_data('arrays->scratch')};")
            code.line("scratch += -(u64)scratch % 64;")
        elif program.temporaries:
            code.line(f"_Alignas(64) char scratch[{max(bounds(program.scratch_bytes)[1], 1)}];")
        for buffer, offset in program.temporaries.items():
            name, place = self.names[buffer], f"{self.size(offset)}, {self.size(buffer.size)}"
            code.line(f"RC_TEMPORARY({stored_type(buffer.dtype)}, {name}, {place});")

    def _locals(self) -> None:
        code, program, names = self.code, self.program, self.names
        for buffer in program.registers:
            code.line(f"{short_name(buffer.dtype)} {names[buffer]} = 0;")
        late = (place.buffer for place in interface.late_outputs(program).values())
        for buffer in (*program.growing, *late):
            code.line(f"{stored_type(buffer.dtype)} *{names[buffer]} = 0;")
        for room in self.rooms.values():
            code.line(f"i64 {room} = 0;")
        for each in program.homecomings:
            element = stored_type(each.home.dtype)
            code.line(f"{element} *const {names[each.home]} = {names[each.buffer]};")
        if interface.has_loops(program):
            code.line("i64 fuel = RC_FUEL, deadline = 0;")
        code.line("int status = 0;")

    def _hand_back(self) -> None:
        code, names = self.code, self.names
        for each in self.program.homecomings:
            with code.block(f"if ({names[each.buffer]} != {names[each.home]})"):
                self.launch(each.copy)
        for buffer in (place.buffer for place in self.program.outputs):
            if buffer.role is Role.SCALAR:
                data = array_data(f"arrays->{names[buffer]}")
                code.line(f"*({stored_type(buffer.dtype)} *){data} = {names[buffer]};")
        for buffer in self.program.growing:
            code.line(f"runtime->release({names[buffer]});")
