"""Lists, tuples, sets and dicts from outside.

The program gets a real container of stand-ins, so that Python's own functions work on it. A dict,
or a list that the program changes, is copied so only once it is needed whole: see `items`.
"""

from __future__ import annotations

import collections
import functools
import types
from typing import TYPE_CHECKING, Any

from refcomp.capture.items import items_of, stored_item
from refcomp.capture.objects import Instance
from refcomp.capture.sources import Source
from refcomp.capture.strategy import Retrace
from refcomp.capture.targets import Holder, cannot_replay, contents_of
from refcomp.errors import RefcompError

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

# Reading these has no side effect, so the guards may do it again on each call.
MAPPINGS = (dict, types.MappingProxyType)
SEQUENCES = (list, tuple, collections.deque)
_READERS = """items keys values copy index count __iter__ __reversed__ __len__ __contains__
    get __getitem__ __eq__ __ne__ __or__ __ror__ __add__ __mul__ __repr__ __str__""".split()
_COMBINERS = "__eq__ __ne__ __or__ __ror__ __ior__ __add__ __iadd__ update extend".split()
_BY_ITEM = """get pop setdefault append extend __contains__ __getitem__ __setitem__ __delitem__
    __len__ __iadd__""".split()


class Containers:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.by_item: list[int] = []  # the ids of the lists that have not been copied
        self._lists: dict[int, int] = {}  # for the id of each copy, that of the real list
        self._frozen: dict[int, tuple[Any, list[Any]]] = {}
        self._classes: dict[type, type] = {}

    def copy(self, value: Any, source: Source) -> Any:
        outside, cls = self._tracer.outside, type(value)
        if cls is list and self._goes_by_item(value, source):
            self.by_item.append(id(value))
            return outside.remember(value, Instance(self._tracer, cls, value, source), source)
        if cls is list:  # remembered first, in case it contains itself
            items = outside.remember(value, [], source)
            items.extend(self._items(value, source))
            self._lists[id(items)] = id(value)
        elif isinstance(value, tuple):
            items = tuple.__new__(self.tuple_class(cls), self._items(value, source))
        else:
            items = cls(self._items(list(value), outside.source("list({})", source)))
        if cls in (list, set):
            self._tracer.changes.add_mirror(Holder(value, source), items)
        return outside.remember(value, items, source) if len(value) or cls is not tuple else ()

    def _goes_by_item(self, value: list[Any], source: Source) -> bool:
        strategy = self._tracer.strategy
        return str(source) in strategy.history.changed_lists and id(value) not in strategy.whole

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
        if name not in _READERS and not _stores_plainly(instance._class):
            what = f"the {instance._class.__name__} {instance._source}"
            raise cannot_replay(what, "its class stores items in a way of its own")
        return functools.partial(self._call, instance, name)

    def _call(self, instance: Instance, name: str, /, *args: Any, **kwargs: Any) -> Any:
        real, tracer = instance._real, self._tracer
        has_mirror = id(real) in tracer.changes.mirrors or id(real) in tracer.strategy.whole
        by_item = getattr(items_of(instance), name, None) if name in _BY_ITEM else None
        if by_item and not (has_mirror or kwargs):
            if (found := by_item(*args)) is not NotImplemented:
                return found
        whole = self.whole(instance)
        if name == "__getitem__" and isinstance(whole, dict) and args[0] not in whole:
            if hasattr(type(real), "__missing__") and not hasattr(whole, "__missing__"):
                return tracer.call(tracer.class_member(instance, "__missing__"), args, {})
        found = getattr(whole, name)(
            *(map(self.whole, args) if name in _COMBINERS else args), **kwargs
        )
        return instance if found is whole else found

    def whole(self, x: Any) -> Any:
        """A real container in place of a stand-in for one. Anything else stays as it is."""
        if not (
            isinstance(x, Instance) and x._source and isinstance(x._real, MAPPINGS + SEQUENCES)
        ):
            return x
        outside, real, source = self._tracer.outside, x._real, x._source
        changes = self._tracer.changes
        if id(real) in changes.mirrors:
            return changes.mirrors[id(real)].now
        if id(real) in self.by_item:
            changes.retrace_whole(real)
        keys = outside.source("list({})", source)
        if not isinstance(real, MAPPINGS):
            items: Any = self._items(list(real), keys)
        elif all(type(key) is str for key in real):
            outside.guard("{} == {}", keys, list(real))
            items = {key: stored_item(outside, real, source, key) for key in real}
        else:
            values = self._items(list(real.values()), outside.source("list({}.values())", source))
            items = dict(zip(self._items(list(real), keys), values))
        if isinstance(real, collections.deque):
            items = collections.deque(items, outside.read(real, source, "maxlen"))
        elif isinstance(real, collections.defaultdict):
            items = collections.defaultdict(outside.read(real, source, "default_factory"), items)
        elif isinstance(real, collections.OrderedDict | tuple):
            items = tuple(items) if isinstance(real, tuple) else collections.OrderedDict(items)
        return items if type(items) is tuple else changes.add_mirror(Holder(real, source), items)

    def freeze(self, *containers: Any) -> None:
        """These are the same object on some runs only, so none of them may change from now on."""
        for x in containers:
            if isinstance(own := x._fields if isinstance(x, Instance) else x, dict | list):
                self._frozen.setdefault(id(own), (own, contents_of(own)))

    def is_frozen(self, x: Any) -> bool:
        return id(x._fields if isinstance(x, Instance) else x) in self._frozen

    def after_use(self, *containers: Any) -> None:
        """The program may have changed these, or by default any. It must not have a frozen one."""
        for key in self._frozen.keys() & map(id, containers) if containers else self._frozen:
            own, contents = self._frozen[key]
            if list(map(id, contents_of(own))) != list(map(id, contents)):
                raise RefcompError(
                    "This changes a list, a dict or an object that is the same as another one on "
                    "some runs only.",
                    "Make a new one instead, or copy it where it is chosen.",
                )
        strategy = self._tracer.strategy
        for key in self._lists.keys() & map(id, containers) if containers else self._lists:
            mirror = self._tracer.changes.mirrors[real := self._lists[key]]
            if real not in strategy.whole and mirror.has_changed:
                strategy.history.changed_lists.add(str(mirror.holder.source))
                raise Retrace


def _stores_plainly(cls: type) -> bool:
    """The replay assigns to items, and that must do no more than the traced method did."""
    methods = (getattr(cls, name, None) for name in ("__setitem__", "append", "clear", "pop"))
    return not any(isinstance(x, types.FunctionType) for x in methods)


def _is_added(name: str, member: Any) -> bool:
    function = getattr(member, "__func__", member)
    if isinstance(function, types.FunctionType | property):
        return name != "__new__" and getattr(function, "__module__", "") not in (
            "collections",
            "typing",
        )
    return not name.startswith("_") and type(member).__name__ != "_tuplegetter"
