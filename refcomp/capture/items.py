"""The methods of an outside dict or list that need only some of its items.

So a cache that fills, or a log that grows, is no reason to compile again. Each method gives
NotImplemented where it needs the whole container after all.
"""

from __future__ import annotations

import collections
import enum
import types
from typing import Any

import numpy as np

from refcomp.capture.inputs import ScalarInput
from refcomp.capture.objects import MISSING, Instance, Perhaps, unwrapped
from refcomp.capture.outside import Outside
from refcomp.capture.targets import DELETED, Appended, Holder, Target, cannot_replay
from refcomp.numpy_api.traced import HostScalar

_KEYS = (str, int, float, bytes, type, type(None), np.number, np.dtype, enum.Enum)


class Items:
    def __init__(self, instance: Instance) -> None:
        self._instance, self._tracer = instance, instance._tracer
        self._real, self._source = instance._real, instance._source
        self._outside, self._changes = self._tracer.outside, self._tracer.changes
        self._holder = Holder(self._real, self._source)

    def _item(self, key: Any) -> Any:
        """As it is outside."""
        return stored_item(self._outside, self._real, self._source, key)

    def _outer_length(self, varies: bool = False) -> Any:
        self._changes.use(self._holder)
        length = self._outside.source("len({})", self._source)
        return self._outside.lift(len(self._real), length, varies)

    def _write(self, key: Any, value: Any) -> None:
        name = self._outside.source("{}[{}]", self._source, _part(key))
        self._changes.write(self._holder, key, value, str(name))


def stored_item(outside: Outside, real: Any, source: Any, key: Any) -> Any:
    """What the container holds, whatever a subclass's `__getitem__` would make of it."""
    getters = (vars(cls).get("__getitem__") for cls in type(real).__mro__)
    get = next(x for x in getters if x and not isinstance(x, types.FunctionType))
    if get is type(real).__getitem__:
        return outside.lift(real[_example(key)], outside.source("{}[{}]", source, _part(key)))
    item = outside.source("{}({}, {})", get, source, _part(key), name=f"{source}[{_part(key)!r}]")
    return outside.lift(get(real, _example(key)), item)


def _example(key: Any) -> Any:
    return key.example if isinstance(key, ScalarInput) else key


def _part(key: Any) -> Any:
    return key.source if isinstance(key, ScalarInput) else key


def _as_key(key: Any) -> Any:
    """An int from outside stays as it is, and the guards look it up. MISSING for an object."""
    if isinstance(key, HostScalar):
        return key if isinstance(key, ScalarInput) and type(key.example) is int else key.concrete()
    if type(key) is tuple:
        parts = [_as_key(x.concrete() if isinstance(x, HostScalar) else x) for x in key]
        return MISSING if any(part is MISSING for part in parts) else tuple(parts)
    return key if isinstance(key := unwrapped(key), _KEYS) and key == key else MISSING


