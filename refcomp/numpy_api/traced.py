"""What a traced program holds in place of an array or a scalar."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Value
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Step, Steps, extend, is_invertible, view_layout
from refcomp.ir.terms import Term, retyped
from refcomp.ir.types import (
    BOOL,
    FLOAT64,
    INT64,
    Array,
    DType,
    Kind,
    is_complex,
    is_float,
    is_supported,
)
from refcomp.numpy_api.broadcasting import are_equal
from refcomp.numpy_api.recorder import Recorder
from refcomp.shapes.affine import GREATEST, Shape, Size, is_backed, variables
from refcomp.shapes.environment import Relation


class Foreign:
    """Stands for any other object: a function, a class, or an instance of the user's own."""

    __slots__ = ()

    def _unwrapped(self) -> Any:
        """What NumPy should be given: the real thing, for a class such as np.float32."""
        return self

    def _gathered(self) -> Any:
        """The whole of a sharded array, which does wherever an array would. Otherwise None."""

    def _has_operators(self, in_place: bool) -> bool:
        """Whether an array leaves `array + self` to this object."""
        return False

    def _not_an_array(self) -> RefcompError:
        return RefcompError("This object cannot be used as an array.", "Pass an array or a number.")


@dataclass(eq=False)
class Storage:
    """The memory that an array and its views share."""

    root: Value
    layout: Layout  # as NumPy would lay it out: that decides which reshapes are views

    # The storages that this one may be the same as, depending on which branches were taken. It is
    # held as a copy, which a write to one of those leaves stale.
    aliases: set[Storage] = field(default_factory=set, kw_only=True)
    writes: int = field(default=0, kw_only=True)
    has_sure_layout: bool = field(default=True, kw_only=True)  # not if that depends on a branch
    is_input: ClassVar[bool] = False
    has_gaps: ClassVar[bool] = False  # between all its elements, though `layout` shows none

    def is_writeable(self) -> bool:
        return True

    def when_stale(self, steps: Steps) -> Term:
        """The contents through these steps, after a write to an alias."""
        raise StaleCopy("reads")

    def before_write(self, view: Traced, write: Callable[[Traced], None]) -> set[Storage]:
        """The aliases that the write leaves stale. `write` does the same to another view."""
        if any(alias.is_input for alias in self.aliases):
            raise StaleCopy("writes to")
        return self.aliases


def may_be_same(recorder: Recorder, storage: Storage, others: set[Storage]) -> None:
    recorder.chosen_from.update(other.root for other in others)
    storage.aliases |= others
    for other in others:
        other.aliases.add(storage)


class Disagreement(RefcompError):
    """A value cannot cross a branch or a loop as it is."""


class StaleCopy(Disagreement):
    def __init__(self, verb: str, *_: Any) -> None:
        super().__init__(
            f"This line {verb} an array that shares its memory with another one after a branch, "
            "a loop or a transform, and one of the two is written to.",
            "Use .copy() where the array is chosen or handed on, or write inside the branch.",
        )


