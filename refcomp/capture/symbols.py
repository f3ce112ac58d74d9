"""Makes symbols of the sizes, strides and ints that are read from outside, and guards them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from refcomp.capture.sources import ARGS, KWARGS, Source, Stage
from refcomp.capture.strategy import Strategy
from refcomp.ir.layout import Layout
from refcomp.shapes.affine import (
    Affine,
    Atom,
    Remainder,
    Shape,
    Size,
    Variable,
    as_python,
    coefficient_of,
    hint,
    is_static,
    lone_atom,
    product,
    substitute,
    variables,
)
from refcomp.shapes.environment import MAX_SIZE, Relation

if TYPE_CHECKING:
    from refcomp.capture.outside import Outside


class Symbols:
    def __init__(self, outside: Outside, strategy: Strategy) -> None:
        self.sources: dict[Variable, Source] = {}
        self.seen: dict[str, int] = {}  # for the history
        self.axes: dict[Variable, str] = {}  # the variables that are sizes of arrays
        self._outside, self._strategy = outside, strategy
        self._shapes = outside.tracer.recorder.shapes
        self._shapes.on_guard = self.guard

    def is_symbolic(self, origin: Source, value: int) -> bool:
        """Whether this number has changed, or is to be treated as if it had."""
        self.seen[str(origin)] = value
        if self._strategy.dynamic and is_in_arguments(origin):
            return True
        return self._strategy.history.has_changed(str(origin), value)

    def new(self, source: Source, value: int, low: Size, high: Size) -> Affine:
        variable = self._shapes.new_backed(str(source), value, low, high)
        self.sources[variable] = source
        return Affine.of(variable)

    def source(self, code: str, *sizes: Size) -> Source:
        """`code` with the sizes in its `{}`s, computed from the arguments."""
        used = sorted(variables(*sizes), key=lambda variable: variable.serial)
        if code == "{}" and lone_atom(sizes[0]) in used:
            return self.sources[used[0]]
        fields: dict[Atom, str] = {variable: f"{{{k}}}" for k, variable in enumerate(used)}
        text = code.format(*(as_python(size, fields.__getitem__) for size in sizes))
        return self._outside.source(text, *(self.sources[variable] for variable in used))

    def guard(self, relation: Relation, stage: Stage = Stage.CONDITION) -> None:
        condition = self.source(f"{{}} {relation.sign} {{}}", relation.left, relation.right)
        self._outside.require(condition, stage)

    def layout(self, array: Any, source: Source) -> Layout:
        """Where the array's elements lie, with guards for all that is not a symbol."""
        outside = self._outside
        plain = Layout(array.shape, tuple(stride // array.itemsize for stride in array.strides))
        shape, strides = (outside.attribute(source, name) for name in ("shape", "strides"))
        axes = [outside.source("{}[{}]", shape, k) for k in range(array.ndim)]
        varies = [self.is_symbolic(axis, n) and n > 1 for axis, n in zip(axes, array.shape)]
        long = [k for k in reversed(plain.order) if array.shape[k] > 1 and array.size]
        steps = {k: outside.source("{}[{}]", strides, k) for k in long}  # the fastest first
        spreads = {k for k, step in steps.items() if self.is_symbolic(step, array.strides[k])}
        moving = [k for k in long if array.strides[k]]
        solid = Layout(
            tuple(array.shape[k] for k in moving), tuple(plain.strides[k] for k in moving)
        )
        is_changing = any(varies) or (spreads and not plain.is_dense(plain.order))
        if self._strategy.dynamic is False or not is_changing or solid.may_overlap_itself:
            outside.guard("{} == {}", shape, array.shape, stage=Stage.SHAPE)
            outside.guard("{} == {}", strides, array.strides, stage=Stage.SHAPE)
            return plain
        outside.guard("{}.ndim == {}", source, array.ndim)
        sizes = tuple(self._size(axis, n, v) for axis, n, v in zip(axes, array.shape, varies))
        if len(moving) < sum(n > 1 for n in array.shape):  # so memory does not limit its sizes
            for size in (x for x in (*sizes, product(sizes)) if not is_static(x)):
                self.guard(Relation(size, "<=", MAX_SIZE), Stage.RANGE)
        self._shapes.assume(Relation(product(sizes), "<=", MAX_SIZE), everywhere=True)
        return Layout(sizes, self._strides(array, sizes, steps, spreads))

    def _strides(
        self, array: Any, sizes: Shape, steps: dict[int, Source], spreads: set[int]
    ) -> Shape:
        """A stride that leaves no gap follows from the sizes. Any other may be a symbol."""
        found = list(Layout.dense(sizes).strides)
        gapless: Size = 1
        reach: Size = 1  # of the faster axes: a stride is no less
        for k, step in steps.items():
            unit = array.itemsize if array.strides[k] >= 0 else -array.itemsize
            value = array.strides[k] // unit
            is_gapless = value == hint(gapless)
            stride = gapless if is_gapless else value
            if value and not is_gapless and (k in spreads or not is_static(reach)):
                least = 2 if reach == 1 else reach  # a stride of 1 deserves code of its own
                stride = self.new(
                    self._outside.source("({} // {})", step, unit), value, least, MAX_SIZE
                )
                self.guard(Relation(stride, ">=", least), Stage.STRIDE)
            else:
                self._outside.guard("{} == {}", step, self._part(stride * unit), stage=Stage.STRIDE)
            found[k] = stride if unit > 0 else -stride
            if value:
                gapless, reach = stride * sizes[k], reach + (sizes[k] - 1) * stride
        return tuple(found)

    def _part(self, size: Size) -> Source | int:
        return size if isinstance(size, int) else self.source("{}", size)

    def _size(self, axis: Source, value: int, varies: bool) -> Size:
        origin, strategy = str(axis), self._strategy
        if (known := self._known_size(origin, value) if varies else value) is not None:
            sides = (self._part(known), axis) if lone_atom(known) else (axis, self._part(known))
            stage = Stage.SHAPE if is_static(known) else Stage.EQUALITY
            self._outside.guard("{} == {}", *sides, stage=stage)
            return known
        factor = strategy.multiples.get(origin, 1)
        self._outside.guard("{} >= 2", axis, stage=Stage.RANGE)
        if factor > 1 and value % factor == 0:
            self._outside.guard("{} % {} == 0", axis, factor, stage=Stage.RANGE)
            whole = self._outside.source("({} // {})", axis, factor)
            return self.new(whole, value // factor, 1, MAX_SIZE // factor) * factor
        size = self.new(axis, value, 2, MAX_SIZE)
        self.axes[self._shapes.backed[-1]] = origin
        return size

    def _known_size(self, origin: str, value: int) -> Size | None:
        """From an earlier trace's guards, or from a size that has always been the same."""
        if origin in self._strategy.derived:
            ours = {name: Affine.of(variable) for variable, name in self.axes.items()}
            size = substitute(
                self._strategy.derived[origin], lambda v: ours.get(getattr(v, "origin", ""))
            )
            if variables(size) <= self.axes.keys() and hint(size) == value:
                return size
        for variable, other in self.axes.items():
            if variable.hint == value and self._strategy.history.were_equal(origin, other):
                return Affine.of(variable)
        return None

    def learn(self) -> bool:
        """Put in the strategy what the guards say of the sizes. True if any of that is new.

        A size that must be 768, or must match another, is better not a symbol of its own.
        """
        strategy = self._strategy
        before = len(strategy.derived) + len(strategy.multiples)
        for relation in (each for each in self._shapes.guarded if each.sign == "=="):
            gap = relation.left - relation.right
            if not (used := variables(gap)) <= self.axes.keys():
                continue
            last = max(used, key=lambda variable: variable.serial)
            atom, slope = lone_atom(gap), coefficient_of(gap, last)
            rest = gap - slope * Affine.of(last)
            if isinstance(atom, Remainder) and lone_atom(atom.dividend) is last:
                if isinstance(atom.divisor, int):
                    strategy.multiples.setdefault(last.origin, atom.divisor)
            elif is_static(slope) and last not in variables(rest):
                if isinstance(rest, int) or slope in (1, -1):
                    size = last.hint if isinstance(rest, int) else rest * -slope
                    strategy.derived.setdefault(last.origin, size or 0)
        return len(strategy.derived) + len(strategy.multiples) > before


def is_in_arguments(source: Source) -> bool:
    """Globals and closures hold weights and settings, which are specialised until they change."""
    return source.path[-1] in (ARGS, KWARGS)
