"""Arrays on the XPU: moving, sharing and freeing them."""

import copy
import ctypes
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refcomp as rc
from refcomp.runtime.cuda import dlpack
from refcomp.runtime.xpu import memory
from refcomp.runtime.xpu.queue import xpu

pytestmark = pytest.mark.xpu

X = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("key", [..., np.s_[::-1, 1:, ::2], np.s_[1, 2, 1, ...], np.s_[:, :0]])
def test_a_round_trip_keeps_the_values(dtype, key):
    x = X.astype(dtype).T[key]
    there = rc.to_device(x, "xpu")
    assert isinstance(there, rc.DeviceArray) and rc.to_device(there, "xpu") is there
    assert (there.device, there.shape, there.dtype) == ("xpu", x.shape, x.dtype)
    assert_array_equal(rc.to_numpy(there), x, strict=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_clone_is_on_the_xpu_with_memory_of_its_own(clone):
    x = rc.to_device(X, "xpu")
    other = clone(x)
    assert other.device == "xpu" and other.pointer != x.pointer
    assert_array_equal(np.asarray(other), X)


def test_a_capsule_names_the_device_and_holds_the_finished_result():
    result = rc.compile(lambda x: x.T * 2)(rc.to_device(X, "xpu"))
    assert not hasattr(result, "__cuda_array_interface__")
    capsule, pointer = result.__dlpack__(max_version=(1, 0)), result.pointer
    del result
    rc.synchronize()
    tensor, _ = dlpack._open(capsule)
    assert (tensor.device_type, tensor.data, tensor.shape[:3]) == (14, pointer, [5, 4, 3])
    assert xpu().dpctl.get_devices()[tensor.device_id] == xpu().device
    found = (ctypes.c_float * X.size)()
    memory.copy(ctypes.addressof(found), tensor.data, X.nbytes)
    assert_array_equal(found, X.ravel() * 2)


def test_numpy_can_ask_for_a_copy_through_dlpack():
    assert_array_equal(np.from_dlpack(rc.to_device(X, "xpu"), device="cpu"), X)


def test_dropped_memory_waits_for_the_queue_and_does_not_pile_up():
    rc.synchronize()
    memory.Block(100)
    assert len(memory._dropped) == 1
    for _ in range(100):
        memory.Block(2**25)
        assert sum(each.nbytes for each in memory._dropped) <= 2**29


def test_too_large_an_allocation_is_refused():
    with pytest.raises(rc.RefcompError, match="out of memory"):
        memory.Block(2**50)


def test_a_fresh_process_needs_no_variables_and_refuses_a_fork(run_python, monkeypatch):
    for name in ("OCL_ICD_FILENAMES", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    script = """
import os, numpy as np, refcomp as rc
x = rc.to_device(np.ones(3), "xpu")
print(rc.to_numpy(x), "OCL_ICD_FILENAMES" in os.environ, flush=True)
if os.fork():
    os.wait()
else:
    try:
        rc.to_numpy(x)
    except rc.RefcompError as error:
        print("forked" in error.cause, flush=True)
    os._exit(0)
"""
    assert run_python(script) == "[1. 1. 1.] False\nTrue\n"
