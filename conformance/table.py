"""The table's NumPy ops: what is computed, on what data, and how close it must come."""

from conformance import operands as data
from conformance.dtypes import BOOL, DTYPES, FLOATS, FULL_FLOATS, INTEGERS, KINDS, WIDTHS, spell
from conformance.operands import MATRIX, ROW, against, arrays, indexed, masked, pairs
from conformance.ops import Op
from conformance.tolerance import EXACT_BUT_ZEROS, Tolerance

TRANSCENDENTAL = Tolerance(ulps=4)
# log(exp(x) + exp(y)) cancels where it is near zero.
LOG_OF_SUM = Tolerance(ulps=4, floor=1)
# The sums under these are exact, which leaves a division, and for a variance its rounded terms.
MEAN = Tolerance(ulps=2, signed_zeros=False)
VARIANCE = Tolerance(ulps=16, signed_zeros=False)
# A pairwise sum is a few ulp off at this length, and a running sum about a hundred.
LONG_SUM = Tolerance(ulps=16, signed_zeros=False)
# One ulp of the mean, as a share of the spread, is already several hundred.
SHIFTED_VARIANCE = Tolerance(ulps=1024, signed_zeros=False)

# Past the lengths at which emitters split a reduction or start threads.
LONG = 70_001

one = arrays(MATRIX)
two = arrays(MATRIX, MATRIX)
three = arrays(MATRIX, MATRIX, MATRIX)
cube = arrays((3, 5, 7))
small = arrays(MATRIX, fill=data.small)
small_cube = arrays((3, 5, 7), fill=data.small)
summable = arrays(MATRIX, fill=data.summable)
factors = arrays(MATRIX, fill=data.factors)
sparse = arrays(MATRIX, fill=data.sparse)
specials = arrays(MATRIX, fill=data.with_specials(data.small))
long = arrays((LONG,), fill=data.small)


def product(*shapes: data.Shape) -> data.Operands:
    return arrays(*shapes, fill=data.summable)


OPERATORS = (
    Op("x + y", pairs),
    Op("x - y", pairs),
    Op("x * y", pairs),
    Op("x / y", pairs),
    Op("x // y", pairs),
    Op("x % y", pairs),
    Op("divmod(x, y)", pairs),
    Op("x ** y", data.powers, TRANSCENDENTAL),
    Op("x ** 2", one),
    Op("x ** 3", one, TRANSCENDENTAL),
    Op("x ** 0.5", one, TRANSCENDENTAL, FLOATS),
    Op("x ** -1", one, TRANSCENDENTAL),
    Op("x & y", pairs),
    Op("x | y", pairs),
    Op("x ^ y", pairs),
    Op("x << y", pairs),
    Op("x >> y", pairs),
    Op("x < y", pairs),
    Op("x <= y", pairs),
    Op("x > y", pairs),
    Op("x >= y", pairs),
    Op("x == y", pairs),
    Op("x != y", pairs),
    Op("-x", one),
    Op("+x", one),
    Op("~x", one),
    Op("abs(x)", one),
    Op("x * y + z", three),
    Op("x * 3 - 1", one),
    Op("0.1 * x", one),
    Op("x + 200", one),
    Op("x > -1", one),
    Op("x + np.float32(0.1)", one),
    Op("y + x", against("int8")),
    Op("y * x", against("float32")),
    Op("y < x", against("uint64")),
    Op("x[:, None] - y", arrays(MATRIX, (3, 1)), quick=WIDTHS),
    Op("2 + x, 2 - x, 2 / x", one, quick=KINDS),
    Op("7 // x, 7 % x, divmod(7, x)", one, quick=KINDS),
    Op("2.5 ** x", one, TRANSCENDENTAL, FLOATS, quick=FULL_FLOATS),
    Op("5 & x, 5 | x, 5 ^ x, 1 << x, 99 >> x", one, quick=KINDS),
)

