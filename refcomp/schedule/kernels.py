"""Makes a group of stores a kernel with parameters. Equal kernels become one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from refcomp.names import Namer
from refcomp.schedule.axes import loop_lists, simplify_axes
from refcomp.schedule.expressions import Expressions
from refcomp.schedule.loops import (
    ArgFold,
    Argument,
    Buffer,
    Combining,
    Expr,
    Kernel,
    Load,
    Role,
    Store,
    needed_by,
)
from refcomp.schedule.nests import build_nest
from refcomp.schedule.printer import print_kernel
from refcomp.schedule.program import Launch
from refcomp.shapes.affine import Affine, Size, Symbol, constant_part

# With a pointer for each offset, the turns of an unrolled loop are launches of one kernel. A
# buffer that is used at more offsets than this gets one pointer, to save registers.
_MAX_POINTERS = 3


class Kernels:
    def __init__(self, name: str, exprs: Expressions) -> None:
        self.distinct: dict[str, Kernel] = {}
        self._name, self._exprs, self._namer = name, exprs, Namer()

    def launch(self, stores: list[Store]) -> Launch:
        stores = simplify_axes(stores, self._exprs)
        needed = needed_by(stores)
        offsets: dict[Buffer, set[int]] = defaultdict(set)
        accesses: list[Load | Store] = [*(e for e in needed if isinstance(e, Load)), *stores]
        for access in accesses:
            offsets[access.buffer].add(constant_part(access.index))
        parameters: dict[tuple[Buffer, int], Buffer] = {}

        def parameter(buffer: Buffer, offset: int) -> Buffer:
            role = Role.SCALAR if buffer.role is Role.SCALAR else Role.PARAMETER
            return parameters.setdefault((buffer, offset), replace(buffer, role=role))

        def relocate(buffer: Buffer, index: Size) -> tuple[Buffer, Size]:
            is_few = len(offsets[buffer]) <= _MAX_POINTERS
            offset = constant_part(index) if is_few else min(offsets[buffer])
            return parameter(buffer, offset), index - offset

        scalars: dict[Expr, Expr] = {
            expr: replace(expr, buffer=parameter(expr.buffer, 0))
            for expr in needed
            if isinstance(expr, Argument)
        }
        old_axes = dict.fromkeys(axis for axes in loop_lists(stores) for axis in axes)
        renamed = {axis: Symbol(f"i{n}", axis.extent) for n, axis in enumerate(old_axes)}
        stores = self._exprs.rebuild(
            stores,
            replaced=scalars,
            relocate=relocate,
            indices={old: Affine.of(new) for old, new in renamed.items()},
            axes=lambda axes: tuple(renamed[axis] for axis in axes),
            nested=True,
        )
        kernel = Kernel("", tuple(parameters.values()), *build_nest(stores))
        if (text := print_kernel(kernel, anonymous=True)) not in self.distinct:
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
        kinds = list(dict.fromkeys(notable))[:3] or ["scatter" if stores[0].is_scatter else "map"]
        return self._namer.fresh("_".join([self._name[:16], *kinds]))
