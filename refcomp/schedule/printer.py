"""Kernels and host programs as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from refcomp.ir.types import short_name
from refcomp.names import Namer
from refcomp.schedule.loops import (
    Apply,
    ArgFold,
    Argument,
    Const,
    Expr,
    Indirect,
    Kernel,
    Load,
    Loop,
    Position,
    Running,
    Statement,
    Store,
)
from refcomp.schedule.program import Launch, Place, Product, Program
from refcomp.shapes.affine import Atom, Quotient, Remainder, Size, spell


class _Names(dict[Any, str]):
    def __init__(self, anonymous: bool = False) -> None:
        self.namer, self.anonymous = Namer(), anonymous

    def __missing__(self, item: Any) -> str:
        self[item] = self.namer.fresh("" if self.anonymous else item.name)
        return self[item]


def print_kernel(kernel: Kernel, anonymous: bool = False) -> str:
    """Without the user's names, two kernels have the same text exactly if they do the same."""
    names = _Names(anonymous)

    def atom(part: Atom) -> str:
        if isinstance(part, Quotient | Remainder):
            sign = "//" if isinstance(part, Quotient) else "%"
            return f"(({index(part.dividend)}) {sign} {part.divisor})"
        return names[part.expr] if isinstance(part, Indirect) else str(part)

    def index(size: Size) -> str:
        return spell(size, atom)

    def value(expr: Expr) -> str:
        match expr:
            case Const(number):
                return number.tobytes().hex() if anonymous else str(number)
            case Argument(buffer):
                return names[buffer]
            case Position(at):
                return index(at)
            case Load(at, buffer):
                return f"{names[buffer]}[{index(at)}]"
            case Apply(op, operands):
                return op.spell(*(names[operand] for operand in operands))
        assert isinstance(expr, Running)
        return f"running {expr.combine.__name__}({names[expr.operand]})"

    def lines(body: Iterable[Statement], indent: str) -> Iterator[str]:
        for item in body:
            if isinstance(item, Loop):
                order = " in order" * item.ordered
                yield f"{indent}for {item.axis} in range({item.axis.extent}){order}:"
                yield from lines(item.body, indent + "    ")
                for fold in item.folds:
                    how = "arg" * isinstance(fold, ArgFold) + fold.combine.__name__
                    yield f"{indent}    {names[fold]} {how}= {names[fold.operand]}"
            elif isinstance(item, Store):
                how = item.combine.__name__ if item.combine else ""
                where = f" if {names[item.mask]}" if item.mask else ""
                place = f"{names[item.buffer]}[{index(item.index)}]"
                yield f"{indent}{place} {how}= {names[item.value]}{where}"
            else:
                yield f"{indent}{names[item]}: {short_name(item.dtype)} = {value(item)}"

    parameters = ", ".join(f"{names[p]}: {short_name(p.dtype)}" for p in kernel.parameters)
    grid = ", ".join(f"{axis} < {axis.extent}" for axis in kernel.grid)
    heading = f"kernel {kernel.name}({parameters}){' for all ' * bool(grid)}{grid}:"
    return "\n".join([heading, *lines(kernel.body, "    ")])


def print_program(program: Program) -> str:
    names = _Names()

    def pointer(buffer: Any, offset: int) -> str:
        return names[buffer] + (f" + {offset}" if offset else "")

    def matrix(place: Place) -> str:
        return f"{pointer(place.buffer, place.layout.offset)} as {list(place.layout.shape)}"

    inputs, outputs = (
        ", ".join(names[p.buffer] for p in side) for side in (program.inputs, program.outputs)
    )
    scratch = f"{program.scratch_bytes:,} bytes of scratch"
    lines = [f"program {program.name}({inputs}) -> ({outputs}), {scratch}:"]
    for buffer, offset in program.temporaries.items():
        size = f"{short_name(buffer.dtype)}[{buffer.size}]"
        lines.append(f"    {names[buffer]}: {size} at {offset}  # stored because {buffer.reason}")
    for step in program.steps:
        if isinstance(step, Launch):
            text = f"{step.kernel.name}({', '.join(pointer(*each) for each in step.arguments)})"
        elif isinstance(step, Product):
            text = f"{names[step.c.buffer]} = ({matrix(step.a)}) @ ({matrix(step.b)})"
        else:
            text = f"stop unless {names[step.holds]}" if step.holds else "stop"
            text += f" with {type(step.exception(0)).__name__}"
        lines.append(f"    {text}  # {step.location}")
    return "\n\n".join([*map(print_kernel, program.kernels), "\n".join(lines)])