EXACT_UFUNCS = (
    Op("np.sqrt(x)", one),
    Op("np.square(x)", one),
    Op("np.reciprocal(x)", arrays(MATRIX, fill=data.not_zero)),
    Op("np.fabs(x)", one),
    Op("np.sign(x)", one),
    Op("np.conjugate(x)", one),
    Op("np.floor(x)", one),
    Op("np.ceil(x)", one),
    Op("np.trunc(x)", one),
    Op("np.rint(x)", one),
    Op("np.round(x)", one),
    Op("np.round(x, 2)", one, dtypes=FULL_FLOATS),
    Op("np.isnan(x)", one),
    Op("np.isinf(x)", one),
    Op("np.isfinite(x)", one),
    Op("np.signbit(x)", one),
    Op("np.spacing(x)", one),
    Op("np.modf(x)", one),
    Op("np.frexp(x)", one),
    Op("np.bitwise_count(x)", one),
    Op("np.logical_not(x)", one),
    Op("np.logical_and(x, y)", pairs),
    Op("np.logical_or(x, y)", pairs),
    Op("np.logical_xor(x, y)", pairs),
    Op("np.fmod(x, y)", pairs),
    Op("np.gcd(x, y)", pairs),
    Op("np.lcm(x, y)", pairs),
    Op("np.copysign(x, y)", pairs),
    Op("np.nextafter(x, y)", pairs),
    Op("np.heaviside(x, y)", pairs),
    Op("np.ldexp(x, y)", against("int32")),
    Op("np.maximum(x, y)", pairs, EXACT_BUT_ZEROS),
    Op("np.minimum(x, y)", pairs, EXACT_BUT_ZEROS),
    Op("np.fmax(x, y)", pairs, EXACT_BUT_ZEROS),
    Op("np.fmin(x, y)", pairs, EXACT_BUT_ZEROS),
    Op("np.clip(x, y, z)", three, EXACT_BUT_ZEROS),
    Op("x.clip(1, None)", one, EXACT_BUT_ZEROS),
    Op("np.where(z, x, y)", masked),
    Op("np.where(x, y, 0)", pairs),
    Op("np.around(x), x.round()", one, quick=KINDS),
    Op("np.real(x), x.real, x.conj(), x.conjugate()", one, quick=KINDS),
    Op("np.nan_to_num(x), np.nan_to_num(x, nan=2, posinf=3)", one, quick=KINDS),
    Op("np.subtract.outer(x, y)", arrays((37,), (ROW,)), quick=KINDS),
)

TRANSCENDENTALS = (
    Op("np.exp(x)", one, TRANSCENDENTAL),
    Op("np.exp2(x)", one, TRANSCENDENTAL),
    Op("np.expm1(x)", one, TRANSCENDENTAL),
    Op("np.log(x)", one, TRANSCENDENTAL),
    Op("np.log2(x)", one, TRANSCENDENTAL),
    Op("np.log10(x)", one, TRANSCENDENTAL),
    Op("np.log1p(x)", one, TRANSCENDENTAL),
    Op("np.cbrt(x)", one, TRANSCENDENTAL),
    Op(  # SciPy has no loop for long double
        "scipy.special.erf(x)",
        one,
        TRANSCENDENTAL,
        FULL_FLOATS,
        expected="scipy.special.erf(x.astype(float) if x.itemsize > 8 else x)",
    ),
    Op("np.sin(x)", one, TRANSCENDENTAL),
    Op("np.cos(x)", one, TRANSCENDENTAL),
    Op("np.tan(x)", one, TRANSCENDENTAL),
    Op("np.arcsin(x)", one, TRANSCENDENTAL),
    Op("np.arccos(x)", one, TRANSCENDENTAL),
    Op("np.arctan(x)", one, TRANSCENDENTAL),
    Op("np.sinh(x)", one, TRANSCENDENTAL),
    Op("np.cosh(x)", one, TRANSCENDENTAL),
    Op("np.tanh(x)", one, TRANSCENDENTAL),
    Op("np.arcsinh(x)", one, TRANSCENDENTAL),
    Op("np.arccosh(x)", one, TRANSCENDENTAL),
    Op("np.arctanh(x)", one, TRANSCENDENTAL),
    Op("np.deg2rad(x), np.radians(x)", one, TRANSCENDENTAL),
    Op("np.rad2deg(x), np.degrees(x)", one, TRANSCENDENTAL),
    Op("np.arctan2(x, y)", pairs, TRANSCENDENTAL),
    Op("np.hypot(x, y)", pairs, TRANSCENDENTAL),
    Op("np.float_power(x, y)", pairs, TRANSCENDENTAL),
    Op("np.logaddexp(x, y)", pairs, LOG_OF_SUM),
    Op("np.logaddexp2(x, y)", pairs, LOG_OF_SUM),
)

