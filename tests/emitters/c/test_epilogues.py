"""Elementwise work that a matrix product does tile by tile."""

import ml_dtypes
import numpy as np
import pytest

import refcomp as rc


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def in_place(x, w, y):
    y += x @ w
    return y * 1


def onto_an_operand(x, w, y):
    x[:, :2] = (x @ w)[:, :2] + 1
    return x * 1


def both(x, w, y):
    h = x @ w
    return h, np.maximum(h, 0) + y


FUSED = {
    "bias": lambda x, w, y: np.maximum(x @ w + y[0], 0),
    "by row": lambda x, w, y: x @ w * y[:, :1],
    "to bool": lambda x, w, y: x @ w > y,
    "wider": lambda x, w, y: (x @ w).astype(np.float64) + 1,
    "two results": lambda x, w, y: ((h := x @ w) + 1, h * y),
    "batch": lambda x, w, y: np.stack([x, -x]) @ np.stack([w, w + 1]) + y,
    "tall": lambda x, w, y: np.stack([x, -x]) @ w + y,
    "in place": in_place,
    "both": both,
}
APART = {
    "transposed": lambda x, w, y: np.ascontiguousarray((x @ w).T) + 1,
    "neighbours": lambda x, w, y: (h := x @ w) + h[::-1],
    "one row": lambda x, w, y: (h := x @ w) - h[0],
    "reduced": lambda x, w, y: (h := x @ w) - h.max(axis=1, keepdims=True),
    "scanned": lambda x, w, y: np.cumsum(x @ w, axis=1),
    "onto an operand": onto_an_operand,
}


def check(compiled, function, m, k, n):
    arguments = whole_numbers(m, k), whole_numbers(k, n), whole_numbers(m, n)
    expected = function(*(each.copy() for each in arguments))
    np.testing.assert_array_equal(compiled(*arguments), expected, strict=False)
    return compiled.explain(*arguments)


@pytest.mark.parametrize("name", [*FUSED, *APART])
@pytest.mark.parametrize("dynamic", [False, True])
def test_equals_numpy(name, dynamic):
    function = (FUSED | APART)[name]
    compiled = rc.compile(function, backend="c", dynamic=dynamic)
    explained = check(compiled, function, 101, 600, 301)
    assert (".epilogue" in explained.source) == (name in FUSED)
    if dynamic:
        check(compiled, function, 5, 3, 2)


def test_a_square_product_is_not_written_over_its_own_operand():
    def step(x, w):
        x[:] = x @ w + 1

    x, w = whole_numbers(300, 300), whole_numbers(300, 300).T
    expected = x @ w + 1
    rc.compile(step, backend="c")(x, w)
    np.testing.assert_array_equal(x, expected)


def test_the_product_needs_no_memory_of_its_own():
    compiled = rc.compile(FUSED["bias"], backend="c")
    assert check(compiled, FUSED["bias"], 101, 60, 301).peak_bytes == 0


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_operands_are_not_widened_in_memory(dtype):
    x, w = whole_numbers(40, 600).astype(dtype), whole_numbers(600, 50).astype(dtype)
    compiled = rc.compile(lambda x, w: x @ w, backend="c")
    np.testing.assert_array_equal(compiled(x, w), x @ w, strict=True)
    assert compiled.explain(x, w).peak_bytes <= 40 * 50 * 4
