"""Derivatives by finite differences of the plain function, which is the reference here."""

import copy

import numpy as np

import refcomp as rc
from refcomp.trees import tree_leaves, tree_map

STEP = 1e-6


def smooth(*shape, seed=0):
    """Values from 0.3 to 0.9 in size, no two alike, so that no kink is within a step."""
    random = np.random.default_rng([seed, *shape])
    return random.uniform(0.3, 0.9, shape) * random.choice([-1, 1], shape)


def slope(function, primals, tangents):
    def at(step):
        return function(*tree_map(lambda x, t: np.array(x + step * t), primals, tangents))

    return tree_map(lambda above, below: (above - below) / (2 * STEP), at(STEP), at(-STEP))


def like(tree, seed):
    def drawn(x):
        re, im = (smooth(*np.shape(x), seed=seed + k) for k in (0, 100))
        return re + 1j * im if np.iscomplexobj(x) else re

    return tree_map(drawn, tree)


def inner(a, b):
    return sum(np.sum(x * y).real for x, y in zip(tree_leaves(a), tree_leaves(b), strict=True))


def assert_close(found, wanted, tolerance=1e-6):
    for x, y in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def check_derivatives(function, *primals, backend="numpy", **options):
    """Both directions, along two random tangents. Gives the compiled function."""
    compiled = rc.compile(function, backend=backend, **options)
    wanted = function(*copy.deepcopy(primals))
    result, pullback = rc.vjp(compiled, *copy.deepcopy(primals))
    assert_close(result, wanted, 1e-12)
    gradients = pullback(cotangent := like(wanted, 1))
    assert list(map(np.shape, tree_leaves(gradients))) == list(map(np.shape, tree_leaves(primals)))
    for seed in (2, 3):
        along = slope(function, primals, tangents := like(primals, seed))
        assert_close(rc.jvp(compiled, copy.deepcopy(primals), tangents), (wanted, along))
        assert_close(inner(gradients, tangents), inner(cotangent, along), 1e-5)
    return compiled
