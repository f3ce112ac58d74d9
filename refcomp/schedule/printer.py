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
    Buffer,
    Const,
    Expr,
    Indirect,
    Kernel,
    Leaf,
    Load,
    Loop,
    Position,
    Recurrence,
    Running,
    Statement,
    Store,
    walk,
)
from refcomp.schedule.program import (
    Allocate,
    Assign,
    Branch,
    Callout,
    Invocation,
    Launch,
    Place,
    Product,
    Program,
    Repeat,
    Series,
    Start,
    Step,
    Swap,
    Wait,
)
from refcomp.shapes.affine import Atom, Size, bounds, spell, spell_compound


class _Names(dict[Any, str]):
    def __init__(self, anonymous: bool = False) -> None:
        self.namer, self.anonymous = Namer(), anonymous

    def __missing__(self, item: Any) -> str:
        self[item] = self.namer.fresh("" if self.anonymous else item.name)
        return self[item]

    def atom(self, part: Atom) -> str:
        if part.parts:
            return spell_compound(part, self.atom)
        if isinstance(part, Indirect):  # an emitter may rely on its sign
            return self[part.expr] + " signed" * (self.anonymous and part.least < 0)
        return str(part)

    def index(self, size: Size) -> str:
        return spell(size, self.atom)

    def value(self, expr: Expr) -> str:
        match expr:
            case Const(number):
                return number.tobytes().hex() if self.anonymous else str(number)
            case Argument(buffer):
                return self[buffer]
            case Position(at):
                return self.index(at)
            case Load(at, buffer):
                return f"{self[buffer]}[{self.index(at)}]"
            case Apply(op, operands):
                return op.spell(*(self[operand] for operand in operands))
            case Leaf(position, is_later):
                return f"{'later' if is_later else 'earlier'}[{position}]"
            case Recurrence(operands, steps, _, output):
                parts, results = (", ".join(self[x] for x in each) for each in (operands, steps))
                return f"scan(({parts}), by {self.sequence(steps)}; ({results}))[{output}]"
        assert isinstance(expr, Running)
        return f"running {expr.combine.__name__}({self[expr.operand]})"

    def sequence(self, roots: Iterable[Expr]) -> str:
        return "; ".join(f"{self[expr]} = {self.value(expr)}" for expr in walk(roots))

    def parameter(self, buffer: Buffer) -> str:
        text = f"{self[buffer]}: {short_name(buffer.dtype)}"
        if variable := buffer.variable:  # an emitter may rely on the bounds
            return f"{text} as {variable}" + f" in {variable.bounds}" * self.anonymous
        return text + " wide" * (self.anonymous and bounds(buffer.size)[1] >= 2**31)


def print_kernel(kernel: Kernel, anonymous: bool = False, cites: bool = False) -> str:
    """Without the user's names, two kernels have the same text exactly if they do the same."""
    names = _Names(anonymous)
    index, value = names.index, names.value

    def cited(item: Expr | Store) -> str:
        return f"  # {item.location}" if cites and item.location else ""

    def lines(body: Iterable[Statement], indent: str) -> Iterator[str]:
        for item in body:
            if isinstance(item, Loop):
                order = " in order" * item.ordered
                yield f"{indent}for {item.axis} in range({item.axis.extent}){order}:"
                yield from lines(item.body, indent + "    ")
                for fold in item.folds:
                    how = "arg" * isinstance(fold, ArgFold) + fold.combine.__name__
                    yield f"{indent}    {names[fold]} {how}= {names[fold.operand]}{cited(fold)}"
            elif isinstance(item, Store):
                how = item.combine.__name__ if item.combine else ""
                where = f" if {names[item.mask]}" if item.mask else ""
                place = f"{names[item.buffer]}[{index(item.index)}]"
                yield f"{indent}{place} {how}= {names[item.value]}{where}{cited(item)}"
            else:
                declared = f"{names[item]}: {short_name(item.dtype)}"
                yield f"{indent}{declared} = {value(item)}{cited(item)}"

    parameters = ", ".join(map(names.parameter, kernel.parameters))
    grid = ", ".join(f"{axis} < {axis.extent}" for axis in kernel.grid)
    heading = f"kernel {kernel.name}({parameters}){' for all ' * bool(grid)}{grid}:"
    return "\n".join([heading, *lines(kernel.body, "    ")])


