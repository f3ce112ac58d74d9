"""Records the calls that are left to Python at run time: custom ops and prints."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from refcomp.capture.chosen import Chosen
from refcomp.capture.objects import Handle, Instance
from refcomp.capture.strategy import Retrace
from refcomp.custom import ArraySpec, Definition, UnknownSize
from refcomp.errors import RefcompError
from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.ops.calls import Callee, Order, Unknown
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, INT64, Array, Kind, Type
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import StaleCopy, Traced, integer, new, require_supported, size_of
from refcomp.shapes.affine import GREATEST, Affine, Size, Variable

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_PLAIN = (type(None), int, float, complex, str, bytes, range, np.dtype, np.generic, type(...))


class Text(tuple[Any, ...]):
    """An f-string that is yet to be formatted: `(value, conversion, format)` for each part."""

    def __str__(self) -> str:
        return "".join(format(converted(x, conversion), spec) for x, conversion, spec in self)


def converted(x: Any, conversion: int) -> Any:
    """After the `!r`, `!s` or `!a` of an f-string, as `ast` numbers them. -1 is for none."""
    convert = {ord("r"): repr, ord("s"): str, ord("a"): ascii}.get(conversion)
    return convert(x) if convert else x


@dataclass(frozen=True)
class Slot:
    """In place of an array or a number, in a pattern of arguments or of results."""

    number: int
    kind: Kind


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Tuples, lists and dicts like `x`, with `function` applied to all else in them."""
    if type(x) in (tuple, list, Text):
        return type(x)([mapped(function, item) for item in x])
    if type(x) is dict:
        return {key: mapped(function, item) for key, item in x.items()}
    return function(x)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def filled(pattern: Any, values: Sequence[Any]) -> Any:
    return mapped(lambda x: values[x.number] if type(x) is Slot else x, pattern)


class Python(Callee):
    """`body(*arguments)`. It holds nothing of the trace, which it outlives."""

    def __init__(
        self, definition: Definition, arguments: tuple[Any, ...], results: Any = None
    ) -> None:
        self.definition, self.arguments, self.results = definition, arguments, results
        self.name, self.is_effectful = definition.name, definition.is_effectful
        slots = [x for x in leaves(arguments) if type(x) is Slot]
        self.kinds = [slot.kind for slot in slots]
        self._scalars = [slot for slot in slots if slot.kind is not Kind.ARRAY]
        self._is_flat = list(arguments) == slots

    def __call__(self, arrays: list[Array]) -> Sequence[Any]:
        given: list[Any] = arrays.copy()
        for slot in self._scalars:
            x = given[slot.number]
            given[slot.number] = x.item() if slot.kind is Kind.PYTHON else x[()]
        result = self.definition.body(*given) if self._is_flat else self._with_containers(given)
        if type(self.results) is Slot and type(result) is np.ndarray:
            return [result]
        return self._flattened(result, self.results)

    def _with_containers(self, given: list[Any]) -> Any:
        """The body gets new lists and dicts, so the caller would miss a change to one."""
        arguments = filled(self.arguments, given)
        before = mapped(id, arguments)
        result = self.definition.body(*arguments)
        if mapped(id, arguments) != before:
            raise RefcompError(
                f"The op {self.name} changes a list or a dict that it is passed.",
                "Return the new values, or write into the arrays.",
            )
        return result

    def _flattened(self, x: Any, like: Any) -> list[Array]:
        if type(like) is Slot and (
            type(x) is np.ndarray or isinstance(x, np.generic | int | float)
        ):
            return [np.asarray(x)]
        if type(x) is type(like) and not x and not like:
            return []
        if type(x) is type(like) and len(x) == len(like) and list(_keys(x)) == list(_keys(like)):
            return [leaf for k in _keys(like) for leaf in self._flattened(x[k], like[k])]
        declared = "an array" if type(like) is Slot else mapped(lambda y: y and "array", like)
        raise RefcompError(
            f"The op {self.name} returns a {type(x).__name__} "
            f"where its shape rule says {declared}.",
            "Give it a rule with def_shape, of the same structure as its result.",
        )

    def pullback(self, node: Node, types: Sequence[Type]) -> Graph:
        from refcomp.capture import op_rules

        return op_rules.pullback(self, node, types)

    def batched(self, node: Node, length: Size, is_batched: Sequence[bool]) -> Graph | None:
        from refcomp.capture import op_rules

        return op_rules.batched(self, node, length, is_batched)


def _keys(x: Any) -> Any:
    return x.keys() if isinstance(x, dict) else range(len(x))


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


