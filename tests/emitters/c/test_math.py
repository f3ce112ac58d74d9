"""The floating-point functions of the headers, against NumPy in a wider type."""

import functools
import os
import platform
import shutil
import struct
from unittest import mock

import numpy as np
import pytest

from emitters.c import headers, toolchain

MOST_ULP = 4
SAMPLES = 1 << 13
DTYPES = {"f32": np.float32, "f64": np.float64}
WIDER = {"f32": np.float64, "f64": np.longdouble}

EXACT = "sqrt absolute floor ceil trunc rint copysign fmod maximum minimum ldexp".split()
APPROXIMATE = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh "
    "arcsinh arccosh arctanh cbrt power arctan2 hypot"
).split()
OPS = EXACT + APPROXIMATE

# SSE2 has no FMA and no rounding instruction, so it takes the portable paths.
COMPILERS = {"native": os.environ.get("CC", "cc")}
if platform.machine() == "x86_64":
    COMPILERS["sse2"] = "cc -march=x86-64"
if shutil.which("clang"):
    COMPILERS["clang"] = "clang"

each_type = pytest.mark.parametrize("type_name", DTYPES)
each_compiler = pytest.mark.parametrize("compiler", COMPILERS)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def loop(op, type_name, lanes):
    suffix = f"x{lanes}" if lanes > 1 else ""
    types = [type_name, "i32" if op == "ldexp" else type_name][: getattr(np, op).nin]
    operands = ", ".join(f"*({t}{suffix} *)(({t} *)in[{n}] + i)" for n, t in enumerate(types))
    return f"""
    int run_{op}(const char *packed) {{
        void *const *in = (void *const *)packed;
        for (i64 i = 0; i < (i64)in[3]; i += {lanes})
            *({type_name}{suffix} *)(({type_name} *)in[2] + i) =
                {op}_{type_name}{suffix}({operands});
        return 0;
    }}"""


@functools.cache
def module(compiler, type_name, lanes, ops=tuple(OPS)):
    """`lanes=None` is a whole register."""
    with mock.patch.dict(os.environ, CC=COMPILERS[compiler]):
        lanes = lanes or toolchain.vector_bytes() // np.dtype(DTYPES[type_name]).itemsize
        preamble = headers.preamble([(op, type_name, lanes) for op in ops], [lanes])
        return toolchain.build(preamble + "".join(loop(op, type_name, lanes) for op in ops))


def aligned(x):
    """A copy, padded and aligned for the widest vector."""
    widest = 64 * x.itemsize
    raw = np.zeros(x.nbytes + 2 * widest, np.uint8)
    copy = raw[-raw.ctypes.data % widest :][: x.nbytes].view(x.dtype)
    copy[:] = x
    return copy


def run(entry, op, *operands):
    x, y, result = aligned(operands[0]), aligned(operands[-1]), aligned(operands[0])
    arguments = struct.pack("PPPq", x.ctypes.data, y.ctypes.data, result.ctypes.data, len(x))
    toolchain.load(entry, f"run_{op}")(arguments)
    return result


def specials(dtype):
    info = np.finfo(dtype)
    edges = [info.smallest_subnormal, info.smallest_normal, info.eps, info.max, np.inf, np.nan]
    plain = [0, 0.5, 1, 1.5, 2, 2.5, 3, 2.0**info.nmant - 0.5, 2.0**info.nmant + 1, 2.0**28]
    limits = [np.log(edge) for edge in (info.max, info.smallest_normal, info.smallest_subnormal)]
    values = np.array([*edges, *plain, *limits, limits[0] + np.log(2)], dtype)
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])
    return np.concatenate([values, -values])


def spread(rng, dtype, count):
    """Every bit pattern, every moderate scale, and the places where reductions cancel."""
    signs = rng.choice([-1, 1], count)
    groups = [
        rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype),
        *(rng.uniform(-limit, limit, count) for limit in (1, 4, 30, 160, 1100)),
        signs * 2 ** rng.uniform(-45, 45, count),
        signs * (1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-50, 0, count)),
        np.rint(2 ** rng.uniform(0, 42, count)).astype(np.longdouble) * np.arccos(np.longdouble(0)),
    ]
    # Multiplying quietens signalling NaNs, on which libm and NumPy disagree.
    return np.concatenate([group.astype(dtype) for group in groups]) * dtype(1)


def inputs(op, type_name, count=SAMPLES, seed=0):
    rng, dtype = np.random.default_rng(seed), DTYPES[type_name]
    x, edges = spread(rng, dtype, count), specials(dtype)
    if getattr(np, op).nin == 1:
        return [np.concatenate([edges, x])]
    if op == "ldexp":
        reach = 3 * np.finfo(dtype).maxexp
        y = rng.integers(-reach, reach, len(x), np.int32)
        others = np.array([0, 1, -1, reach, -reach, 2**31 - 1, -(2**31)], np.int32)
    else:
        y, others = rng.permutation(spread(rng, dtype, count)), edges
        y[::5] = np.rint(y[::5])
    pairs = np.meshgrid(edges, others)
    return [np.concatenate([pair.ravel(), values]) for pair, values in zip(pairs, (x, y))]


