"""`np.linalg`. Norms and powers are fused, and factorisations are LAPACK's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from refcomp.custom import ArraySpec, unknown_size
from refcomp.ir.types import is_complex, part_of
from refcomp.numpy_api.broadcasting import broadcast_shapes
from refcomp.numpy_api.complex_parts import squared_length
from refcomp.numpy_api.composing import Namespace, composes, fresh, unsupported
from refcomp.numpy_api.library import routine
from refcomp.numpy_api.traced import concrete, integer, probe
from refcomp.shapes.affine import minimum
from refcomp.shapes.environment import Relation

Function = Callable[..., Any]


def _vector_norm(x: Any, order: Any, axis: Any, keepdims: bool) -> Any:
    if order is None or order == 2:
        return np.sqrt(squared_length(x).sum(axis, keepdims=keepdims))
    if order == np.inf:
        return abs(x).max(axis, keepdims=keepdims, initial=0)
    if order == -np.inf:
        return abs(x).min(axis, keepdims=keepdims)
    if order in (0, 1):
        return (abs(x) if order else (x != 0).astype(part_of(x.dtype))).sum(axis, keepdims=keepdims)
    return (abs(x) ** order).sum(axis, keepdims=keepdims) ** np.reciprocal(
        order, dtype=part_of(x.dtype)
    )


@composes(np.linalg.norm)
def norm(xp: Namespace, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, (order, axis, keepdims) = xp.asarray(x), concrete((ord, axis, keepdims))
    dtype = probe(np.linalg.norm, x, order, axis).dtype
    x = x if is_complex(x.dtype) else x.astype(dtype, copy=False)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1 or order in (None, "fro", "f"):
        return _vector_norm(x, None if isinstance(order, str) else order, axes, keepdims)
    if order in (2, -2, "nuc"):
        values = np.linalg.svd(np.moveaxis(x, axes, (-2, -1)), compute_uv=False)
        found = _vector_norm(values, 1 if order == "nuc" else order * np.inf, -1, False)
        return np.expand_dims(found, axes) if keepdims else found
    sums = abs(x).sum(axes[abs(order) != 1], keepdims=True)
    return _vector_norm(sums, order * np.inf, axes, keepdims)


@composes(np.linalg.matrix_power, folds=False)
def matrix_power(xp: Namespace, a: Any, n: Any) -> Any:
    a, n = _matrices(xp, np.linalg.matrix_power, a, concrete(n)), concrete(n)
    if n == 0:
        result, places = np.empty_like(a), xp.arange(a.shape[-1])
        result[...] = places[:, None] == places
        return result
    a = np.linalg.inv(a) if n < 0 else a
    result = a
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ a if digit == "1" else result @ result
    return result


def _sample(a: Any) -> Any:
    """A miniature that every routine can factorise."""
    small = a.miniature()
    return small * np.eye(*small.shape[-2:], dtype=small.dtype) if small.ndim > 1 else small


def _matrices(xp: Namespace, function: Function, a: Any, *args: Any, is_square: bool = True) -> Any:
    function(_sample(a := xp.asarray(a)), *args)
    if is_square:
        message = "Last 2 dimensions of the array must be square"
        xp.recorder.require(
            [Relation(a.sizes[-2], "==", a.sizes[-1])], np.linalg.LinAlgError, message
        )
    return a


def _in_lapack(a: Any) -> Any:
    return a if a.dtype.char in "fFD" else a.astype(np.float64, copy=False)


def _of_solve(inputs: Any, x: Any, g: Any) -> Any:
    of_b = np.linalg.solve(inputs[0].mT, g)
    return -of_b @ x.mT, of_b


def _of_cholesky(inputs: Any, factor: Any, g: Any) -> Any:
    """LAPACK reads only the lower triangle, so that has all of the gradient."""
    inner = np.tril(factor.mT @ g)
    inner = (inner + inner.mT.conj()) / 2 + (np.tril(inner, -1) + np.tril(inner, -1).mT.conj()) / 2
    twice = np.linalg.solve(factor.mT, np.linalg.solve(factor.mT, inner).mT.conj())
    return (np.tril(twice) + np.tril(twice, -1)) / 2


def _of_det(inputs: Any, det: Any, g: Any) -> Any:
    return (det * g)[..., None, None] * np.linalg.inv(inputs[0]).mT


def _of_slogdet(inputs: Any, output: Any, g: Any) -> Any:
    weight = g[1] + 1j * (g[0] * output[0]).imag if is_complex(output[0].dtype) else g[1]
    return weight[..., None, None] * np.linalg.inv(inputs[0]).mT


def _cut(a: Any, axes: int, *more: Any) -> ArraySpec:
    return ArraySpec((*a.shape[: a.ndim - axes], *more), a.dtype)


def _real(a: Any) -> ArraySpec:
    return ArraySpec(a.shape, part_of(a.dtype))


def _tuple_from(function: Function) -> Function:
    return lambda *args: tuple(function(*args))


_solve = routine("np.linalg.solve", np.linalg.solve, lambda a, b: b, _of_solve)
_inv = routine("np.linalg.inv", np.linalg.inv, lambda a: a, lambda _, y, g: -y.mT @ g @ y.mT)
_cholesky = routine("np.linalg.cholesky", np.linalg.cholesky, lambda a: a, _of_cholesky)
_det = routine("np.linalg.det", np.linalg.det, lambda a: _cut(a, 2), _of_det)
_slogdet = routine(
    "np.linalg.slogdet",
    _tuple_from(np.linalg.slogdet),
    lambda a: (_cut(a, 2), _real(_cut(a, 2))),
    _of_slogdet,
)
_eigvalsh = routine("np.linalg.eigvalsh", np.linalg.eigvalsh, lambda a, _: _real(_cut(a, 1)))
_eigh = routine("np.linalg.eigh", _tuple_from(np.linalg.eigh), lambda a, _: (_real(_cut(a, 1)), a))
_pinv = routine(
    "np.linalg.pinv",
    lambda a, rcond, more: np.linalg.pinv(a, rcond, **more),
    lambda a, *_: _cut(a, 2, *a.shape[:-3:-1]),
)
_qr = routine(
    "np.linalg.qr",
    lambda a, mode, k: tuple(np.linalg.qr(a, mode)),
    lambda a, mode, k: (_cut(a, 1, k), _cut(a, 2, k, a.shape[-1])),
)
_singular_values = routine(
    "np.linalg.svd", lambda a, k: np.linalg.svdvals(a), lambda a, k: _real(_cut(a, 2, k))
)
_svd = routine(
    "np.linalg.svd",
    lambda a, is_full, *_: tuple(np.linalg.svd(a, is_full)),
    lambda a, _, m, k, n: (_cut(a, 1, m), _real(_cut(a, 2, k)), _cut(a, 2, n, a.shape[-1])),
)
_RESULTS = np.linalg._linalg


def _of_one_matrix(function: Function, call: Function, xp: Namespace, a: Any) -> Any:
    return call(xp, _in_lapack(_matrices(xp, function, a)))


for _function, _call in ((np.linalg.inv, _inv), (np.linalg.det, _det)):
    composes(_function)(functools.partial(_of_one_matrix, _function, _call))


@composes(np.linalg.slogdet)
def slogdet(xp: Namespace, a: Any) -> Any:
    return _RESULTS.SlogdetResult(*_of_one_matrix(np.linalg.slogdet, _slogdet, xp, a))


@composes(np.linalg.cholesky)
def cholesky(xp: Namespace, a: Any, /, *, upper: Any = False) -> Any:
    a = _in_lapack(_matrices(xp, np.linalg.cholesky, a))
    return _cholesky(xp, a.mT).mT.copy() if concrete(upper) else _cholesky(xp, a)


@composes(np.linalg.solve)
def solve(xp: Namespace, a: Any, b: Any) -> Any:
    a, b = _matrices(xp, np.linalg.inv, a), xp.asarray(b)
    dtype = np.linalg.solve(_sample(a), b.miniature()).dtype
    columns, message = b[:, None] if b.ndim == 1 else b, "solve: mismatch in a core dimension"
    xp.recorder.require([Relation(a.sizes[-1], "==", columns.sizes[-2])], ValueError, message)
    sizes = broadcast_shapes(xp.recorder, a.sizes[:-2], columns.sizes[:-2])
    batch = [integer(xp.recorder, n) for n in sizes]
    given = (np.broadcast_to(x.astype(dtype), (*batch, *x.shape[-2:])) for x in (a, columns))
    return _solve(xp, *given)[..., 0].copy() if b.ndim == 1 else _solve(xp, *given)


@composes(np.linalg.eigvalsh)
def eigvalsh(xp: Namespace, a: Any, UPLO: Any = "L") -> Any:
    return _eigvalsh(xp, _in_lapack(_matrices(xp, np.linalg.eigvalsh, a, UPLO)), UPLO)


@composes(np.linalg.eigh)
def eigh(xp: Namespace, a: Any, UPLO: Any = "L") -> Any:
    return _RESULTS.EighResult(*_eigh(xp, _in_lapack(_matrices(xp, np.linalg.eigh, a, UPLO)), UPLO))


@composes(np.linalg.pinv)
def pinv(xp: Namespace, a: Any, rcond: Any = None, **options: Any) -> Any:
    a = _in_lapack(_matrices(xp, np.linalg.pinv, a, is_square=False))
    return _pinv(xp, a, rcond, options)


def _shorter_side(xp: Namespace, a: Any) -> Any:
    return integer(xp.recorder, minimum(*a.sizes[-2:]))


@composes(np.linalg.qr)
def qr(xp: Namespace, a: Any, mode: Any = "reduced") -> Any:
    a = _in_lapack(_matrices(xp, np.linalg.qr, a, mode, is_square=False))
    if mode not in ("reduced", "complete", "r"):
        raise unsupported(f"The mode {mode!r}", 'Use "reduced", "complete" or "r".')
    given = (mode, a.shape[-2]) if mode == "complete" else ("reduced", _shorter_side(xp, a))
    q, r = _qr(xp, a, *given)
    r = fresh(r, probe(np.linalg.qr, a, "r"))
    return r if mode == "r" else _RESULTS.QRResult(q, r)


@composes(np.linalg.svdvals)
def svdvals(xp: Namespace, x: Any, /) -> Any:
    return svd(xp, x, compute_uv=False)


def _lstsq_shapes(a: Any, b: Any, rcond: Any, k: Any) -> tuple[ArraySpec, ...]:
    """There are residuals only if the rank is full."""
    residuals = ArraySpec((unknown_size(0, b.shape[1] if b.ndim > 1 else 1),), part_of(a.dtype))
    solution = ArraySpec((a.shape[1], *b.shape[1:]), a.dtype)
    return solution, residuals, ArraySpec((), np.int32), _real(_cut(a, 2, k))


_lstsq = routine(
    "np.linalg.lstsq", lambda a, b, rcond, k: np.linalg.lstsq(a, b, rcond), _lstsq_shapes
)


@composes(np.linalg.lstsq)
def lstsq(xp: Namespace, a: Any, b: Any, rcond: Any = None) -> Any:
    dtype = probe(np.linalg.lstsq, a := xp.asarray(a), b := xp.asarray(b))[0].dtype
    x, residuals, rank, values = _lstsq(
        xp, a.astype(dtype), b.astype(dtype), rcond, _shorter_side(xp, a)
    )
    return x, residuals, rank[()], values


@composes(np.linalg.svd)
def svd(xp: Namespace, a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Any:
    a = _in_lapack(_matrices(xp, np.linalg.svd, a, is_square=False))
    k, is_full = _shorter_side(xp, a), bool(concrete(full_matrices))
    if not concrete(compute_uv):
        return _singular_values(xp, a, k)
    m, n = a.shape[-2:] if is_full else (k, k)
    return _RESULTS.SVDResult(*_svd(xp, a, is_full, m, k, n))
