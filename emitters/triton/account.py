"""For `explain`: how the steps of a program reach the GPU, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from emitters.triton.launches import LibraryProduct, variables_of
from emitters.triton.tiling import nests_of
from refcomp.schedule.program import (
    Branch,
    Callout,
    Invocation,
    Launch,
    Product,
    Program,
    Repeat,
    Series,
    Step,
    Transfer,
    all_steps,
    blocks_of,
)
from refcomp.schedule.waiting import waits
from refcomp.shapes.affine import is_static


def can_be_node(step: Launch | Product) -> bool:
    return not (isinstance(step, LibraryProduct) and variables_of(step))


def account_of(program: Program, has_graphs: bool) -> str:
    return "\n".join(_lines(program.steps, has_graphs, "")) or "Nothing is launched."


def _lines(steps: Iterable[Step], has_graphs: bool, indent: str) -> Iterator[str]:
    for step in steps:
        if text := _text(step, has_graphs):
            yield f"{indent}{step.location}: {text}"
        for block in () if isinstance(step, Series) else blocks_of(step):
            yield from _lines(block, has_graphs, indent + "    ")


def _text(step: Step, has_graphs: bool) -> str:
    match step:
        case Series():
            return _graph_text(list(all_steps(step.body)))
        case Launch() | Product():
            name = step.kernel.name if isinstance(step, Launch) else "a product"
            why = "a graph would hold nothing else" if has_graphs else "graphs are off"
            if not can_be_node(step):
                why = "cuBLAS picks other kernels as the sizes change"
            return (
                f"{name}{' by cuBLAS' * isinstance(step, LibraryProduct)}, launched directly: {why}"
            )
        case Transfer(op):
            return f"{op.name}: its {type(step).__name__.lower()}, which NCCL queues on a CUDA GPU"
        case Callout(op) if op:
            return f"{op.name} runs in Python, on copies of its arrays: the host waits for the GPU"
        case Invocation(op):
            return f"{op.name}, launched directly"
        case Branch() | Repeat():
            why = f": {step.why_on_host}" * bool(step.why_on_host)
            kind = "loop" if isinstance(step, Repeat) else "branch"
            return f"a {kind} on the host{', which waits for the GPU' * waits(step)}{why}"
    return "the host waits for the GPU" * waits(step)


def _graph_text(steps: list[Step]) -> str:
    kinds = {"kernel": 0, "cuBLAS product": 0, "branch": 0, "loop": 0}
    for step in steps:
        kinds["cuBLAS product"] += isinstance(step, LibraryProduct)
        kinds["kernel"] += isinstance(step, Launch | Product | Invocation) and not isinstance(
            step, LibraryProduct
        )
        kinds["branch"] += isinstance(step, Branch)
        kinds["loop"] += isinstance(step, Repeat)
    parts = [
        f"{n} {kind}{('es' if kind == 'branch' else 's') * (n > 1)}"
        for kind, n in kinds.items()
        if n
    ]
    has_sizes = any(map(_has_symbolic_size, steps))
    patched = "sizes, addresses and scalars" if has_sizes else "addresses and scalars"
    return f"one CUDA graph of {', '.join(parts)}, patched as {patched} change"


def _has_symbolic_size(step: Step) -> bool:
    if isinstance(step, Launch):
        return not is_static(*(axis.extent for nest in nests_of(step.kernel) for axis in nest))
    return isinstance(step, Product) and bool(variables_of(step))
