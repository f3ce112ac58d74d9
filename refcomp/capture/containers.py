"""Lists, tuples, sets and dicts from outside.

The program gets a real container of stand-ins, so that Python's own functions work on it. A dict
is copied so only once it is needed whole: looking up one key guards that key alone.
"""

from __future__ import annotations

import collections
import operator
import types
from typing import TYPE_CHECKING, Any

from refcomp.capture.objects import MISSING, Instance, unwrapped, writes_outside
from refcomp.capture.sources import Source
from refcomp.errors import RefcompError

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

# Reading these has no side effect, so the guards may do it again on each call.
MAPPINGS = (dict, types.MappingProxyType)
SEQUENCES = (list, tuple, collections.deque)
_READERS = """items keys values copy index count __iter__ __reversed__ __len__ __contains__
    __getitem__ __eq__ __ne__ __or__ __ror__ __add__ __repr__ __str__""".split()


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_make")


class Containers:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._snapshots: dict[int, tuple[Any, list[Any], Source]] = {}
        self._frozen: dict[int, tuple[Any, list[Any]]] = {}
        self._wholes: dict[Source, Any] = {}
        self._classes: dict[type, type] = {}

    def copy(self, value: Any, source: Source) -> Any:
        outside, cls = self._tracer.outside, type(value)
        if cls is list:  # remembered first, in case it contains itself
            items = outside.remember(value, [], source)
            items.extend(self._items(value, source))
        elif isinstance(value, tuple):
            items = tuple.__new__(self.tuple_class(cls), self._items(value, source))
        else:
            items = cls(self._items(list(value), outside.source("list({})", source)))
        if cls in (list, set):
            self._snapshots[id(items)] = (items, list(items), source)
        return outside.remember(value, items, source) if len(value) or cls is not tuple else ()

    def _items(self, value: Any, source: Source) -> list[Any]:
        outside = self._tracer.outside
        outside.guard("len({}) == {}", source, len(value))
        return [outside.lift(x, outside.source("{}[{}]", source, k)) for k, x in enumerate(value)]

    def tuple_class(self, cls: type) -> type:
        """A namedtuple's class, with the members that the user added sent through the tracer."""
        if cls not in self._classes:
            names = [
                n for base in cls.__mro__[:-2] for n, x in vars(base).items() if _is_added(n, x)
            ]
            bound = self._tracer.class_member
            members: dict[str, Any] = {n: property(lambda x, n=n: bound(x, n)) for n in names}  # type: ignore[misc]
            members |= {"__slots__": (), "__module__": cls.__module__, "__stands_for__": cls}
            self._classes[cls] = type(cls.__name__, (cls,), members) if names else cls
        return self._classes[cls]

    def method(self, instance: Instance, name: str) -> Any:
        """A method that the instance has from dict, list or their kin."""
        if isinstance(instance._real, MAPPINGS) and name in ("get", "__getitem__", "__contains__"):
            return lambda key, default=None: self._look_up(instance, name, key, default)
        if name == "__setitem__":
            return lambda key, value: self._require_same(instance, key, value)
        if name not in _READERS:
            raise writes_outside(f"the {instance._class.__name__} {instance._source}")
        return lambda *args: getattr(self.whole(instance), name)(*map(self.whole, args))

    def whole(self, x: Any) -> Any:
        """A real container in place of a stand-in for one. Anything else stays as it is."""
        if not (
            isinstance(x, Instance) and x._source and isinstance(x._real, MAPPINGS + SEQUENCES)
        ):
            return x
        outside, real, source = self._tracer.outside, x._real, x._source
        if source in self._wholes:
            return self._wholes[source]
        keys = outside.source("list({})", source)
        if not isinstance(real, MAPPINGS):
            items: Any = self._items(list(real), keys)
        elif all(type(key) is str for key in real):
            outside.guard("{} == {}", keys, list(real))
            items = {key: self._look_up(x, "get", key) for key in real}
        else:
            values = self._items(list(real.values()), outside.source("list({}.values())", source))
            items = dict(zip(self._items(list(real), keys), values))
        if isinstance(real, collections.deque):
            items = collections.deque(items, outside.read(real, source, "maxlen"))
        elif isinstance(real, collections.defaultdict):
            items = collections.defaultdict(outside.read(real, source, "default_factory"), items)
        elif isinstance(real, collections.OrderedDict | tuple):
            items = tuple(items) if isinstance(real, tuple) else collections.OrderedDict(items)
        return self._wholes.setdefault(source, items)

    def _look_up(self, instance: Instance, name: str, key: Any, default: Any = None) -> Any:
        outside, real, source = self._tracer.outside, instance._real, instance._source
        if type(unwrapped(key)) not in (str, int, type):
            is_there = key in self.whole(instance)
            found = self.whole(instance)[key] if is_there else MISSING
        elif is_there := operator.contains(real, key := unwrapped(key)):
            outside.guard("{} in {}", key, source)
            found = name == "__contains__" or outside.lift(
                real[key], outside.source("{}[{}]", source, key)
            )
        else:
            outside.guard("{} not in {}", key, source)
        if name == "__contains__":
            return is_there
        if not is_there and name == "__getitem__":
            if hasattr(type(real), "__missing__"):
                raise writes_outside(f"the {type(real).__name__} {source}")
            raise KeyError(key)
        return found if is_there else default

    def _require_same(self, instance: Any, key: Any, value: Any) -> None:
        """Putting back what is there changes nothing, so `weights["w"] -= step` works."""
        is_there = not isinstance(instance._real, MAPPINGS) or key in instance
        if not is_there or instance[key] is not value:
            raise writes_outside(f"the {instance._class.__name__} {instance._source}")

    def freeze(self, *containers: Any) -> None:
        """These are the same object on some runs only, so none of them may change from now on."""
        for x in containers:
            if isinstance(own := x._fields if isinstance(x, Instance) else x, dict | list):
                self._frozen.setdefault(id(own), (own, contents_of(own)))

    def is_frozen(self, x: Any) -> bool:
        return id(x._fields if isinstance(x, Instance) else x) in self._frozen

    def require_unchanged(self, *containers: Any) -> None:
        """Refuse if the program changed one of these outside or frozen ones, or by default any."""
        for key in self._frozen.keys() & map(id, containers) if containers else self._frozen:
            own, contents = self._frozen[key]
            if list(map(id, contents_of(own))) != list(map(id, contents)):
                raise RefcompError(
                    "This changes a list, a dict or an object that is the same as another one on "
                    "some runs only.",
                    "Make a new one instead, or copy it where it is chosen.",
                )
        for key in map(id, containers) if containers else self._snapshots:
            if key in self._snapshots:
                now, before, source = self._snapshots[key]
                if len(now) != len(before) or any(a is not b for a, b in zip(now, before)):
                    raise writes_outside(f"the {type(now).__name__} {source}")


def contents_of(x: Any) -> list[Any]:
    return [*x, *x.values()] if isinstance(x, dict) else list(x)


def _is_added(name: str, member: Any) -> bool:
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType | property):
        return name != "__new__" and getattr(function, "__module__", "") not in (
            "collections",
            "typing",
        )
    return not name.startswith("_") and type(member).__name__ != "_tuplegetter"
