"""A call as Python text that stands alone: the function, what it reaches, and the arguments."""

from __future__ import annotations

import ast
import copy
import dataclasses
import enum
import functools
import keyword
import sys
import types
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.capture.capture import call_first
from refcomp.capture.objects import Transparent
from refcomp.capture.syntax import find_definition, local_names
from refcomp.ir.types import Array, is_bfloat16, is_supported
from refcomp.names import Namer
from refcomp.runtime import devices, transforms
from refcomp.runtime.transforms import Transformed
from refcomp.trees import is_namedtuple
from refcomp.verify import memory

MAX_OBJECTS = 30_000  # as many as a function may read
_PACKAGES = {"numpy", "ml_dtypes", "refcomp", *sys.stdlib_module_names}
_ALIASES = {"numpy": "np", "refcomp": "rc"}
_MEMBERS = (types.FunctionType, property, staticmethod, classmethod, Transparent, Transformed)


@dataclass(frozen=True)
class Script:
    """Statements that end in a call of `compiled`. The arrays are free names in them."""

    function: str  # the expression to compile
    definitions: list[ast.stmt]
    calls: list[ast.stmt]  # each after the outside state that it sees
    arrays: dict[str, Array]
    on_device: dict[str, str]  # the device of each array that is on one


class Names:
    """One name for each variable and object, the same in the scripts of all calls."""

    def __init__(self) -> None:
        self.namer = Namer(["compiled", "compared", "data", "np", "rc", *keyword.kwlist])
        self._given: dict[Any, str] = {}

    def of(self, key: Any, hint: str) -> str:
        return self._given.get(key) or self._given.setdefault(key, self.namer.fresh(hint))


def script_for(function: Any, args: Any, kwargs: Any, names: Names) -> Script | None:
    writer = _Writer(names)
    try:
        function, args = (args[0], args[1:]) if function is call_first else (function, args)
        callee = writer.spell(function, "function")
        given = [writer.spell(x, "argument") for x in args]
        given += [f"**{writer.spell(kwargs, 'argument')}"] * bool(kwargs)
        calls = ast.parse("\n".join([*writer.state, f"compiled({', '.join(given)})"])).body
        definitions = ast.parse("\n".join([*writer.imports, *writer.definitions])).body
    except Exception:  # the user's objects may do anything, and the call must go on
        return None
    arrays = dict(zip(writer.arrays, memory.mirrored(list(writer.arrays.values()))))
    on_device = {k: x.device for k, x in writer.arrays.items() if not isinstance(x, np.ndarray)}
    return Script(callee, definitions, calls, arrays, on_device)


