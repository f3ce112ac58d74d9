"""The functions that are written in others, beside NumPy: values, types, memory order and errors."""

# ruff: noqa: E501

import mpmath
import numpy as np
import pytest
from comparing import assert_alike, numbers, outcome, refusal
from differences import check_derivatives, smooth

import refcomp as rc
from conformance.source import load

pytest.importorskip("scipy")

# In a cube `a`, a matrix `m`, a square `s`, a vector `v`, small counts `i`, and an int `k`.
SMOOTH = """
np.roll(a, 2), np.roll(a, -k, 1), np.roll(a, (1, 7, k), (0, 2, 0)), np.roll(m, 1, (0, 1))
np.tile(m, 2), np.tile(v, (2, k)), np.tile(m, (1, 1)), np.tile(a, (2, 1)), np.tile(v[0], 3)
np.repeat(m, k), m.repeat(2, 0), np.repeat(a, [3], -1), np.repeat(v[0], 2), m[:3].repeat([2, 0, 1], 0)
np.pad(m, 2), np.pad(a, (0, 1), constant_values=v[0]), np.pad(m, [[1], [k]], constant_values=(1, 2))
np.pad(m, ((1, 2), (3, 0)), constant_values=((1, 2), (3, 4))), np.pad(v[0], 1)
[np.pad(m, ((2, 11), (13, 0)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")]
[np.pad(v[:1], 3, mode) for mode in ("edge", "wrap", "reflect", "symmetric")]
np.triu(m), np.tril(m, -1), np.triu(a, k), np.tril(v, 1)
np.diag(m), np.diag(m, -1), np.diag(s.T, 9), np.diag(v), np.diag(v, 2), np.diag(v, -1)
np.diagonal(a, 1, 2, 0) * 2, a.diagonal()[1:], np.trace(m), a.trace(-1, 1, 2)
np.meshgrid(v, m[0]), np.meshgrid(v, m, v[:2], indexing="ij"), np.meshgrid(v, v, sparse=True)
np.kron(m, s), np.kron(v, m), np.kron(a, v[0])
windows(v, 3), windows(m, (2, k)).sum((2, 3)), windows(a, (2, 2), (2, 2))[..., ::-1] * 2
np.diff(v), np.diff(a, 2, 1), np.diff(m, prepend=0, append=m[:, :2]), np.diff(v, 9), np.diff(v, 0)
np.linspace(v[0], v[1], 7), np.linspace(v, 9, k, False), np.linspace(v[0], v[0], 3, retstep=True)
np.linspace(0, v[0], 1), np.linspace(0, v[0], 0), np.linspace(0.1, 1, k) * v[0]
[np.convolve(v, x, mode) for x in (m[0, :2], m[0, :3], a.ravel()) for mode in ("full", "same", "valid")]
[np.correlate(x, v[:4], mode) for x in (m[0, :2], m[0, :3], v) for mode in ("full", "same", "valid")]
np.interp(m, np.arange(len(v)) - 2.1, v), np.interp(v[0], [-1.1, 0.1], v[:2], 5, 6)
np.einsum("ij,kj", m, m), np.einsum("ijk,ijl->lik", a, a), np.einsum("i,j->ji", v, v)
np.einsum("ii", s), np.einsum("ij->", m), np.einsum("ijk->kij", a), np.einsum("ii->i", s) + 1
np.einsum("...k,...k->...", a, a[0]), np.einsum("i...->...", a), np.einsum("i,i", v, v[:1])
np.einsum("ij,jk,kl,l->i", s, s, s, s[0]), np.einsum("ii,ij,", s, s, v[0], optimize=True)
np.einsum(m, [0, 1], m, [2, 1], [2, 0]), np.einsum(a, [..., 30]), np.einsum("ij,ij->j", m, m)
np.sort(v), np.sort(a, 0), np.sort(m, None, "stable")
np.median(v), np.median(a, 1), np.median(a, (2, 0), keepdims=True), np.nanmedian(m, -1)
np.nansum(m), np.nanprod(m, 0), np.nancumsum(m, 1), np.nancumprod(v), np.nanmax(a, (0, 1)), np.nanmin(v)
np.nanmean(m, 1, keepdims=True), np.nanvar(m, 0, ddof=1), np.nanstd(a), np.nanmean(a)
np.average(m), np.average(m, 1, abs(m[0]) + 1), np.average(a, (0, 2), abs(a) + 1, keepdims=True)
np.cov(m), np.cov(m, rowvar=False, bias=True), np.cov(v, v[::-1], ddof=0), np.cov(v), np.corrcoef(m)
[norm(m, order, 1) for order in (None, 1, 2, 3, -1, np.inf, -np.inf)], norm(a), norm(a, keepdims=True)
[norm(a, order, (2, 0)) for order in ("fro", 1, -1, np.inf, -np.inf)], norm(v, 0)
solve(well(s), s[0]), solve(well(s), s[:, :2]), solve(well(np.stack([s, -s])), s), inv(well(s))
det(well(s)), slogdet(well(np.stack([s, -s]))).logabsdet, [matrix_power(well(s), n) for n in (0, 1, 5, -2)]
cholesky(well(np.tril(s))), cholesky(well(np.stack([s, s.T])), upper=True)
special.expit(m), special.log_expit(m), special.logit(1 / (2.1 + m * m)), special.expit(v[0])
special.softmax(m), special.softmax(a, 1), special.log_softmax(m, 0)
special.logsumexp(m), special.logsumexp(a, (0, 2), keepdims=True), special.logsumexp(a, 1)
np.bincount(i, v[: len(i)])
np.gradient(m), np.gradient(v, 0.5, edge_order=2), np.cross(m[:, :3], v[:3]), np.polyval(v[:3], m), np.sinc(m / 3)
np.trapezoid(m, axis=0), np.rot90(m), np.cumulative_sum(v, include_initial=True), np.vander(v, 3), np.diagflat(v)
np.block([[m, m], [m, m]]), np.insert(v, 1, v[0]), np.delete(m, 1, 0), np.ediff1d(v), np.r_[v, 1, v], np.c_[v, v]
np.apply_along_axis(lambda r: r[:2] * r[0], 0, m), np.select([m > 99, m < 99], [m, -m], 7), np.resize(v, (3, 3))
np.vecdot(a, a[0]), np.vecdot(m, m, axis=0), np.matvec(a, s[0]), np.vecmat(s[0], s), multi_dot([s, s, s[0]])
vector_norm(a, axis=(0, 2), keepdims=True), matrix_norm(a), outer(v, v), trace(s), np.logspace(0, v[0] / 4, 4)
np.choose(i, [s[0], s[1], 7, s]), np.compress(i > 0, s, 1), m.flat[3], m.flat[1::4], np.broadcast_arrays(s, s[0])[1] * 1
as_strided(c := m.copy(), (2, 3, 2), (c.strides[0], c.itemsize * 2, 0)) * 1, as_strided(v.copy(), (2, 3)) + 1
special.gammaln(abs(m) * 3 + 0.3), np.fromfunction(lambda p, q: p * v[0] + q, (2, 3))
"""
OTHERS = """
np.roll(v, i[0]), np.roll(m, int(i[1]) - 9, 0), np.roll(v[v > 0], 1), np.roll(m[:0], 1, 0)
np.repeat(v[: len(i)], i), np.repeat(v, i[0]), np.tile(v[v > 0], 2), np.diff(v[v > 0]), np.diff(m > 0)
np.linspace(v[0], 9, i[0]), np.linspace(-3, k, 5, dtype=int), np.pad(v[v > 9], 1)
np.argsort(a, 1, stable=True), m.argsort(None, "stable"), np.sort(v[v > 0]), a.sort(), v[::2].sort()
np.unique(m), np.unique(m, True, True, True), np.unique(v, return_counts=True)[1].max()
[np.searchsorted(np.sort(v), m, side) for side in ("left", "right")], np.sort(v).searchsorted(0.1)
np.searchsorted(np.unique(v), m), np.searchsorted(v[:0], v), np.searchsorted(v, m, sorter=np.argsort(v))
np.bincount(i), np.bincount(i, minlength=9), np.bincount(i[i > 9]), np.bincount(i > 1)
np.histogram(a), np.histogram(a, k, (-1, 2.5)), np.histogram(v[:1], 2), np.histogram(v[v > 9], 2)
np.histogram(m, [-2, 0, 0.25, 3], weights=m * 2), np.histogram(a, 4, density=True)
np.nanargmax(m, 1), np.nanargmin(a), np.nanvar(m[:1], 0, ddof=1), np.median(v[:0]), np.median(v[v > 0])
np.isclose(m, m[0], atol=0.3), np.isclose(v, v, equal_nan=True), np.allclose(v, v), np.allclose(v, 1)
np.interp(m, np.sort(v), v), np.interp(v, v[:1], v[:1]), np.interp([np.nan, 1, 2], [1, 2], [np.inf, v[0]])
np.convolve(v, [np.inf, 1]), np.einsum("ij,kj", m > 0, m > 1), np.einsum("i,i", i, i, dtype=float)
eigh(s), eigvalsh(s, "U"), qr(m), qr(a, "complete"), qr(m.T, "r"), pinv(m)
svd(m), svd(a, False), svd(m, compute_uv=False), [norm(m, order) for order in (2, -2, "nuc")]
np.roll(m, (1, 2, 3), (0, 1))
np.tile(v, -k)
np.repeat(v, i - 2)
np.repeat(v, [1, 2])
np.pad(m, -1)
np.pad(m, 1.5)
np.pad(m[:0], 1, "edge")
np.pad(m, 1, "edge", constant_values=1)
np.diag(a)
np.diagonal(m).__setitem__(0, 1)
windows(v, 99)
np.diff(v[0])
np.linspace(0, v[0], -k)
np.convolve(v[:0], v)
np.interp(v, v, v[1:])
np.einsum("ij,ij", m, s)
np.einsum("ii", m)
np.einsum("ij->k", m)
np.bincount(i - 1)
np.bincount(i, v[:2])
np.histogram(v, [2, 1])
np.histogram(v, 3, (2, 1))
np.histogram(v, k - 3)
np.histogram(v / 0)
np.nanargmax(v * np.nan)
np.average(v, weights=v * 0)
inv(m)
inv(s * 0)
cholesky(-well(s))
solve(well(s), v)
np.unique_all(m), np.unique_inverse(v[0, ...]), np.sort(np.unique_values(v)), np.union1d(i, i + 1), np.setdiff1d(i, [1])
np.percentile(m, [10, 50], axis=0), np.nanquantile(m[m > 0], 0.3), np.partition(v, 2), v.argpartition(1), np.lexsort((i, s[0, :5]))
np.isin(m, i), np.digitize(m, [0, 1]), np.unravel_index(m.argmax(), m.shape), np.packbits(m > 0), np.array_equal(m, m)
matrix_rank(s), matrix_rank(s[0]), cond(s), svdvals(s), pinv(s, rtol=0.1), eigvals(s + 0j), lstsq(s[:, :2], s[0]), np.polyfit(i, s[0, :5], 1)
np.add.reduceat(m, [0, 2]), np.subtract.reduce(v), np.logaddexp.reduce(m, 1), np.fmax.accumulate(v), special.erfc(m), special.xlogy(k, v)
np.fill_diagonal(s, v[:2]), np.put(m, i, v[:3]), v.put([9, -9], k, "wrap"), np.putmask(a, a > 0, i), np.put_along_axis(m, i[None, :1], 9, 0)
len(m.flat), [x for x in v[:2].flat], m.flags.c_contiguous, m[::2].flags["F"], np.piecewise(v, [v < 0], [abs, 3])
np.finfo(np.result_type(m, 1.0)).eps, np.can_cast(m, int), np.arange(3, device=m.device), m.to_device("cpu"), np.asarray(m, device="cpu")
np.gradient(v, np.cumsum(np.ones_like(v) + (v > 0))), np.delete(v, np.flatnonzero(v > 0)), as_strided(s.copy("F"), (2, 2)) * 1
v.put([99], []), np.choose(i, [i.astype(np.uint8), -1, 300, 2]), np.add.reduceat(v[:1], i * 0), np.polyfit(i, s[0, :5], 1, cov=True)
np.putmask(v, [True], [])
np.put(v, 99, 1)
np.choose(i, [1, 2])
np.vecdot(m, v)
np.gradient(v[:1])
np.zeros(2, device="gpu")
"""
PREAMBLE = """
import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view as windows
from numpy.linalg import *
from scipy import special
def well(s):
    return s + 20 * np.eye(s.shape[-1], dtype=s.dtype)
def f(a, m, s, v, i, k):
    return """
