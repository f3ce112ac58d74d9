"""The Triton kernel for each step of a host program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

from emitters.triton.kernel import write_kernel
from emitters.triton.matmul import matmul_kernel
from emitters.triton.source import KernelSource
from emitters.triton.text import new_namer
from emitters.triton.tiling import choose_tiling
from refcomp.emitter import Options
from refcomp.runtime.executor import ALIGNMENT, operands
from refcomp.schedule.loops import Buffer, Kernel, Load, Role, statements
from refcomp.schedule.program import Launch, Product, Program, Stop

# A kernel and its number of programs.
Grid: TypeAlias = tuple[KernelSource, int]


def write_launches(
    program: Program, options: Options, inputs_aligned: bool, interpreted: bool
) -> list[Grid]:
    """One for each launch and product, in order. Steps that do the same share a kernel."""
    steps = [step for step in program.steps if not isinstance(step, Stop)]
    alike: dict[Any, list[Any]] = defaultdict(list)
    for step in steps:
        alike[_work(step)].append(step)

    namer, written = new_namer(), {}
    for work, group in alike.items():
        aligned = frozenset.intersection(*(_aligned(step, inputs_aligned) for step in group))
        if isinstance(work, Kernel):
            offsets = {p: offset for p, (_, offset) in zip(work.parameters, group[0].arguments)}
            tiling, overwrites = choose_tiling(work, offsets), _overwrites(work, group)
            written[work] = write_kernel(work, namer.fresh(work.name), tiling, aligned, overwrites)
        else:
            written[work] = matmul_kernel(
                namer.fresh(f"{program.name[:16]}_matmul"),
                **dict(work),
                aligned=len(aligned) == 3,
                allow_tf32=options.allow_tf32,
                interpreted=interpreted,
            )
    return [written[_work(step)] for step in steps]


def _work(step: Launch | Product) -> Any:
    """What the step does, apart from where: its kernel, or a product's sizes and strides."""
    if isinstance(step, Launch):
        return step.kernel
    a, b, c = step.a.layout, step.b.layout, step.c.layout
    return (
        ("m", c.shape[-2]),
        ("n", c.shape[-1]),
        ("k", a.shape[-1]),
        ("batch", tuple(zip(c.shape[:-2], a.strides, b.strides, c.strides))),
        ("a_strides", a.strides[-2:]),
        ("b_strides", b.strides[-2:]),
        ("c_strides", c.strides[-2:]),
        ("dtype", step.a.buffer.dtype),
        ("result_dtype", step.c.buffer.dtype),
    )


def _aligned(step: Launch | Product, inputs_aligned: bool) -> frozenset[int]:
    return frozenset(
        position
        for position, (buffer, offset) in enumerate(operands(step))
        if buffer.role is not Role.SCALAR
        and (inputs_aligned or buffer.role is not Role.INPUT)
        and offset * buffer.dtype.itemsize % ALIGNMENT == 0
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
