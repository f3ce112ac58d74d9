"""`np.fft`. Each transform along one axis is a library call, as it is a pass of its own there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refcomp.custom import ArraySpec
from refcomp.ir.types import is_complex
from refcomp.numpy_api.composing import Namespace, along, composes, fresh
from refcomp.numpy_api.library import routine
from refcomp.numpy_api.traced import concrete, integer, probe, size_of
from refcomp.shapes.environment import Relation

Function = Callable[..., Any]

_OTHER_WAY = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _resized(x: Any, axis: int, length: Any) -> Any:
    """Cut, or filled with zeros."""
    result = np.zeros_like(x, shape=(*x.shape[:axis], length, *x.shape[axis:][1:]))
    kept = along(axis % x.ndim, slice(min(length, x.shape[axis])))
    result[kept] = x[kept]
    return result


def _transposed(name: str, inputs: Any, output: Any, g: Any) -> Any:
    """The matrix of a transform is symmetric. A real one leaves out, or implies, half of it."""
    a, n, axis, norm = inputs
    found = (np.fft.ifft if name[0] == "i" else np.fft.fft)(g, n, axis, norm)
    if name == "irfft":
        k = np.arange(n)[(..., *[None] * (-axis - 1))]
        found = np.where(2 * k > n, 0, np.where((k == 0) | (2 * k == n), found, found * 2))
    return _resized(found if is_complex(a.dtype) else found.real, axis, a.shape[axis]), *[None] * 3


def _shape(name: str, a: Any, n: Any, axis: int, norm: Any) -> ArraySpec:
    shape = (*a.shape[:axis], n // 2 + 1 if name == "rfft" else n, *a.shape[axis:][1:])
    return ArraySpec(shape, getattr(np.fft, name)(np.ones(2, a.dtype)).dtype)


def _transform(name: str) -> Function:
    rules = (functools.partial(rule, name) for rule in (_shape, _transposed))
    function = getattr(np.fft, name)
    call = routine(f"np.fft.{name}", function, *rules)

    @composes(function)
    def transform(xp: Namespace, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
        a, (axis, norm) = xp.asarray(a), concrete((axis, norm))
        like = probe(function, a, None if n is None else 2, axis, norm)
        axis = normalize_axis_index(axis, a.ndim) - a.ndim  # so that a batch can go in front
        default = 2 * (a.sizes[axis] - 1) if name == "irfft" else a.sizes[axis]
        size = default if n is None else size_of(n)
        message = "Invalid number of FFT data points ({}) specified."
        xp.recorder.require([Relation(size, ">", 0)], ValueError, message, size)
        return fresh(call(xp, a, integer(xp.recorder, size), axis, norm), like)

    return transform


fft, ifft, rfft, irfft = map(_transform, ("fft", "ifft", "rfft", "irfft"))


@composes(np.fft.hfft)
def hfft(xp: Namespace, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    np.fft.fft([1], norm=norm)
    return irfft(xp, xp.conjugate(a), n, axis, _OTHER_WAY[norm])


@composes(np.fft.ihfft)
def ihfft(xp: Namespace, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    np.fft.fft([1], norm=norm)
    return np.conjugate(rfft(xp, a, n, axis, _OTHER_WAY[norm]))


def _several(
    name: str, xp: Namespace, a: Any, s: Any = None, axes: Any = ..., norm: Any = None
) -> Any:
    a, axes = (
        xp.asarray(a),
        ((-2, -1) if name[-1] == "2" else None) if axes is ... else concrete(axes),
    )
    probe(getattr(np.fft, name), a, None if s is None else [2] * len(s), axes, norm)
    axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
    lengths = [None] * len(axes) if s is None else list(s)
    passes: list[Any] = [
        [ifft if name[0] == "i" else fft, a.shape[axis] if n is not None and n == -1 else n, axis]
        for n, axis in zip(lengths, axes)
    ]
    if "r" in name:
        passes[-1][0] = irfft if name[0] == "i" else rfft
    for transform, n, axis in passes if name[:2] == "ir" else passes[::-1]:
        a = transform(xp, a, n, axis, norm)
    return a


for _name in (kind + rank for kind in ("fft", "ifft", "rfft", "irfft") for rank in "2n"):
    composes(getattr(np.fft, _name))(functools.partial(_several, _name))


def _shift(sign: int, xp: Namespace, x: Any, axes: Any = None) -> Any:
    x, axes = xp.asarray(x), concrete(axes)
    axes = range(x.ndim) if axes is None else np.atleast_1d(axes).tolist()
    return np.roll(x, tuple(sign * (x.shape[axis] // 2) for axis in axes), tuple(axes))


composes(np.fft.fftshift)(functools.partial(_shift, 1))
composes(np.fft.ifftshift)(functools.partial(_shift, -1))


@composes(np.fft.fftfreq)
def fftfreq(xp: Namespace, n: Any, d: Any = 1.0, device: Any = None) -> Any:
    probe(np.fft.fftfreq, n, d, device)
    places = xp.arange(n)
    return np.where(places < (n - 1) // 2 + 1, places, places - n) * (1.0 / (n * d))


@composes(np.fft.rfftfreq)
def rfftfreq(xp: Namespace, n: Any, d: Any = 1.0, device: Any = None) -> Any:
    probe(np.fft.rfftfreq, n, d, device)
    return xp.arange(n // 2 + 1) * (1.0 / (n * d))
