"""The Python state that a branch or a loop's body can change: noted, compared and put back.

Variables, attributes and items are all slots of a dict or a list. Arrays are not part of this:
writes to them are nodes of the graph.
"""

from __future__ import annotations

import collections
import functools
import gc
import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from refcomp.capture.objects import MISSING, Instance, Method, Perhaps, Refusal, StandIn, Super
from refcomp.capture.scopes import Scope
from refcomp.capture.targets import contents_of
from refcomp.errors import RefcompError
from refcomp.numpy_api.traced import Foreign

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

Slot: TypeAlias = tuple[int, Any]  # a container's id, and a key
Slots: TypeAlias = dict[Slot, Any]

# These hold what they are given, and gc.get_referents shows it.
_HOLDERS: tuple[type, ...] = (
    functools.partial,
    types.BuiltinMethodType,
    types.MethodType,
    types.MethodWrapperType,
)
_HOLDERS += tuple(
    type(getattr(cls(), view)())
    for cls in (dict, collections.OrderedDict)
    for view in ("items", "values")
)
_FIXED = (set, collections.deque, types.CellType)  # they can change, but must not


class Reaches:
    """An object of the interpreter's through which the program can get at some state."""

    def reached(self) -> Iterable[Any]:
        raise NotImplementedError


class Overlay(dict[Any, Any]):
    """A table in which an absent key has the value that is `below` it, if it has been read."""

    def __init__(self) -> None:
        super().__init__()
        self.below: dict[Any, Any] = {}


def reachable(roots: Iterable[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        if id(x := pending.pop()) not in found and (parts := _parts(x)) is not None:
            found[id(x)] = x
            pending += parts
    return found


def held_by(roots: Iterable[Any]) -> list[Any]:
    """The roots, and everything in what they reach."""
    return [*roots, *(part for x in reachable(roots).values() for part in _parts(x) or ())]


def _parts(x: Any) -> Iterable[Any] | None:
    match x:
        case Scope():
            return x.values, x.parent
        case Reaches():
            return x.reached()
        case StandIn():
            is_ours = isinstance(x, Instance) and not x._source
            return [x._fields] if is_ours else [x._instance] if isinstance(x, Super) else None
        case Method():
            return x.__func__, x._first
        case dict():
            return x.values()
        case list() | tuple() | frozenset():
            return x
        case types.FunctionType():
            return x.__closure__, x.__defaults__, x.__kwdefaults__
    if isinstance(x, _HOLDERS + _FIXED):
        return [part for part in gc.get_referents(x) if not isinstance(part, type)]
    return [x.value] if isinstance(x, Perhaps) else None


class State:
    def __init__(self, tracer: Tracer, roots: Iterable[Any]) -> None:
        self._changes = tracer.changes
        self.objects = reachable([*roots, tracer.changes])
        found = self.objects.values()
        self.scopes = {id(x.values) for x in found if isinstance(x, Scope)}
        self._containers = {id(x): x for x in found if isinstance(x, dict | list)}
        self._fixed = [(x, contents_of(x)) for x in found if isinstance(x, _FIXED)]
        self._iterators: list[Slot] = []
        for x in found:  # how far an iterator has gone cannot be put back
            if id(x) in self.scopes:
                self._iterators += [(id(x), name) for name, item in x.items() if _is_iterator(item)]
            elif any(map(_is_iterator, _parts(x) or ())):
                raise _iterator_refusal()
        self._before = {key: _items(x) for key, x in self._containers.items()}
        self._told: Slots = {}  # a loop's forms rest on these, even if a later turn reads more

    def __getitem__(self, slot: Slot) -> Any:
        below = self._changes.assigned.below if self.is_outside(slot) else {}
        found = self._before[slot[0]].get(slot[1], below.get(slot[1], MISSING))
        return self._told.setdefault(slot, found)

    def is_outside(self, slot: Slot) -> bool:
        return slot[0] == id(self._changes.assigned)

    def _adopt_mirrors(self) -> None:
        """An outside container that was first met meanwhile has been there all along."""
        for mirror in self._changes.mirrors.values():
            if (key := id(mirror.now)) not in self.objects:
                self.objects[key] = mirror.now
                if isinstance(mirror.now, _FIXED):
                    self._fixed.append((mirror.now, contents_of(mirror.before)))
                else:
                    self._containers[key], self._before[key] = mirror.now, _items(mirror.before)

    def hide_iterators(self) -> None:
        self.apply(dict.fromkeys(self._iterators, Refusal(_iterator_refusal())))

    def leave(self) -> Slots:
        """Put everything back, and give what had changed."""
        changes: Slots = {}
        self._adopt_mirrors()
        for key, container in self._containers.items():
            before, now = self._before[key], _items(container)
            for name in {**before, **now}:
                if (value := now.get(name, MISSING)) is not before.get(name, MISSING):
                    if (key, name) not in self._iterators or not isinstance(value, Refusal):
                        changes[key, name] = value
            if key not in self.scopes and [k for k in now if k in before] != [
                k for k in before if k in now
            ]:
                raise _cannot_change("The order of a dict")
            _fill(container, before)
        for x, contents in self._fixed:
            if list(map(id, contents_of(x))) != list(map(id, contents)):
                is_cell = isinstance(x, types.CellType)
                raise _cannot_change(
                    "A nonlocal of a function without source"
                    if is_cell
                    else f"A {type(x).__name__}"
                )
        return changes

    def apply(self, slots: Slots) -> None:
        contents = {key: _items(self._containers[key]) for key in {key for key, _ in slots}}
        for (key, name), value in slots.items():
            contents[key][name] = value
        for key, items in contents.items():
            _fill(self._containers[key], items)

    def kind_of(self, slot: Slot) -> str:
        for mirror in self._changes.mirrors.values():
            if id(mirror.now) == slot[0]:
                return f"{type(mirror.now).__name__} ({mirror.holder.source})"
        is_fields = any(
            getattr(x, "_fields", None) is self._containers[slot[0]]
            for x in self.objects.values()
            if isinstance(x, Instance)
        )
        return "object" if is_fields else type(self._containers[slot[0]]).__name__


def _is_iterator(x: Any) -> bool:
    return hasattr(type(x), "__next__") and not isinstance(x, Foreign)


def _items(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _fill(container: Any, items: dict[Any, Any]) -> None:
    present = {key: value for key, value in items.items() if value is not MISSING}
    if isinstance(container, list):
        container[:] = [present[k] for k in sorted(present)]
    else:  # in place if it can be, since a loop may be going through it
        if list(container) != list(present):
            container.clear()
        container.update(present)


def _cannot_change(what: str) -> RefcompError:
    return RefcompError(
        f"{what} cannot change in a branch or a loop that is decided at run time.",
        "Keep what changes in plain variables, or in arrays.",
    )


def _iterator_refusal() -> RefcompError:
    return RefcompError(
        "An iterator or a generator cannot be carried into a branch or a loop that is decided at "
        "run time.",
        "Make a list of it first.",
    )
