"""A step with symbolic sizes has a family of kernels, of which each launch picks one.

A variant is written and built when it is first picked. The sizes are parameters of every variant,
so what tells them apart is only what Triton must know beforehand: tiles, and the width of loads
and of indices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from emitters.triton.machines import Launcher
from emitters.triton.source import KernelSource
from refcomp.runtime.executor import ALIGNMENT, Routine
from refcomp.shapes.affine import Affine, Atom, Size, Variable, as_python
from refcomp.shapes.guesses import typical

Numbers: TypeAlias = tuple[int, ...]

# Picking a variant takes several microseconds, so it is remembered for this many sets of sizes.
_REMEMBERED = 1024


class Grid(NamedTuple):
    kernel: KernelSource
    programs: Size
    sizes: tuple[Size, ...] = ()  # its last parameters, after the step's own


class Family(Hashable, Protocol):
    variables: dict[Variable, int]  # the position of each among the step's operands
    vector_pointers: frozenset[int]  # the positions of the pointers whose alignment counts
    passed: int  # how many of the operands, from the first, the kernel takes
    measures: tuple[Size, ...]

    def choose(self, measures: Numbers, is_aligned: bool) -> Hashable:
        """The variant for these values of the measures."""

    def write(self, variant: Any) -> Grid: ...


def typical_variant(family: Family) -> Grid:
    values = [typical(Affine.of(variable)) for variable in family.variables]
    return family.write(family.choose(_evaluator(family, family.measures)(*values), True))


def dispatcher(
    family: Family, load: Callable[[KernelSource], Launcher]
) -> tuple[Routine, Callable[..., Any]]:
    """The routine, and a function that gives its launcher, programs and arguments instead."""
    measure = _evaluator(family, family.measures)

    @functools.cache
    def build(variant: Hashable) -> tuple[Launcher, Callable[..., Numbers]]:
        kernel, programs, sizes = family.write(variant)
        return load(kernel), _evaluator(family, (programs, *sizes))

    @functools.lru_cache(_REMEMBERED)
    def pick(is_aligned: bool, *values: int) -> tuple[Launcher, int, list[int]]:
        launcher, evaluate = build(family.choose(measure(*values), is_aligned))
        programs, *sizes = evaluate(*values)
        return launcher, programs, sizes

    # Written out, since looping over the operands would add a microsecond to every launch.
    operands = range(max(family.passed, 1 + max(family.variables.values())))
    low_bits = " | ".join(["0", *(f"v{k}" for k in family.vector_pointers)])
    picking = f"pick(not ({low_bits}) % {ALIGNMENT}, {_listed(family.variables.values())})"
    passed = f"{_listed(operands[: family.passed])}, *sizes"
    text = f"""
def launch({_listed(operands)}):
    launcher, programs, sizes = {picking}
    launcher(programs, {passed})

def resolve({_listed(operands)}):
    launcher, programs, sizes = {picking}
    return launcher, programs, ({passed})
"""
    namespace: dict[str, Callable[..., Any]] = {"pick": pick}
    exec(text, namespace)
    return namespace["launch"], namespace["resolve"]


def _evaluator(family: Family, sizes: Sequence[Size]) -> Callable[..., Numbers]:
    """A function from the family's variables to the sizes."""
    names: dict[Atom, str] = {variable: f"v{k}" for variable, k in family.variables.items()}
    results = "".join(f"{as_python(size, names.__getitem__)}, " for size in sizes)
    function: Callable[..., Numbers] = eval(f"lambda {', '.join(names.values())}: ({results})", {})
    return function


def _listed(positions: Iterable[int]) -> str:
    return ", ".join(f"v{k}" for k in positions)
