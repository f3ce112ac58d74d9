"""The Triton kernel for each step of a host program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from emitters.triton.epilogue import Epilogue
from emitters.triton.kernel import Promises, write_kernel
from emitters.triton.kernel_family import KernelFamily
from emitters.triton.matmul import Hardware, Problem, Style, matmul_kernel
from emitters.triton.matmul_family import MatmulFamily
from emitters.triton.sizes import is_symbolic
from emitters.triton.text import new_namer
from emitters.triton.tiling import USUAL, Leaning, choose_tiling
from emitters.triton.variants import Family, Grid
from refcomp.runtime.executor import ALIGNMENT, operands
from refcomp.schedule.loops import Buffer, Kernel, Load, Role, Store, statements
from refcomp.schedule.program import Attend, Launch, Product
from refcomp.shapes.affine import constant_part, exact_quotient

RoutineStep = Launch | Product


@dataclass(frozen=True)
class Setting:
    """What the text of a kernel depends on, its step aside."""

    name: str  # of the program
    allow_tf32: bool = False
    interpreted: bool = False
    hardware: Hardware | None = None


@dataclass(frozen=True)
class TunedLaunch(Launch):
    leaning: Leaning = USUAL


@dataclass(frozen=True)
class TunedProduct(Product):
    style: Style | None = None


@dataclass(frozen=True)
class LibraryProduct(Product):
    """For cuBLAS. It has a Triton kernel only for the calls that cuBLAS cannot take."""

    runner = "cuBLAS"


def write_launches(
    steps: Sequence[RoutineStep], setting: Setting, unaligned: Collection[Buffer] = ()
) -> list[Grid | Family]:
    """One for each step. Steps that do the same share a kernel."""
    keys = [_work(step, setting) for step in steps]
    alike: dict[Hashable, list[Any]] = defaultdict(list)
    for key, step in zip(keys, steps):
        alike[key].append(step)

    namer = new_namer()
    written: dict[Hashable, Grid | Family] = {}
    for key, group in alike.items():
        step = group[0]
        aligned = frozenset.intersection(*(aligned_operands(each, unaligned) for each in group))
        if isinstance(step, Launch):
            written[key] = _for_kernel(step.kernel, namer.fresh(step.kernel.name), group, aligned)
            continue
        problem, name = problem_of(step, setting), f"{setting.name[:16]}_matmul"
        if variables := variables_of(step):
            written[key] = MatmulFamily(problem, namer.fresh(name), variables, setting.interpreted)
        else:
            name = namer.fresh(f"{name}_{problem.m}_{problem.n}_{problem.k}")
            style, later = getattr(step, "style", None), [k - 3 for k in aligned if k >= 3]
            written[key] = matmul_kernel(
                problem,
                name,
                aligned >= {0, 1, 2},
                setting.interpreted,
                style,
                epilogue_of(step),
                later,
            )
    return [written[key] for key in keys]


def _for_kernel(
    kernel: Kernel, name: str, launches: Sequence[Launch], aligned: frozenset[int]
) -> Grid | Family:
    overwrites = _overwrites(kernel, launches)
    if is_symbolic(kernel):
        return KernelFamily(kernel, name, overwrites)
    offsets = {p: constant_part(at) for p, (_, at) in zip(kernel.parameters, launches[0].arguments)}
    tiling = choose_tiling(kernel, offsets, {}, getattr(launches[0], "leaning", USUAL))
    return write_kernel(kernel, name, tiling, Promises(aligned), overwrites)


def _work(step: RoutineStep, setting: Setting) -> Hashable:
    """What the step does, apart from where."""
    if isinstance(step, Launch):
        return step.kernel, getattr(step, "leaning", USUAL)
    return problem_of(step, setting), epilogue_of(step), getattr(step, "style", None)


def problem_of(step: Product, setting: Setting) -> Problem:
    a, b, c = step.a.layout, step.b.layout, step.c.layout
    return Problem(
        m=c.shape[-2],
        n=c.shape[-1],
        k=a.shape[-1],
        batch=tuple(zip(c.shape[:-2], a.strides, b.strides, c.strides)),
        strides=(a.strides[-2:], b.strides[-2:], c.strides[-2:]),
        dtype=step.a.buffer.dtype,
        result_dtype=step.c.buffer.dtype,
        allow_tf32=setting.allow_tf32,
        hardware=setting.hardware,
        has_bytes=step.b.buffer.dtype != step.a.buffer.dtype,
    )


def variables_of(step: Product) -> dict[Any, int]:
    """The position among the step's operands of each variable in its sizes."""
    return {
        x.variable: k for k, (x, _) in enumerate(operands(step)) if x.variable and not step.epilogue
    }


def epilogue_of(step: Product) -> Epilogue | None:
    if not (launch := step.epilogue):
        return None
    behind = zip(launch.kernel.parameters, launch.arguments)
    (product,) = (parameter for parameter, (buffer, _) in behind if buffer is step.c.buffer)
    overwrites = _overwrites(launch.kernel, [launch])
    is_replaced = any(isinstance(x, Store) and x.buffer is product for x in launch.kernel.body)
    is_stored = step.is_read_later and not is_replaced
    return Epilogue(launch.kernel, product, is_stored, frozenset(overwrites - {product}))


def aligned_operands(step: RoutineStep | Attend, unaligned: Collection[Buffer]) -> frozenset[int]:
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
