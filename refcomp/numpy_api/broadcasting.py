"""Broadcasting, where a size may be symbolic.

The graph wants sizes that are equal in form. So once a guard or a check has made two sizes equal,
one operand is given the other's size, by a slice that leaves nothing out.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from refcomp.errors import RefcompError
from refcomp.ir.terms import Term, retyped
from refcomp.numpy_api.recorder import Recorder
from refcomp.shapes.affine import Shape, Size, hint, is_backed, terms
from refcomp.shapes.environment import Relation

_ONE_BY_CHANCE = (
    "A size that depends on the data turned out to be 1, and such a size is not broadcast: "
    "the sizes are {} and {}. Reshape that array to size 1 where it is meant to be."
)


def recorder_of(term: Term) -> Recorder:
    assert isinstance(term.builder, Recorder)
    return term.builder


def are_equal(recorder: Recorder, a: Shape, b: Shape, error: type[Exception], what: str) -> bool:
    """False if the shapes are known to differ. If that depends on the data, `error` comes then."""
    relations = [Relation(m, "==", n) for m, n in zip(a, b) if m != n]
    if len(a) != len(b) or any(recorder.shapes.decide(each) is False for each in relations):
        return False
    for each in relations:
        recorder.require([each], error, what + ": sizes {} and {} differ", each.left, each.right)
    return True


def broadcast_shapes(recorder: Recorder, *shapes: Shape) -> Shape:
    result: list[Any] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if (common := _common_size(recorder, result[axis], size)) is None:
                listed = " ".join(str(tuple(shape)).replace(" ", "") for shape in shapes)
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
            result[axis] = common
    return tuple(result)


def _common_size(recorder: Recorder, m: Size, n: Size) -> Size | None:
    if m == n or 1 in (m, n):
        return n if m == 1 else m
    if hint(m) != hint(n):
        for size, other in ((m, n), (n, m)):
            if _is_one(recorder, size):
                return other
    if not _must_match(recorder, m, n, [m, n], "operands could not be broadcast together"):
        return None
    return min(m, n, key=lambda size: (not is_backed(size), len(terms(size))))


def _is_one(recorder: Recorder, size: Size) -> bool:
    return hint(size) in (1, None) and bool(recorder.shapes.decide(Relation(size, "==", 1)))


def _must_match(recorder: Recorder, m: Size, n: Size, may_stretch: list[Size], what: str) -> bool:
    shapes, equal = recorder.shapes, Relation(m, "==", n)
    if (answer := shapes.decide(equal)) or is_backed(m, n):
        return bool(answer)
    ones = [each for x in may_stretch if not shapes.proves(~(each := Relation(x, "==", 1)))]
    if ones:
        is_one = functools.reduce(operator.or_, map(recorder.relation_term, ones))
        details = map(recorder.size_term, (m, n))
        recorder.check(
            recorder.relation_term(equal) | ~is_one, RefcompError, _ONE_BY_CHANCE, *details
        )
    recorder.require([equal], ValueError, what + ": sizes {} and {} differ", m, n)
    return True


def fitted(term: Term, shape: Shape) -> Term:
    """The term, of which `broadcast_shapes` gave `shape`, with each size that of `shape` or 1."""
    wanted = shape[len(shape) - len(term.shape) :]
    if all(m in (1, n) for m, n in zip(term.shape, wanted)):
        return term
    proves = recorder_of(term).shapes.proves
    sizes = [
        n if m == n or not proves(Relation(m, "==", 1)) else 1 for m, n in zip(term.shape, wanted)
    ]
    return retyped(term, sizes)


def assignable(value: Term, shape: Shape) -> Term:
    """The value without spare leading axes, if it can be broadcast to `shape`."""
    recorder, spare = recorder_of(value), max(len(value.shape) - len(shape), 0)
    what, wanted = "could not broadcast input array", (1,) * spare + shape
    for m, n in zip(value.shape[::-1], wanted[::-1]):
        if m not in (1, n) and not (hint(m) != hint(n) and _is_one(recorder, m)):
            if not _must_match(recorder, m, n, [m], what):
                raise ValueError(f"{what} from shape {value.shape} into shape {shape}")
    value = fitted(value, wanted)
    return value.reshape(value.shape[spare:])
