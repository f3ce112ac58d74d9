"""Traces one call, and gathers what the later stages need."""

from __future__ import annotations

import contextvars
import functools
import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refcomp.capture import replay
from refcomp.capture.inputs import Input
from refcomp.capture.intrinsics import floating_point_errors, ignores_float_errors
from refcomp.capture.overlap import SharingTest, spanning
from refcomp.capture.pullbacks import Pullback
from refcomp.capture.results import Results
from refcomp.capture.sources import ARGS, KWARGS, Guard, Source, listed
from refcomp.capture.strategy import History, Retrace, Strategy
from refcomp.capture.tracer import Tracer, too_deep
from refcomp.errors import Location, RefcompError, UnsupportedError
from refcomp.ir.graph import Graph, Value, sizes_in
from refcomp.ir.layout import Layout
from refcomp.ir.types import INT64, Array, Kind, Type
from refcomp.numpy_api.recorder import TooLong, Unreachable
from refcomp.passes.functionalize import SharedMemory
from refcomp.shapes.affine import variables

_MAX_TRACES = 500  # a loop can take two
# NumPy keeps its error modes in one immutable object, whose identity is quick to test.
_ERROR_MODES = getattr(np._core.umath, "_extobj_contextvar", None)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Capture:
    graph: Graph  # with views that alias and writes to memory
    shared: tuple[SharedMemory, ...]
    sources: dict[Value, Source]  # for each input, and for each base in `shared`
    guards: tuple[Guard, ...]
    result: Any  # a source built on `results.OUTPUTS`, or a constant
    seen: dict[str, int]  # the sizes and ints that it read, for the history
    notes: tuple[str, ...]  # why sizes were specialised or loops unrolled, if they had to be
    partitions: tuple[str, ...]  # for each gradient, what is saved and what is computed again
    frozen: dict[Value, Array] = field(default_factory=dict)  # inputs that are to be constants
    paddable: tuple[int, ...] = ()  # the outputs whose rows may have gaps
    changes: tuple[Source, ...] = ()  # statements on outside state, for after the run
    changes_on_errors: bool = False  # whether an error may leave others: see `replay`
    unkeyed: str = ""  # why it cannot be cached
    converting: frozenset[Location] = frozenset()  # the lines that ask for float64


def call_first(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compiled, this serves each function that it is passed, and errors name that one's lines."""
    return function(*args, **kwargs)


def definition_line(function: Any) -> Location:
    """Where the callable is defined, as nearly as can be told."""
    while isinstance(function, functools.partial) or hasattr(function, "__wrapped__"):
        function = (
            function.func if isinstance(function, functools.partial) else function.__wrapped__
        )
    if isinstance(function, Pullback):
        return function.program.graph.location
    for candidate in (function, inspect.getattr_static(type(function), "__call__", None)):
        if code := getattr(candidate, "__code__", None):
            return Location(code.co_filename, code.co_firstlineno, code.co_name)
    return Location("<built-in>", 0, getattr(function, "__name__", "function"))


def capture(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], strategy: Strategy | None = None
) -> Capture:
    """What cannot be traced with symbols is traced with numbers, and then with loops unrolled."""
    strategy = strategy or Strategy(History())
    location, refusals = (
        definition_line(args[0] if function is call_first else function),
        list[RefcompError](),
    )
    for _ in range(_MAX_TRACES):
        tracer = Tracer(location, strategy)
        try:
            captured = _attempt(tracer, function, args, kwargs)
            if not tracer.outside.symbols.learn():
                return captured
        except Retrace:
            pass
        except TooLong as error:
            if not strategy.takes_variables:
                cause = f"It lacks loops. {error.cause}"
                raise UnsupportedError(cause, "Use backend='auto'.", error.location) from None
            # The reason why a loop had to be unrolled says more than that it was too long.
            raise [*refusals, *strategy.unrolled.values(), error][0] from None
        except RefcompError as error:
            refusals.append(error)
            if tracer.outside.symbols.sources and strategy.dynamic is not False:
                strategy.specialise(error)
            elif tracer.has_optional_loops and not strategy.unrolls_all:
                strategy.give_up("Loops are unrolled", error)
                strategy.unrolls_all = True
            elif tracer.containers.by_item:
                strategy.whole.update(tracer.containers.by_item)
            else:
                raise
        finally:
            tracer.outside.release()
            tracer.changes.release()
    raise RefcompError(
        f"The function has more loops than {_MAX_TRACES} traces could sort out.",
        "Compile it in several parts.",
    )


