"""Makes a group of stores a kernel with parameters. Equal kernels become one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from refcomp.names import Namer
from refcomp.schedule.axes import loop_lists, simplify_axes
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.interleaving import interleaved
from refcomp.schedule.loops import (
    ArgFold,
    Argument,
    Buffer,
    Combining,
    Expr,
    Indexed,
    Indirect,
    Kernel,
    Load,
    Recurrence,
    Role,
    Store,
    needed_by,
)
from refcomp.schedule.nests import build_nest
from refcomp.schedule.printer import print_kernel
from refcomp.schedule.program import Launch
from refcomp.shapes.affine import (
    Affine,
    Atom,
    Size,
    Symbol,
    Variable,
    atoms,
    constant_part,
    substitute,
    terms,
    variables,
)

# With a pointer for each offset, the turns of an unrolled loop are launches of one kernel. A
# buffer that is used at more offsets than this gets one pointer, to save registers.
_MAX_POINTERS = 3


class Kernels:
    def __init__(
        self, name: str, exprs: Expressions, registers: dict[Variable, Buffer], streams: int = 1
    ) -> None:
        self.distinct: dict[tuple[bool, str], Kernel] = {}
        self._name, self._exprs, self._namer = name, exprs, Namer()
        self._registers, self._streams = registers, streams

    def launch(self, stores: list[Store], is_tiled: bool = False) -> Launch:
        stores = stores if is_tiled else simplify_axes(stores, self._exprs)
        if self._streams > 1:
            stores = interleaved(stores, self._exprs, self._streams)
        needed = needed_by(stores)
        offsets: dict[Buffer, dict[Size, None]] = defaultdict(dict)
        accesses: list[Load | Store] = [*(e for e in needed if isinstance(e, Load)), *stores]
        for access in accesses:
            offsets[access.buffer][_offset(access.index)] = None
        parameters: dict[tuple[Buffer, Size], Buffer] = {}

        def parameter(buffer: Buffer, offset: Size) -> Buffer:
            role = Role.SCALAR if buffer.role is Role.SCALAR else Role.PARAMETER
            return parameters.setdefault(
                (buffer, offset), replace(buffer, role=role, variable=None)
            )

        def relocate(buffer: Buffer, index: Size) -> tuple[Buffer, Size]:
            is_few = len(offsets[buffer]) <= _MAX_POINTERS
            offset = _offset(index) if is_few else min(offsets[buffer], key=constant_part)
            return parameter(buffer, offset), index - offset

        scalars: dict[Expr, Expr] = {
            expr: replace(expr, buffer=parameter(expr.buffer, 0))
            for expr in needed
            if isinstance(expr, Argument)
        }
        stores = self._exprs.rebuild(stores, replaced=scalars, relocate=relocate)
        # The kernel gets variables and axes of its own, so that it is the same wherever it is used.
        old_axes = dict.fromkeys(axis for axes in loop_lists(stores) for axis in axes)
        renamed: dict[Atom, Size] = {}
        for n, old in enumerate(_variables(stores, list(old_axes))):
            own = parameter(self._registers[old], 0).variable = Variable(f"n{n}", *old.bounds)
            renamed[old] = Affine.of(own)
        new_axes = {
            axis: Symbol(f"i{n}", substitute(axis.extent, renamed.get))
            for n, axis in enumerate(old_axes)
        }
        stores = self._exprs.rebuild(
            stores,
            indices=renamed | {old: Affine.of(new) for old, new in new_axes.items()},
            axes=lambda axes: tuple(new_axes[axis] for axis in axes),
            nested=True,
        )
        kernel = Kernel("", tuple(parameters.values()), *build_nest(stores), is_tiled)
        if (text := (is_tiled, print_kernel(kernel, anonymous=True))) not in self.distinct:
            self.distinct[text] = replace(kernel, name=self._name_for(stores))
        return Launch(self.distinct[text], tuple(parameters), stores[-1].location)

    def _name_for(self, stores: list[Store]) -> str:
        """Such as `softmax_max_sum`: the function, and what is notable in the kernel."""
        words = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
        notable = [
            "arg" * isinstance(expr, ArgFold) + words.get(expr.combine.__name__, "bits")
            for expr in needed_by(stores)
            if isinstance(expr, Combining)
        ]
        notable += ["scan" for expr in needed_by(stores) if isinstance(expr, Recurrence)]
        kinds = list(dict.fromkeys(notable))[:3] or ["scatter" if stores[0].is_scatter else "map"]
        return self._namer.fresh("_".join([self._name[:16], *kinds]))


def _offset(index: Size) -> Size:
    """The part of an address that is the same throughout the kernel."""
    parts = (Affine.of(atom) * coefficient for atom, coefficient in terms(index))
    moving = sum(p for p in parts if any(isinstance(a, Symbol | Indirect) for a in atoms(p)))
    # Beside a term such as `(i - n) // m`, the rest may point outside the buffer.
    start = substitute(moving, lambda atom: 0 if isinstance(atom, Symbol | Indirect) else None)
    return index - moving if isinstance(start, int) else 0


def _variables(stores: list[Store], axes: list[Symbol]) -> list[Variable]:
    indices = [expr.index for expr in needed_by(stores) if isinstance(expr, Indexed)]
    used = variables(*indices, *(store.index for store in stores), *(a.extent for a in axes))
    return sorted(used, key=lambda variable: variable.serial)
