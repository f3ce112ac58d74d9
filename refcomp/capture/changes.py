"""The program's changes to outside state. They are kept here, and replayed after each run.

A dict, an object or a list that is used key by key has its assignments in one table, so its other
keys need no guard. One that is needed whole has a mirror, which Python changes as it would the real
thing. To a branch or a loop both are containers like the program's own.
"""

from __future__ import annotations

import contextlib
import copy
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from refcomp.capture.branches import branch, name_of
from refcomp.capture.inputs import ScalarInput
from refcomp.capture.objects import MISSING, Perhaps
from refcomp.capture.reach import Reach
from refcomp.capture.sources import listed
from refcomp.capture.state import Overlay, Reaches, State
from refcomp.capture.strategy import Retrace
from refcomp.capture.targets import (
    DELETED,
    Appended,
    Holder,
    Mirror,
    Target,
    cannot_replay,
    contents_of,
)
from refcomp.errors import RefcompError
from refcomp.numpy_api.dispatch import on_host
from refcomp.numpy_api.integers import compare
from refcomp.numpy_api.traced import Disagreement
from refcomp.shapes.environment import Relation

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_ANY_KEY = object()
# Each holder that turns out to be needed whole costs a trace. After so many, the rest go at once.
_MOST_RETRACES = 16


