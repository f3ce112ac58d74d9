import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from refcomp.errors import RefcompError
from refcomp.runtime import devices
from refcomp.runtime.cuda import dlpack

DTYPES = [*map(np.dtype, "?bhilBHILefdFD"), np.dtype(ml_dtypes.bfloat16)]
LAYOUTS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.transpose(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 1:4],
    "reversed": lambda x: x[::-1, :, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (3, 5)),
    "scalar": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0],
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
# About 50 ms on an H100: long enough that work which is not ordered after it overtakes it.
SLOW_CYCLES = 100_000_000


def sample(dtype=np.float32):
    return np.arange(60).reshape(3, 4, 5).astype(dtype)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def device_view(host, layout):
    view = layout(host)
    offset = view.ctypes.data - host.ctypes.data
    return devices.upload(host).restride(offset, view.shape, view.strides)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return torch


def test_importing_and_synchronizing_load_no_gpu_library(run_python):
    script = """
import sys
from refcomp.runtime import devices
devices.synchronize()
print([name for name in ("cuda.bindings", "triton", "torch") if name in sys.modules])
"""
    assert run_python(script) == "[]\n"


@pytest.mark.parametrize("setup", ["", "sys.modules['cuda.bindings'] = None"])
def test_a_missing_gpu_or_package_names_a_way_forward(run_python, setup):
    script = f"""
import sys, numpy
{setup}
from refcomp.errors import RefcompError
from refcomp.runtime import devices
try:
    devices.to_device(numpy.ones(3), "cuda")
except RefcompError as error:
    print(error)
"""
    message = run_python(script, CUDA_VISIBLE_DEVICES="")
    assert "TRITON_INTERPRET=1" in message
    assert not setup or '".[cuda]"' in message


@pytest.mark.parametrize("device", ["gpu", "xpu:0", ["cuda"]])
def test_other_devices_are_refused(device):
    with pytest.raises(RefcompError, match="no device"):
        devices.to_device(np.ones(3), device)


def test_host_arrays_and_other_leaves_pass_through():
    x = sample()
    assert devices.to_device({"x": [x]}, "cpu")["x"][0] is x
    leaves = (1, 2.0, "three", None, np.float32(4), np.ndarray)
    assert devices.to_device(leaves, "cuda") == leaves
    assert not any(map(devices.is_foreign, (x, *leaves)))


@pytest.mark.parametrize("dtype", [object, "U3", "M8[s]", ">f4", "i4,i4"])
def test_unsupported_dtypes_are_refused(dtype):
    with pytest.raises(RefcompError, match="astype"):
        devices.upload(np.zeros(3, dtype))


def test_subclasses_are_refused():
    with pytest.raises(RefcompError, match="MaskedArray"):
        devices.to_device(np.ma.ones(3), "cuda")


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_capsule_describes_its_array_and_releases_it(dtype, versioned):
    keeper = sample(dtype).transpose(2, 0, 1)
    alive = weakref.ref(keeper)
    described = dlpack.Description(keeper.ctypes.data, keeper.shape, dtype, keeper.strides, True)
    capsule = dlpack.make_capsule(described, keeper, versioned)
    del keeper
    assert dlpack.read_capsule(capsule) == described
    assert alive() is not None
    del capsule
    assert alive() is None


