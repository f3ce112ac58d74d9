"""Python's rules for an index and for a slice along one axis, where any number may be symbolic."""

from __future__ import annotations

from typing import Any

from refcomp.errors import RefcompError
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import extent_of
from refcomp.shapes.affine import Size, is_backed, is_static, maximum, minimum, static
from refcomp.shapes.environment import Relation


def position(recorder: Recorder, index: Size, size: Size, axis: int) -> Size:
    """The index checked against `size`, and counted from the end if it is negative."""
    shapes = recorder.shapes
    is_forward = Relation(index, ">=", 0)
    is_plain = shapes.proves(is_forward) if is_backed(index) else shapes.ensure(is_forward)
    limits = [Relation(index, "<", size), *[Relation(index, ">=", -size)] * (not is_plain)]
    message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
    recorder.require(limits, IndexError, message, index, size)
    if is_plain or shapes.proves(~is_forward):
        return index if is_plain else index + size
    if is_backed(index, size):  # rather than a guard on its sign
        return index % size

    def wrapped() -> Size:
        term = recorder.size_term(index)
        return recorder.bind((term < 0).select(term + size, term), 0, size - 1)

    result: Size = recorder.remembered((index, size), wrapped)
    return result


def sliced(recorder: Recorder, given: slice, size: Size) -> tuple[Size, Size, Size]:
    """The length, the start and the step."""
    start, stop, step = (_part(recorder, x) for x in (given.start, given.stop, given.step))
    if is_backed(step := 1 if step is None else step):
        recorder.shapes.decide(Relation(step, ">", 0))
        step = 1 if recorder.shapes.decide(Relation(step, "==", 1)) else step
    if is_static(size, start or 0, stop or 0, step):
        found = range(*static([size]))[start:stop:step] or range(0)
        return len(found), found.start, found.step if len(found) > 1 else 1
    shapes = recorder.shapes
    recorder.require([Relation(step, "!=", 0)], ValueError, "slice step cannot be zero")
    if shapes.proves(Relation(step, "<", 0)):
        first = size - 1 if start is None else _clamped(recorder, start, size, -1)
        distance = first - (-1 if stop is None else _clamped(recorder, stop, size, -1))
        stride = -step
    else:
        message = "A slice's step that depends on the data must be positive, or plainly negative."
        recorder.require([Relation(step, ">", 0)], RefcompError, message)
        first = 0 if start is None else _clamped(recorder, start, size, 0)
        distance = (size if stop is None else _clamped(recorder, stop, size, 0)) - first
        stride = step
    return (_at_least(recorder, distance, 0) + stride - 1) // stride, first, step


def _part(recorder: Recorder, x: Any) -> Any:
    try:
        return None if x is None else extent_of(recorder, x)
    except TypeError:
        raise TypeError(
            "slice indices must be integers or None or have an __index__ method"
        ) from None


def _clamped(recorder: Recorder, end: Size, size: Size, low: int) -> Size:
    """One end of a slice, counted from the start, and within `low` to `low + size`."""
    shapes, is_forward = recorder.shapes, Relation(end, ">=", 0)
    if shapes.ensure(is_forward):
        return (
            end
            if shapes.ensure(Relation(end, "<=", size + low))
            else _cut(recorder, end, size + low)
        )
    if shapes.ensure(~is_forward):
        return _at_least(recorder, end + size, low)

    def either() -> Size:
        forward, backward = minimum(end, size + low), maximum(minimum(end, 0) + size, low)
        chosen = recorder.relation_term(is_forward).select(
            *map(recorder.size_term, (forward, backward))
        )
        return recorder.bind(chosen, low, size + low)

    result: Size = recorder.remembered((end, size, low), either)
    return result


def _cut(recorder: Recorder, size: Size, limit: Size) -> Size:
    return limit if recorder.shapes.decide(Relation(size, ">=", limit)) else minimum(size, limit)


def _at_least(recorder: Recorder, size: Size, limit: int) -> Size:
    if recorder.shapes.ensure(Relation(size, ">=", limit)):
        return size
    return limit if recorder.shapes.decide(Relation(size, "<=", limit)) else maximum(size, limit)
