"""The table's NumPy functions that are written in others, or that call a library."""

from conformance import operands as data
from conformance.dtypes import DTYPES, FULL_FLOATS, KINDS
from conformance.operands import ROW, arrays
from conformance.ops import Op
from conformance.table import LOG_OF_SUM, MEAN, VARIANCE, one, product, small, specials
from conformance.tolerance import EXACT, EXACT_BUT_ZEROS, Tolerance

# Sums of rounded terms, which may cancel.
ROUNDED = Tolerance(ulps=16, floor=4, signed_zeros=False)

vector = arrays((ROW,), fill=data.small)
knots = arrays((ROW,), (5,), fill=data.small)
square = arrays((6, 6), fill=data.small)
_WELL = "a = x + 99 * np.eye(len(x), dtype=x.dtype); "


def moving(code: str, operands: data.Operands = one) -> Op:
    return Op(code, operands, EXACT, DTYPES, KINDS[:1], needs_axis=True)


def of_floats(code: str, operands: data.Operands, tolerance: Tolerance = EXACT_BUT_ZEROS) -> Op:
    return Op(code, operands, tolerance, FULL_FLOATS, KINDS[:1], needs_axis=True)


REARRANGING = (
    moving("np.roll(x, 5), np.roll(x, (1, -2), (0, 1)), np.tile(x, (2, 2))"),
    moving("np.repeat(x, 2, 0), x.repeat(3), np.meshgrid(x[:2, :2], x[:1])"),
    moving("np.pad(x, (1, 2)), np.pad(x, ((0, 0), (2, 9)), 'reflect')"),
    moving("np.triu(x), np.tril(x, 2), np.diag(x, 1), np.diag(x[:1].ravel(), -1)"),
    moving("np.diagonal(x), x.diagonal(-1), np.lib.stride_tricks.sliding_window_view(x, 1, 1)"),
    moving("np.lib.stride_tricks.sliding_window_view(x, (2, 3)).copy()"),
    of_floats("np.kron(x[:2, :3], x), np.trace(x), x.trace(1)", small),
)

SEQUENCES = (
    moving("np.diff(x), np.diff(x, 2, 0)", small),
    of_floats("np.linspace(x.max(), x.min() - 1, 9)", small, ROUNDED),
    of_floats("np.convolve(x, y), np.correlate(x, y, 'same')", product((ROW,), (5,))),
    Op("np.interp(x / 4, np.arange(-2, 3), y)", knots, EXACT_BUT_ZEROS, FULL_FLOATS, KINDS[:1]),
    of_floats(
        "np.sort(x), np.argsort(x, 0, 'stable'), x.argsort(stable=True), (+x).sort()", specials
    ),
    of_floats("s = np.unique(x); np.searchsorted(s, x), s.searchsorted(x, 'right')", specials),
    of_floats("np.histogram(x, 8, (-4, 4)), np.bincount(abs(x).astype(int))", vector),
)

STATISTICS = (
    of_floats("np.nansum(x, 0), np.nanmax(x, 0), np.nanmin(x, 1), np.nancumsum(x, 0)", specials),
    of_floats("np.nanprod(x[:3], 0), np.nancumprod(x[:3], 0)", specials),
    of_floats("np.nanargmax(x, 1), np.nanargmin(x, 1)", specials),
    of_floats(
        "np.nanmean(x, 0), np.average(x, 0), np.median(x, 0), np.nanmedian(x, 1)", specials, MEAN
    ),
    of_floats("np.nanvar(x, 1), np.nanstd(x, 1)", specials, VARIANCE),
    of_floats("np.cov(x), np.corrcoef(x)", small, ROUNDED),
    of_floats("np.isclose(x, x[::-1], atol=1), np.allclose(x, x)", specials),
)

ALGEBRA = (
    of_floats("np.einsum('ij,kj,kl', x, x, x), np.einsum('ii->', x)", square),
    of_floats("np.linalg.norm(x, axis=1), np.linalg.norm(x)", small, VARIANCE),
    of_floats("np.linalg.matrix_power(x, 3)", square),
    of_floats(_WELL + "np.linalg.solve(a, x), np.linalg.inv(a), np.linalg.cholesky(a)", square),
    of_floats(_WELL + "np.linalg.det(a), np.linalg.slogdet(a), np.linalg.pinv(a)", square),
    of_floats(
        "np.linalg.eigh(x), np.linalg.eigvalsh(x), np.linalg.qr(x), np.linalg.svd(x)", square
    ),
    of_floats("scipy.special.expit(x), scipy.special.log_expit(x)", specials, VARIANCE),
    of_floats("scipy.special.logit(x / 16 + 0.5)", small, VARIANCE),
    of_floats("scipy.special.gammaln(x * 1.25)", small, ROUNDED),
    of_floats("scipy.special.softmax(x, 1)", small, VARIANCE),
    of_floats("scipy.special.logsumexp(x, 1), scipy.special.log_softmax(x, 1)", small, LOG_OF_SUM),
)

