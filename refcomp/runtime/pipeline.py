"""The way from a capture to generated code."""

from __future__ import annotations

from dataclasses import dataclass, replace

from refcomp.capture.capture import Capture
from refcomp.emitter import Module, Options, broken, find_emitter, naming
from refcomp.errors import RefcompError, UnsupportedError
from refcomp.ir.graph import Graph
from refcomp.ir.verifier import verify
from refcomp.passes.freeze import freeze
from refcomp.passes.functionalize import functionalize
from refcomp.passes.markers import remove_markers
from refcomp.passes.simplify import simplify


@dataclass(frozen=True)
class Lowered:
    graph: Graph  # what the emitter was given
    module: Module
    stages: dict[str, object]


def functional_stages(captured: Capture) -> dict[str, Graph]:
    verify(captured.graph, functional=False)
    verify(functional := functionalize(captured.graph, captured.shared))
    verify(simplified := simplify(freeze(remove_markers(functional), captured.frozen)))
    return {"captured": captured.graph, "functional": functional, "simplified": simplified}


def lower(captured: Capture, backend: str, options: Options) -> Lowered:
    stages = functional_stages(captured)
    graph = stages["simplified"]
    graph = replace(graph, paddable=tuple((k, graph.outputs[k].shape) for k in captured.paddable))
    devices = {value.type.device for value in graph.inputs}
    if backend == "auto":
        backend = "c" if devices <= {"cpu"} else "triton"
    emitter = find_emitter(backend)
    if foreign := devices - set(emitter.DEVICES):
        raise RefcompError(
            f"The {backend} back end cannot take arrays that are on {min(foreign)}.",
            "Use backend='auto', or move them with rc.to_numpy.",
        )
    reports = {"partition": "\n\n".join(captured.partitions)} if captured.partitions else {}
    with naming(backend):
        if not getattr(emitter, "DYNAMIC", False):
            _require_straight_line(graph)
        module = emitter.emit(graph, options)
    if not isinstance(module, Module):
        raise broken(backend, f"its `emit` returned a {type(module).__name__}, not a Module")
    return Lowered(graph, module, {**reports, **stages, **module.stages})


def _require_straight_line(graph: Graph) -> None:
    """The tracer refuses most of this itself, but not a scan, or what a transform adds."""
    for node in graph.nodes:
        if node.op.subgraphs or node.variables:
            raise UnsupportedError(
                f"It lacks branches, loops and symbolic sizes, which {node.op.name} needs.",
                "Use backend='auto'.",
                node.location,
            )