class Traced:
    """An array or a scalar whose contents are not known. `operators` gives it NumPy's methods."""

    __slots__ = ("_value", "dtype", "is_view", "kind", "layout", "recorder", "steps", "storage")

    def __init__(
        self, recorder: Recorder, storage: Storage, steps: Steps = (), value: Value | None = None
    ) -> None:
        self.recorder, self.storage, self.steps = recorder, storage, steps
        self._value, self.is_view = value or storage.root, value is not None
        self.dtype, self.kind = self._value.dtype, storage.root.type.kind
        layout = view_layout(storage.layout, steps)
        assert layout is not None
        self.layout, recorder.storages[storage.root] = layout, storage

    @property
    def term(self) -> Term:
        if self.storage.root in self.recorder.stale:
            return self.storage.when_stale(self.steps)
        return Term(self.recorder, self._value)

    # `shape` and `size` are the user's: their numbers may be stand-ins.
    @property
    def sizes(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def count(self) -> Size:
        return self.layout.size

    @property
    def python_type(self) -> type:
        """What `type(x)` is in the plain function."""
        if self.kind is Kind.ARRAY:
            return np.ndarray
        return self.dtype.type if self.kind is Kind.SCALAR else type(self.dtype.type(0).item())

    def __getitem__(self, key: Any) -> Any:
        return lowerings[operator.getitem](self.recorder, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        lowerings[operator.setitem](self.recorder, self, key, value)

    def suggest_name(self, name: str) -> None:
        self._value.name = self._value.name or name

    def become(self, other: Traced) -> None:
        Traced.__init__(self, self.recorder, other.storage, other.steps, other._value)
        self.is_view = other.is_view

    def through(self, *steps: Step) -> Traced:
        """A view: another object, the same memory."""
        chain = extend(self.storage.layout.shape, self.steps, steps)
        return Traced(self.recorder, self.storage, chain, self.term.view(*steps).value)

    def as_size(self) -> Size:
        """An integer scalar as a symbolic one."""
        if self.is_known():
            return int(self.concrete())
        low, high = (
            (0, 1) if self.dtype == BOOL else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        )

        def bind() -> Size:
            term = self.term.call(np.minimum, self.term, GREATEST) if high > GREATEST else self.term
            return self.recorder.bind(term.astype(INT64), low, min(high, GREATEST))

        size: Size = self.derived(bind)
        self.recorder.from_data |= variables(size)
        return size

    def derived(self, make: Callable[[], Any], *settings: Any) -> Any:
        """What `make` gave when it was last asked, if the contents cannot have changed since."""
        recorder, is_array = self.recorder, self.kind is Kind.ARRAY
        # An argument may overlap another one that is written.
        is_shared = self.storage.is_input or self.storage.aliases
        version = is_array and (recorder.writes if is_shared else self.storage.writes)
        key = (make.__code__, self.storage, self.steps, version, *settings)
        return recorder.remembered(key, make, per_turn=is_array)

    def converted(self, dtype: DType) -> Term:
        """The contents as `dtype`, by the rules for an operand of this kind."""
        if self.kind is Kind.PYTHON:
            if is_complex(self.dtype):
                np.array(1j, dtype)  # raises for a real dtype
            self.check_fits(dtype)
        return self.term.astype(dtype)

    def check_fits(self, dtype: DType) -> None:
        """Raise, at run time, what NumPy does for a number that an integer dtype cannot hold."""
        if dtype.kind not in "iu" or np.can_cast(self.dtype, dtype) or is_complex(self.dtype):
            return
        limits, wide = np.iinfo(dtype), self.term.astype(FLOAT64).call(np.trunc)
        if is_float(self.dtype):
            self.recorder.check(
                wide.equals(wide), ValueError, "cannot convert float NaN to integer"
            )
            is_below = wide < float(limits.max + 1)
        else:
            is_below = self.term <= min(limits.max, np.iinfo(self.dtype).max)
        message = f"Python integer out of bounds for {dtype}"
        self.recorder.check((wide >= limits.min) & is_below, OverflowError, message)

    def is_known(self) -> bool:
        return self.recorder.is_known(self.term.value)

    def concrete(self, purpose: str = "a Python value") -> Any:
        """The real array or scalar, if it can be had while tracing."""
        if not self.is_known():
            raise RefcompError(
                f"The contents of an array are needed here as {purpose}, "
                "but they are only known at run time.",
                "Use it in an if, while or for statement, in arithmetic, or to index an array. Or "
                "do this step outside the compiled function.",
            )
        array = self.recorder.evaluate(self.term.value)
        if self.kind is Kind.ARRAY:
            return array
        return array[()] if self.kind is Kind.SCALAR else array.item()

    def miniature(self, unknown: int = 2) -> Any:
        """Ones of the same type, dtype and memory order, at most two along each axis."""
        if self.kind is not Kind.ARRAY:
            return self.python_type(1)
        stored, axes, broadcast = _in_miniature(self.layout, unknown)
        array = np.empty(stored, self.dtype)
        array.fill(1)
        return (
            np.broadcast_to(array.transpose(axes), broadcast)
            if broadcast
            else array.transpose(axes)
        )

    def is_fortran(self) -> bool:
        return self.layout.is_fortran and not self.storage.has_gaps

    def settled_order(self, order: Any) -> Any:
        """`order` with "A" decided, since a miniature is contiguous even where its array is not."""
        if order in ("A", "a"):
            return "F" if self.is_fortran() and not self.layout.is_dense() else "C"
        return order.upper() if isinstance(order, str) else order

    def phantom(self) -> Array:
        """The true shape without memory: for functions that only rearrange. It specialises."""
        shape = [specialised(self.recorder, size) for size in self.sizes]
        return np.broadcast_to(np.ones((), self.dtype), shape)

    def is_writeable(self) -> bool:
        return is_invertible(self.steps) and self.storage.is_writeable()

    def write(self, value: Term, *indices: Term, combine: np.ufunc | None = None) -> None:
        """Record `self[...] = value`, or `self[indices] = value`."""
        if not self.is_writeable():
            raise ValueError("assignment destination is read-only")
        op = ops.WriteAt(combine) if indices else ops.Write()
        operands = [term.value for term in (value, *indices)]

        def write(view: Traced) -> None:
            self.recorder.add_effect(op, view.term.value, *operands)

        stale = self.storage.before_write(self, write)
        write(self)
        self.recorder.stale.update(storage.root for storage in stale)
        self.recorder.writes += 1
        self.storage.writes += 1


@functools.lru_cache(256)
def _in_miniature(layout: Layout, unknown: int) -> tuple[list[int], list[int], list[int] | None]:
    """The shape in memory, the transposition of that, and the shape if it is then broadcast."""
    order, strides = layout.order, layout.strides
    shape = [min(n, 2) if isinstance(n, int) else unknown for n in layout.shape]
    repeats = layout.size and any(n > 1 and not stride for n, stride in zip(shape, strides))
    stored = [1 if repeats and not strides[axis] else shape[axis] for axis in order]
    return stored, [order.index(axis) for axis in range(len(order))], shape if repeats else None


class Condition(Traced):
    """A Python bool that is computed at run time, with what each outcome says about sizes."""

    __slots__ = ("if_false", "if_true")

    def __init__(
        self, term: Term, if_true: tuple[Relation, ...] = (), if_false: tuple[Relation, ...] = ()
    ) -> None:
        plain = new(term, kind=Kind.PYTHON)
        super().__init__(plain.recorder, plain.storage)
        self.if_true, self.if_false = if_true, if_false

    def become(self, other: Traced) -> None:
        super().become(other)
        self.if_true = self.if_false = ()


class RunTimeInt(Traced):
    """A Python int that depends on the data, or on the index of a loop."""

    __slots__ = ("_size",)

    def __init__(self, recorder: Recorder, size: Size) -> None:
        self.recorder, self._size, self.steps = recorder, size, ()
        self.kind, self.dtype, self.layout = Kind.PYTHON, INT64, Layout((), ())

    @property
    def term(self) -> Term:
        return self.recorder.size_term(self._size)

    def suggest_name(self, name: str) -> None:
        pass

    def become(self, other: Traced) -> None:
        self._size = other.as_size()

    def as_size(self) -> Size:
        return self._size

    def is_known(self) -> bool:
        return False

    def check_fits(self, dtype: DType) -> None:
        if dtype.kind in "iu" and dtype != INT64:
            low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, GREATEST)
            limits = [Relation(self._size, ">=", low), Relation(self._size, "<=", high)]
            message = f"Python integer {{}} out of bounds for {dtype}"
            self.recorder.require(limits, OverflowError, message, self._size)


def integer(recorder: Recorder, size: Size) -> Any:
    """What the program sees for a size."""
    if isinstance(size, int):
        return size
    return recorder.host_integer(size) if is_backed(size) else RunTimeInt(recorder, size)


def size_of(x: Any) -> Size:
    """`operator.index(x)`."""
    if not isinstance(x, Traced):
        return operator.index(concrete(x))
    operator.index(x.miniature())
    return x.as_size()


def extent_of(recorder: Recorder, x: Any) -> Size:
    """`size_of`, for what decides a shape."""
    size = size_of(x)
    return specialised(recorder, size) if recorder.specialises_sizes and is_backed(size) else size


def specialised(recorder: Recorder, size: Size) -> int:
    if (number := recorder.shapes.specialise(size)) is None:
        raise RefcompError(
            "A size is needed here as a plain number, but it depends on the data.",
            "Use a fixed size and a mask, or do this step outside the compiled function.",
        )
    return number


class HostScalar(Traced):
    """A scalar that Python has before any kernel runs: a literal, or a float argument.

    Arithmetic among these is left to Python, so it has Python's results and Python's errors.
    """

    __slots__ = ("example",)

    def __init__(self, recorder: Recorder, example: Any) -> None:
        self.recorder, self.example, self.steps = recorder, example, ()
        self.kind = Kind.SCALAR if isinstance(example, np.generic) else Kind.PYTHON
        self.dtype = require_supported(np.dtype(type(example)))
        self.layout = Layout((), ())

    @property
    def term(self) -> Term:
        return self.recorder.emit(ops.Constant.of(self.example, self.dtype))

    def suggest_name(self, name: str) -> None:
        pass

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(*operands)` in Python, where `self` is among the operands."""
        return function(*(x.example if isinstance(x, HostScalar) else x for x in operands))

    def converted(self, dtype: DType) -> Term:
        if self.kind is Kind.SCALAR or (type(self.example) is float and dtype.kind == "f"):
            return self.term.astype(dtype)
        return operand(self.recorder, self.compute(to_scalar, self, dtype)).term

    def as_size(self) -> Size:
        return int(self.example)

    def is_known(self) -> bool:
        return True

    def concrete(self, purpose: str = "") -> Any:
        return self.example

    def miniature(self, unknown: int = 2) -> Any:
        return self.example


def to_scalar(number: Any, dtype: DType) -> Any:
    """As NumPy stores a Python number: with OverflowError for an integer that does not fit."""
    return np.array(number, dtype)[()]


def require_supported(dtype: DType) -> DType:
    if not is_supported(dtype):
        raise RefcompError(
            f"The dtype {dtype} is not supported.",
            "Convert to bool, an integer, a float of up to 64 bits or a complex number of up to "
            "128, in native byte order.",
        )
    return dtype


def new(term: Term, like: Any = None, *, kind: Kind = Kind.ARRAY, order: Any = None) -> Traced:
    """A new array or scalar holding `term`. `like` is NumPy's result for the miniatures."""
    recorder = term.builder
    assert isinstance(recorder, Recorder)
    if isinstance(like, np.ndarray):
        order = Layout(like.shape, like.strides).order
    elif like is not None:
        kind = Kind.SCALAR if isinstance(like, np.generic) else Kind.PYTHON
    layout = Layout.dense(term.shape, order)
    value = recorder.claim(term, layout)
    if value.type.kind is not kind:
        value.type = replace(value.type, kind=kind)
    return Traced(recorder, Storage(value, layout))


def constant(recorder: Recorder, array: Array) -> Traced:
    require_supported(array.dtype)
    return new(recorder.emit(ops.Constant.of(array)), array)


def operand(recorder: Recorder, x: Any) -> Traced:
    """Whatever NumPy accepts in place of an array. Scalars stay scalars."""
    if isinstance(x, Traced):
        return x
    if type(x) in (bool, int, float, complex) or isinstance(x, np.generic):
        return HostScalar(recorder, x)
    if isinstance(x, int | float):  # an IntEnum, say: to NumPy only the exact types are weak
        return HostScalar(recorder, np.asarray(x)[()])
    if isinstance(x, list | tuple | range) or type(x) is np.ndarray:
        result: Traced = lowerings[np.array](recorder, x)
        return result
    if isinstance(x, Foreign):
        if (whole := x._gathered()) is None:
            raise x._not_an_array()
        return whole  # type: ignore[no-any-return]
    raise RefcompError(
        f"A {type(x).__name__} cannot be used as an array.", "Pass an array or a number."
    )


def as_array(recorder: Recorder, x: Any) -> Traced:
    """`np.asarray(x)`."""
    traced = operand(recorder, x)
    if traced.kind is Kind.ARRAY:
        return traced
    if type(traced) is HostScalar:
        return constant(recorder, np.asarray(traced.example))
    return new(traced.converted(traced.dtype))


def map_traced(function: Callable[[Traced], Any], x: Any) -> Any:
    if isinstance(x, Traced):
        return function(x)
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map_traced(function, item) for item in x)
    if isinstance(x, dict):
        return {key: map_traced(function, item) for key, item in x.items()}
    if isinstance(x, slice):
        return slice(*map_traced(function, (x.start, x.stop, x.step)))
    if isinstance(x, Foreign):
        if (whole := x._gathered()) is not None:
            return function(whole)
        if x._unwrapped() is x:
            raise x._not_an_array()
        return x._unwrapped()
    return x


def concrete(x: Any) -> Any:
    """A size, an axis or a flag, with nothing traced left in it."""
    return map_traced(lambda traced: traced.concrete(), x)


def probe(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """NumPy's result for miniatures of the arguments."""
    small_args, small_kwargs = map_traced(lambda traced: traced.miniature(), (args, kwargs))
    try:
        result = function(*small_args, **small_kwargs)
    except ValueError as error:
        sizes: list[Size] = []
        map_traced(lambda traced: sizes.extend(traced.sizes), (args, kwargs))
        if not is_backed(*sizes):  # the miniature's size is a guess, so the error may be too
            raise RefcompError(
                f"This fails for some sizes ({error}), and a size here depends on the data.",
                "State the size with rc.check, and reshape to it.",
            ) from None
        raise
    for part in result if isinstance(result, tuple) else [result]:
        if isinstance(part, np.ndarray | np.generic):
            require_supported(part.dtype)
    return result


Lowering = Callable[..., Any]

# For a NumPy function, an ndarray method or a Python operator: the function that records it. That
# takes the recorder and then the same arguments.
lowerings: dict[Any, Lowering] = {}


def lowers(*functions: Any) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        lowerings.update(dict.fromkeys(functions, lowering))
        return lowering

    return register


def deliver(term: Term, like: Any, out: Traced | None) -> Traced:
    """The result of a function that has an `out` parameter."""
    if out is None:
        return new(term.astype(np.asarray(like).dtype), like)
    if not isinstance(out, Traced):
        raise TypeError("output must be an array")
    if not are_equal(out.recorder, out.sizes, term.shape, ValueError, "output has the wrong shape"):
        raise ValueError(f"output has shape {out.sizes}, but the result has shape {term.shape}")
    out.write(retyped(term, out.sizes).astype(out.dtype))
    return out
