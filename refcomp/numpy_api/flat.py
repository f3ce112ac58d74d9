"""An array's elements by their number in C order, and the functions that pick among elements."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from refcomp.numpy_api.composing import Namespace, composes, fresh, unsupported
from refcomp.numpy_api.operators import PROPERTIES
from refcomp.numpy_api.traced import Traced, concrete, probe
from refcomp.shapes.affine import is_backed


def _place(a: Any, number: Any) -> tuple[Any, ...]:
    index = []
    for size in a.shape[:0:-1]:
        number, rest = divmod(number, size)
        index.append(rest)
    return (number, *index[::-1])


def _repeated(xp: Namespace, values: Any, dtype: Any, count: Any) -> Any:
    """None if there are no values, and then nothing is written."""
    values = xp.array(values, dtype).ravel()
    return values[xp.arange(count) % values.size] if values.size else None


def _write(xp: Namespace, a: Any, numbers: Any, values: Any) -> None:
    if (values := _repeated(xp, values, a.dtype, numbers.size)) is not None:
        (a := np.atleast_1d(a))[_place(a, numbers.ravel())] = values


class Flat:
    __stands_for__ = np.flatiter

    def __init__(self, array: Any) -> None:
        self._array, self._xp = array, Namespace(array.recorder)
        self._is_begun = False

    def _checked(self, key: Any) -> Any:
        if isinstance(key, tuple | list | bool) or key is None:
            raise unsupported("This index of .flat", "Give a number, a slice or an array.")
        return key

    def __getitem__(self, key: Any) -> Any:
        return self._array.flatten()[self._checked(key)].copy()

    def __setitem__(self, key: Any, values: Any) -> None:
        numbers = self._xp.arange(self._array.size)[self._checked(key)]
        if numbers.ndim:
            _write(self._xp, self._array, numbers, values)
        else:
            (a := np.atleast_1d(self._array))[_place(a, numbers)] = values

    def __len__(self) -> int:
        return int(self._array.size)

    def __iter__(self) -> Iterator[Any]:
        if self._is_begun:
            raise unsupported("Going on with a .flat that is partly used", "Use .ravel().")
        self._is_begun = True
        return (self._array[index] for index in np.ndindex(concrete(self._array.shape)))

    def __eq__(self, other: object) -> bool:
        raise unsupported("Comparing .flat", "Use .ravel().")


PROPERTIES["flat"] = Flat


@composes(np.ndarray.put, folds=False)
def put(xp: Namespace, a: Any, indices: Any, values: Any, mode: Any = "raise") -> None:
    if xp.asarray(values).size or not a.size:
        _write(xp, a, xp.asarray(np.take(xp.arange(a.size), indices, mode=mode)), values)


@composes(np.putmask, folds=False)
def putmask(xp: Namespace, a: Any, /, mask: Any, values: Any) -> None:
    probe(np.putmask, a, a, values)
    mask = xp.array(mask, bool).reshape(a.shape)
    if (values := _repeated(xp, values, a.dtype, a.size)) is not None:
        np.copyto(a, values.reshape(a.shape), where=mask)


@composes(np.ndarray.compress)
def compress(xp: Namespace, a: Any, condition: Any, axis: Any = None) -> Any:
    if (condition := xp.asarray(condition)).ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return np.take(a, np.flatnonzero(condition), axis)


@composes(np.compress)
def compress_function(xp: Namespace, condition: Any, a: Any, axis: Any = None) -> Any:
    return compress(xp, xp.asarray(a), condition, axis)


@composes(np.delete)
def delete(xp: Namespace, arr: Any, obj: Any, axis: Any = None) -> Any:
    """NumPy's own code branches on the number of indices, which may depend on the data."""
    if not (
        isinstance(obj, Traced)
        and obj.ndim == 1
        and obj.dtype.kind in "iu"
        and not is_backed(obj.count)
    ):
        return xp.recorder.trace_through(np.delete, (arr, obj, axis), {})
    arr = xp.asarray(arr)
    kept = xp.ones(np.size(arr, axis), bool)
    kept[obj] = False
    return np.delete(arr, ~kept, axis)


@composes(np.choose, np.ndarray.choose)
def choose(xp: Namespace, a: Any, choices: Any, *, mode: Any = "raise") -> Any:
    if not isinstance(mode, str):
        raise unsupported(f"The mode {mode!r}", 'Give "raise", "wrap" or "clip".')
    a, choices = xp.asarray(a), list(choices)
    like = probe(np.choose, a, choices, mode="clip" if mode == "raise" else mode)
    a, count = a.astype(np.intp), len(choices)
    if mode == "raise":
        xp.require((a >= 0) & (a < count), ValueError, "invalid entry in choice array")
    choices = [xp.asarray(choice).astype(like.dtype) for choice in choices]
    a, found = a % count if mode == "wrap" else a, choices[0]
    for k, choice in enumerate(choices):
        found = np.where(a >= k, choice, found)
    return fresh(found, like)


class Flags:
    """`x.flags`, as far as they are about contiguity."""

    __stands_for__ = type(np.empty(0).flags)

    def __init__(self, x: Any) -> None:
        shape, strides = concrete((x.shape, x.strides))
        self._real = np.lib.stride_tricks.as_strided(np.empty(1, x.dtype), shape, strides).flags

    def __getitem__(self, name: str) -> bool:
        if name not in ("C", "F", "C_CONTIGUOUS", "F_CONTIGUOUS", "CONTIGUOUS", "FNC", "FORC"):
            raise unsupported(f"The flag {name}", "Read it outside the compiled function.")
        return bool(self._real[name])  # type: ignore[index]


PROPERTIES["flags"] = Flags