def errors_in_ulp(actual, exact):
    info = np.finfo(actual.dtype)
    exponent = np.frexp(np.clip(abs(exact), info.smallest_normal, info.max))[1]
    errors = abs(actual - exact) / np.ldexp(exact.dtype.type(1), exponent - 1 - info.nmant)
    rounded = exact.astype(actual.dtype)
    errors[~np.isfinite(errors) | (np.signbit(actual) != np.signbit(exact))] = np.inf
    errors[(np.isinf(rounded) & (actual == rounded)) | (np.isnan(actual) & np.isnan(exact))] = 0
    return errors


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@functools.cache
def exact_result(op, type_name):
    return getattr(np, op)(*(x.astype(WIDER[type_name]) for x in inputs(op, type_name)))


@each_compiler
@each_type
@pytest.mark.parametrize("op", APPROXIMATE)
def test_error_is_within_four_ulp(op, type_name, compiler):
    if np.finfo(WIDER[type_name]).nmant == np.finfo(DTYPES[type_name]).nmant:
        pytest.skip("long double is no wider than double here")
    operands = inputs(op, type_name)
    actual = run(module(compiler, type_name, None), op, *operands)
    errors = errors_in_ulp(actual, exact_result(op, type_name))
    worst = errors.argmax()
    assert errors[worst] <= MOST_ULP, ([x[worst] for x in operands], actual[worst])


@each_compiler
@each_type
@pytest.mark.parametrize("op", EXACT)
def test_exact_functions_equal_numpy(op, type_name, compiler):
    operands = inputs(op, type_name, SAMPLES // 8)
    actual, expected = (
        run(module(compiler, type_name, None), op, *operands),
        getattr(np, op)(*operands),
    )
    if op in ("maximum", "minimum"):
        # Which of two zeros NumPy picks depends on the CPU.
        np.testing.assert_array_equal(actual, expected)
    else:
        assert_same_bits(actual, expected)


@each_type
@pytest.mark.parametrize(
    ("compiler", "lanes"),
    [*((name, 1) for name in COMPILERS), *(("native", lanes) for lanes in (2, 4, 8, 16))],
)
def test_every_lane_count_gives_the_same_bits(compiler, lanes, type_name):
    for op in OPS:
        operands = inputs(op, type_name, SAMPLES // 32)
        expected = run(module(compiler, type_name, None), op, *operands)
        assert_same_bits(run(module(compiler, type_name, lanes), op, *operands), expected)


@each_type
@pytest.mark.parametrize("lanes", [32, 64])
def test_vectors_of_many_registers_give_the_same_bits(lanes, type_name):
    ops = ("sin", "power", "ldexp")
    for op in ops:
        operands = inputs(op, type_name, SAMPLES // 32)
        expected = run(module("native", type_name, None), op, *operands)
        assert_same_bits(run(module("native", type_name, lanes, ops), op, *operands), expected)


@each_compiler
@each_type
def test_round_results_are_exact(type_name, compiler):
    """Programs floor these, or compare them."""
    entry, dtype = module(compiler, type_name, None), DTYPES[type_name]
    n = np.arange(11).astype(dtype)
    powers_of_ten = np.array([10**power for power in range(11)], dtype)
    exponents = np.arange(-149, 128).astype(dtype)
    powers_of_two = np.ldexp(dtype(1), exponents.astype(int))
    assert_same_bits(run(entry, "log10", powers_of_ten), n)
    assert_same_bits(run(entry, "power", np.full_like(n, 10), n), powers_of_ten)
    assert_same_bits(run(entry, "log2", powers_of_two), exponents)
    assert_same_bits(run(entry, "exp2", exponents), powers_of_two)
    assert_same_bits(run(entry, "cbrt", n * n * n), n)
    assert_same_bits(run(entry, "hypot", 3 * n, 4 * n), 5 * n)
    for op, x in [("exp", 0), ("cos", 0), ("cosh", 0), ("tanh", 50), ("sin", np.pi / 2)]:
        assert run(entry, op, np.array([x], dtype)) == 1


@each_compiler
def test_powers_that_float64_can_hold_are_exact(compiler):
    cases = [(x, n) for x in range(2, 3000) for n in range(54) if x**n < 2**53]
    cases += [(10, n) for n in range(23)] + [(2, n) for n in range(-1074, 1024)]
    x, n = np.array(cases, float).T
    powers = np.array([float(x**n) for x, n in cases])
    entry, roots = module(compiler, "f64", None), np.arange(1.0, 20_000)
    assert_same_bits(run(entry, "power", x, n), powers)
    assert_same_bits(run(entry, "power", roots**2, np.full_like(roots, 1.5)), roots**3)


@each_compiler
def test_a_power_is_accurate_up_to_the_ends_of_the_range(compiler):
    """There a thousandth of an ulp in the logarithm is one ulp in the result."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0.5, 2, 50_000), 1 + rng.normal(0, 1e-9, 5000)])
    y = rng.uniform(-708, 709, len(x)) / np.log(x)
    actual = run(module(compiler, "f64", None), "power", x, y)
    assert errors_in_ulp(actual, x.astype(np.longdouble) ** y).max() <= 2


@each_type
def test_a_function_brings_its_own_dependencies(type_name):
    for op in ("sqrt", "exp", "log", "tan", "arctan2", "cbrt", "power", "ldexp"):
        operands = inputs(op, type_name, 8)
        expected = run(module("native", type_name, None), op, *operands)
        assert_same_bits(run(module("native", type_name, 8, (op,)), op, *operands), expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@each_type
def test_everything_builds_for_avx512(type_name):
    with mock.patch.dict(COMPILERS, avx512="cc -march=skylake-avx512"):
        assert module("avx512", type_name, None).content
