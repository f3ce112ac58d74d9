"""Library calls whose shapes follow from their arguments' shapes, as an example then shows."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from refcomp.custom import ArraySpec
from refcomp.errors import RefcompError
from refcomp.ir.ops.reductions import COMBINERS
from refcomp.ir.types import Kind
from refcomp.numpy_api import dispatch, reductions
from refcomp.numpy_api.composing import Namespace, composes, lowering_of, unsupported
from refcomp.numpy_api.library import routine
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import (
    HostScalar,
    Traced,
    concrete,
    integer,
    lowerings,
    map_traced,
    new,
    require_supported,
    specialised,
)
from refcomp.shapes.affine import Size, is_static

Function = Callable[..., Any]


def _example(function: Function, given: Any, number: Callable[[Any], int]) -> Any:
    """For arrays of ones. Or else of numbers that differ, or of zeros, which index anything."""

    def sample(start: int, step: int, x: Traced) -> Any:
        if x.dtype.kind in "iu" and is_static(*x.sizes) and x.is_known():
            return x.concrete()
        if x.kind is not Kind.ARRAY:
            return x.miniature()
        shape = [n if isinstance(n, int) else number(n) for n in x.sizes]
        array = np.full_like(x.miniature(), start, shape=shape)
        if step:
            array[...] = np.arange(array.size).reshape(shape)
        return array

    def run(start: int, step: int) -> Any:
        args, kwargs = map_traced(functools.partial(sample, start, step), given)
        return function(*args, **kwargs)

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for start, step in (1, 0), (0, 1):
            with contextlib.suppress(ValueError, IndexError):
                return run(start, step)
        return run(0, 0)


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _shapes(recorder: Recorder, function: Function, given: Any) -> tuple[Any, list[list[Size]]]:
    """A size of the result that follows a symbolic one through two examples is that one."""
    sizes = (n for x in dispatch.leaves(given) if isinstance(x, Traced) for n in x.sizes)
    if symbolic := list(dict.fromkeys(n for n in sizes if not isinstance(n, int))):
        trials = [{n: 2 * k + first for k, n in enumerate(symbolic)} for first in (17, 42)]
        by_numbers = {(trials[0][n], trials[1][n]): n for n in symbolic}
        try:
            a, b = (_example(function, given, trial.__getitem__) for trial in trials)
            each = (zip(np.shape(x), np.shape(y)) for x, y in zip(_parts(a), _parts(b)))
            return a, [[m if m == n else by_numbers[m, n] for m, n in pairs] for pairs in each]
        except (ValueError, IndexError, TypeError, KeyError):
            pass
    like = _example(function, given, functools.partial(specialised, recorder))
    return like, [list(np.shape(x)) for x in _parts(like)]


def _setting(x: Traced) -> Any:
    """An int may be an axis or a degree."""
    return x.concrete() if isinstance(x, HostScalar) and x.dtype.kind in "biu" else x


def _require_settings(function: Function, args: Any, kwargs: Any) -> None:
    """Refuses those with which an example cannot show the shape, or that write."""
    try:
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = kwargs
    concrete([named.get(name) for name in ("axis", "deg", "keepdims", "count", "cov")])
    for name in ("full", "overwrite_input"):
        if concrete(named.get(name)):
            raise unsupported(f"{dispatch.name_of(function)} with {name}=True")


def _run(function: Function, args: Any, kwargs: Any) -> tuple[Any, ...]:
    return tuple(map(np.asarray, _parts(function(*args, **kwargs))))


def _fail(function: Function, args: Any, kwargs: Any) -> NoReturn:
    function(*args, **kwargs)
    raise RefcompError(
        f"refcomp has found no example that shows the shape of {dispatch.name_of(function)} here.",
        "Call it outside the compiled function, and pass in the result.",
    )


def call(function: Function, xp: Namespace, /, *args: Any, **kwargs: Any) -> Any:
    given, recorder = map_traced(_setting, (args, kwargs)), xp.recorder
    _require_settings(function, *given)
    try:
        like, shapes = _shapes(recorder, functools.partial(_without_writes, function), given)
    except (ValueError, IndexError):  # the call's own numbers may pass, so they get the last word
        routine(dispatch.name_of(function), functools.partial(_fail, function), lambda *_: None)(
            xp, *given
        )
        raise
    dtypes = [require_supported(np.asarray(x).dtype) for x in _parts(like)]
    specs = [ArraySpec([integer(recorder, n) for n in x], y) for x, y in zip(shapes, dtypes)]
    run = routine(
        dispatch.name_of(function), functools.partial(_run, function), lambda *_: tuple(specs)
    )
    results = [new(x.term, each) for x, each in zip(run(xp, *given), _parts(like))]
    return getattr(like, "_make", tuple)(results) if isinstance(like, tuple) else results[0]


def _without_writes(function: Function, *args: Any, **kwargs: Any) -> Any:
    arrays = [x for x in dispatch.leaves((args, kwargs)) if isinstance(x, np.ndarray)]
    result = function(*args, **kwargs)
    if any(x is y for x in _parts(result) for y in arrays):
        raise unsupported(f"{dispatch.name_of(function)} that writes to an argument")
    return result


_NAMES = """percentile quantile nanpercentile nanquantile partition argpartition lexsort isin
    digitize polyfit unravel_index ravel_multi_index packbits unpackbits i0 sort_complex"""
for _function in (
    *(getattr(np, name) for name in _NAMES.split()),
    *(np.linalg.matrix_rank, np.linalg.cond, np.ndarray.argpartition),
):
    composes(_function)(functools.partial(call, _function))


@composes(np.gradient)
def gradient(xp: Namespace, f: Any, *spacing: Any, **options: Any) -> Any:
    """NumPy's code takes one of two forms, by whether coordinates are evenly spaced."""
    if any(isinstance(x, Traced) and x.ndim and not x.is_known() for x in spacing):
        return call(np.gradient, xp, f, *spacing, **options)
    return xp.recorder.trace_through(np.gradient, (f, *spacing), options)


def _eigenvalues(function: Function, xp: Namespace, a: Any) -> Any:
    a = xp.asarray(a)
    if np.linalg.eigvals(np.ones((1, 1), a.dtype)).dtype.kind != "c":
        raise RefcompError(
            "The eigenvalues of a real matrix have a dtype that depends on the data.",
            "Make the matrix complex first, or use eigh or eigvalsh for a symmetric one.",
        )
    return call(function, xp, a)


for _function in (np.linalg.eig, np.linalg.eigvals):
    composes(_function)(functools.partial(_eigenvalues, _function))


def of_ufunc(method: str, recorder: Recorder, ufunc: np.ufunc, *args: Any, **kwargs: Any) -> Any:
    function = getattr(ufunc, method)
    return lowering_of(function, functools.partial(call, function))(recorder, *args, **kwargs)


def _fused_or_not(fused: Function, recorder: Recorder, ufunc: np.ufunc, *a: Any, **k: Any) -> Any:
    is_fused = ufunc in COMBINERS or ufunc in (np.logical_and, np.logical_or, np.logical_xor)
    return (fused if is_fused else functools.partial(of_ufunc, fused.__name__))(
        recorder, ufunc, *a, **k
    )


lowerings[np.ufunc.reduceat] = functools.partial(of_ufunc, "reduceat")
lowerings[np.ufunc.reduce] = functools.partial(_fused_or_not, reductions.reduce)
lowerings[np.ufunc.accumulate] = functools.partial(_fused_or_not, reductions.accumulate)
