"""What the values that meet after a branch, or at the top of a loop, have in common.

Here is the form of one value, and in `widening` the form that covers two. What a form leaves open
becomes a result of the branch or a carry of the loop: see `crossing`.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from refcomp.capture.chosen import Chosen, Link, links_of
from refcomp.capture.objects import ANYTHING, MISSING, Instance, Perhaps, Refusal
from refcomp.capture.parts import children_of
from refcomp.errors import RefcompError
from refcomp.ir.graph import sizes_in
from refcomp.ir.steps import Slice, Step, Steps, is_invertible
from refcomp.ir.types import INT64, DType, Kind
from refcomp.numpy_api.recorder import Region
from refcomp.numpy_api.traced import HostScalar, Storage, Traced, operand
from refcomp.shapes.affine import GREATEST, LEAST, Size

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


@dataclass(frozen=True)
class Hole:
    """An integer that differs. Equal holes are filled with the same one."""

    key: Any
    low: int
    high: int


Int: TypeAlias = Size | Hole


@dataclass(frozen=True, eq=False)
class Same:
    """The very object, which is from before the branch or the loop."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and _are_same(self.value, other.value)


@dataclass(frozen=True)
class Integer:
    value: Int


@dataclass(frozen=True)
class Number:
    dtype: DType
    kind: Kind
    constant: int | None = field(default=None, compare=False)  # to see that it fits


@dataclass(frozen=True)
class Viewed:
    """A view of memory from outside the block. The steps' sizes may be holes."""

    storage: Storage
    steps: Steps


@dataclass(frozen=True)
class Copied:
    dtype: DType
    shape: tuple[Int, ...]
    order: tuple[int, ...]
    aliases: frozenset[Storage] = frozenset()
    links: dict[Link, Int] = field(default_factory=dict)
    is_loose: bool = False
    is_fragile: bool = False
    has_sure_layout: bool = True


@dataclass(frozen=True)
class Tree:
    cls: type
    children: dict[Any, Form]
    # The mutable containers from before the block that this one stands in for, on some runs.
    originals: list[Any] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class Optional:
    """A variable that may have no value."""

    form: Form
    flag: Int


@dataclass(frozen=True)
class Clash:
    first: str = field(compare=False)  # what each of the two is
    second: str = field(compare=False)
    path: str = field(default="", compare=False)
    error: RefcompError | None = field(default=None, compare=False)  # of an earlier clash


Form: TypeAlias = Same | Integer | Number | Viewed | Copied | Tree | Optional | Clash
NOTHING = Same(ANYTHING)


def _are_same(a: Any, b: Any) -> bool:
    is_plain = type(a) in (int, float, complex, str, bytes, range) or isinstance(a, np.generic)
    return a is b or (is_plain and type(a) is type(b) and repr(a) == repr(b))


def as_number(tracer: Tracer, x: Any) -> Traced | None:
    is_plain = type(x) in (bool, float, complex) or (type(x) is int and LEAST <= x <= GREATEST)
    if is_plain or (isinstance(x, np.generic) and x.dtype.kind not in "SUMm"):
        return operand(tracer.recorder, x)
    return x if isinstance(x, Traced) else None


def padded(view: Traced) -> Steps:
    """Its steps, starting with a slice, so that `a` and `a[1:]` have steps of the same kinds."""
    shape = view.storage.layout.shape
    whole = Slice(shape, (0,) * len(shape), (1,) * len(shape))
    return view.steps if view.steps and isinstance(view.steps[0], Slice) else (whole, *view.steps)


@dataclass
class Describer:
    """Describes values at the end of a region, with that region's facts in force."""

    tracer: Tracer
    region: Region
    existing: Container[int]  # the ids of the objects from before it
    _open: set[int] = field(default_factory=set)
    _seen: dict[int, Any] = field(default_factory=dict)
    _trees: dict[int, list[Any]] = field(default_factory=dict)

    def describe(self, x: Any) -> Form:
        if x is MISSING or isinstance(x, Perhaps):
            form, flag = (NOTHING, 0) if x is MISSING else (self.describe(x.value), x.flag)
            return form if isinstance(form, Clash) else Optional(form, self.integer(flag))
        if isinstance(x, Refusal):
            return Clash("", "", error=x.error)
        return Same(x) if self.is_from_before(x) else self.expanded(x)

    def is_from_before(self, x: Any) -> bool:
        if isinstance(x, Traced):
            if x.kind is Kind.PYTHON and x.dtype == INT64 and not isinstance(x, HostScalar):
                return not self.region.defines(x.as_size())
            return isinstance(x, HostScalar) or x._value not in self.region.defined
        if isinstance(x, tuple):
            return id(x) in self.existing or all(map(self.is_from_before, x))
        is_mutable = isinstance(x, list | dict) or (isinstance(x, Instance) and not x._source)
        return not is_mutable or id(x) in self.existing or bool(self.tracer.outside.origin(x))

    def expanded(self, x: Any) -> Form:
        """A form that says what `x` is like, and not which object it is."""
        if (traced := as_number(self.tracer, x)) is not None:
            return self._traced(traced)
        if id(x) in self._open or not (found := children_of(self.tracer, x)):
            return Same(x)
        self._open.add(id(x))
        children = {key: self.describe(child) for key, child in found[1].items()}
        self._open.remove(id(x))
        # One that is reached in two ways comes out as two, which must not be told apart.
        originals = self._trees.setdefault(id(x), [])
        if not isinstance(x, tuple) and (id(x) in self._seen or self.is_from_before(x)):
            originals[:] = [x]
        self._seen[id(x)] = x
        return Tree(found[0], children, originals)

    def integer(self, size: Size) -> Int:
        if not self.region.defines(size):
            return size
        return Hole(size, *self.tracer.recorder.shapes.range_of(size))

    def _traced(self, x: Traced) -> Form:
        if x.kind is Kind.PYTHON and x.dtype == INT64:
            return Integer(self.integer(x.as_size()))
        if x.kind is not Kind.ARRAY:
            return Number(x.dtype, x.kind)
        if x.storage.root in self.region.defined:
            return self.copied(x)
        return Viewed(x.storage, map_ints(padded(x), self.integer))

    def copied(self, x: Traced) -> Copied:
        storage, (links, is_loose) = x.storage, links_of(x)
        inner, ended = self.region.defined, self.tracer.recorder.ended
        aliases = [each for each in (storage, *storage.aliases) if each.root not in inner]
        kept = {
            k: self.integer(flag)
            for k, flag in links.items()
            if not self.region.defines(*sizes_in(k[1]))
        }
        is_read_only = not is_invertible(x.steps)
        return Copied(
            x.dtype,
            tuple(map(self.integer, x.sizes)),
            x.layout.order,
            frozenset(each for each in aliases if each.root not in ended),
            kept,
            is_loose or len(kept) < len(links),
            is_read_only or (isinstance(storage, Chosen) and storage.is_fragile),
            storage.has_sure_layout and x.layout.is_dense(x.layout.order),
        )


def step_ints(steps: Steps) -> list[Any]:
    return [n for step in steps for n in (*step.shape, *getattr(step, "starts", ()))]


def map_ints(steps: Steps, function: Any) -> Steps:
    """The steps with `function` applied to each of `step_ints`, in order."""

    def mapped(step: Step) -> Step:
        step = replace(step, shape=tuple(map(function, step.shape)))
        return (
            replace(step, starts=tuple(map(function, step.starts)))
            if isinstance(step, Slice)
            else step
        )

    return tuple(map(mapped, steps))
