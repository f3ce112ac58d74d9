"""Elementwise work that runs in the kernel of the product before it."""

import copy

import ml_dtypes
import numpy as np
import pytest

import refcomp as rc
from emitters.triton import matmul, matmul_plan

BF16 = ml_dtypes.bfloat16


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def both(a, b):
    product = a @ b
    return product, product > 0


def descend(a, b, w, rate):
    w -= rate * (a @ b)


def named_like_the_template(a, b, total, rows, c):
    left = a @ b + total
    return left * rows + c


A, B = whole(150, 40), whole(40, 135)
KINDS = {
    "bias": (lambda a, b, c: np.maximum(a @ b + c, 0), A, B, whole(135)),
    "down a column": (lambda a, b, c: a @ b * c, A, B, whole(150, 1)),
    "the product is kept too": (both, A, B),
    "in place": (descend, A, B, whole(150, 135), 0.5),
    "positions": (
        lambda a, b: np.where(np.arange(150)[:, None] >= np.arange(135), a @ b, -1),
        A,
        B,
    ),
    "transposed operand": (lambda a, b, c: a @ b + c.T, A, B, whole(135, 150)),
    "batch": (lambda a, b, c: a @ b + c, whole(2, 3, 20, 9), whole(3, 9, 33), whole(2, 1, 20, 1)),
    "tall": (lambda a, b, c: a @ b + c, whole(7, 22, 40), B, whole(22, 135)),
    "half": (
        lambda a, b, c: (a @ b).astype(BF16) * c,
        A.astype(BF16),
        B.astype(BF16),
        whole(135, dtype=BF16),
    ),
    "double": (lambda a, b: (a @ b).astype(np.int8), A.astype(float), B.astype(float)),
    "names": (named_like_the_template, A, B, whole(135), whole(150, 1), whole(1)),
}


@pytest.fixture(autouse=True)
def without_cublas(monkeypatch):
    monkeypatch.setenv("REFCOMP_CUBLAS", "0")


def check(function, *arguments):
    compiled = rc.compile(function, backend="triton")
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    np.testing.assert_equal([compiled(*ours), ours], [function(*theirs), theirs])
    (kernel,) = compiled.explain(*arguments).kernels
    return kernel.source


@pytest.mark.parametrize("kind", KINDS)
def test_one_kernel_gives_numpys_result(machine, kind):
    assert "tl.dot" in check(*KINDS[kind])


def test_work_that_stands_between_does_not_keep_them_apart(machine):
    def function(a, b, c):
        return a @ b + c.cumsum()

    compiled = rc.compile(function, backend="triton")
    np.testing.assert_array_equal(compiled(A, B, c := whole(135)), function(A, B, c))
    assert len(compiled.explain(A, B, c).kernels) == 2


def test_a_product_that_nothing_else_needs_is_not_stored(machine):
    assert check(*KINDS["in place"]).count("tl.store") == 1


def test_a_kernel_with_descriptors_takes_an_epilogue(machine, monkeypatch):
    monkeypatch.setattr(matmul_plan, "_DESCRIPTOR_LEAST_WORK", 0)
    for module in (matmul, matmul_plan):
        monkeypatch.setattr(module, "MULTIPROCESSORS", 4)
    a, b, c = (whole(*shape, dtype=np.float16) for shape in [(264, 72), (72, 392), (392,)])
    assert "descriptor" in check(KINDS["bias"][0], a, b, c)
