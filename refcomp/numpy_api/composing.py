"""For the functions that are written in other NumPy functions, and so have their derivatives.

Their bodies are NumPy on stand-ins. They get `xp` first, for the calls that might have no stand-in
among their arguments, such as `xp.arange(n)`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir.types import DType, is_complex
from refcomp.numpy_api import dispatch
from refcomp.numpy_api.recorder import Recorder
from refcomp.numpy_api.traced import HostScalar, Lowering, Traced, as_array, lowerings, new

Function = Callable[..., Any]


class Namespace:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __getattr__(self, name: str) -> Function:
        return lambda *args, **kwargs: dispatch.call(self.recorder, getattr(np, name), args, kwargs)

    def asarray(self, x: Any) -> Any:
        return as_array(self.recorder, x)

    def require(self, holds: Any, error: type[Exception], message: str) -> None:
        """For all its elements, which may depend on the data."""
        self.recorder.check(self.asarray(holds).all().term, error, message)


def lowering_of(function: Function, body: Function, folds: bool = True) -> Lowering:
    """With `folds`, NumPy itself computes a result that no input affects."""

    def lowering(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
        known = [x for x in dispatch.leaves((args, kwargs)) if isinstance(x, Traced)]
        is_known = folds and all(x.is_known() for x in known)
        # To evaluate it now, a number from outside would have to be guarded.
        if is_known and all(type(x) is HostScalar or not isinstance(x, HostScalar) for x in known):
            return dispatch.evaluate_now(recorder, function, *args, **kwargs)
        try:
            try:
                _signature(body).bind(None, *args, **kwargs)
            except TypeError as error:
                dispatch.refuse_arguments(function, args, kwargs, error)
            return body(Namespace(recorder), *args, **kwargs)
        except RefcompError:
            if not is_known:
                raise
        return dispatch.evaluate_now(recorder, function, *args, **kwargs)

    lowering.body = body  # type: ignore[attr-defined]
    return lowering


_signature = functools.cache(inspect.signature)


def composes(*functions: Any, folds: bool = True) -> Callable[[Function], Function]:
    def register(body: Function) -> Function:
        lowerings.update({each: lowering_of(each, body, folds) for each in functions})
        return body

    return register


def unsupported(what: str, advice: str = "Leave that argument out.") -> RefcompError:
    return RefcompError(f"{what} is not supported.", advice)


def require_real(what: str, dtype: DType) -> None:
    if is_complex(dtype):
        raise unsupported(f"{what} of complex numbers", "Use .real and .imag, or np.abs.")


def along(axis: int, key: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, key


def fresh(x: Any, like: Any = None) -> Any:
    """A new array in C order, or else with the dtype, the kind and the memory order of `like`."""
    return new(x.term if like is None else x.term.astype(like.dtype), like)
