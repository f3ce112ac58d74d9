"""What needs no XPU: choosing a device, writing its kernels, and the errors without one."""

from types import SimpleNamespace

import numpy as np
import pytest

import refcomp as rc
from emitters.triton import machines
from refcomp.runtime.devices import ARRAY_CLASSES
from refcomp.runtime.xpu.queue import best_of


def described(device, shape=(3,), dtype=np.float32):
    """An array with no memory behind it, which is enough to trace and to write kernels."""
    like = np.empty(shape, dtype)
    return ARRAY_CLASSES[device](None, 0, shape, like.dtype, like.strides)


def device(backend, kind, vendor="Intel(R) Corporation"):
    names = SimpleNamespace(name=backend), SimpleNamespace(name=kind)
    return SimpleNamespace(backend=names[0], device_type=names[1], vendor=vendor)


def test_a_gpu_is_preferred_and_level_zero_before_opencl():
    devices = [device("opencl", "gpu", "NVIDIA Corporation")]
    with pytest.raises(rc.RefcompError, match="no XPU"):
        best_of(devices)
    for better in [("opencl", "cpu"), ("opencl", "gpu"), ("level_zero", "gpu")]:
        devices.append(device(*better))
        assert best_of(devices) is best_of(devices[::-1]) is devices[-1]


def test_a_missing_dpctl_names_the_extra(run_python):
    script = """
import sys, numpy, refcomp as rc
sys.modules["dpctl"] = None
try:
    rc.to_device(numpy.ones(3), "xpu")
except rc.RefcompError as error:
    print(error)
"""
    assert '".[xpu]"' in run_python(script)


def test_two_devices_in_one_call_are_refused_by_name():
    with pytest.raises(rc.RefcompError, match="y is on xpu and x is on cuda"):
        rc.compile(lambda x, y: x + y)(described("cuda"), described("xpu"))


@pytest.mark.parametrize(
    ("is_intels", "where", "interpret", "words"),
    [
        (False, "xpu", "0", "need Intel's build"),
        (True, "cuda", "0", "cannot run on CUDA"),
        (True, "cpu", "1", "cannot be interpreted"),
        (True, "xpu", "1", "Unset TRITON_INTERPRET"),
    ],
)
def test_the_wrong_triton_is_refused(monkeypatch, is_intels, where, interpret, words):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    monkeypatch.setattr(machines, "triton_is_intels", lambda: is_intels)
    monkeypatch.setattr(machines, "_machine", machines._machine.__wrapped__)
    x = np.ones(3) if where == "cpu" else described(where)
    with pytest.raises(rc.RefcompError, match=words):
        rc.compile(lambda x: x + 1, backend="triton")(x)


def test_a_large_product_has_no_descriptors():
    a = described("xpu", (4096, 4096), np.float16)
    source = rc.compile(lambda a: a @ a).explain(a).source
    assert "tl.dot" in source and "descriptor" not in source