class Changes(Reaches):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.assigned = Overlay()  # by `Target`. What is not in it is as it was outside.
        self.mirrors: dict[int, Mirror] = {}  # by the id of the real one
        self.written: dict[int, Holder] = {}  # those with a target, on any path
        self.barred = ""  # the function in progress, if it may have to run more than once
        self._used: dict[Any, tuple[Any, set[Any]]] = {}  # by source: the holder, and which keys
        self._copied_cells: dict[int, str] = {}
        self.bodies: dict[Any, str] = {}  # of the ops that are called, with their names

    def reached(self) -> Iterable[Any]:
        return self.assigned, *(mirror.now for mirror in self.mirrors.values())

    def targets_in(self, holder: Holder) -> list[Target]:
        is_written = id(holder.real) in self.written
        return [x for x in self.assigned if x.holder == id(holder.real)] if is_written else []

    def use(self, holder: Holder, key: Any = _ANY_KEY) -> None:
        keys = self._used.setdefault(holder.source, (holder.real, set()))[1]
        keys.add(key if type(key) is str else _ANY_KEY)

    def _target(self, holder: Holder, key: Any, name: str) -> Target:
        """Keys that vary are compared by the guards."""
        self.use(holder, key)
        for other in () if type(key) in (str, Appended) else self.targets_in(holder):
            varies = isinstance(key, ScalarInput) or isinstance(other.key, ScalarInput)
            if varies and not isinstance(other.key, str | tuple | Appended):
                if not isinstance(key, tuple) and on_host(operator.eq, key, other.key):
                    return other
        return Target(
            id(holder.real), key.source if isinstance(key, ScalarInput) else key, key, name
        )

    def is_deleted(self, holder: Holder, key: Any) -> bool:
        value = self.assigned.get(self._target(holder, key, ""))
        return value is DELETED or (isinstance(value, Perhaps) and value.value is DELETED)

    def read(self, holder: Holder, key: Any, original: Callable[[], Any]) -> Any:
        """The value, or MISSING. `original` gives that for the holder as it is outside."""
        if (mirror := self.mirror_of(holder)) is not None:
            return mirror.get(key, MISSING)
        value = self.assigned.get(target := self._target(holder, key, ""), MISSING)
        if value is not MISSING and not isinstance(value, Perhaps):
            return MISSING if value is DELETED else value
        before = original()
        if before is not MISSING and before is not None:
            self.assigned.below[target] = before
        if value is MISSING:
            return before
        if before is MISSING or value.value is DELETED:
            raise Disagreement(
                f"Whether {next(x for x in self.assigned if x == target)} exists depends on array "
                "values.",
                "Give it a value beforehand.",
            )
        is_assigned = compare(self._tracer.recorder, Relation(value.flag, "!=", 0))
        return branch(self._tracer, [], is_assigned, lambda: value.value, lambda: before)

    def write(self, holder: Holder, key: Any, value: Any, name: str) -> None:
        """Assign, or with MISSING delete what is known to be there."""
        if (mirror := self.mirror_of(holder)) is not None:
            operator.delitem(mirror, key) if value is MISSING else mirror.update({key: value})
            return
        target = self._target(holder, key, name)
        if target in self.assigned or self.assigned.below.get(target, DELETED) is not value:
            self.written.setdefault(id(holder.real), holder)
            self.assigned[target] = DELETED if value is MISSING else value

    def mirror_of(self, holder: Holder) -> Any:
        """The mirror of a dict that has one, or that an earlier trace found to need one."""
        tracer, key = self._tracer, id(holder.real)
        if key in tracer.strategy.whole or key in self.mirrors:
            return tracer.containers.whole(tracer.outside.lift(holder.real, holder.source))
        return None

    def add_mirror(self, holder: Holder, contents: Any) -> Any:
        if id(holder.real) in self.written:
            self.retrace_whole(holder.real)
        self.use(holder)
        self.mirrors[id(holder.real)] = Mirror(holder, contents, copy.copy(contents))
        return contents

    def retrace_whole(self, real: Any) -> None:
        whole = self._tracer.strategy.whole
        whole.add(id(real))
        if len(whole) > _MOST_RETRACES:
            whole.update(k for k, x in self.written.items() if type(x.real) is type(real))
        raise Retrace

    def copy_cell(self, cell: types.CellType, name: str) -> None:
        """A function without source is given the contents once, and would miss a change."""
        self._copied_cells[id(cell)] = name

    @contextlib.contextmanager
    def barring(self, function: str) -> Iterator[None]:
        """For a function that is traced once, and runs at another time or many times."""
        state, outer, self.barred = State(self._tracer, []), self.barred, function
        try:
            yield
        finally:
            self.barred = outer
        for slot in state.leave():
            raise RefcompError(
                f"{function} changes {name_of(state, slot)}, which lives outside it.",
                "Return the value, or write into an array with x[...] = y.",
            )

    def replaced(self) -> list[Any]:
        """The stand-ins of what some call takes out of its holder."""
        found = [x for target, x in self.assigned.below.items() if target in self.assigned]
        changed = (mirror for mirror in self.mirrors.values() if mirror.has_changed)
        for mirror in changed:
            kept = set(map(id, contents_of(mirror.now)))
            found += [x for x in contents_of(mirror.before) if id(x) not in kept]
        return found

    def finish(self) -> None:
        """Guard that holders are one object just where they were, if a change could show it."""
        for cell in self._copied_cells.keys() & self.written.keys():
            raise cannot_replay(self._copied_cells[cell], "a function without source reads it")
        for body, name in self.bodies.items():
            self._require_apart(Reach(body), name)
        changed = {*self.written, *(k for k, x in self.mirrors.items() if x.has_changed)}
        keys: dict[type, set[Any]] = defaultdict(set)
        for real, used in self._used.values():
            if id(real) in changed:
                keys[dict if isinstance(real, type) else type(real)] |= used
        keys[types.MappingProxyType] = keys.get(dict, set())
        firsts: dict[int, Any] = {}
        for source, (real, used) in self._used.items():
            theirs = keys.get(type(real))
            if theirs and (_ANY_KEY in theirs or _ANY_KEY in used or theirs & used):
                if type(real) is types.MappingProxyType:
                    raise cannot_replay("a dict", f"{source} may be a view of it")
                if (first := firsts.setdefault(id(real), source)) is not source:
                    self._tracer.outside.guard("{} is {}", source, first)
        if len(firsts) > 1:
            distinct = listed("len(set(map(id, [*])))", list(firsts.values()))
            name = "what is changed is no other object that is read"
            self._tracer.outside.guard("{} == {}", distinct, len(firsts), name=name)

    def seen_by(self, reach: Reach) -> list[str]:
        """What it can read of the state and the arrays that have been changed so far."""
        inputs, written = self._tracer.outside.inputs, self._tracer.recorder.written
        arrays = [x for x in inputs.values() if x.value in written and reach.meets(x.example)]
        return [*self._assigned_in(reach), *(str(x.source) for x in arrays)]

    def _assigned_in(self, reach: Reach) -> list[str]:
        shared = [x.name for x in self.assigned if reach.sees(self.written[x.holder].real, x.key)]
        for mirror in self.mirrors.values():
            if mirror.has_changed and reach.sees(mirror.holder.real, None):
                shared.append(str(mirror.holder.source))
        return shared

    def _require_apart(self, reach: Reach, name: str) -> None:
        shared = self._assigned_in(reach)
        for source, (real, keys) in self._used.items():
            shared += [f"{key} of {source}" for key in keys if reach.assigns(real, key)]
        for what in shared:
            raise RefcompError(
                f"The op {name} and the compiled code both use {what}, and one of them changes it. "
                "The other would not see that in time.",
                "Pass the value to the op and return the new one, or leave it to one of them.",
            )

    def release(self) -> None:
        for table in (self.assigned, self.mirrors, self.written, self._used, self.bodies):
            table.clear()
