"""The record of outside state. Each value read from outside becomes an input or a guard."""

from __future__ import annotations

import enum
import keyword
import operator
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture import arguments
from refcomp.capture.inputs import LARGEST_SYMBOL, Input, InputStorage, ScalarInput
from refcomp.capture.objects import (
    Function,
    Instance,
    Method,
    Transformation,
    Transparent,
    Unusable,
    Wrapper,
)
from refcomp.capture.pullbacks import Pullback, TracedPullback
from refcomp.capture.sources import Guard, Source, Stage, listed
from refcomp.capture.symbols import Symbols
from refcomp.errors import RefcompError
from refcomp.ir.graph import Value
from refcomp.ir.layout import Layout
from refcomp.ir.types import Type, is_complex, is_supported
from refcomp.numpy_api.dispatch import is_numpy, is_on_host, on_host
from refcomp.numpy_api.traced import Traced
from refcomp.runtime import devices
from refcomp.shapes.affine import Size, hint, lone_atom
from refcomp.trees import is_namedtuple

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

# Each guard is checked on every call; this many take about a millisecond.
MAX_GUARDS = 30_000

_SINGLETONS = (type(None), type(...), type(NotImplemented), bool, np.iinfo, np.finfo)
_VALUES = (int, str, bytes, range, np.str_, types.UnionType)
_COPIED = (list, tuple, set, frozenset)


