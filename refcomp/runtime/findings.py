"""What a user who wants speed should know of a program, each as a line that ends in its place."""

from __future__ import annotations

from refcomp.capture.capture import Capture
from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.graph import Value, all_nodes
from refcomp.ir.types import FLOAT64, is_float, short_name
from refcomp.schedule.loops import Buffer, Role, Store, statements
from refcomp.schedule.program import (
    Attend,
    Callout,
    Invocation,
    Launch,
    Product,
    Program,
    Start,
    all_steps,
)
from refcomp.schedule.traffic import Work, accesses, as_traced, title_of


def accidental_float64(captured: Capture) -> list[str]:
    """Where NumPy's promotion widens an array of narrower floats. `astype` is no accident."""
    nodes = list(all_nodes(captured.graph.nodes))
    made = {x: node for node in nodes for x in node.results}

    def before_promotion(x: Value) -> Value:
        node = made.get(x)
        if node and isinstance(node.op, ops.Cast) and node.location not in captured.converting:
            return node.operands[0]
        return x

    def is_narrow(x: Value) -> bool:
        return is_float(x.dtype) and x.dtype != FLOAT64

    found: dict[tuple[str, str], str] = {}  # a gradient repeats them
    for node in (x for x in nodes if isinstance(x.op, ops.Ufunc | ops.Select | ops.Matmul)):
        given = [before_promotion(x) for x in node.operands if x.dtype == FLOAT64]
        narrow = next((x for x in given if is_narrow(x) and x.shape), None)
        if narrow and (wide := next((x for x in given if not is_narrow(x)), None)):
            cause = _called(wide) + (f" from {made[wide].location}" if wide in made else "")
            text = f"{_called(narrow)} becomes float64, because it meets {cause}"
            found.setdefault((str(node.location), cause), f"{text}  # {node.location}")
    joins = {x.location for x in nodes if isinstance(x.op, ops.Empty) and x.op.dtype == FLOAT64}
    for node in (x for x in nodes if isinstance(x.op, ops.Cast) and x.location in joins):
        if node.result.dtype == FLOAT64 and is_narrow(piece := before_promotion(node.result)):
            text = f"{_called(piece)} becomes float64, because it is joined to such an array"
            found.setdefault((str(node.location), ""), f"{text}  # {node.location}")
    return list(found.values())


def _called(x: Value) -> str:
    return f"{x.name}: {x.type}" if x.name else str(x.type)


def unfused(program: Program) -> list[str]:
    """Each temporary, and why it is in memory."""
    found: dict[Buffer, str] = {}
    for step in (x for x in all_steps(program.steps) if isinstance(x, Work)):
        for x, is_written, _ in accesses(step):
            if is_written and x.role is Role.TEMPORARY and x.reason:
                what = f"{x.name or 'a value'}: {short_name(x.dtype)}[{as_traced(x.size)}]"
                found.setdefault(x, f"{what} is stored because {x.reason}  # {_line(step, x)}")
    return list(dict.fromkeys(found.values()))


def _line(step: Work, written: Buffer) -> Location:
    if not isinstance(step, Launch):
        return step.location
    own = {x for x, (given, _) in zip(step.kernel.parameters, step.arguments) if given is written}
    stores = (x for x in statements(step.kernel.body) if isinstance(x, Store) and x.buffer in own)
    return next(stores).location


def library_calls(program: Program) -> list[str]:
    """The steps that are not generated from the graph, and so fuse with little or nothing."""
    found = []
    for step in all_steps(program.steps):
        if isinstance(step, Product | Invocation | Start) or (type(step) is Callout and step.op):
            runners = {Callout: "Python", Start: "all the ranks", Attend: "attention kernel"}
            who = runners.get(type(step), "Triton kernel")
            who = step.runner if isinstance(step, Product) else who
            found.append(f"{who}: {title_of(step)}  # {step.location}")
    return list(dict.fromkeys(found))
