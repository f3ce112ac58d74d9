"""CUDA graphs: a replay does what the launches would, on the arguments of its own call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from refcomp.runtime.cuda import driver, graphs

gpu = pytest.mark.gpu


def whole(seed, *shape):
    """Small integers, whose products are exact in any order."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32)


def chain(x, w, scale):
    for _ in range(3):
        x = np.clip(x @ w, -2, 2) * scale
    return x


def on_gpu(*arrays):
    return rc.to_device(arrays, "cuda")


@pytest.fixture
def events(monkeypatch):
    """Each graph that is recorded, and each that is launched."""
    found = []
    for name, event in [("__init__", "record"), ("launch", "launch")]:

        def noting(*arguments, event=event, original=getattr(graphs.Graph, name)):  # noqa: B008
            original(*arguments)
            found.append(event)

        monkeypatch.setattr(graphs.Graph, name, noting)
    return found


@gpu
@pytest.mark.parametrize("size", [16, 128], ids=["triton", "cublas"])
@pytest.mark.parametrize("cuda_graphs", [None, True])
def test_held_results_survive_replays_on_new_arrays_and_scalars(events, size, cuda_graphs):
    compiled = rc.compile(chain, cuda_graphs=cuda_graphs)
    w = whole(0, size, size)
    calls = [(whole(k, size, size), w, float(k % 3 + 1)) for k in range(12)]
    xs, (w_there,) = on_gpu(*(call[0] for call in calls)), on_gpu(w)
    results = [compiled(x, w_there, call[2]) for x, call in zip(xs, calls)]
    for result, call in zip(results, calls):
        assert_array_equal(rc.to_numpy(result), chain(*call))
    assert events.count("launch") == 11
    assert events.count("record") <= 2


@gpu
@pytest.mark.parametrize("saving", [0, np.inf], ids=["timed", "cublas"])
def test_changing_weights_patch_one_graph(events, monkeypatch, saving):
    monkeypatch.setattr("emitters.triton.candidates._LEAST_SAVING", saving)
    compiled = rc.compile(chain, cuda_graphs=True)
    calls = [(whole(k, 128, 128), whole(k + 50, 128, 128), 1.0) for k in range(20)]
    for call, placed in zip(calls, on_gpu(*calls)):
        assert_array_equal(rc.to_numpy(compiled(*placed)), chain(*call))
    assert (events.count("record"), events.count("launch")) == (1, 19)


@gpu
def test_changing_sizes_patch_one_graph(events):
    def function(x):
        return x[3:].cumsum(0) + x.sum(), x.max(0)

    compiled = rc.compile(function, dynamic=True)
    for rows in (9, 40, 3, 30_000, 4, 17, 3000):
        x = whole(rows, rows, 12)
        np.testing.assert_equal(rc.to_numpy(compiled(*on_gpu(x))), function(x))
    assert compiled.stats.compiles == 1
    assert (events.count("record"), events.count("launch")) == (1, 6)


@gpu
def test_a_product_of_changing_sizes_is_launched_directly_and_explain_says_why():
    compiled, w = rc.compile(chain, dynamic=True), whole(0, 128, 128)
    for rows in (100, 9, 300):
        arguments = *on_gpu(x := whole(rows, rows, 128), w), 2.0
        assert_array_equal(rc.to_numpy(compiled(*arguments)), chain(x, w, 2.0))
    assert "cuBLAS picks other kernels" in compiled.explain(*arguments).graphs["launches"]


@gpu
def test_the_backward_pass_and_a_cached_program_replay_too(events):
    def total(w, x):
        return (np.maximum(x @ w, 0) @ w).sum()

    w = whole(0, 32, 32)
    for _ in range(2):
        events.clear()
        compiled = rc.compile(total)
        for seed in range(4):
            x = whole(seed, 32, 32)
            value, pullback = rc.vjp(compiled, *on_gpu(w, x))
            launches = events.count("launch")
            found = pullback(np.float32(1))
            assert events.count("launch") - launches == (seed > 0)
            wanted = rc.vjp(rc.compile(total, backend="numpy"), w, x)
            np.testing.assert_equal(
                rc.to_numpy([value, found]), [wanted[0], wanted[1](np.float32(1))]
            )
    assert compiled.stats.cache_hits and not compiled.stats.cache_misses


