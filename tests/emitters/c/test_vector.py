"""Memory, masks, integers and 16-bit floats in the headers, at every lane count."""

import ctypes
import functools
import mmap
import os
import platform
import shutil
import struct
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from emitters.c import headers, toolchain

SIGNED = ["i8", "i16", "i32", "i64"]
INTEGERS = [*SIGNED, "u8", "u16", "u32", "u64"]
TYPES = [*INTEGERS, "f32", "f64", "f16", "bf16"]
LANES = [2, 4, 8, 16, 32, 64]
INTEGER_OPS = ["maximum", "minimum", "power", "gcd"]

COMPILERS = {"native": os.environ.get("CC", "cc")}
if platform.machine() == "x86_64":
    COMPILERS["sse2"] = "cc -march=x86-64"
if shutil.which("clang"):
    COMPILERS["clang"] = "clang"

each_compiler = pytest.mark.parametrize("compiler", COMPILERS)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def dtype_of(type_name):
    if type_name in ("f16", "bf16"):
        return np.dtype(np.uint16)
    return np.dtype(f"{type_name[0]}{int(type_name[1:]) // 8}")


def name_of(type_name, lanes):
    return type_name if lanes == 1 else f"{type_name}x{lanes}"


class Module:
    """C functions of three arrays, `out`, `a` and `b`, and a count `n`."""

    def __init__(self):
        self.functions, self.source = [], ""

    def define(self, name, body):
        self.source += f"""
        int run_{name}(const char *packed) {{
            void *const *arguments = (void *const *)packed;
            char *out = arguments[0], *a = arguments[1], *b = arguments[2];
            i64 n = (i64)arguments[3];
            {body}
            return 0;
        }}"""

    def map(self, op, type_name, lanes, result, *operands):
        """Applies one function of the headers to `n` elements."""
        self.functions.append((op, type_name, lanes))
        name, body = f"{op}_{name_of(type_name, lanes)}", ""
        for array, operand in zip("ab", operands):
            body += f"{name_of(operand, lanes)} {array}_i;"
            body += (
                f"__builtin_memcpy(&{array}_i, {array} + i * sizeof({operand}), sizeof {array}_i);"
            )
        call = f"{name}({', '.join(['a_i', 'b_i'][: len(operands)])})"
        body += f"{name_of(result, lanes)} value = {call};"
        body += f"__builtin_memcpy(out + i * sizeof({result}), &value, sizeof value);"
        self.define(name, f"for (i64 i = 0; i < n; i += {lanes}) {{ {body} }}")

    def build(self, compiler):
        with mock.patch.dict(os.environ, CC=COMPILERS[compiler]):
            self.entry = toolchain.build(headers.preamble(self.functions, []) + self.source)
        return self

    def run(self, name, out, a, b=None, n=None):
        pointers = [x.ctypes.data for x in (out, a, a if b is None else b)]
        arguments = struct.pack("PPPq", *pointers, len(out) if n is None else n)
        toolchain.load(self.entry, f"run_{name}")(arguments)
        return out


def shapes(compiler, types, lane_counts=LANES):
    """Beyond two registers the code is the same for every target, so one of them checks it."""
    return [
        (type_name, lanes)
        for type_name in types
        for lanes in lane_counts
        if compiler == "native" or lanes * dtype_of(type_name).itemsize <= 64
    ]


def random_bits(dtype, count, seed=0):
    return (
        np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    )


@functools.cache
def memory_module(compiler):
    module = Module()
    for t, lanes in shapes(compiler, TYPES):
        v, bits = name_of(t, lanes), dtype_of(t).itemsize * 8
        ops = ["load", "store", "load_part", "store_part", "splat", "select", "iota"]
        module.functions += [(op, t, lanes) for op in ops] + [("load", f"i{bits}", lanes)]
        mask = f"load_i{bits}x{lanes}((void *)b)"
        module.define(
            v,
            f"""{t} *result = (void *)out, *x = (void *)a;
            if (n >= 0) {{
                store_{v}(result, load_part_{v}(x, n));
                store_part_{v}((void *)b, load_{v}(result), n);
            }} else {{
                store_{v}(result, select_{v}({mask}, splat_{v}(*x), iota_{v}()));
            }}""",
        )
    return module.build(compiler)


