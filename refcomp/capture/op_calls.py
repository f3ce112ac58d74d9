"""Calls of custom ops: of those that are left to Python, and of those that are traced."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from refcomp.capture.callee import Python
from refcomp.capture.callouts import Outputs, call_python, record, spec_of
from refcomp.capture.collectives import with_wholes
from refcomp.capture.parts import flatten, lifted
from refcomp.capture.patterns import of_stand_ins
from refcomp.custom import Definition
from refcomp.ir.types import Array, is_inexact
from refcomp.numpy_api.traced import HostScalar, Traced

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer


def call_op(tracer: Tracer, definition: Definition, args: Any, kwargs: Any) -> Any:
    args, flags = definition.bound(args, kwargs)
    unseen = [tracer.outside.lift(*x) for x in tracer.strategy.read_by_rules.get(definition, ())]
    if not definition.is_inline:
        tracer.changes.bodies[definition.body] = definition.name
        return call_python(tracer, definition, args, flags, unseen)
    if not (tracer.differentiating and definition.vjp):
        return tracer.call(lifted(tracer, definition.body), args, {})
    args = with_wholes(tracer, args)
    stop_gradient = tracer.transformed("stop_gradient", None, ())
    result = tracer.call(lifted(tracer, definition.body), stop_gradient(args), {})
    return _with_rule(tracer, definition, args, stop_gradient(result), unseen)


def call_library(tracer: Tracer, definition: Definition, *args: Any) -> Any:
    """One of NumPy's own routines, such as LAPACK's."""
    if device := tracer.outside.device:
        message = f"{definition.name} runs on the host, so each call copies from {device} and back."
        warnings.warn_explicit(message, UserWarning, tracer.line.file, tracer.line.line)
    return call_python(tracer, definition, args)


class _Marker(Python):
    """Gives its last operands as they are. It is there for the rule, and is taken out later."""

    is_marker, is_checked = True, False

    def __call__(self, arrays: list[Array]) -> Sequence[Any]:
        raise AssertionError("a marker is not run")


def _with_rule(
    tracer: Tracer, definition: Definition, args: Any, result: Any, unseen: list[Traced]
) -> Any:
    given: list[Traced] = []
    results: list[Traced] = []
    patterns = tuple(of_stand_ins(tracer, definition.name, x, given) for x in args)
    pattern = of_stand_ins(tracer, definition.name, result, results)
    unseen = [*unseen, *results]
    marker = _Marker(definition, patterns, pattern, [x.term.value for x in unseen])
    outputs = Outputs(tracer.recorder, definition.name, list(map(spec_of, results)))
    marked = record(tracer.recorder, marker, [*given, *unseen], set(), outputs)
    changed = {
        id(old): new
        for old, new in zip(results, marked)
        if is_inexact(old.dtype) and not isinstance(old, HostScalar)
    }
    leaves, rebuild = flatten(tracer, result)
    return rebuild([changed.get(id(x), x) for x in leaves])
