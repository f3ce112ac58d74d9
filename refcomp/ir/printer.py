"""Graphs as text, with the user's names and lines."""

from __future__ import annotations

from collections.abc import Iterator

from refcomp.ir.graph import Graph, Value, all_nodes
from refcomp.names import Namer

_COMMENT_COLUMN = 68


def print_graph(graph: Graph) -> str:
    defined = [*graph.inputs]
    for node in all_nodes(graph.nodes):
        defined += [*node.results, *(x for inner in node.op.subgraphs for x in inner.inputs)]
    namer = Namer(value.variable.name for value in defined if value.variable)
    names: dict[Value, str] = {}

    def declare(value: Value) -> str:
        if value not in names:
            names[value] = value.variable.name if value.variable else namer.fresh(value.name)
        return f"{names[value]}: {value.type}"

    def use(value: Value) -> str:
        return names.get(value, "<undefined>")

    def lines(graph: Graph, indent: str) -> Iterator[str]:
        inputs = list(map(declare, graph.inputs))
        for k, layout in enumerate(graph.input_layouts):
            inputs[k] += "" if layout.is_dense() else f" strides {layout.strides}"
            if (variable := graph.inputs[k].variable) and variable.origin:
                inputs[k] += f" = {variable.origin}"
        yield f"{indent}graph {graph.name}({', '.join(inputs)}):"
        for node in graph.nodes:
            text = node.op.spell(*map(use, node.operands))
            if node.results:
                text = f"{', '.join(map(declare, node.results))} = {text}"
            yield f"{f'{indent}    {text}':<{_COMMENT_COLUMN}}  # {node.location}"
            for inner in node.op.subgraphs:
                yield from lines(inner, indent + " " * 8)
        yield f"{indent}    return {', '.join(map(use, graph.outputs))}".rstrip()

    return "\n".join(lines(graph, ""))
