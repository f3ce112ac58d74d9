"""The backward pass of a deep residual network grows with its depth, and no faster."""

import numpy as np
from differences import assert_close, smooth

import refcomp as rc

X = smooth(256, 16)


def network(blocks, x):
    for up, gate, down in blocks:
        x = x + np.sin(np.tanh(x) @ up) * (np.cos(x) @ gate) @ down
    return (x * x).sum()


def weights(depth):
    return [[smooth(16, 16, seed=3 * k + j) / 16 for j in range(3)] for k in range(depth)]


def test_the_residual_stream_is_not_rebuilt_from_every_earlier_block():
    report = rc.grad(network).explain(weights(12), X).graphs["partition"]
    rebuilt = [line for line in report.splitlines() if line.split()[:2] == ["recompute", "x:"]]
    assert len(rebuilt) <= 1, report


def test_with_no_budget_the_forward_pass_runs_only_a_few_times():
    blocks = weights(16)
    full, none = (rc.compile(rc.grad(network), activation_memory_budget=b) for b in (1, 0))
    large, small = full.explain(blocks, X), none.explain(blocks, X)
    most, fewest = (each.graphs["scheduled"].count(" @ ") for each in (small, large))
    assert most < 2 * fewest and small.peak_bytes < large.peak_bytes / 3
    assert_close(none(blocks, X), full(blocks, X), 1e-10)
