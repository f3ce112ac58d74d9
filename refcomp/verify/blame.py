"""Finds the stage at fault, and the first of the user's lines whose value differs."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any, TypeAlias

import numpy as np

from refcomp.capture.capture import Capture
from refcomp.emitter import Options, find_emitter
from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.cloning import Cloner
from refcomp.ir.graph import Graph, Node, Value, all_nodes
from refcomp.ir.layout import Layout
from refcomp.ir.types import Array, Kind
from refcomp.passes.simplify import simplify
from refcomp.runtime import devices, emitting
from refcomp.runtime.pipeline import lower
from refcomp.trees import tree_leaves
from refcomp.verify import memory
from refcomp.verify.oracle import Walk
from refcomp.verify.rounding import Spread, form, same
from refcomp.verify.trial import AFTER, ENDING, Difference, Outcome, Trial, functional

SEARCH_SECONDS = 20.0
_FIRST = "This is the first line that differs:"
_VANISHES = (
    "No line is named: the difference vanishes when the values between lines are exposed, which "
    "points to fusion or to the reuse of memory."
)

Build: TypeAlias = Callable[[Graph], Callable[..., Any]]


class Stop(BaseException):
    """Ends a run from within, with a line and what was found there."""

    def __init__(self, location: Location | None, finding: str) -> None:
        self.location, self.finding = location, finding


def blame(
    trial: Trial, outcome: Outcome, reused: Capture | None, backend: str, options: Options
) -> tuple[str, Location | None, str]:
    """The stage, the line and a sentence on it. `reused` is an earlier call's trace, if it ran."""
    stage, deadline = "unknown", time.monotonic() + SEARCH_SECONDS
    backend = backend if backend != "auto" else "triton" if trial.on_device else "c"

    def emitted(graph: Graph) -> Callable[..., Any]:
        return emitting.emit(find_emitter(backend), simplify(graph), options).load().run

    def walked(graph: Graph) -> Callable[..., Any]:
        run = functools.partial(Walk().run, simplify(graph))
        return functools.partial(memory.through_host, run)

    def afresh() -> Outcome:
        lowered = lower(trial.captured, backend, options)
        return trial.running(lowered.module.load().run, lowered.graph, trial.captured)

    try:
        if trial.difference(trial.walked(Walk())):
            is_traced = not trial.difference(trial.walked(Walk(), trial.captured.graph))
            stage = "functionalization" if is_traced else "capture"
            search = functools.partial(_search_lines, trial, trial.captured)
        elif reused and not trial.difference(afresh()):
            stage = "the code kept from an earlier call (new code is right, so probably a guard)"
            search = functools.partial(_search_lines, trial, reused)
        elif trial.difference(trial.walked(Walk(), simplify(trial.functional))):
            stage, search = "simplification", functools.partial(_search_call, trial, walked)
        else:
            stage = f"the {backend} back end (the oracle is right on the graph that it was given)"
            search = functools.partial(_search_call, trial, emitted)
        if outcome.parts[ENDING] != trial.expected.parts[ENDING]:
            _search_errors(trial, outcome)
        search(deadline)
        _search_lost_writes(trial, outcome, deadline)
    except Stop as stop:
        return stage, stop.location, stop.finding
    except Exception as error:  # the compiler is faulty, and may be so here too
        return stage, None, f"No line is named: the search for it raised {error!r:.200}."
    return stage, None, "No line is named: none has a value that can be shown to differ."


def _in_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise Stop(None, f"No line is named: none was found in {SEARCH_SECONDS:g} seconds.")


def _search_errors(trial: Trial, outcome: Outcome) -> None:
    lines = {node.location for node in all_nodes(trial.captured.graph.nodes)}
    if error := trial.expected.error:
        files = {trial.captured.graph.location.file, *(line.file for line in lines)}
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.filename in files:
                line = Location(frame.filename, frame.lineno or 0, frame.name)
                raise Stop(line, f"Here {trial.reference} raises {error!r}.")
    for line in lines:
        if line.describe() in getattr(outcome.error, "__notes__", ()):
            raise Stop(line, f"Here the compiled function raises {outcome.error!r}.")


