"""`rc.compile`: a function that finds, or else builds, the specialisation for each call."""

from __future__ import annotations

import functools
import gc
import os
import re
import sys
import threading
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from refcomp.capture.capture import Capture, call_first, capture, definition_line
from refcomp.capture.objects import Transformation, Transparent
from refcomp.capture.sources import Guard
from refcomp.capture.strategy import History, Strategy
from refcomp.capture.tracer import too_deep
from refcomp.emitter import Options, find_emitter, naming
from refcomp.errors import RefcompError
from refcomp.events import is_logged, log, stage
from refcomp.ir.graph import Graph
from refcomp.ir.types import Array
from refcomp.runtime import cache
from refcomp.runtime.cache.programs import remembered
from refcomp.runtime.entry import MISS, Entry, build_entry, failed_guard, read
from refcomp.runtime.explain import Explanation
from refcomp.runtime.pipeline import Built, Lowered, build, functional_stages, lower
from refcomp.transforms.solvers import Budget, Solver

if TYPE_CHECKING:
    from refcomp.runtime.profile import Profile

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

SPECIALISATIONS_BEFORE_WARNING = 64
# Python's recursion limit is raised by this much while compiling, so that the limits on nesting do
# not depend on the caller's depth. So many frames take under 3 MB of a thread's stack.
_COMPILER_FRAMES = 4_000
# And garbage is collected only after so many new objects. Nearly all of a compiler's stay alive.
_YOUNG_OBJECTS = 200_000


@dataclass
class Stats:
    compiles: int = 0
    recompile_reasons: list[str] = field(default_factory=list)
    cache_hits: int = 0
    cache_misses: int = 0
    seconds_saved: float = 0.0  # by the caches, at any level


