"""How to build the function's result from the graph's outputs and the caller's own objects.

Outputs are whole, distinct arrays. Views are taken after the run, of the real base, so that
results share memory with each other and with the arguments just as they do in NumPy.
"""

from __future__ import annotations

import collections
import enum
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.chosen import Chosen
from refcomp.capture.inputs import InputStorage, ScalarInput
from refcomp.capture.objects import Handle, Instance
from refcomp.capture.pullbacks import TracedPullback
from refcomp.capture.sources import Source, listed
from refcomp.capture.targets import cannot_replay
from refcomp.errors import RefcompError
from refcomp.ir.graph import Value, map_sizes, sizes_in
from refcomp.ir.layout import Layout
from refcomp.ir.steps import Steps, apply_steps, is_invertible, view_layout
from refcomp.ir.types import Kind, part_of
from refcomp.numpy_api.complex_parts import Part
from refcomp.numpy_api.traced import HostScalar, RunTimeInt, StaleCopy, Storage, Traced, new
from refcomp.shapes.affine import Affine, Size, Variable, evaluate, is_backed, is_static, variables
from refcomp.trees import instance_with

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

OUTPUTS = Source("run_the_graph()")  # bound by whoever runs the graph

_IMMUTABLE: tuple[type, ...] = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    enum.Enum,
    np.generic,
    np.dtype,
    type,
)
_IMMUTABLE += (np.finfo, np.iinfo)


