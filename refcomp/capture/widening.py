"""The least form that covers two others: what a variable is after a branch, or in any turn."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.forms import (
    NOTHING,
    Clash,
    Copied,
    Describer,
    Form,
    Hole,
    Int,
    Integer,
    Number,
    Optional,
    Same,
    Tree,
    Viewed,
    map_ints,
    step_ints,
)
from refcomp.ir.steps import Reshape, Step, is_invertible
from refcomp.ir.types import INT64, Kind
from refcomp.numpy_api.recorder import Region
from refcomp.numpy_api.traced import Traced
from refcomp.shapes.affine import GREATEST, LEAST, hint, is_backed, terms
from refcomp.shapes.environment import MAX_SIZE, Relation

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


class Widening:
    """One pass over two forms. Where both differ in the same way twice, that is one hole."""

    def __init__(
        self,
        tracer: Tracer,
        is_loop: bool = False,
        keeps_sizes: bool = False,
        inner: Container[Any] = (),
    ) -> None:
        self.inner = inner  # what the blocks define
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
            case Tree(), Tree() if a.cls is b.cls and list(a.children) == list(b.children):
                found = self._tree(a, b)
            case Viewed() | Copied(), Viewed() | Copied():
                found = self._view(a, b) or self._array(self.as_copy(a), self.as_copy(b))
            case _:
                found = self._number(a, b)
        first, second = ("", "") if found else (self.show(a), self.show(b))
        return found or Clash(first, "another one" if first == second else second)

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
            has_sure_layout=False,
            is_loose=whole.is_loose or bool(whole.links),
            is_fragile=whole.is_fragile or not is_invertible(steps),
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
            frozenset(x for x in a.aliases | b.aliases if x.root not in self.inner),
            links,
            a.is_loose or b.is_loose,
            a.is_fragile or b.is_fragile,
            a.has_sure_layout and b.has_sure_layout and a.order == b.order,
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