COUNTS = np.array([2, 0, 3, 1, 2])
SHAPES = (3, 4, 5), (4, 6), (5, 5), (7,)


def arguments(kind, extra=0):
    dtype = {"float32": np.float32, "int16": np.int16}.get(kind, np.float64)
    arrays = [numbers(*(n + extra for n in shape), dtype=dtype) for shape in SHAPES]
    if kind == "float32":
        arrays = [np.asfortranarray(x) for x in arrays]
    for x in arrays[:2] + arrays[3:] if kind == "NaN" else ():
        x.flat[2::5] = np.nan
    return *arrays, COUNTS.copy(), 3 + extra


@pytest.mark.parametrize("kind", ["float64", "float32", "int16", "NaN", "symbolic"])
@pytest.mark.parametrize("code", (SMOOTH + OTHERS.lstrip()).split("\n")[1:-1], ids=lambda x: x[:24])
def test_beside_numpy(code, kind):
    function = load(PREAMBLE + code)["f"]
    compiled = rc.compile(function, backend="numpy", dynamic=kind == "symbolic")
    for extra in range(1 + (kind == "symbolic")):
        found, wanted = (outcome(f, arguments(kind, extra)) for f in (compiled, function))
        assert_alike(found, wanted, {2: 1e-3, 4: 2e-6, 8: 1e-13})