class Outside:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.guards: dict[Source, Guard] = {}
        self.inputs: dict[Source, Input] = {}
        self.symbols = Symbols(self, tracer.strategy)
        tracer.recorder.host_integer = self._integer
        self._sources: dict[Any, Source] = {}
        self._lifted: dict[Source, Any] = {}
        self._stand_ins: dict[int, Any] = {}  # by the real object's id
        self._origins: dict[int, tuple[Source, Any, Any]] = {}  # by the stand-in's id
        self._hashed: dict[Source, None] = {}
        self._first_on_device: tuple[str, Source] | None = None

    def source(self, code: str, *parts: Any, name: str = "") -> Source:
        """The one source for this expression, so that nothing is read or guarded twice."""
        key = (code, *((type(p), p) if type(p) in (int, str) else id(p) for p in parts))
        if key not in self._sources:
            self._sources[key] = Source(code, parts, name)
        return self._sources[key]

    def attribute(self, owner: Any, name: str, shown: str = "") -> Source:
        if name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
            return self.source("{}." + name, owner, name=shown)
        return self.source("getattr({}, {})", owner, name, name=shown)

    def _integer(self, size: Size) -> ScalarInput:
        source = self.symbols.source("{}" if lone_atom(size) else "({})", size)
        return ScalarInput(self, hint(size), source, size)

    def guard(self, code: str, *parts: Any, name: str = "", stage: Stage = Stage.TYPE) -> None:
        self.require(self.source(code, *parts, name=name), stage)

    def require(self, condition: Source, stage: Stage) -> None:
        if condition not in self.guards:
            if len(self.guards) >= MAX_GUARDS:
                raise RefcompError(
                    f"The function reads more than {MAX_GUARDS:,} Python values from outside.",
                    "Pass long lists as arrays, and keep long loops outside the function.",
                )
            self.guards[condition] = Guard(condition, self.tracer.recorder.location, stage)

    def guard_value(self, source: Source, value: Any) -> None:
        is_special = isinstance(value, float | np.generic) and not (value and value == value)
        if is_special or isinstance(value, complex | np.complexfloating):
            # Equality tells neither the zeros apart nor a NaN from itself.
            self.guard("repr({}) == {}", source, repr(value), name=f"{source} is {value!r}")
        else:
            self.guard("{} == {}", source, value)

    def add_input(self, value: Value, layout: Layout, source: Source, example: Any) -> None:
        self.inputs[source] = Input(
            self.tracer.recorder.adopt(value, layout), layout, source, example
        )

    def origin(self, stand_in: Any) -> Source | None:
        """Where the object came from, if it stands for one from outside."""
        return self._origins[id(stand_in)][0] if id(stand_in) in self._origins else None

    def same(self, a: Any, b: Any) -> bool:
        """`a is b`."""
        if isinstance(a, ScalarInput) or isinstance(b, ScalarInput):
            is_possible = is_on_host(a) and is_on_host(b)
            return is_possible and a is not None and b is not None and on_host(operator.is_, a, b)
        if a is b or id(a) not in self._origins or id(b) not in self._origins:
            return a is b
        (first, real_a, _), (second, real_b, _) = self._origins[id(a)], self._origins[id(b)]
        self.guard("{} is {}" if real_a is real_b else "{} is not {}", first, second)
        return real_a is real_b

    def hash_of(self, stand_in: Any) -> int:
        """A hash by identity. A set or a dict then relies on the objects staying distinct."""
        if source := self.origin(stand_in):
            self._hashed[source] = None
        return id(stand_in)

    def finish(self) -> None:
        if len(self._hashed) > 1:
            distinct = listed("len(set(map(id, [*])))", list(self._hashed))
            self.guard("{} == {}", distinct, len(self._hashed))

    def release(self) -> None:
        """Let go of the caller's objects now: stand-ins are in cycles, and would hold them long."""
        for _, _, stand_in in self._origins.values():
            if isinstance(stand_in, Instance | Function):
                object.__setattr__(stand_in, "_real", None)
        for table in (self.inputs, self._stand_ins, self._origins):
            table.clear()

    def lift(self, value: Any, source: Source, varies: bool = False) -> Any:
        """What the traced program sees when it reads `value` at `source`."""
        if source not in self._lifted:
            self._lifted[source] = self._lift(value, source, varies)
        return self._lifted[source]

    def _lift(self, value: Any, source: Source, varies: bool) -> Any:
        cls = type(value)
        if issubclass(cls, _SINGLETONS) or is_plain_enum(value) or is_fixed(value):
            self.guard("{} is {}", source, value)
            return self.tracer.handle(value) if is_fixed(value) else value
        # Python shares equal tuples as it sees fit, so their identity is guarded only if asked for.
        if cls is not tuple and id(value) in self._stand_ins:
            stand_in = self._stand_ins[id(value)]
            self.guard("{} is {}", source, self.origin(stand_in))
            return stand_in
        self.guard("type({}) is {}", source, cls)
        if cls in (float, complex) or (isinstance(value, np.generic) and is_supported(value.dtype)):
            return ScalarInput(self, value, source)
        if (
            cls is int
            and (varies or self.symbols.is_symbolic(source, value))
            and abs(value) <= LARGEST_SYMBOL
        ):
            self.guard("abs({}) <= {}", source, LARGEST_SYMBOL)
            return ScalarInput(self, value, source)
        if cls in _VALUES or isinstance(value, np.dtype):
            self.guard_value(source, value)
            return value
        if cls is slice:
            return slice(*(self.read(value, source, end) for end in ("start", "stop", "step")))
        if cls is types.MethodType and type(value.__self__).__module__.startswith("numpy.random"):
            self.guard("{}.__func__ is {}", source, value.__func__)
            return self.tracer.attribute(self.read(value, source, "__self__"), value.__name__)
        if cls is types.MethodType:
            return Method(*(self.read(value, source, part) for part in ("__func__", "__self__")))
        if cls in _COPIED or is_namedtuple(cls):
            return self.tracer.containers.copy(value, source)
        return self.remember(value, self._lift_object(value, source), source)

    def read(self, owner: Any, source: Any, name: str) -> Any:
        return self.lift(getattr(owner, name), self.attribute(source, name))

    def remember(self, value: Any, stand_in: Any, source: Source) -> Any:
        self._stand_ins[id(value)] = stand_in
        self._origins[id(stand_in)] = (source, value, stand_in)  # both kept, so no id is reused
        return stand_in

    def _lift_object(self, value: Any, source: Source) -> Any:
        if type(value) is np.memmap or arguments.is_host_tensor(value):
            return self._as_array(value, source)
        if isinstance(value, np.ndarray | devices.DeviceArray):
            return self._lift_array(value, source)
        if arguments.is_labelled(value):
            return arguments.Labelled(self, value, source)
        if devices.is_foreign(value):
            return self._lift_array(
                devices.adopt(value), self.source("{}({})", devices.adopt, source, name=str(source))
            )
        if isinstance(value, np.generic):
            return Unusable(f"{source} has dtype {value.dtype}, which is not supported.", _CONVERT)
        if isinstance(value, types.FunctionType):
            return Function(self.tracer, value, source)
        if isinstance(value, Pullback):
            self.guard("{}.program is {}", source, value.program)
            held = (list(self.read(value, source, name)) for name in ("sizes", "statics", "saved"))
            return TracedPullback(self.tracer, value.program, *held)  # type: ignore[arg-type]
        if isinstance(value, Transformation):
            parts = (self.read(value, source, name) for name in ("rule", "__wrapped__", "settings"))
            return self.tracer.transformed(*parts)
        if isinstance(value, Transparent):
            return Wrapper(self.read(value, source, "__wrapped__"), value, source)
        owner = value.__self__ if type(value) is types.BuiltinMethodType else None
        if type(owner) in (*_COPIED, dict, np.ndarray, np.ufunc):
            self.guard("{}.__name__ == {}", source, value.__name__)
            return self.tracer.attribute(self.read(value, source, "__self__"), value.__name__)
        return Instance(self.tracer, type(value), value, source)

    def _as_array(self, value: Any, source: Source) -> Any:
        try:
            array = arguments.host_array(value, str(source))
        except RefcompError as error:
            self.guard("{} is {}", source, value)
            return Unusable(error.cause, error.advice)
        plain = self.source(
            "{}({}, {})", arguments.host_array, source, str(source), name=str(source)
        )
        return self._lift_array(array, plain)

    def _lift_array(self, array: Any, source: Source) -> Any:
        if problem := why_unusable(array):
            self.guard("{}({}) == {}", why_unusable, source, problem)
            return Unusable(f"{source} {problem[0]}.", problem[1])
        self.guard("{}.dtype == {}", source, array.dtype)
        layout = self.symbols.layout(array, source)
        if is_host := isinstance(array, np.ndarray):
            self.guard("{}.flags.aligned", source)
        if is_complex(array.dtype) and not layout.is_static:
            self.guard("{}({})", is_stepped_by_elements, source)
        device = "cpu" if is_host else array.device
        if not is_host:
            self._require_one_device(device, source)
        value = Value(Type(array.dtype, layout.shape, device=device), str(source))
        self.add_input(value, layout, source, array)
        storage = InputStorage(value, layout, outside=self, source=source)
        if not is_host and not layout.is_dense(layout.order):
            # In NumPy a padded result has no gaps, so a reshape of it may be a view.
            self.guard("{}.is_padded is {}", source, array.is_padded)
            storage.has_sure_layout = not array.is_padded
        return Traced(self.tracer.recorder, storage)

    @property
    def device(self) -> str | None:
        """That of the device arrays that have been read, if any has."""
        return self._first_on_device and self._first_on_device[0]

    def _require_one_device(self, device: str, source: Source) -> None:
        self._first_on_device = self._first_on_device or (device, source)
        first_device, first = self._first_on_device
        if device != first_device:
            raise RefcompError(
                f"{source} is on {device} and {first} is on {first_device}, but a call runs on "
                "one device.",
                f"Move one of them, as with rc.to_device({source}, {first_device!r}).",
            )


