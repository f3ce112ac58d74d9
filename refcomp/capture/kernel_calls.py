"""Records the launch of a user's Triton kernel: a call that writes, with each way to launch it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.callouts import Outputs, record
from refcomp.capture.objects import Function, Instance, unwrapped
from refcomp.capture.parts import lifted
from refcomp.custom import ArraySpec
from refcomp.errors import RefcompError
from refcomp.ir.graph import Graph, Node
from refcomp.ir.ops.calls import Callee
from refcomp.ir.types import Array, Kind, Type
from refcomp.numpy_api.traced import Traced, concrete, operand, size_of
from refcomp.shapes.affine import Size
from refcomp.user_kernels import OPTIONS, Constexpr, Given, KernelDefinition, Variant, is_autotuner

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

Meta = dict[str, Any]


class UserKernel(Callee):
    is_effectful, is_checked, is_kernel = False, False, True

    def __init__(
        self,
        definition: KernelDefinition,
        variants: list[Variant],
        kinds: list[Kind],
        written: set[int],
    ) -> None:
        self.definition, self.name, self.variants = definition, definition.name, variants
        self.kinds, self.written = kinds, written

    def __call__(self, arrays: list[Array]) -> Sequence[Any]:
        given = [
            x if kind is Kind.ARRAY else x.item() if kind is Kind.PYTHON else x[()]
            for x, kind in zip(arrays, self.kinds)
        ]
        self.definition.run_alone(self, given, [int(x) for x in arrays[len(given) :]])
        return ()

    def pullback(self, node: Node, types: Sequence[Type]) -> Graph:
        raise RefcompError(
            f"The kernel {self.name} has no gradient.",
            "Launch it in an rc.custom_op(inline=True) that has a def_vjp, or use "
            "rc.stop_gradient.",
            node.location,
        )

    def batched(self, node: Node, length: Size, is_batched: Sequence[bool]) -> None:
        return None


def launch(tracer: Tracer, kernel: Instance, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    definition: KernelDefinition = kernel._real.definition
    tracer.outside.guard("{}.definition is {}", kernel._source, definition)
    names = definition.function.arg_names
    if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
        raise definition.refusal("is given too many arguments, or one twice")
    metas = [dict(zip(names, args)) | kwargs]
    for layer in definition.layers:
        metas = [each for meta in metas for each in _through(tracer, definition, layer, meta)]
    launches = _Launches(tracer, definition)
    variants = launches.numbered([launches.variant(meta, grid) for meta in metas])
    kinds = [x.kind for x in launches.given]
    callee = UserKernel(definition, variants, kinds, launches.written)
    _record(tracer, callee, launches.given, launches.numbers)


def relaunch(tracer: Tracer, callee: Instance, given: list[Any], numbers: list[Any]) -> None:
    """The same launch, of other arrays."""
    tracer.outside.guard("{} is {}", callee._source, callee._real)
    operands = [operand(tracer.recorder, x) for x in given]
    _record(tracer, callee._real, operands, list(map(size_of, numbers)))


def _record(tracer: Tracer, callee: UserKernel, given: list[Traced], numbers: list[Size]) -> None:
    nothing = Outputs(tracer.recorder, callee.name, None)
    record(tracer.recorder, callee, given, callee.written, nothing, tuple(numbers))


def _through(tracer: Tracer, definition: KernelDefinition, layer: Any, meta: Meta) -> list[Meta]:
    """What an autotuner or a set of heuristics may pass on."""
    if not is_autotuner(layer):
        meta = dict(meta)
        for name, heuristic in layer.values.items():
            meta[name] = tracer.call(lifted(tracer, heuristic), (dict(meta),), {})
        return [meta]
    configs = layer.configs
    if layer.early_config_prune:
        configs = layer.early_config_prune(configs, {k: _plain(tracer, x) for k, x in meta.items()})
    if not configs or any(meta.keys() & config.kwargs for config in configs):
        raise definition.refusal("has no configuration, or is given an argument that one sets")
    return [meta | config.all_kwargs() for config in configs]


def _plain(tracer: Tracer, x: Any) -> Any:
    """The real value, under a guard. Triton's dtypes and functions are known by their identity."""
    if isinstance(x, Traced) and x.kind is Kind.ARRAY:
        return ArraySpec(concrete(x.shape), x.dtype)  # type: ignore[attr-defined]
    if isinstance(x, Instance | Function) and x._source:
        tracer.outside.guard("{} is {}", x._source, x._real)
        return x._real
    return tuple(_plain(tracer, item) for item in x) if type(x) is tuple else concrete(unwrapped(x))


class _Launches:
    """Gathers what the variants of one launch need at run time."""

    def __init__(self, tracer: Tracer, definition: KernelDefinition) -> None:
        self._tracer, self._definition = tracer, definition
        self.given: list[Traced] = []
        self.written: set[int] = set()
        self.numbers: list[Size] = []

    def variant(self, meta: Meta, grid: Any) -> Variant:
        definition, tracer = self._definition, self._tracer
        parameters = definition.signature.parameters
        options = {k: _plain(tracer, x) for k, x in meta.items() if k not in parameters}
        if unknown := options.keys() - OPTIONS:
            raise definition.refusal(f"has no parameter {min(unknown)}")
        if options.get("num_ctas", 1) != 1:
            raise definition.refusal("asks for a cluster of programs", "Leave out num_ctas.")
        defaults = {k: x.default for k, x in parameters.items() if x.default is not x.empty}
        if missing := parameters.keys() - (meta := defaults | meta).keys():
            raise definition.refusal(f"is not given its {min(missing)}")
        sizes = grid if isinstance(grid, tuple | list) else tracer.call(grid, (dict(meta),), {})
        if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= 3:
            raise definition.refusal("needs a grid of one, two or three ints")
        arguments = {name: self._argument(name, meta[name]) for name in parameters}
        return Variant(arguments, tuple(map(self._integer, (*sizes, 1, 1)[:3])), options)

    def _argument(self, name: str, x: Any) -> Any:
        is_array = isinstance(x, Traced) and x.kind is Kind.ARRAY
        if x is None or (self._definition.is_constexpr(name) and not is_array):
            return Constexpr(_plain(self._tracer, x))
        if (cls := self._tracer.type_of(x)) is int:
            return self._integer(x)
        if not (isinstance(x, Traced) or issubclass(cls, bool | float | np.generic)):
            raise self._definition.refusal(f"cannot take a {cls.__name__} as its {name}")
        x = operand(self._tracer.recorder, x)
        position = next((k for k, y in enumerate(self.given) if y is x), len(self.given))
        self.given[position : position + 1] = [x]
        if is_array and name in self._definition.mutates:
            self.written.add(position)
        return Given(position)

    def _integer(self, x: Any) -> Given | int:
        """Until all the others are known, these count from -1 down."""
        if isinstance(size := size_of(x), int):
            return size
        self.numbers += [size] * (size not in self.numbers)
        return Given(~self.numbers.index(size))

    def numbered(self, variants: list[Variant]) -> list[Variant]:
        def final(x: Any) -> Any:
            return (
                Given(len(self.given) + ~x.position) if type(x) is Given and x.position < 0 else x
            )

        return [
            Variant(
                {k: final(x) for k, x in v.arguments.items()}, tuple(map(final, v.grid)), v.options
            )
            for v in variants
        ]