def print_program(program: Program, cites: bool = False) -> str:
    names = _Names()
    inputs, outputs = (
        ", ".join(names[p.buffer] for p in side) for side in (program.inputs, program.outputs)
    )
    total = program.scratch_bytes
    scratch = f"{total:,}" if isinstance(total, int) else total
    lines = [f"program {program.name}({inputs}) -> ({outputs}), {scratch} bytes of scratch:"]
    for buffer in [*program.temporaries, *program.growing]:
        size = f"{short_name(buffer.dtype)}[{buffer.size}]"
        place = "allocated" if buffer.grows else f"at {program.temporaries[buffer]}"
        lines.append(f"    {names[buffer]}: {size} {place}  # stored because {buffer.reason}")
    lines += _step_lines(program.steps, names, "    ")
    lines += [f"    finally bring {names[each.buffer]} home" for each in program.homecomings]
    kernels = (print_kernel(kernel, cites=cites) for kernel in program.kernels)
    return "\n\n".join([*kernels, "\n".join(lines)])


def _step_lines(steps: Iterable[Step], names: _Names, indent: str) -> Iterator[str]:
    for step in steps:
        yield f"{indent}{_step_text(step, names)}  # {step.location}"
        if isinstance(step, Series):
            yield from _step_lines(step.body, names, indent + "    ")
        elif isinstance(step, Branch):
            yield from _step_lines(step.if_true, names, indent + "    ")
            yield from [f"{indent}else:"] * bool(step.if_false)
            yield from _step_lines(step.if_false, names, indent + "    ")
        elif isinstance(step, Repeat):
            yield from _step_lines(step.body, names, indent + "    ")
            if step.goes_on:
                yield f"{indent}    break unless {names[step.goes_on]}"


def _step_text(step: Step, names: _Names) -> str:
    def pointer(buffer: Buffer, offset: Size) -> str:
        return names[buffer] + (f" + {offset}" if offset else "")

    def matrix(place: Place) -> str:
        return f"{pointer(place.buffer, place.layout.offset)} as {list(place.layout.shape)}"

    match step:
        case Launch(kernel, arguments):
            return f"{kernel.name}({', '.join(pointer(*each) for each in arguments)})"
        case Product(a, b, c):
            later = f", then {_step_text(step.epilogue, names)}" if step.epilogue else ""
            return f"{names[c.buffer]} = ({matrix(a)}) @ ({matrix(b)}){later}"
        case Start(op, arguments):
            return f"start {op.spell(*map(matrix, arguments))}"
        case Wait(op, _, results):
            return f"{', '.join(names[place.buffer] for place in results)} = wait for {op.name}"
        case Callout(op, arguments, results):
            given = op.spell(*map(matrix, arguments)) if op else "the rest of that call"
            return f"{', '.join(names[place.buffer] for place in results)} = {given}"
        case Invocation(op, arguments):
            return f"launch {op.name}({', '.join(map(matrix, arguments))})"
        case Assign(register, value):
            earlier = names.sequence(value.inputs)
            return f"{earlier}; " * bool(earlier) + f"{names[register]} = {names.value(value)}"
        case Allocate(buffer, size):
            return f"allocate {names[buffer]}[{size}]"
        case Swap(a, b):
            return f"swap {names[a]} and {names[b]}"
        case Series():
            return "as one series:"
        case Branch(condition):
            return f"if {names[condition]}:"
        case Repeat(index, start, stop):
            return f"for {names[index]} from {start}{'' if stop is None else f' to {stop}'}:"
    text = f"stop unless {names[step.holds]}" if step.holds else "stop"
    error = step.cause.error
    return f"{text} with {(error if isinstance(error, type) else type(error)).__name__}"