class _Writer:
    """What cannot be spelled becomes None. If that matters, the script shows no difference."""

    def __init__(self, names: Names) -> None:
        self.names, self.arrays = names, dict[str, Any]()
        self.imports, self.definitions, self.state = dict[str, None](), list[str](), list[str]()
        self._spelled: dict[int, tuple[str, Any]] = {}
        self._bound: set[str] = set()
        self._mentioned: set[str] = set()

    def spell(self, x: Any, hint: str) -> str:
        if id(x) not in self._spelled:
            if len(self._spelled) > MAX_OBJECTS:
                raise OverflowError
            self._spelled[id(x)] = self._spell(x, hint), x
        return self._spelled[id(x)][0]

    def _named(self, x: Any, name: str) -> str:
        self._spelled[id(x)] = name, x
        return name

    def _module(self, name: str) -> str:
        self.imports.update({} if name in _ALIASES else {f"import {name}": None})
        return _ALIASES.get(name, name)

    def _spell(self, x: Any, hint: str) -> str:
        cls: Any = type(x)
        if x is None or x is ... or cls in (bool, int, str, bytes, range):
            return repr(x)
        if cls is float:
            return repr(x) if np.isfinite(x) else f"float('{x}')"
        if isinstance(x, np.dtype):
            return f"np.dtype({self.spell(x.type, hint)})"
        if isinstance(x, np.generic) and is_supported(x.dtype):
            return f"{self.spell(cls, hint)}({self.spell(x.item(), hint)})"
        if cls in (np.ndarray, *devices.ARRAY_CLASSES.values()) or devices.is_foreign(x):
            x = devices.adopt(x) if devices.is_foreign(x) else x
            if not is_supported(x.dtype):
                return "None"
            self.arrays[name := self.names.namer.fresh(hint)] = x
            self.imports.update({"import ml_dtypes": None} if is_bfloat16(x.dtype) else {})
            return name
        if isinstance(x, dict):
            pairs = (f"{self.spell(k, hint)}: {self.spell(v, str(k))}" for k, v in x.items())
            return f"{{{', '.join(pairs)}}}"
        if cls in (tuple, list, set, frozenset) or is_namedtuple(cls):
            items = "".join(f"{self.spell(item, hint)}, " for item in x)
            if cls in (tuple, list):
                return f"({items})" if cls is tuple else f"[{items}]"
            return f"{self.spell(cls, hint)}({'*' * is_namedtuple(cls)}[{items}])"
        if isinstance(x, types.ModuleType) and x.__name__.partition(".")[0] in _PACKAGES:
            return self._module(x.__name__)
        if library := self._from_library(x):
            return library
        if isinstance(x, enum.Enum):
            return f"{self.spell(cls, hint)}[{x.name!r}]"
        if isinstance(x, Transparent):
            return self.spell(x.__wrapped__, hint)
        if parts := _as_call(x):
            given = [self.spell(item, hint) for item in parts[1]]
            given += [f"{key}={self.spell(item, key)}" for key, item in parts[2].items()]
            return f"{self.spell(parts[0], hint)}({', '.join(given)})"
        if isinstance(x, types.FunctionType):
            return self._function(x)
        return self._class(x) if isinstance(x, type) else self._instance(x, hint)

    def _from_library(self, x: Any) -> str | None:
        name, home = getattr(x, "__name__", None), getattr(x, "__module__", None) or "numpy"
        if isinstance(name, str) and home.lstrip("_").partition(".")[0] in _PACKAGES:
            for module in (home.lstrip("_").partition(".")[0], home):
                if getattr(sys.modules.get(module), name, None) is x:
                    return name if module == "builtins" else f"{self._module(module)}.{name}"
        return None

    def _function(self, function: types.FunctionType) -> str:
        if not (definition := find_definition(function)):
            return "None"
        code, node = function.__code__, copy.deepcopy(definition.node)
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        name = self._named(function, self.names.of(code, code.co_name.strip("<>")))
        if name in self._bound:  # another closure over the same code
            name = self._named(function, self.names.namer.fresh(name))
        self._bound.add(name)
        self._mentioned.update(n.attr for n in ast.walk(node) if isinstance(n, ast.Attribute))
        given = node.args
        given.defaults = [self._tree(x, "default") for x in function.__defaults__ or ()]
        named = function.__kwdefaults__ or {}
        given.kw_defaults = [
            self._tree(named[k.arg], k.arg) if k.arg in named else None for k in given.kwonlyargs
        ]
        free = {n.id for n in ast.walk(definition.node) if isinstance(n, ast.Name)}
        renamed = {}
        for old in sorted(free - local_names(definition.node)[0]):
            if old in cells or old in function.__globals__:
                try:
                    value = cells[old].cell_contents if old in cells else function.__globals__[old]
                except ValueError:  # an empty cell
                    continue
                owner = code if old in cells else function.__globals__.get("__name__")
                is_own = name == self.names.of(code, "")
                renamed[old] = self._variable((owner if is_own else name, old), old, value)
        for inner in ast.walk(node):
            if isinstance(inner, ast.arg):
                inner.annotation, inner.arg = None, renamed.get(inner.arg, inner.arg)
            elif isinstance(inner, ast.Name):
                inner.id = renamed.get(inner.id, inner.id)
            elif isinstance(inner, ast.Call) and ast.unparse(inner) == "super()":
                owner = self._tree(cells["__class__"].cell_contents, "")
                inner.args = [owner, ast.Name([*given.posonlyargs, *given.args][0].arg)]
        body: Any = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
        head = f"def {name}({ast.unparse(given)}):"
        lines = ast.unparse(ast.Module(body, [])).splitlines()
        self.definitions.append("\n    ".join([head, *lines]))
        return name

    def _tree(self, x: Any, hint: str) -> ast.expr:
        return ast.parse(self.spell(x, hint), mode="eval").body

    def _variable(self, key: Any, hint: str, value: Any) -> str:
        text = self.spell(value, hint + "_data")
        if text.isidentifier() and callable(value) or text in ("np", "rc", hint):
            return text
        if (name := self.names.of(key, hint)) not in self._bound:
            self._bound.add(name)
            self.state.append(f"{name} = {text}")
        return name

    def _class(self, cls: Any) -> str:
        if cls.__module__.partition(".")[0] in _PACKAGES:
            return "None"
        name = self._named(cls, self.names.of(cls, cls.__name__))
        if issubclass(cls, enum.Enum):
            members = self._spell({member.name: member.value for member in cls}, name)
            self.definitions.append(f"{name} = {self._module('enum')}.Enum({name!r}, {members})")
            return name
        bases = [self.spell(base, name) for base in cls.__bases__ if base is not object]
        if tuple in cls.__bases__ and is_namedtuple(cls):
            bases = [f"{self._module('collections')}.namedtuple({name!r}, {cls._fields!r})"]
        lines = [f"class {name}({', '.join(bases)}):", "    pass"]
        fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
        if fields:
            lines = [f"@{self._module('dataclasses')}.dataclass", *lines]
            lines += [f"    {k}: object = {self.spell(getattr(cls, k, None), k)}" for k in fields]
        self.definitions.append("\n".join(lines))
        for key, member in vars(cls).items():
            is_wanted = isinstance(member, _MEMBERS) or not (key.startswith("_") or key in fields)
            if is_wanted and (text := self.spell(member, key)) != "None":
                self.definitions.append(f"{name}.{key} = {text}")
        return name

    def _instance(self, x: Any, hint: str) -> str:
        is_module = isinstance(x, types.ModuleType)
        cls = self.spell(types.SimpleNamespace if is_module else type(x), hint)
        if not (cls.isidentifier() and cls != "None" or cls == "types.SimpleNamespace"):
            return "None"
        if type(x).__module__ == "builtins" and not is_module:
            return "None"
        name = self._named(x, self.names.of((type(x), hint), hint + "_object"))
        if name in self._bound:
            name = self._named(x, self.names.namer.fresh(name))
        self._bound.add(name)
        self.state.append(f"{name} = {cls}.__new__({cls})")
        slots = [k for base in type(x).__mro__ for k in vars(base).get("__slots__", ())]
        for key in [*getattr(x, "__dict__", ()), *slots]:
            if key.isidentifier() and hasattr(x, key) and (key in self._mentioned or not is_module):
                self.state.append(f"{name}.{key} = {self.spell(getattr(x, key), key)}")
        return name


def _as_call(x: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The function and the arguments that make `x`."""
    match x:
        case functools.partial():
            return functools.partial, (x.func, *x.args), x.keywords
        case types.MethodType():
            return functools.partial, (x.__func__, x.__self__), {}
        case Transformed(rule="grad", settings=(argnums, has_aux, has_value)):
            maker = transforms.value_and_grad if has_value else transforms.grad
            return maker, (x.__wrapped__, argnums, has_aux), {}
        case Transformed(rule="vmap" | "checkpoint"):
            return getattr(transforms, x.rule), (x.__wrapped__, *x.settings), {}
        case property():
            return property, (x.fget,), {}
        case staticmethod() | classmethod():
            return type(x), (x.__func__,), {}
        case slice():
            return slice, (x.start, x.stop, x.step), {}
    return None
