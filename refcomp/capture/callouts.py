"""Records the calls that are left to Python at run time: custom ops, prints and draws."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refcomp import trees
from refcomp.capture.callee import Python
from refcomp.capture.chosen import Chosen
from refcomp.capture.collectives import with_wholes
from refcomp.capture.patterns import filled, filled_for, of_stand_ins, pattern_of, slots
from refcomp.capture.strategy import Retrace
from refcomp.custom import ArraySpec, Definition, UnknownSize
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Value
from refcomp.ir.layout import Layout
from refcomp.ir.ops.calls import Callee, Order, Slot, Unknown
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, INT64, Kind, Type
from refcomp.numpy_api.complex_parts import Part
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import StaleCopy, Traced, integer, new, require_supported, size_of
from refcomp.shapes.affine import GREATEST, Affine, Size, Variable

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


@contextlib.contextmanager
def blaming(rule: str, name: str) -> Iterator[None]:
    """An exception in a rule is none that the plain function would raise."""
    try:
        yield
    except (RefcompError, Retrace):
        raise
    except Exception as error:
        raise RefcompError(
            f"The {rule} rule of the op {name} raised {error!r}.", "Correct the rule."
        ) from error


def call_python(
    tracer: Tracer,
    definition: Definition,
    args: Sequence[Any],
    flags: Sequence[bool] = (),
    unseen: Sequence[Traced] = (),
) -> Any:
    """`flags` say which of the arguments it writes to. `unseen` are for its rules."""
    given: list[Traced] = []
    patterns = tuple(
        of_stand_ins(tracer, definition.name, with_wholes(tracer, x), given) for x in args
    )
    changed = (slot for x, flag in zip(patterns, flags) if flag for slot in slots(x))
    written = {slot.number for slot in changed if slot.kind is Kind.ARRAY}
    with blaming("shape", definition.name):
        declared = None
        if definition.shape:
            specs = [x if x.kind is Kind.PYTHON else spec_of(x) for x in given]
            declared = definition.shape(*(filled(x, specs) for x in patterns))
        outputs = Outputs(tracer.recorder, definition.name, declared)
    callee = Python(definition, patterns, outputs.pattern, [x.term.value for x in unseen])
    results = record(tracer.recorder, callee, [*given, *unseen], written, outputs)
    return filled_for(tracer, outputs.pattern, results)


def spec_of(x: Traced) -> ArraySpec:
    return ArraySpec([integer(x.recorder, size) for size in x.sizes], x.dtype)


class Outputs:
    """What a shape rule has declared."""

    def __init__(self, recorder: Recorder, name: str, declared: Any) -> None:
        self._recorder, self._name = recorder, name
        self._numbers: dict[UnknownSize, int] = {}
        self.variables: list[Variable] = []
        self.specs: list[tuple[Any, tuple[Size | Unknown, ...]]] = []
        self.pattern = pattern_of(declared, trees.opened, self._slot, lambda static: static)

    def _slot(self, spec: Any) -> Slot:
        if not isinstance(spec, ArraySpec):
            raise RefcompError(
                f"The shape rule of the op {self._name} gives a {type(spec).__name__}.",
                "Return an rc.ArraySpec, a tree of those, or None.",
            )
        self.specs.append((require_supported(spec.dtype), tuple(map(self._size, spec.shape))))
        return Slot(len(self.specs) - 1, Kind.ARRAY if spec.shape else Kind.SCALAR)

    def _size(self, size: Any) -> Size | Unknown:
        if not isinstance(size, UnknownSize):
            if isinstance(known := size_of(size), int) and known < 0:
                raise ValueError("negative dimensions are not allowed")
            return known
        if size not in self._numbers:
            self._recorder.require_dynamic()
            low, high = size_of(size.min), GREATEST if size.max is None else size_of(size.max)
            if isinstance(low, int) and low < 0:
                raise ValueError("the least of an unknown size is negative")
            self._numbers[size] = len(self.variables)
            self.variables.append(self._recorder.shapes.new_unbacked(low, high))
        return Unknown(self._numbers[size])

    def values(self) -> list[Value]:
        def size(n: Size | Unknown) -> Size:
            return Affine.of(self.variables[n.number]) if isinstance(n, Unknown) else n

        sizes = [Value(Type(INT64, (), Kind.PYTHON), variable=each) for each in self.variables]
        arrays = [Value(Type(dtype, tuple(map(size, shape)))) for dtype, shape in self.specs]
        return [*sizes, *arrays]


def _order(layout: Layout) -> Order:
    return layout.order if layout.shape and layout.is_dense(layout.order) else None


def _exact(layout: Layout) -> Layout:
    return replace(layout, offset=0)


def record(
    recorder: Recorder,
    callee: Callee,
    given: list[Traced],
    written: set[int],
    outputs: Outputs,
    numbers: tuple[Size, ...] = (),
) -> list[Traced]:
    if callee.is_checked:
        recorder.require_catchable(Exception)
    originals = {k: given[k] for k in sorted(written)}
    given = [_writable(x, given) if k in written else x for k, x in enumerate(given)]
    wanted = _exact if callee.is_kernel else _order
    op = ops.Call(
        callee,
        tuple((k, (), wanted(x.layout), k in written) for k, x in enumerate(given)),
        tuple((k, _order(given[k].layout)) for k in originals),
        tuple((variable.low, variable.high) for variable in outputs.variables),
        tuple(outputs.specs),
        tuple(given[k].storage.layout.order for k in originals),
        numbers,
    )
    is_ok, results = Value(Type(BOOL, ())), outputs.values()
    recorder.add_node(op, [x.term.value for x in given], [is_ok, *results])
    recorder.from_data.update(outputs.variables)
    for k, original in originals.items():
        if (x := given[k]) is not original:
            original.write(x.term)
            continue
        recorder.stale.update(storage.root for storage in x.storage.before_write(x, _never))
        recorder.note_write(x.storage.root)
        x.storage.writes += 1
    if callee.is_checked:
        rethrow = ops.Rethrow(Exception, "", callee.is_effectful)
        recorder.add_effect(rethrow, is_ok, recorder.size_term(0).value)
    arrays = results[len(outputs.variables) :]
    return [new(Term(recorder, x), kind=Kind.ARRAY if x.shape else Kind.SCALAR) for x in arrays]


def _never(view: Traced) -> None:
    raise AssertionError("only a chosen array is written in several places")


def _writable(x: Traced, arguments: list[Traced]) -> Traced:
    """What the body is to write to. An array that is one of several is written afterwards."""
    if not x.is_writeable():
        raise ValueError("assignment destination is read-only")
    others = [y.storage for y in arguments if y.kind is Kind.ARRAY]
    is_chosen = isinstance(x.storage, Chosen | Part)
    if not x.storage.aliases.isdisjoint(others) or (is_chosen and others.count(x.storage) > 1):
        raise StaleCopy("writes to")
    return snapshot(x) if is_chosen else x


def snapshot(x: Any) -> Any:
    if not isinstance(x, Traced) or x.kind is not Kind.ARRAY:
        return x
    return new(x.term.emit(ops.Copy(), x.term), order=x.layout.order)
