"""One call, run in several ways from the same state of memory, and the comparison of the runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.capture.capture import Capture, call_first
from refcomp.capture.outside import why_unusable
from refcomp.capture.overlap import address
from refcomp.capture.pullbacks import Pullback
from refcomp.capture.sources import ARGS, KWARGS, Script, Source
from refcomp.emitter import Executable
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Graph, all_nodes
from refcomp.ir.types import is_supported
from refcomp.passes.functionalize import functionalize
from refcomp.passes.markers import remove_markers
from refcomp.runtime import devices
from refcomp.runtime.compiled import Compiled
from refcomp.runtime.entry import Entry, build_entry
from refcomp.trees import tree_leaves, tree_map
from refcomp.verify import memory
from refcomp.verify.oracle import Walk
from refcomp.verify.rounding import Spread, form, same

ENDING, AFTER = "The call", " after the call"
_TYPE, _ORDER, _MEMORY = "The type of ", "The order of ", "The memory of "
plain_threads: list[int] = []  # those that are running a reference


@dataclass(frozen=True)
class Outcome:
    result: Any
    error: BaseException | None
    # Texts and copies of arrays, by what a report calls them, in the order to compare them.
    parts: dict[str, Any]


@dataclass(frozen=True)
class Difference:
    subject: str
    found: str
    expected: str
    reference: str = "NumPy"

    @staticmethod
    def of(subject: str, found: Any, expected: Any, wrong: Any, reference: str) -> Difference:
        if not isinstance(found, np.ndarray) or form(found) != form(expected):
            return Difference(subject, form(found), form(expected), reference)
        index = tuple(np.argwhere(wrong)[0].tolist())
        count = f" at {list(index)} ({wrong.sum()} of {wrong.size} elements differ)"
        return Difference(
            subject + count * bool(index), str(found[index]), str(expected[index]), reference
        )

    def __str__(self) -> str:
        return f"{self.subject}: {self.found}, but {self.expected} in {self.reference}."


class Trial:
    """`captured` is traced for this very call, so that nothing here relies on a guard."""

    def __init__(
        self, function: Any, args: Any, kwargs: Any, captured: Capture, allow_tf32: bool
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.captured, self.allow_tf32 = captured, allow_tf32
        self.arrays, self.has_plain_form = _arrays_read(captured, args, kwargs)
        self.before = {name: memory.read(array) for name, array in self.arrays.items()}
        self.on_device = any(not isinstance(x, np.ndarray) for x in self.arrays.values())
        # There a number's type, a dict's order and a result's memory may be the oracle's instead.
        self.is_loose = self.on_device or any(
            isinstance(node.op, ops.Cond | ops.Loop) for node in all_nodes(captured.graph.nodes)
        )
        self.reference = "NumPy"

    def restore(self, contents: dict[str, Any]) -> None:
        for name, array in self.arrays.items():
            memory.write(array, contents[name])

    def observe(self, run: Callable[..., Any]) -> Outcome:
        self.restore(self.before)
        result, error, ending = None, None, "returns"
        try:
            result = run(*self.args, **self.kwargs)
        except (Exception, SystemExit) as raised:
            # NumPy raises private subclasses, which no caller can name.
            kind = next(c for c in type(raised).__mro__ if not c.__module__.startswith("numpy._"))
            error, ending = raised, f"raises {kind.__name__}"
        parts = dict([(ENDING, ending), *(() if error else self._parts(result, "result", {}))])
        return Outcome(result, error, parts | {k: memory.read(x) for k, x in self.arrays.items()})

    def _parts(self, x: Any, path: str, seen: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        if _is_array(x := _adopted(x)) or isinstance(x, bool | int | float | np.generic):
            value = memory.read(x)
            yield _TYPE + path, "array" if _is_array(x) else type(x).__name__
            yield path, value if is_supported(value.dtype) else repr(x)
            if isinstance(x, np.ndarray) and not self.on_device:
                yield _MEMORY + path, _place(x, self.arrays | seen)
                seen[path] = x
            return
        children = {} if id(x) in map(id, seen.values()) else _children(x)
        has_value = x is None or isinstance(x, str | bytes | complex | range | slice | np.dtype)
        yield path, repr(x) if has_value else " ".join([type(x).__name__, *sorted(children)])
        if isinstance(x, dict):
            yield _ORDER + path, " ".join(children)
        if children and not isinstance(x, tuple):  # it may hold itself
            seen[path] = x
        for key in sorted(children):
            yield from self._parts(children[key], path + key, seen)

    def walked(self, walk: Walk, graph: Graph | None = None, of: Capture | None = None) -> Outcome:
        """The call with `walk` in the place of generated code."""
        of, graph = of or self.captured, graph or self.functional
        run = functools.partial(memory.through_host, functools.partial(walk.run, graph))
        return self.running(run, graph, of)

    def running(self, run: Callable[..., Any], graph: Graph, of: Capture) -> Outcome:
        entry = build_entry(of, [of.sources[value] for value in graph.inputs], Executable(run))
        return self.observe(lambda *args, **kwargs: entry(args, kwargs))

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        """The function itself. NumPy is given copies of the device arrays among the arguments."""
        with nothing_compiled():
            if not self.on_device:
                return self.function(*args, **kwargs)

            def call(*leaves: Any) -> Any:
                rest = iter(leaves)
                given, named = tree_map(lambda _: next(rest), (args, kwargs))
                return self.function(*given, **named)

            return memory.through_host(call, *map(_adopted, tree_leaves((args, kwargs))))

    @functools.cached_property
    def expected(self) -> Outcome:
        if self.has_plain_form:
            outcome = self.observe(self.plain)
            if not isinstance(outcome.error, RefcompError):
                return outcome
        self.reference = "the oracle"
        return self.walked(Walk())

    @functools.cached_property
    def functional(self) -> Graph:
        return functional(self.captured)

    @functools.cached_property
    def allowed(self) -> Spread:
        return Spread(lambda walk: self.walked(walk).parts, False, self.allow_tf32)

    @functools.cached_property
    def allowed_of_numpy(self) -> Spread:
        return Spread(lambda walk: self.walked(walk).parts, True, self.allow_tf32)

    def difference(self, outcome: Outcome) -> Difference | None:
        """An element is right if it is NumPy's, or if both are near enough to the oracle's."""
        for key, expected in self.expected.parts.items():
            found = outcome.parts.get(key)
            wrong: Any = np.True_
            if self.is_loose and form(found) != form(expected):
                if key.startswith((_TYPE, _ORDER, _MEMORY)):
                    expected = self.allowed.centre.get(key)
                elif self.expected.parts.get(_TYPE + key) in ("bool", "int", "float"):
                    expected = _promoted(expected, self.allowed.centre.get(key))
            if form(found) == form(expected):
                wrong = ~same(found, expected) if isinstance(found, np.ndarray) else np.False_
            if np.any(wrong):
                far = self.allowed.outliers(key, found, wrong)
                if not np.any(far):
                    far = self.allowed_of_numpy.outliers(key, expected, wrong)
                if np.any(far):
                    return Difference.of(key, found, expected, far, self.reference)
                if key == ENDING:  # rounding decides that, and there is no more to compare
                    break
        return None


def functional(captured: Capture) -> Graph:
    return remove_markers(functionalize(captured.graph, captured.shared))


def _promoted(number: Any, other: Any) -> Any:
    if isinstance(number, np.ndarray) and isinstance(other, np.ndarray):
        return number.astype(np.result_type(number.item(), other))
    return number


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | devices.DeviceArray)


def _adopted(x: Any) -> Any:
    return devices.adopt(x) if devices.is_foreign(x) else x


def _children(x: Any) -> dict[str, Any]:
    if isinstance(x, dict | tuple | list):
        return {f"[{k!r}]": v for k, v in (x.items() if isinstance(x, dict) else enumerate(x))}
    if isinstance(x, set | frozenset):
        return dict.fromkeys(f"{{{item!r}}}" for item in x)
    if isinstance(x, type | types.ModuleType | types.FunctionType | Pullback | Compiled):
        return {}
    names = [f.name for f in dataclasses.fields(x)] if dataclasses.is_dataclass(x) else []
    return {f".{k}": getattr(x, k, None) for k in [*names, *getattr(x, "__dict__", ())]}


def _place(x: Any, others: dict[str, Any]) -> str:
    shared = (k for k, y in others.items() if isinstance(y, np.ndarray) and np.shares_memory(x, y))
    if (name := next(shared, None)) is None:
        return "its own"
    steps = [stride for n, stride in zip(x.shape, x.strides) if n > 1]
    where = f" from byte {address(x) - address(others[name])} with strides {steps}"
    return f"that of {name.removesuffix(AFTER)}{where * name.endswith(AFTER)}"


def _arrays_read(captured: Capture, args: Any, kwargs: Any) -> tuple[dict[str, Any], bool]:
    """Each array that tracing met, by the user's name, and whether NumPy can be given them all."""
    script, sources = Script(), dict[Source, None]()
    pending = [guard.condition for guard in reversed(captured.guards)]
    while pending:
        if (source := pending.pop()) not in sources:
            sources[source] = None
            pending += [part for part in source.parts if isinstance(part, Source)]
    names = {source: script.name(source) for source in sources}
    found = script.namespace | {"args": args, "kwargs": kwargs}
    exec("\n".join(script.lines), found)
    values = {source: found[name] for source, name in names.items()}

    def is_in_a_tree(source: Source) -> bool:
        owner = next((part for part in source.parts if isinstance(part, Source)), None)
        if owner is None or owner in (ARGS, KWARGS):
            return owner is not None
        is_leaf = any(x is values[owner] for x in tree_leaves(values[owner]))
        return (not is_leaf or devices.is_foreign(values[owner])) and is_in_a_tree(owner)

    arrays: dict[str, Any] = {}
    for source, x in values.items():
        if _is_array(x) and not why_unusable(x) and all(x is not y for y in arrays.values()):
            arrays[str(source) + f" ({len(arrays)})" * (f"{source}{AFTER}" in arrays) + AFTER] = x
    on_device = (source for source, x in values.items() if isinstance(x, devices.DeviceArray))
    return arrays, all(map(is_in_a_tree, on_device))