def _attempt(
    tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Capture:
    location = tracer.line
    try:
        _guard_error_modes(tracer)
        with np.errstate(all="ignore"):
            returned = _run(tracer, function, args, kwargs)
            tracer.line = tracer.last_return
            return _finish(tracer, location, returned)
    except (RefcompError, RecursionError) as error:
        refusal = error if isinstance(error, RefcompError) else too_deep()
        refusal.location = refusal.location or tracer.location_of(error)
        raise refusal from None


def _guard_error_modes(tracer: Tracer) -> None:
    if not ignores_float_errors():
        raise floating_point_errors()
    name = "np.errstate raises no floating-point error"
    if isinstance(_ERROR_MODES, contextvars.ContextVar):
        parts = _ERROR_MODES.get, _ERROR_MODES.get(), ignores_float_errors
        tracer.outside.guard("{}() is {} or {}()", *parts, name=name)
    else:
        tracer.outside.guard("{}()", ignores_float_errors, name=name)


def _run(tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outside = tracer.outside
    outside.guard(f"len({{}}) == {len(args)}", ARGS)
    outside.guard(*(("list({}) == {}", KWARGS, list(kwargs)) if kwargs else ("not {}", KWARGS)))
    is_passed = function is call_first
    names = _positional_names(args[0] if is_passed else function, len(args) - is_passed)
    names = [tracer.line.function] * is_passed + names
    positional = [
        outside.lift(value, Source(f"{{}}[{k}]", (ARGS,), name))
        for k, (name, value) in enumerate(zip(names, args))
    ]
    keywords = {k: outside.lift(x, Source("{}[{}]", (KWARGS, k), k)) for k, x in kwargs.items()}
    outside.guards = dict(sorted(outside.guards.items(), key=lambda pair: pair[1].stage))
    own = Source("{}", (function,), tracer.line.function)
    callee = positional.pop(0) if is_passed else outside.lift(function, own)
    try:
        return tracer.call(callee, tuple(positional), keywords)
    except (RefcompError, RecursionError):
        raise
    except Unreachable:
        return None
    except (Exception, SystemExit) as error:
        tracer.record_exception(error)
        return None


def _positional_names(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [f"args[{k}]" for k in range(count)]
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{k}]" for k in range(count - len(names)))]


def _finish(tracer: Tracer, location: Location, returned: Any) -> Capture:
    outside = tracer.outside
    tracer.containers.after_use()
    outside.finish()
    tracer.changes.finish()
    on_device = any(given.value.type.device != "cpu" for given in outside.inputs.values())
    results = Results(tracer, on_device)
    result = results.build(returned)
    changes, nodes = replay.statements(tracer, results), tuple(tracer.recorder.nodes)
    nodes = tuple(replay.on_error_paths(nodes)) if tracer.has_notes else nodes
    used = {operand for node in nodes for operand in node.operands}
    inputs = [i for i in outside.inputs.values() if i.value in used or i.value.type.device != "cpu"]
    sized = variables(*sizes_in(tuple(given.layout for given in inputs)))
    sized.update(*(node.variables for node in nodes if outside.symbols.sources))
    inputs += [
        Input(Value(Type(INT64, (), Kind.PYTHON), variable=variable), Layout((), ()), source, None)
        for variable, source in outside.symbols.sources.items()
        if variable in sized
    ]
    graph = Graph(
        location.function,
        tuple(given.value for given in inputs),
        nodes,
        tuple(results.outputs),
        tuple(given.layout for given in inputs),
        tuple(results.layouts),
        location,
    )
    sources = {given.value: given.source for given in inputs}
    arrays = [given for given in inputs if given.value.type.kind is Kind.ARRAY]
    shared = _shared_memory(tracer, arrays, sources)
    frozen = _frozen(tracer, arrays, shared) if tracer.strategy.freezes else {}
    for loop, reason in tracer.strategy.unrolled.items():
        tracer.strategy.give_up(
            f"The loop at line {getattr(loop, 'lineno', 0)} is unrolled", reason
        )
    return Capture(
        graph,
        shared,
        sources,
        tuple(outside.guards.values()),
        result,
        outside.symbols.seen,
        tuple(tracer.strategy.notes),
        tuple(tracer.partitions),
        frozen,
        results.paddable,
        changes,
        tracer.has_notes,
        tracer.strategy.unkeyed,
        frozenset(tracer.recorder.converting),
    )


def _frozen(
    tracer: Tracer, arrays: list[Input], shared: tuple[SharedMemory, ...]
) -> dict[Value, Array]:
    """The host arrays from outside the arguments that the function neither writes nor replaces."""
    changing = {*tracer.recorder.written, *(x for group in shared for x, _ in group.members)}
    history, found = tracer.strategy.history, {}
    arrays = [x for x in arrays if isinstance(x.example, np.ndarray)]
    replaced = {ARGS, KWARGS, *map(tracer.outside.origin, tracer.changes.replaced())}
    arrays = [x for x in arrays if replaced.isdisjoint(x.source.path) and x.source.is_fixed]
    history.written += [given.example for given in arrays if given.value in changing]
    for given in arrays:
        is_written = given.value in changing or history.writes_to(given.example)
        if given.layout.is_static and not is_written:
            found[given.value], name = given.example, f"{given.source} is the array that was frozen"
            tracer.outside.guard("{} is {}()", given.source, weakref.ref(given.example), name=name)
    return found


def _shared_memory(
    tracer: Tracer, arrays: list[Input], sources: dict[Value, Source]
) -> tuple[SharedMemory, ...]:
    """Guard on how the arrays overlap, and give each group that does a common base."""
    written = frozenset(k for k, a in enumerate(arrays) if a.value in tracer.recorder.written)
    if not written or len(arrays) < 2:
        return ()
    test = SharingTest.of(
        [a.layout for a in arrays], [a.value.dtype.itemsize for a in arrays], written
    )
    sharing = test(*(array.example for array in arrays))
    found = listed("{}(*)", [test, *(array.source for array in arrays)])
    apart = f"{', '.join(str(arrays[k].source) for k in sorted(written))} overlaps no other array"
    tracer.outside.guard("{} == {}", found, sharing, name="" if sharing else apart)

    groups = []
    for group in sharing:
        members = [arrays[k] for k, _ in group]
        if not all(member.layout.is_static for member in members):
            tracer.strategy.specialise("Arguments overlap, and one of them is written.")
            raise Retrace
        if any(a.value in tracer.recorder.chosen_from for a in members):
            raise RefcompError(
                f"{' and '.join(str(a.source) for a in members)} overlap, one of them is written, "
                "and one is chosen by a branch or handed on by a loop.",
                "Pass a copy of one of them.",
            )
        dtype = members[0].value.dtype
        if any(a.value.dtype != dtype or at % dtype.itemsize for a, (_, at) in zip(members, group)):
            raise RefcompError(
                f"{' and '.join(str(a.source) for a in members)} share memory as different "
                "dtypes, and one of them is written.",
                "Pass a copy of one of them.",
            )
        offsets = [at // dtype.itemsize for _, at in group]
        shared = SharedMemory.of([(a.value, a.layout, at) for a, at in zip(members, offsets)])
        parts = spanning, members[0].source, offsets[0], shared.base.size
        sources[shared.base] = Source("{}({}, {}, {})", parts)
        groups.append(shared)
    return tuple(groups)
