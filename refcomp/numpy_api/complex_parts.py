"""`.real`, `.imag` and the other functions that take a complex number apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.steps import Steps
from refcomp.ir.terms import Term
from refcomp.ir.types import Kind, is_complex, part_of
from refcomp.numpy_api.composing import Namespace, composes
from refcomp.numpy_api.dispatch import on_host
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    HostScalar,
    Storage,
    Traced,
    concrete,
    lowers,
    may_be_same,
    new,
    operand,
)


def _taken(z: Term, is_imaginary: bool) -> Term:
    return z.emit(ops.Imaginary(), z) if is_imaginary else z.astype(part_of(z.dtype))


@dataclass(eq=False, kw_only=True)
class Part(Storage):
    """NumPy's view of one part. It is a copy, whose writes go to `whole`, and which is taken
    again from there once that has been written."""

    whole: Traced
    is_imaginary: bool
    has_gaps = True

    def is_writeable(self) -> bool:
        return self.whole.is_writeable()

    def when_stale(self, steps: Steps) -> Term:
        return _taken(self.whole.term, self.is_imaginary).view(*steps)

    def before_write(self, view: Traced, write: Callable[[Traced], None]) -> set[Storage]:
        target = self.whole.through(*view.steps)
        both = [new(_taken(target.term, flag)) for flag in (False, True)]
        write(both[self.is_imaginary])
        target.write(target.term.emit(ops.Complex(), *(x.term for x in both)))
        return {self}


def _part(z: Traced, is_imaginary: bool) -> Any:
    if isinstance(z, HostScalar):
        return on_host(np.imag if is_imaginary else np.real, z)
    if not is_complex(z.dtype):
        if not is_imaginary:
            return z
        if z.kind is not Kind.ARRAY:
            return new(z.term.constant(0), kind=z.kind)
        return np.broadcast_to(np.zeros_like(z), z.shape)  # type: ignore[attr-defined]
    copy = new(_taken(z.term, is_imaginary), kind=z.kind, order=z.layout.order)
    if z.kind is not Kind.ARRAY:
        return copy
    part = Part(copy.storage.root, copy.layout, whole=z.through(), is_imaginary=is_imaginary)
    part.has_sure_layout = False
    others = {x for x in z.storage.aliases if not isinstance(x, Part)}
    may_be_same(z.recorder, part, {z.storage, *others})
    return Traced(z.recorder, part)


@lowers(np.real)
def real(recorder: Recorder, val: Any) -> Any:
    return _part(operand(recorder, val), False)


@lowers(np.imag)
def imag(recorder: Recorder, val: Any) -> Any:
    return _part(operand(recorder, val), True)


def parts(z: Traced) -> tuple[Any, Any]:
    return _part(z, False), _part(z, True)


def joined(re: Traced, im: Traced) -> Traced:
    """`re + 1j * im`, without the NaN that this gives for an infinite part."""
    return new(re.term.emit(ops.Complex(), re.term, im.term))


@composes(np.angle)
def angle(xp: Namespace, z: Any, deg: Any = False) -> Any:
    z = xp.asarray(z)
    found = np.arctan2(z.imag, z.real) if is_complex(z.dtype) else np.arctan2(0, z)
    return found * (180 / np.pi) if concrete(deg) else found


@composes(np.isreal)
def isreal(xp: Namespace, x: Any) -> Any:
    return xp.imag(x) == 0


@composes(np.iscomplex)
def iscomplex(xp: Namespace, x: Any) -> Any:
    return xp.asarray(x).imag != 0


def squared_length(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x
