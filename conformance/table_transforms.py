"""The table's gradients and batching, against `conformance.plain` or a closed form."""

from dataclasses import replace

from conformance import operands as data
from conformance.dtypes import FLOATS, FULL_FLOATS, KINDS, NUMBERS
from conformance.operands import MATRIX, apart, arrays
from conformance.ops import Op
from conformance.table import product, small, summable, two
from conformance.tolerance import EXACT_BUT_ZEROS, Tolerance

# A derivative is a sum of a few terms that may cancel, each a product of a few functions that are
# within 4 ulp.
DERIVATIVE = Tolerance(ulps=32, signed_zeros=False, floor=1)

SHAPE = (2, 9)


def derivative(code: str, name: str = "") -> Op:
    """Both directions, of an expression in `x` and `y` or of a function's body."""
    lines = code if "\n" in code else f"\n        return {code}\n"
    body = "".join(f"    {line}\n" for line in lines.strip("\n").splitlines())
    both = f"""
        def f(x, y):\n{body}
        value, pullback = rc.vjp(f, x, y)
        cotangent = np.linspace(1, 2, 5, dtype=x.dtype)[np.arange(value.size) % 5]
        return pullback(cotangent.reshape(value.shape)), rc.jvp(f, (x, y), (y, x))[1]
        """
    name = f"vjp and jvp of {name or code}"
    return Op(both, apart(SHAPE, SHAPE), DERIVATIVE, FULL_FLOATS, KINDS[:1], name)


def closed_form(code: str, expected: str, name: str = "") -> Op:
    """On small whole numbers, so that it is exact in every float."""
    operands = arrays(MATRIX, MATRIX, fill=data.small)
    return Op(code, operands, EXACT_BUT_ZEROS, FLOATS, KINDS[:1], name, expected)


GRADIENTS = (
    derivative("-x * y + x / y - (+y)"),
    derivative("np.square(x) + np.reciprocal(y) + np.sqrt(x) + np.cbrt(y)"),
    derivative("x**y + np.float_power(y, x).astype(x.dtype)"),
    derivative("np.exp(x) + np.exp2(y) + np.expm1(x * y)"),
    derivative("np.log(x) + np.log2(y) + np.log10(x) + np.log1p(y)"),
    derivative("np.logaddexp(x, y) + np.logaddexp2(x, -y)"),
    derivative("np.sin(x) + np.cos(y) + np.tan(x * y)"),
    derivative("np.arcsin(x) + np.arccos(y) + np.arctan(x * y)"),
    derivative("np.arctan2(x, y) + np.hypot(x, y)"),
    derivative("np.sinh(x) + np.cosh(y) + np.tanh(x * y)"),
    derivative("np.arcsinh(x) + np.arccosh(y + 1) + np.arctanh(x * y)"),
    derivative("np.deg2rad(x) + np.radians(y) + np.rad2deg(x / 64) + np.degrees(y / 64)"),
    derivative("np.maximum(x, y) + np.minimum(x, y) * np.fmax(x, y) - np.fmin(x, y)"),
    derivative("abs(x - y) + np.fabs(y - x) * np.copysign(x, x - y) + np.conjugate(y)"),
    derivative("(x + 3) % (y + 2) + np.fmod(y + 3, x + 2) * divmod(x + 3, y + 2)[1]"),
    derivative("np.ldexp(x, 2) + np.frexp(y + 4)[0] + np.modf(x + 1)[0] + np.heaviside(x - x, y)"),
    derivative("np.where(x > y, x * y, np.floor(x + 1) * y)"),
    derivative("x.sum(1) * y.mean() + x.max(1) * y.min(1) + x.var(1) + y.var()"),
    derivative("(x + y)[:, :5].prod(1) + (x.cumsum(1) / 8 + y.cumprod(1))[:, -1]"),
    derivative("x.T @ y / 16"),
    derivative("np.concatenate([x.T[::-2], y.reshape(-1, 2)[[0, 3, 3]]]) ** 2"),
    derivative("x[x > y] ** 2"),
    derivative(
        """
        out = x * y
        out[:, 1:] *= out[:, :-1]
        out[0, [1, 1, 4]] = y[1, :3]
        np.add.at(out, (1, [2, 2, 5]), x[0, :3])
        return out
        """,
        "writes and scatters",
    ),
    derivative(
        """
        out = np.atleast_1d(x * y)
        for i in range(np.count_nonzero(x) % 4 + 1):
            out = np.sin(out) * x if (y > 0.1 * i).all() and i != 1 else out + y
        return out
        """,
        "a branch in a loop",
    ),
    derivative("rc.scan(lambda a, b: (a * b, a + b), y[:, 0], x.T)[1]"),
    derivative("rc.associative_scan(lambda a, b: a + b - a * b, x * y, axis=1)"),
    derivative("rc.checkpoint(lambda a: np.tanh(a * y) * a)(x) * x"),
    closed_form("rc.grad(lambda a: (a * a * y).sum())(x)", "np.asarray((x + x) * y)"),
    closed_form(
        "rc.value_and_grad(lambda a: (rc.stop_gradient(a) * a)[:1, :9].sum())(x)",
        "g = np.zeros_like(x); g[:1, :9] = x[:1, :9]; (g * g).sum(), g",
        "rc.value_and_grad and rc.stop_gradient",
    ),
    closed_form(
        "rc.grad(lambda a: (rc.grad(lambda b: (b * b * b).sum())(a) * y).sum())(x)",
        "np.asarray(6 * x * y)",
        "rc.grad of rc.grad",
    ),
    closed_form(
        """
        seen = np.zeros_like(x)
        def hook(g):
            seen[...] = g
            return g + g
        return rc.grad(lambda a: (rc.on_grad(a, hook) * y).sum())(x), seen
        """,
        "np.asarray(y + y), y.copy()",
        "rc.on_grad",
    ),
)

BATCHING = (
    *(
        replace(op, quick=KINDS, needs_axis=True)
        for op in (
            Op("rc.vmap(lambda a, b: a * b + a[::-1])(x, y)", two),
            Op("rc.vmap(lambda a, b: a + b, (1, None), 1)(x, y[:, 0])", two),
            Op("rc.vmap(lambda a: a.cumsum() + a.sum())(x)", small, EXACT_BUT_ZEROS),
            Op("rc.vmap(lambda a, b: a[b.argmax()])(x, y)", two),
            Op("rc.vmap(lambda a, b: a @ b)(x, y)", product((3, 5, 7), (3, 7, 9)), EXACT_BUT_ZEROS),
            Op("rc.vmap(rc.vmap(lambda a: a + a))(x)", summable),
            Op(
                """
                def drain(row):
                    row = row[:3].copy()
                    while row[0] > 0:
                        row[0] -= 1
                        if row[1] > row[2]:
                            row[2] += 2
                    return row
                return rc.vmap(drain)(x)
                """,
                small,
                dtypes=NUMBERS,
                name="rc.vmap of examples that part ways",
            ),
        )
    ),
    Op(
        "rc.vmap(rc.grad(lambda a, b: np.sin(a * b).mean()))(x, y)",
        apart(SHAPE, SHAPE),
        DERIVATIVE,
        FULL_FLOATS,
        KINDS[:1],
        needs_axis=True,
    ),
)