def page_before_a_hole():
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    hole = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(hole, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return pages[: mmap.PAGESIZE]


@each_compiler
def test_partial_loads_and_stores_stop_at_their_count(compiler):
    source_page, target_page = page_before_a_hole(), page_before_a_hole()
    for type_name, lanes in shapes(compiler, TYPES):
        dtype = dtype_of(type_name)
        source_page.view(dtype)[-lanes:] = np.arange(1, lanes + 1)
        for count in range(1, lanes + 1):
            source, target = source_page.view(dtype)[-count:], target_page.view(dtype)[-count:]
            target[:] = 0
            loaded = np.ones(lanes + 1, dtype)[1:]
            memory_module(compiler).run(name_of(type_name, lanes), loaded, source, target, count)
            assert loaded.tolist() == source.tolist() + [0] * (lanes - count)
            assert target.tolist() == source.tolist()


@each_compiler
def test_select_chooses_between_a_splat_and_iota(compiler):
    for type_name, lanes in shapes(compiler, TYPES):
        dtype = dtype_of(type_name)
        value = np.array([-0.0 if dtype.kind == "f" else 99], dtype)
        mask = -(np.arange(lanes) % 3 == 0).astype(f"i{dtype.itemsize}")
        actual = np.empty(lanes, dtype)
        memory_module(compiler).run(name_of(type_name, lanes), actual, value, mask, -1)
        assert actual.tobytes() == np.where(mask, value, np.arange(lanes, dtype=dtype)).tobytes()


@functools.cache
def boolean_module(compiler):
    module = Module()
    for type_name, lanes in shapes(compiler, SIGNED):
        module.map("from_bool", type_name, lanes, type_name, "u8")
        module.map("to_bool", type_name, lanes, "u8", type_name)
    return module.build(compiler)


@each_compiler
def test_any_nonzero_byte_is_true(compiler):
    module, flags = (
        boolean_module(compiler),
        np.random.default_rng(0).choice([0, 0, 1, 128, 255], 512),
    )
    for type_name, lanes in shapes(compiler, SIGNED):
        name, mask = name_of(type_name, lanes), np.empty(512, dtype_of(type_name))
        module.run(f"from_bool_{name}", mask, flags.astype(np.uint8))
        np.testing.assert_array_equal(mask, np.where(flags, -1, 0))
        again = module.run(f"to_bool_{name}", np.empty(512, np.uint8), mask)
        np.testing.assert_array_equal(again, flags != 0)


def integer_shapes(compiler):
    """All types at all lane counts would take four seconds to compile."""
    others = shapes(compiler, ["u8", "i32"], [2, 4, 16, 32, 64]) if compiler == "native" else []
    return shapes(compiler, INTEGERS, [1, 8]) + others


@functools.cache
def integer_module(compiler):
    module = Module()
    for t, lanes in integer_shapes(compiler):
        for op in INTEGER_OPS:
            module.map(op, t, lanes, t, *[t] * getattr(np, op).nin)
    return module.build(compiler)


@each_compiler
@pytest.mark.parametrize("op", INTEGER_OPS)
def test_integer_functions_equal_numpy(op, compiler):
    for type_name, lanes in integer_shapes(compiler):
        dtype = dtype_of(type_name)
        info = np.iinfo(dtype)
        edges = np.array([info.min, info.min + 1, info.max, 0, 1, 2, 6, ~dtype.type(0)], dtype)
        a, b = (
            np.concatenate([pair.ravel(), random_bits(dtype, 256, seed)])
            for seed, pair in enumerate(np.meshgrid(edges, edges))
        )
        if op == "power":
            b &= info.max
        name = f"{op}_{name_of(type_name, lanes)}"
        actual = integer_module(compiler).run(name, np.empty_like(a), a, b)
        expected = getattr(np, op)(*(a, b)[: getattr(np, op).nin])
        np.testing.assert_array_equal(actual, expected, err_msg=name)


HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


def half_lanes(compiler):
    return [lanes for _, lanes in shapes(compiler, ["f32"], [1, *LANES])]


@functools.cache
def half_module(compiler):
    module = Module()
    for lanes in half_lanes(compiler):
        for half in HALVES:
            module.map("widen", half, lanes, "f32", half)
            module.map("narrow", half, lanes, half, "f32")
    return module.build(compiler)


def assert_same_floats(actual, expected):
    is_nan, bits = np.isnan(expected), f"u{expected.itemsize}"
    assert np.array_equal(np.isnan(actual), is_nan)
    assert np.array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


def around_every_tie(half, dtype):
    """Each 16-bit float, each point midway to the next, their neighbours, and random bits."""
    values = np.arange(1 << 16, dtype=np.uint16).view(half).astype(np.float64)
    steps = np.diff(values, append=np.nan)
    steps = np.where(np.isinf(steps), np.roll(steps, 1), steps)
    points = np.concatenate([values, values + steps / 2]).astype(dtype)
    neighbours = [np.nextafter(points, dtype(limit)) for limit in (-np.inf, np.inf)]
    return np.concatenate([points, *neighbours, random_bits(np.dtype(dtype), 1 << 16)])


@each_compiler
@pytest.mark.parametrize("half", HALVES)
def test_every_half_widens_exactly(half, compiler):
    x = np.arange(1 << 16, dtype=np.uint16).view(HALVES[half])
    for lanes in half_lanes(compiler):
        actual = np.empty(len(x), np.float32)
        half_module(compiler).run(f"widen_{name_of(half, lanes)}", actual, x)
        assert_same_floats(actual, x.astype(np.float32))


@each_compiler
@pytest.mark.parametrize("half", HALVES)
def test_narrowing_rounds_to_nearest_even(half, compiler):
    x = around_every_tie(HALVES[half], np.float32)
    expected = x.astype(HALVES[half])
    for lanes in half_lanes(compiler):
        name = f"narrow_{name_of(half, lanes)}"
        assert_same_floats(half_module(compiler).run(name, np.empty_like(expected), x), expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("make", [memory_module, boolean_module, half_module])
def test_everything_builds_for_avx512(make):
    with mock.patch.dict(COMPILERS, avx512="cc -march=skylake-avx512"):
        assert make("avx512").entry.content


def test_the_preamble_leaves_short_names_to_the_kernels():
    preamble = headers.preamble([("power", "f32", 8), ("sin", "f64", 1)], [4])
    assert toolchain.build(preamble + "i64x4 T, L, V, F, MASK, BITS, LIMIT, SELECT;").content


@pytest.mark.parametrize("function", [("exp", "i32", 8), ("load", "f32", 1), ("exp", "f32", 3)])
def test_an_unknown_function_is_refused(function):
    with pytest.raises(ValueError, match="No header defines"):
        headers.preamble([function], [])