def _leaving(graph: Graph) -> list[tuple[Node, Value]]:
    """The values that a line hands on. Those within a line stay hidden, and can still be fused."""
    users: dict[Value, set[Location | None]] = defaultdict(set, {x: {None} for x in graph.outputs})
    for node in graph.nodes:
        for operand in node.operands:
            users[operand].add(None if isinstance(node.op, ops.Control) else node.location)
            users[operand].update([None] * isinstance(node.op, ops.Commit))
    return [(n, x) for n in graph.nodes for x in n.results if users[x] != {n.location}]


def _search_lost_writes(trial: Trial, outcome: Outcome, deadline: float) -> None:
    files = {node.location.file for node in all_nodes(trial.captured.graph.nodes)}
    for line, name, _ in _plain_values(trial, files, deadline):
        if (key := name + AFTER) in trial.before and same(
            outcome.parts[key], trial.before[key]
        ).all():
            raise Stop(line, f"NumPy writes to {name} here, and the compiled function does not.")


# A back end or a pass against the oracle: compile the graph with more outputs.


def _search_call(trial: Trial, build: Build, deadline: float) -> None:
    given: list[Any] = []
    trial.running(lambda *inputs: given.extend(inputs), trial.functional, trial.captured)
    graph = _densely(trial.functional) if trial.on_device else trial.functional
    inputs = [memory.read(x).copy() if trial.on_device else np.asarray(x) for x in given]
    _Exposed(graph, build, trial.allow_tf32, deadline).search(inputs, "")
    raise Stop(None, _VANISHES)


def _densely(graph: Graph) -> Graph:
    return replace(graph, input_layouts=tuple(Layout.dense(x.shape) for x in graph.inputs))


class _Exposed:
    def __init__(self, graph: Graph, build: Build, allow_tf32: bool, deadline: float) -> None:
        self._settings = build, allow_tf32, deadline
        self.shown = [pair for pair in _leaving(graph) if pair[0].operands or pair[0].op.subgraphs]
        copies: dict[Node, list[Node]] = defaultdict(list)
        for node, x in self.shown:
            copies[node].append(Node(ops.Copy(), (x,), (Value(x.type),), node.location))
        nodes = tuple(each for node in graph.nodes for each in (node, *copies[node]))
        outputs = tuple(copy.result for node in graph.nodes for copy in copies[node])
        layouts = tuple(Layout.dense(x.shape) for x in outputs)
        self.graph = replace(graph, nodes=nodes, outputs=outputs, output_layouts=layouts)
        self.run = build(self.graph)
        # After those, each input that is written, with the node that gives its last value.
        makers = {x: node for node in graph.nodes for x in node.results}
        commits = {n.operands[0]: n.operands[1] for n in graph.nodes if type(n.op) is ops.Commit}
        self.written = [graph.inputs.index(x) for x in commits if commits[x] in makers]
        self.shown += [(makers[commits[x]], x) for x in commits if commits[x] in makers]

    def _values(self, run: Callable[..., Any], inputs: list[Array], is_walk: bool) -> Any:
        given: list[Any] = memory.mirrored(inputs)
        for k, value in enumerate(() if is_walk else self.graph.inputs):
            if value.type.device != "cpu":
                given[k] = devices.to_device(given[k], value.type.device)
            elif value.type.kind is not Kind.ARRAY:
                given[k] = given[k].item() if value.type.kind is Kind.PYTHON else given[k][()]
        return dict(enumerate(map(memory.read, [*run(*given), *(given[k] for k in self.written)])))

    def search(self, inputs: list[Array], when: str) -> None:
        def oracle(walk: Walk) -> Any:
            return self._values(functools.partial(walk.run, self.graph), inputs, True)

        _in_time(self._settings[2])
        allowed = Spread(oracle, False, self._settings[1])
        for k, found in self._values(self.run, inputs, False).items():
            if np.any(wrong := allowed.outliers(k, found)):
                (node, value), first = self.shown[k], _FIRST
                if isinstance(node.op, ops.Control):
                    with contextlib.suppress(Exception):
                        oracle(_Inside(node, self._settings, when))
                    first = "This loop or branch differs, though no line in it does by itself:"
                subject = (value.name or "Its value") + when
                difference = Difference.of(subject, found, allowed.centre[k], wrong, "the oracle")
                raise Stop(node.location, f"{first}\n    {difference}")


