"""The positions at which a mask is true, of which there are as many as the data has it."""

from __future__ import annotations

from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.terms import Term
from refcomp.ir.types import BOOL, INT64
from refcomp.numpy_api.dispatch import evaluate_now
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import Traced, as_array, lowers, new, probe
from refcomp.shapes.affine import maximum

_UNSIGNED = np.dtype(np.uint64)


def flat_positions(mask: Traced) -> Term:
    """The same mask gives the same size, so `x[mask] + y[mask]` needs no check."""
    recorder = mask.recorder

    def find() -> Term:
        flat = mask.converted(BOOL).reshape((mask.count,))
        count = recorder.bind(flat.astype(INT64).reduce(np.add), 0, mask.count)
        return recorder.emit(ops.Nonzero(count), flat)

    positions: Term = mask.derived(find)
    return positions


def true_positions(mask: Traced) -> list[Term]:
    """For each axis of the mask, the index along it."""
    rest, found = flat_positions(mask), []
    for size in mask.sizes[:0:-1]:
        divisor = rest.constant(maximum(size, 1), _UNSIGNED)
        whole = rest.call(np.floor_divide, rest.astype(_UNSIGNED), divisor).astype(INT64)
        found.append(rest - whole * size)
        rest = whole
    return [rest, *found[::-1]]


@lowers(np.nonzero, np.ndarray.nonzero)
def nonzero(recorder: Recorder, a: Any) -> Any:
    probe(np.nonzero, mask := as_array(recorder, a))
    if mask.is_known():
        return tuple(new(x.term) for x in _known(mask))
    return tuple(new(recorder.emit(ops.Copy(), x)) for x in true_positions(mask))


def _known(mask: Traced) -> list[Traced]:
    return [evaluate_now(mask.recorder, np.array, x) for x in np.nonzero(mask.concrete())]


@lowers(np.flatnonzero)
def flatnonzero(recorder: Recorder, a: Any) -> Any:
    mask = as_array(recorder, a)
    return (
        evaluate_now(recorder, np.flatnonzero, mask)
        if mask.is_known()
        else new(flat_positions(mask))
    )


@lowers(np.argwhere)
def argwhere(recorder: Recorder, a: Any) -> Any:
    if (mask := as_array(recorder, a)).is_known():
        return evaluate_now(recorder, np.argwhere, mask)
    if not mask.sizes:
        return new(argwhere(recorder, mask[None])[:, :0].term)
    return np.stack(nonzero(recorder, mask), axis=1)
