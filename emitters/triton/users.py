"""Makes a routine of the launch of a user's kernel: picks its configuration, and specialises it.

As in Triton, a binary is built for each pattern of types, of ones and of multiples of 16.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from refcomp.errors import RefcompError
from refcomp.ir.types import DType, Kind
from refcomp.runtime.cuda.nodes import KernelNode, Recordable
from refcomp.runtime.executor import ALIGNMENT, Routine
from refcomp.schedule.program import UserLaunch
from refcomp.shapes.affine import evaluate
from refcomp.user_kernels import Constexpr, Given, KernelDefinition, Variant

Span = tuple[int, int]  # the first address, and one past the last


class Parameter(NamedTuple):
    """How the compiler sees an argument. `kind` is "constexpr", or a type such as "*fp32"."""

    kind: str
    is_multiple: bool = False
    is_read_only: bool = False
    value: Any = None


@dataclass(frozen=True)
class Bound:
    """One launch, with nothing left open. `values` are those that are not constexprs."""

    parameters: tuple[Parameter, ...]
    values: tuple[Any, ...]
    grid: tuple[int, ...]
    options: tuple[tuple[str, Any], ...]


def _type_name(dtype: DType) -> str:
    floats = {"bfloat16": "bf16", "bool": "u1"}
    prefix = "fp" if dtype.kind == "f" else dtype.kind
    return floats.get(dtype.name, f"{prefix}{8 * dtype.itemsize}")


class UserRoutine:
    """Is called with a number for each of the step's `operands`."""

    def __init__(self, step: UserLaunch) -> None:
        self.step, self.callee = step, step.op.callee
        self.definition: KernelDefinition = self.callee.definition  # type: ignore[attr-defined]
        self.variants: list[Variant] = self.callee.variants  # type: ignore[attr-defined]
        self._variables, self._count = step.variables, len(step.arguments)
        self._kinds = self.callee.kinds
        parameters = self.definition.signature.parameters
        self._annotated = {k: _annotated_type(x.annotation) for k, x in parameters.items()}
        self._plain = {
            x.name: (x.do_not_specialize, x.do_not_specialize_on_alignment)
            for x in getattr(self.definition.function, "params", ())
        }

    def _sizes(self, operands: Sequence[Any]) -> Callable[[Any], int]:
        known = dict(zip(self._variables, operands[self._count :]))
        return lambda size: evaluate(size, known)

    def _values(self, operands: Sequence[Any]) -> list[Any]:
        return [*operands[: self._count], *map(self._sizes(operands), self.step.op.numbers)]

    def bound(self, variant: Variant, operands: Sequence[Any]) -> Bound:
        given, parameters, values = self._values(operands), [], []
        for name, x in variant.arguments.items():
            if type(x) is Constexpr:
                parameters.append(Parameter("constexpr", value=x.value))
                continue
            value = given[x.position] if type(x) is Given else x
            parameters.append(self._parameter(name, x, value))
            values += [value] * (parameters[-1].kind != "constexpr")
        grid = tuple(given[n.position] if isinstance(n, Given) else n for n in variant.grid)
        if min(grid) < 0:
            raise self.definition.refusal(f"is given the grid {grid}")
        return Bound(tuple(parameters), tuple(values), grid, tuple(variant.options.items()))

    def _parameter(self, name: str, x: Any, value: Any) -> Parameter:
        is_plain, is_unaligned = self._plain.get(name, (False, False))
        may_tell = not (is_plain or is_unaligned)
        if type(x) is not Given or x.position >= self._count:
            if value == 1 and not (is_plain or self._annotated[name]):
                return Parameter("constexpr", value=1)
            kind = self._annotated[name] or ("i32" if -(2**31) <= value < 2**31 else "i64")
            return Parameter(kind, may_tell and kind[0] in "iu" and value % ALIGNMENT == 0)
        kind = _type_name(self.step.arguments[x.position].buffer.dtype)
        if self._kinds[x.position] is Kind.ARRAY:
            is_read_only = name not in self.definition.mutates
            return Parameter(f"*{kind}", may_tell and value % ALIGNMENT == 0, is_read_only)
        is_single = kind == "bf16" or (kind, self._kinds[x.position]) == ("fp64", Kind.PYTHON)
        return Parameter(self._annotated[name] or ("fp32" if is_single else kind))

    def spans(self, operands: Sequence[Any], is_written: bool) -> list[Span]:
        found, size = [], self._sizes(operands)
        for k, (place, argument) in enumerate(zip(self.step.arguments, self.step.op.arguments)):
            if (
                self._kinds[k] is Kind.ARRAY
                and argument[3] == is_written
                and size(place.layout.size)
            ):
                low, high = (size(x - place.layout.offset) for x in place.layout.span)
                itemsize = place.buffer.dtype.itemsize
                found.append((operands[k] + low * itemsize, operands[k] + high * itemsize))
        return found

    def tuning_key(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        given, arguments = self._values(operands), self.variants[0].arguments
        keys = (arguments.get(name) for name in self.definition.tuning_keys)
        values = (
            x if type(x) is not Given else self._is_array(x) or given[x.position] for x in keys
        )
        dtypes = (place.buffer.dtype for place in self.step.arguments)
        return *values, *dtypes, repr([(x.options, _constants(x)) for x in self.variants])

    def _is_array(self, x: Given) -> bool:
        return x.position < self._count and self._kinds[x.position] is Kind.ARRAY


def _constants(variant: Variant) -> list[Any]:
    return [x.value for x in variant.arguments.values() if type(x) is Constexpr]


def _annotated_type(annotation: Any) -> str:
    name = str(getattr(annotation, "name", annotation)).rpartition(".")[2]
    for long, short in (("uint", "u"), ("int", "i"), ("float", "fp"), ("fp", "fp")):
        if name.startswith(long) and name[len(long) :].isdecimal():
            return short + name[len(long) :]
    return ""


def routine_for(step: UserLaunch, machine: str) -> Routine:
    own = UserRoutine(step)
    if machine == "xpu":
        raise RefcompError(
            f"The kernel {step.op.name} cannot run on an XPU.",
            "Write it in NumPy, or use a CUDA GPU.",
            step.location,
        )
    if machine == "interpreter":
        from emitters.triton.interpreter import interpret_users

        return functools.partial(interpret_users, own)
    from emitters.triton.users_on_cuda import OnCuda

    on_cuda = OnCuda(own)
    return Recordable(on_cuda.launch).with_node(functools.partial(KernelNode, on_cuda.resolve))