class Compiled(Transparent, Generic[P, R]):
    def __init__(
        self,
        function: Callable[P, R],
        backend: str,
        options: Options,
        dynamic: bool | None = None,
        budget: Budget | None = None,
        is_implicit: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.stats = Stats()
        self._backend, self._options, self._dynamic = backend, options, dynamic
        self._entries: tuple[Entry, ...] = ()  # replaced, never changed, so calls need no lock
        self._guards: MutableMapping[Entry, tuple[Guard, ...]] = weakref.WeakKeyDictionary()
        self._frozen: dict[Entry, list[weakref.ref[Array]]] = {}
        self._budget, self._history = budget or Budget(), History()
        self.derived: dict[Any, Compiled[..., Any]] = {}  # its transforms, by their settings
        # A transform has no plain form.
        if os.environ.get("REFCOMP_DISABLE") == "1" and not is_implicit:
            self._entries = (lambda args, kwargs: function(*args, **kwargs),)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        for entry in (entries := self._entries):
            if (result := entry(args, kwargs)) is not MISS:
                if entry is not entries[0]:  # the next call is likely to be like this one
                    self._promote(entry)
                return result  # type: ignore[no-any-return]
        return self._call_new(entries, args, kwargs)  # type: ignore[no-any-return]

    def _promote(self, entry: Entry) -> None:
        if _Compiling.lock.acquire(blocking=False):
            self._entries = (entry, *(other for other in self._entries if other is not entry))
            _Compiling.lock.release()

    def _call_new(self, tried: tuple[Entry, ...], args: Any, kwargs: Any) -> Any:
        with _Compiling(self.__wrapped__):
            added = [entry for entry in self._entries if entry not in tried]  # by another thread
            fitting = (e for e in added if failed_guard(self._guards[e], args, kwargs) is None)
            entry = next(fitting, None) or self._specialise(args, kwargs)
        if (result := entry(args, kwargs)) is MISS:
            raise RefcompError(
                f"The guard `{failed_guard(self._guards[entry], args, kwargs)}` failed as soon as "
                "it was made: that value changes each time it is read.",
                "Read it outside the compiled function, and pass it in.",
                definition_line(self.__wrapped__),
            )
        return result

    def _capture(self, args: Any, kwargs: Any, is_cached: bool = False) -> Capture:
        takes_variables = self._backend == "auto" or getattr(
            find_emitter(self._backend), "DYNAMIC", False
        )
        strategy = Strategy(
            self._history,
            self._dynamic if takes_variables else False,
            takes_variables,
            self._budget,
            self._options.freeze,
            remembered if is_cached else None,
        )
        with naming(self._backend), stage("trace"):
            return capture(self.__wrapped__, args, kwargs, strategy)

    def _build(self, captured: Capture) -> Built:
        return build(captured, self._backend, self._options)

    def _specialise(self, args: Any, kwargs: Any) -> Entry:
        name, saved = _name_of(self.__wrapped__, args), cache.seconds_saved()
        reason = self._entries and str(failed_guard(self._guards[self._entries[0]], args, kwargs))
        if reason:
            log("recompiles", "%s compiles again, because this no longer holds: %s", name, reason)
        with stage(f"compile {name}", failed_guard=reason or None) as details:
            likely = find_emitter("c" if self._backend == "auto" else self._backend)
            getattr(likely, "warm_up", lambda: None)()
            captured = self._capture(args, kwargs, is_cached=True)
            if is_logged("guards"):
                log("guards", "%s:\n    %s", name, "\n    ".join(map(str, captured.guards)))
            inputs, executable = self._build(captured)
            with stage("guards"):
                entry = build_entry(captured, [captured.sources[x] for x in inputs], executable)
            saved = cache.seconds_saved() - saved
            details.update(cache="hit" if executable.was_cached else "miss", seconds_saved=saved)
        self.stats.seconds_saved += saved
        self._count(executable.was_cached, reason or None)
        self._guards[entry] = captured.guards
        self._history.seen.append(captured.seen)
        self._frozen[entry] = list(map(weakref.ref, captured.frozen.values()))
        self._frozen = {k: arrays for k, arrays in self._frozen.items() if self._may_serve(arrays)}
        self._entries = tuple(each for each in (entry, *self._entries) if each in self._frozen)
        return entry

    def _may_serve(self, frozen: list[weakref.ref[Array]]) -> bool:
        arrays = [reference() for reference in frozen]
        return not any(x is None or self._history.writes_to(x) for x in arrays)

    def _count(self, was_cached: bool, reason: str | None) -> None:
        stats = self.stats
        stats.compiles += 1
        stats.cache_hits += was_cached
        stats.cache_misses += not was_cached
        stats.recompile_reasons += [reason] if reason else []
        if stats.compiles == SPECIALISATIONS_BEFORE_WARNING:
            name, *_ = Counter(map(_subject, stats.recompile_reasons)).most_common(1)[0]
            warnings.warn(
                f"refcomp has compiled {definition_line(self.__wrapped__).function} "
                f"{stats.compiles} times, mostly because `{name}` keeps changing. The last guard "
                f"to fail was `{stats.recompile_reasons[-1]}`. See its .stats.recompile_reasons.",
                stacklevel=5,
            )

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Compile for these arguments without running, and show each stage."""
        return Explanation.of(*self._lowered(args, kwargs))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel of such a call. Arrays and outside state are left as they were."""
        from refcomp.runtime.profile import profile

        captured, lowered = self._lowered(args, kwargs)
        inputs, _held = read([captured.sources[x] for x in lowered.graph.inputs], args, kwargs)
        try:
            return profile(lowered, inputs, compile)
        except RefcompError as error:
            error.location = error.location or captured.graph.location
            raise

    def _lowered(self, args: Any, kwargs: Any) -> tuple[Capture, Lowered]:
        """Every stage is run, whatever the cache holds."""
        with _Compiling(self.__wrapped__), stage(f"explain {_name_of(self.__wrapped__, args)}"):
            captured = self._capture(args, kwargs)
            return captured, lower(captured, self._backend, self._options)

    def like(self, function: Callable[..., Any], is_dynamic: bool = False) -> Compiled[..., Any]:
        """Another function with the same options, whose compilations count as this one's."""
        dynamic = is_dynamic or self._dynamic
        other = type(self)(function, self._backend, self._options, dynamic, self._budget, True)
        other.stats = self.stats
        return other

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Compiled[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Compiled[Q, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Any: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_function = isinstance(self.__wrapped__, types.FunctionType | Compiled | Transformation)
        return BoundCompiled(self, instance) if instance is not None and is_function else self

    def __reduce__(self) -> Any:
        """By name where the decorator took the function's place, or else as its parts."""
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "<unnamed>").split("."):
            found = getattr(found, part, None)
        if found is self:
            return self.__qualname__
        return Compiled, (
            self.__wrapped__,
            self._backend,
            self._options,
            self._dynamic,
            self._budget,
        )

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"


def _name_of(function: Any, args: Any) -> str:
    return definition_line(args[0] if function is call_first else function).function


def _subject(guard: str) -> str:
    """What a guard is about: its left side."""
    return re.split(r" (?:[<>]=?|[=!]=|is|in|not) ", guard)[0]


class BoundCompiled(Transparent):
    """A compiled method with its instance. Unlike a plain bound method, `explain` has it too."""

    __slots__ = ("__func__", "__self__")

    def __init__(self, function: Compiled[..., Any], instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    @property
    def __wrapped__(self) -> Any:
        return types.MethodType(self.__func__.__wrapped__, self.__self__)

    @property
    def _budget(self) -> Budget:
        return self.__func__._budget  # type: ignore[no-any-return]

    @property
    def __doc__(self) -> str | None:  # type: ignore[override]
        return self.__func__.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self.__func__.explain(self.__self__, *args, **kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        return self.__func__.profile(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundCompiled) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)


class _Compiling:
    """One compilation at a time. A refusal leaves with the user's line, and without our frames."""

    lock = threading.RLock()

    def __init__(self, function: Any) -> None:
        self._function = function

    def __enter__(self) -> None:
        self.lock.acquire()
        self._frames = sys.getrecursionlimit()
        self._thresholds = young, *older = gc.get_threshold()
        gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
        sys.setrecursionlimit(min(self._frames + _COMPILER_FRAMES, 2**31 - 1))

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        sys.setrecursionlimit(self._frames)
        gc.set_threshold(*self._thresholds)
        self.lock.release()
        if isinstance(error, RecursionError):
            error = too_deep()
        if isinstance(error, RefcompError):
            error.location = error.location or definition_line(self._function)
            raise error.with_traceback(None) from None


# Holding the lock across a fork keeps the child's compiler state whole.
os.register_at_fork(
    before=_Compiling.lock.acquire,
    after_in_parent=_Compiling.lock.release,
    after_in_child=_Compiling.lock.release,
)


@overload
def compile(fn: Callable[P, R], **options: Any) -> Compiled[P, R]: ...
@overload
def compile(**options: Any) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def compile(
    fn: Any = None,
    *,
    backend: str = "auto",
    dynamic: bool | None = None,
    freeze: bool = False,
    allow_tf32: bool = False,
    cuda_graphs: bool | None = None,
    autotune: bool = False,
    activation_memory_budget: float = 1.0,
    activation_memory_budget_solver: str | Solver = "dp",
    verify: bool | str | os.PathLike[str] = False,
    **others: Any,
) -> Any:
    """Compile a NumPy function. Use it bare, `@rc.compile`, or with options.

    backend: "c", "triton", "numpy" (the oracle) or an installed emitter's name. "auto" takes C
        for host arrays and Triton for device arrays.
    dynamic: None specialises on the first sizes, and makes one symbolic once it changes. True makes
        the sizes and ints of the arguments symbolic at once. False always specialises on sizes.
    freeze: host arrays that the function closes over, and does not write, become constants.
    allow_tf32: float32 products on the GPU may use TF32.
    cuda_graphs: None replays launches as CUDA graphs where that pays, True wherever it can, and
        False never.
    autotune: on a GPU, time several forms of each kernel, and keep the fastest in the cache.
    activation_memory_budget: the share of the fastest partition's bytes that a gradient may save.
    activation_memory_budget_solver: "greedy", "dp", "ilp", or `solver(candidates, budget_bytes)`.
    verify: True compares each call with plain NumPy, and raises a VerificationError on a
        difference. So does the name of a folder, which then takes the reduced scripts.
    """
    for name in others:
        raise TypeError(f"rc.compile() got an unexpected keyword argument {name!r}")
    if dynamic not in (None, True, False):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    dynamic = None if dynamic is None else bool(dynamic)
    for name, flag in (("freeze", freeze), ("autotune", autotune)):
        if flag not in (True, False):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if cuda_graphs not in (None, True, False):
        raise TypeError(f"cuda_graphs must be None, True or False, not {cuda_graphs!r}")
    if not isinstance(verify, bool | str | os.PathLike) or verify == "":
        raise TypeError(f"verify must be True, False or the name of a folder, not {verify!r}")
    cuda_graphs = None if cuda_graphs is None else bool(cuda_graphs)
    options = Options(allow_tf32, cuda_graphs, bool(freeze), bool(autotune))
    if backend != "auto":
        find_emitter(backend)
    budget = Budget(activation_memory_budget, activation_memory_budget_solver)

    def again(fn: Any) -> Any:
        if isinstance(fn, staticmethod | classmethod):
            return type(fn)(again(fn.__func__))
        if not callable(fn):
            raise TypeError(f"rc.compile needs a function, not a {type(fn).__name__}")
        compiled = Compiled(fn, backend, options, dynamic, budget)
        if verify is False or os.environ.get("REFCOMP_DISABLE") == "1":
            return compiled
        from refcomp.verify.function import Verified

        return Verified(compiled, None if verify is True else os.path.abspath(verify), True)

    return again if fn is None else again(fn)


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The functional graph of `fn` for these arguments. Nothing is run."""
    with _Compiling(fn):
        return functional_stages(capture(fn, args, kwargs))["simplified"]
