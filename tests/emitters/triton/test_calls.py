"""Calls of compiled functions: how arrays and numbers get to the kernels, and back."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from refcomp.runtime.devices import DeviceArray

gpu = pytest.mark.gpu


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def on_gpu(*arrays):
    return rc.to_device(arrays, "cuda")


def triton(function):
    return rc.compile(function, backend="triton")


def add_into(x, y):
    x += y


def write_then_index(x, places):
    x[0] = -1
    return x[places]


@pytest.mark.parametrize("view", [np.s_[::-1, ::-2], np.s_[1:, 1::3], np.s_[2], np.s_[:0]])
def test_a_write_to_a_host_view_leaves_its_gaps(machine, view):
    found, wanted = numbers(5, 9), numbers(5, 9)
    triton(add_into)(found[view], 100.0)
    add_into(wanted[view], 100.0)
    assert_array_equal(found, wanted)


def test_interleaved_host_arguments_keep_each_others_writes(machine):
    def function(between, a, b):
        between += 100
        a += b

    found, wanted = numbers(40), numbers(40)
    triton(function)(found[1::2], found[2::2], found[:-2:2])
    function(wanted[1::2], wanted[2::2], wanted[:-2:2])
    assert_array_equal(found, wanted)


def test_host_writes_before_an_error_stay(machine):
    x = numbers(5)
    with pytest.raises(IndexError, match="7"):
        triton(write_then_index)(x, np.array([1, 7]))
    assert x[0] == -1


@pytest.mark.parametrize(
    "scalar",
    [-0.0, 0.1, np.float32(0.1), np.float16(0.1), ml_dtypes.bfloat16(0.1), np.True_, np.int8(-3)]
    + [np.uint64(2**64 - 1)],
    ids=repr,
)
def test_a_scalar_arrives_exactly(machine, scalar):
    def function(x, scalar):
        return x * scalar

    x = np.ones(3, np.asarray(scalar).dtype)
    assert triton(function)(x, scalar).tobytes() == function(x, scalar).tobytes()


def test_constants_and_result_layouts(machine):
    def function(x):
        return x.T * np.array([1, 2, 3], np.float32)

    found, wanted = triton(function)(numbers(3, 4)), function(numbers(3, 4))
    assert_array_equal(found, wanted)
    assert found.strides == wanted.strides


@pytest.mark.parametrize("place", [lambda *x: x, pytest.param(on_gpu, marks=gpu)])
def test_threads_share_one_function(machine, place):
    if machine.interpreted and place is on_gpu:
        pytest.skip("the interpreter cannot read device arrays")
    function = triton(lambda x, k: (x * k).cumsum() - x.sum())
    x = numbers(300)
    (placed,) = place(x)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: function(placed, float(k)), range(16)))
    for k, result in enumerate(results):
        assert_array_equal(rc.to_numpy(result), (x * k).cumsum() - x.sum())


@gpu
def test_results_stay_on_the_device():
    x = numbers(5, 7)
    results = rc.compile(lambda x: (x.T * 2, x.sum(), x[:0] + 1))(*on_gpu(x))
    for found, wanted in zip(results, (x.T * 2, x.sum(), x[:0] + 1)):
        assert isinstance(found, DeviceArray)
        assert_array_equal(rc.to_numpy(found), wanted)


@gpu
def test_views_are_results_and_arguments():
    wanted = numbers(6, 9)
    (found,) = on_gpu(wanted)
    view = rc.compile(lambda x: x[::-1, 1::2])(found)
    rc.compile(add_into)(view, 100.0)
    wanted[::-1, 1::2] += 100
    assert_array_equal(rc.to_numpy(found), wanted)


@gpu
def test_device_arguments_may_overlap():
    wanted = numbers(5000)
    (found,) = on_gpu(wanted)
    rc.compile(add_into)(*rc.compile(lambda x: (x[1:], x[:-1]))(found))
    rc.compile(add_into)(found, found)
    add_into(wanted[1:], wanted[:-1])
    assert_array_equal(rc.to_numpy(found), 2 * wanted)


@gpu
def test_host_and_device_arguments_mix():
    host, (device,) = numbers(50), on_gpu(numbers(50))

    def function(host, device):
        host += device
        return host * 2

    result = rc.compile(function)(host, device)
    assert isinstance(result, DeviceArray)
    assert_array_equal(host, 2 * numbers(50))
    assert_array_equal(rc.to_numpy(result), 4 * numbers(50))


@gpu
def test_device_writes_before_an_error_stay():
    x, places = on_gpu(numbers(5), np.array([1, 7]))
    with pytest.raises(IndexError, match="7"):
        rc.compile(write_then_index)(x, places)
    assert rc.to_numpy(x)[0] == -1


@gpu
def test_one_specialisation_serves_misaligned_pointers():
    torch = pytest.importorskip("torch")
    function = rc.compile(lambda x: (x + 1, x.reshape(64, 64) @ x.reshape(64, 64)))
    x = numbers(4100) % 5
    tensor = torch.from_numpy(x).cuda()
    for start in (0, 1, 4, 3):
        for found, wanted in zip(
            function(tensor[start : start + 4096]), function.__wrapped__(x[start : start + 4096])
        ):
            assert_array_equal(rc.to_numpy(found), wanted)
    assert function.stats.compiles == 1


@gpu
@pytest.mark.parametrize("library", ["torch", "cupy", "jax.numpy"])
def test_other_libraries_arrays_are_used_in_place(library):
    module = pytest.importorskip(library)
    x = module.asarray(numbers(99), **({"device": "cuda"} if library == "torch" else {}))
    assert_array_equal(rc.to_numpy(rc.compile(lambda x: x * 2)(x)), 2 * numbers(99))
    if library == "jax.numpy":
        with pytest.raises(ValueError, match="read-only"):
            rc.compile(add_into)(x, 1.0)
    else:
        rc.compile(add_into)(x, 1.0)
        assert_array_equal(rc.to_numpy(x), numbers(99) + 1)


@gpu
def test_an_array_of_more_than_two_billion_elements():
    size = 2**31 + 5

    def function(x):
        positions = (np.arange(size) % 251).astype(np.uint8) + x
        positions[-2] = 255
        return positions[-5:], positions.argmax()

    tail, greatest = rc.compile(function)(*on_gpu(np.ones(1, np.uint8)))
    wanted = np.arange(size - 5, size) % 251 + 1
    wanted[-2] = 255
    assert_array_equal(rc.to_numpy(tail), wanted)
    assert int(greatest) == size - 2


@gpu
def test_the_interpreter_refuses_device_arrays(monkeypatch):
    arrays = on_gpu(numbers(3))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(rc.RefcompError, match="Unset TRITON_INTERPRET"):
        rc.compile(lambda x: x + 1)(*arrays)