_CONVERT = "Convert it with astype to bool, an integer, a float or a complex, in native byte order."


def why_unusable(array: Any) -> tuple[str, str] | None:
    """The cause and the way forward, for an array that kernels cannot take."""
    if type(array) not in (np.ndarray, *devices.ARRAY_CLASSES.values()):
        return (
            f"is a {type(array).__name__}, a subclass of ndarray with rules of its own",
            "Pass np.asarray(...) of it if plain ndarray behaviour is what you want.",
        )
    if not is_supported(array.dtype):
        return f"has dtype {array.dtype}, which is not supported", _CONVERT
    if isinstance(array, np.ndarray) and not array.flags.aligned:
        return "is not aligned in memory", "Pass a copy of it."
    if is_complex(array.dtype) and not is_stepped_by_elements(array):
        return "has strides that are not whole elements", "Pass a copy of it."
    return None


def is_stepped_by_elements(array: Any) -> bool:
    """A complex field of a record need not be, though it is aligned."""
    return not any(n > 1 and step % array.itemsize for n, step in zip(array.shape, array.strides))


def is_fixed(value: Any) -> bool:
    """Modules, classes and functions written in C are known by their identity."""
    if isinstance(
        value, type | types.ModuleType | types.MethodDescriptorType | types.WrapperDescriptorType
    ):
        return True
    if isinstance(value, types.BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType)
    return isinstance(value, np.ufunc | type(np.sum)) or (
        isinstance(value, types.FunctionType) and is_numpy(value)
    )


def is_plain_enum(value: Any) -> bool:
    """A member of an enum that has no methods or properties, which the tracer would have to see."""
    if not isinstance(value, enum.Enum):
        return False
    members = (
        x for base in type(value).__mro__ if base.__module__ != "enum" for x in vars(base).values()
    )
    functions = (getattr(x, "fget", getattr(x, "__func__", x)) for x in members)
    return not any(isinstance(f, types.FunctionType) and f.__module__ != "enum" for f in functions)
