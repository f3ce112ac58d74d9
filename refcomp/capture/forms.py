"""What the values that meet after a branch, or at the top of a loop, have in common.

`describe` gives the form of one value, and `Widening.of` the least form that covers two. What a
form leaves open becomes a result of the branch or a carry of the loop: see `crossing`.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from refcomp.capture.chosen import Chosen, Link, through_link
from refcomp.capture.containers import MAPPINGS, is_namedtuple
from refcomp.capture.objects import ANYTHING, MISSING, Instance, Perhaps, Refusal
from refcomp.errors import RefcompError
from refcomp.ir.graph import sizes_in
from refcomp.ir.steps import Broadcast, Reshape, Slice, Step, Steps
from refcomp.ir.types import INT64, DType, Kind
from refcomp.numpy_api.recorder import Region
from refcomp.numpy_api.traced import HostScalar, Storage, Traced, operand
from refcomp.shapes.affine import GREATEST, LEAST, Size, hint, is_backed, terms
from refcomp.shapes.environment import MAX_SIZE, Relation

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


@dataclass(frozen=True)
class Tree:
    cls: type
    children: dict[Any, Form]
    # The mutable containers from before the block that this one stands in for, on some runs.
    originals: tuple[Any, ...] = field(default=(), compare=False)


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


def children_of(tracer: Tracer, x: Any) -> tuple[type, dict[Any, Any]] | None:
    """The class and the parts of a container, or of a plain object."""
    cls = tracer.type_of(x) if isinstance(x, Instance | tuple) else type(x)
    if isinstance(x, Instance) and not issubclass(cls, MAPPINGS):
        if x._source and dataclasses.is_dataclass(cls):
            return cls, {f.name: tracer.attribute(x, f.name) for f in dataclasses.fields(cls)}
        if x._source and not (cls.__new__ is object.__new__ and hasattr(x._real, "__dict__")):
            return None
        x = tracer.attribute(x, "__dict__")
    elif cls not in (tuple, list, dict, collections.OrderedDict) and not is_namedtuple(cls):
        return None
    x = tracer.containers.whole(x)
    return cls, dict(x.items() if isinstance(x, dict) else enumerate(x))


def rebuilt(tracer: Tracer, cls: type, children: dict[Any, Any]) -> Any:
    if issubclass(cls, dict):
        return cls(children)
    if cls is list:
        return list(children.values())
    if issubclass(cls, tuple):
        return tuple.__new__(tracer.containers.tuple_class(cls), children.values())
    instance = Instance(tracer, cls)
    instance._fields.update(children)
    return instance


def as_number(tracer: Tracer, x: Any) -> Traced | None:
    is_plain = type(x) in (bool, float) or (type(x) is int and LEAST <= x <= GREATEST)
    if is_plain or (isinstance(x, np.generic) and x.dtype.kind not in "cSUMm"):
        return operand(tracer.recorder, x)
    return x if isinstance(x, Traced) else None


def padded(view: Traced) -> Steps:
    """Its steps, starting with a slice, so that `a` and `a[1:]` have steps of the same kinds."""
    shape = view.storage.layout.shape
    whole = Slice(shape, (0,) * len(shape), (1,) * len(shape))
    return view.steps if view.steps and isinstance(view.steps[0], Slice) else (whole, *view.steps)


def links_of(x: Traced) -> tuple[dict[Link, Size], bool]:
    """The views of inputs that `x` may be, and whether there may be others."""
    storage = x.storage
    if storage.is_input:
        return {(storage, x.steps): 1}, False
    if not isinstance(storage, Chosen):
        return {}, False
    if not x.steps:
        return storage.links, storage.is_loose
    found = {(link[0], through_link(link, x)): flag for link, flag in storage.links.items()}
    usable = {(base, steps): flag for (base, steps), flag in found.items() if steps is not None}
    return usable, storage.is_loose or len(usable) < len(storage.links)


@dataclass
class Describer:
    """Describes values at the end of a region, with that region's facts in force."""

    tracer: Tracer
    region: Region
    existing: Container[int]  # the ids of the objects from before it
    _open: set[int] = field(default_factory=set)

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
        is_shared = not isinstance(x, tuple) and self.is_from_before(x)
        return Tree(found[0], children, (x,) * is_shared)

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
        is_read_only = any(isinstance(step, Broadcast) for step in x.steps)
        return Copied(
            x.dtype,
            tuple(map(self.integer, x.sizes)),
            x.layout.order,
            frozenset(each for each in aliases if each.root not in ended),
            kept,
            is_loose or len(kept) < len(links),
            is_read_only or (isinstance(storage, Chosen) and storage.is_fragile),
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


class Widening:
    """One pass over two forms. Where both differ in the same way twice, that is one hole."""

    def __init__(self, tracer: Tracer, is_loop: bool = False, keeps_sizes: bool = False) -> None:
        self.tracer, self.is_loop, self.keeps_sizes = tracer, is_loop, keeps_sizes
        self.shapes = tracer.recorder.shapes
        self.outside = Describer(tracer, Region(), _Everything())
        self.holes: dict[Any, Hole] = {}
        self._has_blank = False

    def of(self, a: Form, b: Form) -> Form:
        if NOTHING in (a, b):
            a = b = b if a == NOTHING else a
            if not isinstance(a, Same):
                return self._with_blank(a)
        if isinstance(a, Clash) or isinstance(b, Clash):
            return a if isinstance(a, Clash) else b
        if isinstance(a, Optional) or isinstance(b, Optional):
            a, b = (x if isinstance(x, Optional) else Optional(x, 1) for x in (a, b))
            form = self.of(a.form, b.form)
            return form if isinstance(form, Clash) else Optional(form, self.integer(a.flag, b.flag))
        if isinstance(a, Same) and a == b:
            return a
        a, b = (self.outside.expanded(x.value) if isinstance(x, Same) else x for x in (a, b))
        found: Form | None = None
        match a, b:
            case Integer(), Integer():
                found = Integer(self.integer(a.value, b.value))
            case Tree(), Tree() if a.cls is b.cls and a.children.keys() == b.children.keys():
                found = self._tree(a, b)
            case Viewed() | Copied(), Viewed() | Copied():
                found = self._view(a, b) or self._array(self.as_copy(a), self.as_copy(b))
            case _:
                found = self._number(a, b)
        return found or Clash(self.show(a), self.show(b))

    def _with_blank(self, form: Form) -> Form:
        """The other side hands over a blank, which cannot have a size that is negative there."""
        before, self._has_blank = self._has_blank, True
        form = self.of(form, form)
        self._has_blank = before
        return form

    def integer(self, a: Int, b: Int) -> Int:
        if a == b and not isinstance(a, Hole):
            return a
        (low, high), (new_low, new_high) = (
            (x.low, x.high) if isinstance(x, Hole) else self.shapes.range_of(x) for x in (a, b)
        )
        if self.is_loop:  # in large steps, so that the search for a fixed point is short
            new_low = low if new_low >= low else 0 if new_low >= 0 else LEAST
            new_high = high if new_high <= high else next(n for n in (3, GREATEST) if n >= new_high)
        hole = Hole(len(self.holes), min(low, new_low), max(high, new_high))
        return self.holes.setdefault((a, b), hole)

    def size(self, a: Int, b: Int) -> Int:
        """Sizes of an array that were equal in the traced call are guarded to stay so."""
        if self._has_blank and not isinstance(a, Hole):
            a = a if self.shapes.proves(Relation(a, ">=", 0)) else Hole(a, 0, MAX_SIZE)
        if not isinstance(a, Hole) and not isinstance(b, Hole) and a != b:
            if self.shapes.proves(equal := Relation(a, "==", b)) or (
                equal.held and self.shapes.decide(equal)
            ):
                return min(a, b, key=lambda size: len(terms(size))) if not self.is_loop else a
        if isinstance(found := self.integer(a, b), Hole):
            found = replace(found, low=max(found.low, 0), high=min(found.high, MAX_SIZE))
        return found

    def _tree(self, a: Tree, b: Tree) -> Form:
        children = {key: self.of(child, b.children[key]) for key, child in a.children.items()}
        for key, child in children.items():
            if isinstance(child, Clash):
                is_item = issubclass(a.cls, dict | list | tuple)
                return replace(child, path=(f"[{key!r}]" if is_item else f".{key}") + child.path)
        return Tree(a.cls, children, a.originals + b.originals)

    def _view(self, a: Form, b: Form) -> Form | None:
        if not (isinstance(a, Viewed) and isinstance(b, Viewed) and a.storage is b.storage):
            return None
        if map_ints(a.steps, lambda _: 0) != map_ints(b.steps, lambda _: 0):
            return None
        for mine, theirs in zip(zip(a.steps, a.steps[1:]), zip(b.steps, b.steps[1:])):
            if (mine[0].shape, mine[1].shape) != (theirs[0].shape, theirs[1].shape):
                if not (
                    _keeps_axes(*mine) and _keeps_axes(*theirs) and _ones(mine) == _ones(theirs)
                ):
                    return None
        pairs = list(zip(step_ints(a.steps), step_ints(b.steps)))
        if self.keeps_sizes and any(map(_plainly_differ, a.steps[-1].shape, b.steps[-1].shape)):
            return None
        widened = iter([self.integer(*pair) for pair in pairs])
        return Viewed(a.storage, map_ints(a.steps, lambda _: next(widened)))

    def as_copy(self, form: Viewed | Copied) -> Copied:
        if isinstance(form, Copied):
            return form
        storage, steps = form.storage, form.steps
        if not any(isinstance(n, Hole) for n in step_ints(steps)):
            return self.outside.copied(Traced(self.tracer.recorder, storage).through(*steps))
        whole = self.outside.copied(Traced(self.tracer.recorder, storage))
        return replace(
            whole,
            shape=steps[-1].shape,
            order=tuple(range(len(steps[-1].shape))),
            links={},
            is_loose=whole.is_loose or bool(whole.links),
            is_fragile=whole.is_fragile or any(isinstance(step, Broadcast) for step in steps),
        )

    def _array(self, a: Copied, b: Copied) -> Form | None:
        if a.dtype != b.dtype or len(a.shape) != len(b.shape):
            return None
        if self.keeps_sizes and any(map(_plainly_differ, a.shape, b.shape)):
            return None
        links = {k: self.integer(a.links.get(k, 0), b.links.get(k, 0)) for k in a.links | b.links}
        return Copied(
            a.dtype,
            tuple(map(self.size, a.shape, b.shape)),
            a.order,
            a.aliases | b.aliases,
            links,
            a.is_loose or b.is_loose,
            a.is_fragile or b.is_fragile,
        )

    def _number(self, a: Form, b: Form) -> Form | None:
        """A Python scalar takes the NumPy scalar's dtype, and a 0-d array counts as a scalar."""
        first, second = map(self._as_scalar, (a, b))
        if not (first and second):
            return None
        if first.kind is not Kind.PYTHON:
            first, second = second, first
        if first.kind is not Kind.PYTHON:
            return first if first.dtype == second.dtype else None
        if second.kind is Kind.PYTHON:
            dtype = np.result_type(first.dtype, second.dtype)
            if dtype != INT64:
                return Number(dtype, Kind.PYTHON)
            ints = (
                x.value if isinstance(x, Integer) else Hole((id(self), id(x)), 0, 1) for x in (a, b)
            )
            return Integer(self.integer(*ints))
        dtype = np.result_type(first.dtype.type(0).item(), second.dtype)
        if first.constant is not None and dtype.kind in "iu":
            if not np.iinfo(dtype).min <= first.constant <= np.iinfo(dtype).max:
                return None
        return Number(dtype, Kind.SCALAR)

    def _as_scalar(self, form: Form) -> Number | None:
        if isinstance(form, Integer):
            return Number(INT64, Kind.PYTHON, form.value if isinstance(form.value, int) else None)
        if isinstance(form, Viewed | Copied) and not (array := self.as_copy(form)).shape:
            return Number(array.dtype, Kind.SCALAR)
        return form if isinstance(form, Number) else None

    def show(self, form: Form) -> str:
        """The type, in the user's words."""
        match self.outside.expanded(form.value) if isinstance(form, Same) else form:
            case Viewed() | Copied() as array:
                copy = self.as_copy(array)
                sizes = ", ".join("?" if isinstance(n, Hole) else str(n) for n in copy.shape)
                return f"{copy.dtype}[{sizes}]"
            case Integer():
                return "a Python int"
            case Number(dtype, kind):
                return (
                    f"a Python {type(dtype.type(0).item()).__name__}"
                    if kind is Kind.PYTHON
                    else f"a {dtype} scalar"
                )
            case Tree(cls, children):
                is_listed = issubclass(cls, list | tuple)
                return f"a {cls.__name__} of " + (
                    f"{len(children)}" if is_listed else str(list(children))
                )
            case Same(value) if value is None or type(value) in (str, int):
                return repr(value)
            case Same(value):
                return f"a {self.tracer.type_of(value).__name__}"
        return "nothing"


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


def _plainly_differ(a: Int, b: Int) -> bool:
    return (
        not isinstance(a, Hole)
        and not isinstance(b, Hole)
        and is_backed(a, b)
        and hint(a) != hint(b)
    )


def _keeps_axes(before: Step, step: Step) -> bool:
    """False for a reshape that does more than add and drop axes of size 1."""
    longer = ([n for n in each.shape if n != 1] for each in (before, step))
    return not isinstance(step, Reshape) or next(longer) == next(longer)


def _ones(steps: tuple[Step, Step]) -> list[bool]:
    return [n == 1 for step in steps for n in step.shape]