@pytest.mark.gpu
class TestOnTheGpu:
    @each_layout
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_a_round_trip_keeps_the_values(self, dtype, layout):
        x = layout(sample(dtype))
        assert_same(devices.download(devices.upload(x)), x)

    def test_a_permuted_layout_is_kept(self):
        x = sample().transpose(2, 0, 1)
        on_gpu = devices.upload(x)
        assert on_gpu.strides == devices.download(on_gpu).strides == x.strides
        assert (on_gpu.ndim, on_gpu.size, on_gpu.nbytes, len(on_gpu)) == (3, 60, 240, 5)
        assert on_gpu.base is None and on_gpu.pointer % 256 == 0

    @each_layout
    def test_a_view_keeps_its_memory_alive(self, layout):
        view = device_view(sample(), layout)
        devices.upload(-sample())
        assert_same(np.asarray(view), layout(sample()))

    def test_a_view_of_a_read_only_view_is_read_only(self):
        owner = devices.empty((4,), np.int8)
        view = owner.restride(0, (4,), (1,), writeable=False).restride(1, (2,), (1,))
        assert not view.writeable and view.base is owner

    def test_one_element_converts_to_python(self):
        x = devices.upload(np.array([2.5]))
        assert (float(x), int(x), bool(x), x.item()) == (2.5, 2, True, 2.5)
        with pytest.raises(ValueError, match="ambiguous"):
            bool(devices.upload(sample()))

    def test_trees_go_there_and_back(self):
        tree = devices.to_device({"x": [sample()], "rate": 0.5}, "cuda")
        assert devices.to_device(tree, "cuda")["x"][0] is tree["x"][0]
        assert_same(devices.to_numpy(tree)["x"][0], sample())

    def test_copies_and_pickles_have_their_own_memory(self):
        x = devices.upload(sample())
        for other in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
            assert other.pointer != x.pointer
            assert_same(np.asarray(other), sample())

    def test_memory_is_freed_and_running_out_is_survived(self):
        for _ in range(300):
            devices.empty((2**30,), np.uint8)
        with pytest.raises(RefcompError, match="out of memory"):
            devices.empty((2**42,), np.uint8)
        assert_same(np.asarray(devices.upload(sample())), sample())

    def test_threads_share_the_gpu(self):
        def round_trip(seed):
            return float(devices.upload(np.array(float(seed))))

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(round_trip, range(200))) == list(range(200))

    def test_a_forked_child_is_refused_and_the_parent_goes_on(self, run_python):
        script = """
import os, numpy
from refcomp.errors import RefcompError
from refcomp.runtime import devices
x = devices.upload(numpy.array(3.0))
if os.fork() == 0:
    try:
        float(x)
    except RefcompError as error:
        print(error)
else:
    os.wait()
    print(float(x))
"""
        output = run_python(script)
        assert "spawn" in output and output.endswith("3.0\n")

    @each_layout
    def test_torch_reads_every_layout(self, torch, layout):
        tensor = torch.from_dlpack(device_view(sample(), layout))
        assert_same(tensor.cpu().numpy(), layout(sample()))

    @pytest.mark.parametrize("name", ["bool", "int64", "bfloat16", "float32"])
    def test_torch_shares_memory_both_ways(self, torch, name):
        tensor = torch.from_numpy(sample()).cuda().to(getattr(torch, name)).permute(2, 0, 1)[1:]
        assert devices.is_foreign(tensor) and not devices.is_foreign(tensor.cpu())
        ours = devices.adopt(tensor)
        assert ours.writeable and ours.base is tensor
        assert ours.pointer == tensor.data_ptr() == torch.from_dlpack(ours).data_ptr()
        assert_same(np.asarray(ours), sample(name).transpose(2, 0, 1)[1:])

    def test_a_tensor_that_requires_a_gradient_is_refused(self, torch):
        with pytest.raises(RefcompError, match="detach"):
            devices.adopt(torch.ones(3, device="cuda", requires_grad=True))

    def test_adopting_waits_for_the_producer(self, torch):
        tensor = torch.zeros(1000, device="cuda").fill_(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(SLOW_CYCLES)
            ours = devices.adopt(tensor.fill_(7))
        assert (np.asarray(ours) == 7).all()

    @pytest.mark.parametrize("on_default_stream", [False, True])
    def test_a_consumer_waits_for_us(self, torch, on_default_stream):
        from refcomp.runtime.cuda.driver import gpu

        ours = devices.upload(np.zeros(1000, np.float32))
        alias = torch.from_dlpack(ours).fill_(1)
        with torch.cuda.stream(torch.cuda.ExternalStream(int(gpu().stream))):
            torch.cuda._sleep(SLOW_CYCLES)
            alias.fill_(7)
        with torch.cuda.stream(None if on_default_stream else torch.cuda.Stream()):
            assert (torch.from_dlpack(ours).cpu() == 7).all()

    def test_memory_is_not_reused_under_a_consumer(self, torch):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.from_dlpack(devices.upload(sample()))
            result = tensor.clone()
            torch.cuda._sleep(SLOW_CYCLES)
            result.copy_(tensor)
            del tensor
            devices.upload(-sample())
            assert_same(result.cpu().numpy(), sample())

    def test_each_side_releases_the_other(self, torch):
        ours = devices.upload(sample())
        alive, tensor = weakref.ref(ours), torch.from_dlpack(ours)
        del ours
        assert alive() is not None
        del tensor
        assert alive() is None
        gc.collect()
        devices.synchronize()
        before = torch.cuda.memory_allocated()
        devices.adopt(torch.ones(1000, device="cuda"))
        devices.synchronize()
        assert torch.cuda.memory_allocated() == before

    def test_cupy_shares_memory_both_ways(self):
        cupy = pytest.importorskip("cupy")
        theirs = cupy.asarray(sample())[::-1, 1:]
        ours = devices.to_device(theirs, "cuda")
        assert ours.pointer == theirs.data.ptr == cupy.asarray(ours).data.ptr
        assert ours.strides == theirs.strides
        assert_same(np.asarray(ours), sample()[::-1, 1:])
        view = device_view(sample(), LAYOUTS["sliced"])
        for shared in (cupy.from_dlpack(view), cupy.asarray(view)):
            assert shared.data.ptr == view.pointer
            assert_same(shared.get(), LAYOUTS["sliced"](sample()))

    @pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
    def test_jax_arrays_are_shared_read_only(self, dtype):
        jnp = pytest.importorskip("jax.numpy")
        theirs = jnp.asarray(sample(dtype))
        if not devices.is_foreign(theirs):
            assert theirs.device.platform == "cpu"
            pytest.skip("needs a CUDA build of JAX")
        ours = devices.adopt(theirs)
        assert not ours.writeable and ours.pointer == theirs.unsafe_buffer_pointer()
        assert_same(np.asarray(ours), sample(dtype))
        for exported in (ours, devices.upload(sample(dtype))):
            assert_same(np.asarray(jnp.from_dlpack(exported)), sample(dtype))
