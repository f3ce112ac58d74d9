"""Graphs and programs as JSON, for keys and for entries. Reading it runs nothing but constructors.

Each object is one record in a table, and refers to earlier records by number. An entry's table goes
on from that of its key, so a result may refer to what it was computed from. That is how it comes
to hold this process's own lines, callbacks and exceptions, which are never written down.
"""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import importlib
import json
import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.graph import Value
from refcomp.ir.ops.calls import Callee
from refcomp.ir.types import is_bfloat16
from refcomp.runtime import cache
from refcomp.schedule.loops import Expr
from refcomp.shapes.affine import Affine, Variable

# Reading more than this would take about as long as compiling, and would fill a cache.
MOST_BYTES = 32 << 20

_PLAIN = (int, str, bool, type(None))
_PACKAGES = ("refcomp", "emitters")


class Unrecordable(Exception):
    """Its text says what has no record."""


class Table:
    """Made from what a result depends on. `name` is the entry for that result.

    The name's first part is the key. Its second part stands for the shape guards: the range of each
    symbolic size, and `with_sizes`, its value in the traced call.
    """

    def __init__(self, given: Any, with_sizes: bool = False) -> None:
        self._objects: list[Any] = [None]  # so that no number is 0
        self._records: list[Any] = [None]
        self._splitters: dict[type, tuple[str, bool, Parts]] = {}
        self._by_id: dict[int, int] = {}
        self._by_content: dict[Any, int] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._blobs: list[bytes] = []
        self._room = MOST_BYTES
        self._guards: list[Any] | None = []  # None once the key is made
        self._with_sizes = with_sizes
        self._add(given)
        order = self._by_serial(Variable, 0)
        self.key = cache.key(json.dumps([self._records, order], check_circular=False), *self._blobs)
        self.name = f"{self.key}-{cache.key(json.dumps(self._guards))[:24]}"
        self._guards, self._start = None, len(self._records)
        self._splitters, self._blobs, self._room = {}, [], MOST_BYTES

    def written(self, result: Any) -> bytes:
        root, start = self._add((result,)), self._start
        orders = [self._by_serial(kind, start) for kind in (Variable, Expr)]
        parts = [self._records[start:], root, orders, list(map(len, self._blobs))]
        return b"".join([json.dumps(parts, separators=(",", ":")).encode(), b"\n", *self._blobs])

    def read(self, content: bytes) -> Any:
        end = content.index(b"\n") + 1
        records, root, orders, lengths = json.loads(content[:end])
        table, blobs = self._objects[: self._start], iter(lengths)
        look_up = table.__getitem__
        for record in records:
            if type(record) is not list:
                table.append(record)
            elif record[0] == "bytes":
                table.append(content[end : (end := end + next(blobs))])
            else:
                table.append(_maker(record[0])(*map(look_up, record[1:])))
        # Sums are sorted by these numbers, so they must be in their old order.
        for objects in ([*map(look_up, order)] for order in orders):
            for x, serial in zip(objects, sorted(x.serial for x in objects)):
                object.__setattr__(x, "serial", serial)
        return table[root][0]

    def _by_serial(self, kind: type, start: int) -> list[int]:
        found = (k for k, x in enumerate(self._objects[start:], start) if isinstance(x, kind))
        return sorted(found, key=lambda k: self._objects[k].serial)

    def _add(self, x: Any) -> int:
        """For an object that has not been met. It runs about ten times for each node."""
        record: Any
        content: Any
        kind: Any = type(x)
        if splitter := self._splitters.get(kind):
            (tag, has_identity, parts), known, add = splitter, self._by_id.get, self._add
            own = x if kind is tuple else parts(self, x)
            record = (tag, *[known(id(part)) or add(part) for part in own])
            content = id(x) if has_identity else record
        elif kind in _PLAIN:
            record, content = x, (kind, x)
        elif kind is bytes:
            record, content = ("bytes",), (kind, x)
        elif kind is Location and self._guards is not None:
            record, content = ("line",), x
        else:
            self._splitters[kind] = _splitter(kind, self._guards is not None)
            return self._add(x)
        if (number := self._by_content.setdefault(content, count := len(self._objects))) == count:
            self._objects.append(x)
            self._records.append(record)
            if kind is bytes:
                self._blobs.append(x)
                self._room -= self._fitting(len(x))
        self._by_id[id(x)] = number
        self._alive.append(x)
        return number

    def _fitting(self, nbytes: int) -> int:
        if nbytes > self._room:
            raise Unrecordable(f"more than {MOST_BYTES >> 20} MB of constants")
        return nbytes

    def _array(self, x: Any) -> tuple[Any, ...]:
        self._fitting(x.nbytes)
        return x.dtype, x.shape, x.tobytes()

    def _guarded(self, x: Variable) -> tuple[Any, ...]:
        assert self._guards is not None
        ends = x.low, x.high
        numbers = [end if isinstance(end, int) else None for end in ends]
        self._guards.append([*numbers, x.least, x.hint if self._with_sizes else x.hint is None])
        return x.name, *(None if isinstance(end, int) else end for end in ends)

    def _raising(self, x: ops.Raise) -> tuple[Any, ...]:
        """What it raises is not looked at before it runs."""
        for part in (x.error, x.make):
            if part is not None and id(part) not in self._by_id:
                self._by_id[id(part)] = len(self._objects)
                self._objects.append(part)
                self._records.append(("raised",))
        return x.error, x.make


