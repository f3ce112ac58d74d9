"""A compiled function whose every call is compared with plain NumPy."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refcomp.capture.capture import Capture
from refcomp.errors import RefcompError, VerificationError
from refcomp.ir.ops.calls import effects_in
from refcomp.ir.ops.collectives import communicates
from refcomp.runtime import compiled
from refcomp.runtime.compiled import Compiled
from refcomp.runtime.entry import Entry
from refcomp.verify.blame import blame
from refcomp.verify.reduction import inner_calls, write_script
from refcomp.verify.script import Names, Script, script_for
from refcomp.verify.trial import ENDING, Difference, Outcome, Trial, plain_threads


class Verified(Compiled[..., Any]):
    """`folder` is for the scripts, or None for the cache. Without `explains` there are none."""

    def __init__(self, plain: Compiled[..., Any], folder: str | None, explains: bool) -> None:
        self._parts = plain, folder, explains
        settings = plain._backend, plain._options, plain._dynamic, plain._budget
        super().__init__(plain.__wrapped__, *settings, is_implicit=True)
        self.stats, self._names = plain.stats, Names()
        # For each specialisation, its trace and the call that it was built for.
        self._origins: dict[Entry, tuple[Capture, Script | None]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in plain_threads:
            return super().__call__(*args, **kwargs)
        # Memory is wound back between runs, so no other verified call may run meanwhile.
        with compiled._Compiling.lock:
            with compiled._Compiling(self.__wrapped__):
                captured = self._capture(args, kwargs)
            trial = Trial(self.__wrapped__, args, kwargs, captured, self._options.allow_tf32)
            final, known = trial.before, self._entries
            try:
                outcome = trial.observe(super().__call__)
                if not isinstance(outcome.error, RefcompError):
                    with _quiet():
                        final = trial.expected.parts
                        if difference := trial.difference(outcome):
                            raise self._error(trial, outcome, difference, known)
                final = outcome.parts
            finally:
                trial.restore(final)
        if outcome.error and (self._parts[2] or isinstance(outcome.error, RefcompError)):
            raise outcome.error
        return outcome.result

    def _specialise(self, args: Any, kwargs: Any) -> Entry:
        entry = super()._specialise(args, kwargs)
        self._origins[entry] = self._traced, self._script(args, kwargs)
        return entry

    def _capture(self, args: Any, kwargs: Any, is_cached: bool = False) -> Capture:
        self._traced = super()._capture(args, kwargs, is_cached)
        if effects := effects_in(self._traced.graph.nodes):
            raise RefcompError(
                f"verify runs the function several times, which would repeat {effects[0].name}.",
                "Take that call out while you verify.",
            )
        if shared := next(filter(communicates, self._traced.graph.nodes), None):
            raise RefcompError(
                "verify runs the function several times, which the other ranks would not follow.",
                "Verify it without collectives, on arrays that are not sharded.",
                shared.location,
            )
        if self._traced.changes:
            raise RefcompError(
                "verify runs the function several times, which would repeat its changes to "
                "outside variables, attributes or containers.",
                "Verify the part that computes the new values.",
            )
        return self._traced

    def _script(self, args: Any, kwargs: Any) -> Script | None:
        return script_for(self.__wrapped__, args, kwargs, self._names) if self._parts[2] else None

    def _error(
        self, trial: Trial, outcome: Outcome, difference: Difference, known: tuple[Entry, ...]
    ) -> VerificationError:
        _, folder, explains = self._parts
        if not explains:
            return VerificationError(str(difference))
        has_run = not _is_crash(outcome)
        used, origin = self._origins[self._entries[0]] if has_run else (trial.captured, None)
        is_reused = has_run and self._entries[0] in known
        reused = used if is_reused else None
        stage, location, finding = blame(trial, outcome, reused, self._backend, self._options)
        inner = inner_calls(trial, location, self._names) if location else []
        trial.restore(trial.before)
        earlier = origin if is_reused else self._origins[known[0]][1] if known else None
        ending = trial.expected.parts[ENDING], outcome.parts[ENDING]
        # A helper alone, the call alone, and then after the one that decided what code serves it.
        whole = self._script(trial.args, trial.kwargs)
        starts = [[each] for each in inner] + [[whole], [earlier, whole]]
        script, remark = write_script(starts, self._settings(), ending, folder)
        summary = f"The compiled function differs from {trial.reference}:\n    {difference}"
        left = f"The arrays are left as {trial.reference} leaves them."
        error = VerificationError(
            "\n".join([finding, summary, f"At fault: {stage}."]), f"{left}\n{remark}", location
        )
        error.stage, error.script, error.__cause__ = stage, script, outcome.error
        return error

    def _settings(self) -> dict[str, Any]:
        budget = self._budget
        given = {"backend": self._backend, "dynamic": self._dynamic}
        given |= {"allow_tf32": self._options.allow_tf32 or None}
        given |= {"cuda_graphs": self._options.cuda_graphs, "freeze": self._options.freeze or None}
        given |= {"autotune": self._options.autotune or None}
        if budget != type(budget)():
            share, solver = vars(budget).values()
            given["activation_memory_budget"] = share
            given["activation_memory_budget_solver"] = None if callable(solver) else solver
        return {name: value for name, value in given.items() if value is not None}

    def like(self, function: Callable[..., Any], is_dynamic: bool = False) -> Compiled[..., Any]:
        return Verified(self._parts[0].like(function, is_dynamic), *self._parts[1:])

    def __reduce__(self) -> Any:
        by_name = super().__reduce__()
        return by_name if isinstance(by_name, str) else (Verified, self._parts)


def _is_crash(outcome: Outcome) -> bool:
    """Whether the compiler itself raised, before there was anything to run."""
    frames = outcome.error and outcome.error.__traceback__
    while frames and frames.tb_frame.f_code.co_name != "_specialise":
        frames = frames.tb_next
    return bool(frames)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A compiled function gives no floating-point warning, and its comparison adds none."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def compared(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """What a reduced script calls in place of `rc.compile(function, verify=True)`.

    A difference is raised without being looked into, and an exception that NumPy shares is dropped.
    """
    return Verified(compiled.compile(function, **options), None, False)