CASTS = (
    *(Op(f"x.astype({spell(to)})", arrays(MATRIX, fill=data.castable(to))) for to in DTYPES),
    Op("np.astype(x, np.float32), np.float64(x[0, 3])", one, quick=KINDS),
    Op("x.item(3), x[0, :2].tolist()", one, quick=KINDS),
)

REDUCTIONS = (
    Op("np.sum(x)", summable, EXACT_BUT_ZEROS),
    Op("x.sum(0), x.sum(-1, keepdims=True)", specials, EXACT_BUT_ZEROS),
    Op("x.sum(axis=(0, 2)), x.sum(1, dtype=np.float64)", small_cube, EXACT_BUT_ZEROS, quick=WIDTHS),
    Op("x.sum()", arrays((LONG,), fill=data.noise), LONG_SUM, FULL_FLOATS),
    Op("np.prod(x), x.prod(0), x.prod(1, keepdims=True)", factors, EXACT_BUT_ZEROS),
    Op("np.max(x), np.min(x)", small, EXACT_BUT_ZEROS),
    Op("x.max(0), x.max(1, keepdims=True)", one, EXACT_BUT_ZEROS),
    Op("x.min(0, keepdims=True), x.min(1)", one, EXACT_BUT_ZEROS),
    Op("np.ptp(x, axis=0), np.ptp(x)", specials, EXACT_BUT_ZEROS),
    Op("np.mean(x)", small, MEAN),
    Op("x.mean(0), x.mean(1, keepdims=True)", specials, MEAN),
    Op("np.var(x)", small, VARIANCE),
    Op("x.var(0), x.var(1, ddof=1, keepdims=True)", specials, VARIANCE),
    Op("x.var(1)", arrays(MATRIX, fill=data.far_from_zero), SHIFTED_VARIANCE, FULL_FLOATS),
    Op("np.std(x, axis=-1)", specials, VARIANCE),
    Op("np.any(x), x.any(0), x.any(1, keepdims=True)", sparse),
    Op("np.all(x), x.all(0, keepdims=True), x[:, 2:].all(1)", sparse),
    Op("np.count_nonzero(x), np.count_nonzero(x, axis=1, keepdims=True)", sparse),
    Op("np.argmax(x), np.argmin(x)", one),
    Op("x.argmax(0), x.argmax(1, keepdims=True)", specials),
    Op("x.argmin(0, keepdims=True), x.argmin(1)", specials),
    Op("x.argmax(), x.min(), (x > 0).sum()", long, EXACT_BUT_ZEROS, quick=WIDTHS),
    Op("np.add.reduce(x, 1), np.maximum.reduce(x)", small, EXACT_BUT_ZEROS, quick=WIDTHS),
    Op("np.cumsum(x)", summable, EXACT_BUT_ZEROS),
    Op("x.cumsum(0), x.cumsum(1)", specials, EXACT_BUT_ZEROS),
    Op("x.cumsum()", long, EXACT_BUT_ZEROS, FULL_FLOATS),
    Op("np.cumprod(x, axis=1)", factors, EXACT_BUT_ZEROS),
    Op("x.cumprod(0), np.multiply.reduce(x)", factors, EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.amax(x, 1), np.amin(x, 0)", one, EXACT_BUT_ZEROS, quick=KINDS),
    Op("x.std(0)", specials, VARIANCE, quick=KINDS),
    Op("x.sum(1, where=x > 0, initial=1)", small, EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.minimum.reduce(x, 1, initial=1)", one, EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.add.accumulate(x, 1)", specials, EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.multiply.accumulate(x)", factors, EXACT_BUT_ZEROS, quick=KINDS),
    *(
        Op(f"np.{name}.reduce(x, 1), np.{name}.accumulate(x)", operands, quick=quick)
        for name, operands, quick in (
            *((f"logical_{name}", sparse, (BOOL,)) for name in ("and", "or", "xor")),
            *((f"bitwise_{name}", one, KINDS) for name in ("and", "or", "xor")),
        )
    ),
    Op("np.maximum.accumulate(x, 1)", one, EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.minimum.accumulate(x)", one, EXACT_BUT_ZEROS, quick=KINDS),
)

PRODUCTS = (
    Op("x @ y", product((21, 19), (19, ROW)), EXACT_BUT_ZEROS),
    Op("x @ y.T", product((ROW, 131), (35, 131)), EXACT_BUT_ZEROS, FULL_FLOATS),
    Op("x.T @ x", specials, EXACT_BUT_ZEROS, FULL_FLOATS),
    Op("np.matmul(x, y)", product((2, 1, 5, 7), (3, 7, 9)), EXACT_BUT_ZEROS, quick=WIDTHS),
    Op("x @ y, y @ x.T", product(MATRIX, (ROW,)), EXACT_BUT_ZEROS, quick=WIDTHS),
    Op("np.dot(x, y)", product((ROW,), (ROW,)), EXACT_BUT_ZEROS),
    Op("x.dot(y)", product((2, 5, 7), (7, 3)), EXACT_BUT_ZEROS, quick=WIDTHS),
    Op("[1, 0, 2] @ x", arrays((3, ROW), fill=data.small), EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.inner(x, y)", product((5, 7), (3, 7)), EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.vdot(x, y)", product((5, 7), (5, 7)), EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.outer(x, y)", arrays((37,), (ROW,)), quick=KINDS),
    Op("np.tensordot(x, x, (1, 1))", small_cube, EXACT_BUT_ZEROS, quick=KINDS),
)

CREATION = (
    Op("np.zeros(x.shape, x.dtype), np.ones((2, 3), dtype=x.dtype)", one),
    Op("np.zeros_like(x), np.ones_like(x), np.full_like(x, 3)", one, quick=WIDTHS),
    Op("np.full((3, 5), 7, x.dtype), np.full(3, 2.5)", one, quick=WIDTHS),
    Op("out = np.empty(x.shape, x.dtype); out[...] = x; out", one, quick=WIDTHS),
    Op("out = np.empty_like(x); out.fill(1); out", one, quick=WIDTHS),
    Op("np.arange(3, 70, 2, dtype=x.dtype)", one),
    Op("np.arange(x.size), np.arange(2.0, -1.0, -0.25)", one, quick=WIDTHS),
    Op("np.linspace(0, 1, 9), np.eye(3, 5, 1, dtype=x.dtype)", one, quick=WIDTHS),
    Op("np.array(x), np.asarray(x), x.copy(), np.ascontiguousarray(x)", one, quick=WIDTHS),
    Op("np.array([[1, 0], [2, 3]], x.dtype)", one, quick=WIDTHS),
    Op("np.asanyarray(x), np.copy(x), np.asfortranarray(x)", one, quick=KINDS),
)

SHAPES = (
    Op("np.concatenate([x, y])", two),
    Op("np.concatenate((x, y[:, :3], x), axis=-1)", against("int16"), quick=WIDTHS),
    Op("np.stack([x, y]), np.stack([x, y], axis=-1)", two, quick=WIDTHS),
    Op("np.hstack([x, y]), np.vstack([x, y])", two, quick=WIDTHS),
    Op("np.split(x, 3), np.split(x, [2, 2, 6], axis=2)", cube, quick=WIDTHS),
    Op("x.reshape(-1, 7), np.reshape(x, (7, 15))", cube, quick=WIDTHS),
    Op("x.ravel(), x.flatten(), x.T.reshape(-1)", cube, quick=WIDTHS),
    Op("x.T, x.transpose(1, 2, 0), x.mT", cube, quick=WIDTHS),
    Op("np.swapaxes(x, 0, 1), np.moveaxis(x, 0, -1), np.flip(x, 1)", cube, quick=WIDTHS),
    Op("np.expand_dims(x, 1), np.squeeze(x[:1])", cube, quick=WIDTHS),
    Op("np.broadcast_to(x, (2, *x.shape))", cube, quick=WIDTHS),
    Op("np.dstack([x, y]), np.column_stack([x, y]), np.append(x, y)", two, quick=KINDS),
    Op("np.array_split(x, 2), np.unstack(x, axis=1)", cube, quick=KINDS),
    Op("np.vsplit(x, [1]), np.hsplit(x, [2]), np.dsplit(x, [3])", cube, quick=KINDS),
    Op("np.transpose(x), np.ravel(x, 'F'), x.view(), x.squeeze()", cube, quick=KINDS),
    Op("np.rollaxis(x, 2), x.swapaxes(0, 2), np.matrix_transpose(x)", cube, quick=KINDS),
    Op("np.flipud(x), np.fliplr(x)", cube, quick=KINDS),
    Op("np.atleast_1d(x), np.atleast_2d(x), np.atleast_3d(x)", one, quick=KINDS),
    Op("[step for n, step in zip(x.shape, (x + x).strides) if n > 1 and x.size]", one, quick=KINDS),
    Op("np.shape(x), np.ndim(x), np.size(x), x.itemsize, x.nbytes", one, quick=KINDS),
    Op("np.isscalar(x), np.iterable(x), x.astype(np.result_type(x, 1.0))", one, quick=KINDS),
    Op("np.isrealobj(x), np.iscomplexobj(x)", one, quick=KINDS),
)

READS = (
    Op("x[1, -2]", one),
    Op("x[()], x[...], x[None]", one, quick=WIDTHS),
    Op("x[-1], x[1:4, ::-3], x[..., None, 2], x[9:]", one, quick=WIDTHS),
    Op("x[5]", one, quick=WIDTHS),
    Op("x[z]", indexed((1,))),
    Op("x[:, z], x[z, z], x[z[:, None], z], x[[0, 2], 1:]", indexed((1,)), quick=WIDTHS),
    Op("np.take(x, z, axis=1)", indexed((1,)), quick=WIDTHS),
    Op("x[z, 1:]", indexed((1,), high=6), quick=WIDTHS),
    Op("x[z, 0]", indexed((1,), low=-6), quick=WIDTHS),
    Op("x.take(z), np.take_along_axis(x, z[None], 1)", indexed((1,)), quick=KINDS),
    Op(
        "x[0, np.abs(y)]",
        arrays(MATRIX, (ROW,), fill=data.small),
        dtypes=INTEGERS,
        quick=INTEGERS[-1:],
    ),
)

WRITES = (
    Op("x += y; x", pairs),
    Op("x /= y; x", pairs),
    Op("y *= x; y", against("float32")),
    Op("np.subtract(x, y, out=z)", three),
    Op("np.less(x, y, out=z)", three),
    Op("np.multiply(x, y, out=y, where=z)", masked),
    Op("np.sqrt(x, out=y, where=z)", masked, dtypes=FLOATS),
    Op("x[1:, ::2] = y[:-1, ::2]; x", two),
    Op("x[2, 3] = 1; x[-1] = y[0, 0]; x", two, quick=WIDTHS),
    Op("x[:, 1:] += x[:, :-1]; x", one, quick=WIDTHS),
    Op("x[...] = x[::-1, ::-1]; x", one, quick=WIDTHS),
    Op("x.T[1:][::2] = y[:, 0]; x", two, quick=WIDTHS),
    Op("x[z] = 1; x", masked),
    Op("x[z] = y; x", indexed((7, ROW))),
    Op("x[z, z] += y; x", indexed((7,)), quick=WIDTHS),
    Op("x[0] = 1; x[z] = y; x", indexed((7, ROW), high=6), quick=WIDTHS),
    Op("np.add.at(x, z, y); x", indexed((7, ROW), fill=data.summable), EXACT_BUT_ZEROS),
    # With an index for every axis, NumPy writes to a read-only array. The assignment raises first.
    Op(
        "x[...] = x; np.add.at(x, (z, z), y); x",
        indexed((1,), fill=data.small),
        EXACT_BUT_ZEROS,
        quick=WIDTHS,
    ),
    Op("x -= y; x //= z; x", three, quick=KINDS),
    Op("x %= y; x **= 2; x", pairs, quick=KINDS),
    Op("x &= y; y |= z; z ^= x; x", three, quick=KINDS),
    Op("x <<= z; y >>= z; x", three, quick=KINDS),
    Op("x @= y; x", product((5, 7), (7, 7)), EXACT_BUT_ZEROS, quick=KINDS),
    Op("np.copyto(x, y, where=z); x", masked, quick=KINDS),
    *(
        Op(f"np.{name}.at(x, z, y); x", indexed((7, ROW), fill=fill), EXACT_BUT_ZEROS, quick=KINDS)
        for name, fill in (
            ("subtract", data.summable),
            ("multiply", data.factors),
            ("maximum", data.anything),
            ("minimum", data.anything),
            ("bitwise_and", data.anything),
            ("bitwise_or", data.anything),
            ("bitwise_xor", data.anything),
        )
    ),
)

NUMPY_SECTIONS = {
    "Operators": OPERATORS,
    "Exact ufuncs": EXACT_UFUNCS,
    "Transcendentals": TRANSCENDENTALS,
    "Casts": CASTS,
    "Reductions": REDUCTIONS,
    "Products": PRODUCTS,
    "Creation": CREATION,
    "Shapes": SHAPES,
    "Reads": READS,
    "Writes": WRITES,
}
TABLE = tuple(op for section in NUMPY_SECTIONS.values() for op in section)
