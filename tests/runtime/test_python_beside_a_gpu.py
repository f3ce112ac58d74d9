"""State, draws, prints and custom ops in a function whose arrays are on the GPU."""

import types

import numpy as np
import pytest

import refcomp as rc

pytestmark = pytest.mark.gpu
X = np.array([3.0, 1.0, 2.0])


def test_state_stays_on_the_device_also_after_an_error():
    s = types.SimpleNamespace(total=rc.to_device(np.zeros(3), "cuda"), steps=0)

    @rc.compile
    def step(x, at):
        s.total, s.steps = s.total + x, s.steps + 1
        return x[at]

    for at in (0, 1, 2):
        step(*rc.to_device((X, np.array([at])), "cuda"))
    with pytest.raises(IndexError):
        step(*rc.to_device((X, np.array([3])), "cuda"))
    assert (s.total.device, s.steps, step.stats.compiles) == ("cuda", 4, 2)
    np.testing.assert_array_equal(rc.to_numpy(s.total), 4 * X)


def test_an_op_gets_host_arrays_and_explain_says_so(capsys):
    @rc.custom_op(mutates="out")
    def sort_into(x, out):
        out[...] = np.sort(x)

    @rc.compile
    def f(x):
        sort_into(x * 2, out := np.empty_like(x))
        print(out)
        return out + 1

    x = rc.to_device(X, "cuda")
    assert rc.to_numpy(f(x)).tolist() == [3, 5, 7]
    assert capsys.readouterr().out == "[2. 4. 6.]\n"
    assert "sort_into runs in Python" in f.explain(x).graphs["launches"]


def test_dropout_under_a_checkpoint():
    def loss(x, rng):
        return (x * x * (rng.random(x.shape) < 0.5)).sum()

    x = np.arange(100.0)
    g = rc.grad(rc.checkpoint(loss))(rc.to_device(x, "cuda"), np.random.default_rng(0))
    expected = 2 * x * (np.random.default_rng(0).random(100) < 0.5)
    np.testing.assert_array_equal(rc.to_numpy(g), expected)
