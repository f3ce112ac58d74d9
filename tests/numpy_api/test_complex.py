"""Complex numbers beside NumPy: each ufunc everywhere in the plane, programs, and derivatives."""

# ruff: noqa: E501

import itertools

import numpy as np
import pytest
from comparing import assert_alike, numbers, outcome, refusal
from differences import check_derivatives, smooth

import refcomp as rc
from conformance.source import load
from refcomp.passes.complex_functions import RULES

# NumPy's own forms of these lose digits near 0, or follow no standard where a part is not finite.
NAIVE = {np.log1p, np.expm1}
POWERS = {np.power, np.float_power}


def plane(dtype):
    """Every pair of special values, and then points of all sizes, some near the branch points."""
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    edge = np.log(limits.max) + 0.2
    sizes = [0, limits.smallest_subnormal * 3, limits.tiny, 1e-9, 0.5, 1, 2, edge, 1e20, limits.max]
    specials = [np.nan, np.inf, -np.inf, *sizes, *(-float(x) for x in sizes)]
    grid = np.array([complex(*pair) for pair in itertools.product(specials, specials)])
    drawn = (random.normal(size=(3000, 2)) * 10 ** random.uniform(-6, 2, (3000, 2))) @ [1, 1j]
    return np.concatenate([grid, drawn + random.choice([0, 0, 1, -1, 1j, -1j], 3000)]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("ufunc", RULES, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_over_the_plane(ufunc, dtype):
    pytest.importorskip("cffi")
    operands = [plane(dtype), np.random.default_rng(1).permutation(plane(dtype))][: ufunc.nin]
    found = rc.compile(lambda *x: ufunc(*x))(*operands)
    with np.errstate(all="ignore"):
        wanted, wide = ufunc(*operands), [x.astype(np.clongdouble) for x in operands]
        true = ufunc(*wide)
        if ufunc is np.log1p:
            series = sum(-((-wide[0]) ** n) / n for n in range(1, 12))
            true = np.where(abs(wide[0]) < 0.01, series, true)
        assert found.dtype == wanted.dtype
        if wanted.dtype == bool:
            return np.testing.assert_array_equal(found, wanted)
        limits, growth = np.finfo(dtype), 1
        if ufunc in POWERS or ufunc is np.exp2:  # which magnify the rounding of the exponent
            growth += abs(wide[-1]) * (1 + abs(np.log(wide[0])))
        size = abs(true) + (abs(np.exp(wide[0]) * wide[0].imag) if ufunc is np.expm1 else 0)
        bound = 4 * growth * (limits.eps * size + limits.smallest_subnormal)
        is_right = (abs(found - true) <= bound) | (bound > size)
        is_alike = True
        for x, y, z in ((f(found), f(wanted), f(true)) for f in (np.real, np.imag)):
            is_near = np.isclose(x, z.astype(y.dtype), 8 * limits.eps, 0) | np.isclose(
                x, y, 8 * limits.eps, 0
            )
            is_alike = is_alike & (is_near | np.isnan(x) & np.isnan(y))
        is_wild = ~np.isfinite(found) & (~np.isfinite(wanted) | np.isnan(operands[-1]))
        is_right |= is_alike | is_wild & (ufunc in NAIVE | POWERS | {np.multiply, np.square})
    wrong = np.flatnonzero(~is_right)
    assert not len(wrong), [[x[k] for x in (*operands, found, wanted)] for k in wrong[:6]]


# In a matrix `z`, a square `s` and a vector `v` that are complex, a real matrix `x` and a number `c`.
SMOOTH = """
z * v + x / z - c, -z.conj(), z**2, z**3, z**-1, z**-2, z**0.5, z**v, 2**z, x**2 * 1j, z * c.real
abs(z), np.angle(z), np.angle(v[0], deg=True), np.sign(z), np.exp(1j * x), np.where(x > 0, z, c)
[f(z) for f in (np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh, np.sqrt, np.log, np.log1p, np.expm1)]
[f(v) for f in (np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh, np.exp2, np.log10)]
z.real * 2, z.imag.T @ x, np.real(v[1]), np.imag(c), v[::-1].imag[1:].sum(), x.imag + x, x.astype(complex)
z.sum(), z.sum(0), z.mean(1), np.cumsum(z, 1), z.var(), z.std(0, ddof=1), z.mean(0, where=x > -9)
z.prod(0), np.cumprod(v), v.prod(), z[:0].prod(0)
z @ s, s @ v, x @ s, np.vdot(v, s[0]), np.outer(v, v), np.einsum("ij,kj", z, z), np.trace(s), np.kron(v, z)
z[[0, 2], 1:], z.T.reshape(-1), np.concatenate([z, x]), np.roll(z, 1), np.diagonal(s) * 1, np.pad(v, 1)
np.linalg.norm(z), np.linalg.norm(z, 1, 0), np.cov(z), np.corrcoef(z) * np.tri(3, k=-1), np.correlate(v, s[0, :2], "full")
solve(well(s), v), inv(well(s)), det(well(s)), tuple(slogdet(well(s))), solve(well(s).real, v)
cholesky(well(np.tril(s, -1) + np.diag(v.real))), cholesky(well(s @ s.T.conj()), upper=True)
fft(z), ifft(z, 3, 0), fft(x, 7, norm="ortho"), ifft(v, 2, norm="forward"), fft2(z), ifftn(z, (2, 6), (1, 0))
rfft(x), rfft(x, 5, 0), rfft(x, 2), irfft(z), irfft(z, 5, 0, "ortho"), irfft(v, 9), irfft(x, 4)
rfft2(x), irfft2(z), irfftn(rfftn(x), x.shape, (0, 1)), hfft(v), ihfft(x, norm="forward"), ifft2(x), fftn(z)
fftshift(z), ifftshift(z, 0), fftfreq(len(v), x[0, 0]), rfftfreq(len(x), x[0, 1])
np.linspace(v[0], c, 4), np.interp(x, np.arange(-2, len(v) - 2), v), np.average(z, 0, abs(x[:, 0]) + 1)
"""
OTHERS = """
z.max(), z.min(0), z.argmax(), z.argmin(1), np.sort(v), np.unique(z), np.clip(z, -1, 1 + 1j), np.median(v)
z == v, z < 0, z.any(), np.count_nonzero(z), z.astype(bool), np.isreal(z), np.iscomplex(v), np.isclose(z, v)
np.round(z), np.round(z / 3, 1), np.nan_to_num(z / 0), np.nansum(z), np.nanmean(z), np.nanmax(v), np.nanvar(z)
z[abs(z) > 2], z[x > 0].sum(), z.astype(np.complex64), np.zeros(3, complex), np.full(2, c), np.array([c, v[0]])
z.astype(float), v[0].astype(int), np.complex64(x[0, 0]), np.iscomplexobj(z), np.empty_like(z).shape
v[0].item(), complex(v[1]) * c, complex(x[0, 0], 2) ** 2, abs(v[0].item()), float(x[0, 0]) * 1j, v.tolist()
v[0].item().real, v[0].item().conjugate(), v[0].conjugate(), 1 / (v[0].item() + 9), c == v[0].item(), c.imag
eigh(s + s.T.conj()), eigvalsh(s), svd(z), qr(z), pinv(z), norm(z, 2)
np.add.at(z, ([0, 0], [1, 1]), c), z.__setitem__(x > 0, 1j), v.__imul__(v[::-1]), np.multiply(s, s, s)
z.real.__iadd__(x), setattr(v, "imag", 7), s.imag.__setitem__(([0, 1], 2), x[0, :2]), s.real[0].fill(3)
z.real, z[1:].imag, (w := z * 2), w.real
s.real.flatten("A"), s.imag.reshape(-1, order="A") * 1, s.real.copy("A"), z.real.ravel(), np.ascontiguousarray(z.imag).fill(9)
z * (1j * x.astype(float).sum()), fft2(x, np.array([2, 3]))
setattr(z, "real", 2 + 1j)
1j / (x.astype(float)[0, 0] * 0)
z // 2
np.floor(z)
x.__iadd__(z)
x.__setitem__(0, c)
x.imag.fill(1)
setattr(x, "imag", 1)
1 / (v[0].item() * 0)
v[0].item() < 1
float(v[0].item())
fft(v, 0)
rfft(z)
fft(z, axis=2)
ifft(z, norm="both")
"""
PREAMBLE = """
import numpy as np
from numpy.fft import *
from numpy.linalg import *
def well(s):
    return s + 20 * np.eye(len(s), dtype=s.dtype)
def f(z, s, v, x, c):
    return """
SHAPES = (3, 4), (4, 4), (4,)


def lines(text):
    return pytest.mark.parametrize("code", text.split("\n")[1:-1], ids=lambda x: x[:24])


def arguments(dtype=complex, extra=0, draw=numbers):
    shapes = [[n + extra for n in shape] for shape in SHAPES]
    z, s, v = ((draw(*n) + 0.125 + 1j * draw(*n, seed=1)).astype(dtype) for n in shapes)
    return (
        z,
        np.asfortranarray(s),
        v,
        draw(*shapes[0], seed=2).astype(z.real.dtype),
        0.5 - 2j + extra,
    )


@pytest.mark.parametrize("kind", ["numpy", "c", "complex64", "symbolic"])
@lines(SMOOTH + OTHERS.lstrip())
def test_beside_numpy(code, kind):
    function = load(PREAMBLE + code)["f"]
    backend = "c" if kind in ("c", "symbolic") and pytest.importorskip("cffi") else "numpy"
    compiled = rc.compile(function, backend=backend, dynamic=kind == "symbolic")
    dtype = np.complex64 if kind == "complex64" else complex
    for extra in range(1 + (kind == "symbolic" and "tri(" not in code)):
        found, wanted = (outcome(f, arguments(dtype, extra)) for f in (compiled, function))
        assert_alike(found, wanted, {4: 2e-6, 8: 1e-13})


@lines(SMOOTH)
def test_derivatives(code):
    check_derivatives(load(PREAMBLE + code)["f"], *arguments(draw=smooth))


def escape_times(c, z):
    counts = np.zeros(c.shape, int)
    for n in range(40):
        inside = abs(z) < 2
        if not inside.any():
            break
        counts[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]
    return counts


def phases(z, step):
    total, re = 0j, z.real
    for k in range(len(z)):
        z[k] *= np.exp(-2j * np.pi * k / len(z)) if z[k].imag > 0 else step
        total += z[k] + re[k]
    return total, rc.associative_scan(lambda a, b: a * b, z[:5])


def turning_then_raising(z, at):
    for k in range(len(at)):
        z *= 1j
        z[at[k]] += 1


def overlapping(a, b):
    a += b * 1j
    return b.sum()


@rc.custom_op(mutates=("z",))
def doubled(z, w):
    z *= w
    return z.sum()


doubled.def_shape(lambda z, w: rc.ArraySpec((), z.dtype))


def with_an_op(z):
    w = z * 2
    return doubled(z[::2], 1j), doubled(w, w[1]), doubled(w.imag, 2), w


def line(n=50):
    return (numbers(n) + 1j * numbers(n, seed=1)) / 4


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (escape_times, lambda: (line(), np.zeros(50, complex))),
        (phases, lambda: (line(), 2j)),
        (turning_then_raising, lambda: (line(), np.array([0] * 40 + [99]))),
        (overlapping, lambda: ((z := line())[1:], z[:-1])),
        (with_an_op, lambda: (line(),)),
        (lambda z: rc.vmap(lambda y: np.fft.fft(y) * y.imag)(z), lambda: (line().reshape(5, 10),)),
    ],
)
def test_programs(function, given, backend):
    ours, theirs = given(), given()
    found, wanted = outcome(rc.compile(function, backend=backend), ours), outcome(function, theirs)
    assert_alike((found, ours), (wanted, theirs), {8: 1e-13})


