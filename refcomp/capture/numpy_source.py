"""The functions that NumPy writes in Python, and that have no lowering: they are traced through.

So `np.gradient` or `np.cross` is fused and differentiated as the user's own helper would be, and
does just what the installed NumPy does.
"""

from __future__ import annotations

import functools
import types
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from refcomp.capture.intrinsics import INTRINSICS
from refcomp.capture.objects import Function, refuse_if_ours, unwrapped
from refcomp.errors import RefcompError, UnsupportedError
from refcomp.numpy_api import dispatch
from refcomp.numpy_api.recorder import TooLong
from refcomp.numpy_api.traced import concrete

if TYPE_CHECKING:
    from refcomp.capture.tracer import Tracer

_OF_MEMORY_OR_TEXT = {np.shares_memory, np.may_share_memory, np.array_repr, np.array_str}


def trace_through(tracer: Tracer, function: Any, args: Any, kwargs: Any) -> Any:
    body = getattr(function, "_implementation", function)
    if not isinstance(body, types.FunctionType) or function in _OF_MEMORY_OR_TEXT:
        raise dispatch.needs_known_values(function)
    stand_in = Function(tracer, body, tracer.outside.source("{}", body, name=body.__name__))
    before, tracer.is_in_numpy = tracer.is_in_numpy, True
    try:
        try:
            return tracer.call(stand_in, args, kwargs)
        except (TypeError, AttributeError) as error:
            refuse_if_ours(error)
            raise
    except RefcompError as error:
        if not any(map(callable, dispatch.leaves((args, kwargs)))):
            plain = dispatch.needs_known_values(function)  # its insides mean nothing to the user
            if not isinstance(error, TooLong | UnsupportedError):
                error.cause, error.advice = plain.cause, plain.advice
        raise
    finally:
        tracer.is_in_numpy = before


class _Converter:
    """Is traced in place of NumPy's `_array_converter`, which is there for subclasses."""

    def __init__(self, given: Any) -> None:
        self.array, self.is_scalar = np.asarray(given), np.isscalar(given)

    def __getitem__(self, position: int) -> Any:
        return self.as_arrays()[position]

    def as_arrays(self, subok: bool = True) -> tuple[Any, ...]:
        return (self.array,)

    def wrap(self, result: Any, to_scalar: bool | None = None) -> Any:
        is_scalar = self.is_scalar if to_scalar is None else to_scalar
        return result[()] if is_scalar and not np.ndim(result) else np.asarray(result)


def _converter(tracer: Tracer, *given: Any) -> Any:
    if len(given) != 1:
        raise dispatch.needs_known_values(_Converter)
    return tracer.call(tracer.handle(_Converter), given, {})


def _broadcast(tracer: Tracer, *operands: Any) -> Any:
    """NumPy's own functions ask it only for the shape."""
    if not tracer.is_in_numpy:
        raise RefcompError("np.broadcast is not supported.", "Use np.broadcast_arrays.")
    first = dispatch.call(tracer.recorder, np.broadcast_arrays, operands, {})[0]
    return types.SimpleNamespace(shape=first.shape, ndim=first.ndim)


def _warn(tracer: Tracer, message: Any, category: Any = None, *_: Any, **__: Any) -> None:
    """A notice about the future depends on no data, so it is given once, while compiling."""
    if not (tracer.is_in_numpy and unwrapped(category) in (DeprecationWarning, FutureWarning)):
        raise RefcompError(
            "warnings.warn cannot be called in a compiled function.",
            "Use print, or raise an error.",
        )
    warnings.warn_explicit(message, unwrapped(category), tracer.line.file, tracer.line.line)


def _with_numbers(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    return function(*concrete(args), **concrete(kwargs))


# The parts of NumPy's insides that are written in C.
for _function in (normalize_axis_index, normalize_axis_tuple):
    INTRINSICS[_function] = functools.partial(_with_numbers, _function)
_INSIDES: Any = np._core._multiarray_umath  # type: ignore[attr-defined]
INTRINSICS[_INSIDES._array_converter] = _converter
INTRINSICS[np.broadcast] = _broadcast
INTRINSICS[warnings.warn] = _warn
INTRINSICS[_INSIDES.concatenate] = lambda tracer, *args, **kwargs: dispatch.call(
    tracer.recorder, np.concatenate, args, kwargs
)