class _Walked(Compiled[..., Any]):
    """Runs the functional graph as it is, so that it shares no later stage with a back end."""

    def _specialise(self, args: Any, kwargs: Any) -> Entry:
        graph = functional(captured := self._capture(args, kwargs))
        sources = [captured.sources[x] for x in graph.inputs]
        walk = Executable(lambda *inputs: Walk().run(graph, *inputs))
        entry = build_entry(captured, sources, walk)
        self._guards[entry], self._entries = captured.guards, (entry, *self._entries)
        self._history.seen.append(captured.seen)
        return entry


@contextlib.contextmanager
def nothing_compiled() -> Iterator[None]:
    """On this thread, compiled functions run plain, and transforms on the oracle.

    The method is replaced for the while, so that no other call pays for a test.
    """
    usual, twins = Compiled.__call__, dict[Any, _Walked]()

    def call(self: Compiled[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() not in plain_threads:
            return usual(self, *args, **kwargs)
        if self.__wrapped__ is not call_first:
            return self.__wrapped__(*args, **kwargs)
        if self not in twins:
            twins[self] = _Walked(call_first, "numpy", self._options, None, self._budget, True)
        return usual(twins[self], *args, **kwargs)

    plain_threads.append(threading.get_ident())
    Compiled.__call__ = call  # type: ignore[method-assign]
    try:
        yield
    finally:
        plain_threads.pop()
        Compiled.__call__ = usual  # type: ignore[method-assign]