@pytest.mark.gpu
def test_device_arrays():
    def f(z, c):
        z.imag[::2] *= 2
        return np.exp(z * c).T @ z, z.real, z.sum(), np.fft.ifft(z)

    z = line().reshape(5, 10).astype(np.complex64)
    with pytest.warns(UserWarning, match="runs on the host"):
        found = rc.compile(f)(there := rc.to_device(z, "cuda"), 0.5j)
    for x, y in zip(rc.to_numpy([*found, there]), [*f(z, 0.5j), z]):
        np.testing.assert_allclose(x, y, atol=1e-5, strict=True)


def test_a_number_is_an_input_and_parts_are_views():
    compiled, z = rc.compile(lambda z, c: (z * c, z.imag)), line()
    for c in (1j, 2 - 1j):
        found, part = compiled(z, c)
        np.testing.assert_array_equal(found, z * c)
    assert compiled.stats.compiles == 1 and np.shares_memory(part, z)


def test_the_gradient_is_the_conjugate_of_the_steepest_ascent():
    z = line()
    np.testing.assert_allclose(rc.grad(lambda z: (abs(z + 9) ** 2).sum())(z), 2 * (z + 9).conj())
    assert "float scalar" in str(refusal(rc.grad(np.sum), z))


def test_verify_allows_for_rounding_and_no_more(monkeypatch):
    def f(z):
        return np.exp(z / 3) ** 3 @ (z / 7), abs(z / 3).sum(), np.cumprod(z + 1.1)

    rc.compile(f, verify=True)(line(300))
    monkeypatch.setitem(RULES, np.exp, lambda z: z)
    with pytest.raises(rc.VerificationError):
        rc.compile(f, verify=True)(line(301))


def test_a_field_of_a_record_is_refused():
    z = np.zeros(4, [("x", float), ("z", complex)])["z"]
    assert "whole elements" in str(refusal(lambda z: z * 2, z))