@gpu
def test_graphs_can_be_turned_off(events):
    compiled, call = rc.compile(chain, cuda_graphs=False), (whole(0, 16, 16), whole(1, 16, 16), 2.0)
    for _ in range(3):
        assert_array_equal(rc.to_numpy(compiled(*on_gpu(*call))), chain(*call))
    assert not events


@gpu
def test_a_spoilt_capture_falls_back_to_launches(events, monkeypatch):
    device = driver.gpu()

    def call(name, *arguments, original=device.call):
        result = original(name, *arguments)
        if name == "cuStreamBeginCapture":
            device.api.cuCtxSynchronize()  # as another library might, in another thread
        return result

    monkeypatch.setattr("emitters.triton.candidates._LEAST_SAVING", np.inf)  # cuBLAS, then
    arguments = whole(0, 128, 128), whole(1, 128, 128), 2.0
    placed = on_gpu(*arguments)
    for is_spoilt in (True, False):
        compiled = rc.compile(chain)
        with monkeypatch.context() as patch:
            if is_spoilt:
                patch.setattr(device, "call", call)
            for _ in range(3):
                assert_array_equal(rc.to_numpy(compiled(*placed)), chain(*arguments))
        assert bool(events) != is_spoilt


@gpu
def test_a_replay_sees_the_sign_of_zero_and_a_scalar_too_large_for_its_type(events):
    def fill(x, value):
        x[:] = value

    compiled, (x,) = rc.compile(fill, cuda_graphs=True), on_gpu(whole(0, 5))
    for value in (1.0, 0.0, -0.0, 0.0, np.nan, 1e300):
        with np.errstate(over="ignore"):
            compiled(x, value)
            assert rc.to_numpy(x).tobytes() == np.full(5, value, np.float32).tobytes()
    assert "launch" in events


@gpu
def test_an_error_between_replays_leaves_the_earlier_writes_only():
    def function(x, y, places):
        x += 1
        y += x[places]

    compiled, (x, y) = rc.compile(function, cuda_graphs=True), on_gpu(np.zeros(4), np.zeros(2))
    for _ in range(3):
        compiled(x, y, *on_gpu(np.array([0, 1])))
    with pytest.raises(IndexError, match="7"):
        compiled(x, y, *on_gpu(np.array([0, 7])))
    compiled(x, y, *on_gpu(np.array([0, 1])))
    assert_array_equal(rc.to_numpy(x), [5] * 4)
    assert_array_equal(rc.to_numpy(y), [1 + 2 + 3 + 5] * 2)


@gpu
def test_a_loop_replays_its_body_on_swapped_memory(events):
    def smooth(u):
        for _ in range(1001):
            u[1:-1] = np.maximum(u[:-2], u[2:]) - 1

    wanted = whole(0, 5000)
    (found,) = on_gpu(wanted)
    rc.compile(smooth, cuda_graphs=True)(found)
    smooth(wanted)
    assert "launch" in events
    assert_array_equal(rc.to_numpy(found), wanted)


@gpu
@pytest.mark.parametrize("size", [16, 128], ids=["triton", "cublas"])
def test_threads_share_one_graph(size):
    compiled = rc.compile(chain)

    def check(seed):
        call = whole(seed, size, size), whole(seed + 1, size, size), float(seed % 3)
        assert_array_equal(rc.to_numpy(compiled(*on_gpu(*call))), chain(*call))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(200)))


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="cuda_graphs must be"):
        rc.compile(chain, cuda_graphs="yes")
