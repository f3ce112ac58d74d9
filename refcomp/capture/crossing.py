"""Takes values across the edge of a block: apart into graph values, and together again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from refcomp.capture.chosen import Chosen, links_of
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
    map_ints,
    padded,
    step_ints,
)
from refcomp.capture.objects import ANYTHING, MISSING, Perhaps, Refusal
from refcomp.capture.parts import children_of, rebuilt
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Value
from refcomp.ir.layout import Layout
from refcomp.ir.terms import retyped
from refcomp.ir.types import INT64, Kind, Type
from refcomp.numpy_api.traced import Storage, Traced, integer, may_be_same
from refcomp.shapes.affine import Affine, Size

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

Forms: TypeAlias = dict[Any, Form]  # by slot
Path: TypeAlias = tuple[Any, ...]  # a slot, and the keys from there to a leaf
Refuse: TypeAlias = Callable[[Any, Clash], RefcompError]


def _leaves(form: Form, path: Path) -> Iterator[tuple[Path, Form]]:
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
        self.carried = {path: form for path, form in leaves if isinstance(form, Number | Copied)}
        self.holes: dict[Any, Hole] = {}
        for hole in (n for _, form in leaves for n in _ints(form) if isinstance(n, Hole)):
            other = self.holes.get(hole.key, hole)  # as a size, it is known not to be negative
            low, high = max(hole.low, other.low), min(hole.high, other.high)
            self.holes[hole.key] = Hole(hole.key, low, high)
        # The pairs of arrays, each by its path, that may be the same memory.
        self.mates = set() if mates is None else mates
        self._sizes: dict[Any, Size] = {}  # what fills each hole
        self._given: dict[Path, Traced] = {}
        self._are_one: dict[tuple[Path, Path], bool] = {}  # in all that has been flattened
        self._certain: dict[Any, Size] = {}
        self._aliases: dict[Path, set[Storage]] = {}

    def _sized(self, n: Int) -> Size:
        return self._sizes.get(n.key, 0) if isinstance(n, Hole) else n

    def flatten(self, values: dict[Any, Any]) -> list[Value]:
        """Records what it takes to hand these over. ANYTHING is handed over as a blank."""
        self._sizes, self._given = {}, {}
        for slot, form in self.forms.items():
            self._take(form, values[slot], (slot,))
        arrays = [(path, x) for path, x in self._given.items() if x.kind is Kind.ARRAY]
        for (p, a), (q, b) in itertools.combinations(arrays, 2):
            if a.storage is b.storage or a.storage in b.storage.aliases:
                self.mates.add((p, q))
            self._are_one[p, q] = a is b and self._are_one.get((p, q), True)
        for p, q in itertools.combinations(self.carried, 2):  # the first is the one that is kept
            if q in self._given and (p not in self._given or self._given[q].kind is not Kind.ARRAY):
                self._are_one[p, q] = False
        numbers = [self.recorder.size_term(self._sized(hole)).value for hole in self.holes.values()]
        return [*numbers, *itertools.starmap(self._handed_over, self.carried.items())]

    def _take(self, form: Form, x: Any, path: Path) -> None:
        if x is ANYTHING or isinstance(form, Same | Clash):
            return
        sizes: list[Size] = []
        if isinstance(form, Optional):
            sizes = [x.flag if isinstance(x, Perhaps) else int(x is not MISSING)]
            self._take(
                form.form, x.value if isinstance(x, Perhaps) else x if sizes[0] else ANYTHING, path
            )
        elif isinstance(form, Tree):
            found = children_of(self.tracer, x)
            for key, child in found[1].items() if found else ():
                self._take(form.children[key], child, (*path, key))
        elif (traced := as_number(self.tracer, x)) is not None:
            if isinstance(form, Integer):
                sizes = [traced.as_size()]
            elif isinstance(form, Viewed):
                sizes = step_ints(padded(traced))
            else:
                self._given[path] = traced
            if isinstance(form, Copied):
                sizes = [*traced.sizes, *(links_of(traced)[0].get(k, 0) for k in form.links)]
        self._sizes.update({n.key: m for n, m in zip(_ints(form), sizes) if isinstance(n, Hole)})

    def _handed_over(self, path: Path, form: Number | Copied) -> Value:
        x = self._given.get(path)
        if isinstance(form, Number):
            blank = ops.Constant.of(0, form.dtype)
            return self.recorder.add(blank) if x is None else x.converted(form.dtype).value
        if x is None:
            return self.recorder.add(ops.Empty(form.dtype, tuple(map(self._sized, form.shape))))
        sizes = [m if isinstance(n, Hole) else n for m, n in zip(x.sizes, form.shape)]
        return retyped(x.term, sizes).value

    def narrow_to(self, last: Crossing) -> None:
        """The values are sure to be those that `last` has just flattened."""
        for mine, theirs in zip(self.holes, last.holes):
            if isinstance(size := last._sizes.get(theirs), int):
                self._certain[mine] = size
        for path, x in last._given.items():
            if x.kind is Kind.ARRAY:
                self._aliases[path] = {x.storage, *x.storage.aliases}

    def instantiate(
        self, refuse: Refuse, ends: Crossing | None = None
    ) -> tuple[list[Value], Callable[[], dict[Any, Any]]]:
        """New graph values, and what makes the stand-ins of them once they have been defined.

        `ends` has flattened all the values that can arrive.
        """
        recorder, values = self.recorder, []
        for key, hole in self.holes.items():
            variable = recorder.shapes.new_unbacked(hole.low, hole.high)
            values.append(Value(Type(INT64, (), Kind.PYTHON), variable=variable))
            self._sizes[key] = Affine.of(variable)
        storages = {path: self._storage(path, form) for path, form in self.carried.items()}

        def finish() -> dict[Any, Any]:
            for path, form in self.carried.items():
                if isinstance(form, Copied):
                    aliases = form.aliases & self._aliases.get(path, form.aliases)
                    may_be_same(recorder, storages[path], set(aliases))
            for p, q in self.mates:
                if p in storages and q in storages:
                    may_be_same(recorder, storages[p], {storages[q]})
            made = {path: Traced(recorder, storage) for path, storage in storages.items()}
            for (p, q), is_one in ends._are_one.items() if ends else ():
                if is_one and self.carried[p] == self.carried[q]:
                    made[q] = made[p]
            forms = self.forms.items()
            return {slot: self._made(form, (slot,), made, refuse) for slot, form in forms}

        return [*values, *(storage.root for storage in storages.values())], finish

    def _known(self, n: Int) -> Size:
        return self._certain.get(n.key, self._sized(n)) if isinstance(n, Hole) else n

    def _storage(self, path: Path, form: Number | Copied) -> Storage:
        name = path[0][1] if len(path) == 1 else path[-1]
        name = name.strip("<>") if isinstance(name, str) else ""
        if isinstance(form, Number):
            storage = Storage(Value(Type(form.dtype, (), form.kind), name), Layout((), ()))
        else:
            layout = Layout.dense(tuple(map(self._sized, form.shape)), form.order)
            storage = Chosen(
                Value(Type(form.dtype, layout.shape), name),
                layout,
                links={
                    link: known for link, flag in form.links.items() if (known := self._known(flag))
                },
                is_loose=form.is_loose,
                is_fragile=form.is_fragile,
                has_sure_layout=form.has_sure_layout,
            )
        self.recorder.adopt(storage.root, storage.layout)
        return storage

    def _made(self, form: Form, path: Path, made: dict[Path, Traced], refuse: Refuse) -> Any:
        match form:
            case Same(value):
                return value
            case Clash():
                return Refusal(form.error or refuse(path[0], form))
            case Integer(n):
                return integer(self.recorder, self._known(n))
            case Optional(inner, flag):
                value, known = self._made(inner, path, made, refuse), self._known(flag)
                return MISSING if known == 0 else value if known == 1 else Perhaps(value, known)
            case Viewed(storage, steps):
                return Traced(self.recorder, storage).through(*map_ints(steps, self._sized))
            case Tree(cls, children, originals):
                parts = {k: self._made(x, (*path, k), made, refuse) for k, x in children.items()}
                tree = rebuilt(self.tracer, cls, parts)
                self.tracer.containers.freeze(*originals, *[tree] * bool(originals))
                return tree
        return made[path]
