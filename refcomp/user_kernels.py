"""What is known about a user's Triton kernel, and about each way to launch it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from refcomp.errors import RefcompError

OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")


@dataclass(frozen=True, eq=False)
class KernelDefinition:
    """Triton's objects are told apart by their attributes, so that it need not be imported."""

    function: Any  # what `@triton.jit` made
    layers: tuple[Any, ...]  # the autotuners and heuristics around that, outermost first
    mutates: frozenset[str]
    run_alone: Callable[..., None]  # launches it from a program that is not Triton's
    verdicts: dict[Any, int] = field(default_factory=dict)  # the fastest variant, by tuning key

    @staticmethod
    def of(kernel: Any, mutates: Iterable[str], run_alone: Callable[..., None]) -> KernelDefinition:
        layers = []
        while hasattr(kernel, "arg_names") and hasattr(getattr(kernel, "fn", None), "arg_names"):
            layers.append(kernel)
            kernel = kernel.fn
        if not (hasattr(kernel, "arg_names") and inspect.isfunction(getattr(kernel, "fn", None))):
            raise RefcompError(
                f"rc.triton_kernel cannot take a {type(kernel).__name__}.",
                "Pass a function that is decorated with @triton.jit.",
            )
        made = KernelDefinition(kernel, tuple(layers), frozenset(mutates), run_alone)
        if unknown := made.mutates - set(kernel.arg_names):
            raise made.refusal(f"has no parameter {min(map(repr, unknown))}, which `mutates` names")
        if not made.mutates:
            raise made.refusal("would have no result", "Name what it writes to in `mutates`.")
        for layer in (each for each in layers if is_autotuner(each)):
            hooks = [layer.user_defined_pre_hook, layer.user_defined_post_hook]
            if any(hooks) or any(config.pre_hook for config in layer.configs):
                raise made.refusal("has a hook for autotuning", "Do that work before the launch.")
        return made

    @property
    def name(self) -> str:
        return str(self.function.fn.__name__)

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function.fn)

    @property
    def tuning_keys(self) -> list[str]:
        return [key for layer in self.layers if is_autotuner(layer) for key in layer.keys]

    def is_constexpr(self, name: str) -> bool:
        annotation = self.signature.parameters[name].annotation
        return "constexpr" in str(getattr(annotation, "__name__", annotation))

    def refusal(self, problem: str, advice: str = "Correct the call.") -> RefcompError:
        return RefcompError(f"The kernel {self.name} {problem}.", advice)

    def undeclared_write(self) -> RefcompError:
        problem = "writes outside the arguments that it declares"
        return self.refusal(problem, "Name each parameter that it writes to in `mutates`.")


def is_autotuner(layer: Any) -> bool:
    return hasattr(layer, "configs")


@dataclass(frozen=True)
class Given:
    """A value that the launch brings: of its arrays and scalars, and then its integers."""

    position: int


@dataclass(frozen=True)
class Constexpr:
    value: Any


@dataclass(frozen=True)
class Variant:
    """One configuration of one launch. What is neither `Given` nor `Constexpr` is a number."""

    arguments: dict[str, Any]
    grid: tuple[Given | int, ...]
    options: dict[str, Any]
