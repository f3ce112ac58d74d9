import math
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from emitters.triton.compiler import KernelSource, build, build_all
from refcomp.errors import RefcompError

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh cbrt floor ceil trunc rint"
).split()
BINARY = "atan2 hypot pow fmod copysign nextafter".split()
# CUDA documents at most 4 ulp for these functions, and NumPy's own are within 4.
LIBDEVICE_ULP = 8


def kernel(parameters, body, aligned=(), helpers=""):
    """A kernel from parameters such as "x:*fp32 n:i64"."""
    names, signature = zip(*(parameter.split(":") for parameter in parameters.split()))
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    text = f"{helpers}@triton.jit\ndef example({', '.join(names)}):\n{body}\n"
    return KernelSource("example", text, signature, frozenset(aligned))


def launch(machine, launcher, programs, *arguments):
    """Launch with arrays copied in and out."""
    arrays = {id(x): x for x in arguments if isinstance(x, np.ndarray)}
    blocks = {key: machine.allocate(x.nbytes) for key, x in arrays.items()}
    for key, x in arrays.items():
        machine.copy_in(blocks[key].pointer, x.ctypes.data, x.nbytes)
    launcher(programs, *(blocks[id(x)].pointer if id(x) in blocks else x for x in arguments))
    for key, x in arrays.items():
        machine.copy_out(x.ctypes.data, blocks[key].pointer, x.nbytes)


def run(machine, source, programs, *arguments):
    launch(machine, machine.load([source])[0], programs, *arguments)


SCALE = kernel(
    "x:*fp32 n:i64 factor:fp32",
    """
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(x + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)
    """,
    aligned=[0],
)
ROW_SUMS = kernel(
    "x:*fp64 out:*fp64 n:i64",
    """
    total = tl.zeros((16,), tl.float64)
    for start in range(0, n, 16):
        i = start.to(tl.int64) + tl.arange(0, 16)
        total += twice(tl.load(x + tl.program_id(0) * n + i, mask=i < n, other=0.0))
    tl.store(out + tl.program_id(0), libdevice.floor(tl.sum(total)))
    """,
    helpers="@triton.jit\ndef twice(x):\n    return x + x\n\n",
)


@pytest.mark.parametrize(("programs", "changed"), [(0, 0), (1, 64), (2, 100)])
def test_each_program_runs_once(machine, programs, changed):
    x = np.ones(128, np.float32)
    run(machine, SCALE, programs, x, 100, 3.0)
    assert x.tolist() == [3] * changed + [1] * (128 - changed)


def test_blocks_are_aligned(machine):
    blocks = [machine.allocate(nbytes) for nbytes in (0, 1, 3, 257, 1000)]
    assert all(block.pointer % 256 == 0 for block in blocks)


def test_loops_helpers_and_reductions_run(machine):
    x, out = np.arange(111.0).reshape(3, 37), np.zeros(3)
    run(machine, ROW_SUMS, 3, x, out, 37)
    assert out.tolist() == (2 * x.sum(axis=1)).tolist()


@pytest.mark.parametrize(
    ("kind", "dtype", "values"),
    [
        ("fp64", "f8", [0.1, -0.0, 5e-324, math.inf, 3]),
        ("fp32", "f4", [0.1, 1e-45, 1e300]),
        ("fp16", "f2", [0.1, -1e6]),
        ("i64", "i8", [1, -(2**63), 2**53 + 1]),
        ("u64", "u8", [2**64 - 1]),
        ("i32", "i4", [-7]),
        ("i8", "i1", [-128]),
        ("i1", "?", [True, False]),
    ],
)
def test_scalars_arrive_with_their_type_and_bits(machine, kind, dtype, values):
    body = "tl.static_assert(value.dtype == out.dtype.element_ty)\ntl.store(out, value)"
    (launcher,) = machine.load([kernel(f"value:{kind} out:*{kind}", body)])
    for value in values:
        out = np.ones(1, dtype)
        launch(machine, launcher, 1, value, out)
        with np.errstate(over="ignore"):
            assert out.tobytes() == np.array(value, dtype).tobytes()


@pytest.mark.parametrize(("kind", "dtype"), [("fp32", np.float32), ("fp64", np.float64)])
def test_libdevice_agrees_with_numpy(machine, kind, dtype):
    rng = np.random.default_rng(0)
    tiny = np.finfo(dtype).smallest_subnormal
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1000 * tiny, -1000 * tiny, 1.0]
    x = np.concatenate([special, rng.normal(size=56) * 3]).astype(dtype)
    y = rng.permutation(x)
    with np.errstate(all="ignore"):
        cases = {
            **{f"{name}(x)": getattr(np, name)(x) for name in UNARY},
            **{f"{name}(x, y)": getattr(np, name)(x, y) for name in BINARY},
            "sqrt_rn(x)": np.sqrt(x),
            "div_rn(x, y)": x / y,
            "ldexp(x, i)": np.ldexp(x, np.arange(64)),
            "popc(-i)": np.bitwise_count(-np.arange(64, dtype=np.uint32)),
            "isnan(x)": np.isnan(x),
            "isinf(x)": np.isinf(x),
        }
    lines = ["i = tl.arange(0, 64)", "x = tl.load(xs + i)", "y = tl.load(ys + i)"]
    lines += [f"tl.store(out + {64 * row} + i, libdevice.{call})" for row, call in enumerate(cases)]
    out = np.zeros((len(cases), 64), dtype)
    run(machine, kernel(f"xs:*{kind} ys:*{kind} out:*{kind}", "\n".join(lines)), 1, x, y, out)
    tolerance = {"rtol": LIBDEVICE_ULP * np.finfo(dtype).eps, "atol": LIBDEVICE_ULP * tiny}
    for actual, (call, expected) in zip(out, cases.items()):
        np.testing.assert_allclose(actual, expected, **tolerance, err_msg=call)


