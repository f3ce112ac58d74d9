"""What a custom op adds to a call, and frozen int8 weights beside float32 ones."""

import numpy as np
import pytest
from turns import in_turns

import refcomp as rc


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ["gives an array", "takes a float too", "writes"])
def test_what_an_op_adds(record_pair, kind, dynamic):
    ready, x = np.ones(8), np.ones(8)
    gives = rc.custom_op(lambda x, scale=None: ready)
    gives.def_shape(lambda x, scale: x)
    writes = rc.custom_op(lambda x: None, mutates="x")
    with_op = {
        "gives an array": lambda x, scale: gives(x) * scale,
        "takes a float too": lambda x, scale: gives(x, scale) * scale,
        "writes": lambda x, scale: (writes(x), x * scale)[1],
    }[kind]
    ours, plain = (rc.compile(f, dynamic=dynamic) for f in (with_op, lambda x, scale: x * scale))
    np.testing.assert_array_equal(ours(x, 2.0), plain(x, 2.0))
    seconds = in_turns({"op": lambda: ours(x, 2.0), "none": lambda: plain(x, 2.0)}, 500, 101)
    row = f"added by an op that {kind}{', symbolic' * dynamic}"
    record_pair(row, "refcomp", seconds["op"] - seconds["none"])
    record_pair(row, "the call without it", seconds["none"])


@pytest.mark.parametrize("side", ["matrix_vector", "vector_matrix"])
def test_int8_weights(record_pair, side):
    """256 MB as float32."""
    random, n = np.random.default_rng(0), 8192
    q, x = random.integers(-127, 128, (n, n), np.int8), random.standard_normal(n, np.float32)
    scale = random.random((n, 1) if side == "matrix_vector" else n, np.float32) + 0.5
    w = q * scale

    def product(x, w):
        return w @ x if side == "matrix_vector" else x @ w

    narrow = rc.compile(lambda x: product(x, q * scale), freeze=True)
    wide = rc.compile(lambda x: product(x, w), freeze=True)
    np.testing.assert_allclose(narrow(x), product(x, w), atol=1e-5 * np.abs(wide(x)).max())
    calls = {"refcomp": lambda: narrow(x), "float32": lambda: wide(x)}
    for name, seconds in in_turns(calls, 5, 21).items():
        record_pair(f"int8 {side}", name, seconds)