class _Inside(Walk):
    """Searches each turn of one loop, or the side that one branch takes, as a graph of its own."""

    def __init__(self, node: Node, settings: tuple[Build, bool, float], when: str) -> None:
        super().__init__()
        self._node, self._settings, self._when = node, settings, when
        self._exposed: _Exposed | None = None

    def enter(self, node: Node, graph: Graph, inputs: list[Any]) -> list[Array]:
        if node is self._node:
            if not self._exposed:
                alone = Cloner(sizes={v: self.known[v] for v in graph.free_variables}).graph(graph)
                for value in alone.inputs:
                    kind = Kind.PYTHON if value.variable else Kind.ARRAY
                    device = "cpu" if value.variable else value.type.device
                    value.type = replace(value.type, kind=kind, device=device)
                self._exposed = _Exposed(_densely(alone), *self._settings)
            when = f" in turn {self.turns[node] + 1}" * isinstance(node.op, ops.Loop)
            self._exposed.search([np.array(x, order="C") for x in inputs], when + self._when)
        return super().enter(node, graph, inputs)


# The oracle against NumPy: look for each array of the plain run among the values of the graph.


def _search_lines(trial: Trial, captured: Capture, deadline: float) -> None:
    graph = functional(captured)
    blocks = [graph, *(inner for node in all_nodes(graph.nodes) for inner in node.op.subgraphs)]
    shown = {x for block in blocks for _, x in _leaving(block)}

    def logged(walk: Walk) -> dict[Any, Array]:
        log, counts, evaluate = dict[Any, Array](), Counter[Value](), walk.evaluate

        def logging(node: Node, op: Any, operands: list[Array]) -> list[Any]:
            _in_time(deadline)
            for value, x in zip(node.results, results := evaluate(node, op, operands)):
                if value in shown:
                    counts[value] += 1
                    log[node.location.file, node.location.line, value, counts[value]] = np.array(x)
            return results

        walk.evaluate = logging  # type: ignore[method-assign]
        trial.walked(walk, graph, captured)
        return log

    allowed = Spread(logged, True, trial.allow_tf32)
    present = {(form(x), hash(x.tobytes())) for x in allowed.centre.values()}
    by_line = defaultdict(list)
    for key, x in reversed(list(allowed.centre.items())):
        by_line[(*key[:2], form(x))].append((key, x))
    for line, name, x in _plain_values(trial, {key[0] for key in by_line}, deadline):
        rivals = by_line[line.file, line.line, form(x)]
        if rivals and (form(x), hash(x.tobytes())) not in present:
            _in_time(deadline)
            if all(np.any(allowed.outliers(key, x)) for key, _ in rivals):
                key, found = min(rivals, key=lambda pair: np.sum(~same(pair[1], x)))
                difference = Difference.of(name, found, x, allowed.outliers(key, x), "NumPy")
                raise Stop(line, f"{_FIRST}\n    {difference}")


def _plain_values(trial: Trial, files: set[str], deadline: float) -> list[Any]:
    """Each array that a line of the plain run makes or changes, with the line and its name."""
    values, lines = list[tuple[Location, str, Array]](), dict[FrameType, int]()
    last = {id(x): (x, trial.before[name].tobytes()) for name, x in trial.arrays.items()}
    given = {name.removesuffix(AFTER): x for name, x in trial.arrays.items()}

    def watch(frame: FrameType, event: str, returned: Any) -> Any:
        if frame.f_code.co_filename not in files:
            return None
        _in_time(deadline)
        named = [*frame.f_locals.items(), ("Its value", returned if event == "return" else None)]
        leaves = [(name, x) for name, tree in named for x in tree_leaves(tree)]
        for name, x in [*given.items(), *(pair for pair in leaves if _is_whole(pair[1]))]:
            if _is_host(x) and last.get(id(x), (x, None))[1] != x.tobytes():
                last[id(x)], code = (x, x.tobytes()), frame.f_code
                if frame in lines:
                    line = Location(code.co_filename, lines[frame], code.co_name)
                    values.append((line, name, np.array(x)))
        if event == "line":
            lines[frame] = frame.f_lineno
        return watch

    if trial.reference == "NumPy":
        with traced_by(watch):
            trial.observe(trial.plain)
    return values


def _is_host(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic)


def _is_whole(x: Any) -> bool:
    """A view is not a value of the graph until it is read."""
    return _is_host(x) and x.base is None


@contextlib.contextmanager
def traced_by(function: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)