Parts = Callable[[Table, Any], Any]

_CALLEE = operator.attrgetter("name", "is_effectful", "is_checked", "is_marker", "is_kernel")

# For keys alone: what the compiler can see of each. Names serve only for reading.
_IN_KEYS: dict[type, tuple[str, bool, Parts]] = {
    Value: ("value", True, lambda _, x: (x.type, x.variable)),
    Variable: ("variable", True, Table._guarded),
    Callee: ("callee", True, lambda _, x: (*_CALLEE(x), *x.kinds)),
    ops.Raise: ("raise", True, Table._raising),
    type: ("class", True, lambda _, x: [_exception_class(x).__qualname__]),
}


def _exception_class(x: type) -> type:
    if not issubclass(x, BaseException):
        raise Unrecordable(f"the class {x.__name__}")
    return x


def _name_in(module: Any) -> Parts:
    def parts(_: Table, x: Any) -> list[str]:
        if getattr(module, name := x.__name__, None) is not x:
            raise Unrecordable(name)
        return [name]

    return parts


def _built_in(name: str) -> Any:
    found = getattr(builtins, name)
    return found if found in (min, max) else _exception_class(found)


def _ufunc(name: str) -> np.ufunc:
    if not isinstance(found := getattr(_UFUNCS, name), np.ufunc):
        raise Unrecordable(name)
    return found


def _dtype(code: str) -> Any:
    if code != "bfloat16":
        return np.dtype(_NUMBERS[_NUMBERS.index(code)])
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def _dtype_code(_: Table, x: np.dtype[Any]) -> list[str]:
    if not (is_bfloat16(x) or (x.char in _NUMBERS and x.isnative and x.isbuiltin != 2)):
        raise Unrecordable(f"the dtype {x}")
    return ["bfloat16" if is_bfloat16(x) else x.char]


_NUMBERS = list("?bhilqBHILQefdFD")
_UFUNCS = np._core.umath  # type: ignore[attr-defined]
_DOUBLE = struct.Struct("<d")

# For each type that is not one of ours: how to take it apart, and how to put it together.
_FOREIGN: dict[type, tuple[Parts, Callable[..., Any]]] = {
    np.generic: (
        lambda _, x: (x.dtype, x.tobytes().hex()),
        lambda dtype, text: np.frombuffer(bytes.fromhex(text), dtype)[0],
    ),
    np.ndarray: (Table._array, lambda dtype, shape, x: np.frombuffer(x, dtype).reshape(shape)),
    np.dtype: (_dtype_code, _dtype),
    np.ufunc: (_name_in(_UFUNCS), _ufunc),
    float: (lambda _, x: [_DOUBLE.pack(x).hex()], lambda x: _DOUBLE.unpack(bytes.fromhex(x))[0]),
    tuple: (lambda _, x: x, lambda *x: x),
    list: (lambda _, x: x, lambda *x: list(x)),
    frozenset: (lambda _, x: x, lambda *x: frozenset(x)),
    dict: (lambda _, x: x.items(), lambda *x: dict(x)),
    Affine: (lambda _, x: (x.terms, x.constant), Affine),
    type: (_name_in(builtins), _built_in),
    type(min): (_name_in(builtins), _built_in),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _FOREIGN.items()}


@functools.cache
def _splitter(kind: type, is_for_key: bool) -> tuple[str, bool, Parts]:
    """The tag of a type's records, whether two equal objects are to stay two, and their parts."""
    for base, found in _IN_KEYS.items() if is_for_key else ():
        if issubclass(kind, base):
            return found
    if _is_ours(kind):
        tag = f"{kind.__module__}:{kind.__name__}"
        if issubclass(kind, enum.Enum | tuple):
            return tag, False, lambda _, x: x if isinstance(x, tuple) else [x.value]
        names = _fields(kind)
        has_identity = kind.__eq__ is object.__eq__
        if len(names) < 2:
            return tag, has_identity, lambda _, x: [getattr(x, name) for name in names]
        read = operator.attrgetter(*names)
        return tag, has_identity, lambda _, x: read(x)
    for base, (parts, _) in _FOREIGN.items():
        if kind is base or (base in (np.generic, np.dtype) and issubclass(kind, base)):
            return base.__name__, False, parts
    raise Unrecordable(f"a {kind.__name__}")


def _is_ours(kind: type) -> bool:
    is_data = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    is_here = kind.__module__.partition(".")[0] in _PACKAGES
    return is_here and (is_data or issubclass(kind, enum.Enum))


def _fields(kind: type) -> list[str]:
    return [x.name for x in dataclasses.fields(kind) if x.init and x.name != "serial"]


@functools.cache
def _maker(tag: str) -> Callable[..., Any]:
    if tag in _MAKERS:
        return _MAKERS[tag]
    module, _, name = tag.partition(":")
    if module.partition(".")[0] not in _PACKAGES or module.endswith("__main__"):
        raise Unrecordable(tag)
    kind: Any = getattr(importlib.import_module(module), name)
    if not (isinstance(kind, type) and _is_ours(kind)):
        raise Unrecordable(tag)
    if not dataclasses.is_dataclass(kind) or not any(x.kw_only for x in dataclasses.fields(kind)):
        return kind
    names = _fields(kind)
    return lambda *parts: kind(**dict(zip(names, parts, strict=True)))