class DictItems(Items):
    def was_there(self, key: Any) -> bool:
        is_there = _example(key) in self._real
        self._outside.guard("{} in {}" if is_there else "{} not in {}", _part(key), self._source)
        return is_there

    def original(self, key: Any) -> Any:
        return self._item(key) if self.was_there(key) else MISSING

    def get(self, key: Any, default: Any = None) -> Any:
        if (key := _as_key(key)) is MISSING:
            return NotImplemented
        found = self._changes.read(self._holder, key, lambda: self.original(key))
        return default if found is MISSING else found

    def __contains__(self, key: Any) -> Any:
        if (plain := _as_key(key)) is not MISSING and not self._changes.targets_in(self._holder):
            self._changes.use(self._holder, plain)
            return self.was_there(plain)
        found = self.get(key, MISSING)
        return found if found is NotImplemented else found is not MISSING

    def __getitem__(self, key: Any) -> Any:
        if (found := self.get(key, MISSING)) is not MISSING:
            return found
        if isinstance(self._real, collections.defaultdict):
            if (factory := self._tracer.attribute(self._instance, "default_factory")) is not None:
                return self.setdefault(key, factory())
        elif hasattr(type(self._real), "__missing__"):
            missing = self._tracer.class_member(self._instance, "__missing__")
            return self._tracer.call(missing, (key,), {})
        raise KeyError(key.concrete() if isinstance(key, HostScalar) else _as_key(key))

    def __setitem__(self, key: Any, value: Any) -> Any:
        # A key that comes back is the last, and the table of assignments cannot say so.
        if (key := _as_key(key)) is MISSING or self._changes.is_deleted(self._holder, key):
            return NotImplemented
        return self._write(key, value)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if (found := self.get(key, MISSING)) is not MISSING:
            return found
        return NotImplemented if self.__setitem__(key, default) is NotImplemented else default

    def pop(self, key: Any, default: Any = MISSING) -> Any:
        if (found := self.get(key, MISSING)) is MISSING:
            return NotImplemented if default is MISSING else default
        if found is not NotImplemented:
            self._write(_as_key(key), MISSING)
        return found

    def __delitem__(self, key: Any) -> Any:
        return NotImplemented if self.pop(key) is NotImplemented else None

    def __len__(self) -> Any:
        length = self._outer_length()
        for target in self._changes.targets_in(self._holder):
            if isinstance(value := self._changes.assigned[target], Perhaps):
                return NotImplemented
            length = length + ((value is not DELETED) - self.was_there(target.key))
        return length


class DequeItems(Items):
    def append(self, value: Any) -> None:
        if any(region.is_loop for region in self._tracer.recorder.regions):
            raise cannot_replay(
                f"the {type(self._real).__name__} {self._source}",
                "it grows in a loop whose length is decided at run time",
            )
        self._changes.write(self._holder, Appended(), value, f"the end of {self._source}")

    def extend(self, values: Any) -> None:
        for value in list(values):
            self.append(value)

    def _ends(self) -> list[Target]:
        return [x for x in self._changes.targets_in(self._holder) if isinstance(x.key, Appended)]

    def _appended(self) -> list[Any]:
        return [self._changes.assigned[x] for x in self._ends()]

    def __len__(self) -> Any:
        if any(isinstance(value, Perhaps) for value in self._appended()):
            return NotImplemented
        length = self._outer_length(varies=True) + len(self._appended())
        if isinstance(self._real, list):
            return length
        most = self._outside.read(self._real, self._source, "maxlen")
        return length if most is None or length < most else most


class ListItems(DequeItems):
    def __iadd__(self, values: Any) -> Any:
        self.extend(values)
        return self._instance

    def _position(self, index: Any, verb: str = "") -> Any:
        is_int = type(index) is int or (type(index) is ScalarInput and type(index.example) is int)
        if not is_int or (length := self.__len__()) is NotImplemented:
            return NotImplemented
        position = index + length if index < 0 else index
        if position < 0 or position >= length:
            raise IndexError(f"list {verb}index out of range")
        return position

    def _last(self, part: slice) -> Any:
        """`log[-n:]`."""
        start = part.start.concrete() if isinstance(part.start, HostScalar) else part.start
        is_tail = type(start) is int and start < 0 and part.stop is part.step is None
        if not is_tail or (length := self.__len__()) is NotImplemented:
            return NotImplemented
        return [self[k] for k in range(start, 0) if length >= -k]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return self._last(index)
        if (position := self._position(index)) is NotImplemented:
            return NotImplemented
        if (beyond := position - self._outer_length(varies=True)) >= 0:
            return self._appended()[beyond]
        return self._changes.read(self._holder, position, lambda: self._item(position))

    def __setitem__(self, index: Any, value: Any) -> Any:
        position = self._position(index, "assignment ")
        if position is NotImplemented:
            return NotImplemented
        if (beyond := position - self._outer_length(varies=True)) >= 0:
            end = self._ends()[beyond]
            return self._changes.write(self._holder, end.key, value, end.name)
        return self._write(position, value)


def items_of(instance: Instance) -> Items | None:
    kinds = {
        dict | types.MappingProxyType: DictItems,
        list: ListItems,
        collections.deque: DequeItems,
    }
    return next((cls(instance) for x, cls in kinds.items() if isinstance(instance._real, x)), None)
