"""Stand-ins for objects that are not arrays. Every operation on one goes back to the tracer.

They are real Python objects, so `sorted`, `zip` or `map` can be given them as they are. Their own
attributes start with an underscore, to keep out of the way of the user's.
"""

from __future__ import annotations

import enum
import re
import traceback
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.sources import Source
from refcomp.errors import RefcompError
from refcomp.numpy_api.traced import Foreign
from refcomp.shapes.affine import Size
from refcomp.trees import is_sharded

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

MISSING: Any = object()
ANYTHING: Any = object()  # in a variable that will not be read


@dataclass(frozen=True, eq=False)
class Perhaps:
    """In a variable that has a value only if `flag` is not 0."""

    value: Any
    flag: Size


@dataclass(frozen=True, eq=False)
class Refusal:
    """In a variable whose value could not cross a branch or a loop."""

    error: RefcompError


class Transparent:
    """A wrapper that the tracer looks through: it calls `__wrapped__` instead."""

    __wrapped__: Any
    _budget: Any


class Transformation:
    """`rc.grad(fn)` or the like. `rule` is its name in `transforming.RULES`."""

    __wrapped__: Any
    rule: str
    settings: tuple[Any, ...]


class StandIn(Foreign):
    __slots__ = ("_tracer",)
    _tracer: Tracer
    __array_ufunc__ = None  # NumPy's scalars then leave operators to this object

    def __init__(self, tracer: Tracer, **fields: Any) -> None:
        for name, value in {"_tracer": tracer, **fields}.items():
            object.__setattr__(self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.call(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__array", "__numpy")):
            raise AttributeError(name)
        return self._tracer.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._tracer.set_attribute(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._tracer.set_attribute(self, name, MISSING)

    def __repr__(self) -> str:
        raise RefcompError("This object cannot be turned into text here.", "Format it outside.")


class Handle(StandIn):
    """A module, a class or a function written in C. There is one handle for each."""

    __slots__ = ("_target",)
    _target: Any

    def _unwrapped(self) -> Any:
        return self._target

    def __getattribute__(self, name: str) -> Any:
        if name in ("__setattr__", "__init__", "__module__", "__doc__"):  # the target's, not ours
            return self._tracer.attribute(self, name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "__numpy_dtype__") and isinstance(self._target, type):
            if issubclass(self._target, np.generic | int | float | complex):
                return np.dtype(self._target)  # how `x.dtype == np.float32` finds the dtype
        return super().__getattr__(name)

    def __eq__(self, other: object) -> bool:
        return bool(self._target == unwrapped(other))

    def __hash__(self) -> int:
        return hash(self._target)

    def __or__(self, other: Any) -> Any:
        return self._target | unwrapped(other)

    def __ror__(self, other: Any) -> Any:
        return unwrapped(other) | self._target

    def __repr__(self) -> str:
        return repr(self._target)

    def _members(self) -> dict[str, Any]:
        if not issubclass(type(self._target), enum.EnumType):
            raise RefcompError(f"{self._target!r} cannot be indexed here.", "Look it up outside.")
        names = [n for n, member in self._target.__members__.items() if member.name == n]
        return {name: self._tracer.attribute(self, name) for name in names}

    def __getitem__(self, name: str) -> Any:
        return self._members()[name]

    def __iter__(self) -> Any:
        return iter(self._members().values())

    def __len__(self) -> int:
        return len(self._members())

    def __bool__(self) -> bool:
        return True


def unwrapped(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(unwrapped, x))
    return x._target if isinstance(x, Handle) else x


class Function(StandIn):
    """A Python function from outside."""

    __slots__ = ("_real", "_source")
    _real: Any
    _source: Source

    def __init__(self, tracer: Tracer, real: types.FunctionType, source: Source) -> None:
        super().__init__(tracer, _real=real, _source=source)

    def __eq__(self, other: object) -> bool:
        return bool(self._tracer.is_same(self, other))

    def __hash__(self) -> int:
        return self._tracer.outside.hash_of(self)


class Method:
    """A function with its first arguments given."""

    def __init__(self, function: Any, *first: Any) -> None:
        self.__func__, self._first = function, first

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(*self._first, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        parts = (other.__func__, other._first) if isinstance(other, Method) else None
        return (self.__func__, self._first) == parts

    def __hash__(self) -> int:
        return hash((self.__func__, self._first))


class Wrapper(Method):
    """A compiled function, called inside another."""

    def __init__(self, function: Any, real: Transparent, source: Source) -> None:
        super().__init__(function)
        self._real, self._source = real, source


class Instance(StandIn):
    """An object of any other class: one from outside, or one that the program made."""

    __slots__ = ("_class", "_fields", "_real", "_source")
    _class: type
    _real: Any
    _source: Source | None
    _fields: dict[str, Any]

    def __init__(
        self, tracer: Tracer, cls: type, real: Any = None, source: Source | None = None
    ) -> None:
        super().__init__(tracer, _class=cls, _real=real, _source=source, _fields={})

    def _is_spread(self) -> bool:
        return is_sharded(self._class)

    def _gathered(self) -> Any:
        return self._tracer.call_special(self, "__array__") if self._is_spread() else None

    def _has_operators(self, in_place: bool) -> bool:
        if (hook := getattr(self._class, "__array_ufunc__", MISSING)) is not MISSING:
            return hook is None and not in_place
        return bool(getattr(self._class, "__array_priority__", 0) > 0)

    def _unwrapped(self) -> Any:
        return self._tracer.containers.whole(self) if self._class is list else self

    def _not_an_array(self) -> RefcompError:
        self._unwrapped()  # a list that is used item by item will do in the next trace
        return RefcompError(
            f"{self._source or 'This'} is a {self._class.__name__}, not an array.",
            "Convert it with np.asarray outside the compiled function.",
        )

    def __hash__(self) -> int:
        if any("__hash__" in vars(base) for base in self._class.__mro__[:-1]):
            return int(self._tracer.call_special(self, "__hash__"))
        return self._tracer.outside.hash_of(self)


class Super(StandIn):
    __slots__ = ("_after", "_instance")
    _after: type
    _instance: Any


class Unusable(Foreign):
    """An array that kernels cannot take. It may be passed around, but any use is refused."""

    __slots__ = ("_advice", "_cause")
    __array_ufunc__ = None

    def __init__(self, cause: str, advice: str) -> None:
        self._cause, self._advice = cause, advice

    def _not_an_array(self) -> RefcompError:
        return RefcompError(self._cause, self._advice)

    def __getattr__(self, *_: Any) -> Any:
        raise self._not_an_array()


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor".split()
_OTHERS = """lt le gt ge eq ne neg pos abs invert bool len iter next reversed contains getitem
    setitem delitem int float index round str repr format enter exit""".split()


def _forward(name: str) -> None:
    def method(self: Instance, *args: Any) -> Any:
        result = self._tracer.call_special(self, name, *args)
        # Python asks the right operand only if its class differs, and here both are Instance.
        if result is NotImplemented and name[2:-2] in _BINARY and isinstance(args[0], Instance):
            return self._tracer.call_special(args[0], f"__r{name[2:]}", self)
        return result

    setattr(Instance, name, method)
    setattr(Unusable, name, Unusable.__getattr__)


for _name in [*_OTHERS, *(prefix + name for name in _BINARY for prefix in ("", "r", "i"))]:
    _forward(f"__{_name}__")


_STAND_INS = "Traced HostScalar ScalarInput Foreign StandIn Handle Function Method Instance Super"
_STAND_INS += " Wrapper RunTimeInt Condition Affine Counted Flat Flags"
_STAND_IN_NAMES = re.compile(rf"['\s.]({_STAND_INS.replace(' ', '|')}|Closure|Unusable)\b")


def throw(error: Any, cause: Any = None) -> None:
    """A raise or an assert of the program's."""
    if cause is None:
        raise unwrapped(error)
    raise unwrapped(error) from unwrapped(cause)


def is_thrown(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is throw.__code__


def refuse_if_ours(error: BaseException) -> None:
    """Tell apart an exception that the plain function would not have raised."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "") if type(frame.f_globals) is dict else ""
    if is_thrown(error):
        return
    if isinstance(error, AssertionError) and module.startswith("refcomp."):
        raise RefcompError(
            "refcomp failed on this line, which is a bug in refcomp.",
            "Please report it. REFCOMP_DISABLE=1 runs the plain function meanwhile.",
        )
    if isinstance(error, TypeError | AttributeError) and _STAND_IN_NAMES.search(f" {error}"):
        raise RefcompError(
            f"This operation cannot be traced ({error}).",
            "If it works in plain Python, move it outside the compiled function.",
        )