def _pattern(tracer: Tracer, name: str, tree: Any, found: list[Traced]) -> Any:
    """The tree with slots, whose contents are added to `found`."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Traced):
            found.append(x)
            return Slot(len(found) - 1, x.kind)
        if isinstance(x, _PLAIN + (Handle, type)):
            return x._target if isinstance(x, Handle) else x
        cls = tracer.type_of(x)
        if cls in (tuple, list, dict):
            whole = tracer.containers.whole(x)
            return mapped(leaf, cls(whole.items() if cls is dict else whole))
        raise RefcompError(
            f"A {cls.__name__} cannot be passed to {name} in a compiled function.",
            "Pass arrays, numbers and strings, or tuples, lists and dicts of those.",
        )

    return mapped(leaf, tree)


def call_op(tracer: Tracer, definition: Definition, args: Any, kwargs: Any) -> Any:
    args, flags = definition.bound(args, kwargs)
    given: list[Traced] = []
    patterns, written = [], set[int]()
    for x, is_written in zip(args, flags):
        first = len(given)
        patterns.append(_pattern(tracer, definition.name, x, given))
        new_ones = range(first, len(given)) if is_written else ()
        written.update(k for k in new_ones if given[k].kind is Kind.ARRAY)
    if any(x.term.value.type.device != "cpu" for x in given):
        raise RefcompError(
            f"The op {definition.name} cannot take arrays that are on a GPU.",
            "Call it outside the compiled function.",
        )
    with blaming("shape", definition.name):
        specs = [x if x.kind is Kind.PYTHON else _spec(tracer.recorder, x) for x in given]
        declared = definition.shape(*filled(patterns, specs)) if definition.shape else None
        outputs = _Outputs(tracer.recorder, definition.name, declared)
    callee = Python(definition, tuple(patterns), outputs.pattern)
    return filled(outputs.pattern, _record(tracer.recorder, callee, given, written, outputs))


def _spec(recorder: Recorder, x: Traced) -> ArraySpec:
    return ArraySpec([integer(recorder, size) for size in x.sizes], x.dtype)


class _Outputs:
    """What a shape rule has declared."""

    def __init__(self, recorder: Recorder, name: str, declared: Any) -> None:
        self._recorder, self._name = recorder, name
        self._numbers: dict[UnknownSize, int] = {}
        self.variables: list[Variable] = []
        self.specs: list[tuple[Any, tuple[Size | Unknown, ...]]] = []
        self.pattern = mapped(self._slot, declared)

    def _slot(self, spec: Any) -> Slot | None:
        if spec is None:
            return None
        if not isinstance(spec, ArraySpec):
            raise RefcompError(
                f"The shape rule of the op {self._name} gives a {type(spec).__name__}.",
                "Return an rc.ArraySpec, a tuple, list or dict of those, or None.",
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


def _record(
    recorder: Recorder, callee: Python, given: list[Traced], written: set[int], outputs: _Outputs
) -> list[Traced]:
    recorder.require_catchable(Exception)
    originals = {k: given[k] for k in sorted(written)}
    given = [_writable(x, given) if k in written else x for k, x in enumerate(given)]
    op = ops.Call(
        callee,
        tuple((k, (), _order(x.layout), k in written) for k, x in enumerate(given)),
        tuple((k, _order(given[k].layout)) for k in originals),
        tuple((variable.low, variable.high) for variable in outputs.variables),
        tuple(outputs.specs),
        tuple(given[k].storage.layout.order for k in originals),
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
    is_chosen = isinstance(x.storage, Chosen)
    if not x.storage.aliases.isdisjoint(others) or (is_chosen and others.count(x.storage) > 1):
        raise StaleCopy("writes to")
    return snapshot(x) if is_chosen else x


def snapshot(x: Any) -> Any:
    if not isinstance(x, Traced) or x.kind is not Kind.ARRAY:
        return x
    return new(x.term.emit(ops.Copy(), x.term), order=x.layout.order)


def _effect(tracer: Tracer, name: str, body: Callable[..., None], args: Any, kwargs: Any) -> None:
    given: list[Traced] = []
    patterns = _pattern(tracer, name, (args, kwargs), given)
    definition = replace(_EFFECT, name=name, body=lambda args, kwargs: body(*args, **kwargs))
    nothing = _Outputs(tracer.recorder, name, None)
    _record(tracer.recorder, Python(definition, patterns), given, set(), nothing)


_EFFECT = Definition("", print, None, frozenset(), True)  # type: ignore[arg-type]


def print_(tracer: Tracer, /, *args: Any, file: Any = None, **kwargs: Any) -> None:
    if isinstance(file, Instance) and file._source:
        tracer.outside.guard("{} is {}", file._source, file._real)
        file = file._real
    elif file is not None:
        raise RefcompError(
            "print's file must come from outside the compiled function.", "Pass it in."
        )
    _effect(tracer, "print", functools.partial(print, file=file), args, kwargs)


def debug_print(
    function: Callable[..., None], tracer: Tracer, /, *args: Any, **kwargs: Any
) -> None:
    _effect(tracer, "debug_print", function, args, kwargs)
