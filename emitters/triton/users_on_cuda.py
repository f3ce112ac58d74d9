"""Compiles, tunes and launches a user's kernel on a CUDA GPU."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from emitters.triton import toolchain
from emitters.triton.source import parameter_format
from emitters.triton.users import Bound, Parameter, UserRoutine
from refcomp.errors import RefcompError
from refcomp.runtime import cache
from refcomp.runtime.cuda.driver import gpu
from refcomp.runtime.cuda.kernels import Kernel
from refcomp.runtime.cuda.memory import Block
from refcomp.runtime.cuda.timing import seconds_of
from refcomp.user_kernels import KernelDefinition, Variant

_REMEMBERED = 64  # launches, by their addresses and numbers

_built: weakref.WeakKeyDictionary[KernelDefinition, dict[str, Kernel]] = weakref.WeakKeyDictionary()

Resolved = tuple[Kernel, Any, tuple[Any, ...]]


class OnCuda:
    def __init__(self, routine: UserRoutine) -> None:
        self._routine, self._definition = routine, routine.definition
        self._known: dict[tuple[Any, ...], Resolved] = {}

    def launch(self, *operands: Any) -> None:
        _launch(self.resolve(*operands, may_tune=True))

    def resolve(self, *operands: Any, may_tune: bool = False) -> Resolved:
        """A graph is made before the kernel's inputs are, so tuning waits for a direct launch."""
        if (found := self._known.get(operands)) is None:
            variants, verdicts = self._routine.variants, self._definition.verdicts
            key = self._routine.tuning_key(operands) if len(variants) > 1 else None
            if key and key not in verdicts:
                if not may_tune:
                    raise self._definition.refusal("has not been tuned yet")
                verdicts[key] = self._fastest(operands)
            found = self._resolved(variants[verdicts[key] if key else 0], operands)
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            if not any(type(x) is float and x == 0 for x in operands):  # -0.0 would equal it
                self._known[operands] = found
        return found

    def _resolved(self, variant: Variant, operands: Sequence[Any]) -> Resolved:
        bound, built = (
            self._routine.bound(variant, operands),
            _built.setdefault(self._definition, {}),
        )
        if (key := repr((bound.parameters, bound.options))) not in built:
            try:
                built[key] = _build(self._definition, bound)
            except RefcompError as error:
                error.location = self._routine.step.location
                raise
        return built[key], bound.grid if all(bound.grid) else 0, bound.values

    def _fastest(self, operands: Sequence[Any]) -> int:
        """Every run starts from what the written arrays hold now, and so does the real one."""
        candidates, failures = {}, []
        for k, variant in enumerate(self._routine.variants):
            try:
                candidates[k] = self._resolved(variant, operands)
            except _TooLarge as error:
                failures.append(error)
        if not candidates:
            raise failures[0]
        device, spans = gpu(), self._routine.spans(operands, is_written=True)
        saved = [(start, Block(end - start), end - start) for start, end in spans]
        for start, block, nbytes in saved:
            device.call("cuMemcpyDtoDAsync", block.pointer, start, nbytes, device.stream)

        def run(candidate: Resolved) -> None:
            _launch(candidate)
            for start, block, nbytes in saved:
                device.call("cuMemcpyDtoDAsync", start, block.pointer, nbytes, device.stream)

        seconds = seconds_of([functools.partial(run, each) for each in candidates.values()])
        return list(candidates)[seconds.index(min(seconds))]


def _launch(resolved: Resolved) -> None:
    kernel, grid, values = resolved
    if grid:
        kernel.on_axes(grid, values)


class _TooLarge(RefcompError):
    pass


def _build(definition: KernelDefinition, bound: Bound) -> Kernel:
    compiled = compiled_by_triton(definition, bound, gpu().capability)
    needs = compiled.metadata
    if needs.shared > gpu().shared_bytes_limit:
        raise _TooLarge(
            f"The kernel {definition.name} needs {needs.shared} bytes of shared memory, and this "
            f"GPU has {gpu().shared_bytes_limit}.",
            "Use smaller blocks, or fewer stages.",
        )
    formats = [parameter_format(x.kind) for x in bound.parameters if x.kind != "constexpr"]
    sizes = toolchain.WARP_SIZE * needs.num_warps, needs.shared, needs.global_scratch_size
    return Kernel(compiled.asm["cubin"], needs.name, formats, *sizes)


def compiled_by_triton(definition: KernelDefinition, bound: Bound, capability: int) -> Any:
    """Pointers that must not be written are constant ones, unless the kernel mixes the two."""
    try:
        try:
            return _compiled(definition, bound, capability, bound.parameters)
        except Exception as error:
            if "store to a constant pointer" in toolchain.explain(error):
                raise definition.undeclared_write() from error
        plain = [x._replace(is_read_only=False) for x in bound.parameters]
        return _compiled(definition, bound, capability, plain)
    except RefcompError:
        raise
    except Exception as error:
        problem = f"does not compile:\n{toolchain.explain(error)}"
        raise definition.refusal(problem, "Correct the kernel.") from error


def _compiled(
    definition: KernelDefinition, bound: Bound, capability: int, parameters: Sequence[Parameter]
) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    named = dict(zip(definition.function.arg_names, parameters))
    source = ASTSource(
        definition.function,
        {k: x.kind.replace("*", "*k") if x.is_read_only else x.kind for k, x in named.items()},
        {k: x.value for k, x in named.items() if x.kind == "constexpr"},
        {(k,): [["tt.divisibility", 16]] for k, x in enumerate(parameters) if x.is_multiple},
    )
    with toolchain.triton_caching_in(str(cache.folder() / "triton")):
        target = GPUTarget("cuda", capability, toolchain.WARP_SIZE)
        return triton.compile(source, target, dict(bound.options))
