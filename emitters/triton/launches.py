"""The Triton kernel for each step of a host program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from emitters.triton.kernel import Promises, write_kernel
from emitters.triton.kernel_family import KernelFamily
from emitters.triton.library import library_product
from emitters.triton.matmul import Problem, matmul_kernel
from emitters.triton.matmul_family import MatmulFamily
from emitters.triton.sizes import is_symbolic
from emitters.triton.text import new_namer
from emitters.triton.tiling import choose_tiling
from emitters.triton.variants import Family, Grid
from refcomp.emitter import Options
from refcomp.runtime.executor import ALIGNMENT, Routine, callers_memory, operands, routine_steps
from refcomp.schedule.loops import Buffer, Kernel, Load, Role, statements
from refcomp.schedule.program import Launch, Product, Program
from refcomp.shapes.affine import constant_part, exact_quotient


def write_launches(
    program: Program, options: Options, inputs_aligned: bool, interpreted: bool
) -> list[Grid | Family]:
    """One for each of `routine_steps`. Steps that do the same share a kernel."""
    steps = routine_steps(program)
    unaligned = () if inputs_aligned else callers_memory(program)
    alike: dict[Kernel | Problem, list[Any]] = defaultdict(list)
    for step in steps:
        alike[_work(step, options)].append(step)

    namer = new_namer()
    written: dict[Kernel | Problem, Grid | Family] = {}
    for work, group in alike.items():
        aligned = frozenset.intersection(*(_aligned(step, unaligned) for step in group))
        if isinstance(work, Kernel):
            written[work] = _for_kernel(work, namer.fresh(work.name), group, aligned)
            continue
        name = namer.fresh(f"{program.name[:16]}_matmul")
        if variables := {
            b.variable: k for k, (b, _) in enumerate(operands(group[0])) if b.variable
        }:
            written[work] = MatmulFamily(work, name, variables, interpreted)
        else:
            written[work] = matmul_kernel(work, name, len(aligned) == 3, interpreted)
    return [written[_work(step, options)] for step in steps]


def library_routines(
    program: Program, options: Options, inputs_aligned: bool
) -> dict[int, Routine]:
    """For the products that cuBLAS takes, by their position among `routine_steps`."""
    unaligned = () if inputs_aligned else callers_memory(program)
    found = {}
    for position, step in enumerate(routine_steps(program)):
        if isinstance(work := _work(step, options), Problem) and (
            routine := library_product(work, len(_aligned(step, unaligned)) == 3)
        ):
            found[position] = routine
    return found


def _for_kernel(
    kernel: Kernel, name: str, launches: Sequence[Launch], aligned: frozenset[int]
) -> Grid | Family:
    overwrites = _overwrites(kernel, launches)
    if is_symbolic(kernel):
        return KernelFamily(kernel, name, overwrites)
    offsets = {p: constant_part(at) for p, (_, at) in zip(kernel.parameters, launches[0].arguments)}
    return write_kernel(
        kernel, name, choose_tiling(kernel, offsets, {}), Promises(aligned), overwrites
    )


def _work(step: Launch | Product, options: Options) -> Kernel | Problem:
    """What the step does, apart from where."""
    if isinstance(step, Launch):
        return step.kernel
    a, b, c = step.a.layout, step.b.layout, step.c.layout
    return Problem(
        m=c.shape[-2],
        n=c.shape[-1],
        k=a.shape[-1],
        batch=tuple(zip(c.shape[:-2], a.strides, b.strides, c.strides)),
        strides=(a.strides[-2:], b.strides[-2:], c.strides[-2:]),
        dtype=step.a.buffer.dtype,
        result_dtype=step.c.buffer.dtype,
        allow_tf32=options.allow_tf32,
    )


def _aligned(step: Launch | Product, unaligned: Collection[Buffer]) -> frozenset[int]:
    return frozenset(
        position
        for position, (buffer, offset) in enumerate(operands(step))
        if buffer.role is not Role.SCALAR
        and buffer not in unaligned
        and exact_quotient(offset * buffer.dtype.itemsize, ALIGNMENT) is not None
    )


def _overwrites(kernel: Kernel, launches: Sequence[Launch]) -> set[Buffer]:
    """The parameters that, in some launch, point into a buffer which the kernel loads from."""
    loading = {item.buffer for item in statements(kernel.body) if isinstance(item, Load)}
    found = set()
    for launch in launches:
        behind = {p: buffer for p, (buffer, _) in zip(kernel.parameters, launch.arguments)}
        loaded = {behind[parameter] for parameter in loading}
        found |= {parameter for parameter, buffer in behind.items() if buffer in loaded}
    return found