class Results:
    def __init__(self, tracer: Tracer, on_device: bool) -> None:
        self.outputs: list[Value] = []
        self.layouts: list[Layout] = []
        self._tracer, self._on_device = tracer, on_device
        self._built: dict[int, Any] = {}
        self._positions: dict[Source, int] = {}
        self._viewed: set[Source] = set()
        self._storing = ""  # the outside place that is being given a value
        self._alive: list[Any] = []  # so that no id in `_built` is used again

    @property
    def paddable(self) -> tuple[int, ...]:
        """The outputs whose rows may have gaps: those on a device of which no view is taken."""
        whole = (k for source, k in self._positions.items() if source not in self._viewed)
        return tuple(whole) if self._on_device else ()

    def build(self, x: Any) -> Any:
        """A source for the result `x`, or `x` itself if it is the same on every call."""
        if x is None or x is ... or isinstance(x, _IMMUTABLE):
            return x
        if id(x) not in self._built:
            self._alive.append(x)
            self._built[id(x)] = self._tracer.outside.origin(x) or self._build(x)
        return self._built[id(x)]

    def stored(self, x: Any, place: str) -> Any:
        """`build`, for what is assigned to outside state."""
        self._storing = place
        return self.build(x)

    def _build(self, x: Any) -> Any:
        cls = type(x)
        if self._storing and self._tracer.containers.is_frozen(x):
            raise cannot_replay(self._storing, "which object it gets depends on array values")
        if isinstance(x, ScalarInput):
            return x.source
        if isinstance(x, HostScalar):
            return x.example
        if isinstance(x, RunTimeInt):
            return self.integer(x.as_size())
        if isinstance(x, Traced):
            return self._array(x)
        if isinstance(x, TracedPullback):
            parts = tuple(x.sizes), tuple(x.statics), *x.to_return()
            return listed("{}(*)", [x.program.pullback, *map(self.build, parts)])
        if isinstance(x, Handle):
            return x._target
        if cls in (tuple, list):
            return listed("(*)" if cls is tuple else "[*]", [self.build(item) for item in x])
        if cls in (set, frozenset, slice):
            items = (x.start, x.stop, x.step) if cls is slice else x
            return listed("{}(*)" if cls is slice else "{}([*])", [cls, *map(self.build, items)])
        if cls in (dict, collections.OrderedDict):
            pairs = [Source("({}, {})", (self.build(k), self.build(v))) for k, v in x.items()]
            return listed("{}([*])", [cls, *pairs])
        if cls is collections.deque:
            return Source("{}({}, {})", (cls, self.build(list(x)), x.maxlen))
        if isinstance(x, tuple) and hasattr(x, "_make"):
            return listed("{}._make([*])", [self._tracer.type_of(x), *map(self.build, x)])
        if isinstance(x, Instance):
            return Source("{}({}, {})", (instance_with, x._class, self._build(x._fields)))
        name = self._tracer.type_of(x).__name__
        if self._storing:
            raise cannot_replay(self._storing, f"a {name} that is made here cannot be stored")
        raise RefcompError(
            f"A compiled function cannot return a {name}.",
            "Return arrays and numbers, in tuples, lists, dicts or dataclasses.",
        )

    def _array(self, x: Traced) -> Source:
        if isinstance(part := x.storage, Part):
            if not (part.whole.storage.is_input or id(part.whole.storage) in self._built):
                is_loose = any(alias.is_input for alias in part.aliases)
                if is_loose or part.root not in self._tracer.recorder.stale:
                    return self._view(self._base(part), x.steps) if x.steps else self._base(part)
                return self.build(new(x.term, order=x.layout.order))  # type: ignore[no-any-return]
            whole = self._array(part.whole)
            return self._view(Source("{}({}, {})", (part_view, whole, part.is_imaginary)), x.steps)
        if x.storage.root in self._tracer.recorder.stale:
            raise StaleCopy("returns")
        base = self._base(x.storage)
        if x.kind is Kind.PYTHON:
            return Source("{}.item()", (base,))
        if x.kind is Kind.SCALAR:  # on a device it stays a 0-d array, so that nothing waits
            return base if self._on_device else Source("{}[()]", (base,))
        return self._view(base, x.steps) if x.is_view else base

    def _view(self, base: Source, steps: Steps) -> Source:
        self._viewed.add(base)
        if not (used := tuple(variables(*sizes_in(steps)))):
            return Source("{}({}, {})", (view_of, base, steps))
        numbers = listed("(*)", [self.integer(Affine.of(variable)) for variable in used])
        return Source("{}({}, {}({}, {}, {}))", (view_of, base, with_numbers, steps, used, numbers))

    def integer(self, size: Size) -> Any:
        if isinstance(size, int) or is_backed(size):
            return (
                size if isinstance(size, int) else self._tracer.outside.symbols.source("{}", size)
            )
        recorder = self._tracer.recorder
        recorder.bind(recorder.size_term(size))
        return Source("int({})", (self._output(recorder.nodes[-1].result, Layout((), ())),))

    def _output(self, value: Value, layout: Layout) -> Source:
        self._tracer.recorder.require_in_scope(value)
        self.outputs.append(value)
        self.layouts.append(layout)
        return Source(f"{{}}[{len(self.outputs) - 1}]", (OUTPUTS,))

    def _base(self, storage: Storage) -> Source:
        if isinstance(storage, InputStorage):
            return storage.source
        if id(storage) not in self._built:
            self._built[id(storage)] = self._new_base(storage)
        source: Source = self._built[id(storage)]
        return source

    def _may_be_another_result(self, storage: Storage) -> bool:
        """Only where fixed sizes would settle it, since a refusal leads to a trace with those."""
        others = [x for x in storage.aliases if id(x) in self._built and not isinstance(x, Chosen)]
        sizes = [size for x in (storage, *others) for size in x.layout.shape]
        return bool(others) and is_backed(*sizes) and not is_static(*sizes)

    def _new_base(self, storage: Storage) -> Source:
        if not isinstance(storage, Chosen):
            if is_backed(*storage.layout.shape) and any(x.is_input for x in storage.aliases):
                raise RefcompError(
                    "This returns a reshaped array that may or may not be a view of an argument.",
                    "Return a .copy() of it.",
                )
            if self._may_be_another_result(storage):
                raise RefcompError(
                    "This returns two arrays that share memory for some sizes only.",
                    "Return a .copy() of one.",
                )
            source = self._output(storage.root, storage.layout)
            self._positions[source] = len(self.outputs) - 1
            return source
        if storage.is_loose:
            raise RefcompError(
                "This returns an array that is a view of an argument on some runs only.",
                "Return a .copy() of it.",
            )
        source = self._output(storage.root, storage.layout)
        for (given, steps), flag in storage.links.items():
            theirs = self._view(self._base(given), steps) if steps else self._base(given)
            source = Source("({} if {} else {})", (theirs, self.integer(flag), source))
        return source


def with_numbers(steps: Steps, names: tuple[Variable, ...], numbers: tuple[int, ...]) -> Steps:
    values = dict(zip(names, numbers))
    return map_sizes(steps, lambda size: evaluate(size, values))


def view_of(base: Any, steps: Steps) -> Any:
    if isinstance(base, np.ndarray):
        return apply_steps(base, steps) if steps else base[...]
    size = base.itemsize
    layout = view_layout(
        Layout(base.shape, tuple(stride // size for stride in base.strides)), steps
    )
    if layout is None:
        raise RefcompError("This view of a device array would need a copy.", "Return a .copy().")
    writeable = base.writeable and is_invertible(steps)
    return base.restride(layout.offset * size, layout.shape, layout.byte_strides(size), writeable)


def part_view(z: Any, is_imaginary: bool) -> Any:
    if isinstance(z, np.ndarray):
        return z.imag if is_imaginary else z.real
    part = z.restride(is_imaginary * z.itemsize // 2, z.shape, z.strides)
    part.dtype = part_of(z.dtype)
    return part
