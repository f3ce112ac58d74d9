"""`f.profile`: counts, bytes and lines are exact. Of the times, only that they exist is known."""

import numpy as np
import pytest

import refcomp as rc


@pytest.fixture(params=["c", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The back end, and the device."""
    pytest.importorskip("cffi" if request.param == "c" else "triton")
    return ("auto", "cuda") if request.param == "cuda" else (request.param, "cpu")


def layer(x, w):
    y = x @ w
    return y / y.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_time_bandwidth_and_lines(place, dynamic):
    given = rc.to_device([np.ones((128, 64), np.float32), np.ones((64, 32), np.float32)], place[1])
    found = rc.compile(layer, backend=place[0], dynamic=dynamic).profile(*given)
    product, kernel = sorted(found.kernels, key=lambda x: "@" not in x.name)
    assert (product.name, product.calls) == ("f32[128, 64] @ [64, 32]", 1)
    assert (product.nbytes, kernel.nbytes) == (4 * (128 * 64 + 64 * 32 + 128 * 32), 8 * 128 * 32)
    assert [x.text for x in product.lines] == ["y = x @ w"]
    assert kernel.lines[-1].text.startswith("return y / y.sum")
    assert kernel.bandwidth == kernel.nbytes / kernel.seconds > 0
    assert kernel.name in repr(found) and "test_profile.py:" in repr(found)


def test_a_loop_is_counted_and_nothing_is_changed(place):
    def relax(u):
        state["calls"] += 1
        while u.max() > 1:
            u /= 2

    state, u = {"calls": 0}, rc.to_device(np.full(999, 32.0), place[1])
    found = rc.compile(relax, backend=place[0]).profile(u)
    halving = [x for x in found.kernels if "u /= 2" in [line.text for line in x.lines]]
    assert {x.calls for x in halving} == {5}
    assert (rc.to_numpy(u) == 32).all() and state == {"calls": 0}


def test_effects_run_once(capsys):
    def noisy(x):
        print("once", x.sum())
        return x[x > 0] * 2

    found = rc.compile(noisy).profile(np.ones(999))
    assert capsys.readouterr().out == "once 999.0\n"
    assert None in [x.bandwidth for x in found.kernels] and repr(found)


def test_methods_transforms_and_other_back_ends(install):
    class Model:
        @rc.compile
        def forward(self, x):
            return np.sin(x).sum()

    name = install("from refcomp_scalar_c import *", ":EMITTER")
    for f in (Model().forward, rc.grad(Model().forward), rc.compile(np.sin, backend=name)):
        assert f.profile(np.ones(999)).kernels[0].seconds > 0
    with pytest.raises(rc.RefcompError, match="no kernels to time"):
        rc.compile(np.sin, backend="numpy").profile(np.ones(9))


def test_a_function_that_draws_is_run_once():
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    assert rc.compile(lambda x, rng: x + rng.random(999)).profile(np.ones(999), ours).kernels
    assert ours.random() == theirs.random(1000)[-1]