_COMPLEX = "c = (x + 1j * x[::-1]) / 8; "
COMPLEX = (
    of_floats(_COMPLEX + "c * c.conj() - c, c @ c.T, c.sum(0), np.cumsum(c, 1), c == c.T", square),
    of_floats(_COMPLEX + "c[[0, 2]], c[::-2].T, np.where(x > 0, c, 2j), c.max(0), c * x", square),
    of_floats(_COMPLEX + "c.imag[1:] *= 2; c.real = x; c, np.real(c), np.imag(c[0])", square),
    of_floats(_COMPLEX + "np.isreal(c), np.iscomplex(c), np.ndarray(x.shape, c.dtype)[:0]", square),
    of_floats(_COMPLEX + "abs(c), np.angle(c + 2)", small, ROUNDED),
    of_floats(_COMPLEX + "c / (c + 3), c**3, np.exp(c), np.log(c + 2), np.sqrt(c)", small, ROUNDED),
    *(
        of_floats(_COMPLEX + ", ".join(f"np.fft.{call}" for call in calls.split()), square)
        for calls in (
            "fft(c) ifft(c,4) fft2(c) ifft2(c) fftn(c) ifftn(c) fftshift(c) ifftshift(c)",
            "rfft(x) irfft(c) rfft2(x) irfft2(c) rfftn(x) irfftn(c) hfft(c) ihfft(x)",
        )
    ),
    of_floats("np.fft.fftfreq(8, x.max()), np.fft.rfftfreq(8, x.max())", square),
)

PICKING = (
    moving("c = x.copy(); c.flat[::7] = x[:1]; c, x.flat[1::5], x.flags.c_contiguous"),
    moving("c = x.copy(); np.putmask(c, x[::-1] > 0, x[:1]); c.put([3, 1], x); c"),
    moving("np.choose(x > 0, [x, x[::-1]]), (x > 0).choose([x[:1], x])"),
    moving("np.compress(x[:, :1].ravel() > 0, x, 0), x.compress(x.ravel() > 0)"),
    moving("[+v for v in np.broadcast_arrays(x, x[:1])], x.to_device(x.device)"),
    of_floats("+np.lib.stride_tricks.as_strided(x.copy(), (x.size // 9, 4), (8, 16))", square),
    of_floats("np.delete(x, 1, 0), np.delete(x, np.flatnonzero(x[:1] > 0), 1)", square),
    of_floats("np.can_cast(x, int), np.finfo(x.dtype).eps, np.iinfo(np.int8).max", small),
    of_floats(
        "x.astype(np.common_type(x)), np.vecdot(x, x), np.matvec(x, x), np.vecmat(x, x)", square
    ),
    of_floats("np.gradient(x), np.cross(x[:, :3], x[:, 3:]), np.polyval([1, 2, 3], x)", square),
)

LIBRARY = (
    of_floats("np.percentile(x, 30, 0), np.quantile(x, [0.1, 1]), np.partition(x, 1)", square),
    of_floats("np.nanpercentile(x, 30), np.nanquantile(x, 0.5), np.argpartition(x, 1)", square),
    of_floats("x.argpartition(2), np.lexsort(x), np.isin(x, [1, 2]), np.digitize(x, [0])", square),
    of_floats("np.ravel_multi_index(np.unravel_index(x.argmax(0), (2, 3)), (2, 3))", square),
    of_floats("np.unpackbits(np.packbits(x > 0)), np.i0(x), np.sort_complex(x)", square),
    of_floats("np.add.reduceat(x, [0, 2]), np.subtract.reduce(x), np.fmax.accumulate(x)", square),
    of_floats("np.linalg.matrix_rank(x), np.linalg.cond(x), np.linalg.svdvals(x)", square),
    of_floats("np.linalg.eig(x + 0j), np.linalg.eigvals(x + 0j), np.linalg.lstsq(x, x)", square),
    of_floats("np.polyfit(np.arange(len(x)), x, 1), scipy.special.erfc(x)", square),
)