def test_libdevice_refuses_half_precision(machine):
    source = kernel("x:*fp16", "tl.store(x, libdevice.exp(tl.load(x)))")
    with pytest.raises((TypeError, RefcompError), match="libdevice.exp"):
        run(machine, source, 1, np.ones(1, np.float16))


def test_products_are_rounded_before_they_are_added(machine):
    x = np.random.default_rng(1).normal(size=64).astype(np.float32)
    expected = x * x + x
    body = "p = xs + tl.arange(0, 64)\nx = tl.load(p)\ntl.store(p, x * x + x)"
    run(machine, kernel("xs:*fp32", body), 1, x)
    assert x.tolist() == expected.tolist()


def test_bfloat16_rounds_to_nearest_even(machine):
    special = [1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9, np.inf, np.nan, 3.4e38, 1e-39, -0.0]
    x = np.concatenate([special, np.random.default_rng(2).normal(size=56)]).astype(np.float32)
    out = np.zeros((2, 64), ml_dtypes.bfloat16)
    body = """
    i = tl.arange(0, 64)
    x = tl.load(xs + i).to(tl.bfloat16)
    tl.store(out + i, x)
    tl.store(out + 64 + i, tl.where(x < 0, x * x, x + tl.full([], 0.5, tl.bfloat16)))
    """
    run(machine, kernel("xs:*fp32 out:*bf16", body), 1, x, out)
    with np.errstate(all="ignore"):
        x = x.astype(ml_dtypes.bfloat16)
        expected = np.stack([x, np.where(x < 0, x * x, x + ml_dtypes.bfloat16(0.5))])
    np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))


def test_a_scalar_comparison_combines_with_a_mask(machine):
    x = np.zeros(4, np.float32)
    body = "i = tl.arange(0, 4)\ntl.store(x + i, 1.0, mask=(limit > 0) & (i < 2))"
    run(machine, kernel("x:*fp32 limit:fp64", body), 1, x, 0.5)
    assert x.tolist() == [1, 1, 0, 0]


def test_threads_share_a_launcher(machine):
    (launcher,) = machine.load([SCALE])

    def scale(factor):
        x = np.ones(64, np.float32)
        launch(machine, launcher, 1, x, 64, factor)
        return x[-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scale, range(40))) == list(range(40))


def test_building_needs_no_gpu_and_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    first = build_all([SCALE, ROW_SUMS, SCALE], 90)
    assert all(binary.cubin.startswith(b"\x7fELF") and not binary.was_cached for binary in first)
    assert build(SCALE, 90) == replace(first[0], was_cached=True)
    assert not build(SCALE, 80).was_cached
    assert not build(replace(SCALE, aligned=frozenset()), 90).was_cached
    assert build(replace(SCALE, num_warps=2), 90).threads == 64


def test_a_kernel_that_does_not_compile_is_reported():
    with pytest.raises(RefcompError, match="undefined_name"):
        build(kernel("x:*fp32", "tl.store(x, undefined_name)"), 90)


def test_a_cache_hit_does_not_import_triton(run_python, tmp_path):
    script = f"""
import os, sys
from emitters.triton.compiler import KernelSource, build_all
binaries = build_all([{SCALE!r}, {ROW_SUMS!r}], 90)
print(binaries[1].was_cached, "triton" in sys.modules, "torch" in sys.modules)
"""
    home, cache = tmp_path / "home", tmp_path / "cache"
    variables = {"REFCOMP_CACHE_DIR": str(cache), "TRITON_HOME": str(home), "TRITON_INTERPRET": "0"}
    assert run_python(script, **variables) == "False True False\n"
    assert run_python(script, **variables) == "True False False\n"
    assert not home.exists()


def test_the_interpreter_needs_no_torch_and_may_be_chosen_late(run_python):
    script = f"""
import os, sys, numpy, triton
from emitters.triton.machines import KernelSource, current
os.environ["TRITON_INTERPRET"] = "1"
x, out = numpy.ones(20), numpy.zeros(1)
current().load([{ROW_SUMS!r}])[0](1, x.ctypes.data, out.ctypes.data, 20)
print(out[0], "torch" in sys.modules)
"""
    assert run_python(script, TRITON_INTERPRET="0") == "40.0 False\n"


def test_a_missing_triton_names_the_extra(run_python):
    script = """
import sys
sys.modules["triton"] = None
from emitters.triton.machines import current
from refcomp.errors import RefcompError
try:
    current()
except RefcompError as error:
    print(error)
"""
    assert '".[cuda]"' in run_python(script)
