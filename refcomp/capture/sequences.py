"""What a `for` can count through without unrolling: ranges, arrays, and zips of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import Traced, integer, size_of, specialised
from refcomp.shapes.affine import GREATEST, Size, is_backed, maximum, minimum
from refcomp.shapes.environment import Relation


@dataclass(frozen=True)
class Counted:
    """`item(k)` for `k` from `start` to `stop`, which may come before `start`."""

    recorder: Recorder
    start: Size
    stop: Size
    item: Callable[[Size], Any]

    @property
    def length(self) -> Size:
        return self.stop - self.start

    def nth(self, n: Size) -> Any:
        return self.item(self.start + n)

    def __iter__(self) -> Iterator[Any]:
        return map(self.nth, range(specialised(self.recorder, self.length)))


def as_counted(recorder: Recorder, x: Any) -> Counted | None:
    if isinstance(x, Traced) and x.sizes:
        return Counted(recorder, 0, x.sizes[0], lambda k: x[integer(recorder, k)])
    if isinstance(x, range) and max(abs(x.start), abs(x.stop), abs(x.step)) < GREATEST // 2:
        return counted_range(recorder, x.start, x.stop, x.step)
    return x if isinstance(x, Counted) else None


def counted_range(recorder: Recorder, *args: Any) -> Counted | None:
    if not 1 <= len(args) <= 3:
        return None
    sizes = list(map(size_of, args))
    start, stop = [0, *sizes[:2]][-2:]
    step = sizes[2] if sizes[2:] else 1
    if any(isinstance(size, int) and abs(size) >= GREATEST // 2 for size in sizes):
        return None
    recorder.require([Relation(step, "!=", 0)], ValueError, "range() arg 3 must not be zero")
    if step == 1:
        return Counted(recorder, start, stop, functools.partial(integer, recorder))
    if (is_up := recorder.shapes.decide(Relation(step, ">", 0))) is None:
        first, last, stride = (integer(recorder, size) for size in (start, stop, step))
        length = size_of(-((first - last) // stride))
    else:
        sign = 1 if is_up else -1
        length = ((stop - start) * sign + step * sign - 1) // (step * sign)

    def item(k: Size) -> Any:
        if not is_backed(k) and not isinstance(step, int) and is_up is not None:
            signs = (">=", "<") if is_up else ("<=", ">")  # which are hard to see in the product
            for sign, end in zip(signs, (start, stop)):
                recorder.shapes.assume(Relation(start + k * step, sign, end))
        return integer(recorder, start + k * step)

    return Counted(recorder, 0, length, item)


def counted_call(
    recorder: Recorder, function: Any, args: list[Any], kwargs: dict[str, Any]
) -> Counted | None:
    """`function(*args)` for range, reversed, enumerate and zip, where it can be counted."""
    if function is range:
        return None if kwargs else counted_range(recorder, *args)
    given = args[:1] if function is enumerate else args
    parts = [part for x in given if (part := as_counted(recorder, x))]
    if not parts or len(parts) < len(given):
        return None
    first = parts[0]
    if function is reversed and len(args) == 1 and not kwargs:
        return Counted(recorder, 0, first.length, lambda k: first.item(first.stop - 1 - k))
    if function is enumerate and len(args) + len(kwargs) <= 2 and set(kwargs) <= {"start"}:
        offset = size_of([*args[1:], *kwargs.values(), 0][0]) - first.start
        return Counted(
            recorder,
            first.start,
            first.stop,
            lambda k: (integer(recorder, k + offset), first.item(k)),
        )
    if function is not zip or not set(kwargs) <= {"strict"}:
        return None
    lengths = [part.length for part in parts]
    if kwargs.get("strict"):  # the error would come after the turns, so only equal lengths will do
        equal = (Relation(maximum(n, 0), "==", maximum(first.length, 0)) for n in lengths)
        if not all(map(recorder.shapes.decide, equal)):
            return None
    return Counted(
        recorder,
        0,
        functools.reduce(minimum, lengths),
        lambda k: tuple(part.nth(k) for part in parts),
    )
