"""The outside state that an op's body can get at, as far as the names in its code show.

The program reads state when a call begins and assigns to it when the call ends. A body runs in
between, so the two cannot share what either of them changes.
"""

from __future__ import annotations

import collections
import dis
import functools
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from refcomp.capture.targets import contents_of

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LIBRARIES += (f"{Path(__file__).parents[1]}/",)
_MOST_OBJECTS = 10_000
_CONTAINERS = (dict, list, tuple, set, collections.deque)


class Reach:
    def __init__(self, body: Any) -> None:
        self._names: set[str] = set()
        self._stored: set[str] = set()  # the attributes and globals that it assigns to
        self._cells: set[int] = set()  # those that it assigns to
        self._by_name: dict[int, Any] = {}  # objects, classes and namespaces
        self._whole: dict[int, Any] = {}  # containers and cells
        self._arrays: list[Any] = []
        count = -1
        while count < len(self._names):  # a name that is found late opens up what was seen early
            count = len(self._names)
            self._walk(body)

    def sees(self, holder: Any, key: Any) -> bool:
        return id(holder) in self._whole or (id(holder) in self._by_name and key in self._names)

    def assigns(self, holder: Any, key: Any) -> bool:
        return id(holder) in self._cells or (id(holder) in self._by_name and key in self._stored)

    def meets(self, array: Any) -> bool:
        is_host = isinstance(array, np.ndarray)
        return is_host and any(np.may_share_memory(array, x) for x in self._arrays)

    def _walk(self, body: Any) -> None:
        seen, pending = set[int](), collections.deque([body])
        while pending and len(seen) < _MOST_OBJECTS:
            if id(x := pending.popleft()) not in seen:
                seen.add(id(x))
                pending += self._parts(x)

    def _parts(self, x: Any) -> Iterator[Any]:
        if isinstance(x, types.FunctionType):
            if not x.__code__.co_filename.startswith(_LIBRARIES):
                cells, stored = (
                    zip(x.__code__.co_freevars, x.__closure__ or ()),
                    self._read(x.__code__),
                )
                self._cells.update(id(cell) for name, cell in cells if name in stored)
                yield from (*(x.__closure__ or ()), x.__defaults__, *self._named(x.__globals__))
        elif isinstance(x, types.MethodType | types.BuiltinMethodType):
            yield from (x.__self__, getattr(x, "__func__", None))
        elif isinstance(x, np.ndarray):
            self._arrays.append(x)
        elif isinstance(x, functools.partial):
            yield from (x.func, x.args, x.keywords)
        elif isinstance(x, types.CellType):
            self._whole[id(x)] = x
            yield from contents_of(x)
        elif issubclass(type(x), _CONTAINERS):
            self._whole[id(x)] = x
            yield from x.values() if isinstance(x, dict) else x
        elif hasattr(type(x), "__slots__") or type(x).__dictoffset__:
            self._by_name[id(x)] = x
            yield from (*x.__mro__[1:],) if isinstance(x, type) else (type(x),)
            yield from self._named(vars(x)) if type(x).__dictoffset__ else ()

    def _named(self, namespace: Any) -> list[Any]:
        self._by_name[id(namespace)] = namespace
        return [namespace[name] for name in (*self._names, "__call__") if name in namespace]

    def _read(self, code: types.CodeType) -> set[str]:
        """Gives the variables in cells that it assigns to."""
        self._names.update(code.co_names)
        steps = list(dis.get_instructions(code))
        self._stored.update(x.argval for x in steps if x.opname in ("STORE_ATTR", "STORE_GLOBAL"))
        inner = (self._read(x) for x in code.co_consts if isinstance(x, types.CodeType))
        return {x.argval for x in steps if x.opname == "STORE_DEREF"}.union(*inner)