@pytest.mark.parametrize("code", SMOOTH.split("\n")[1:-1], ids=lambda x: x[:24])
def test_derivatives(code):
    function = load(PREAMBLE + code)["f"]
    primals = [smooth(*shape, seed=seed) for seed, shape in enumerate(SHAPES)]
    check_derivatives(lambda *x: function(*x, COUNTS, 3), *primals)


def test_windows_and_diagonals_are_views(backend):
    def f(m):
        seen = np.diagonal(m), np.lib.stride_tricks.sliding_window_view(m, 2, 0)
        m += 1
        return seen, rc.vmap(np.trace)(seen[1])

    (diagonal, windows), traces = rc.compile(f, backend=backend)(m := numbers(4, 4))
    np.testing.assert_array_equal(traces, m[:3, 0] + m[1:, 1])
    m[1, 1] = 99
    assert diagonal[1] == windows[0, 1, 1] == 99


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gammaln_everywhere(dtype, backend):
    special, limits = pytest.importorskip("scipy.special"), np.finfo(dtype)
    near = np.geomspace(limits.eps, 1, 200)
    wide = [np.geomspace(limits.tiny, limits.max / 1e3, 300), np.linspace(0, 30, 1201)]
    x = np.concatenate([*wide, 1 - near, 1 + near, 2 - near, 2 + near, [np.inf, np.nan]])
    compiled, x = rc.compile(lambda x: special.gammaln(x), backend=backend), x.astype(dtype)
    with mpmath.workdps(40):  # SciPy's own has few right digits near 1 and 2
        true = [float(mpmath.loggamma(k)) if 0 < k < 3 else special.gammaln(k) for k in x.tolist()]
    np.testing.assert_allclose(compiled(x), true, 8 * limits.eps)
    # Below zero it is the difference of two such terms.
    found, true = compiled(-x), special.gammaln(-x.astype(float))
    np.testing.assert_allclose(found, true, 8 * limits.eps, 32 * limits.eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("limits", [(0, 1), (-0.3, 7.1), (1000, 1000.3), (-1e30, 1e30), (0, 1e-30)])
def test_histogram_of_values_at_the_edges(limits, dtype, backend):
    edges = np.histogram_bin_edges(np.zeros(1, dtype), 999, limits)
    beside = [np.nextafter(edges, dtype(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([edges, *beside, np.array([np.nan, np.inf, -np.inf, 3e38], dtype)])
    found = rc.compile(lambda x: np.histogram(x, 999, limits)[0], backend=backend)(x)
    np.testing.assert_array_equal(found, np.histogram(x, 999, limits)[0])


def test_writes_through_flat(backend):
    def f(m, k):
        m.T.flat[1::3] = [7, 8]
        m.flat[k] = -1
        m[1, 1, ...].flat[0] = 5
        return m

    found = rc.compile(f, backend=backend)(numbers(3, 4), np.int64(-2))
    np.testing.assert_array_equal(found, f(numbers(3, 4), -2))


def test_a_refusal_inside_numpy_names_the_function():
    assert "np.trim_zeros is not supported" in str(refusal(lambda v: np.trim_zeros(v), numbers(5)))


def test_where_no_example_passes_the_calls_own_numbers_decide(backend):
    compiled = rc.compile(lambda sizes: np.ravel_multi_index(([5], [5]), sizes), backend=backend)
    with pytest.raises(ValueError, match="invalid entry"):
        compiled(np.array([2, 2]))
    with pytest.raises(rc.RefcompError, match="no example"):
        compiled(np.array([9, 9]))


def test_einsum_finds_a_cheap_order():
    chain = rc.compile(lambda m, v: np.einsum("ij,jk,kl,l", m, m, m, v))
    assert chain.explain(np.ones((999, 999)), np.ones(999)).peak_bytes < 999 * 999


@pytest.mark.parametrize(
    "function",
    [
        lambda m: np.pad(m, 1, "median"),
        lambda m: np.unique(m, axis=0),
        lambda m: np.histogram(m, "auto"),
        lambda m: np.meshgrid(m, m, copy=False),
        lambda m: np.percentile(m, 50, overwrite_input=True),
        lambda m: np.subtract.reduce(m, out=m[0]),
        lambda m: np.place(m, m > 0, [1]),
        lambda m: np.shares_memory(m, m),
        lambda m: np.array_str(m),
        lambda m: np.lib.stride_tricks.as_strided(m, (10,), (8,)),
        lambda m: (list(flat := m.flat), list(flat)),
        lambda m: np.choose(m > 0, [1, 2], mode=1),
        lambda m: np.polyfit(m[0], m[1], 1, full=True),
        lambda m: np.percentile(m, 50, m.argmax() % 2),
        lambda m: m.flat + 1,
        lambda m: m.flat == 1,
        lambda m: m.flags.owndata,
        rc.grad(lambda m: np.percentile(m, 9)),
        rc.grad(lambda m: np.linalg.eigvalsh(m).sum()),
    ],
)
def test_what_is_left_out_is_refused(function):
    assert refusal(function, numbers(3, 3)).location.file == __file__


@pytest.mark.gpu
def test_a_trip_to_the_host_is_not_silent():
    with pytest.warns(UserWarning, match="np.sort runs on the host") as caught:
        found = rc.compile(lambda x: np.sort(-x) * 2)(rc.to_device(np.arange(3.0), "cuda"))
    assert list(rc.to_numpy(found)) == [-4, -2, 0] and caught[0].filename == __file__
