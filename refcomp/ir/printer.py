"""Graphs as text, with the user's names and lines."""

from __future__ import annotations

from refcomp.ir.graph import Graph, Value
from refcomp.names import Namer

_COMMENT_COLUMN = 64


def print_graph(graph: Graph) -> str:
    namer = Namer()
    names: dict[Value, str] = {}

    def declare(value: Value) -> str:
        names[value] = namer.fresh(value.name)
        return f"{names[value]}: {value.type}"

    def use(value: Value) -> str:
        return names.get(value, "<undefined>")

    inputs = [
        declare(value) + ("" if layout.is_dense() else f" strides {layout.strides}")
        for value, layout in zip(graph.inputs, graph.input_layouts)
    ]
    lines = [f"graph {graph.name}({', '.join(inputs)}):"]
    for node in graph.nodes:
        text = node.op.spell(*map(use, node.operands))
        if node.results:
            text = f"{', '.join(map(declare, node.results))} = {text}"
        lines.append(f"    {text:<{_COMMENT_COLUMN}}  # {node.location}")
    lines.append(f"    return {', '.join(map(use, graph.outputs))}".rstrip())
    return "\n".join(lines)
