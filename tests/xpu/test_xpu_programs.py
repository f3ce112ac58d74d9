"""Compiled functions on arrays that stay on the XPU, and the SPIR-V that they are built to."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refcomp as rc
from emitters.triton import machines
from emitters.triton.xpu import compiler, machine
from refcomp.runtime.xpu.queue import xpu

pytestmark = pytest.mark.xpu


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


def there(x):
    return rc.to_device(x, "xpu")


def test_results_and_views_stay_on_the_device():
    def function(x, host):
        return x.T * host, x.sum(), x[:0, ::-1] + 1, x[::-1, 1::2]

    x, host = numbers(5, 7), numbers(5)
    for found, wanted in zip(rc.compile(function)(there(x), host), function(x, host)):
        assert found.device == "xpu"
        assert_array_equal(rc.to_numpy(found), wanted)


def test_overlapping_views_are_written_in_place():
    def views(x):
        return x[1:], x[-2::-1]

    def add_into(a, b):
        a += b

    wanted = numbers(5000)
    found = there(wanted)
    rc.compile(add_into)(*rc.compile(views)(found))
    add_into(*views(wanted))
    assert_array_equal(rc.to_numpy(found), wanted)


def test_a_guard_tells_the_devices_apart():
    function, x = rc.compile(lambda x: x + 1), there(numbers(3))
    assert function(x).device == "xpu"
    with pytest.raises(rc.RefcompError, match="cannot run on CUDA"):
        function(rc.DeviceArray(None, 0, x.shape, x.dtype, x.strides))


def test_one_program_serves_every_size_and_trip_count():
    def halve(x):
        turns = 0
        while x.sum() > 1:
            x, turns = x / 2, turns + 1
        return x[x > x.min()], turns

    compiled = rc.compile(halve, dynamic=True)
    for size in (5, 40, 3000):
        x = abs(numbers(size))
        np.testing.assert_equal(rc.to_numpy(compiled(there(x))), halve(x))
    assert compiled.stats.compiles == 1


def test_a_gradient_and_a_pullback():
    def loss(w, x):
        return np.tanh(x @ w).sum()

    w, x = numbers(20, 12) / 8, numbers(30, 20) / 8
    wanted = x.T @ (1 - np.tanh(x @ w) ** 2)
    _, pullback = rc.vjp(loss, there(w), there(x))
    for found in rc.grad(loss)(there(w), there(x)), pullback(np.float32(1))[0]:
        assert found.device == "xpu"
        assert_allclose(rc.to_numpy(found), wanted, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_product_with_ragged_tiles(dtype):
    a, b = numbers(2, 150, 37, dtype=dtype), numbers(201, 37, dtype=dtype)
    found = rc.compile(lambda a, b: a @ b.T)(there(a), there(b))
    assert_array_equal(rc.to_numpy(found), a @ b.T, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_product_builds_for_matrix_hardware(dtype, monkeypatch):
    """It cannot run without that hardware, so a stand-in takes its launch."""
    with_hardware, built = compiler.Features((16, 32), True, True, True), []

    def load(self, kernels):
        built.extend(compiler.build(kernel, with_hardware) for kernel in kernels)
        raise InterruptedError

    monkeypatch.setattr(machine.XpuMachine, "load", load)
    with pytest.raises(InterruptedError):
        rc.compile(lambda a: a @ a)(there(numbers(512, 512, dtype=dtype)))
    (binary,) = built
    assert re.search(rb"matrix_mad|matrix_multiply_accumulate|dpas", binary.spirv)
    assert binary.uses_sub_groups


@pytest.mark.parametrize("function", [np.cumsum, np.sum, np.max, np.argmin])
def test_the_sub_group_instructions_that_a_gpu_gets(function, monkeypatch):
    """The CPU runtime has them too. It is only too slow to build them for every kernel."""
    current = machines.current(["xpu"])
    monkeypatch.setattr(current, "features", replace(current.features, is_cpu=False))
    x = numbers(5, 67)
    assert_array_equal(rc.to_numpy(rc.compile(lambda x: function(x, 1))(there(x))), function(x, 1))


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.minimum])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("count", [1, 4, 100])
def test_a_scatter_with_fewer_elements_than_threads(ufunc, dtype, count):
    def scatter(x, places, values):
        ufunc.at(x, places, values)

    values = np.resize(np.array([1, 2, 1, 1], dtype), count)
    if ufunc is np.add and dtype is not np.int32:
        values *= np.finfo(dtype).smallest_subnormal
    wanted, places = values[:1].repeat(3) * 5, np.arange(count) % 3
    found = there(wanted)
    rc.compile(scatter)(found, there(places), there(values))
    scatter(wanted, places, values)
    assert_array_equal(rc.to_numpy(found), wanted)


def test_a_reduction_whose_result_changes_layout():
    def function(x):
        return x.cumsum(1) + x.sum(1, keepdims=True)

    x = numbers(5, 67)
    backwards = rc.compile(lambda x: x[:, ::-1])(there(x))
    found = rc.compile(function, dynamic=True)(backwards)
    assert_array_equal(rc.to_numpy(found), function(x[:, ::-1]))


def test_the_probe_for_extensions_tells_real_from_unreal():
    names = ["cl_intel_subgroups", "cl_refcomp_unreal"]
    assert machine.extensions_of(xpu().device, names) == {"cl_intel_subgroups"}


def test_threads_share_one_function():
    function, x = rc.compile(lambda x, k: (x * k).cumsum()), numbers(300)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: function(there(x), float(k)), range(32)))
    for k, result in enumerate(results):
        assert_array_equal(rc.to_numpy(result), (x * k).cumsum())


def test_verify_reads_and_restores_device_arrays():
    def double(x):
        x *= 2

    x = there(numbers(9))
    rc.compile(double, verify=True)(x)
    assert_array_equal(rc.to_numpy(x), 2 * numbers(9))


def test_the_manuals_example_runs_and_then_comes_from_the_cache(run_python, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/xpu.md").read_text()
    script = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0]
    script += "print(softmax.stats.cache_hits)"
    for hits in (0, 1):
        output = run_python(script, REFCOMP_CACHE_DIR=str(tmp_path / "cache"))
        assert output == f"xpu 0.001\n{hits}\n"
