"""Writes the steps of the host program that compute: launches, assignments and products."""

from __future__ import annotations

import math
from collections.abc import Mapping

from emitters.c import products
from emitters.c.code import Code
from emitters.c.kernels import WrittenKernel
from emitters.c.sizes import as_c, grouped
from emitters.c.spelling import CNamer, Needs, stored_type
from emitters.c.values import ValueWriter
from refcomp.schedule.loops import Buffer, Expr, Kernel, Loop, Role, Store, walk
from refcomp.schedule.program import Assign, Attend, Launch, Place, Product, Program
from refcomp.shapes.affine import Atom, Size, bounds, product

# In estimated instructions. Waking the pool takes about 16 µs, so it is left asleep for less than
# about 40 µs of work.
_PARALLEL_COST, _CHUNK_COST = 200_000, 30_000
THRESHOLDS = f"enum {{ RC_PARALLEL_COST = {_PARALLEL_COST}, RC_CHUNK_COST = {_CHUNK_COST} }};"

_RESERVED = """given arrays runtime entry detail callback caller scratch status done arguments fuel
    deadline"""


def has_no_loop(kernel: Kernel) -> bool:
    return not kernel.grid and not any(isinstance(item, Loop) for item in kernel.body)


class LaunchWriter:
    def __init__(
        self, program: Program, kernels: Mapping[Kernel, WrittenKernel], needs: Needs
    ) -> None:
        self.program, self.kernels, self.needs, self.code = program, kernels, needs, Code()
        self.namer = CNamer(*_RESERVED.split(), *(kernel.name for kernel in kernels))
        buffers = [
            *(place.buffer for place in program.inputs),
            *(place.buffer for place in program.outputs),
            *program.constants,
            *program.temporaries,
            *program.registers,
            *program.growing,
        ]
        self.names = {buffer: self.namer.fresh(buffer.name) for buffer in dict.fromkeys(buffers)}
        for each in program.homecomings:
            self.names[each.home] = self.namer.fresh(f"{self.names[each.buffer]}_home")
        self.rooms = {b: self.namer.fresh(f"{self.names[b]}_room") for b in program.growing}
        self._variables: dict[Atom, str] = {
            buffer.variable: name for buffer, name in self.names.items() if buffer.variable
        }

    def leaf(self, atom: Atom) -> str:
        return self._variables[atom]

    def size(self, size: Size) -> str:
        return as_c(size, self.leaf)

    def scalar(self, buffer: Buffer) -> str:
        return "*" * (buffer.role is not Role.SCALAR) + self.names[buffer]

    def assign(self, step: Assign) -> None:
        writer = ValueWriter(self.needs, self.code, self.namer, self.names)
        for expr in walk([step.value])[:-1]:
            writer.define(expr)
        self.code.line(f"{self.names[step.register]} = {writer.text(step.value)};")

    def launch(self, step: Launch) -> None:
        if not (kernel := self.kernels.get(step.kernel)):
            return self._inline(step)
        name, items = step.kernel.name, step.for_host(kernel.items)
        arguments = ", ".join(self._pointer(*argument) for argument in step.arguments)
        work = self.work(step)
        if bounds(work)[1] < _PARALLEL_COST or items == 1:
            self.code.line(f"RC_RUN({name}, {self.size(items)}, {arguments});")
        elif isinstance(kernel.items, int) and isinstance(kernel.work, int):
            grain = math.ceil(_CHUNK_COST * kernel.items / kernel.work)
            self.code.line(f"RC_RUN_PARALLEL(runtime, {name}, {items}, {grain}, {arguments});")
        else:
            sizes = f"{self.size(items)}, {self.size(work)}"
            self.code.line(f"RC_RUN_SIZED({name}, {sizes}, {arguments});")

    def work(self, step: Launch | Product | Attend) -> Size:
        """An estimate of the instructions."""
        if isinstance(step, Attend):
            return product(step.parts.q.layout.shape) * step.key_count
        if isinstance(step, Product):
            return product(step.c.layout.shape) * (step.a.layout.shape[-1] + 1)
        return step.for_host(self.kernels[step.kernel].work)

    def _inline(self, step: Launch) -> None:
        pairs = list(zip(step.kernel.parameters, step.arguments))
        names = self.names | {own: self.names[buffer] for own, (buffer, _) in pairs}
        writer = ValueWriter(self.needs, self.code, self.namer, names, shows_lines=False)
        writer.offsets = {own: offset for own, (_, offset) in pairs}
        for item in step.kernel.body:
            if isinstance(item, Store):
                writer.store(item)
            elif isinstance(item, Expr):
                writer.define(item)

    def _pointer(self, buffer: Buffer, offset: Size) -> str:
        name = self.names[buffer]
        if buffer.role is Role.SCALAR:  # to a copy, so that the variable can stay in a register
            return f"&({stored_type(buffer.dtype)}){{{name}}}"
        if isinstance(offset, int):
            return f"{name} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else name
        return f"{name} + {grouped(self.size(offset))}"

    def product(self, step: Product) -> None:
        def listed(*sizes: Size) -> str:
            return ", ".join(map(self.size, sizes))

        def matrix(place: Place) -> str:
            data = self._pointer(place.buffer, place.layout.offset)
            return f"{{{data}, {listed(*place.layout.strides[-2:])}}}"

        a, b, c = step.a.layout, step.b.layout, step.c.layout
        (*batch, m, n), k = c.shape, a.shape[-1]
        fields = [listed(m, n, k), *map(matrix, (step.a, step.b, step.c))]
        if rows := [size for row in zip(batch, a.strides, b.strides, c.strides) for size in row]:
            fields += [str(len(batch)), f"(const i64[]){{{listed(*rows)}}}"]
        fields += [".is_b_packed = 1"] * products.is_packed(step.b)
        if later := step.epilogue:
            arguments = ", ".join(self._pointer(*argument) for argument in later.arguments)
            fields += [f".epilogue = {later.kernel.name}", f"(const void *[]){{{arguments}}}"]
        function = f"given->{products.name(*products.dtypes_of(step))}"
        self.code.line(f"RC_MULTIPLY({function}, {', '.join(fields)});")
