"""The way from a capture to code that runs, through the cache of programs."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from refcomp.capture.capture import Capture
from refcomp.emitter import Executable, Module, Options, broken, find_emitter, naming
from refcomp.errors import RefcompError
from refcomp.events import is_logged, log, stage
from refcomp.ir.graph import Graph, Value
from refcomp.ir.verifier import verify
from refcomp.passes.agreements import check_agreements
from refcomp.passes.freeze import freeze
from refcomp.passes.functionalize import functionalize
from refcomp.passes.gathers import place_gathers
from refcomp.passes.markers import remove_markers
from refcomp.passes.simplify import simplify
from refcomp.runtime import emitting
from refcomp.runtime.cache.programs import Slot, bypass

Built = tuple[tuple[Value, ...], Executable]  # with the inputs that it takes


@dataclass(frozen=True)
class Lowered:
    graph: Graph  # what the emitter was given
    module: Module
    stages: dict[str, object]


def build(captured: Capture, backend: str, options: Options) -> Built:
    emitter = find_emitter(backend := _chosen(backend, captured.graph))
    slot = _slot(captured, backend, options)
    if slot and (found := slot.load()):
        if is_logged("graphs") or is_logged("code"):
            _log(lower(captured, backend, options))
        with stage("load"):
            return found[0], emitting.restore(emitter, found[1], found[0], captured.graph.outputs)
    start = time.perf_counter()
    lowered = lower(captured, backend, options)
    seconds, inputs = time.perf_counter() - start, lowered.graph.inputs
    _log(lowered)
    with stage("load"):
        executable = lowered.module.load()
    if slot and lowered.module.recipe:
        slot.save((inputs, lowered.module.recipe()), seconds)
    is_miss = captured.unkeyed or (slot and slot.is_used)
    return inputs, replace(executable, was_cached=False) if is_miss else executable


def _slot(captured: Capture, backend: str, options: Options) -> Slot | None:
    identity, graph = getattr(find_emitter(backend), "identity", None), captured.graph
    if captured.unkeyed or not identity:
        bypass(graph.name, captured.unkeyed or f"the {backend} back end has no `identity`")
        return None
    machine = identity({value.type.device for value in graph.inputs})
    given = graph, captured.shared, captured.frozen, captured.paddable, options, backend, machine
    return Slot("program", graph.name, given)


def _log(lowered: Lowered) -> None:
    for name, text in lowered.stages.items():
        log("graphs", "%s, %s:\n%s", lowered.graph.name, name, text)
    log("code", "%s:\n%s", lowered.graph.name, lowered.module.source)


def functional_stages(captured: Capture) -> dict[str, Graph]:
    with stage("functionalize"):
        verify(captured.graph, functional=False)
        verify(functional := functionalize(captured.graph, captured.shared))
    with stage("simplify"):
        plain = check_agreements(place_gathers(remove_markers(functional)))
        verify(simplified := simplify(freeze(plain, captured.frozen)))
    return {"captured": captured.graph, "functional": functional, "simplified": simplified}


def _chosen(backend: str, graph: Graph) -> str:
    devices = {value.type.device for value in graph.inputs}
    if backend == "auto":
        backend = "c" if devices <= {"cpu"} else "triton"
    if foreign := devices - set(find_emitter(backend).DEVICES):
        raise RefcompError(
            f"The {backend} back end cannot take arrays that are on {min(foreign)}.",
            "Use backend='auto', or move them with rc.to_numpy.",
        )
    return backend


def lower(captured: Capture, backend: str, options: Options) -> Lowered:
    stages = functional_stages(captured)
    graph = stages["simplified"]
    graph = replace(graph, paddable=tuple((k, graph.outputs[k].shape) for k in captured.paddable))
    emitter = find_emitter(backend := _chosen(backend, graph))
    reports = {"partition": "\n\n".join(captured.partitions)} if captured.partitions else {}
    with naming(backend), stage("emit", backend=backend):
        module = emitting.emit(emitter, graph, options)
    if not isinstance(module, Module):
        raise broken(backend, f"its `emit` returned a {type(module).__name__}, not a Module")
    return Lowered(graph, module, {**reports, **stages, **module.stages})
