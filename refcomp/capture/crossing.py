"""Takes values across the edge of a branch or a loop: apart into graph values, and together again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from refcomp.capture.chosen import Chosen
from refcomp.capture.forms import (
    Clash,
    Copied,
    Form,
    Hole,
    Int,
    Integer,
    Number,
    Optional,
    Same,
    Tree,
    Viewed,
    as_number,
    children_of,
    links_of,
    map_ints,
    padded,
    rebuilt,
    step_ints,
)
from refcomp.capture.objects import ANYTHING, MISSING, Perhaps, Refusal
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Value
from refcomp.ir.layout import Layout
from refcomp.ir.types import INT64, Kind, Type
from refcomp.numpy_api.broadcasting import retyped
from refcomp.numpy_api.traced import Storage, Traced, integer
from refcomp.numpy_api.views import may_be_same
from refcomp.shapes.affine import Affine, Size

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

Forms = dict[Any, Form]  # by slot


def _leaves(form: Form, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Form]]:
    yield path, form
    if isinstance(form, Optional):
        yield from _leaves(form.form, path)
    elif isinstance(form, Tree):
        for key, child in form.children.items():
            yield from _leaves(child, (*path, key))


def _ints(form: Form) -> list[Int]:
    match form:
        case Integer(value) | Optional(_, value):
            return [value]
        case Viewed(_, steps):
            return step_ints(steps)
        case Copied():
            return [*form.shape, *form.links.values()]
    return []


class Crossing:
    """The graph values are an int64 for each hole, and then the numbers and the arrays."""

    def __init__(self, tracer: Tracer, forms: Forms, mates: set[Any] | None = None) -> None:
        self.tracer, self.recorder, self.forms = tracer, tracer.recorder, forms
        leaves = [leaf for slot, form in forms.items() for leaf in _leaves(form, (slot,))]
        self.holes: dict[Any, Hole] = {}
        for hole in (n for _, form in leaves for n in _ints(form) if isinstance(n, Hole)):
            other = self.holes.get(hole.key, hole)  # as a size, it is known not to be negative
            self.holes[hole.key] = Hole(
                hole.key, max(hole.low, other.low), min(hole.high, other.high)
            )
        # The pairs of arrays, each by its path, that may be the same memory.
        self.mates = set() if mates is None else mates

    def flatten(self, values: dict[Any, Any]) -> list[Value]:
        """Records what it takes to hand these over. ANYTHING is handed over as a blank."""
        recorder = self.recorder
        filled: dict[Any, Size] = {}
        parts: list[Callable[[], Value]] = []
        storages: dict[Any, Storage] = {}

        def fill(ints: list[Int], sizes: list[Size]) -> None:
            filled.update({n.key: size for n, size in zip(ints, sizes) if isinstance(n, Hole)})

        def sized(n: Int) -> Size:
            return filled.get(n.key, 0) if isinstance(n, Hole) else n

        def visit(form: Form, x: Any, path: tuple[Any, ...]) -> None:
            traced = None if x is ANYTHING else as_number(self.tracer, x)
            match form:
                case Optional(inner, flag):
                    is_bound = x is not MISSING and x is not ANYTHING
                    fill(
                        [flag],
                        [x.flag if isinstance(x, Perhaps) else int(is_bound)] * (x is not ANYTHING),
                    )
                    visit(
                        inner,
                        x.value if isinstance(x, Perhaps) else x if is_bound else ANYTHING,
                        path,
                    )
                case Tree(_, children):
                    found = None if x is ANYTHING else children_of(self.tracer, x)
                    for key, child in children.items():
                        visit(child, found[1][key] if found else ANYTHING, (*path, key))
                case Integer(value) if traced is not None:
                    fill([value], [traced.as_size()])
                case Viewed(_, steps) if traced is not None:
                    fill(step_ints(steps), step_ints(padded(traced)))
                case Number(dtype):
                    term = (
                        recorder.emit(ops.Constant.of(0, dtype))
                        if traced is None
                        else traced.converted(dtype)
                    )
                    parts.append(lambda: term.value)
                case Copied(dtype, shape) if traced is None:
                    parts.append(lambda: recorder.add(ops.Empty(dtype, tuple(map(sized, shape)))))
                case Copied(_, shape) if traced is not None:
                    links = links_of(traced)[0]
                    fill(_ints(form), [*traced.sizes, *(links.get(k, 0) for k in form.links)])
                    storages[path], whole = traced.storage, traced.term
                    sizes = [m if isinstance(n, Hole) else n for m, n in zip(traced.sizes, shape)]
                    parts.append(lambda: retyped(whole, sizes).value)

        for slot, form in self.forms.items():
            visit(form, values[slot], (slot,))
        for (p, a), (q, b) in itertools.combinations(storages.items(), 2):
            if a is b or a in b.aliases:
                self.mates.add((p, q))
        numbers = [recorder.size_term(sized(hole)).value for hole in self.holes.values()]
        return [*numbers, *(part() for part in parts)]

    def instantiate(
        self, refuse: Callable[[Any, Clash], RefcompError]
    ) -> tuple[list[Value], Callable[[], dict[Any, Any]]]:
        """New graph values, and what makes the stand-ins of them once they have been defined."""
        recorder = self.recorder
        values = [
            Value(
                Type(INT64, (), Kind.PYTHON), variable=recorder.shapes.new_unbacked(h.low, h.high)
            )
            for h in self.holes.values()
        ]
        variables = {key: Affine.of(x.variable) for key, x in zip(self.holes, values) if x.variable}
        storages: dict[Any, tuple[Storage, Copied]] = {}

        def sized(n: Int) -> Size:
            return variables[n.key] if isinstance(n, Hole) else n

        def prepare(form: Form, path: tuple[Any, ...]) -> Callable[[], Any]:
            match form:
                case Same(value):
                    return lambda: value
                case Clash():
                    return lambda: Refusal(form.error or refuse(path[0], form))
                case Integer(n):
                    return lambda: integer(recorder, sized(n))
                case Optional(inner, flag):
                    make = prepare(inner, path)
                    return lambda: (
                        MISSING
                        if flag == 0
                        else make()
                        if flag == 1
                        else Perhaps(make(), sized(flag))
                    )
                case Tree(cls, children, originals):
                    makers = {key: prepare(child, (*path, key)) for key, child in children.items()}
                    return lambda: self._tree(
                        cls, {k: make() for k, make in makers.items()}, originals
                    )
                case Viewed(storage, steps):
                    return lambda: Traced(recorder, storage).through(*map_ints(steps, sized))
                case Number(dtype, kind):
                    storage = Storage(Value(Type(dtype, (), kind)), Layout((), ()))
                case Copied(dtype, shape, order):
                    layout = Layout.dense(tuple(map(sized, shape)), order)
                    storage = Chosen(
                        Value(Type(dtype, layout.shape)),
                        layout,
                        links={link: sized(flag) for link, flag in form.links.items()},
                        is_loose=form.is_loose,
                        is_fragile=form.is_fragile,
                    )
                    storages[path] = (storage, form)
            values.append(recorder.adopt(storage.root, storage.layout))
            if isinstance(name := (path[0][1] if len(path) == 1 else path[-1]), str):
                storage.root.name = name.strip("<>")
            return lambda: Traced(recorder, storage)

        makers = {slot: prepare(form, (slot,)) for slot, form in self.forms.items()}

        def finish() -> dict[Any, Any]:
            for storage, form in storages.values():
                may_be_same(recorder, storage, set(form.aliases))
            for p, q in self.mates:
                if p in storages and q in storages:
                    may_be_same(recorder, storages[p][0], {storages[q][0]})
            return {slot: make() for slot, make in makers.items()}

        return values, finish

    def _tree(self, cls: type, children: dict[Any, Any], originals: tuple[Any, ...]) -> Any:
        tree = rebuilt(self.tracer, cls, children)
        if originals:
            self.tracer.containers.freeze(tree, *originals)
        return tree
