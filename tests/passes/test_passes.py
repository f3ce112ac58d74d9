"""Each pass keeps the graph's meaning, and leaves what its docstring promises."""

import dataclasses

import numpy as np
import pytest
from comparing import numbers, same

import refcomp as rc
from emitters import numpy as oracle
from refcomp.capture.capture import capture
from refcomp.ir import ops
from refcomp.ir.verifier import InvalidGraph, verify
from refcomp.runtime.pipeline import functional_stages

X = numbers(4, 6)


def names(function, *args):
    return [node.op.name for node in rc.trace(function, *args).nodes]


def views_and_writes(x):
    saved = x[0].copy()
    corner = x.T[1:, ::-1][::2]
    corner += 10
    x[1:] += x[:-1]
    y = x * 2
    y.reshape(-1)[[0, 0, 5]] = saved[:3]
    return y + corner.sum()


def test_the_oracle_gives_numpys_result_at_every_stage():
    expected_argument = X.copy()
    expected = views_and_writes(expected_argument)
    for graph in functional_stages(capture(views_and_writes, (X,), {}, {})).values():
        argument = X.copy()
        np.testing.assert_array_equal(oracle.run(graph, argument)[0], expected)
        np.testing.assert_array_equal(argument, expected_argument)


def test_functionalization_leaves_one_commit_and_no_write():
    found = names(views_and_writes, X)
    assert found.count("commit") == 1 and not {"write", "writeat"} & set(found)


def test_writes_are_committed_before_a_check():
    def function(x, index):
        x += 1
        x[index] = 0

    found = names(function, X, np.array([1]))
    assert found.index("commit") < found.index("check") < found.index("scatter")


def test_constants_are_folded():
    assert names(lambda x: x * np.sqrt(np.full(6, 4.0) + 5), X).count("sqrt") == 0


def test_equal_nodes_are_merged_and_dead_ones_removed():
    assert names(lambda x: (np.exp(x) + np.exp(x), np.log(x))[0], X) == ["exp", "add"]


def test_two_empty_arrays_are_never_merged(backend):
    def function(x):
        a, b = np.empty(6), np.empty(6)
        a[:3], a[3:], b[:3], b[3:] = 1, 2, 3, 4
        return a + x, b + x

    assert names(function, X).count("empty") == 2
    same(function, (X,), backend=backend)


def test_merged_values_that_are_written_get_memory_of_their_own(backend):
    def function(x):
        a, b, c = x * 2, x * 2, x * 2
        a[0], b[1] = 7, 8
        return a, b, c

    same(function, (X,), backend=backend)


def test_a_check_survives_when_its_value_is_unused(backend):
    same(lambda x, i: (x[i], 1)[1], (X, np.array([9])), backend=backend)


def test_the_verifier_rejects_broken_graphs():
    graph = rc.trace(lambda x: np.exp(x) + x, X)
    exp, add = graph.nodes
    for nodes in [
        (add, exp),
        (exp, exp, add),
        (exp, dataclasses.replace(add, op=ops.Ufunc(np.less))),
    ]:
        with pytest.raises(InvalidGraph):
            verify(dataclasses.replace(graph, nodes=nodes))


def test_a_graph_prints_with_the_users_names_and_lines():
    def centred(data):
        peak = data.max(axis=1)
        return data - peak[:, None]

    line = centred.__code__.co_firstlineno + 1
    text = str(rc.trace(centred, X.astype(np.float32)))
    assert text.startswith("graph centred(data: f32[4, 6]):")
    assert "peak: f32[4] = maximum.reduce(data, axes=(1,))" in text
    assert f"# test_passes.py:{line}" in text


def test_a_copy_stays_only_if_it_may_be_read_after_its_source_is_written():
    def before(x):
        product = x.copy() @ x.T
        x[1:] += 1
        return product

    def after(x):
        old = x.copy()
        x[1:] += 1
        return old @ x.T

    def fused_into_the_write(x):
        x -= x[:, 0].copy()[:, None] * 2

    for function, copies in ((before, 0), (after, 1), (fused_into_the_write, 1)):
        assert names(function, X.copy()).count("copy") == copies
        same(function, (X,), backend="c")
